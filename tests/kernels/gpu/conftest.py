import pytest

from tests.optim.conftest import cuda, interpreter, no_fall_back  # noqa: F401


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Where Triton runs: in its interpreter, and on a GPU if there is one."""
    for name in ["interpreter"] if request.param == "cpu" else ["cuda", "no_fall_back"]:
        request.getfixturevalue(name)
    return request.param
