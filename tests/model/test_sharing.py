"""Scopes and sharing, against Caffe2's recorded behaviour and against a plain resolver."""

import contextlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import paramreg as pr
from paramreg.errors import ConfigError, ParamregError, RegistryError

TAGS = {"COMPUTED_PARAM": "computed"}
QUERIES = {
    "GetParams": "get_params",
    "GetComputedParams": "get_computed_params",
    "GetAllParams": "get_all_params",
}
INITS = {
    "external": {"initializer": pr.init.External()},
    "pseudo_fp16": {"initializer": pr.init.Normal(), "dtype": torch.float16},
}


def slashed(records):
    return [info.name.replace(".", "/") for info in records]


class Caffe2Program:
    """Runs a recorded program. Caffe2's contexts are global, so each is entered on every model."""

    def __init__(self):
        main = pr.ModelHelper()
        linked, separate = pr.ModelHelper(param_model=main), pr.ModelHelper()
        self.models = {"main": main, "linked": linked, "separate": separate}
        self.rules = {}

    def rule(self, label):
        return self.rules.setdefault(label, pr.SGD(lr=len(self.rules) + 1))

    def run(self, program):
        for step in program:
            expect = step.get("expect")
            fails = isinstance(expect, dict) and "error" in expect
            with pytest.raises(ParamregError) if fails else contextlib.nullcontext():
                model = self.models[step.get("model", "main")]
                getattr(self, step["op"] if "body" not in step else "context")(model, step)

    def context(self, _, step):
        with contextlib.ExitStack() as stack:
            for model in self.models.values():
                if step["op"] == "scope":
                    stack.enter_context(model.scope(step["name"], step.get("reset", False)))
                elif step["op"] == "share":
                    stack.enter_context(model.share(step["map"]))
                else:
                    rules = {t.lower(): self.rule(r) for t, r in step["optimizers"].items()}
                    stack.enter_context(model.use_optimizer(rules))
            self.run(step["body"])

    def param(self, model, step):
        tags = step.get("tags", [])
        tags = [TAGS.get(tag, tag.lower()) for tag in ([tags] if isinstance(tags, str) else tags)]
        before, expect = len(model.registry), step["expect"]
        options = {"absolute": step.get("absolute", False), **INITS.get(step.get("init"), {})}
        tensor = model.create_param(step["name"], step["shape"], tags=tags, **options)
        info = model.get_param_info(tensor)
        assert slashed([info]) == [expect["name"]]
        assert (len(model.registry) > before) == expect["new"]
        assert info.optimizer == (self.rule(expect["optimizer"]) if "optimizer" in expect else None)
        assert (info.master is not None) == ("float32" in expect.get("copies", {}))
        if expect["new"] and "initialized_here" in expect:
            assert info.unfilled != expect["initialized_here"]

    def query(self, model, step):
        assert slashed(getattr(model, QUERIES[step["method"]])(step["scope"])) == step["expect"]


def test_every_caffe2_case_without_a_quirk(reference):
    cases = reference("caffe2_sharing")["cases"]
    cases = [case for case in cases if "quirk" not in case]
    assert len(cases) >= (30 if reference.is_whole else 8)
    for case in cases:
        program = Caffe2Program()
        program.run(case["program"])
        model = program.models["main"]
        final = {
            "params": slashed(model.get_params()),
            "computed": slashed(model.get_computed_params()),
            "weights": slashed(model.registry.select(tags="weight")),
            "biases": slashed(model.registry.select(tags="bias")),
        }
        assert final == case["final"], case["name"]


def name_in(model, scope, **options):
    with model.scope(scope):
        return model.get_param_info(model.create_param("w", (2,), **options)).name


@pytest.mark.parametrize("aliases", [{"a": "b", "b": "a"}, {"a": "b/x", "b": "a"}])
def test_a_cycle_is_refused_and_spoils_nothing_else(aliases):
    model = pr.ModelHelper()
    with model.share(aliases):
        with pytest.raises(RegistryError, match="cycle: a -> b"):
            name_in(model, "a")
        assert name_in(model, "c") == "c.w"


def test_a_target_may_begin_with_the_characters_of_its_alias():
    model = pr.ModelHelper()
    with model.share({"layer1": "layer10"}):
        assert name_in(model, "layer1") == "layer10.w"


