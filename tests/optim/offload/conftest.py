import pytest

SIM, GPU = pytest.param("sim", marks=pytest.mark.sim), pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=[SIM, GPU])
def device(request):
    """The simulated device, and a real one."""
    request.getfixturevalue(request.param)
    return request.param
