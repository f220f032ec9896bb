"""Under each strategy, all ranks skip and stop together, and name what one process would."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.training.divergence import jobs
from tests.training.divergence.planted import Planted, planted_trainer
from tests.training.toys import records

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("strategy", jobs.STRATEGIES)]

NAMED = {
    "activation": "On rank 1: The first module whose output is not finite is 'blocks.2.act'.",
    "nan_gradient": "the gradient was not finite in 'blocks.1.fc.bias'.",
    "blow_up": "The trouble began in 'head.weight': at step 8 ",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("divergence")
    command = [sys.executable, "-m", jobs.__name__, root]
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True, timeout=900)
    return root


@pytest.mark.parametrize("fault", NAMED)
def test_every_rank_and_the_failure_file_name_the_cause(root, strategy, fault):
    run = root / strategy / fault
    for rank in range(3):
        assert NAMED[fault] in json.loads((run / f"rank-{rank}.json").read_text())
    assert NAMED[fault] in json.loads((run / "failure.json").read_text())["cause"]


def test_the_skipped_steps_and_the_norms_are_those_of_one_process(root, strategy, tmp_path):
    planted_trainer(Planted(fault="spike", start=15), tmp_path, skip_spikes=6).fit()
    ours, alone = records(root / strategy / "spike"), records(tmp_path)
    assert [(line["step"], line["culprits"][0]) for line in ours if "skipped" in line] == [
        (15, "blocks.1.fc.bias")
    ]
    for key in ("grad_norm", "grad_norms", "weight_norms", "update_ratio"):
        assert ours[-1][key] == pytest.approx(alone[-1][key], rel=2e-3)
