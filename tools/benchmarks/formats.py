"""Narrow AdamW beside bitsandbytes' and torchao's: the bytes held, the error, and the speed."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

import paramreg as pr
from benchmarks import peers
from benchmarks.dense import SETS, parameters
from benchmarks.timing import median_ms, report

Maker = Callable[[nn.ParameterList], torch.optim.Optimizer]
_CPU = torch.device("cpu")
_STEPS, _SHAPE = 300, (64, 256)
_SETTINGS: dict[str, Any] = {"lr": 1e-3, "weight_decay": 0.0}
_PEERS = {"bitsandbytes": "bitsandbytes.optim:AdamW8bit", "torchao": "torchao.optim:AdamW8bit"}


def ours(**storage: Any) -> Maker:
    return lambda params: pr.RegistryOptimizer(params, pr.AdamW(**_SETTINGS, **storage))


def gradients(kind: str) -> Iterator[Tensor]:
    """Noise with no mean, so that the weights wander and an error has no drift to hide behind."""
    generator = torch.Generator().manual_seed(0)
    scales = {
        "all near 1e-7": 1e-7,
        "columns 1e3 apart": torch.logspace(-2, 1, _SHAPE[1] // 2).repeat(2),
        "columns 1e6 apart": torch.logspace(-4, 2, _SHAPE[1] // 2).repeat(2),
    }
    for _ in range(_STEPS):
        grad = torch.randn(_SHAPE, generator=generator) * scales.get(kind, 1)
        if kind == "outliers":
            grad[torch.rand(_SHAPE, generator=generator) < 1e-3] *= 3000
        yield grad


def moved(make: Maker, kind: str) -> Tensor:
    """Float32 weights after the steps, from zero: only the state is narrow."""
    params = nn.ParameterList([torch.zeros(_SHAPE)])
    optimizer = make(params)
    for grad in gradients(kind):
        params[0].grad = grad
        optimizer.step()
    return params[0].detach()


def held_bytes(value: Any) -> int:
    """The size of a tensor, or of those that a tensor subclass is made of."""
    if hasattr(value, "__tensor_flatten__"):
        return sum(held_bytes(getattr(value, name)) for name in value.__tensor_flatten__()[0])
    return value.nbytes if isinstance(value, Tensor) else 0


def main() -> None:
    rivals: dict[str, Maker] = {}
    for name, path in _PEERS.items():
        if (found := peers.optimizer_class(path)) is None:
            print(f"{name}: {peers.MISSING}")
        else:
            rivals[name] = functools.partial(found, **_SETTINGS)

    print(f"distance from torch's float32 weights after {_STEPS} steps, over the distance moved")
    makers = {"16 bits": ours(state_bits=16), "8 bits": ours(state_bits=8)} | rivals
    for kind in "Gaussian", "outliers", "all near 1e-7", "columns 1e3 apart", "columns 1e6 apart":
        exact = moved(functools.partial(torch.optim.AdamW, **_SETTINGS), kind)
        errors = {
            name: (moved(make, kind) - exact).norm() / exact.norm() for name, make in makers.items()
        }
        print(f"  {kind:<20}" + "".join(f"{name} {error:<10.3g}" for name, error in errors.items()))

    # Two layers keep the run short: torchao compiles for each shape, and both peers are slow.
    shapes = SETS["large"][1:26]
    elements = sum(torch.Size(shape).numel() for shape in shapes)
    ours_8 = ours(state_bits=8, master="none")(parameters(shapes, _CPU, torch.bfloat16))
    for name, make in rivals.items():
        theirs = make(parameters(shapes, _CPU, torch.bfloat16))
        times = median_ms([theirs.step, ours_8.step], _CPU, rounds=11)
        report(f"8-bit AdamW / {name}", *times, target=3)
        state = sum(held_bytes(value) for each in theirs.state.values() for value in each.values())
        print(f"  {name} holds {2 + state / elements:.2f} bytes a bfloat16 parameter")
