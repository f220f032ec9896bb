"""One step from random stored bits, checked against the oracle. It uses only the public API.

To fuzz for longer than the tests do: ``python -m tests.formats.random_steps SECONDS [BACKEND]``.
"""

import itertools
import sys
import time
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

import paramreg as pr
from tests.formats import oracle

WIDTHS = [9, 32, 33, 64, 127, 128, 129, 160, 255, 256, 288, 301, 512, 513, 1000, 1152, 2080, 2177]
SPECIAL_BITS = [
    *(0, 1, 0x007FFFFF, 0x00800000, 0x00800001, 0x00010000),  # around the denormal numbers
    *(0x00FFFFFF, 0x01000000, 0x01000001),  # around the least magnitude of an ordinary block
    *(0x7E7FFFFF, 0x7E800000, 0x7E800001, 0x7F7F8000, 0x7F7FFFFF),  # around the largest ones
    *(0x33000000, 0x38800000, 0x387FFFFF, 0x477FE000, 0x477FF000),  # around float16's limits
    *(0x7F800000, 0x7FC00000, 0x7FFFF000, 0x7FFFFFFF),  # infinity and NaN
]


class Case(NamedTuple):
    dtype: torch.dtype
    master: str
    state_bits: int
    capacity_ratio: float = 1.0
    sparse: bool = False
    grad_dtype: torch.dtype = torch.float32

    def __str__(self):
        return "-".join(str(part).removeprefix("torch.") for part in self)


class Moments(pr.Rule):
    """Its products are exact, so a backend that fuses them with a sum gets the same result."""

    def initial_state(self):
        return {"last": 0.0, "magnitude": 0.0, "total": 0.0}

    @staticmethod
    def update(param, grad, state, hyper):
        value, state.last = param - state.last, grad
        state.magnitude, state.total = state.magnitude + abs(grad), state.total - grad
        return value


def awkward_matrix(rng, shape, negative_share=0.8):
    """Most blocks are ordinary. The others have zeros, one special value, or only such values."""
    values = np.empty(shape, np.float32)
    for row, start in itertools.product(values, range(0, shape[1], oracle.BLOCK)):
        block = row[start : start + oracle.BLOCK]
        centre = rng.uniform(-135, 128) if rng.random() < 0.15 else rng.uniform(-20, 3)
        block[:] = 2 ** rng.normal(centre, rng.choice([0, 0.01, 2, 8]), len(block))
        if rng.random() < negative_share:
            block *= rng.choice(
                [-1, 1], len(block), p=[share := rng.choice([0.01, 0.5, 1]), 1 - share]
            )
        special = oracle.floats(rng.choice(SPECIAL_BITS) + 2**31 * rng.integers(2, size=len(block)))
        match rng.integers(20):
            case 0 | 1:
                block[:] = 0
            case 2 | 3 | 4:
                block[rng.random(len(block)) < rng.choice([0.02, 0.9])] = 0
            case 5 | 6:
                block[rng.integers(len(block))] = special[0]
            case 7:
                block[:] = special if rng.random() < 0.5 else abs(special)
    return values


def bits_in(tensor):
    width = tensor.element_size()
    as_integers = tensor.detach().view({1: torch.int8, 2: torch.int16, 4: torch.int32}[width])
    return as_integers.cpu().numpy().astype(np.int64) % 256**width


def put_bits(tensor, bits):
    raw = bits.astype(f"<u{tensor.element_size()}").view(np.uint8)
    tensor.data.copy_(torch.from_numpy(raw).view(tensor.dtype))


def encoded_state(case, key, values, noise):
    if case.state_bits == 16:
        return {key: oracle.write_16_bit_state(values, noise)}
    return dict(zip((key, f"{key}_ends"), oracle.write_8_bit_state(values, noise), strict=True))


def decoded_state(case, key, stored):
    if case.state_bits == 16:
        return oracle.floats(stored[key] << 16)
    return oracle.read_8_bit_state(stored[key], stored[f"{key}_ends"])


def rounded_to(dtype, values):
    return torch.from_numpy(values).to(dtype)


def master_layout(case):
    return case.dtype == torch.bfloat16, {"extra16": 16, "extra8": 8, "none": 0}[case.master]


def decoded_value(case, stored):
    if case.dtype == torch.float32:
        return oracle.floats(stored["param"])
    if case.master != "float32":
        return oracle.read_master(stored["param"], stored.get("master_extra"), *master_layout(case))
    plain = oracle.half_values(stored["param"], case.dtype == torch.bfloat16)
    master = oracle.floats(stored["master"])
    return np.where(rounded_to(case.dtype, master).float().numpy() == plain, master, plain)


def encoded_value(case, values, noise):
    if case.master == "float32":
        return {"param": bits_in(rounded_to(case.dtype, values)), "master": oracle.bits(values)}
    param, extra = oracle.write_master(values, noise, *master_layout(case))
    return {"param": param, "master_extra": extra}


