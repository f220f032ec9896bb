"""What a rule keeps for one parameter, and how that is stored.

Allocation, kernels, saving, sharding and the figures for memory all read this one description.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import attrs
import torch

from paramreg.errors import ConfigError
from paramreg.kernels.formats import EXTRA_DTYPES
from paramreg.kernels.kernel import BLOCK
from paramreg.rules import Rule, State
from paramreg.rules.base import common, state_of
from paramreg.rules.expression import Per

HALF_DTYPES = (torch.float16, torch.bfloat16)
ENDS_SUFFIX = "_ends"  # of the key under which 8-bit state keeps its blocks' ends

_TAKEN_KEYS = ("step", "master", "master_extra")
_FEWEST_NARROW_ELEMENTS = 4096
_SHORTEST_CODED_ROW = 8  # on shorter rows, the ends take most of what 8 bits would save
_NARROW_DTYPES = {16: torch.bfloat16, 8: torch.int8}


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the arithmetic, and of full-precision state, for a parameter of this dtype."""
    return torch.promote_types(dtype, torch.float32)


class StoredTensor(NamedTuple):
    """A tensor in ``optimizer.state``. With ``by_rows``, it is sharded as its parameter is."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    by_rows: bool


@attrs.frozen
class StateField:
    """One ``State`` of a rule or modifier, under the key ``prefix + name``.

    ``per`` is None for state that only matrix stages use. ``bits`` is 32 unless it is narrow.
    """

    prefix: str
    name: str
    per: Per | None
    bits: int
    shape: tuple[int, ...]
    first: float | str

    @property
    def key(self) -> str:
        return self.prefix + self.name


@attrs.frozen(cache_hash=True)
class StateLayout:
    """The storage of one parameter under one rule.

    Attributes:
        shape: The full parameter's.
        dtype: The parameter's.
        view: The rule's ``(matrices, rows, columns)``.
        master: The format of the master; None unless the parameter is half.
        fields: The declared state.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    view: tuple[int, int, int]
    master: str | None
    fields: tuple[StateField, ...] = ()

    @functools.cached_property
    def row_shape(self) -> tuple[int, ...]:
        """The leading dimensions that count the rows of all matrices."""
        matrices, rows, columns = self.view
        for dims in (*range(1, len(self.shape) + 1), 0):
            leading, trailing = self.shape[:dims], self.shape[dims:]
            if (math.prod(leading), math.prod(trailing)) == (matrices * rows, columns):
                return leading
        raise ConfigError(
            f"matrix_view gives {self.view} for the shape {self.shape}. Its columns must be the "
            "last dimensions, and its matrices and rows the others."
        )

    @functools.cached_property
    def stack_shape(self) -> tuple[int, ...] | None:
        """The leading dimensions that count the matrices; None if matrices divide a dimension."""
        options = (self.row_shape[:dims] for dims in range(len(self.row_shape) + 1))
        return next((shape for shape in options if math.prod(shape) == self.view[0]), None)

    def shape_at(self, per: Per) -> tuple[int, ...]:
        """The shape of a tensor that has one value at this level."""
        matrices, _, columns = self.view
        stack = (matrices,) if self.stack_shape is None else self.stack_shape
        return {
            Per.ELEMENT: self.shape,
            Per.BLOCK: (*self.row_shape, -(-columns // BLOCK)),
            Per.ROW: self.row_shape,
            Per.COLUMN: (*stack, columns),
        }.get(per, ())

    def tensors_of(self, field: StateField) -> dict[str, StoredTensor]:
        """The tensors that store a field, by key."""
        by_rows = field.per in (Per.ELEMENT, Per.ROW) or (
            field.per == Per.COLUMN and bool(self.stack_shape)
        )
        dtype = _NARROW_DTYPES.get(field.bits, compute_dtype(self.dtype))
        tensors = {field.key: StoredTensor(field.shape, dtype, by_rows)}
        if field.bits == 8:
            ends = StoredTensor(self.shape_at(Per.BLOCK), torch.int32, True)
            tensors[field.key + ENDS_SUFFIX] = ends
        return tensors

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """The tensors of all declared state, by key."""
        return {k: v for field in self.fields for k, v in self.tensors_of(field).items()}

    @functools.cached_property
    def formats(self) -> Hashable:
        """All of it that shapes a kernel's code."""
        state = tuple((f.prefix, f.name, f.per, f.bits, f.first == "param") for f in self.fields)
        return self.dtype, self.master, state

    @property
    def state_bytes(self) -> int:
        return sum(math.prod(t.shape) * t.dtype.itemsize for t in self.tensors.values())

    @property
    def master_bytes(self) -> int:
        dtype = master_dtype(self.master)
        return 0 if dtype is None else math.prod(self.shape) * dtype.itemsize


def master_dtype(master: str | None) -> torch.dtype | None:
    """The dtype of the tensor that a master of this format keeps, if it keeps one."""
    return torch.float32 if master == "float32" else EXTRA_DTYPES.get(master or "")


def master_format(rule: Rule, dtype: torch.dtype) -> str:
    """The rule's format for the master of a parameter of this half dtype."""
    master = common(rule, "master")
    if master == "extra16" and dtype != torch.bfloat16:
        raise ConfigError(f"master='extra16' needs bfloat16, not {dtype}. Use 'extra8'.")
    return master


def layout_of(rule: Rule, shape: Sequence[int], dtype: torch.dtype) -> StateLayout:
    """Describe what ``rule`` keeps for such a parameter. Raise if its formats cannot work there."""
    master = master_format(rule, dtype) if dtype in HALF_DTYPES else None
    bits, shape = common(rule, "state_bits"), tuple(shape)
    if bits < 32 and rule.foreign_prefix:
        raise ConfigError(f"state_bits={bits} cannot narrow the state of a torch optimizer.")
    state = tuple(
        (prefix, name, each)
        for prefix, declared in state_of(rule, shape).items()
        for name, each in declared.items()
    )
    return _layout(shape, dtype, tuple(rule.matrix_view(shape)), master, bits, state)


@functools.lru_cache(maxsize=4096)
def _layout(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    view: tuple[int, int, int],
    master: str | None,
    bits: int,
    state: tuple[tuple[str, str, State], ...],
) -> StateLayout:
    bare = StateLayout(shape, dtype, view, master)
    bare.shape_at(Per.ROW)  # refuses a view that does not fit
    fields = tuple(_field(bare, *declared, _bits_for(bare, bits)) for declared in state)
    keys = [*_TAKEN_KEYS, *(key for field in fields for key in bare.tensors_of(field))]
    for key in keys:
        if keys.count(key) > 1:
            raise ConfigError(f"The key {key!r} is taken; give the state another name.")
    return attrs.evolve(bare, fields=fields)


def _bits_for(layout: StateLayout, bits: int) -> int:
    is_vector = sum(size > 1 for size in layout.shape) < 2
    if bits == 32 or is_vector or math.prod(layout.shape) < _FEWEST_NARROW_ELEMENTS:
        return 32
    if compute_dtype(layout.dtype) != torch.float32:
        raise ConfigError(
            f"state_bits={bits} needs a float32 or half parameter, not {layout.dtype}."
        )
    return bits if layout.view[2] >= _SHORTEST_CODED_ROW else 16


def _field(layout: StateLayout, prefix: str, name: str, state: State, bits: int) -> StateField:
    if state.shape is not None:
        return StateField(prefix, name, None, 32, state.shape, state.first)
    per = Per[state.per.upper()]
    narrowed = per == Per.ELEMENT and not state.exact
    return StateField(
        prefix, name, per, bits if narrowed else 32, layout.shape_at(per), state.first
    )
