import pytest

from paramreg.optim.offload import staging

SIM, GPU = pytest.param("sim", marks=pytest.mark.sim), pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=[SIM, GPU])
def device(request):
    """The simulated device, and a real one."""
    request.getfixturevalue(request.param)
    return request.param


@pytest.fixture
def small_buffers(monkeypatch):
    """Make a tensor of some thousand elements travel in more pieces than there are buffers."""
    monkeypatch.setattr(staging, "MAX_BUFFER_BYTES", 4096)
