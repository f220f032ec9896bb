"""Resident bytes a parameter in each format, at rest and at each peak; and minimize's gradients."""

import ctypes
import gc
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import paramreg as pr
from benchmarks.dense import SETS

_LIMITS = {
    ("float32", 32): None,
    ("extra16", 32): 12.3,
    ("extra16", 16): 8.3,
    ("extra8", 8): 5.4,
    ("none", 8): 4.4,
}


def resident(field: str = "VmRSS") -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def at_rest() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return resident()


def peak_of(work: Callable[[], object]) -> int:
    at_rest()
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    work()
    return resident("VmHWM")


def life_cycle(rule: pr.Rule, shapes: list, file: Path) -> dict[str, int]:
    """Bytes above the start, gradients apart. Loading counts no page of the mapped file."""
    start, found, made = at_rest(), {}, []

    def build() -> None:
        params = nn.ParameterList(torch.empty(s, dtype=torch.bfloat16).normal_() for s in shapes)
        made.append(pr.RegistryOptimizer(params, rule))

    found["construction"] = peak_of(build)
    (optimizer,) = made
    params = [info.param for info in optimizer.registry]
    for param in params:
        param.grad = torch.empty_like(param).normal_()
    found["step"] = peak_of(optimizer.step) - sum(param.nbytes for param in params)
    optimizer.zero_grad()
    found["at rest"] = at_rest()
    found["saving"] = peak_of(lambda: torch.save(optimizer.state_dict(), file))
    saved, unmapped = torch.load(file, mmap=True), resident("RssFile")
    found["loading"] = peak_of(lambda: optimizer.load_state_dict(saved))
    found["loading"] -= resident("RssFile") - unmapped
    return {phase: size - start for phase, size in found.items()}


def report_format(master: str, bits: int) -> None:
    rule, sizes = (
        pr.AdamW(master=master, state_bits=bits),
        [torch.Size(s).numel() for s in SETS["large"]],
    )
    with tempfile.TemporaryDirectory() as folder:
        life_cycle(rule, [(512, 512), (512,)], Path(folder, "warm-up"))  # imports and compiles
        found = life_cycle(rule, SETS["large"], Path(folder, "state"))
    rest, limit = found.pop("at rest"), _LIMITS[master, bits]
    excess = ", ".join(f"{phase} {(size - rest) / 1e6:+.1f}" for phase, size in found.items())
    missed = limit and (rest / sum(sizes) > limit or max(found.values()) - rest > 4 * max(sizes))
    verdict = (
        f"  target {limit}, +{4 * max(sizes) / 1e6:.0f} MB{' MISSED' * bool(missed)}"
        if limit
        else ""
    )
    print(
        f"{master:>8}/{bits:<3}{rest / sum(sizes):6.2f} bytes; peaks in MB: {excess}{verdict}",
        flush=True,
    )


def transformer_step(in_backward: bool) -> list[torch.Tensor]:
    """Print the peak of a second step above the memory between steps, and return the weights."""
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(512, 8, dropout=0, batch_first=True) for _ in range(12))
    model = nn.Sequential(nn.Embedding(4096, 512), *layers, nn.Linear(512, 4096, bias=False))
    model[-1].weight, tokens = model[0].weight, torch.arange(32)
    optimizer, params = pr.RegistryOptimizer(model, pr.AdamW(state_bits=8)), [*model.parameters()]
    held: list[int] = []

    def count(arriving: torch.Tensor) -> None:
        """The tied table's first gradient waits inside autograd throughout."""
        stored = sum(param.nbytes for param in params if param.grad is not None)
        held.append(stored + arriving.nbytes + model[0].weight.nbytes)

    def step() -> None:
        loss = nn.functional.cross_entropy(model(tokens[None])[0], tokens)
        if in_backward:
            optimizer.minimize(loss)
        else:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    for param in params:
        param.register_hook(count)
    step()
    before, size = at_rest(), sum(param.nbytes for param in params)
    peak = peak_of(step) - before
    print(
        f"{'minimize' if in_backward else 'backward and step':>18}: holds {max(held) / size:.3f} "
        f"of {size / 1e6:.0f} MB of gradients; resident peak {peak / size:.3f}, with activations"
    )
    return params


def report_minimize() -> None:
    ctypes.CDLL(None).mallopt(-3, 1 << 17)  # M_MMAP_THRESHOLD: freed tensors go back to the system
    weights = [transformer_step(in_backward) for in_backward in (False, True)]
    print(f"the weights are equal bit for bit: {all(map(torch.equal, *weights))}")


def main() -> None:
    """Each figure comes from a fresh process."""
    jobs = [(report_format, storage) for storage in _LIMITS] + [(report_minimize, ())]
    for function, arguments in jobs:
        process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
        process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError(f"{function.__name__}{arguments} failed")
