"""The table of each parameter's rule, the reason for it, and its cost in memory."""

import math
import re
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from paramreg.kernels.layout import HALF_DTYPES, compute_dtype
from paramreg.optim.checks import Resolver
from paramreg.optim.offload.memory import format_bytes
from paramreg.registry import ParamInfo
from paramreg.registry.decisions import Decision
from paramreg.rules import Rule
from paramreg.rules.base import wants_offload

Row = dict[str, Any]

_NUMBER = re.compile(r"(?<![0-9])([0-9]+)(?=\.|$)")
_SCALE = re.compile(r"\blr_scale=([0-9.e+-]+)")
_INDENT = "  "


def describe(
    registry: Iterable[ParamInfo], decisions: Mapping[ParamInfo, Decision] | None = None
) -> list[Row]:
    """Return a JSON-serializable row for each record, under ``decisions`` if they are given.

    Memory is computed from the shapes of the full tensors, so nothing is allocated.
    """
    texts, resolver = dict[int, str](), Resolver()
    rows = []
    for info in registry:
        decision = (
            decisions[info] if decisions else info.decision._replace(frozen=not info.trainable)
        )
        rule, param, trains = decision.rule, info.param, not (decision.frozen or info.computed)
        reasons = decision.reasons or (() if rule is None else ("declared",))
        master_bytes, state_bytes, notes = info.value.master_bytes, 0, {}
        if rule is not None and trains:
            own, layout, _ = resolver.resolve(info, rule)
            if own is not rule and own != rule:
                rule, reasons = own, (*reasons, "for_parameter")
            master_bytes, state_bytes = (
                layout.master_bytes,
                layout.state_bytes + _torch_state_bytes(own, param),
            )
            if layout.unsharded_format is not None:
                notes = {"note": "with 16-bit state, as the shards cut 8-bit blocks"}
        elif trains and param.dtype in HALF_DTYPES:
            master_bytes = master_bytes or 4 * param.numel()
        if rule is not None and id(rule) not in texts:
            texts[id(rule)] = repr(rule)
        rows.append(
            {
                "name": info.name,
                "aliases": list(info.aliases),
                "shape": list(info.shape),
                "dtype": str(param.dtype).removeprefix("torch."),
                "tags": sorted(info.declared_tags | decision.added_tags),
                "trainable": trains,
                "rule": None if rule is None else texts[id(rule)],
                "decided_by": ", ".join(reasons),
                "weight_bytes": param.numel() * param.element_size(),
                "master_bytes": master_bytes,
                "state_bytes": state_bytes,
                **notes,
                **({"offload": True} if wants_offload(rule) else {}),
            }
        )
    return rows


def _torch_state_bytes(rule: Rule, param: Tensor) -> int:
    """Return the size of the state that a wrapped torch optimizer creates for itself."""
    if not rule.foreign_prefix:
        return 0
    like = torch.empty(param.shape, dtype=compute_dtype(param.dtype), device="meta")
    state = rule.example_state(like).values()
    return sum(value.nbytes for value in state if isinstance(value, Tensor) and value.ndim)