def random_stored_bits(case, rng, shape):
    noise = rng.integers(2**16, size=shape)
    stored = encoded_value(case, awkward_matrix(rng, shape), noise)
    # As after a write from outside, some weights have nothing to do with their masters.
    written = encoded_value(case, awkward_matrix(rng, shape), noise)["param"]
    stored["param"] = np.where(rng.random((shape[0], 1)) < 0.3, written, stored["param"])
    for key, negative_share in ("last", 0.8), ("magnitude", 0.05), ("total", 0.8):
        values = awkward_matrix(rng, shape, negative_share)
        values[rng.random(shape[0]) < 0.2] = 0
        stored |= encoded_state(case, key, values, noise)
    return stored


def expected_after_step(case, stored, grad, keys, step):
    """Return the new bits by key, and the new value of the weights."""
    index = np.arange(grad.size).reshape(grad.shape)
    old = {key: decoded_state(case, key, stored) for key in ("last", "magnitude", "total")}
    new = {"last": grad, "magnitude": old["magnitude"] + abs(grad), "total": old["total"] - grad}
    value = decoded_value(case, stored)
    trains = oracle.hashed(index, *keys) < case.capacity_ratio * 2**32
    value = np.where(trains, value - old["last"], value)
    expected = encoded_value(case, value, oracle.noise(index, keys, step, 0))
    for stream, (key, values) in enumerate(new.items(), 1):
        expected |= encoded_state(case, key, values, oracle.noise(index, keys, step, stream))
    return expected, value


@np.errstate(all="ignore")
def check_random_step(case, seed, backend, device="cpu", widths=None):
    """Fail unless one step stores the oracle's bits. Return the number of elements checked."""
    rng = np.random.default_rng(seed)
    shapes = [(-(-4096 // w) + 1, w) for w in widths or rng.choice(WIDTHS, 2).tolist()]
    model = nn.ParameterList(torch.zeros(s, dtype=case.dtype, device=device) for s in shapes)
    storage = {"master": case.master, "state_bits": case.state_bits}
    rule = Moments(capacity_ratio=case.capacity_ratio, min_capacity=0, **storage)
    optimizer = pr.RegistryOptimizer(model, rule, backend=backend, seed=seed)
    checks = []
    for name, param in model.named_parameters():
        tensors = {k: t for k, t in optimizer.state[param].items() if t.ndim} | {"param": param}
        stored = random_stored_bits(case, rng, param.shape)
        for key, tensor in tensors.items():
            put_bits(tensor, stored[key])
        grad = rounded_to(case.grad_dtype, awkward_matrix(rng, param.shape))
        rows = np.flatnonzero(rng.random(len(grad)) < (0.7 if case.sparse else 1))
        param.grad_dtype, param.grad = case.grad_dtype, None
        if case.sparse:
            entries = torch.from_numpy(rows)[None], grad[rows], grad.shape
            param.grad = torch.sparse_coo_tensor(*entries, check_invariants=True).to(device)
        else:
            param.grad = grad.to(device)
        keys = oracle.keys_of(seed, name)
        new, value = expected_after_step(case, stored, grad.float().numpy(), keys, step=0)
        for key in tensors:
            stored[key][rows] = new[key][rows]
        checks.append(
            (tensors, stored, np.isnan(value) & np.isin(np.arange(len(grad)), rows)[:, None])
        )
    optimizer.step()

    for tensors, expected, is_nan in checks:
        assert tensors["param"].detach().isnan().cpu().numpy()[is_nan].all()
        for key, tensor in tensors.items():
            differs = bits_in(tensor) != expected[key]
            if key.startswith("master") or (key == "param" and case.master == "float32"):
                differs &= ~is_nan  # which NaN an operation returns depends on the processor
            assert not differs.any(), (str(case), seed, key, np.argwhere(differs)[:4].tolist())
    return sum(param.numel() for param in model)


BF16, F16 = torch.bfloat16, torch.float16
CASES = [
    Case(BF16, "extra8", 8, grad_dtype=BF16),
    Case(BF16, "extra16", 16),
    Case(F16, "extra8", 8, capacity_ratio=0.5, grad_dtype=F16),
    Case(BF16, "none", 8, sparse=True),
    Case(F16, "none", 16, capacity_ratio=0.5),
    Case(torch.float32, "float32", 8),
    Case(BF16, "float32", 16, capacity_ratio=0.5, grad_dtype=BF16),
    Case(F16, "float32", 8),
    Case(BF16, "extra8", 16, capacity_ratio=0.5, sparse=True),
]


def fuzz(seconds, backend="numba"):
    end, elements = time.process_time() + float(seconds), 0
    for seed in itertools.count():
        elements += check_random_step(CASES[seed % len(CASES)], seed, backend)
        if time.process_time() > end:
            print(f"{backend}: {seed + 1} steps on {elements} elements stored the oracle's bits")
            return


if __name__ == "__main__":
    fuzz(*sys.argv[1:])
