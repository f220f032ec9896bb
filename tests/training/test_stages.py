import json
import shutil

import pytest
import torch

import paramreg as pr
from paramreg.errors import CheckpointError, ConfigError, DataError
from paramreg.schedules import Linear
from paramreg.training import Data, Stage, WarmStart, checkpoints, events
from tests.training.levels import Levels, levels_trainer, write_rows
from tests.training.toys import (
    Net,
    Table,
    Toy,
    assert_identical,
    assert_same_run,
    fit_until_stopped,
    records,
    stop_after,
    toy_trainer,
    values,
    weights,
)

HEAD_ONLY = pr.Policy(exclude="head.*", frozen=True)


def test_the_run_may_state_the_total_of_its_stages():
    trainer = toy_trainer(stages=[Stage(steps=1), Stage(steps=2)], train={"steps": 3})
    assert [plan.steps for plan in trainer.explain()] == [1, 2]


def test_each_stage_trains_its_own_steps_with_its_own_policies(tmp_path):
    stages = [Stage(steps=2, policies=[HEAD_ONLY]), Stage(epochs=2, batch_size=5)]
    trainer = toy_trainer(stages=stages, out=tmp_path)
    assert trainer.fit()["steps"] == 6
    assert [line["stage"] for line in records(tmp_path)] == [1, 1, 2, 2, 2, 2]
    assert [len(batch) for batch in trainer.task.seen] == [4, 4, 5, 4, 5, 4]

    untrained = toy_trainer(optimizer=pr.SGD(lr=0.0))
    untrained.fit()
    first, middle = values(untrained), weights(checkpoints.path_of(tmp_path, 2))
    moved = {name for name in first if not torch.equal(first[name], middle[name])}
    assert moved == {"head.weight", "head.bias"}
    assert not torch.equal(middle["body.0.weight"], weights(tmp_path)["body.0.weight"])


def test_schedules_span_their_stage_unless_the_run_gave_them_a_length(tmp_path):
    class Declaring(Toy):
        def build_model(self, train_data):
            model = Net(self)
            pr.Registry.from_module(model)["head.bias"].optimizer = pr.SGD(lr=Linear(0.2, 0.0))
            return model

    rule = pr.AdamW(lr=Linear(0.4, 0.0), weight_decay=Linear(0.0, 0.8, steps=8))
    own = pr.AdamW(lr=Linear(0.1, 0.3, steps=2))
    stages = [Stage(steps=2), Stage(steps=4), Stage(steps=3, optimizer=own)]
    toy_trainer(Declaring(), optimizer=rule, stages=stages, out=tmp_path).fit()

    def column(label):
        return pytest.approx([x["hyper"][label] for x in records(tmp_path) if label in x["hyper"]])

    assert column("adamw.lr") == [0.4, 0.2, 0.4, 0.3, 0.2, 0.1, 0.1, 0.2, 0.3]
    assert column("adamw.weight_decay") == [0, 0.1, 0.2, 0.3, 0.4, 0.5]
    assert column("sgd.lr") == [0.2, 0.1, 0.2, 0.15, 0.1, 0.05, 0.2, 0.4 / 3, 0.2 / 3]


def test_state_carries_over_so_two_stages_can_equal_one():
    train = {"shuffle": False}
    one = toy_trainer(train={**train, "epochs": 3})
    stages = [Stage(epochs=1), Stage(epochs=2, task={"size": 9, "dropout": 1e-30})]
    two = toy_trainer(train=train, stages=stages)
    one.fit()
    two.fit()
    torch.testing.assert_close(values(one), values(two), rtol=0, atol=1e-6)


def test_a_later_stages_mistake_is_reported_before_any_training():
    stages = [Stage(steps=2), Stage(steps=2, policies=[pr.Policy(name="haed.*", frozen=True)])]
    trainer = toy_trainer(policies=[pr.Policy(tags="bias", set={"lr": 0.1})], stages=stages)
    with pytest.raises(ConfigError, match=r"^stages\[1\].policies\[0\]"):
        trainer.fit()
    assert not trainer.task.seen


def test_explain_shows_each_stage():
    stages = [
        Stage(name="head", steps=2, policies=[HEAD_ONLY]),
        Stage(epochs=2, task={"layers": 3}),
    ]
    first, second = toy_trainer(stages=stages).explain()
    assert (first.name, first.steps, second.stage, second.steps) == ("head", 2, 2, 6)
    assert [row["name"] for row in first.rows if row["trainable"]] == ["head.weight", "head.bias"]
    assert "stages[0].policies[0]" in first.rows[0]["decided_by"]
    assert {row["name"]: row["trainable"] for row in second.rows}["body.2.weight"]


@pytest.fixture
def rows(tmp_path):
    return write_rows(tmp_path / "rows.json")


@pytest.mark.parametrize("step", [2, 3, 4, 6, 8])
def test_a_growing_model_resumes_at_and_across_boundaries(step, rows, tmp_path):
    levels_trainer(rows, tmp_path / "whole").fit()
    fit_until_stopped(levels_trainer(rows, tmp_path / "cut", stop_after(step)))
    levels_trainer(rows, tmp_path / "cut").fit(resume=True)
    assert_same_run(tmp_path / "cut", tmp_path / "whole")
    assert "2.weight" in weights(tmp_path / "cut")


