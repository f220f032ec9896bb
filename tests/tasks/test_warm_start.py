"""Rows follow what they stand for when a run starts from another, on other data."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import paramreg as pr
from paramreg.tasks.image_classifier import ImageClassifier
from paramreg.tasks.language_model import LanguageModel
from paramreg.tasks.multilabel import Multilabel
from paramreg.tasks.tabular import Tabular
from paramreg.training import Data, Train, WarmStart
from tests.tasks.multilabel.topics import Cut, cut_after, write_rows
from tests.tasks.training import trainer

RELEASED = Path(__file__).parents[1] / "release" / "stored"


@pytest.fixture
def restart(tmp_path):
    """Train on ``old``, and start from that on ``new`` without moving. Returns both models."""

    def run(make_task, old, new, steps=20):
        first = trainer(make_task(), old, old, steps=steps, lr=0.03, out=tmp_path / "old")
        first.fit()
        start = [WarmStart(source=tmp_path / "old")]
        second = trainer(
            make_task(), new, new, steps=1, lr=0, warm_start=start, out=tmp_path / "new"
        )
        second.fit()
        return first.load(tmp_path / "old"), second.load(tmp_path / "new")

    return run


def values(trained, path):
    return [pytest.approx(record, rel=1e-4, abs=1e-6) for record in trained.predict(path)]


def shop(path, items, classes="01", shift=0):
    draw, lines = random.Random(0), ["item,shop,tags,price,y"]
    for _ in range(300):
        item, other = draw.choices(items, k=2)
        label = classes[(item + (shop := draw.randrange(2))) % len(classes)]
        lines.append(f"i{item},s{shop},t{item}|t{other},{draw.randrange(4) + shift},{label}")
    path.write_text("\n".join(lines))
    return path


def tabular(**settings):
    columns = {"numeric": "price", "categorical": ["item", "shop"], "bags": {"tags": "|"}}
    crosses = [["item", "shop"], ["price", "item"]]
    return lambda: Tabular(target="y", **columns, crosses=crosses, cross_rows=512, **settings)


@pytest.mark.parametrize("objective", ["binary", "regression"])
@pytest.mark.parametrize("items", [[0, *range(2, 10)], range(15)], ids=["replaced", "more"])
def test_known_categories_predict_as_before_and_new_ones_start_fresh(
    restart, tmp_path, objective, items
):
    old, new = shop(tmp_path / "old.csv", range(1, 10)), shop(tmp_path / "new.csv", items)
    before, after = restart(tabular(objective=objective), old, new)
    common = shop(tmp_path / "common.csv", range(2, 10))
    assert list(after.predict(common)) == values(before, common)
    (row, *_) = after.task.dataset(shop(tmp_path / "fresh.csv", [0]), "test")
    wide = after.model.state_dict()["wide.weight"]
    assert wide[row["ids"][1]] == 0 != wide[row["ids"][2]]


def test_a_table_keeps_the_scores_of_known_classes(restart, tmp_path):
    old, new = (
        shop(tmp_path / "old.csv", range(9), "bcd"),
        shop(tmp_path / "new.csv", range(9), "dacb"),
    )
    outputs = []
    for trained in restart(tabular(objective="multiclass"), old, new):
        batch = trained.task.collate(list(trained.task.dataset(old, "predict")))
        outputs.append(trained.model(batch["numbers"], batch["ids"], batch["bags"]))
    torch.testing.assert_close(outputs[1][:, 1:], outputs[0])


def test_a_warm_started_table_resumes_exactly(tmp_path):
    def run(out, **more):
        return pr.Trainer(
            tabular(objective="regression")(),
            data=Data(train=shop(tmp_path / "new.csv", range(12), shift=1)),
            optimizer=pr.Adam(lr=0.01),
            train=Train(steps=4, checkpoint_every=2, backend="torch"),
            warm_start=[WarmStart(source=tmp_path / "old")],
            out=tmp_path / out,
            **more,
        )

    old = shop(tmp_path / "old.csv", range(3, 9))
    trainer(tabular(objective="regression")(), old, steps=3, out=tmp_path / "old").fit()
    whole = run("whole").fit()
    with pytest.raises(Cut):
        run("cut", on_event=cut_after(2)).fit()
    shutil.rmtree(tmp_path / "old")
    assert run("cut").fit(resume=True) == whole


def test_a_run_of_the_release_is_a_source(tmp_path):
    table = RELEASED / "data" / "table.csv"
    (tmp_path / "new.csv").write_text(table.read_text() + "50,Acle,1\n" * 3)
    columns = {"numeric": "size", "categorical": "town", "crosses": [["size", "town"]]}
    task = Tabular(target="sold", **columns, cross_rows=32, buckets=4, embedding=2, hidden=[4])
    start = [WarmStart(source=RELEASED / "tabular" / "finished")]
    run = trainer(task, tmp_path / "new.csv", steps=1, lr=0, warm_start=start, out=tmp_path / "run")
    run.fit()
    lines = (RELEASED / "tabular" / "predictions.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == values(run.load(tmp_path / "run"), table)


def test_characters_keep_their_vectors(restart, tmp_path):
    (tmp_path / "old.txt").write_text("bdf" * 20)
    (tmp_path / "new.txt").write_text("abcf" * 20)
    settings = {"layers": 1, "width": 8, "context": 4, "sample_length": 0}
    pair = restart(lambda: LanguageModel(**settings), tmp_path / "old.txt", tmp_path / "new.txt", 2)
    before, after = (trained.model.state_dict()["tokens.weight"] for trained in pair)
    assert torch.equal(after[[1, 3]], before[[0, 2]])
    assert not torch.isin(after[[0, 2]], before).any()


def test_image_classes_keep_their_scores(restart, tmp_path):
    pixels = np.random.default_rng(0).integers(200, size=(12, 4, 4), dtype=np.uint8)
    np.savez(tmp_path / "old.npz", x=pixels, y=list("bc" * 6))
    np.savez(tmp_path / "new.npz", x=pixels + 50, y=list("abc" * 4))
    outputs = []
    for trained in restart(
        lambda: ImageClassifier(hidden=[4], batch_norm=False),
        tmp_path / "old.npz",
        tmp_path / "new.npz",
        2,
    ):
        batch = trained.task.collate(list(trained.task.dataset(tmp_path / "old.npz", "test")))
        outputs.append(trained.model(batch["pixels"]))
    torch.testing.assert_close(outputs[1][:, 1:], outputs[0])


@pytest.mark.parametrize("added", [0, 5])
def test_words_and_labels_keep_their_rows(restart, tmp_path, added):
    old, new = (
        write_rows(tmp_path / "old.jsonl", 200, 0),
        write_rows(tmp_path / "new.jsonl", 200, 1),
    )
    with new.open("a") as file:
        file.writelines(
            json.dumps({"text": f"new{n}", "labels": [n]}) + "\n" for n in [*range(added)] * 2
        )
    rows = []
    for trained in restart(lambda: Multilabel(rows=512, width=8), old, new, steps=2):
        weights, task = trained.model.state_dict(), trained.task
        labels = dict(zip(task._labels, weights["heads.2.weight"].tolist(), strict=True))
        words = dict(zip(task._words.hashes, weights["encoder.weight"].tolist(), strict=False))
        rows.append((labels | words, weights["heads.1.weight"].tolist()))
    (before, old_clusters), (after, new_clusters) = rows
    assert len(before.keys() & after.keys()) > 100
    assert all(after[key] == before[key] for key in before.keys() & after.keys())
    assert (
        any(row in old_clusters for row in new_clusters) if added else new_clusters == old_clusters
    )
