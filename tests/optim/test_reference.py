"""Outputs of the real MXNet, Caffe2 and FBGEMM, replayed through the public API."""

import json

import pytest
import torch
from torch.nn import functional as F

import paramreg as pr
from paramreg import brew
from paramreg import schedules as s
from paramreg.errors import ConfigError
from tests.optim.cases import model_of

backends = pytest.mark.parametrize("backend", ["torch", "numba"])


def assert_matches(found, expected, case, rtol=2e-5, atol=2e-6):
    expected = torch.tensor(expected, dtype=torch.float32)
    found = found.detach().float()
    torch.testing.assert_close(
        found, expected, rtol=rtol, atol=atol, msg=lambda text: f"{case['name']}: {text}"
    )


FLOAT16_STEP = 2.0**-10


@backends
def test_mxnet_lamb(reference, backend):
    for case in reference("mxnet_lamb")["cases"]:
        args, dtype = case["args"], getattr(torch, case["dtype"])
        rule = pr.LAMB(
            lr=args.get("learning_rate", 1e-3),
            betas=(args.get("beta1", 0.9), args.get("beta2", 0.999)),
            eps=args.get("epsilon", 1e-6),
            weight_decay=args.get("wd", 0),
            grad_scale=args.get("rescale_grad", 1),
            clip_value=args.get("clip_gradient"),
            **{k: args[k] for k in ("bias_correction", "lower_bound", "upper_bound") if k in args},
        )
        factors = zip(case.get("lr_mult", ()), case.get("wd_mult", ()), strict=True)
        policies = [
            pr.Policy(name=str(i), set={"lr_scale": lr, "weight_decay": wd * rule.weight_decay})
            for i, (lr, wd) in enumerate(factors)
        ]
        model = model_of(*(torch.tensor(w, dtype=dtype) for w in case["w0"]))
        optimizer = pr.RegistryOptimizer(model, rule, policies, backend=backend)
        for step in case["steps"]:
            if "lr" in step:
                optimizer.update_hyper_parameters({"lr": step["lr"]})
            for param, grad in zip(model, step["grads"], strict=True):
                param.grad = None if grad is None else torch.tensor(grad, dtype=dtype)
            optimizer.step()
            for i, info in enumerate(optimizer.registry):
                if dtype == torch.float32:
                    assert_matches(info.param, step["w"][i], case)
                else:  # MXNet takes the weight norm from the float16 copy, and we from the master
                    slack = 2e-6 + 0.01 * rule.lr
                    assert_matches(info.master, step["w_fp32"][i], case, atol=slack)
                    assert_matches(info.param, step["w"][i], case, FLOAT16_STEP, slack)
        for i, param in enumerate(model):
            assert optimizer.state[param].keys() - {"step", "master"} == {"exp_avg", "exp_avg_sq"}
            assert_matches(optimizer.state[param]["exp_avg"], case["final_state"]["mean"][i], case)
            assert_matches(
                optimizer.state[param]["exp_avg_sq"], case["final_state"]["var"][i], case
            )


# Each of these is explained in docs/coming-from.md.
CAFFE2_DEVIATIONS = {
    *("sgd_lars", "rowwise_adam", "adam_max_gradient_norm"),
    *("rms_prop_defaults", "rms_prop_decay_epsilon", "rms_prop_momentum", "sparse_adagrad_mean"),
    *("sparse_adagrad_duplicates", "rowwise_adagrad_duplicates", "sparse_adam_duplicates"),
}


def caffe2_rule(case):
    """The translation that the docs give. Caffe2 reports the rate of each step, so use that."""
    args, kind = case["args"], case["optimizer"]
    rates = [step.get("lr") for step in case["steps"]]
    if kind.endswith("sgd"):
        momentum = args.get("momentum", 0)
        # Caffe2 keeps the rate inside its momentum, which is what scaling the gradient does.
        decay = case.get("add_weight_decay", 0)
        return pr.SGD(
            lr=1,
            grad_scale=rates.__getitem__,
            weight_decay=lambda t: decay * rates[t],
            momentum=momentum,
            nesterov=bool(momentum) and args.get("nesterov", True),
        )
    if kind == "adagrad" and "decay" in args:
        root = (1 - args["decay"]) ** 0.5
        return pr.RMSprop(
            lr=lambda t: rates[t] * root, alpha=args["decay"], eps=args["epsilon"] * root
        )
    if kind == "adagrad":
        decay = args.get("weight_decay", 0) if torch.tensor(case["w0"]).ndim > 1 else 0
        rule = pr.RowWiseAdagrad if args.get("rowWise") else pr.Adagrad
        return rule(lr=rates.__getitem__, eps=args.get("epsilon", 1e-4), weight_decay=decay)
    if kind == "adam":
        beta1, beta2 = args.get("beta1", 0.9), args.get("beta2", 0.999)

        def correction(t):
            return (1 - beta2**t) ** 0.5 / (1 - beta1**t)

        ahead = case.get("first_iter", 1)
        return pr.Adam(
            lr=lambda t: rates[t] * correction(t + 1 + ahead) / correction(t + 1),
            betas=(beta1, beta2),
            eps=lambda t: args.get("epsilon", 1e-8) / (1 - beta2 ** (t + 1)) ** 0.5,
        )
    if kind == "ftrl":
        names = {"alpha": "lr", "beta": "beta", "lambda1": "l1", "lambda2": "l2"}
        return pr.FTRL(**{ours: args[theirs] for theirs, ours in names.items() if theirs in args})
    return pr.Adadelta(lr=rates.__getitem__, rho=args["decay"], eps=args["epsilon"])