def render(rows: list[Row], width: int = 100) -> str:
    """Format the rows, grouped by rule, with repeated layers folded and totals at the end."""
    sections: dict[str, list[Row]] = {}
    for row in _with_lr_scale_per_row(rows):
        sections.setdefault(_heading(row), []).append(row)
    tables = {heading: list(map(_cells, _fold(members))) for heading, members in sections.items()}
    header = ("parameter", "shape", "dtype", "memory", "tags")
    every = [header, *(cells for table in tables.values() for cells, _ in table)]
    widths = [max(map(len, column)) for column in zip(*every, strict=True)]
    others = sum(widths[1:]) + 2 * len(widths)
    widths[0] = min(widths[0], max(width - others, width // 3))

    lines = _format_row(header, widths, width)
    for heading, table in tables.items():
        lines += ["", *_wrap(heading, width, "")]
        for cells, aliases in table:
            lines += _format_row(cells, widths, width)
            if aliases:
                lines += _wrap(f"= {aliases}", width, 2 * _INDENT)
    return "\n".join([*lines, "", *(part for t in _totals(rows) for part in _wrap(t, width, ""))])


def _with_lr_scale_per_row(rows: list[Row]) -> list[Row]:
    """Merge rules that differ only in ``lr_scale``, and show that value in each row instead."""
    split = []
    scales: dict[tuple[str, str], set[float]] = {}
    for row in rows:
        found = _SCALE.search(row["rule"] or "")
        key = _SCALE.sub("lr_scale=by row", row["rule"] or "", count=1), row["decided_by"]
        split.append((row, key, found and float(found[1])))
        scales.setdefault(key, set()).update([float(found[1])] if found else [])
    return [
        row | {"rule": key[0], "lr_scale": scale} if len(scales[key]) > 1 else row
        for row, key, scale in split
    ]


def _heading(row: Row) -> str:
    if "computed" in row["tags"]:
        return "computed: saved, never optimised"
    rule = ", ".join(filter(None, [row["rule"] or "no rule", row.get("note")]))
    text = rule if row["trainable"] else f"frozen, otherwise {rule}" if row["rule"] else "frozen"
    return f"{text}  <- {row['decided_by']}" if row["decided_by"] else text


def _fold(rows: list[Row]) -> list[tuple[str, list[Row]]]:
    """Join rows that differ only by a number in the name, as ``blocks.{0-3,5}.weight``."""
    # A name splits into alternating text and numbers. Numbers are folded from right to left.
    folded = [(tuple(_NUMBER.split(row["name"])), [row]) for row in rows]
    for place in reversed(range(1, max((len(parts) for parts, _ in folded), default=0), 2)):
        alike: dict[Any, list[tuple[tuple[str, ...], list[Row]]]] = {}
        for parts, members in folded:
            first = members[0]
            looks = first["dtype"], tuple(first["shape"]), tuple(first["tags"])
            key = parts[:place], parts[place + 1 :], len(parts), looks
            alike.setdefault(key, []).append((parts, members))
        folded = []
        for group in alike.values():
            parts = group[0][0]
            if len(group) > 1:
                parts = (*parts[:place], _ranges([p[place] for p, _ in group]), *parts[place + 1 :])
            folded.append((parts, [row for _, members in group for row in members]))
    return [("".join(parts), members) for parts, members in folded]


def _ranges(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in sorted(numbers, key=int):
        if runs and int(number) == int(runs[-1][-1]) + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return "{" + ",".join(run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs) + "}"


def _cells(fold: tuple[str, list[Row]]) -> tuple[tuple[str, ...], str]:
    name, members = fold
    first = members[0]
    size = sum(row["weight_bytes"] + row["master_bytes"] + row["state_bytes"] for row in members)
    shape = "x".join(map(str, first["shape"])) or "scalar"
    aliases = _fold([first | {"name": alias} for row in members for alias in row["aliases"]])
    scales = sorted({row["lr_scale"] for row in members if "lr_scale" in row})
    ends = " to ".join(f"{scale:.3g}" for scale in dict.fromkeys(scales[:1] + scales[-1:]))
    cells = (
        _printable(name),
        shape,
        first["dtype"],
        format_bytes(size),
        _printable(" ".join([*first["tags"], *[f"(lr_scale {ends})"] * bool(scales)])),
    )
    return cells, ", ".join(alias for alias, _ in aliases)


def _format_row(cells: tuple[str, ...], widths: list[int], width: int) -> list[str]:
    """Return the lines of one row. A name too long for its column gets a line of its own."""
    name, shape, dtype, size, tags = cells
    lines = []
    if len(name) > widths[0]:
        lines, name = _wrap(name, width, _INDENT), ""
    line = f"{_INDENT}{name:{widths[0]}}  {shape:{widths[1]}}  {dtype:{widths[2]}}  "
    line = f"{line}{size:>{widths[3]}}  {tags}".rstrip()
    return lines + ([line] if len(line) <= width else _wrap(line.strip(), width, _INDENT))


def _wrap(text: str, width: int, indent: str) -> list[str]:
    return textwrap.wrap(
        _printable(text),
        width,
        initial_indent=indent,
        subsequent_indent=indent + 2 * _INDENT,
        break_on_hyphens=False,
    )


def _printable(text: str) -> str:
    """Escape control characters, so that a parameter's name cannot control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _totals(rows: list[Row]) -> list[str]:
    optimised = [row for row in rows if "computed" not in row["tags"]]
    elements = sum(math.prod(row["shape"]) for row in optimised)
    trained = sum(math.prod(row["shape"]) for row in optimised if row["trainable"])
    weights, masters, state = (
        sum(row[f"{part}_bytes"] for row in rows) for part in ("weight", "master", "state")
    )
    lines = [
        f"{elements:,} parameters in {len(optimised):,} tensors, {trained:,} of them trainable",
        f"memory: weights {format_bytes(weights)}, masters {format_bytes(masters)}, "
        f"state {format_bytes(state)}, in all {format_bytes(weights + masters + state)}",
    ]
    if on_host := sum(r["master_bytes"] + r["state_bytes"] for r in rows if r.get("offload")):
        device, host = map(format_bytes, (weights + masters + state - on_host, on_host))
        lines.append(f"with offloading, on an accelerator: device {device}, host {host}")
    return lines
