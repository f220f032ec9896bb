import json

import attrs
import torch
from torch import nn

import paramreg as pr
from paramreg import brew
from paramreg.optim.explain import describe, render


def transformer(model, tokens, width=8):
    x = brew.embedding(model, tokens, "table", 10, width, dtype=torch.bfloat16)
    for layer in range(12):
        with model.scope(f"blocks.{layer}"):
            x = brew.causal_attention(model, brew.layer_norm(model, x, "ln1"), "attention", 2)
    return brew.fc(model, brew.batch_norm(model, x[:, 0], "bn"), "table", 10, bias=False)


def optimizer_of(width=8):
    model = pr.ModelHelper(transformer).build(torch.zeros(2, 3, dtype=torch.int64), width)
    policies = [
        pr.Policy(tags="weight", optimizer=pr.Muon()),
        pr.Policy(tags=["bias", "norm"], set={"weight_decay": 0}),
        pr.Policy(tags="embedding", optimizer=pr.RowWiseAdagrad()),
        pr.Policy(name="blocks.4.*", frozen=True),
    ]
    return pr.RegistryOptimizer(model, pr.AdamW(), policies, backend="torch")


def test_the_memory_shown_is_the_memory_held():
    optimizer = optimizer_of()
    rows = json.loads(json.dumps(describe(optimizer.registry)))
    for row, info in zip(rows, optimizer.registry, strict=True):
        state = dict(optimizer.state.get(info.param, {}))
        assert row["weight_bytes"] == info.param.nbytes
        assert row["master_bytes"] == (state.pop("master").nbytes if row["master_bytes"] else 0)
        assert row["state_bytes"] == sum(t.nbytes for key, t in state.items() if key != "step")


def test_repeated_layers_are_folded_under_their_rule_and_its_reason():
    sections = {part.split("\n")[0]: part for part in optimizer_of().explain().split("\n\n")}
    assert "blocks.{0-3,5-11}.attention.qkv.weight" in sections[f"{pr.Muon()}  <- policies[0]"]
    no_decay = sections["AdamW(lr=0.001, weight_decay=0.0)  <- default, policies[1]"]
    assert "blocks.{0-3,5-11}.ln1.weight" in no_decay
    assert (
        "blocks.4.attention.out.weight"
        in sections[f"frozen, otherwise {pr.Muon()}  <- policies[0], policies[3]"]
    )
    assert "bn.running_mean" in sections["computed: saved, never optimised"]


def test_a_model_too_large_to_hold_is_explained_on_the_meta_device():
    with torch.device("meta"):
        text = optimizer_of(width=10**6).explain()
    assert "weights 192.0 TB, masters 40.0 MB, state 176.0 TB" in text


def test_any_name_fits_the_width_whole_and_as_plain_text():
    model, long = pr.ModelHelper(), "a_very_long_scope." * 4
    rule = pr.LAMB(lr=pr.schedules.Piecewise(range(1, 30), range(30)))
    model.create_param(long + "w", (1,) * 9, tags=[f"tag{n}" for n in range(30)], optimizer=rule)
    model.create_param("x" * 150 + "\x1b[2J\n", ())
    text = render(describe(model.registry))
    assert max(map(len, text.splitlines())) <= 100
    assert long + "w" in text and "tag29" in text and "\x1b" not in text
    assert "0 parameters" in render([])


def test_explain_folds_the_layers_of_a_layer_decay():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(12)))
    text = pr.RegistryOptimizer(model, pr.SGD(), [pr.LayerDecay(0.5, "{i}")]).explain()
    (row,) = [line for line in text.splitlines() if ".weight" in line]
    assert "{0-11}.weight" in row and row.endswith("(lr_scale 0.000244 to 0.5)")


def test_explain_shows_what_for_parameter_changes():
    @attrs.frozen(kw_only=True)
    class ByInputs(pr.SGD):
        def for_parameter(self, info):
            return self.scaled(1 / info.shape[1]) if "weight" in info.tags else self

    model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 1))
    optimizer = pr.RegistryOptimizer(model, ByInputs(lr=1))
    rows = {row["name"]: (row["rule"], row["decided_by"]) for row in describe(optimizer.registry)}
    assert rows["1.weight"] == ("ByInputs(lr=1.0, lr_scale=0.25)", "default, for_parameter")
    assert rows["1.bias"] == ("ByInputs(lr=1.0)", "default")
    assert "(lr_scale 0.5)" in optimizer.explain()
