import importlib
import json
import os
from pathlib import Path

import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"

# Between them these rules have every kind of kernel, dense and sparse.
SAMPLE_RULES = {"adamw", "adafactor", "row_wise_adagrad"}


def _runs_on(device, config):
    return config.option.markexpr.split()[:1] == [device]


def pytest_configure(config):
    """Only ``-m gpu`` sees a GPU. Any other run, with all that it starts, is pinned to the CPU.

    CUDA reads the variable once in each process, so it cannot be set for single tests.
    """
    if not _runs_on("gpu", config):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if _runs_on("sim", config):
        os.environ["USE_HUB_KERNELS"] = "0"  # transformers would look for kernels for this device
        importlib.import_module("tests.simdevice.device")


def pytest_collection_modifyitems(config, items):
    """Leave the longest tests to CI, which sets ``PARAMREG_EVERY_KERNEL``. ``-m slow`` runs them.

    Triton's interpreter is slow too, so by default it gets only a few rules. ``-k triton`` gives
    it all of them. A test that is marked ``slow_for_all_rules`` gets the same few.
    """
    if os.environ.get("PARAMREG_EVERY_KERNEL"):
        return
    left_out = set()
    if "triton" not in config.option.keyword:
        left_out.update(filter(_repeats_in_the_interpreter, items))
    if "slow" not in config.option.markexpr:
        left_out.update(item for item in items if item.get_closest_marker("slow"))
        if not _runs_on("gpu", config):
            sampled = (item for item in items if item.get_closest_marker("slow_for_all_rules"))
            left_out.update(item for item in sampled if not _has_a_sample_rule(item))
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _repeats_in_the_interpreter(item):
    call = getattr(item, "callspec", None)
    return (
        call is not None
        and call.params.get("target") == ("triton", "cpu")
        and "case" in call.params
        and not _has_a_sample_rule(item)
    )


def _has_a_sample_rule(item):
    return not SAMPLE_RULES.isdisjoint(item.callspec.id.split("-"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _runs_on("gpu", item.config):
        pytest.skip("runs on a GPU, under tools/check-gpu or -m gpu")
    if item.get_closest_marker("sim") and not _runs_on("sim", item.config):
        pytest.skip("runs on the simulated device, with -m sim")


@pytest.fixture
def sim():
    """The simulated device, with fresh counts. A misuse of its streams fails the test."""
    from tests.simdevice import device

    device.reset()
    yield device
    device.streams.synchronize()
    assert not device.faults


@pytest.fixture(scope="session")
def shared():
    """Look up reference vectors and data kept beside the checkout, or skip without them."""

    def find(relative):
        path = SHARED / relative
        if not path.exists():
            pytest.skip(f"../shared/{relative} is not beside this checkout")
        return path

    return find


@pytest.fixture(params=["excerpt", "whole"])
def reference(request, shared):
    """Read recorded outputs of Caffe2, MXNet or FBGEMM: the committed excerpt, or all of them."""

    def read(name):
        folder = shared("reference") if read.is_whole else Path(__file__).with_name("reference")
        return json.loads((folder / f"{name}.json").read_text(encoding="utf-8"))

    read.is_whole = request.param == "whole"
    return read


@pytest.fixture(scope="session", autouse=True)
def _private_data_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARAMREG_CACHE", str(tmp_path_factory.mktemp("data_cache")))
        yield
