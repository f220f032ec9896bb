import json
import math
import re
import shutil
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

from paramreg.cli import main
from paramreg.data.labelled_text import Example
from paramreg.errors import ConfigError, DataError
from paramreg.experiment import load_experiment
from paramreg.tasks.multilabel import Multilabel
from paramreg.training import Data, Precision, Stage, launch
from tests.tasks.multilabel.topics import HASHED, Cut, cut_after, staged

REPOSITORY = Path(__file__).parents[3]
EXACT = {"rtol": 0, "atol": 0}


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture(scope="module")
def whole(root):
    """The weights and the result of a run that nothing disturbed."""
    trainer = staged(root)
    result = trainer.fit()
    return trainer.model.state_dict(), result


def test_it_learns_and_its_metrics_are_those_of_its_predictions(root, tmp_path):
    trainer = staged(root, tmp_path, steps=(15, 25, 80))
    result = trainer.fit()
    assert result["p@1"] > 0.8  # chance is 0.05
    records = list(trainer.load(tmp_path).predict(root / "test.jsonl"))
    truths = [set(row["labels"]) for row in rows_of(root / "test.jsonl")]
    for k in (1, 3, 5):
        hits = [len(t & set(r["labels"][:k])) for t, r in zip(truths, records, strict=True)]
        assert result[f"p@{k}"] == pytest.approx(np.mean(hits) / k)
    assert all(r["scores"] == sorted(r["scores"], reverse=True) for r in records)


def test_each_stage_adds_a_head(root):
    shapes = [{row["name"]: row["shape"] for row in plan.rows} for plan in staged(root).explain()]
    names = ["encoder.weight", "heads.1.weight", "heads.2.weight", "heads.3.weight"]
    assert [list(stage) for stage in shapes] == [names[:2], names[:3], names]
    assert [list(shape) for shape in shapes[2].values()] == [[512, 32], [3, 33], [9, 33], [27, 33]]


@pytest.mark.parametrize("step", [2, 3, 4, 6, 8])
def test_resume_is_exact_before_at_and_after_a_boundary(root, tmp_path, whole, step):
    with pytest.raises(Cut):
        staged(root, tmp_path, on_event=cut_after(step), checkpoint_every=1).fit()
    trainer = staged(root, tmp_path)
    assert len(next(trainer.load(tmp_path).predict(root / "test.jsonl"))["labels"]) == 5
    assert trainer.fit(resume=True) == whole[1]
    torch.testing.assert_close(trainer.model.state_dict(), whole[0], **EXACT)


def test_resume_is_exact_in_half_precision_with_dropout(root, tmp_path):
    options = {
        "task": attrs.evolve(HASHED, dropout=0.2),
        "sections": {"precision": Precision(params="bfloat16")},
    }
    staged(root, tmp_path / "whole", **options).fit()
    with pytest.raises(Cut):
        staged(root, tmp_path / "cut", on_event=cut_after(3), **options).fit()
    staged(root, tmp_path / "cut", **options).fit(resume=True)
    first, second = (load_file(tmp_path / run / "weights.safetensors") for run in ("whole", "cut"))
    torch.testing.assert_close(first, second, **EXACT)


def test_loader_workers_and_accumulation_change_nothing(root, whole):
    for train, tolerance in ({"workers": 2}, EXACT), ({"accumulation": 4}, {}):
        trainer = staged(root, **train)
        trainer.fit()
        torch.testing.assert_close(trainer.model.state_dict(), whole[0], **tolerance)


