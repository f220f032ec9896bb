"""One step of the newer rules on the large set, each against its oracle's fastest setting."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import paramreg as pr
from benchmarks import peers
from benchmarks.dense import SETS, Step, ours, parameters
from benchmarks.timing import median_ms, report
from paramreg.optim.checks import Resolver

_TARGET = 3
_LOOPS = ({"foreach": False}, {"foreach": True})


class Contest(NamedTuple):
    """``variants`` are the oracle's settings that change its speed and not its result."""

    rule: pr.Rule
    oracle: str
    settings: dict[str, Any]
    variants: tuple[dict[str, Any], ...] = _LOOPS


_DECAY: dict[str, Any] = {"weight_decay": 0.01}
_DECOUPLED = _DECAY | {"weight_decouple": True}
CONTESTS = {
    "Lion / timm": Contest(pr.Lion(**_DECAY), "timm.optim.lion:Lion", _DECAY),
    "Adafactor / torch": Contest(pr.Adafactor(**_DECAY), "torch.optim:Adafactor", _DECAY),
    "AdEMAMix / pytorch_optimizer": Contest(
        pr.AdEMAMix(**_DECOUPLED), "pytorch_optimizer:AdEMAMix", _DECOUPLED
    ),
    "Prodigy / prodigyopt": Contest(pr.Prodigy(**_DECAY), "prodigyopt:Prodigy", _DECAY, ({},)),
    "cautious AdamW / timm": Contest(
        pr.AdamW(modifiers=[pr.modifiers.Cautious()]),
        "timm.optim.adamw:AdamWLegacy",
        {"caution": True},
    ),
}


def fastest(make: Callable[..., Any], variants: tuple[dict, ...], device: torch.device) -> Step:
    """The step of the fastest variant. They are tried one at a time, to save memory."""
    params = parameters(SETS["large"], device)

    def time(variant: dict) -> float:
        return median_ms([make(params, **variant).step], device, rounds=3, warmup=1)[0]

    return make(params, **(min(variants, key=time) if variants[1:] else variants[0])).step


def passes(rule: pr.Rule) -> int:
    """How many kernels one step runs on a matrix."""
    info = pr.Registry.from_module(torch.nn.Linear(2, 2))["weight"]
    return len(Resolver().resolve(info, rule).program.stages(masked=False).kernels)


def main(device: torch.device) -> None:
    for work, (rule, path, settings, variants) in CONTESTS.items():
        if (oracle := peers.optimizer_class(path)) is None:
            print(f"{work}: {peers.MISSING}")
            continue
        peer = fastest(functools.partial(oracle, **settings), variants, device)
        times = median_ms([peer, ours(rule)(SETS["large"], device)], device, rounds=11, warmup=2)
        report(f"large: {work}", *times, _TARGET if device.type == "cpu" else None)

    plain = ours(pr.AdamW())(SETS["large"], device)
    for modifier in pr.modifiers.Bounds(-1, 1), pr.modifiers.Average():
        rule = pr.AdamW(modifiers=[modifier])
        counts = f"{passes(pr.AdamW())} and {passes(rule)} passes"
        work = f"large: AdamW / with {type(modifier).__name__} ({counts})"
        report(work, *median_ms([plain, ours(rule)(SETS["large"], device)], device))
