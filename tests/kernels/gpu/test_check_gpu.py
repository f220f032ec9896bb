"""``tools/check-gpu``, with small programs in place of its parts."""

import os
import runpy
import sys
from pathlib import Path

import pytest

TOOL = Path(__file__).resolve().parents[3] / "tools" / "check-gpu"
pytest.importorskip("triton")


@pytest.fixture
def check_gpu(monkeypatch, tmp_path):
    """Runs the tool on these programs, and gives its exit status and what it has written."""

    def run(programs, *arguments):
        main, out = runpy.run_path(str(TOOL))["main"], tmp_path / "new" / "figures.txt"
        main.__globals__["commands"] = lambda _: {k: ["-c", v] for k, v in programs.items()}
        monkeypatch.setattr(sys, "argv", ["check-gpu", "--out", str(out), *arguments])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, out.read_text() if out.exists() else None

    return run


def test_tests_that_are_not_about_devices_see_none():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


def test_without_a_gpu_it_says_so_and_writes_nothing(check_gpu):
    message, written = check_gpu({"tests": "pass"})
    assert "finds no CUDA device" in message and "--rehearse" in message and written is None


def test_it_passes_only_if_every_chosen_part_does(check_gpu):
    programs = {"tests": "1 / 0", "dense": "print('2.5x')"}
    status, written = check_gpu(programs, "--rehearse")
    assert status and "ZeroDivisionError" in written and "2.5x" in written
    assert written.endswith("tests FAILED, dense passed\n")
    status, written = check_gpu(programs, "--rehearse", "dense")
    assert not status and written.startswith("a rehearsal on the CPU; Python")


@pytest.mark.slow
def test_a_part_that_hangs_is_stopped_and_keeps_its_figures(check_gpu):
    programs = {"dense": "import time; print('2.5x'); time.sleep(600)"}
    status, written = check_gpu(programs, "--rehearse", "--seconds", "2")
    assert status and "\n2.5x\n" in written and written.endswith("dense OUT OF TIME\n")
