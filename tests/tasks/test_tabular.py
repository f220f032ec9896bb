import gc
import pickle
import random

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from sklearn import metrics

import paramreg as pr
from paramreg.data import spool, tables
from paramreg.data.cells import category
from paramreg.errors import ConfigError, DataError
from paramreg.tasks.tabular import Tabular
from paramreg.tasks.tabular.features import Features, hash_cross
from paramreg.tasks.tabular.target import area_under_roc
from paramreg.training import Precision, Stage
from tests.tasks.training import trainer

COLUMNS = {"target": "sold", "numeric": ["size"], "categorical": ["shape", "colour"]}


def rows(count, seed=0):
    """Red squares and blue discs sell, which neither column shows by itself."""
    draw = random.Random(seed)
    for _ in range(count):
        shape, colour = draw.choice(["square", "disc"]), draw.choice(["red", "blue"])
        sold = (shape == "square") == (colour == "red")
        yield f"{draw.uniform(0, 50):.2f},{shape},{colour},{sold:d}"


@pytest.fixture
def save(tmp_path):
    def write(lines, name="train.csv", header="size,shape,colour,sold"):
        (tmp_path / name).write_text("\n".join([header, *lines]), encoding="utf-8")
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("crosses", "frozen", "learns"),
    [([["shape", "colour"]], "deep.*", True), ([], "deep.*", False), ([], "wide.*", True)],
)
def test_an_interaction_needs_a_cross_or_the_deep_part(save, crosses, frozen, learns):
    train, test = save(rows(400)), save(rows(200, seed=1), "test.csv")
    task = Tabular(**COLUMNS, crosses=crosses)
    policies = [pr.Policy(name=frozen, frozen=True)]
    auc = trainer(task, train, test, steps=50, policies=policies).fit()["auc"]
    assert auc > 0.99 if learns else auc < 0.7


@pytest.mark.parametrize("params", ["float32", "bfloat16"])
def test_metrics_agree_with_scikit_learn_on_the_predictions(save, tmp_path, params):
    def run(**more):
        task = Tabular(**COLUMNS)
        return trainer(task, train, test, steps=4, precision=Precision(params=params), **more)

    lines = list(rows(101, seed=1))
    train, test = save(rows(200)), save(lines, "test.csv")
    result = run(out=tmp_path / "run").fit()
    train.unlink()
    unlabelled = save([line[:-2] for line in lines], "new.csv", "size,shape,colour")
    records = run().load(tmp_path / "run").predict(unlabelled)
    chances = np.array([record["probability"] for record in records])
    labels = [int(line[-1]) for line in lines]
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(labels, chances), abs=1e-3)
    assert result["loss"] == pytest.approx(metrics.log_loss(labels, chances), rel=1e-4)
    assert result["accuracy"] == pytest.approx(metrics.accuracy_score(labels, chances > 0.5))


@pytest.mark.parametrize("objective", ["binary", "multiclass", "regression"])
def test_weighted_metrics_of_each_objective_agree_with_scikit_learn(tmp_path, objective):
    draw = np.random.default_rng(0)
    x, weights = draw.normal(size=200), draw.integers(4, size=200)
    noisy = x + draw.normal(0, 0.2, 200)
    y = {
        "binary": noisy > 0,
        "multiclass": np.array(["Low", "Mid", "High"])[np.digitize(noisy, [-0.5, 0.5])],
        "regression": 1e6 + 500 * noisy,
    }[objective]
    path, unlabelled = tmp_path / "all.parquet", tmp_path / "x.parquet"
    pyarrow.parquet.write_table(pyarrow.table({"x": x, "y": y, "w": weights}), path)
    pyarrow.parquet.write_table(pyarrow.table({"x": x}), unlabelled)
    task = Tabular(target="y", numeric="x", weight="w", objective=objective, hidden=[8])
    run = trainer(task, path, path, steps=40, lr=0.03, out=tmp_path / "run")
    result, trained = run.fit(), run.load(tmp_path / "run")
    found = np.array([next(iter(record.values())) for record in trained.predict(unlabelled)])
    oracles = {
        "binary": {"auc": metrics.roc_auc_score, "loss": metrics.log_loss},
        "multiclass": {"accuracy": metrics.accuracy_score},
        "regression": {
            "r2": metrics.r2_score,
            "rmse": metrics.root_mean_squared_error,
            "mae": metrics.mean_absolute_error,
        },
    }[objective]
    for name, oracle in oracles.items():
        assert result[name] == pytest.approx(oracle(y, found, sample_weight=weights), rel=1e-4)
    assert result[next(iter(oracles))] > 0.8
    count, batches = trained.encode(unlabelled)
    assert np.concatenate(list(batches)).shape == (count, 8) == (200, 8)


