import itertools
import re
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import paramreg as pr
from paramreg import Policy, brew
from paramreg.errors import ConfigError
from paramreg.optim import optimizer_for
from paramreg.registry.deciding import decide

SGD, ADAM = pr.SGD(lr=0.5), pr.AdamW(lr=0.25)


def network(blocks=2):
    block = [nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)) for _ in range(blocks)]
    parts = {"table": nn.Embedding(3, 2), "blocks": nn.ModuleList(block), "bn": nn.BatchNorm1d(2)}
    model = nn.ModuleDict(parts | {"head": nn.Linear(2, 3)})
    model.head.weight = model.table.weight
    return model


def decided(policies, default=ADAM, model=None):
    registry = pr.Registry.from_module(model or network())
    pr.RegistryOptimizer(registry, default, policies, backend="torch")
    return registry


def applied(registry, policies):
    """Start from the rules in force, as the optimizer that gave them would."""
    decisions = decide(registry, None, policies, fresh=False)
    optimizer_for(registry, decisions, backend="torch")


def outcome(registry):
    return [(info.optimizer, info.trainable, info.tags, info.decided_by) for info in registry]


def test_default_yields_to_declarations_and_those_to_policies_in_order():
    model = pr.ModelHelper()
    for name, rule in {"a": None, "b": SGD, "c": SGD, "d": SGD}.items():
        model.create_param(name, (1,), optimizer=rule)
    policies = [
        Policy(name=["c", "d"], set={"lr": 2, "weight_decay": 3}),
        Policy(name="d", optimizer=pr.LAMB(), set={"eps": 1}),
        Policy(name="c", set={"lr": 4}),
    ]
    assert [(info.optimizer, info.decided_by) for info in decided(policies, model=model)] == [
        (ADAM, "default"),
        (SGD, "declared"),
        (pr.SGD(lr=4, weight_decay=3), "declared, policies[0], policies[2]"),
        (pr.LAMB(eps=1), "policies[1]"),
    ]


def test_a_new_optimizer_starts_from_the_declarations_and_apply_from_what_is_in_force():
    model = network()
    model.bn.weight.requires_grad = False
    pr.Registry.from_module(model)["head.bias"].optimizer = SGD
    declared = outcome(decided([], model=model))
    registry = decided(
        [
            Policy(name="blocks.*", frozen=True, add_tags="body"),
            Policy(name=["bn.*", "head.bias"], frozen=False, optimizer=pr.LAMB()),
        ],
        model=model,
    )
    assert model.bn.weight.requires_grad and not model.blocks[0][0].weight.requires_grad
    applied(registry, [Policy(tags="body", ndim=2, frozen=False)])
    assert [i.trainable for i in registry.select(name="blocks.0.0.*")] == [True, False]
    assert registry["head.bias"].optimizer == pr.LAMB()
    assert outcome(decided([], model=model)) == declared
    assert registry["head.bias"].optimizer == SGD


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (Policy(name="blocks", frozen=True), r"policies\[1\].*Did you mean 'blocks\.\*'"),
        (Policy(tags="nrom", frozen=True), "Did you mean 'norm'"),
        (Policy(module="Layernorm", frozen=True), "Did you mean 'LayerNorm'"),
        (Policy(tags="bias", ndim=2, frozen=True), "must all hold"),
        (Policy(tags="computed", optimizer=SGD), "matches no parameter"),
        (Policy(name="head.bias", set={"momentum": 0.9}), r"'head\.bias'.*AdamW.*'momentum'"),
        (Policy(set={"lr": -1}), "lr must be"),
        (pr.LayerDecay(0.5, ["block.{i}"]), r"Did you mean 'blocks\.{i}"),
        (SGD, "must be a Policy"),
    ],
)
def test_a_bad_policy_is_named_and_changes_nothing(policy, message):
    registry = decided([])
    before = outcome(registry)
    with pytest.raises(ConfigError, match=message):
        applied(registry, [Policy(frozen=True, add_tags="x"), policy])
    assert outcome(registry) == before


@pytest.mark.parametrize(
    "fields",
    [
        {"name": "x"},
        {"regex": "(", "frozen": True},
        {"ndim": True, "frozen": True},
        {"name": 3, "frozen": True},
        {"frozen": "no"},
        {"optimizer": pr.SGD},
        {"set": ["lr"]},
        {"add_tags": "computed"},
        {"exclude": {"tag": "x"}, "frozen": True},
    ],
)
def test_a_malformed_policy_cannot_be_made(fields):
    with pytest.raises(ConfigError):
        Policy(**fields)


def test_only_a_trainable_parameter_needs_a_rule():
    with pytest.raises(ConfigError, match=r"No rule trains 'table\.weight', 'head\.bias'\."):
        decided([Policy(name="b*", optimizer=SGD)], default=None)
    nothing = Policy(name="absent", optimizer=SGD, optional=True)
    assert not any(info.trainable for info in decided([Policy(frozen=True), nothing], None))


@pytest.mark.parametrize(
    ("first", "second"),
    [({"name": "table.*"}, {"name": "head.*"}), ({"module": "Embedding"}, {"module": nn.Linear})],
)
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"optimizer": SGD}, {"optimizer": ADAM}),
        ({"set": {"lr": 1}}, {"set": {"lr": 2}}),
        ({"frozen": True}, {"frozen": False}),
    ],
)
def test_policies_may_not_disagree_through_different_aliases(first, second, one, other):
    with pytest.raises(ConfigError, match=r"'head\.weight'.*'table\.weight'"):
        decided([Policy(**first, **one), Policy(**second, **other)])
    decided([Policy(**first, **one), Policy(**second, **one)])
    decided([Policy(**one), Policy(**second, **other)])
    decided([Policy(**first, **one), Policy(**second, **other, exclude={"tags": "shared"})])


