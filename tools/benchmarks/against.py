"""This checkout against another one, such as the last release.

Each checkout is imported by a worker process of its own. The workers run the same measurements in
turn, so that a drifting machine slows them alike. The measurements use only the public API.
"""

import functools
import gc
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

import paramreg as pr
from benchmarks import dense, sparse, startup
from benchmarks.timing import median_ms, report

_TOOLS, _CPU, _BF16 = Path(__file__).resolve().parents[1], torch.device("cpu"), torch.bfloat16
_EXTRA8 = {"master": "extra8", "state_bits": 8}

Timer = Callable[[], float]  # measures once, and returns milliseconds


class Measurement(NamedTuple):
    prepare: Callable[[], Timer]
    rounds: int = 11
    target: float | None = None


def _timer_of(step: Callable[[], object]) -> Timer:
    # The other worker's threads may still be spinning during the first call, so it does not count.
    return lambda: median_ms([step], _CPU, rounds=3, warmup=1)[0]


def _step(size: str, make: Callable[..., dense.Step], target: float | None = None) -> Measurement:
    return Measurement(lambda: _timer_of(make(dense.SETS[size], _CPU)), target=target)


def _sparse_timer(distribution: str) -> Timer:
    offsets = torch.arange(sparse.BAGS) * sparse.BAG_SIZE
    step = sparse.ours(offsets, torch.randn(sparse.BAGS, sparse.TABLES * sparse.DIM))
    batches = itertools.cycle(sparse.draw_ids(distribution, _CPU))
    return _timer_of(lambda: step(next(batches)))


def _first_step_timer(is_cached: bool) -> Timer:
    kept = tempfile.TemporaryDirectory()
    if is_cached:
        startup.first_step_seconds(kept.name)

    def measure() -> float:
        with tempfile.TemporaryDirectory() as empty:
            return 1000 * startup.first_step_seconds(kept.name if is_cached else empty)

    return measure


def _new_rule_timer(dtype: torch.dtype, **storage: object) -> Timer:
    """Time the first step of a rule that was never compiled: each has a constant of its own."""
    constants = itertools.count(2)

    def measure() -> float:
        constant = next(constants)

        class NewRule(pr.AdamW):
            @staticmethod
            def update(param, grad, state, hyper):
                return pr.AdamW.update(param, grad * constant, state, hyper)

        params = dense.parameters([(256, 256)], _CPU, dtype)
        start = time.perf_counter()
        pr.RegistryOptimizer(params, NewRule(**storage)).step()
        return 1000 * (time.perf_counter() - start)

    measure()
    return measure


def _construction_timer() -> Timer:
    params = dense.parameters(dense.SETS["small"], _CPU)
    return _timer_of(lambda: pr.RegistryOptimizer(params, pr.AdamW()))


_FLOAT32 = {
    "AdamW": dense.ours(pr.AdamW()),
    "AdamW, half capacity": dense.ours(pr.AdamW(capacity_ratio=0.5, min_capacity=0)),
    "AdamW, float16, masters, clip": dense.ours(
        pr.AdamW(), torch.float16, loss_scale=1024.0, max_grad_norm=1.0
    ),
    "LAMB": dense.ours(pr.LAMB(weight_decay=0.01)),
    "RMSprop": dense.ours(pr.RMSprop()),
}
_NARROW = {
    "AdamW, bfloat16, float32, 32": (pr.AdamW(), None),
    "AdamW, extra16, 16": (pr.AdamW(master="extra16", state_bits=16), 1.4),
    "AdamW, extra8, 8": (pr.AdamW(**_EXTRA8), 1.6),
    "Lion, extra8, 8": (pr.Lion(**_EXTRA8), None),
    "LAMB, extra8, 8": (pr.LAMB(weight_decay=0.01, **_EXTRA8), None),
}
PARTS = {
    "dense": {
        f"{size}: {name}": _step(size, make)
        for (name, make), size in itertools.product(_FLOAT32.items(), dense.SETS)
    },
    "formats": {
        f"large: {name}": _step("large", dense.ours(rule, _BF16), target)
        for name, (rule, target) in _NARROW.items()
    },
    "sparse": {
        f"{ids} ids": Measurement(functools.partial(_sparse_timer, ids), rounds=21)
        for ids in ("uniform", "Zipf")
    },
    "startup": {
        "import to first step, cold kernel cache": Measurement(lambda: _first_step_timer(False), 3),
        "import to first step, warm kernel cache": Measurement(lambda: _first_step_timer(True), 3),
        "a new rule's first step": Measurement(lambda: _new_rule_timer(torch.float32), 5),
        "a new rule's first step, extra8, 8": Measurement(
            lambda: _new_rule_timer(_BF16, **_EXTRA8), 5
        ),
        "making an optimizer of 2,000 tensors": Measurement(_construction_timer, 5),
        "set-up of 2,000 parameters": Measurement(
            lambda: lambda: 1000 * startup.set_up_seconds(2000), 5
        ),
    },
}


def _start_worker(checkout: Path) -> subprocess.Popen:
    # With `-m` and `-c`, Python looks in the working directory first, so the checkout wins.
    return subprocess.Popen(
        [sys.executable, "-m", __name__],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(_TOOLS)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


def _ask(worker: subprocess.Popen, name: str) -> float:
    print(name, file=worker.stdin, flush=True)
    answer = worker.stdout.readline()
    if not answer:
        sys.exit(f"A worker failed while it measured {name!r}. Its error is above.")
    return float(answer)


def _serve() -> None:
    """Answer each line of input, which names a measurement, with one time."""
    measurements = {name: each for part in PARTS.values() for name, each in part.items()}
    for line, requests in itertools.groupby(sys.stdin):
        measure = measurements[line.strip()].prepare()
        for _ in requests:
            print(measure(), flush=True)
        del measure
        gc.collect()


def main(other: Path, parts: list[str]) -> None:
    print(f"{other} / this checkout")
    with _start_worker(other) as theirs, _start_worker(_TOOLS.parent) as ours:
        for part in parts:
            print(f"\n== {part}", flush=True)
            for name, each in PARTS[part].items():
                times = [[_ask(w, name) for w in (theirs, ours)] for _ in range(each.rounds)]
                report(name, *map(statistics.median, zip(*times, strict=True)), each.target)


if __name__ == "__main__":
    _serve()