@pytest.mark.slow
def test_two_ranks_match_one_from_the_start_and_from_a_boundary(root, whole, monkeypatch):
    with pytest.raises(Cut):
        staged(root, root / "resumed", on_event=cut_after(3)).fit()
    monkeypatch.chdir(REPOSITORY)
    assert launch(2, [str(root)], module="tests.tasks.multilabel.topics") == 0
    for name in ("fresh", "resumed"):
        first, second = (torch.load(root / f"{name}-{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(first, second, **EXACT)
        torch.testing.assert_close(first, whole, rtol=1e-5, atol=1e-5)


def test_lazy_batches_equal_those_of_a_corpus_in_memory(root):
    task = attrs.evolve(HASHED, lead=1.0)
    lazy = task.dataset(root / "train.jsonl", "train")
    task.build_model(lazy)
    rows = [Example(row["text"], row["labels"]) for row in rows_of(root / "train.jsonl")]
    eager = task.collate(rows)
    ids, weights = (eager.tokens[n].tensor_split(eager.tokens.offsets[1:]) for n in (0, 2))
    for chosen in np.random.default_rng(0).permutation(len(rows)).reshape(-1, 12).tolist():
        batch = task.collate(lazy.__getitems__(chosen))
        assert torch.equal(batch.tokens.indices, torch.cat([ids[n] for n in chosen]))
        assert torch.equal(batch.tokens.weights, torch.cat([weights[n] for n in chosen]))
        assert batch.tokens.offsets.diff().tolist() == [len(ids[n]) for n in chosen[:-1]]
        assert torch.equal(batch.labels, eager.labels[chosen, : batch.labels.shape[1]])


def test_predict_and_encode_need_only_the_moved_run_folder(root, tmp_path, capsys):
    rows = rows_of(root / "train.jsonl")
    (tmp_path / "a.txt").write_text("".join(row["text"] + "\n" for row in rows))
    (tmp_path / "a.labels").write_text("".join(",".join(row["labels"]) + "\n" for row in rows))
    small = ["task.rows=512", "task.width=32", "train.backend=torch", "stages.1.epochs=60"]
    run, moved, texts = tmp_path / "run", tmp_path / "où", tmp_path / "new.txt"
    train = ["train", str(REPOSITORY / "configs/debtags.yaml"), f"data.train={tmp_path}/a.txt"]
    assert main([*train, *small, "--out", str(run)]) == 0
    shutil.move(run, moved)
    (tmp_path / "a.txt").unlink()
    texts.write_text("a ad adg\nno known word\nc cf cfi\n")
    capsys.readouterr()

    assert main(["predict", str(moved), "--data", str(texts)]) == 0
    records = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert [record["labels"][0] for record in records[::2]] == ["adg", "cfi"]
    assert main(["encode", str(moved), "--data", str(texts), "--out", f"{tmp_path}/e.npy"]) == 0
    embeddings = np.load(tmp_path / "e.npy")
    assert embeddings.shape == (3, 32)
    assert embeddings.any(1).tolist() == [True, False, True]


def test_a_tree_with_fewer_labels_than_places_and_rows_without_labels(tmp_path):
    rows = [{"text": "same words", "labels": labels} for labels in (["a"], [], ["a", "b"])]
    for name in ("train.jsonl", "test.jsonl"):
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    trainer = staged(tmp_path, tmp_path / "run", batch_size=1)
    assert trainer.fit()["p@5"] == pytest.approx(3 / 15)
    records = trainer.load(tmp_path / "run").predict(tmp_path / "test.jsonl")
    assert [(sorted(r["labels"]), len(r["scores"])) for r in records] == [(["a", "b"], 2)] * 3


def test_held_out_rows_teach_nothing(tmp_path):
    rows = [{"text": f"word w{n}", "labels": [str(n)]} for n in range(20)]
    (tmp_path / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trainer = staged(tmp_path, steps=(1, 1, 1))
    trainer.data = Data(train=tmp_path / "train.jsonl")
    with pytest.warns(UserWarning, match="none of the labels that were trained on"):
        assert trainer.fit()["p@5"] == 0
    assert len(trainer.model.state_dict()["heads.3.weight"]) == 18


def test_labels_that_differ_in_case_are_pointed_out(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "t", "labels": ["Perl", "perl"]}\n' * 2)
    task = attrs.evolve(HASHED)
    with pytest.warns(UserWarning, match="both 'Perl' and 'perl'"):
        task.build_model(task.dataset(tmp_path / "a.jsonl", "train"))


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        ('{"text": "t", "labels": []}\n' * 2, "No row of data.train has a label"),
        ('{"text": "t", "labels": ["a"]}\n', "Lower task.min_count"),
        ('{"text": "t", "labels": ["a"]}\n{"text"\n', r"train\.jsonl, line 2"),
        ("\n", "holds no samples"),
    ],
)
def test_useless_data_is_refused_before_training(root, tmp_path, content, problem):
    (tmp_path / "train.jsonl").write_text(content)
    shutil.copy(root / "test.jsonl", tmp_path)
    heard = []
    with pytest.raises(DataError, match=problem):
        staged(tmp_path, on_event=heard.append).fit()
    assert not heard


@pytest.mark.parametrize(
    "settings",
    [{"level": 3}, {"level": 0}, {"levels": 33}, {"lead": -1}, {"encoder_config": {"a": 1}}],
    ids=str,
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ConfigError, match=f"^{next(iter(settings))} "):
        Multilabel(**settings)


@pytest.mark.parametrize(
    ("second", "problem"),
    [({"level": 1}, "goes back from task.level 2 to 1"), ({"width": 8}, "changes task.width")],
)
def test_a_stage_cannot_undo_what_was_trained(root, second, problem):
    trainer = staged(root)
    trainer.stages = [Stage(steps=1, task={"level": 2}), Stage(steps=1, task=second)]
    with pytest.raises(ConfigError, match=problem):
        trainer.fit()


@pytest.mark.slow
def test_the_shipped_config_learns_debtags(shared):
    data = [
        f"data.{split}={shared(f'data/debtags/{split}.jsonl.gz')}" for split in ("train", "test")
    ]
    short = ["task.width=64", "stages.1.epochs=1", "stages.0.steps=10"]
    experiment = load_experiment(REPOSITORY / "configs/debtags.yaml", data + short)
    result = experiment.trainer().fit()
    assert result["p@1"] > 0.7 and math.isfinite(result["loss"])


def test_the_manual_lists_each_setting_with_its_default():
    manual = (REPOSITORY / "docs/text.md").read_text(encoding="utf-8")
    section = manual.partition("\n## Settings\n")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| `([^|]*)` \|", section, re.MULTILINE)
    defaults = attrs.asdict(Multilabel(), filter=lambda field, _: field.init)
    assert {key: yaml.safe_load(default) for key, default in rows} == defaults


def test_a_folder_named_hashed_is_not_taken_for_an_encoder(tmp_path):
    (tmp_path / "hashed").mkdir()
    (tmp_path / "a.yaml").write_text("task: {type: multilabel, encoder: hashed}\ntrain: {steps: 1}")
    assert load_experiment(tmp_path / "a.yaml").trainer().task.encoder == "hashed"
