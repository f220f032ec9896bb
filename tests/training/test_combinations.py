"""Rules, formats, stages, streams and strategies, in combinations that nobody chose."""

import json
import subprocess
import sys

import pytest
import torch

from tests.training import combinations
from tests.training.distributed.test_strategy import ROOT
from tests.training.toys import assert_same_run, weights

SEEDS_ON_RANKS = (8, 11, 15)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_a_run_resumes_exactly_and_its_folder_gives_its_score(seed, tmp_path):
    combinations.train_whole_and_resumed(seed, tmp_path)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    result = json.loads((tmp_path / "whole" / "result.json").read_text())
    loaded = combinations.drawn_trainer(seed, None).load(tmp_path / "whole")
    assert loaded.evaluate() == {"loss": result["loss"]}


@pytest.mark.slow
def test_two_ranks_resume_exactly_and_follow_one_process(tmp_path):
    command = [sys.executable, "-m", combinations.__name__, tmp_path, *map(str, SEEDS_ON_RANKS)]
    subprocess.run(command, cwd=ROOT, check=True, timeout=900)
    for seed in SEEDS_ON_RANKS:
        folder = tmp_path / str(seed)
        alone = combinations.drawn_trainer(seed, folder / "alone")
        alone.fit()
        # A gradient's last bit can turn a random rounding into a narrow format the other way.
        tolerance = 2e-3 if alone.precision.params == "float32" else 3e-2
        for strategy in ("ddp", "fsdp"):
            whole = folder / strategy / "whole"
            assert_same_run(whole, whole.with_name("resumed"))
            torch.testing.assert_close(weights(whole), weights(alone.out), rtol=0, atol=tolerance)
