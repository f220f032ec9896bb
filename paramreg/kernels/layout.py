"""Which tensors a rule keeps for one parameter, and in which formats.

Allocation, kernels, checkpoints, sharding and memory estimates all read this one description.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import attrs
import torch

from paramreg.errors import ConfigError
from paramreg.formats import (
    BLOCK,
    FULL_PRECISION,
    MASTER_FORMATS,
    MASTER_KEYS,
    STATE_FORMATS,
    MasterFormat,
    StateFormat,
)
from paramreg.formats import HALF_DTYPES as HALF_DTYPES
from paramreg.kernels.sharded_view import ShardedShape, ShardedView
from paramreg.rules import Rule, State
from paramreg.rules.base import common, state_of
from paramreg.rules.expression import Per
from paramreg.shards import Splits

_RESERVED_KEYS = ("step", *MASTER_KEYS)
MIN_NARROW_ELEMENTS = 4096  # smaller tensors keep their state in full precision


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Return the dtype of the arithmetic, and of full-precision state, for a parameter's dtype."""
    return torch.promote_types(dtype, torch.float32)


class StoredTensor(NamedTuple):
    """A tensor in ``optimizer.state``.

    Attributes:
        shape: Its full shape.
        dtype: Its dtype.
        splits: How it is sharded over its parameter's mesh. With none, it is a plain tensor.
        like_param: Whether it has its parameter's shape and strides.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    splits: Splits
    like_param: bool


@attrs.frozen
class StateField:
    """One ``State`` of a rule or modifier, under the key ``prefix + name``.

    ``per`` is None for state that only matrix stages use. ``first`` is the initial value.
    ``shape`` is the one that it has in a ``state_dict``, and without sharding.
    """

    prefix: str
    name: str
    per: Per | None
    format: StateFormat
    shape: tuple[int, ...]
    first: float | str

    @property
    def key(self) -> str:
        return self.prefix + self.name

    @property
    def keys(self) -> list[str]:
        """The keys of all the tensors that store it."""
        return self.format.keys(self.key)


@attrs.frozen(cache_hash=True)
class StateLayout:
    """How one parameter's master and state are stored under one rule.

    Attributes:
        shape: The shape of the full, unsharded parameter.
        dtype: The parameter's dtype.
        view: The ``(matrices, rows, columns)`` that kernels see and that state is stored by.
        master: The format of the master, or None if the parameter is not half precision.
        fields: The state that the rule and its modifiers declare.
        splits: How the parameter is sharded.
        unsharded_format: The format that per-element state would have without sharding, if that
            is narrower than the one it has.
        rows_per_block: How many consecutive rows of ``view`` make one row of the rule's own
            ``matrix_view``. Each of them stores that row's state, so shards may cut anywhere.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    view: tuple[int, int, int]
    master: MasterFormat | None
    fields: tuple[StateField, ...] = ()
    splits: Splits = ()
    unsharded_format: StateFormat | None = None
    rows_per_block: int = 1

    @property
    def matrix_view(self) -> tuple[int, int, int]:
        """The view as the rule gave it."""
        matrices, rows, columns = self.view
        return matrices, rows // self.rows_per_block, columns * self.rows_per_block

    @functools.cached_property
    def row_shape(self) -> tuple[int, ...]:
        """The leading dimensions that count the rows of all matrices."""
        matrices, rows, columns = self.view
        for dims in (*range(1, len(self.shape) + 1), 0):
            leading, trailing = self.shape[:dims], self.shape[dims:]
            if (math.prod(leading), math.prod(trailing)) == (matrices * rows, columns):
                return leading
        raise ConfigError(
            f"matrix_view gives {self.matrix_view} for the shape {self.shape}. It must have as "
            "many elements, and each row must be the last dimensions or an equal part of them."
        )

    @functools.cached_property
    def stack_shape(self) -> tuple[int, ...] | None:
        """The leading dimensions that count the matrices, or None if they split a dimension."""
        options = (self.row_shape[:dims] for dims in range(len(self.row_shape) + 1))
        return next((shape for shape in options if math.prod(shape) == self.view[0]), None)

    def shape_at(self, per: Per) -> tuple[int, ...]:
        """Return the shape of a tensor with one value for each element, block, row or column."""
        matrices, _, columns = self.view
        stack = (matrices,) if self.stack_shape is None else self.stack_shape
        return {
            Per.ELEMENT: self.shape,
            Per.BLOCK: (*self.row_shape, -(-columns // BLOCK)),
            Per.ROW: self.row_shape,
            Per.COLUMN: (*stack, columns),
        }.get(per, ())

    @functools.cached_property
    def sharding(self) -> ShardedView:
        stack_dims = None if self.stack_shape is None else len(self.stack_shape)
        return ShardedView(self.shape, self.view, stack_dims, len(self.row_shape), self.splits)

    def tensors_of(self, field: StateField) -> dict[str, StoredTensor]:
        """Return the tensors that store a field, by key."""
        tensors = {}
        for part in field.format.parts:
            per = part.per or field.per
            shape, splits = self._sharded_shape(per) or (field.shape, ())
            like_param = per in (Per.ELEMENT, Per.ROW) and shape == self.shape
            dtype = part.dtype or compute_dtype(self.dtype)
            tensors[field.key + part.suffix] = StoredTensor(shape, dtype, splits, like_param)
        return tensors

    def _sharded_shape(self, per: Per | None) -> ShardedShape | None:
        match per:
            case Per.ELEMENT:
                return ShardedShape(self.shape, self.splits)
            case Per.BLOCK:
                return self.sharding.of_blocks()
            case Per.ROW:
                return self.sharding.of_rows()
            case Per.COLUMN:
                return self.sharding.of_columns()
        return None

    @functools.cached_property
    def tensors_by_field(self) -> list[tuple[StateField, dict[str, StoredTensor]]]:
        return [(field, self.tensors_of(field)) for field in self.fields]

    @functools.cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """The tensors of all declared state, by key."""
        return {k: v for _, tensors in self.tensors_by_field for k, v in tensors.items()}

    @functools.cached_property
    def formats(self) -> Hashable:
        """The parts of the layout that a kernel's code depends on."""
        state = tuple((f.prefix, f.name, f.per, f.format, f.first == "param") for f in self.fields)
        return self.dtype, self.master, state, self.sharding.buffers, self.rows_per_block > 1

    @property
    def state_bytes(self) -> int:
        return sum(math.prod(t.shape) * t.dtype.itemsize for t in self.tensors.values())

    @property
    def master_bytes(self) -> int:
        return math.prod(self.shape) * self.master.bytes_per_element if self.master else 0


def master_format(rule: Rule, dtype: torch.dtype) -> str:
    """Return the name of the rule's master format. Raise if it cannot serve this half dtype."""
    master = MASTER_FORMATS[common(rule, "master")]
    if dtype not in master.param_dtypes:
        needed = " or ".join(str(each).removeprefix("torch.") for each in master.param_dtypes)
        raise ConfigError(f"master={master.name!r} needs {needed}, not {dtype}. Use 'extra8'.")
    return master.name


def layout_of(
    rule: Rule, shape: Sequence[int], dtype: torch.dtype, splits: Splits = ()
) -> StateLayout:
    """Describe what ``rule`` keeps for a parameter. Raise if the rule's formats cannot serve it."""
    master = MASTER_FORMATS[master_format(rule, dtype)] if dtype in HALF_DTYPES else None
    wanted, shape = STATE_FORMATS[common(rule, "state_bits")], tuple(shape)
    if wanted is not FULL_PRECISION and rule.foreign_prefix:
        raise ConfigError(f"state_bits={wanted.bits} cannot narrow the state of a torch optimizer.")
    state = tuple(
        (prefix, name, each)
        for prefix, declared in state_of(rule, shape).items()
        for name, each in declared.items()
    )
    if len(view := tuple(rule.matrix_view(shape))) != 3:
        raise ConfigError(f"matrix_view must return (matrices, rows, columns), got {view}.")
    return _layout(shape, dtype, view, master, wanted, state, splits)


@functools.lru_cache(maxsize=4096)
def _layout(
    shape: tuple[int, ...],
    dtype: torch.dtype,
    view: tuple[int, int, int],
    master: MasterFormat | None,
    wanted: StateFormat,
    state: tuple[tuple[str, str, State], ...],
    splits: Splits,
) -> StateLayout:
    joined = _rows_per_block(shape, view[2])
    view = view[0], view[1] * joined, view[2] // joined
    bare = StateLayout(shape, dtype, view, master, splits=splits, rows_per_block=joined)
    bare.shape_at(Per.ROW)  # raises if the view does not fit the shape
    unsharded = _format_for(bare, wanted) if state else FULL_PRECISION
    chosen = unsharded if bare.sharding.of_blocks() else unsharded.without_blocks()
    fields = tuple(_field(bare, *declared, chosen) for declared in state)
    keys = [*_RESERVED_KEYS, *(key for field in fields for key in bare.tensors_of(field))]
    for key in keys:
        if keys.count(key) > 1:
            raise ConfigError(f"The key {key!r} is taken. Give the state another name.")
    is_widened = chosen is not unsharded and any(f.per and f.format is chosen for f in fields)
    return attrs.evolve(bare, fields=fields, unsharded_format=unsharded if is_widened else None)


def _rows_per_block(shape: tuple[int, ...], columns: int) -> int:
    """Return how many indices of one dimension a row takes, if it takes only a part of them."""
    for dim, size in enumerate(shape):
        inner = math.prod(shape[dim + 1 :])
        if inner < columns < size * inner and columns % inner == 0 == size % (columns // inner):
            return columns // inner
    return 1


def _format_for(layout: StateLayout, wanted: StateFormat) -> StateFormat:
    """Return the format of per-element state. Vectors and small tensors keep full precision."""
    is_vector = sum(size > 1 for size in layout.shape) < 2
    if wanted is FULL_PRECISION or is_vector or math.prod(layout.shape) < MIN_NARROW_ELEMENTS:
        return FULL_PRECISION
    if compute_dtype(layout.dtype) != torch.float32:
        raise ConfigError(
            f"state_bits={wanted.bits} needs a float32 or half parameter, not {layout.dtype}."
        )
    return wanted.for_rows_of(layout.view[2])


def _field(
    layout: StateLayout, prefix: str, name: str, state: State, element_format: StateFormat
) -> StateField:
    if state.shape is not None:
        chosen = FULL_PRECISION if state.exact else element_format.without_blocks()
        return StateField(prefix, name, None, chosen, state.shape, state.first)
    per = Per[state.per.upper()]
    chosen = element_format if per == Per.ELEMENT and not state.exact else FULL_PRECISION
    return StateField(prefix, name, per, chosen, layout.shape_at(per), state.first)
