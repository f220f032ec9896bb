from tests.optim.conftest import cuda, interpreter, no_fall_back, target  # noqa: F401
