"""One optimizer step on two sets of tensors, against what a user could assemble."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

import paramreg as pr
from benchmarks import peers
from benchmarks.timing import median_ms, report

Step = Callable[[], object]
_WIDTH, _LOSS_SCALE = 512, 1024.0
_LAYER = [
    *((3 * _WIDTH, _WIDTH), (3 * _WIDTH,), (_WIDTH, _WIDTH), (_WIDTH,)),
    *((4 * _WIDTH, _WIDTH), (4 * _WIDTH,), (_WIDTH, 4 * _WIDTH), (_WIDTH,)),
    *4 * [(_WIDTH,)],
]
SETS = {
    "large": [(30522, _WIDTH), (512, _WIDTH), *12 * _LAYER],
    "small": 1000 * [(64, 32), (64,)],
}


def parameters(shapes: list, device: torch.device, dtype: Any = torch.float32) -> nn.ParameterList:
    params = nn.ParameterList(torch.randn(shape, device=device).to(dtype) for shape in shapes)
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def ours(rule: pr.Rule, dtype: torch.dtype = torch.float32, **options: Any) -> Callable[..., Step]:
    def make(shapes: list, device: torch.device) -> Step:
        params = parameters(shapes, device, dtype)
        optimizer = pr.RegistryOptimizer(params, rule, **options)
        for param in params:
            param.grad *= optimizer.loss_scale
        return optimizer.step

    return make


def stock(optimizer_class: Any, **options: Any) -> Callable[..., Step] | None:
    return optimizer_class and (lambda *where: optimizer_class(parameters(*where), **options).step)


def assembled_mixed_precision(shapes: list, device: torch.device) -> Step:
    """torch's fastest parts for float16 parameters with masters, unscaling and clipping."""
    halves, masters = list(parameters(shapes, device, torch.float16)), [*parameters(shapes, device)]
    half_grads, grads = [p.grad for p in halves], [p.grad for p in masters]
    optimizer = torch.optim.AdamW(masters, fused=True)
    overflow, inverse = torch.zeros(1, device=device), torch.tensor(1 / _LOSS_SCALE, device=device)

    @torch.no_grad()
    def step() -> None:
        torch._foreach_copy_(grads, half_grads)
        torch._amp_foreach_non_finite_check_and_unscale_(grads, overflow, inverse)
        if not overflow.item():
            nn.utils.clip_grad_norm_(masters, 1.0, foreach=True)
            optimizer.step()
            torch._foreach_copy_(halves, masters)

    return step


class Contest(NamedTuple):
    work: str
    peer: Callable[..., Step] | None
    ours: Callable[..., Step]
    cpu_targets: tuple[float | None, float | None] = (None, None)
    cuda_targets: tuple[float | None, float | None] = (None, None)


def contests() -> list[Contest]:
    mixed = ours(pr.AdamW(), torch.float16, loss_scale=_LOSS_SCALE, max_grad_norm=1.0)
    timm = stock(peers.timm_lamb(), max_grad_norm=None)  # the same work: no clipping
    foreach = functools.partial(stock, foreach=True)
    fused, bfloat16 = stock(torch.optim.AdamW, fused=True), torch.bfloat16
    half_capacity = ours(pr.AdamW(capacity_ratio=0.5, min_capacity=0))
    extra16 = ours(pr.AdamW(master="extra16", state_bits=16), bfloat16)
    extra8 = ours(pr.AdamW(master="extra8", state_bits=8), bfloat16)
    is_wide = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return [
        Contest("AdamW / torch fused", fused, ours(pr.AdamW()), (1.05, 4.5), (1, 2)),
        Contest("AdamW, half capacity / torch fused", fused, half_capacity, (0.9, None)),
        Contest("AdamW, bfloat16, float32, 32 / torch fused", fused, ours(pr.AdamW(), bfloat16)),
        Contest(
            "AdamW, extra16, 16 / torch fused", fused, extra16, (1.4 if is_wide else 1.2, None)
        ),
        Contest("AdamW, extra8, 8 / torch fused", fused, extra8, (1 if is_wide else 0.65, None)),
        Contest("AdamW, masters, clip / torch", assembled_mixed_precision, mixed, (2.3, 4), (2, 2)),
        Contest("LAMB / timm", timm, ours(pr.LAMB(weight_decay=0.01)), (3.3, 12), (3, 3)),
        Contest("RMSprop / foreach", foreach(torch.optim.RMSprop), ours(pr.RMSprop()), (2.5, 4)),
        Contest("Adadelta / foreach", foreach(torch.optim.Adadelta), ours(pr.Adadelta()), (2.5, 4)),
    ]


def main(device: torch.device) -> None:
    for contest in contests():
        targets = contest.cuda_targets if device.type == "cuda" else contest.cpu_targets
        if contest.peer is None:
            print(f"{contest.work}: {peers.MISSING}")
            continue
        for (name, shapes), target in zip(SETS.items(), targets, strict=True):
            steps = [make(shapes, device) for make in (contest.peer, contest.ours)]
            report(f"{name}: {contest.work}", *median_ms(steps, device), target)
    statistics(device)
    bandwidth(device)


def statistics(device: torch.device) -> None:
    """The same tensors, stepped with and without the three norms of each parameter."""
    for (name, shapes), most in zip(SETS.items(), (0.1, 0.3), strict=True):
        params = parameters(shapes, device)
        steps = [
            pr.RegistryOptimizer(params, pr.AdamW(), statistics=on).step for on in (False, True)
        ]
        report(
            f"{name}: AdamW with statistics / without", *median_ms(steps, device), 1 / (1 + most)
        )


def bandwidth(device: torch.device) -> None:
    """``add_`` reads two floats and writes one; AdamW reads four and writes three."""
    elements = sum(torch.Size(shape).numel() for shape in SETS["large"])
    a, b = torch.randn(2, elements, device=device)
    times = median_ms([lambda: a.add_(b), ours(pr.AdamW())(SETS["large"], device)], device)
    add, adamw = (4 * moved * elements / ms / 1e6 for moved, ms in zip((3, 7), times, strict=True))
    print(f"bytes moved: a.add_(b) {add:.1f} GB/s, our AdamW {adamw:.1f} GB/s")
