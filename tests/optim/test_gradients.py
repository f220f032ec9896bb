"""Gradients that reach the optimizer in unusual ways."""

import copy

import torch

import paramreg as pr
from paramreg import brew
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