def test_each_deviation_from_caffe2_is_a_recorded_case(shared):
    cases = json.loads(shared("reference/caffe2_optimizers.json").read_text())["cases"]
    assert {case["name"] for case in cases} > CAFFE2_DEVIATIONS


@backends
def test_caffe2_optimizers(reference, backend):
    cases = reference("caffe2_optimizers")["cases"]
    for case in (case for case in cases if case["name"] not in CAFFE2_DEVIATIONS):
        model = model_of(torch.tensor(case["w0"]))
        info = pr.Registry.from_module(model)["0"]
        if case["optimizer"] == "multi_precision_sgd":
            pr.Registry.from_module(model).cast(torch.float16, grad_dtype=torch.float16)
        limit = case["args"].get("max_gradient_norm")
        optimizer = pr.RegistryOptimizer(
            model, caffe2_rule(case), max_grad_norm=limit, backend=backend
        )
        for step in case["steps"]:
            grad = torch.tensor(step["grad"], dtype=model[0].dtype)
            if case["sparse"]:
                grad = torch.sparse_coo_tensor(
                    [step["indices"]], grad, info.shape, check_invariants=True
                )
            model[0].grad = grad
            optimizer.step()
            assert_matches(info.full_value(), step.get("w_fp32", step["w"]), case)
            if "w_fp32" in step:
                assert_matches(model[0], step["w"], case, FLOAT16_STEP)


def caffe2_schedule(policy, lr, args):
    """The same rate at the same count, or None for a policy that takes a plain function."""
    a = type("Arguments", (), args)
    match policy:
        case "fixed":
            return lambda step: lr
        case "step":
            return s.Step(lr, a.gamma, a.stepsize)
        case "exp":
            return s.Exponential(lr, a.gamma)
        case "inv":
            return s.Inverse(lr, a.gamma, a.power)
        case "poly":
            return s.Polynomial(lr, 0, a.max_iter, power=a.power)
        case "linearWarmup":
            return s.Linear(lr * a.start_multiplier, lr, a.num_iter)
        case "constantWarmup":
            return s.Piecewise([a.num_iter], [lr * a.multiplier, lr])
        case "gate":
            return s.Piecewise([a.num_iter], [lr * a.multiplier_1, lr * a.multiplier_2])
        case "pieceWarmup":
            return s.Piecewise([a.n1, a.n2], [lr * a.m1, lr * a.m2, lr * a.m3])
        case "slope":
            line = s.Linear(lr * a.multiplier_1, lr * a.multiplier_2, a.num_iter_2 - a.num_iter_1)
            return s.Piecewise([a.num_iter_1], [lr * a.multiplier_1, line])
        case "constantThenLinearWarmup":
            low = lr * a.start_warmup_multiplier
            ramp = s.Linear(low, lr, a.linear_warmup_num_iter)
            return s.Piecewise([a.constant_warmup_num_iter], [low, ramp])
    return None


def test_caffe2_rate_policies(reference):
    checked = set()
    for case in reference("caffe2_optimizers")["lr_policies"]:
        schedule = caffe2_schedule(case["policy"], case["base_lr"], case["args"])
        if schedule and "quirk" not in case:
            found = [schedule(i) for i in case["iters"]]
            assert found == pytest.approx(case["lr"], rel=2e-5, abs=2e-6), case["policy"]
            checked.add(case["policy"])
    assert len(checked) == 11


def fbgemm_rule(args):
    lr, eps = args.get("learning_rate", 0.01), args.get("eps", 1e-8)
    if args["optimizer"] == "EXACT_SGD":
        return pr.SGD(lr=lr)
    if args["optimizer"] == "EXACT_ADAGRAD":
        return pr.Adagrad(lr=lr, eps=eps)
    mode = args.get("weight_decay_mode", "NONE")
    decay = 0 if mode == "NONE" else args["weight_decay"]
    decoupled = mode == "DECOUPLE"
    return pr.RowWiseAdagrad(lr=lr, eps=eps, weight_decay=decay, decoupled_weight_decay=decoupled)


def table_batched(case, pool):
    """FBGEMM's call, given ``pool(table, indices, offsets, weights)`` for one feature."""

    def forward(indices, offsets, weights):
        outputs, size = [], case["batch_size"]
        for feature, table in enumerate(case["feature_table_map"]):
            own = offsets[feature * size : (feature + 1) * size + 1]
            span = slice(own[0], own[-1])
            some = None if weights is None else weights[span]
            outputs.append(pool(table, indices[span], own[:-1] - own[0], some))
        return torch.cat(outputs, dim=0 if case["args"].get("pooling_mode") == "NONE" else 1)

    return forward


