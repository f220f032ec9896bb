"""The newer rules against the libraries that publish them, with their defaults and each switch."""

import inspect

import pytest
import torch

import paramreg as pr
from paramreg.errors import ConfigError
from tests.optim import cases, oracles
from tests.optim.cases import model_of

ORACLES = {
    pr.Lion: cases.LION,
    pr.LARS: cases.LARS,
    pr.Adafactor: cases.ADAFACTOR,
    pr.ScheduleFreeAdamW: cases.SCHEDULE_FREE,
    pr.Prodigy: cases.PRODIGY,
    pr.AdEMAMix: cases.ADEMAMIX,
    pr.SOAP: cases.SOAP,
}
DECAY = {"weight_decay": 0.3}
SETTINGS = [
    *((rule, {}) for rule in ORACLES),
    (pr.Lion, {"maximize": True, "lr": 0.01, **DECAY}),
    (pr.LARS, {"momentum": 0.9, "nesterov": True, "always_adapt": True, "trust_coeff": 0.02}),
    (pr.LARS, {"lr": 0.01, "trust_clip": True, **DECAY}),
    (pr.Adafactor, {"lr": 0.3, "beta2_decay": -0.5, "d": 2.0, "maximize": True, **DECAY}),
    (pr.ScheduleFreeAdamW, {"warmup_steps": 10, "r": 1.0, "weight_lr_power": 1.0, **DECAY}),
    (pr.Prodigy, {"use_bias_correction": True, "safeguard_warmup": True, "d0": 1e-2, **DECAY}),
    (pr.Prodigy, {"betas": (0.0, 0.9), "beta3": 0.5, "growth_rate": 1.3, "d0": 1e-3}),
    (pr.Prodigy, {"decouple": False, "d0": 1e-3, **DECAY}),
    (pr.AdEMAMix, {"weight_decouple": True, "t_alpha_beta3": 15, "maximize": True, **DECAY}),
    (pr.AdEMAMix, {"weight_decouple": True, "fixed_decay": True, "weight_decay": 0.01}),
    (pr.SOAP, {"shampoo_beta": 0.8, "correct_bias": False, "normalize_gradient": True}),
    (pr.SOAP, {"precondition_1d": True, "maximize": True}),
]
SHAPES = [(12, 12), (6, 20), (20, 6), (9,), (3, 5, 4), (4, 3, 2, 2), (1, 7), ()]


def mixed_model():
    """Scales that differ between tensors show a sum or a norm taken over the wrong ones."""
    torch.manual_seed(0)
    return model_of(*(torch.randn(s) * 10.0 ** -(i % 3) for i, s in enumerate(SHAPES)))


def run(make_optimizer, steps=25):
    """Descend a noisy bowl, whose steady pull is what lets Prodigy's rate grow."""
    model = mixed_model()
    optimizer, generator = make_optimizer(model), torch.Generator().manual_seed(1)
    pulls = [torch.randn(shape, generator=generator) for shape in SHAPES]
    for _ in range(steps):
        for i, (param, pull) in enumerate(zip(model, pulls, strict=True)):
            noise = torch.randn(param.shape, generator=generator)
            param.grad = (param.detach() + pull + noise) * 10.0 ** (1 - i % 4)
        optimizer.step()
    return model, optimizer


def errors(model, reference):
    """Each tensor's distance from the reference, over the distance that the reference moved."""
    triples = zip(model, reference, mixed_model(), strict=True)
    ratios = torch.stack(
        [(ours - its).norm() / (its - start).norm() for ours, its, start in triples]
    )
    return ratios.nan_to_num(torch.inf).tolist()


@pytest.mark.parametrize(
    ("rule", "settings"), SETTINGS, ids=[f"{r.__name__}-{'-'.join(s)}" for r, s in SETTINGS]
)
def test_a_rule_follows_its_oracle_for_25_steps(rule, settings):
    def theirs(model):
        return ORACLES[rule](model.parameters(), **settings)

    ours, _ = run(lambda model: pr.RegistryOptimizer(model, rule(**settings), backend="torch"))
    assert max(errors(ours, run(theirs)[0])) < 1e-4


