"""Every half value, and every float32 near a rounding boundary, through a fused kernel."""

import torch

import paramreg as pr


class TakeGradient(pr.Rule):
    update = staticmethod(lambda param, grad, state, hyper: grad)


def through_kernel(dtype, grad):
    model = torch.nn.ParameterList([torch.zeros(len(grad), dtype=dtype)])
    model[0].grad_dtype = grad.dtype
    model[0].grad = grad
    pr.RegistryOptimizer(model, TakeGradient(), backend="numba").step()
    return model[0].detach()


def assert_same_bits(found, expected):
    assert torch.equal(found.isnan(), expected.isnan())
    assert torch.equal(
        *(t.nan_to_num(0, torch.inf, -torch.inf).view(torch.uint8) for t in (found, expected))
    )


def check_half_conversions(dtype):
    halves = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    assert_same_bits(through_kernel(torch.float32, halves), halves.float())

    midpoints = ((halves[:-1].double() + halves[1:].double()) / 2).float()
    near = torch.cat([halves.float(), midpoints, torch.tensor([65520.0, 1e38, -1e-45])])
    bits = torch.cat([near.view(torch.int32) + nudge for nudge in (-1, 0, 1)])
    floats = torch.cat([bits, torch.tensor([0x7FFFFFFF, -1], dtype=torch.int32)]).view(
        torch.float32
    )
    assert_same_bits(through_kernel(dtype, floats), floats.to(dtype))
