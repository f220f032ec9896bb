"""Every backend stores the same bits in every narrow format."""

import math

import pytest
import torch

import paramreg as pr
from tests.kernels.gpu.rules import ExactMoments
from tests.optim.cases import assert_identical, model_of

pytest.importorskip("triton")

# Each has just enough elements for narrow state. Rows end within a block, and within a vector.
SHAPES = [(11, 376), (17, 251)]


def bits(tensor):
    """Any NaN is as good as another."""
    if tensor.is_floating_point():
        tensor = tensor.masked_fill(tensor.isnan(), math.nan)
    return tensor.detach().cpu().reshape(-1).view(torch.uint8)


def awkward_gradient(shape, generator):
    """Sizes over many octaves, with blocks that are zero, of one sign, tiny and not finite."""
    grad = torch.randn(shape, generator=generator) * torch.logspace(-6, 2, shape[1])
    grad[0, :128], grad[1], grad[2] = 0, grad[1].abs(), grad[2] * 1e-33
    grad[3, 5], grad[3, 130], grad[4, 128:] = math.inf, math.nan, -math.inf
    return grad


def stored_after_two_steps(rule, dtype, sparse, backend, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(s, generator=generator) * torch.logspace(1, -7, s[1]) for s in SHAPES]
    model = model_of(*(tensor.to(device, dtype) for tensor in tensors))
    optimizer = pr.RegistryOptimizer(model, rule, backend=backend, seed=3)
    for _ in range(2):
        for param in model:
            grad = awkward_gradient(param.shape, generator).to(device, dtype)
            if sparse:
                rows = torch.tensor([[8, 0, 1, 2, 3, 4, 10, 6, 7]], device=device)
                grad = torch.sparse_coo_tensor(rows, grad[:9], grad.shape, check_invariants=False)
            param.grad = grad
            param.data[6, ::3] = 0  # an outside write
        optimizer.step()
    return [{k: bits(v) for k, v in (optimizer.state[p] | {"": p}).items()} for p in model]


@pytest.mark.parametrize(
    ("dtype", "master", "state_bits", "capacity_ratio", "sparse"),
    [
        (torch.bfloat16, "extra16", 16, 1.0, False),
        (torch.bfloat16, "none", 8, 0.5, True),
        (torch.float16, "extra8", 8, 0.5, False),
        (torch.float16, "none", 16, 1.0, True),
    ],
    ids=str,
)
@pytest.mark.slow
def test_all_backends_store_the_same_bits(
    device, dtype, master, state_bits, capacity_ratio, sparse
):
    rule = ExactMoments(
        lr=2**-6, master=master, state_bits=state_bits, capacity_ratio=capacity_ratio
    )
    ours = stored_after_two_steps(rule, dtype, sparse, "triton", device)
    assert all(len(each["mean"]) * 16 == len(each[""]) * state_bits for each in ours)
    for backend in "torch", "numba":
        assert_identical(ours, stored_after_two_steps(rule, dtype, sparse, backend))


def test_8_bit_adamw_stores_what_the_cpu_does(device):
    """Both fused backends round square roots correctly, which torch's vector library need not."""
    arguments = pr.AdamW(lr=0.01, master="extra8", state_bits=8), torch.bfloat16, False
    ours = stored_after_two_steps(*arguments, "triton", device)
    assert "exp_avg_sq_ends" in ours[0]
    assert_identical(ours, stored_after_two_steps(*arguments, "numba"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "shape"), [(torch.float32, (22, 296)), (torch.bfloat16, (2, 130 * 128 + 8))], ids=str
)
def test_tiles_of_ordinary_blocks_and_of_others_share_a_task(device, dtype, shape):
    """A task starts within a row. Rows of over 128 blocks are a special case of the indexing."""
    results = []
    for backend, where in ("triton", device), ("numba", "cpu"):
        generator = torch.Generator().manual_seed(0)
        model = model_of(torch.randn(shape, generator=generator).to(where, dtype))
        rule = pr.AdamW(master="float32" if dtype == torch.float32 else "extra8", state_bits=8)
        optimizer = pr.RegistryOptimizer(model, rule, backend=backend)
        for _ in range(2 if shape[0] > 2 else 1):
            grad = torch.randn(shape, generator=generator)
            grad[0, 200], grad[-1, -1] = math.inf, math.nan
            model[0].grad = grad.to(where, dtype)
            optimizer.step()
        results.append([bits(each) for each in (model[0], *optimizer.state[model[0]].values())])
    assert_identical(*results)
