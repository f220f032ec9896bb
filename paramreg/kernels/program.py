"""A rule's whole step for one way of storing a parameter, traced once for every backend.

Tracing surrounds the rule's arithmetic with whatever is switched on, and nothing else: decoding
and encoding narrow formats, the check for a stale master, and the capacity mask.
"""

from collections.abc import Hashable
from typing import Any

import torch

from paramreg.errors import ConfigError
from paramreg.formats.int32 import Int32, element_index, tensor_int
from paramreg.kernels import capacity, formats
from paramreg.kernels.kernel import GRAD, Buffer, Kernel
from paramreg.kernels.layout import (
    ENDS_SUFFIX,
    StateField,
    StateLayout,
    compute_dtype,
    master_dtype,
)
from paramreg.kernels.noise import RoundingNoise
from paramreg.kernels.stages import BARRIERS, Stages, cut
from paramreg.kernels.tracing import Tracer, scalar_values
from paramreg.rules import Rule, ops
from paramreg.rules.base import ADDED_FIELDS, parts_of
from paramreg.rules.expression import Expr, Per, in_order, rewritten
from paramreg.rules.fields import added_fields
from paramreg.rules.hyperparameters import map_real

PARAM, MASTER = " param", " master"  # keys that no state can have


class Storage:
    """The buffers of one parameter, and the arithmetic that reads and writes them.

    Attributes:
        buffers: By ``PARAM``, ``MASTER`` or the key in ``optimizer.state``. Where a buffer holds
            words and its tensor holds half values, it stands for their bits.
    """

    def __init__(self, dtype: torch.dtype, master: str | None, fields: tuple[StateField, ...]):
        self._dtype, self._master = dtype.to_real(), master
        self.compute_dtype = compute_dtype(self._dtype)
        self.buffers: dict[str, Buffer] = {}
        self._in_words = master not in (None, "float32")
        self._add(PARAM, Per.ELEMENT, torch.int16 if self._in_words else self._dtype)
        if (stored := master_dtype(master)) is not None:
            self._add(MASTER, Per.ELEMENT, stored)
        self._extra_bits = 8 * stored.itemsize if stored and self._in_words else 0
        for field in fields:
            if field.per is not None:
                self._add(field.key, field.per, {16: torch.int16, 8: torch.int8}.get(field.bits))
            if field.bits == 8:
                self._add(field.key + ENDS_SUFFIX, Per.BLOCK, torch.int32)

    def _add(self, key: str, per: Per, dtype: torch.dtype | None) -> None:
        self.buffers[key] = Buffer(
            GRAD.place + 1 + len(self.buffers), per, dtype or self.compute_dtype
        )

    def _word(self, key: str) -> Int32:
        return Int32(self.buffers[key].load())

    def read_value(self) -> Expr:
        """The parameter with all its bits."""
        if self._in_words:
            extra = self._word(MASTER) if self._extra_bits else None
            return formats.from_half(self._word(PARAM), extra, self._dtype, self._extra_bits)
        param = self.buffers[PARAM].load()
        if MASTER not in self.buffers:
            return param
        # An element that no longer equals its rounded master was written to, and wins.
        master = self.buffers[MASTER].load()
        return ops.where(Expr("rounded", master, label=self._dtype) == param, master, param)

    def write_value(self, value: Expr, noise: Int32) -> dict[Buffer, Expr]:
        parts = value, value
        if self._in_words:
            param, extra = formats.to_half(value, noise, self._dtype, self._extra_bits)
            parts = param.node, extra.node
        pairs = zip((PARAM, MASTER), parts, strict=True)
        return {self.buffers[key]: part for key, part in pairs if key in self.buffers}

    def read_state(self, field: StateField) -> Expr:
        if field.bits == 8:
            return formats.from_codes(self._word(field.key), self._word(field.key + ENDS_SUFFIX))
        if field.bits == 16:
            return formats.from_bfloat16(self._word(field.key))
        return self.buffers[field.key].load()

    def write_state(self, field: StateField, value: Expr, noise: Int32) -> dict[Buffer, Expr]:
        buffer = self.buffers[field.key]
        if field.bits == 8:
            codes, ends = formats.to_codes(value, noise)
            return {buffer: codes.node, self.buffers[field.key + ENDS_SUFFIX]: ends.node}
        # Moments that decay into denormal numbers would slow every later step down.
        value = ops.where(abs(value) < torch.finfo(self.compute_dtype).tiny, 0, value)
        return {buffer: formats.to_bfloat16(value, noise).node if field.bits == 16 else value}


