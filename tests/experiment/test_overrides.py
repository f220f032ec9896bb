import pytest

import paramreg as pr

CONFIG = """
    optimizer: &rule {type: adam, lr: 0.1, betas: [0.8, 0.9]}
    policies:
      - {tags: bias, optimizer: *rule}
    train: {steps: 5}
"""


def test_an_override_changes_one_value_and_not_its_aliases(load):
    sections = load(CONFIG, "optimizer.lr=0.2", "optimizer.betas[1]=0.5").sections
    assert sections["optimizer"] == pr.Adam(lr=0.2, betas=(0.8, 0.5))
    assert sections["policies"][0].optimizer == pr.Adam(lr=0.1, betas=(0.8, 0.9))


def test_overrides_replace_add_and_unset_in_order(load):
    sections = load(
        CONFIG,
        *("optimizer={type: sgd, lr: 1}", "optimizer.lr=2", "precision.loss_scale=dynamic"),
        *("policies.1.frozen=true", "train.steps=null", "stages.0.steps=3"),
    ).sections
    assert sections["optimizer"] == pr.SGD(lr=2)
    assert sections["precision"].loss_scale == "dynamic"
    assert sections["policies"][1] == pr.Policy(frozen=True)
    assert (sections["train"].steps, sections["stages"][0].steps) == (None, 3)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.steps", "Write key.path=value"),
        ("train..steps=1", "Write key.path=value"),
        ("train.step=1", "train.step: Unknown key. Did you mean 'steps'?"),
        ("trian.steps=1", "trian: Unknown key. Did you mean 'train'?"),
        ("train.steps=off", "Expected an integer"),
        ("optimizer.lr.start=1", "optimizer.lr is '0.1'"),
        ("policies.2.frozen=true", "To add an item, use policies.1"),
        ("policies.frozen=true", "takes a position"),
        ("optimizer.betas=[1, 2", "not valid YAML"),
        ("train={steps: 1, steps: 2}", "given twice"),
    ],
)
def test_a_bad_override_is_quoted(refusal, override, expected):
    message = refusal(CONFIG, override)
    assert message.startswith(f"override {override!r}: ")
    assert expected in message
