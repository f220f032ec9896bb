"""The fine-tuning example of docs/training.md, on a tiny model."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from tests.cli.commands import paramreg

PAGE = Path(__file__).parents[2] / "docs" / "training.md"
LABELS = {"soup": "food", "golf": "sport", "rain": "weather"}


def test_the_example_learns_and_its_run_stands_alone(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for text, name in re.findall(r"^(# (topics\.\w+)\n.*?)^```", PAGE.read_text(), re.M | re.S):
        Path(name).write_text(text)
    rows = [json.dumps({"text": text, "label": label}) + "\n" for text, label in LABELS.items()]
    Path("train.jsonl").write_text("".join(rows * 16))
    Path("test.jsonl").write_text("".join(rows))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *LABELS]
    Path("bert").mkdir()
    Path("bert/vocab.txt").write_text("\n".join(words))
    transformers.BertTokenizer.from_pretrained("bert").save_pretrained("bert")
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 1,
        "num_hidden_layers": 2,
    }
    config = transformers.BertConfig(vocab_size=len(words), initializer_range=0.3, **sizes)
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained("bert")

    faster = ["stages.1.optimizer.lr.start=0.01", "stages.1.epochs=10", "train.backend=torch"]
    assert paramreg("train", "topics.yaml", "task.pretrained=bert", *faster).status == 0
    shutil.rmtree("bert")
    Path("train.jsonl").unlink()
    predicted = paramreg("predict", shutil.move("runs/topics", "moved"), "--data", "test.jsonl")
    assert predicted.out.split() == ["label", *LABELS.values()]
