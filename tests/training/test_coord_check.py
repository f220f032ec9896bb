"""Over 16 times the width, MuP keeps each layer's change steady, and its absence does not."""

import attrs
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import paramreg as pr
from paramreg import brew
from paramreg.training import Train
from paramreg.training.coord_check import layer_changes

WIDTHS = (32, 128, 512)
WORDS = 24


def mlp(width):
    layers = [nn.Linear(WORDS, width), nn.ReLU(), nn.Linear(width, 2 * width), nn.ReLU()]
    layers += [nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, WORDS)]
    model = nn.Sequential(*layers)
    model.register_forward_pre_hook(lambda _, ids: F.one_hot(ids[0], WORDS).float())
    return model


def helper(width):
    def forward(model, ids):
        x = brew.embedding(model, ids, "table", WORDS, width, sparse=True)
        hidden = brew.fc(model, brew.layer_norm(model, x, "norm"), "up", 2 * width).relu()
        x = x + brew.fc(model, hidden, "down", width)
        return brew.fc(model, x, "head", WORDS)

    return pr.ModelHelper(forward).build(torch.zeros(1, 1, dtype=torch.long))


def llama(width):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=1,
        num_attention_heads=width // 8,  # the heads keep their size, and so attention its scale
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


@attrs.define(kw_only=True)
class NextWord(pr.Task):
    make: object
    width: int

    def dataset(self, path, split):
        return torch.randint(WORDS, (4, 9), generator=torch.Generator().manual_seed(0))

    def build_model(self, train_data):
        return self.make(self.width)

    def loss(self, model, batch):
        output = model(batch[:, :-1])
        logits = getattr(output, "logits", output).flatten(0, 1)
        return F.cross_entropy(logits, batch[:, 1:].flatten(), reduction="sum"), len(logits)


MATRICES = {"tags": "weight", "exclude": {"tags": "head"}}
RULES = {
    "adamw": (pr.AdamW(lr=1e-3), []),
    "sgd": (pr.SGD(lr=0.05), []),
    "muon": (
        pr.AdamW(lr=1e-3),
        [pr.Policy(**MATRICES, optimizer=pr.Muon(lr=1e-3, adjust_lr_fn="match_rms_adamw"))],
    ),
}


def ratios(make, rule, *more):
    """Return each layer's largest change over its smallest."""
    default, policies = RULES[rule]
    train = Train(steps=3, batch_size=4, backend="torch")
    columns = [
        layer_changes(
            pr.Trainer(
                NextWord(make=make, width=width),
                optimizer=default,
                policies=[*policies, *more],
                train=train,
            ),
            steps=3,
        )
        for width in WIDTHS
    ]
    rows = {layer: [column[layer] for column in columns] for layer in columns[0]}
    return {layer: max(row) / min(row) for layer, row in rows.items()}


@pytest.mark.filterwarnings("error:MuP")
@pytest.mark.parametrize("rule", ["adamw", "sgd", pytest.param("muon", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("make", "layers"), [(mlp, 4), (helper, 5), pytest.param(llama, 12, marks=pytest.mark.slow)]
)
def test_changes_stay_within_a_factor_of_2_only_under_mup(make, layers, rule):
    with_mup, without = ratios(make, rule, pr.MuP({"width": WIDTHS[0]})), ratios(make, rule)
    assert len(with_mup) == layers
    assert max(with_mup.values()) < 2
    assert max(without.values()) > 2


def test_a_change_is_that_of_the_layers_output():
    task, rule = NextWord(make=mlp, width=8), pr.SGD(lr=0.5)
    train = Train(steps=2, batch_size=4, backend="torch")
    models = []
    for lr in (0, 0.5):
        trainer = pr.Trainer(task, optimizer=rule.replace(lr=lr), train=train)
        trainer.fit()
        models.append(trainer.model)
    ids = task.dataset(None, "train")[:, :-1]
    x = F.one_hot(ids, WORDS).float()
    expected = {
        str(end): (models[1][: end + 1](x) - models[0][: end + 1](x)).square().mean().sqrt().item()
        for end in (0, 2, 4, 6)
    }
    assert layer_changes(trainer, steps=2) == pytest.approx(expected, rel=1e-4)