def test_a_moved_run_folder_needs_no_training_data(rows, tmp_path):
    trainer = levels_trainer(rows, tmp_path / "run")
    trainer.fit()
    moved, new_rows = shutil.move(tmp_path / "run", tmp_path / "mövéd run"), tmp_path / "new.json"
    rows.rename(new_rows)
    trained = levels_trainer(rows, None).load(moved)
    count, batches = trained.encode(new_rows)
    expected = trainer.model[2](torch.tensor(json.loads(new_rows.read_text())))
    assert (count, trained.step, trained.task.level) == (10, 9, 2)
    torch.testing.assert_close(torch.cat(list(map(torch.from_numpy, batches))), expected)


def test_load_takes_a_finished_run_an_unfinished_one_or_a_checkpoint(tmp_path):
    result = toy_trainer(out=tmp_path / "done", train={"checkpoint_every": 6}).fit()
    fit_until_stopped(toy_trainer(out=tmp_path / "cut", on_event=stop_after(6)))
    done, cut = (toy_trainer().load(tmp_path / name) for name in ("done", "cut"))
    assert done.evaluate() == {"loss": result["loss"]}
    assert [record["index"] for record in done.predict(tmp_path)] == list(range(7))
    assert cut.step == 6
    elsewhere = toy_trainer(train={"device": "cuda:99"}).load(tmp_path / "done")
    assert elsewhere.evaluate() == pytest.approx(done.evaluate(), abs=1e-4)
    assert_identical(
        values(cut), values(toy_trainer().load(checkpoints.path_of(tmp_path / "done", 6)))
    )
    with pytest.raises(CheckpointError, match="no trained weights"):
        toy_trainer().load(tmp_path)


def test_a_task_that_saves_nothing_says_that_it_needs_its_data(rows, tmp_path):
    class Forgetful(Levels):
        save, restore = pr.Task.save, pr.Task.restore

    toy_trainer(Forgetful(), data=Data(train=rows), out=tmp_path / "run").fit()
    assert toy_trainer(Forgetful(), data=Data(train=rows)).load(tmp_path / "run").task.width == 3
    rows.unlink()
    with pytest.raises(DataError, match="needs its training data"):
        toy_trainer(Forgetful(), data=Data(train=rows)).load(tmp_path / "run")


@pytest.mark.parametrize("kind", ["file", "finished", "unfinished"])
def test_warm_start_loads_the_selected_parameters_alone(kind, tmp_path):
    toy_trainer(out=tmp_path, seed=1).fit()
    earlier = weights(tmp_path)
    if kind == "unfinished":
        (tmp_path / "result.json").unlink()
        (tmp_path / "weights.safetensors").unlink()
    source = tmp_path / "weights.safetensors" if kind == "file" else tmp_path
    start = WarmStart(
        source=source, select=pr.Selector(name="body.1.*"), prefixes={"body.1": "body.0"}
    )
    warm, cold = (
        toy_trainer(Toy(layers=2), optimizer=pr.SGD(lr=0.0), warm_start=starts)
        for starts in ([start], [])
    )
    warm.fit()
    cold.fit()
    loaded = {f"body.1.{leaf}": earlier[f"body.0.{leaf}"] for leaf in ("weight", "bias")}
    assert_identical(values(warm), values(cold) | loaded)


def test_warm_start_names_what_is_missing_and_is_not_repeated_on_resume(tmp_path):
    toy_trainer(out=tmp_path / "earlier").fit()
    starts = [WarmStart(source=tmp_path / "earlier")]
    with pytest.raises(CheckpointError, match=r"(?s)body.1.weight.*body.1.bias"):
        toy_trainer(Toy(layers=2), warm_start=starts).fit()
    fit_until_stopped(toy_trainer(warm_start=starts, out=tmp_path / "run", on_event=stop_after(4)))
    shutil.rmtree(tmp_path / "earlier")
    assert toy_trainer(warm_start=starts, out=tmp_path / "run").fit(resume=True)["steps"] == 10


@pytest.mark.parametrize(
    ("rule", "tolerance"),
    [
        (pr.Adam(lr=1, betas=(0.5, 0.5)), 0),
        (pr.RowWiseAdagrad(lr=9), 0),
        (pr.TorchRule(torch.optim.NAdam, lr=1), 0),
        (pr.SGD(lr=0.01, momentum=0.9, state_bits=8), 0.02),  # narrow only once it has grown
    ],
)
def test_a_table_that_grows_keeps_its_rows_and_their_state(rule, tolerance):
    def train(settings):
        stages, seen = [Stage(steps=3), Stage(steps=2, task=settings)], []
        options = {"stages": stages, "on_event": seen.append, "train": {"backend": "torch"}}
        trainer = toy_trainer(Table(), optimizer=rule, **options)
        trainer.fit()
        return trainer.model["table"], [e.text for e in seen if isinstance(e, events.Notice)]

    (kept, silence), (grown, notices) = train({}), train({"rows": 110, "width": 2})
    torch.testing.assert_close(grown[:100], kept, rtol=tolerance, atol=0)
    assert (grown[100:] > 0).all() and not silence
    assert notices == ["The model has grown: 'other' has 1 new column, 'table' has 10 new rows."]


def test_a_parameter_that_shrinks_starts_afresh_with_a_notice():
    stages, seen = [Stage(steps=1), Stage(steps=1, task={"rows": 5})], []
    toy_trainer(Table(), stages=stages, on_event=seen.append).fit()
    assert [event.text for event in seen if isinstance(event, events.Notice)] == [
        "Reshaped, so starting afresh: 'table'.",
        "The optimizer's state starts afresh for 'table'.",
    ]