def test_a_weight_counts_as_that_many_copies_of_the_row(save):
    def weights_after(lines, **settings):
        path = save(lines, header="shape,sold,w")
        task = Tabular(target="sold", categorical="shape", min_count=1, **settings)
        run = trainer(task, path, path, steps=3, batch_size=len(lines))
        return run.fit(), run.model.state_dict()

    weighted = weights_after(["disc,1,3", "disc,0,1", "square,0,2", "square,1,0"], weight="w")
    copied = weights_after(["disc,1,"] * 3 + ["disc,0,"] + ["square,0,"] * 2)
    torch.testing.assert_close(weighted, copied, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "cells", "message"),
    [
        ({"weight": "w"}, ["0,1", "1,-2"], "line 3, column 'w': '-2' is not a weight"),
        ({"weight": "w"}, ["0,", "1,2"], "line 2, column 'w': '' is not a weight"),
        ({"weight": "w"}, ["0,0", "1,0"], "every weight is 0"),
        ({"objective": "regression"}, ["0.5,", "NA,"], "line 3, column 'sold': 'NA' is missing"),
        ({"objective": "multiclass"}, ["a,", "A,"], "two or more classes"),
        ({"objective": "multiclass"}, ["a,", "b,", ","], "line 4.*none of the classes"),
        ({"objective": "multiclass"}, [f"{n}.5," for n in range(101)], "regression"),
        ({}, ["3.5,", "7,", "9,"], "task.objective"),
    ],
)
def test_bad_targets_and_weights_are_named(save, settings, cells, message):
    path = save([f"1,{cell}" for cell in cells], header="size,sold,w")
    with pytest.raises(DataError, match=message):
        Tabular(target="sold", numeric="size", **settings).dataset(path, "train")


def genres(count, seed=0):
    """A film sells if most of its genres are even. Its cast does not matter."""
    draw = random.Random(seed)
    for _ in range(count):
        own = draw.sample(range(30), draw.choice([3, 5]))
        cast = " ".join(draw.sample("abcd", draw.randrange(3)))
        yield f"{'|'.join(f'g{n}' for n in own)},{cast},{2 * sum(n % 2 for n in own) < len(own):d}"


@pytest.mark.parametrize("frozen", ["deep.*", "wide.*"])
def test_bags_are_learnt_where_categories_bring_a_warning(save, frozen):
    train, test = (save(genres(400, n), f"{n}.csv", "genres,cast,sold") for n in (0, 1))
    with pytest.warns(UserWarning, match="'genres': 100% of its cells.*task.bags"):
        Tabular(target="sold", categorical="genres").dataset(train, "train")
    task = Tabular(target="sold", bags={"genres": "|", "cast": " "})
    policies = [pr.Policy(name=frozen, frozen=True)]
    assert trainer(task, train, test, steps=60, lr=0.03, policies=policies).fit()["auc"] > 0.97


def test_a_bag_is_a_set_however_it_is_written(save, tmp_path):
    task = Tabular(target="sold", bags={"tags": "|"}, min_count=1)
    data = task.dataset(save(["a|b,1", " B | a|a|,0", ",1", "|,0"], header="tags,sold"), "train")
    pyarrow.parquet.write_table(pyarrow.table({"tags": [["b", "a"], None]}), tmp_path / "lists")
    both, same, empty, bare, listed, null = (
        row["items"].tolist() for row in [*data, *task.dataset(tmp_path / "lists", "predict")]
    )
    assert both == same == listed
    assert empty == bare == null
    assert len({*both, *empty}) == 3