def test_soap_merges_short_dimensions():
    settings = {"merge_dims": True, "max_precondition_dim": 12, "precondition_frequency": 4}
    ours, theirs = model_of(torch.zeros(4, 3, 6, 2)), model_of(torch.zeros(4, 3, 6, 2))
    optimizer = pr.RegistryOptimizer(ours, pr.SOAP(**settings), backend="torch")
    cases.train(ours, optimizer, 25)
    cases.train(theirs, cases.SOAP(theirs, **settings), 25)
    assert optimizer.state[ours[0]]["basis_1"].shape == (12, 12)
    assert (ours[0] - theirs[0]).norm() < 1e-4 * theirs[0].norm()


@pytest.mark.parametrize("rule", ORACLES)
def test_arguments_have_the_oracles_names_and_defaults(rule):
    theirs = inspect.signature(oracles.published(ORACLES[rule].args[0])).parameters
    own = rule().settings().keys() - pr.Rule().settings().keys() - {"maximize"} | {"lr"}
    assert {key: getattr(rule(), key) for key in own} == {key: theirs[key].default for key in own}


def test_schedule_free_shows_the_weights_of_the_oracles_eval_mode():
    settings = {"lr": 0.05, "warmup_steps": 5, **DECAY}
    ours, optimizer = run(lambda m: pr.RegistryOptimizer(m, pr.ScheduleFreeAdamW(**settings)))
    reference, oracle = run(lambda model: cases.SCHEDULE_FREE(model.parameters(), **settings))
    oracle.call("eval")
    assert min(errors(ours, reference)) > 0.01
    with optimizer.averaged():
        assert max(errors(ours, reference)) < 1e-4


def test_prodigy_shares_one_distance_between_policies_and_skips_a_rate_of_zero():
    def theirs(model):
        groups = [
            {"params": [model[0]], "lr": 0.0},
            {"params": [model[1]], **DECAY},
            {"params": list(model)[2:]},
        ]
        return oracles.published(cases.PRODIGY.args[0])(groups, d0=1e-3)

    policies = [pr.Policy(name="0", set={"lr": 0}), pr.Policy(name="1", set=DECAY)]
    rule = pr.Prodigy(d0=1e-3)
    ours, optimizer = run(lambda m: pr.RegistryOptimizer(m, rule, policies, backend="torch"))
    reference, oracle = run(theirs)
    assert torch.equal(ours[0], mixed_model()[0])
    assert max(errors(ours, reference)[1:]) < 1e-4
    (distance,) = {optimizer.state[param]["d"].item() for param in ours}
    assert distance == pytest.approx(oracle.param_groups[0]["d"], rel=1e-4) and distance > 0.01


def test_adafactor_continues_from_torchs_state():
    theirs, oracle = run(lambda model: torch.optim.Adafactor(model.named_parameters()), steps=3)
    ours = model_of(*(param.detach().clone() for param in theirs))
    optimizer = pr.RegistryOptimizer(ours, pr.Adafactor(), backend="torch")
    optimizer.load_state_dict(oracle.state_dict())
    cases.give_gradients(0, ours, theirs)
    optimizer.step(), oracle.step()
    torch.testing.assert_close(list(ours), list(theirs))


@pytest.mark.parametrize(
    ("rule", "settings", "message"),
    [
        (pr.Adafactor, {"beta2_decay": 0.8}, "beta2_decay must be a finite number of at most 0"),
        (pr.Adafactor, {"eps": (1e-3, None)}, r"eps\[1\] must be a number of at least 0"),
        (pr.Prodigy, {"d0": 0}, "d0 must be a number above 0"),
        (pr.Prodigy, {"growth_rate": 0.5}, "growth_rate must be a number of at least 1"),
        (pr.AdEMAMix, {"betas": (0.9, 0.999)}, "betas takes 3 values"),
        (pr.SOAP, {"precondition_frequency": 0}, "precondition_frequency must be at least 1"),
        (pr.LARS, {"nesterov": True, "dampening": 0.1}, "LARS: nesterov needs a dampening of 0"),
    ],
)
def test_illegal_settings_are_refused(rule, settings, message):
    with pytest.raises(ConfigError, match=message):
        rule(**settings)
