"""Gradients that reach the optimizer in unusual ways."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._pytree import tree_map_only

import paramreg as pr
from paramreg import brew
from paramreg.errors import RegistryError
from paramreg.kernels.backends import backend_for
from tests.optim.cases import model_of
from tests.optim.loops import assert_same_weights, optimizer_of

INDICES = torch.tensor([[1, 2], [2, 3]])


def bags(model, weights=None):
    return brew.embedding_bag(model, INDICES, None, "table", 5, 2, per_sample_weights=weights)


def test_a_table_without_its_optimizer_has_a_gradient_that_torch_can_see():
    model = pr.ModelHelper(bags).build()
    optimizer = optimizer_of(model, pr.SGD())
    twin = copy.deepcopy(model)
    del optimizer
    for each in model, twin:
        each().sum().backward()
        assert each.table.weight.grad.to_dense()[:, 0].tolist() == [0, 1, 2, 1, 0]


def test_autograd_grad_returns_a_tables_gradient_and_leaves_none_for_the_step():
    model = pr.ModelHelper(bags).build()
    optimizer, table = optimizer_of(model, pr.SGD()), model.table.weight
    before, weights = table.detach().clone(), torch.ones(2, 2, requires_grad=True)
    (grad,) = torch.autograd.grad(model().sum(), table)
    assert grad.to_dense()[:, 0].tolist() == [0, 1, 2, 1, 0]
    torch.autograd.grad(model(weights).sum(), weights)
    model(weights).sum().backward(inputs=[weights])
    optimizer.step()
    assert torch.equal(table, before)


def test_two_optimizers_both_apply_a_shared_sparse_table():
    def trained(sparse):
        def forward(model, rows):
            return brew.embedding(model, rows, "table", 4, 2, sparse=sparse).sum()

        model = pr.ModelHelper(forward, seed=0).build(torch.tensor([0]))
        optimizers = [optimizer_of(model, pr.SGD(lr=lr)) for lr in (1, 0.5)]
        for rows in ([1, 1], [2]):
            model(torch.tensor(rows)).backward()
            for optimizer in optimizers:
                optimizer.step()
            optimizers[0].zero_grad()
        return model

    assert_same_weights(trained(sparse=True), trained(sparse=False))


class Doubled(torch.Tensor):
    """A subclass that stands for twice its inner tensor. Its own memory, if any, is misleading."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner, offset=None):
        if offset is None:
            self = torch.Tensor._make_subclass(cls, inner)
        else:
            self = torch.Tensor._make_wrapper_subclass(
                cls, inner.shape, inner.stride(), offset, dtype=inner.dtype, device=inner.device
            )
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map_only(cls, lambda each: 2 * each.inner, args), **(kwargs or {}))


UNUSUAL = {
    "async": AsyncCollectiveTensor,
    "no memory": lambda grad: Doubled(grad / 2, 0),
    "no memory, with an offset": lambda grad: Doubled(grad / 2, 64),
    "other memory": lambda grad: Doubled(grad / 2),
}


@pytest.mark.parametrize("wrap", UNUSUAL.values(), ids=UNUSUAL)
def test_a_gradient_that_is_a_tensor_subclass_counts_with_its_values(wrap, target):
    model = model_of(*torch.zeros(2, 2, 3, device=target.device))
    grad = torch.arange(6.0, device=target.device).view(2, 3)
    optimizer = pr.RegistryOptimizer(model, pr.SGD(lr=1), max_grad_norm=99, backend=target.backend)
    model[0].grad, model[1].grad = wrap(grad), grad
    optimizer.step()
    assert model[0].tolist() == model[1].tolist() == (-grad).tolist()


@pytest.mark.parametrize("wrap", UNUSUAL.values(), ids=UNUSUAL)
def test_a_tables_gradient_that_is_a_tensor_subclass_counts_with_its_values(wrap):
    model = pr.ModelHelper(bags).build()
    optimizer, table = pr.RegistryOptimizer(model, pr.SGD(lr=1)), model.table.weight
    before = table.detach().clone()
    model().sum().backward()
    waiting = optimizer.registry["table.weight"].row_gradients
    waiting[0] = waiting[0]._replace(values=wrap(waiting[0].values))
    optimizer.step()
    assert (before - table)[:, 0].tolist() == pytest.approx([0, 1, 2, 1, 0])


def test_a_zero_tensor_without_memory_is_a_gradient_of_zero():
    model = model_of(torch.ones(3))
    model[0].grad = torch._efficientzerotensor(3)
    pr.RegistryOptimizer(model, pr.SGD(lr=0.5, weight_decay=1)).step()
    assert model[0].tolist() == [0.5] * 3


def test_a_gradient_that_is_being_redistributed_is_waited_for():
    from torch.distributed.tensor import DTensor, Replicate

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = dist.init_device_mesh("cpu", (1,))
        model = model_of(DTensor.from_local(torch.zeros(3), mesh, [Replicate()]))
        pending = dist._functional_collectives.all_reduce(torch.ones(3), "sum", mesh)
        model[0].grad = DTensor.from_local(pending, mesh, [Replicate()])
        pr.RegistryOptimizer(model, pr.SGD(lr=1)).step()
        assert model[0].to_local().tolist() == [-1] * 3
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("bad", [torch.ones(3, device="meta"), Doubled(torch.ones(3), 0)])
def test_a_launcher_takes_no_address_of_another_device_or_of_a_subclass(bad):
    optimizer = pr.RegistryOptimizer(model_of(torch.ones(3)), pr.SGD())
    optimizer.step()
    (group,) = optimizer._stepper.plan.groups
    launcher = backend_for("numba", torch.device("cpu")).dense(
        group.stages, group.operands, bad.dtype
    )
    assert not launcher.take_if_plain([bad])
    with pytest.raises(RegistryError, match="'0' needs plain tensors on cpu"):
        launcher.set_addresses(0, [bad])
