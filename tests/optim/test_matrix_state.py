"""One rank keeps and computes each matrix's state, and a ``state_dict`` still has all of it."""

import copy

import pytest
import torch
import torch.distributed as dist

import paramreg as pr
from paramreg.errors import TrainingError
from paramreg.optim import carry_over, share_matrix_work
from paramreg.registry.tensors import full_tensor
from paramreg.rules import soap
from tests import meshes
from tests.optim.test_meshes import distributors, make, train

SHAPES = 8 * [(16, 16)] + 4 * [(24, 16), (16, 24)] + [(9, 16)]


def matrix_bytes(optimizer):
    states = (state.items() for state in optimizer.state.values())
    return sum(v.nbytes for items in states for k, v in items if k not in ("step", "exp_avg"))


def saved(optimizer):
    states = optimizer.state_dict()["state"]
    found = {f"{i}.{k}": full_tensor(v) for i in states for k, v in sorted(states[i].items())}
    return found | {info.name: full_tensor(info.param.detach()) for info in optimizer.registry}


def check_shares_of_soap():
    calls, stage = [], soap._add_to_grams
    soap._add_to_grams = lambda *arguments: calls.append(1) or stage(*arguments)
    rule = pr.SOAP(precondition_frequency=2)
    plain = train(*make(rule, torch.clone, SHAPES), torch.clone, range(3))
    expected, all_calls = saved(plain), len(calls)
    on_mesh = distributors((2, 2), ["fsdp_over_row_wise", "hybrid"])
    for place in *distributors((4,), ["rows"]), *on_mesh, torch.clone:
        calls.clear()
        optimizer, model = make(rule, place, SHAPES)
        if place is torch.clone:
            share_matrix_work(optimizer, dist.group.WORLD, with_state=True)
        train(optimizer, model, place, range(3))
        shares = matrix_bytes(optimizer) / matrix_bytes(plain), len(calls) / all_calls
        assert max(shares) <= 0.3
        assert torch.tensor(meshes.from_all_ranks(shares)).sum(0).tolist() == pytest.approx([1, 1])
        torch.testing.assert_close(saved(optimizer), expected, rtol=0, atol=0)
    share_matrix_work(optimizer, None)
    torch.testing.assert_close(saved(optimizer), expected, rtol=0, atol=0)
    assert matrix_bytes(optimizer) == matrix_bytes(plain)
    soap._add_to_grams = stage


def check_one_rank_alone_can_save_a_replicated_model():
    expected = train(*make(pr.SOAP(), torch.clone, SHAPES[-3:]), torch.clone, range(2))
    for place in *distributors((dist.get_world_size(),), ["replicated"]), torch.clone:
        optimizer, model = make(pr.SOAP(), place, SHAPES[-3:])
        share_matrix_work(optimizer, dist.group.WORLD)
        train(optimizer, model, place, range(2))
        assert matrix_bytes(optimizer) == matrix_bytes(expected)
        if dist.get_rank() == 0:
            torch.testing.assert_close(saved(optimizer), saved(expected), rtol=0, atol=0)


def check_copies_and_loading():
    (place,) = distributors((2, 2), ["fsdp_over_column_wise"])
    for rule in pr.SOAP(), pr.TorchRule(torch.optim.NAdam):
        plain = make(rule, torch.clone, SHAPES[-3:])
        train(*plain, torch.clone, range(2))
        optimizer, model = make(rule, place, SHAPES[-3:])
        pr.load_weights(model, plain[1].state_dict())
        optimizer.load_state_dict(plain[0].state_dict())
        optimizer.load_state_dict(optimizer.state_dict())
        copied = copy.deepcopy((optimizer, model))
        expected = saved(train(*plain, torch.clone, [2]))
        for pair in (optimizer, model), copied:
            torch.testing.assert_close(saved(train(*pair, place, [2])), expected, rtol=0, atol=0)


def check_growing():
    """SOAP's state stays if the shape does. NAdam's follows the elements into a larger tensor."""
    policies, found = [pr.Policy(name="1", optimizer=pr.TorchRule(torch.optim.NAdam))], []
    for place in *distributors((4,), ["rows"]), torch.clone:
        old = train(*make(pr.SOAP(), place, 3 * [(9, 16)], policies=policies), place, range(2))
        new, model = make(pr.SOAP(), place, [(9, 16), (13, 16), (11, 16)], policies=policies)
        assert carry_over(old, new) == ["2"]
        found.append(saved(train(new, model, place, [2])))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def check_a_failure_reaches_every_rank():
    (place,) = distributors((2, 2), ["hybrid"])
    optimizer, model = make(pr.SOAP(), place, SHAPES[:2])
    before = copy.deepcopy(saved(optimizer))
    for param, value in zip(model, [1.0, torch.nan], strict=True):
        param.grad = place(torch.full(param.shape, value))
    with pytest.raises((torch.linalg.LinAlgError, TrainingError)) as caught:
        optimizer.step()
    assert meshes.from_all_ranks(caught.type).count(TrainingError) == 3
    torch.testing.assert_close(saved(optimizer), before, rtol=0, atol=0)


def on_four_ranks():
    check_shares_of_soap()
    check_one_rank_alone_can_save_a_replicated_model()
    check_copies_and_loading()
    check_growing()
    check_a_failure_reaches_every_rank()


@pytest.mark.slow
def test_each_of_four_ranks_keeps_and_computes_a_quarter():
    meshes.run_ranks((4, on_four_ranks))


class Counting(pr.Rule):
    """Adds far less to its matrix state in each step than bfloat16 can resolve."""

    def initial_state(self, shape):
        return {
            "narrow": pr.State(1.0, shape=shape),
            "exact": pr.State(1.0, shape=shape, exact=True),
        }

    @staticmethod
    def update(param, grad, state, hyper):
        return param - 0 * pr.ops.on_matrices(Counting.count, grad)

    def count(self, state, stack):
        assert state.narrow.dtype == torch.float32
        state.narrow += 2**-11
        state.exact += 2**-11
        return stack


@pytest.mark.parametrize("bits", [8, 16])
def test_matrix_state_is_narrowed_without_bias_unless_it_is_exact(bits):
    optimizer, model = make(Counting(state_bits=bits), torch.clone, [(64, 64)])
    state = train(optimizer, model, torch.clone, range(32)).state[model[0]]
    assert (state["narrow"].dtype, state["exact"].dtype) == (torch.bfloat16, torch.float32)
    assert (state["exact"] == 1 + 2**-6).all()
    assert state["narrow"].double().mean().item() == pytest.approx(1 + 2**-6, abs=1e-3)