def fbgemm_model(case, backend):
    model, mode = pr.ModelHelper(), case["args"].get("pooling_mode", "SUM").lower()
    dtype = torch.float16 if case["args"].get("weights_precision") == "FP16" else torch.float32
    tables = [
        model.create_param(
            f"t{i}.weight", shape, pr.init.External(torch.tensor(w).to(dtype)), dtype=dtype
        )
        for i, (shape, w) in enumerate(zip(case["tables"], case["w0"], strict=True))
    ]

    def pool(i, indices, offsets, weights):
        if mode == "none":
            return brew.embedding(model, indices, f"t{i}", *case["tables"][i], sparse=True)
        return brew.embedding_bag(
            model,
            indices,
            offsets,
            f"t{i}",
            *case["tables"][i],
            mode=mode,
            per_sample_weights=weights,
        )

    optimizer = pr.RegistryOptimizer(model, fbgemm_rule(case["args"]), backend=backend)
    return table_batched(case, pool), tables, optimizer


def run_lookup(forward, step, args):
    weights = step.get("per_sample_weights")
    weights = None if weights is None else torch.tensor(weights, requires_grad=True)
    indices, offsets = (torch.tensor(step[k], dtype=torch.int64) for k in ("indices", "offsets"))
    output, grad = forward(indices, offsets, weights), torch.tensor(step["grad_output"])
    if args.get("gradient_clipping"):
        grad = grad.clamp(-args["max_gradient"], args["max_gradient"])
    output.backward(grad.to(output.dtype))
    return output, weights


@backends
def test_fbgemm(reference, backend):
    for case in reference("fbgemm_tbe")["cases"]:
        if "quirk" in case and "max_norm" not in case["args"]:  # that one changes nothing
            continue
        forward, tables, optimizer = fbgemm_model(case, backend)
        # A half table has a half output, and a master where FBGEMM rounds at every step.
        half = tables[0].dtype == torch.float16
        tolerance = (2 * FLOAT16_STEP, 2 * FLOAT16_STEP) if half else ()
        for step in case["steps"]:
            if "update_hyper_parameters" in step:
                # FBGEMM ignores a key that its rule does not use; we would refuse it.
                used = fbgemm_rule(case["args"]).settings()
                changes = step["update_hyper_parameters"].items()
                optimizer.update_hyper_parameters({k: v for k, v in changes if k in used})
            output, weights = run_lookup(forward, step, case["args"])
            optimizer.step()
            assert_matches(output, step["output"], case, *tolerance)
            if weights is not None:
                assert_matches(weights.grad, step["grad_per_sample_weights"], case)
            for table, expected in zip(tables, step["w"], strict=True):
                assert_matches(table, expected, case, *tolerance)
        for table, expected in zip(
            tables, case.get("final_state", {}).get("momentum1", ()), strict=False
        ):
            assert_matches(optimizer.state[table]["sum"], expected, case, *tolerance)


@backends
def test_fbgemm_quirks_get_the_answer_of_dense_autograd(reference, backend):
    quirks = [case for case in reference("fbgemm_tbe")["cases"] if "quirk" in case]
    assert quirks
    for case in quirks:
        args = case["args"]
        forward, (table,), optimizer = fbgemm_model(case, backend)
        dense, sums = torch.tensor(case["w0"][0], requires_grad=True), torch.zeros(len(table), 1)

        def pool(_, indices, offsets, weights, dense=dense, args=args):
            out = F.embedding_bag(indices, dense, offsets, mode="sum", per_sample_weights=weights)
            sizes = offsets.diff(append=torch.tensor([len(indices)])).clamp(min=1)[:, None]
            return out / sizes if args.get("pooling_mode") == "MEAN" else out

        for step in case["steps"]:
            dense.grad = None
            results = [run_lookup(f, step, args) for f in (forward, table_batched(case, pool))]
            optimizer.step()
            torch.testing.assert_close(*([out, w if w is None else w.grad] for out, w in results))
            rows, lr = sorted(set(step["indices"])), args["learning_rate"]
            weight, grad = dense.detach()[rows], dense.grad[rows]
            if args.get("weight_decay_mode") == "L2":
                grad += args["weight_decay"] * weight
            if args.get("weight_decay_mode") == "DECOUPLE":
                weight *= 1 - lr * args["weight_decay"]
            if args["optimizer"] != "EXACT_SGD":
                sums[rows] += grad.square().mean(1, keepdim=True)
                grad /= sums[rows].sqrt() + args["eps"]
            dense.data[rows] = weight - lr * grad
            torch.testing.assert_close(table, dense)


def test_updates_that_fbgemm_refuses_or_half_applies_change_nothing(reference):
    for error in reference("fbgemm_tbe")["errors"]:
        rule = pr.RowWiseAdagrad(lr=error["lr_before"])
        optimizer = pr.RegistryOptimizer(model_of(torch.ones(2, 2)), rule)
        with pytest.raises(ConfigError):
            optimizer.update_hyper_parameters(error["params"])
        assert optimizer.registry["0"].optimizer == rule
