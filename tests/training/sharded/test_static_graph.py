import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from paramreg.tasks.causal_lm import CausalLM
from paramreg.training import Task, checkpoints
from tests.training.distributed.test_strategy import ROOT, assert_close_runs, of_each_rank
from tests.training.sharded.write_release_runs import FOLDER
from tests.training.toys import Net, Toy, assert_identical, records, weights

pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

from paramreg.training.sharded import static_graph  # noqa: E402
from tests.training.sharded import static_jobs as jobs  # noqa: E402

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("static_graph")
    subprocess.run([sys.executable, "-m", jobs.__name__, root], cwd=ROOT, check=True, timeout=500)
    return root


@pytest.fixture(scope="module")
def seen(root):
    return [json.loads((root / f"seen-{rank}.json").read_text()) for rank in range(4)]


@slow
def test_ranks_with_uneven_batches_train_the_model_that_one_process_does(root):
    for trainer, tolerance in jobs.comparable_runs(root / "4"):
        assert_close_runs(trainer.out, root / "1" / trainer.out.name, tolerance)
        for own in of_each_rank(trainer.out, 4):
            assert_identical(own["values"], weights(trainer.out))


@slow
def test_the_models_own_blocks_are_sharded_and_end_as_plain_modules(root, seen):
    for name in ("toy", "2x2", "mixed"):
        assert all(set(own["seen"]) == {True} for own in of_each_rank(root / "4" / name, 4))
    assert not [name for name in seen[0]["classes"] if name.startswith("FSDP")]


@slow
@pytest.mark.parametrize("name", ["full", "lora"])
def test_causal_lm_gathers_each_block_once_in_a_forward_pass_with_no_exchange(seen, name):
    for own in seen:  # two micro-batches and one to evaluate, even on a rank that has fewer
        assert own[f"forward {name}"] == [[3, 0, ["FSDPLlamaDecoderLayer"] * 3]] * 3


@slow
@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_checkpoint_of_release_e4a91e5_resumes_to_the_weights_that_it_reached(root, name):
    run = root / "resumed" / name
    assert [line["step"] for line in records(run)] == [3, 4]
    torch.testing.assert_close(weights(run), weights(FOLDER / name), rtol=0, atol=1e-5)


@slow
def test_a_stage_that_changes_the_context_does_not_gather_the_model(seen):
    gathers = [seen[0][name] for name in ("context", "grown", "grown in place")]
    assert gathers == [1, 1, 2]  # each of these small models is gathered when its run ends


@slow
def test_a_tied_embedding_is_freed_before_the_blocks_run_backward(seen):
    assert [own["tied bytes"] for own in seen] == [[0, 0]] * 4


@slow
def test_a_repeated_batch_leaves_the_buffers_alone(seen):
    assert seen[0]["batches"] == 2 / 4  # the mean over four ranks, of which two had a sample


@slow
def test_an_evaluation_that_fails_everywhere_is_saved_and_on_one_rank_ends_the_job(root, seen):
    assert checkpoints.saved_steps(root / "all fail") == [2]
    assert (root / "raised").exists()


@slow
def test_the_step_is_saved_when_one_rank_meets_a_bad_test_sample(root):
    assert checkpoints.saved_steps(root / "bad sample") == [1]


def test_sparse_tables_and_units_that_are_never_called_are_gathered_on_demand():
    assert static_graph.supports(Net(Toy()), ["body.0", "table"])
    assert not static_graph.supports(Net(Toy()), ["body"])
    assert not static_graph.supports(Net(Toy(sparse=True)), ["body.0"])


def test_layers_whose_weights_a_pretrained_block_may_read_are_gathered_on_demand():
    config = transformers.MambaConfig(vocab_size=8, hidden_size=4, num_hidden_layers=2)
    model = transformers.MambaForCausalLM(config)
    assert static_graph.supports(model, ["backbone.layers.0", "backbone.layers.1.mixer", "lm_head"])
    assert not static_graph.supports(model, ["backbone.layers.0.mixer.dt_proj"])


def test_causal_lm_claims_a_static_graph_for_no_subclass_that_runs_the_model_itself():
    class Generates(CausalLM):
        def metrics(self, model, batches):
            return {"length": len(batches.map(model.generate))}

    class Promises(Generates):
        static_graph = True

    class ReadsOtherFiles(CausalLM):
        def dataset(self, path, split):
            return []

    class OwnMetrics(Task):
        metrics = Generates.metrics

    class MixinFirst(OwnMetrics, CausalLM):
        pass

    class MixinLast(CausalLM, OwnMetrics):
        pass

    assert all(task.static_graph for task in (CausalLM, Promises, ReadsOtherFiles))
    assert not any(task.static_graph for task in (Generates, MixinFirst, MixinLast, Toy))


@pytest.mark.parametrize("name", ["experts", "layerdrop"])
def test_a_model_that_skips_modules_is_gathered_on_demand(name):
    model = Net(Toy())
    setattr(model, name, nn.ModuleList([nn.Linear(1, 1)]) if name == "experts" else 0.1)
    assert not static_graph.supports(model, [])