def test_a_shared_scope_is_an_alias_for_policies():
    model = pr.ModelHelper()
    with model.share({"right": "left"}):
        for side in ("left", "right"):
            brew.fc(model, torch.ones(1), side, 1)
    right = Policy(name="right/*", optimizer=SGD)
    assert decided([right], model=model)["left.weight"].optimizer == SGD
    with pytest.raises(ConfigError, match=r"'right\.weight'.*'left\.weight'"):
        decided([Policy(name="left.*", optimizer=ADAM), right], model=model)


def test_layer_decay_holds_under_a_scheduler_and_counts_layers_as_numbers():
    model = network(blocks=11).double()
    decay = pr.LayerDecay(0.5, layers=["table", "blocks.{i}"])
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1), [decay])
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 4)
    for param in model.parameters():
        nn.init.zeros_(param).grad = -torch.ones_like(param)
    optimizer.step()
    in_order = [model.table.weight, *(block[1].bias for block in model.blocks), model.head.bias]
    moves = [param.max().item() for param in in_order]
    assert moves[-1] == 4
    assert [a / b for a, b in itertools.pairwise(moves)] == [0.5] * 12


def test_map_reals_reaches_the_schedules_of_a_policy():
    ramp, spanned = pr.schedules.Linear(0, 0.5), pr.schedules.Linear(0, 0.5, steps=9)
    policy = Policy(optimizer=pr.Adam(lr=ramp), set={"betas": [ramp, 0.9], "min_capacity": 4})
    policy = policy.map_reals(lambda value: pr.schedules.in_stage(value, 0, 9))
    assert (policy.optimizer.lr, policy.set) == (
        spanned,
        {"betas": (spanned, 0.9), "min_capacity": 4},
    )


MODEL = network()
GLOBS = st.lists(st.sampled_from(["*", "*.bias", "blocks.?.0.*", "head.*", "b*t"]), min_size=1)
SELECTORS = st.fixed_dictionaries(
    {},
    optional={
        "name": GLOBS,
        "regex": st.sampled_from([r"\d", "^table", "ght$"]),
        "tags": st.lists(st.sampled_from(["weight", "bias", "norm", "shared"]), min_size=1),
        "ndim": st.integers(0, 2),
        "module": st.sampled_from(["Linear", "Sequential", "_NormBase"]),
        "exclude": GLOBS,
    },
)


def selected(fields):
    """The tensors of MODEL that a selector means, worked out from the module alone."""

    def globbed(globs, key):
        patterns = (g.replace(".", r"\.").replace("*", ".*").replace("?", ".") for g in globs)
        return any(re.fullmatch(pattern, key) for pattern in patterns)

    chosen, excluded = set(), set()
    for key, tensor in MODEL.state_dict(keep_vars=True).items():
        parts = key.split(".")
        around = [MODEL.get_submodule(".".join(parts[:n])) for n in range(len(parts))]
        checks = {
            "name": lambda globs, key=key: globbed(globs, key),
            "regex": lambda regex, key=key: re.search(regex, key),
            "tags": lambda tags, key=key: pr.Registry.from_module(MODEL)[key].tags & set(tags),
            "ndim": lambda ndim, tensor=tensor: tensor.ndim == ndim,
            "module": lambda name, around=around: name in str([type(m).mro() for m in around]),
        }
        if all(checks[field](value) for field, value in fields.items() if field != "exclude"):
            chosen.add(id(tensor))
        if globbed(fields.get("exclude", []), key):
            excluded.add(id(tensor))
    return chosen - excluded


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(SELECTORS, SELECTORS)
def test_selectors_mean_what_they_say_and_compose(first, second):
    def ids(registry):
        return {id(info.param) for info in registry}

    registry = pr.Registry.from_module(MODEL)
    assert ids(registry.select(**first)) == selected(first)
    assert ids(registry.select(**first).select(**second)) == selected(first) & selected(second)
    assert ids(registry.select(exclude=first)) == ids(registry) - selected(first)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(SELECTORS, max_size=4))
def test_the_last_policy_that_matches_wins(selectors):
    policies = [Policy(**s, set={"lr": n}, optional=True) for n, s in enumerate(selectors)]
    untied = pr.Registry.from_module(MODEL).select(exclude={"tags": ["shared", "computed"]})
    decisions = decide(untied, ADAM, policies)
    matches = list(map(selected, selectors))
    for info in untied:
        rates = [n for n, match in enumerate(matches) if id(info.param) in match]
        assert decisions[info].rule.lr == (rates[-1] if rates else ADAM.lr)


def lines_run(work):
    count = itertools.count()

    def trace(*_):
        next(count)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(previous)
    return next(count)


@pytest.mark.parametrize("adopting", [False, True])
def test_the_work_of_building_a_registry_and_optimizer_is_linear(adopting):
    def build(layers):
        def forward(model, x):
            for layer in range(layers):
                if adopting:
                    x = model.adopt(f"layers.{layer}", nn.Linear(1, 1))(x)
                else:
                    x = brew.fc(model, x, f"layers.{layer}", 1)

        policies = [Policy(tags="bias", set={"eps": 1}), pr.LayerDecay(0.999, "layers.{i}")]
        model = pr.ModelHelper(forward).build(torch.ones(1))
        pr.RegistryOptimizer(model, ADAM, policies, backend="torch")

    build(1)
    assert lines_run(lambda: build(200)) < 10.2 * lines_run(lambda: build(20))
