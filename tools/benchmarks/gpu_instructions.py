"""Counts the instructions, registers and spills of AdamW's Triton kernels. It needs no GPU.

Each format's kernel for aligned tensors is compiled for sm_90 and disassembled with the cuobjdump
that ships with Triton. The count is the longest path through the machine code that a thread can
take in a task of ordinary tiles, divided by the elements that it updates:

- The main loop is the one that stores the most bytes in one iteration. It is counted once for each
  tile of a task, and the code before and after it once.
- A predicated instruction counts whether or not it executes.
- Paths through the other loop, which redoes tiles that are not ordinary, are left out. So are
  calls, which division and square root make only for zero, denormal or extreme operands.
"""

import functools
import importlib.util
import math
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

import paramreg as pr
from paramreg.kernels.layout import layout_of
from paramreg.kernels.program import program_for
from paramreg.rules.expression import Per

FORMATS = {
    "float32": (torch.float32, {}),
    "extra16, 16 bits": (torch.bfloat16, {"master": "extra16", "state_bits": 16}),
    "extra8, 8 bits": (torch.bfloat16, {"master": "extra8", "state_bits": 8}),
    "float32, 8 bits": (torch.float32, {"state_bits": 8}),
}


class Instruction(NamedTuple):
    opcode: str
    successors: tuple[int, ...]  # positions in the listing; one past its end stands for the exit

    @property
    def stored_bytes(self) -> int:
        if not self.opcode.startswith("STG"):
            return 0
        bits = re.search(r"\.[US]?(8|16|64|128)\b", self.opcode)
        return int(bits[1]) // 8 if bits else 4


class Figures(NamedTuple):
    instructions: float  # for each element
    registers: int
    spilled_bytes: int


def parse(sass: str) -> list[Instruction]:
    """Return the control-flow graph of a kernel, without the edges that follow a call."""
    lines = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(@!?\w+\s+)?([\w.]+)([^;]*);", sass)
    code = []
    for position, (predicate, opcode, operands) in enumerate(lines):
        kind, successors = opcode.split(".")[0], [position + 1]
        is_conditional = bool(predicate or re.search(r"\bU?P\d|\bUR\d", operands))
        if kind in ("BRA", "EXIT", "CALL", "RET"):
            successors = successors if is_conditional else []
        if kind == "BRA":
            successors.append(int(operands.split()[-1], 16) // 16)  # instructions have 16 bytes
        elif kind == "EXIT":
            successors.append(len(lines))
        code.append(Instruction(opcode, tuple(successors)))
    return code


def longest_path(code: list[Instruction], weights: list[float], start: int, end: int) -> float:
    """Return the greatest weight of a path of forward edges from ``start`` up to ``end``."""
    best = {start: 0.0}
    for position in range(start, end):
        for successor in code[position].successors if position in best else ():
            if successor > position:
                weight = best[position] + weights[position]
                best[successor] = max(best.get(successor, -math.inf), weight)
    return best.get(end, -math.inf)


def instructions_per_element(sass: str, stored_bytes: int, elements_per_task: int) -> float:
    """Count for a thread that stores that many bytes for each of that many elements."""
    code = parse(sass)
    loops = [(to, at) for at, each in enumerate(code) for to in each.successors if to < at]
    stores = [each.stored_bytes for each in code]
    head, tail = max(loops, key=lambda loop: longest_path(code, stores, *loop))
    # ptxas may unroll the loop, so its stores tell how many elements one iteration updates.
    elements = 2 ** int(math.log2(longest_path(code, stores, head, tail) / stored_bytes))
    weights = [1.0] * len(code)
    loop = longest_path(code, weights, head, tail) + 1
    for other_head, other_tail in set(loops) - {(head, tail)}:
        if not head <= other_head <= tail:
            weights[other_head : other_tail + 1] = [-math.inf] * (other_tail + 1 - other_head)
    rest = longest_path(code, weights, 0, head) + longest_path(code, weights, tail + 1, len(code))
    return loop / elements + rest / elements_per_task


def measure(rule: pr.Rule, dtype: torch.dtype) -> Figures:
    """Compile the last kernel of the rule's step, and read its figures from the binary."""
    import triton

    from paramreg.kernels.gpu import compiler, tiles

    kernel = program_for(rule, layout_of(rule, (64, 128), dtype)).stages(False).kernels[-1]
    writer = tiles.dense_writer(kernel, dtype)
    source = writer.source(aligned=True)
    function = compiler.compiled(source.text)
    types = ["*i64"] * 3 + ["*fp64"] * 5 + ["i32"] * 4
    compiled = triton.compile(
        triton.compiler.ASTSource(function, dict(zip(function.arg_names, types, strict=True))),
        triton.backends.compiler.GPUTarget("cuda", 90, 32),
        compiler.OPTIONS | {"num_warps": source.warps},
    )
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        dump = functools.partial(subprocess.check_output, text=True)
        sass, usage = (
            dump([triton.knobs.nvidia.cuobjdump.path, flag, cubin])
            for flag in ("-sass", "-res-usage")
        )
    resources = {name: int(value) for name, value in re.findall(r"(\w+):(\d+)", usage)}
    stored = sum(buffer.item_bytes for buffer in kernel.stores if buffer.per == Per.ELEMENT)
    threads = source.warps * tiles.WARP
    per_task = tiles.BLOCKS_PER_TASK * tiles.BLOCK if kernel.by_rows else tiles.ELEMENTS_PER_TASK
    count = instructions_per_element(sass, stored, per_task // threads)
    return Figures(count, resources["REG"], resources["STACK"] + resources["LOCAL"])


def main() -> None:
    if importlib.util.find_spec("triton") is None:
        print("Triton is not installed.")
        return
    print("AdamW on sm_90")
    for name, (dtype, settings) in FORMATS.items():
        found = measure(pr.AdamW(**settings), dtype)
        print(
            f"  {name:<18}{found.instructions:6.1f} instructions an element"
            f"{found.registers:5} registers{found.spilled_bytes:4} bytes spilled"
        )
