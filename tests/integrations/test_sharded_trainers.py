"""Other people's trainers on several ranks."""

import pytest

from tests.meshes import run_ranks

pytestmark = pytest.mark.slow


def test_hugging_face_trainer_and_accelerate(tmp_path):
    if pytest.importorskip("transformers").__version__.startswith("4."):
        pytest.skip("uses the FSDP2 arguments of transformers 5")
    from tests.integrations import accelerate_jobs as jobs

    run_ranks(
        (2, jobs.trainer_under_ddp, tmp_path / "ddp"),
        (2, jobs.trainer_under_fsdp2, tmp_path / "fsdp2"),
        (2, jobs.accelerate_under_fsdp2, tmp_path / "accelerate"),
    )


def test_lightnings_model_parallel_strategy(tmp_path):
    pytest.importorskip("lightning")
    from tests.integrations.lightning_job import model_parallel

    run_ranks((4, model_parallel, tmp_path))
