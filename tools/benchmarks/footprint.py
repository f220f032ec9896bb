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


def report_minimize() -> None:
    """A transformer's peak in each kind of step, above the memory that it holds between steps."""
    ctypes.CDLL(None).mallopt(-3, 1 << 17)  # M_MMAP_THRESHOLD: freed tensors go back to the system
    tokens, growth, weights = torch.arange(32).view(1, 32), {}, {}
    for kind in "backward and step", "minimize":
        torch.manual_seed(0)
        layers = (
            nn.TransformerEncoderLayer(512, 8, dropout=0, batch_first=True) for _ in range(12)
        )
        model = nn.Sequential(nn.Embedding(4096, 512), *layers, nn.Linear(512, 4096, bias=False))
        model[-1].weight = model[0].weight
        optimizer = pr.RegistryOptimizer(model, pr.AdamW(state_bits=8))

        def step(
            model: nn.Module = model, optimizer: pr.RegistryOptimizer = optimizer, kind: str = kind
        ) -> None:
            loss = nn.functional.cross_entropy(model(tokens)[0], tokens[0])
            if kind == "minimize":
                optimizer.minimize(loss)
            else:
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        step()
        before = at_rest()
        growth[kind], weights[kind] = peak_of(step) - before, list(model.parameters())
    gradients = sum(param.nbytes for param in weights["minimize"])
    for kind, size in growth.items():
        print(
            f"{kind:>18}: peak {size / gradients:.3f} of the gradients' {gradients / 1e6:.0f} MB, activations included"
        )
    print(f"the weights are equal bit for bit: {all(map(torch.equal, *weights.values()))}")


def main() -> None:
    """Each figure comes from a fresh process."""
    jobs = [(report_format, storage) for storage in _LIMITS] + [(report_minimize, ())]
    for function, arguments in jobs:
        process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
        process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError(f"{function.__name__}{arguments} failed")
