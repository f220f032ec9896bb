"""The whole step of a rule, traced once for each way of storing a parameter.

The rule's arithmetic is wrapped in only the features that are in use: the decoding and encoding of
narrow formats, the check for a stale master, and the capacity mask.
"""

from collections.abc import Hashable
from typing import Any

from paramreg.errors import ConfigError
from paramreg.formats import ROUND_TO_NEAREST
from paramreg.formats.int32 import Int32, element_index, tensor_int
from paramreg.kernels import capacity
from paramreg.kernels.fast_path import general_only, with_arguments
from paramreg.kernels.kernel import GRAD, Kernel, Norm
from paramreg.kernels.layout import (
    StateField,
    StateLayout,
)
from paramreg.kernels.noise import RoundingNoise
from paramreg.kernels.random_numbers import with_random_numbers
from paramreg.kernels.sharded_view import COLUMN_OFFSETS, FULL_WIDTH, ROW_OFFSETS
from paramreg.kernels.signs import non_negative_fields
from paramreg.kernels.stages import BARRIERS, CUT_ROW, Stages, cut
from paramreg.kernels.storage import Storage
from paramreg.kernels.tracing import Tracer, scalar_values
from paramreg.rules import Rule, ops
from paramreg.rules.base import ADDED_FIELDS, parts_of
from paramreg.rules.expression import DRAWS, ROW_REDUCTIONS, Expr, Per, in_order, rewritten
from paramreg.rules.fields import added_fields
from paramreg.rules.hyperparameters import map_real


class Program:
    """The step shared by rules that differ only in float values, for parameters stored alike.

    Attributes:
        storage: The buffers that its kernels work on.
        uses: The operations of the step, including the modifiers' but not the capacity mask's.
        uses_positions: Whether its kernels need each element's row or index, even without a mask.
        uses_columns: Whether it takes column means or keeps state for each column.
        draws_random_numbers: Whether it uses ``ops.uniform`` or ``ops.normal``.
        has_rule_state: Whether it has state that all of the rule's parameters share.
        has_matrix_state: Whether its matrix stages have state of their own.
        starts_from_weights: Whether some state is initialised from the parameter.
        by_touched_rows: Whether a sparse gradient updates only the rows that it touches.
    """

    def __init__(self, rule: Rule, layout: StateLayout) -> None:
        has_codes = not all(field.format.holds_floats for field in layout.fields)
        non_negative = non_negative_fields(rule, layout.fields) if has_codes else ()
        self.storage = storage = Storage(
            layout.dtype, layout.master, layout.fields, non_negative, layout.sharding.buffers
        )
        old = {field: storage.read_state(field) for field in layout.fields if field.per is not None}
        tracer, noise, self._active = Tracer(rule, old), RoundingNoise(), _inside_capacity_mask()
        before, grad = storage.read_value(), GRAD.load()
        traced = [tracer.new_value(before, grad, self._active), *tracer.state.values()]
        self.draws_random_numbers = any(node.op in DRAWS for node in in_order(traced))
        value, *new_state = with_random_numbers(traced)
        value_noise = noise.stream(0)
        self._stores, self._readable = storage.write_value(value, value_noise), {}
        after = storage.value_as_stored(value, value_noise)
        self._norms = dict(zip(Norm, (grad, after - before, after, before), strict=True))
        for number, (field, new) in enumerate(zip(tracer.state, new_state, strict=True), 1):
            if new is not old[field]:
                self._stores |= storage.write_state(field, new, noise.stream(number))
                if field.format.is_lossless and new.per == field.per:
                    self._readable[storage.buffers[field.key]] = new
        self._scalar_names, self._has_row_blocks = tracer.scalars, layout.rows_per_block > 1
        self._stages: dict[tuple[bool, tuple[Norm, ...]], Stages] = {}

        nodes = in_order(self._unmasked(list(self._stores.values())))
        self.uses = frozenset(node.op for node in nodes)
        if self._has_row_blocks and "column_mean" in self.uses:
            raise ConfigError(
                f"matrix_view cuts the shape {layout.shape} into blocks, so the rule and its "
                "modifiers cannot use ops.column_mean or ops.column_sum."
            )
        kernels, levels = self.stages(masked=False).kernels, {f.per for f in layout.fields}
        self.uses_positions = "index" in self.uses or any(kernel.by_rows for kernel in kernels)
        self.uses_columns = "column_mean" in self.uses or Per.COLUMN in levels
        self.starts_from_weights = any(field.first == "param" for field in layout.fields)
        self.has_rule_state = Per.RULE in levels
        self.has_matrix_state = None in levels or bool(rule.foreign_prefix)
        self.by_touched_rows = (
            rule.on_touched_rows
            and self.uses.isdisjoint(("column_mean", "on_matrices"))
            and not self._has_row_blocks
            and levels <= {Per.ELEMENT, Per.ROW}
            and not _has_own_barrier(rule, old)
        )

        averager = Tracer(rule, old)
        self._average = averager.averaged_value(storage.read_value())
        self._average_names = averager.scalars
        average = [] if self._average is None else self._on_shards([self._average])
        if any(node.op in BARRIERS for node in in_order(average)):
            raise ConfigError(
                "averaged_value cannot reduce over a column, a tensor, a block of rows, or a row "
                "that is sharded."
            )
        if any(node.op in DRAWS for node in in_order(average)):
            raise ConfigError("averaged_value cannot draw random numbers.")

    def _unmasked(self, values: list[Expr]) -> list[Expr]:
        """Return ``values`` as they are for an element inside the capacity mask."""
        return rewritten(
            values, lambda n: n.args[1] if n.op == "where" and n.args[0] is self._active else None
        )

    def _on_shards(self, values: list[Expr]) -> list[Expr]:
        """Make ``values`` refer to the full tensor and its full rows, where kernels see parts."""
        buffers = self.storage.buffers
        if ROW_OFFSETS in buffers:
            index = element_index()
            for key in (key for key in (ROW_OFFSETS, COLUMN_OFFSETS) if key in buffers):
                index += Int32(buffers[key].load())
            values = rewritten(values, lambda node: index.node if node.op == "index" else None)
        if FULL_WIDTH not in buffers and not self._has_row_blocks:
            return values
        width = Int32(buffers[FULL_WIDTH].load()) if FULL_WIDTH in buffers else tensor_int("width")
        width = width * tensor_int("rows_per_block") if self._has_row_blocks else width
        copies: dict[Expr, Expr] = {}
        for node in in_order(values):
            arguments = [copies[argument] for argument in node.args]
            if node.op in ROW_REDUCTIONS:
                copies[node] = Expr(CUT_ROW, *arguments, label=node.op, per=Per.ROW)
            elif (node.op, node.label) == ("tensor_int", "width"):
                copies[node] = width.node
            else:
                copies[node] = with_arguments(node, arguments)
        return [copies[value] for value in values]

    def stages(self, masked: bool, norms: tuple[Norm, ...] = ()) -> Stages:
        """Return what to run. It applies the capacity mask if ``masked``, and sums ``norms``."""
        if (masked, norms) not in self._stages:
            values = [*self._stores.values(), *self._readable.values()]
            values += [self._norms[norm] for norm in norms]
            found = iter(self._on_shards(values if masked else self._unmasked(values)))
            stores, readable = ({b: next(found) for b in p} for p in (self._stores, self._readable))
            buffers = GRAD.place + 1 + len(self.storage.buffers)
            dtype, summed = self.storage.compute_dtype, dict(zip(norms, found, strict=True))
            self._stages[masked, norms] = cut(stores, readable, dtype, buffers, summed)
        return self._stages[masked, norms]

    def scalars(self, rule: Rule, step: int) -> list[float]:
        """Return the kernels' scalars at a parameter's ``step``. The rule holds no schedules."""
        return scalar_values(rule, step, self._scalar_names)

    @property
    def has_average(self) -> bool:
        return self._average is not None

    def average(self, masked: bool) -> Kernel:
        """Return a kernel that replaces the trained weights by their average."""
        assert self._average is not None
        value = self._average
        value = ops.where(self._active, value, self.storage.read_value()) if masked else value
        stores = self.storage.write_value(self._on_shards([value])[0], ROUND_TO_NEAREST)
        return general_only(Kernel(self.storage.compute_dtype, stores))

    def average_scalars(self, rule: Rule, step: int) -> list[float]:
        return scalar_values(rule, step, self._average_names)