def test_a_joined_path_is_resolved_again():
    model = pr.ModelHelper()
    with model.share({"b": "a", "a/x": "c"}):
        assert name_in(model, "a/x") == name_in(model, "b/x") == "c.w"


def test_a_second_declaration_adds_its_tags_but_cannot_make_it_computed():
    model = pr.ModelHelper()
    with model.share({"b": "a"}):
        name_in(model, "a", tags="weight")
        name_in(model, "b", tags="slow")
        with pytest.raises(RegistryError, match="cannot become 'computed'"):
            name_in(model, "b", tags="computed")
    assert model.registry["a.w"].tags == {"weight", "slow", "shared"}
    assert model.registry["b/w"].aliases == ("b.w",)
    assert list(model.state_dict()) == ["a.w"]


def test_two_rules_for_one_parameter_are_refused_by_both_names():
    model = pr.ModelHelper()
    with model.share({"b": "a"}):
        with model.use_optimizer(pr.SGD()):
            name_in(model, "a")
        with model.use_optimizer(pr.Adam()), pytest.raises(RegistryError, match=r"a\.w.*b\.w"):
            name_in(model, "b")
        with pytest.raises(RegistryError, match=r"SGD.*Adam"):
            name_in(model, "b", optimizer=pr.Adam())


def test_reuse_under_an_overridden_use_optimizer_is_no_conflict():
    model = pr.ModelHelper()
    with model.use_optimizer(pr.Adam()):
        with model.use_optimizer(pr.SGD()):
            name_in(model, "inner")
        name_in(model, "explicit", optimizer=pr.SGD())
        name_in(model, "inner"), name_in(model, "explicit")
    assert [info.optimizer for info in model.registry] == [pr.SGD(), pr.SGD()]


def test_two_tags_with_different_rules_are_refused():
    model = pr.ModelHelper()
    with model.use_optimizer({"x": pr.SGD(), "y": pr.Adam()}), pytest.raises(ConfigError):
        name_in(model, "a", tags=("x", "y"))
    assert not model.state_dict()


def test_a_linked_model_has_the_same_registry_and_tags():
    main = pr.ModelHelper()
    name_in(main, "a", tags="weight")
    linked = pr.ModelHelper(param_model=main)
    name_in(linked, "b")
    assert linked.registry is main.registry is pr.Registry.from_module(linked)
    assert slashed(linked.registry.select(tags="weight")) == ["a/w"]
    assert list(main.state_dict()) == list(linked.state_dict()) == ["a.w", "b.w"]


paths = st.lists(st.sampled_from(["a", "b", "ab", "c"]), max_size=3).map(tuple)


def resolved(path, aliases):
    """Rewrite the longest aliased lead until none is left; None if that never ends."""
    for _ in range(2000):
        leads = [n for n in range(1, min(len(path), 3) + 1) if path[:n] in aliases]
        if not leads:
            return path
        path = aliases[path[: max(leads)]] + path[max(leads) :]
    return None


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    aliases=st.dictionaries(paths.filter(bool), paths, max_size=4),
    uses=st.lists(paths, min_size=1, max_size=5),
    separator=st.sampled_from("./"),
)
def test_scopes_share_exactly_when_they_resolve_alike(aliases, uses, separator):
    aliases = {alias: to for alias, to in aliases.items() if to[: len(alias)] != alias}
    model, tensors = pr.ModelHelper(seed=0), {}
    with model.share({separator.join(a): separator.join(to) for a, to in aliases.items()}):
        for path in uses:
            target = resolved(path, aliases)
            with model.scope(separator.join(path)):
                if target is None:
                    with pytest.raises(RegistryError, match="cycle"):
                        model.create_param("w", (2, 2))
                    continue
                tensor = model.create_param("w", (2, 2))
            assert tensors.setdefault(".".join((*target, "w")), tensor) is tensor
    assert model.state_dict().keys() == tensors.keys()

    # Neither the route to a name nor the order of creation affects its value.
    direct = pr.ModelHelper(seed=0)
    for name in reversed(tensors):
        assert torch.equal(direct.create_param(name, (2, 2)), tensors[name])
