from tests.optim.conftest import cuda, no_fall_back  # noqa: F401