def test_pieces_of_several_files_on_disk_give_the_samples_of_one_in_memory(
    save, tmp_path, monkeypatch
):
    def opened(*paths):
        task = Tabular(**COLUMNS, bags={"genres": "|"}, crosses=[["size", "shape"]])
        return task, task.combined_dataset(paths, "train")

    lines = [
        f"{row},{film.split(',')[0]}" for row, film in zip(rows(900), genres(900), strict=True)
    ]
    parts = {"all": lines, "first": lines[:600], "second": lines[600:]}
    whole, *halves = (
        save(part, name, "size,shape,colour,sold,genres") for name, part in parts.items()
    )
    task, expected = opened(whole)
    monkeypatch.setenv("PARAMREG_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tables, "_CELLS_IN_A_PIECE", 1)
    monkeypatch.setattr(spool, "_MAX_IN_MEMORY", 12_000)
    streaming, data = opened(*halves)
    assert len(pickle.dumps(data)) < 5000
    order = np.random.default_rng(0).permutation(900).tolist()
    batch = streaming.collate(pickle.loads(pickle.dumps(data)).__getitems__(order))
    torch.testing.assert_close(batch, task.collate(expected.__getitems__(order)))
    assert list(tmp_path.glob("cache/*/*"))
    del data
    gc.collect()
    assert not list(tmp_path.glob("cache/*/*"))


def test_a_stage_with_other_categories_moves_their_rows(save):
    def predictions(*stages):
        task = Tabular(**COLUMNS, crosses=[["shape", "colour"]])
        still = {"optimizer": pr.SGD(lr=0.0), "steps": 1}
        stages = [Stage(steps=20), *(Stage(task=changes, **still) for changes in stages)]
        return trainer(task, train, test, steps=None, stages=stages).fit()["loss"]

    train, test = save([*rows(200), "1,arc,amber,1"]), save(rows(50, seed=1), "test.csv")
    changes = {"min_count": 1, "categorical": ["colour", "shape"]}
    assert predictions(changes, changes | {"dropout": 0.1}) == pytest.approx(predictions())


def test_tied_scores_count_as_half():
    scores, labels = np.random.default_rng(0).integers([[4], [2]], size=(2, 200))
    assert area_under_roc(scores, labels) == pytest.approx(metrics.roc_auc_score(labels, scores))


def test_missing_rare_and_unseen_values(save):
    task = Tabular(**COLUMNS)
    task.dataset(save([*rows(100), "1,star,red,1", *["2,?,red,0"] * 3]), "train")
    lines = ["25,star,red,1", ",ring,RED,1", "1e300,,red,1", "25,disc,red,1"]
    rare, unseen, missing, common = task.dataset(save(lines, "test.csv"), "test")
    assert rare["ids"][1] == unseen["ids"][1]
    assert len({rare["ids"][1], missing["ids"][1], common["ids"][1]}) == 3
    assert unseen["ids"][2] == common["ids"][2]
    assert unseen["numbers"] == 0
    assert unseen["ids"][0] not in (common["ids"][0], missing["ids"][0])
    assert missing["numbers"] == 10

    with pytest.warns(UserWarning, match="column 'shape': no value is known"):
        task.dataset(save(["1,carré,red,1"] * 20, "test.csv"), "test")


def test_a_number_is_one_category_however_it_is_written(save):
    task = Tabular(target="sold", numeric="size", categorical="size", min_count=1)
    lines = ["1200;1", "1.200,00;0", "1,2e3;1", "7;0"]
    ids = [row["ids"].item() for row in task.dataset(save(lines, header="size;sold"), "train")]
    assert ids[0] == ids[1] == ids[2] != ids[3]


def test_crosses_spread_over_their_rows():
    first, second = np.divmod(np.arange(100 * 100), 100)
    hashes = hash_cross(0, [first, second], 2**14)
    expected = 2**14 * (1 - np.exp(-(100**2) / 2**14))
    assert len(set(hashes)) == pytest.approx(expected, rel=0.03)
    assert (hashes == hash_cross(1, [first, second], 2**14)).mean() < 0.01


def test_the_hash_that_saved_weights_rely_on_is_unchanged():
    value = 0
    for part in (3 + 1, 5, 70_000):
        value = (value + part) * 0x9E3779B97F4A7C15 % 2**64
        value ^= value >> 32
    assert hash_cross(3, [np.array([5]), np.array([70_000])], 1000).item() == value % 1000


@pytest.mark.parametrize(
    ("cells", "positive", "expected"),
    [
        (["1.0", "0", "TRUE", "No"], None, [1, 0, 1, 0]),
        (["-1", "1"], None, [0, 1]),
        (["<=50K", ">50K.", ">50k"], ">50K", [0, 1, 1]),
        (["0", "1"], "0", [1, 0]),
        (["1", "2"], None, "found '1', '2'.*task.positive"),
        (["a", "b"], "c", "one of them 'c'"),
        (["1", "1"], None, "expected two classes"),
        (["0", "0", "1", "2"], None, "line 5, column 'sold': '2' is neither '0' nor '1'"),
        (["0", "1", ""], None, "line 4, column 'sold': '' is neither"),
    ],
)
def test_the_target_has_two_known_classes(save, cells, positive, expected):
    task = Tabular(**COLUMNS, positive=positive)
    path = save(f"1,disc,red,{cell}" for cell in cells)
    if isinstance(expected, str):
        with pytest.raises(DataError, match=expected):
            task.dataset(path, "train")
    else:
        assert [row["labels"] for row in task.dataset(path, "train")] == expected


def test_a_stage_may_add_columns(save, tmp_path):
    def run(**more):
        task = Tabular(target="sold", categorical="shape")
        stages = [Stage(steps=2), Stage(steps=50, task={"categorical": ["shape", "colour"]})]
        return trainer(task, train, steps=None, stages=stages, **more)

    train = save(rows(400))
    result = run(out=tmp_path / "run").fit()
    assert result["auc"] > 0.99
    assert run().load(tmp_path / "run").evaluate()["loss"] == pytest.approx(result["loss"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"numeric": [], "categorical": []}, "at least one column"),
        ({"numeric": ["Sold"]}, "must not also be an input"),
        ({"crosses": ["shape", "colour"]}, "groups of two or more"),
        ({"crosses": [["shape", "color"]]}, "Did you mean 'colour'"),
        ({"objective": "ranking"}, "objective must be binary, multiclass or"),
        ({"objective": "regression", "positive": "1"}, "positive is only for"),
        ({"bags": {"shape": "|"}}, "neither numeric nor categorical"),
        ({"bags": {"tags": ""}}, "each with its separator"),
        ({"hidden": [8, 0]}, "hidden takes positive integers"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        Tabular(**COLUMNS | settings)


def test_categories_that_an_earlier_release_saved_from_parquet_are_still_found():
    features = Features({}, {"a": ["1.0000000001e+10", "2024-03-01 10:20:30.000", "1e-05"]}, {})
    cells = [category("10000000001.0"), category("2024-03-01 10:20:30"), "1e-05", "other"]
    assert features._look_up("a", cells).tolist() == [1, 2, 3, 0]