def _inside_capacity_mask() -> Expr:
    """Return whether the element's hash is below the threshold. See ``capacity.mask_inputs``."""
    hashed = capacity.element_hash(element_index(), tensor_int("key0"), tensor_int("key1"))
    return ~(((hashed ^ 0x80000000) | tensor_int("none_active")) > tensor_int("last_active"))


def _has_own_barrier(rule: Rule, state: dict[StateField, Expr]) -> bool:
    """Return whether the rule itself, without its modifiers, reduces over the tensor."""
    bare = rule.replace(modifiers=()) if len(parts_of(rule)) > 1 else rule
    tracer = Tracer(bare, state)
    value = tracer.new_value(GRAD.load(), GRAD.load(), None)
    return any(node.op in BARRIERS for node in in_order([value, *tracer.state.values()]))


_programs: dict[Hashable, Program] = {}


def program_for(rule: Rule, layout: StateLayout) -> Program:
    """Return the rule's program, from a cache whose key is exactly what the code depends on."""
    key = (rule.state_family(), *map(_structure, parts_of(rule).values()), layout.formats)
    if key not in _programs:
        _programs[key] = Program(rule, layout)
    return _programs[key]


def _structure(part: Any) -> Hashable:
    """Return the class and settings of a rule or modifier, with every float replaced by zero."""
    reals, unseen = part.reals(), {"min_capacity", *ADDED_FIELDS.keys() & added_fields(type(part))}
    return type(part), *(
        (name, map_real(lambda _: 0, value) if name in reals else value)
        for name, value in part.settings().items()
        if name not in unseen
    )