class Program:
    """The step of all rules that differ only in real values, on parameters that are stored alike.

    Attributes:
        storage: The buffers that its kernels work on.
        uses: The operations of the step, modifiers included, when no mask is on.
        uses_positions: Whether kernels need each element's row or index even so.
        uses_columns: Whether it has a mean or state by column.
        has_rule_state: Whether it has state that the rule's parameters share.
        has_matrix_state: Whether its matrix stages have state of their own.
        starts_from_weights: Whether some state starts as the parameter.
        by_touched_rows: Whether a sparse gradient updates its rows alone.
    """

    def __init__(self, rule: Rule, layout: StateLayout) -> None:
        self.storage = storage = Storage(layout.dtype, layout.master, layout.fields)
        old = {field: storage.read_state(field) for field in layout.fields if field.per is not None}
        tracer, noise, self._active = Tracer(rule, old), RoundingNoise(), _inside_capacity_mask()
        value = tracer.new_value(storage.read_value(), GRAD.load(), self._active)
        self._stores, self._readable = storage.write_value(value, noise.stream(0)), {}
        for number, (field, new) in enumerate(tracer.state.items(), 1):
            if new is not old[field]:
                self._stores |= storage.write_state(field, new, noise.stream(number))
                if field.bits == 32 and new.per == field.per:
                    self._readable[storage.buffers[field.key]] = new
        self._scalar_names = tracer.scalars
        self._stages: dict[bool, Stages] = {}

        nodes = in_order(self._unmasked(list(self._stores.values())))
        self.uses = frozenset(node.op for node in nodes)
        kernels, levels = self.stages(masked=False).kernels, {f.per for f in layout.fields}
        self.uses_positions = "index" in self.uses or any(kernel.by_rows for kernel in kernels)
        self.uses_columns = "column_mean" in self.uses or Per.COLUMN in levels
        self.starts_from_weights = any(field.first == "param" for field in layout.fields)
        self.has_rule_state = Per.RULE in levels
        self.has_matrix_state = None in levels or bool(rule.foreign_prefix)
        self.by_touched_rows = (
            rule.on_touched_rows
            and self.uses.isdisjoint(("column_mean", "on_matrices"))
            and levels <= {Per.ELEMENT, Per.ROW}
            and not _has_own_barrier(rule, old)
        )

        averager = Tracer(rule, old)
        self._average = averager.averaged_value(storage.read_value())
        self._average_names = averager.scalars
        if self._average is not None and any(n.op in BARRIERS for n in in_order([self._average])):
            raise ConfigError("averaged_value cannot reduce over a column or a tensor.")

    def _unmasked(self, values: list[Expr]) -> list[Expr]:
        """``values`` with each choice by the capacity mask made in favour of training."""
        return rewritten(
            values, lambda n: n.args[1] if n.op == "where" and n.args[0] is self._active else None
        )

    def stages(self, masked: bool) -> Stages:
        """What to run. The capacity hash is in the kernels only if some element is ``masked``."""
        if masked not in self._stages:
            values = [*self._stores.values(), *self._readable.values()]
            found = iter(values if masked else self._unmasked(values))
            stores, readable = ({b: next(found) for b in p} for p in (self._stores, self._readable))
            buffers = GRAD.place + 1 + len(self.storage.buffers)
            self._stages[masked] = cut(stores, readable, self.storage.compute_dtype, buffers)
        return self._stages[masked]

    def scalars(self, rule: Rule, step: int) -> list[float]:
        """The host's numbers for a rule that holds no schedules, at a parameter's ``step``."""
        return scalar_values(rule, step, self._scalar_names)

    @property
    def has_average(self) -> bool:
        return self._average is not None

    def average(self, masked: bool) -> Kernel:
        """A kernel that writes the averaged weights over the weights that train."""
        assert self._average is not None
        value = self._average
        value = ops.where(self._active, value, self.storage.read_value()) if masked else value
        return Kernel(self.storage.compute_dtype, self.storage.write_value(value, formats.NEAREST))

    def average_scalars(self, rule: Rule, step: int) -> list[float]:
        return scalar_values(rule, step, self._average_names)


def _inside_capacity_mask() -> Expr:
    """Whether the element's hash is below the threshold."""
    hashed = capacity.element_hash(element_index(), tensor_int("key0"), tensor_int("key1"))
    return ~(((hashed ^ 0x80000000) | tensor_int("none_active")) > tensor_int("last_active"))


def _has_own_barrier(rule: Rule, state: dict[StateField, Expr]) -> bool:
    """Whether the rule itself, as against its modifiers, reduces over the tensor."""
    bare = rule.replace(modifiers=()) if len(parts_of(rule)) > 1 else rule
    tracer = Tracer(bare, state)
    value = tracer.new_value(GRAD.load(), GRAD.load(), None)
    return any(node.op in BARRIERS for node in in_order([value, *tracer.state.values()]))


_programs: dict[Hashable, Program] = {}


def program_for(rule: Rule, layout: StateLayout) -> Program:
    """The program of a rule. It is keyed by all that shapes its code, and by nothing else."""
    key = (rule.state_family(), *map(_structure, parts_of(rule).values()), layout.formats)
    if key not in _programs:
        _programs[key] = Program(rule, layout)
    return _programs[key]


def _structure(part: Any) -> Hashable:
    """A rule's or a modifier's class and settings, with every real number made the same."""
    reals, unseen = part.reals(), {"min_capacity", *ADDED_FIELDS.keys() & added_fields(type(part))}
    return type(part), *(
        (name, map_real(lambda _: 0, value) if name in reals else value)
        for name, value in part.settings().items()
        if name not in unseen
    )
