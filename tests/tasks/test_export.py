"""Each built-in task's export gives the run's predictions in a process without paramreg."""

import csv
import json
import random
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from paramreg.tasks.image_classifier import ImageClassifier
from paramreg.tasks.language_model import LanguageModel
from paramreg.tasks.multilabel import Multilabel, heads
from paramreg.tasks.tabular import Tabular
from paramreg.training import Precision
from tests.tasks.training import trainer

WITHOUT_PARAMREG = """
import json, runpy, sys
sys.modules["paramreg"] = None
from PIL import Image

results = []
for folder, inputs in json.load(sys.stdin):
    if folder.endswith("photos"):
        inputs = [Image.open(path) for path in inputs]
    predict = runpy.run_path(f"{folder}/predict.py")["predict"]
    results.append(predict(inputs[:1]) + predict(inputs[1:]))
json.dump(results, sys.stdout)
"""
WORDS = ["red", "green", "blue", "cat", "dog", "bird", "one", "two"]


def table(folder, rng):
    rows = [
        {
            "age": rng.choice([None, 1e9, *range(30)]),
            "size": rng.choice([1, 2.5, None]),
            "town": rng.choice(["Oslo", "OSLO ", "Bern", "", f"rare{number}"]),
            "tags": ";".join(rng.sample(WORDS, rng.randrange(4))),
            "y": number % 2,
            "kind": rng.choice("abc"),
        }
        for number in range(40)
    ]
    with open(folder / "table.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return folder / "table.csv", folder / "table.csv", rows


def texts(folder, rng):
    rows = [rng.sample(WORDS, rng.randint(1, 5)) for _ in range(30)]
    records = [{"text": " ".join(words), "labels": words[:2]} for words in rows]
    records.append({"text": "unseen", "labels": ["red"]})
    (folder / "texts.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder / "texts.jsonl", folder / "texts.jsonl", [record["text"] for record in records]


def book(folder, rng):
    prompts = ["r", "green blue cat dog", "bird on"]
    (folder / "book.txt").write_text(" ".join(WORDS * 20))
    (folder / "prompts.txt").write_text("\n".join(prompts))
    return folder / "book.txt", folder / "prompts.txt", prompts


def arrays(folder, rng):
    images = np.random.default_rng(0).integers(256, size=(12, 6, 5), dtype=np.uint8)
    np.savez(folder / "images.npz", images=images, labels=np.arange(12) % 3)
    return folder / "images.npz", folder / "images.npz", images.tolist()


def photos(folder, rng):
    paths = [folder / "pictures" / "ab"[number // 3] / f"{number}.png" for number in range(6)]
    for number, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(number).integers(256, size=(9 + number, 8, 4))
        forms = [np.uint8(pixels[..., :3]), np.uint8(pixels), np.uint16(257 * pixels[..., 0])]
        exif = Image.Exif()
        exif[0x0112] = 6 if number % 2 else 1  # to be turned clockwise, or not at all
        Image.fromarray(forms[number % 3]).save(path, exif=exif)
    return folder / "pictures", folder / "pictures", list(map(str, paths))


def bert(folder):
    transformers = pytest.importorskip("transformers")
    (folder / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])
    )
    transformers.BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.BertConfig(vocab_size=13, num_hidden_layers=1, **sizes)
    transformers.BertModel(config).save_pretrained(folder)
    return folder


def check_exports(folder, cases, **sections):
    jobs, expected = [], []
    for name, (task, make_data) in cases.items():
        train, inputs_file, inputs = make_data(folder, random.Random(0))
        run = trainer(
            task, train, train, steps=8, batch_size=4, out=folder / f"{name}-run", **sections
        )
        run.fit()
        trained = run.load(folder / f"{name}-run")
        trained.export(folder / name)
        jobs.append((str(folder / name), inputs))
        expected.append(list(trained.predict(inputs_file)))
    command = [sys.executable, "-c", WITHOUT_PARAMREG]
    done = subprocess.run(command, input=json.dumps(jobs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    tolerance = 2e-2 if sections else 1e-5
    for name, found, records in zip(cases, json.loads(done.stdout), expected, strict=True):
        for ours, record in zip(found, records, strict=True):
            record.pop("file", None)
            assert ours.keys() == record.keys()
            for key, value in record.items():
                is_exact = key in ("label", "labels", "completion")
                assert ours[key] == (value if is_exact else pytest.approx(value, abs=tolerance)), (
                    name
                )


COLUMNS = {"numeric": ["age", "size"], "categorical": ["town", "size"], "bags": {"tags": ";"}}


@pytest.mark.slow
def test_each_task_predicts_the_same_without_paramreg(tmp_path):
    cases = {
        "tabular": (
            Tabular(target="y", crosses=[["age", "town"]], cross_rows=50, **COLUMNS),
            table,
        ),
        "multilabel": (Multilabel(rows=64, width=8, lead=1.0, beam=2), texts),
        "text": (LanguageModel(layers=1, heads=2, width=8, context=6, sample_length=9), book),
        "photos": (ImageClassifier(size=6, channels=[2], hidden=[4]), photos),
    }
    check_exports(tmp_path, cases)


@pytest.mark.slow
def test_other_settings_predict_the_same_without_paramreg(tmp_path, monkeypatch):
    monkeypatch.setattr(heads, "_FEW_NODES", 0)
    cases = {
        "classes": (Tabular(target="kind", objective="multiclass", bags={"tags": ";"}), table),
        "numbers": (Tabular(target="y", objective="regression", numeric=["age"]), table),
        "bert": (Multilabel(encoder=bert(tmp_path), max_length=6), texts),
        "arrays": (ImageClassifier(hidden=[4]), arrays),
    }
    check_exports(tmp_path, cases)


@pytest.mark.slow
def test_half_precision_runs_predict_the_same_without_paramreg(tmp_path):
    cases = {
        "tabular": (Tabular(target="y", **COLUMNS), table),
        "multilabel": (Multilabel(rows=64, width=8, top_k=1), texts),
        "arrays": (ImageClassifier(channels=[2], hidden=[4]), arrays),
    }
    check_exports(tmp_path, cases, precision=Precision(params="bfloat16"))
