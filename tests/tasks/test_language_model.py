import math
import random

import pytest
import torch
from torch import nn

from paramreg.errors import CheckpointError, ConfigError, DataError
from paramreg.tasks.language_model import LanguageModel
from paramreg.training import events
from tests.tasks.training import trainer

TINY = {"layers": 1, "heads": 2, "width": 16, "context": 8}


@pytest.fixture
def save(tmp_path):
    def write(text, name="text.txt", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write


def test_training_windows_end_where_validation_begins(save):
    text = "".join(random.Random(0).choices("abcdé\n", k=205))
    task = LanguageModel(**TINY)
    train, test = task.hold_out(task.dataset(save(text), "train"))
    assert list(train) == [text[start : start + 9] for start in range(184 - 8)]
    assert "".join(window[1:] for window in test) == text[185:]


def test_the_model_is_a_causal_transformer_as_torch_builds_it(save):
    task = LanguageModel(**TINY | {"layers": 2})
    model = task.build_model(task.dataset(save("abcdefghijk"), "train")).double()
    for param in model.parameters():
        nn.init.normal_(param, std=0.5)
    ours = model.state_dict()
    names = {
        "self_attn.in_proj_weight": "attention.qkv.weight",
        "self_attn.out_proj.weight": "attention.out.weight",
        "linear1.weight": "mlp.up.weight",
        "linear2.weight": "mlp.down.weight",
        "norm1.weight": "attention_norm.weight",
        "norm2.weight": "mlp_norm.weight",
    }
    ids = torch.randint(11, (3, 8))
    x = ours["tokens.weight"][ids] + ours["positions.weight"]
    for layer in range(2):
        block = nn.TransformerEncoderLayer(
            16, 2, 64, 0.0, "gelu", batch_first=True, norm_first=True, bias=False
        ).double()
        block.load_state_dict({key: ours[f"blocks.{layer}.{name}"] for key, name in names.items()})
        x = block(x, torch.ones(8, 8, dtype=torch.bool).triu(1))
    x = nn.functional.layer_norm(x, (16,), ours["norm.weight"])
    torch.testing.assert_close(model(ids), x @ ours["tokens.weight"].T)


@pytest.mark.parametrize(("base_head_size", "factor"), [(8, 1.0), (2, 0.5)])
def test_the_mup_attention_scale_is_the_usual_model_with_scaled_queries(
    save, base_head_size, factor
):
    tasks = LanguageModel(**TINY, base_head_size=base_head_size), LanguageModel(**TINY)
    mup, usual = (task.build_model(task.dataset(save("abcdefghijk"), "train")) for task in tasks)
    for param in mup.parameters():
        nn.init.normal_(param, std=0.5)
    usual.load_state_dict(mup.state_dict())
    usual.get_parameter("blocks.0.attention.qkv.weight").detach()[:16] *= factor
    ids = torch.randint(11, (3, 8))
    torch.testing.assert_close(mup(ids), usual(ids))


def test_predict_continues_each_prompt(save, tmp_path):
    task = LanguageModel(**TINY, sample_length=5)
    run = trainer(task, save("abcdefg" * 30), steps=60, out=tmp_path / "run")
    run.fit()
    trained = run.load(tmp_path / "run")
    expected = [{"completion": text} for text in ("bcdef", "efgab", "gabcd")]
    assert list(trained.predict(save("a\nabcdefgabcd\nef\n", "prompts.txt"))) == expected
    records = save('{"text": "a"}\n{"prompt": "?abcd"}\n', "prompts.jsonl")
    with pytest.warns(UserWarning, match="training text lacks"):
        assert list(trained.predict(records)) == expected[:2]


def test_initial_weights_follow_gpt_2(save):
    task = LanguageModel()
    model = task.build_model(task.dataset(save("".join(map(chr, range(32, 127)))), "train"))
    for name, param in model.named_parameters():
        if param.ndim == 2:
            residual = name.endswith(("out.weight", "down.weight"))
            expected = 0.02 / math.sqrt(8) if residual else 0.02
            assert param.std().item() == pytest.approx(expected, rel=0.05), name


def test_the_loss_covers_each_validation_character_once(save):
    text = "".join(random.Random(0).choices("abc", k=1000))
    run = trainer(LanguageModel(**TINY), save(text), steps=2, batch_size=5)
    result = run.fit()
    ids, losses = torch.tensor(["abc".index(letter) for letter in text[900:]]), []
    for place in range(1, len(ids)):
        logits = run.model(ids[None, (place - 1) // 8 * 8 : place])[0, -1]
        losses.append(-logits.log_softmax(0)[ids[place]].item())
    assert result["loss"] == pytest.approx(sum(losses) / 99, rel=1e-5)


def test_it_learns_writes_and_is_rebuilt_without_its_text(save, tmp_path):
    seen, text = [], "déjà vu\n" * 100
    path = save(text.replace("\n", "\r\n"), encoding="utf-16")
    run = trainer(LanguageModel(**TINY), path, steps=80, out=tmp_path / "run", on_event=seen.append)
    result = run.fit()
    assert result["loss"] < 0.1
    assert isinstance(seen[-1], events.Finished)
    assert "déjà vu\ndéjà vu" in seen[-1].closing_text

    path.unlink()
    trained = trainer(LanguageModel(**TINY), path).load(tmp_path / "run")
    assert trained.evaluate(save(text[720:], "end.txt"))["loss"] == pytest.approx(result["loss"])
    with pytest.warns(UserWarning, match="training text lacks.*'X', '日'"):
        assert trained.evaluate(save("déjà vuX日", "new.txt"))["loss"] < 0.1


def test_the_built_in_text_does_not_repeat_itself():
    task = LanguageModel()
    text = task.dataset(None, "train").corpus[:]
    paragraphs = [part for part in text.split("\n\n") if len(part) > 100]
    assert len(set(paragraphs)) == len(paragraphs) > 500
    assert task.dataset(None, "test") is None


@pytest.mark.parametrize("text", ["", "too few", "just nine"])
def test_a_short_text_is_refused(save, text):
    with pytest.raises(DataError, match=r"too few for a task\.context of 8"):
        trainer(LanguageModel(**TINY), save(text)).fit()


@pytest.mark.parametrize(
    "settings", [{"layers": 0}, {"context": 1.5}, {"heads": 3}, {"dropout": 1}, {"validation": -1}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        LanguageModel(**settings)


@pytest.mark.parametrize(
    ("saved", "message"),
    [("{", "damaged"), ('{"version": 1}', "damaged"), ('{"version": 2}', "format version 2")],
)
def test_a_bad_saved_file_is_explained(save, tmp_path, saved, message):
    save(saved, "language_model.json")
    with pytest.raises(CheckpointError, match=message):
        LanguageModel().restore(tmp_path)
