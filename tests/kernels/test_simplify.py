"""A simplified graph is smaller, and gives the same bits as the original."""

import math
import operator
import random

import numpy as np
import pytest
import torch

from paramreg.formats.int32 import Int32, bits_of, constant, select
from paramreg.kernels.kernel import Buffer
from paramreg.kernels.simplify import Simplifier
from paramreg.rules import ops
from paramreg.rules.expression import Expr, Per, as_number, in_order

INTS = [
    0,
    1,
    -1,
    2,
    0xFF,
    0xFF00,
    0xFFFF,
    0x7FFF,
    0x8000,
    -(2**16),
    2**31 - 1,
    -(2**31),
    0x7F800000,
]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.1, 3.0, 1e-42, 1e38, 1e39, 2.0**24, math.inf, math.nan]
NUMPY = {
    "int_add": np.add,
    "int_sub": np.subtract,
    "int_mul": np.multiply,
    "int_and": np.bitwise_and,
    "int_or": np.bitwise_or,
    "int_xor": np.bitwise_xor,
    "int_min": np.minimum,
    "int_max": np.maximum,
    "int_shl": np.left_shift,
    "int_shr": lambda x, by: (x.view(np.uint32) >> by.view(np.uint32)).view(np.int32),
    "bits": lambda x: x.view(np.int32),
    "from_bits": lambda x: x.view(np.float32),
    "div": np.divide,
    "sqrt": np.sqrt,
    "where": np.where,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    **{op: getattr(operator, op) for op in "add sub mul neg abs lt le eq ne".split()},  # noqa: SIM905
}


def load(place, dtype):
    return Buffer(place, Per.ELEMENT, dtype).load()


def evaluate(results, inputs, dtype):
    """Evaluate every node with numpy, and return the bytes of each result."""
    values, size = {}, len(inputs[0])
    with np.errstate(all="ignore"):
        for node in in_order(results):
            arguments = [values[argument] for argument in node.args]
            if node.op == "load":
                values[node] = inputs[node.label.place]
            elif node.op.endswith("constant"):
                values[node] = np.full(size, node.label, dtype if node.op == "constant" else "i4")
            elif node.op == "to_float":
                values[node] = arguments[0].astype(dtype)
            else:
                values[node] = NUMPY[node.op](*arguments)
    return [values[result].tobytes() for result in results]


def random_float(rng):
    return Expr("constant", label=rng.choice(FLOATS))


def random_graph(rng, dtype):
    """Return all nodes of a graph in which long chains and constant operands are common."""
    ints = [Int32(load(0, torch.int32)), Int32(load(0, torch.int32)), constant(rng.choice(INTS))]
    floats = [load(1, dtype), random_float(rng)]
    conditions = [floats[0] < 0, ints[2] < 2]

    def pick(nodes):
        return nodes[-1] if rng.random() < 0.6 else rng.choice(nodes)

    for _ in range(40):
        i, j = pick(ints), rng.choice([pick(ints), rng.choice(INTS), rng.getrandbits(32)])
        x, y = pick(floats), rng.choice([pick(floats), random_float(rng)])
        c, d, by = pick(conditions), pick(conditions), rng.choice([0, 1, 8, 15, 16, 24, 31])
        new_ints = [i << by, i >> by, i & j] * 4 + [i + j, i - j, i * j, i | j, i ^ j]
        new_ints += [i.clamp_max(j), i.clamp_min(j), select(c, i, j), ints[0], ints[1]]
        new_floats = [x + y, x - y, x * y, x / y, -x, abs(x), ops.sqrt(x), ops.where(c, x, y)]
        new_floats += [i.to_float(), y]
        if dtype == torch.float32:
            new_ints.append(bits_of(x))
            new_floats.append(i.as_float())
        ints.append(rng.choice(new_ints))
        floats.append(rng.choice(new_floats))
        conditions.append(rng.choice([x < y, x <= y, x == y, x != y, i < j, c & d, c | d, ~c]))
    return [*(each.node for each in ints), *floats, *conditions]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_random_graphs_keep_every_bit(dtype):
    numbers, float_type = np.random.default_rng(0), torch.empty(0, dtype=dtype).numpy().dtype
    with np.errstate(over="ignore"):
        ints = np.append(INTS, numbers.integers(-(2**31), 2**31, 64 - len(INTS))).astype("i4")
        floats = np.append(FLOATS, numbers.normal(size=64 - len(FLOATS))).astype(float_type)
    before = after = 0
    for seed in range(100):
        original = random_graph(random.Random(seed), dtype)
        simplified = Simplifier(dtype)(original)
        found, expected = (evaluate(g, [ints, floats], float_type) for g in (simplified, original))
        assert found == expected, seed
        before, after = before + len(in_order(original)), after + len(in_order(simplified))
    assert after < 0.7 * before


X, Y, F = Int32(load(0, torch.int32)), Int32(load(2, torch.int32)), load(1, torch.float32)


@pytest.mark.parametrize(
    ("value", "operations"),
    [
        (((X >> 8) & 0xFFFF) >> 8, 2),
        (((X >> 16) & 0xFFFF) >> 8, 1),
        ((X >> 16) << 16, 1),
        ((X << 24) & 0xFFFF, 0),
        ((X + 5 - 3) - 2, 0),
        ((X + Y) ^ (Y + X), 0),
        (bits_of(X.as_float()) * 1 | 0, 0),
        (bits_of(2.0**-14) + bits_of(as_number(1) / 3), 0),
        (select(constant(1) < 2, X, X * Y), 0),
        (ops.sqrt(F * F) + ops.sqrt(F * F), 3),
        (F + 1 + 2, 2),  # merging these would round differently
        (F * 1 + 0, 2),
        (ops.exp(1), 1),
    ],
)
def test_what_is_left_of_common_patterns(value, operations):
    simplified = Simplifier(torch.float32)([value if isinstance(value, Expr) else value.node])
    assert sum(bool(node.args) for node in in_order(simplified)) == operations


def test_separate_calls_share_their_nodes():
    simplify = Simplifier(torch.float32)
    assert simplify([ops.row_mean(F * F)])[0] is simplify([ops.row_mean(F * F)])[0]
