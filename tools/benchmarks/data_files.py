"""The tabular and image tasks on users' files: scores beside linear models, and memory."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.csv
import pyarrow.parquet
import yaml
from PIL import Image
from sklearn import datasets, linear_model, metrics, model_selection, pipeline, preprocessing

from benchmarks.resident import in_child, paramreg
from paramreg.experiment import load_experiment

ROWS, IMAGES, SPLITS = 100_000, 2000, 5


def write_config(path, task, train, lr=3e-3, **sections):
    optimizer = {"type": "adamw", "lr": {"type": "cosine", "start": lr, "end": 0}}
    train = {"device": "cpu", "backend": "torch", **train}  # compiling would hide the data's memory
    path.write_text(
        yaml.safe_dump({"task": task, "optimizer": optimizer, "train": train} | sections)
    )
    return path


def scores(folder, name, objective, peer, metric, epochs):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    columns, found = [f"x{n}" for n in range(x.shape[1])], []
    task = {"type": "tabular", "target": "y", "objective": objective, "numeric": columns}
    data = {split: str(folder / f"{split}.parquet") for split in ("train", "test")}
    config = write_config(folder / "a.yaml", task, {"epochs": epochs}, data=data)
    for train, test in model_selection.KFold(SPLITS, shuffle=True, random_state=0).split(x):
        for path, rows in zip(data.values(), (train, test), strict=True):
            table = pyarrow.table([*x[rows].T, y[rows]], [*columns, "y"])
            pyarrow.parquet.write_table(table, path)
        linear = pipeline.make_pipeline(preprocessing.StandardScaler(), peer).fit(
            x[train], y[train]
        )
        oracle = metrics.accuracy_score if metric == "accuracy" else metrics.root_mean_squared_error
        ours = load_experiment(config).trainer().fit()[metric]
        found.append((ours, oracle(y[test], linear.predict(x[test]))))
    ours, theirs = np.mean(found, axis=0)
    folds = " ".join(f"{a:.4g}/{b:.4g}" for a, b in found)
    print(f"{name}: {metric} {ours:.4g} beside {type(peer).__name__}'s {theirs:.4g} ({folds})")


def write_table(path, rows):
    draw = np.random.default_rng(0)
    columns = {f"x{n}": draw.normal(size=rows).round(3) for n in range(6)}
    columns |= {f"c{n}": draw.integers(1000, size=rows) for n in range(3)}
    write = pyarrow.csv.write_csv if path.suffix == ".csv" else pyarrow.parquet.write_table
    write(pyarrow.table(columns | {"y": columns["x0"] > 0}), path)
    numeric, categorical = list(columns)[:6], list(columns)[6:]
    return {"type": "tabular", "target": "y", "numeric": numeric, "categorical": categorical}


def write_images(path, count):
    draw = np.random.default_rng(0)
    for number in range(count):
        (path / str(number % 4)).mkdir(parents=True, exist_ok=True)
        pixels = draw.integers(256, size=(64, 64, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(path / str(number % 4) / f"{number}.jpg")
    return {"type": "image_classifier", "channels": [8, 8], "hidden": [], "flip": True}


def memory(folder, name, write, count):
    peaks = []
    for size in (count, 10 * count):
        data, run = folder / f"{size}-{name}", folder / f"run-{size}-{name}"
        loop = {"steps": 50, "batch_size": 64}
        config = write_config(folder / "a.yaml", write(data, size), loop, data={"train": str(data)})
        peaks.append(in_child(paramreg, "train", config, "--out", run)[2] / 1e6)
    print(
        f"peak memory, {count:,} {name} -> ten times as many: {peaks[0]:.0f} -> {peaks[1]:.0f} MB"
    )


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        scores(folder, "diabetes", "regression", linear_model.Ridge(), "rmse", 5)
        scores(folder, "digits", "multiclass", linear_model.LogisticRegression(), "accuracy", 10)
        memory(folder, "rows.csv", write_table, ROWS)
        memory(folder, "rows.parquet", write_table, ROWS)
        memory(folder, "images", write_images, IMAGES)
