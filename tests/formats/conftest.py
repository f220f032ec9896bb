from tests.optim.conftest import cuda, fast_target, interpreter, no_fall_back, target  # noqa: F401
