"""Traces of how a storage got its contents. Replaying one gives the same bits every time."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias, TypeGuard

import attrs
import torch
from torch import Tensor, UntypedStorage

from paramreg.torch_private import pytree

# ``normal_`` works on 16 elements at a time, and draws the last 16 again if there is a remainder.
# So filling in blocks gives the same numbers as one call, if each block is a multiple of 16 long
# and the last block takes the remainder.
BLOCK_ELEMENTS = 1 << 21


def _generator(func: Any, kwargs: dict[str, Any]) -> torch.Generator | None:
    if torch.Tag.nondeterministic_seeded not in func.tags:
        return None
    return kwargs.get("generator") or torch.default_generator


def _state_of(generator: torch.Generator | None) -> Tensor | None:
    return None if generator is None else generator.get_state()


@contextlib.contextmanager
def _rewound(generator: torch.Generator | None, state: Tensor | None) -> Iterator[None]:
    """Temporarily put a generator back into an earlier state."""
    if generator is None or state is None:
        yield
        return
    now = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(now)


@attrs.frozen(eq=False)
class Fill:
    """A range of elements filled with a constant or random numbers, after an earlier ``Fill``.

    Any part can be replayed without the rest. Elements that nothing has filled are zero.
    """

    dtype: torch.dtype
    nbytes: int
    earlier: "Fill | None" = None
    fill: Callable[[Tensor], Any] | None = None
    generator: torch.Generator | None = None
    blocks: tuple[tuple[int, int, Tensor | None], ...] = ()  # start, stop, the generator's state
    cost: int = 1

    @staticmethod
    def record(func: Any, args: tuple, kwargs: dict[str, Any], old: "Trace") -> "Fill | None":
        """Trace a call that fills a tensor, and advance its generator as the call would.

        Returns None if the call cannot be described as a ``Fill``.
        """
        target, rest = args[0], args[1:]
        start, count = target.storage_offset(), target.numel()
        earlier = old if target.nbytes < old.nbytes else None
        can_stack = (
            isinstance(earlier, Fill) and earlier.dtype == target.dtype and earlier.cost < 50
        )
        if not (count and target.is_contiguous() and (earlier is None or can_stack)):
            return None
        assert earlier is None or isinstance(earlier, Fill)
        edges = [*range(start, start + max(1, count - BLOCK_ELEMENTS + 1), BLOCK_ELEMENTS)]
        generator, blocks = _generator(func, kwargs), []

        def fill(tensor: Tensor) -> None:
            func(tensor, *rest, **kwargs)

        longest = start + count - edges[-1] if generator else 1
        scratch = torch.empty(longest, dtype=target.dtype, device="cpu")
        for first, stop in itertools.pairwise([*edges, start + count]):
            blocks.append((first, stop, _state_of(generator)))
            fill(scratch[: stop - first])
        cost = 1 + (earlier.cost if earlier else 0)
        return Fill(target.dtype, old.nbytes, earlier, fill, generator, tuple(blocks), cost)

    def write(self, out: Tensor, start: int) -> None:
        """Fill a flat tensor with the elements from ``start`` on."""
        if self.earlier is not None:
            self.earlier.write(out, start)
        if self.fill is None:
            out.zero_()
            return
        for first, stop, state in self.blocks:
            low, high = max(first, start), min(stop, start + len(out))
            if low < high:
                part = out[low - start : high - start]
                block = part if len(part) == stop - first else out.new_empty(stop - first)
                with _rewound(self.generator, state):
                    self.fill(block)
                if block is not part:
                    part.copy_(block[low - first : high - first])


@attrs.frozen(eq=False)
class Argument:
    """An operation's input, as a view of a traced storage or of a saved copy."""

    source: "Trace | UntypedStorage"
    dtype: torch.dtype
    geometry: tuple[Any, ...]

    @staticmethod
    def of(tensor: Tensor, source: "Trace | UntypedStorage") -> "Argument":
        geometry = tensor.storage_offset(), tensor.size(), tensor.stride()
        return Argument(source, tensor.dtype, geometry)

    def on(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=self.dtype, device="cpu").set_(storage, *self.geometry)


class Reread(NamedTuple):
    """An operation's input that can be read again from a weight file."""

    read: Callable[[], Tensor]


@attrs.frozen(eq=False)
class Operation:
    """One call of an operator. ``written`` holds the positions of the inputs that it changes."""

    func: Any
    inputs: list[Any]
    spec: Any
    written: list[int]
    generator: torch.Generator | None
    state: Tensor | None
    cost: int  # the length of the longest chain of operations that ends here

    @staticmethod
    def before(
        func: Any, inputs: list[Any], spec: Any, written: list[int], kwargs: dict[str, Any]
    ) -> "Operation":
        """Describe a call that is about to be made."""
        cost = 1 + max((trace.cost for trace in _traces(inputs)), default=0)
        generator = _generator(func, kwargs)
        state = _state_of(generator)
        return Operation(func, inputs, spec, written, generator, state, cost)


@attrs.frozen(eq=False)
class Result:
    """The storage at ``position`` among an operation's inputs and outputs, after it has run."""

    operation: Operation
    position: int
    nbytes: int

    @property
    def cost(self) -> int:
        return self.operation.cost


Trace: TypeAlias = Fill | Result


def _traces(inputs: list[Any]) -> list[Trace]:
    sources = (item.source for item in inputs if isinstance(item, Argument))
    return list(dict.fromkeys(source for source in sources if isinstance(source, Trace)))


def can_replay_rows(trace: Trace, tensor: Tensor) -> TypeGuard[Fill]:
    """Return whether some rows of this view can be replayed without the others."""
    return isinstance(trace, Fill) and trace.dtype == tensor.dtype and tensor.is_contiguous()


def make_rows(trace: Fill, tensor: Tensor, rows: slice) -> Tensor:
    """Return some rows of a view of the trace's storage."""
    values = tensor.new_empty(rows.stop - rows.start, *tensor.shape[1:])
    trace.write(values.view(-1), int(tensor.storage_offset()) + rows.start * tensor.stride(0))
    return values


def write_rows(trace: Fill, tensor: Tensor, rows: Tensor) -> None:
    """Replay, in place, the blocks of a tensor that contain these rows."""
    width = max(1, tensor.stride(0))
    each = max(1, BLOCK_ELEMENTS // width)
    for first in (rows.clamp(0, len(tensor) - 1) // each * each).unique().tolist():
        block = tensor.data[first : first + each]
        trace.write(block.view(-1), int(block.storage_offset()))


def run_into(trace: Trace, storage: UntypedStorage) -> None:
    """Reallocate a freed storage, and replay its contents into it."""
    if isinstance(trace, Fill):
        storage.resize_(trace.nbytes)
        trace.write(torch.empty(0, dtype=trace.dtype, device="cpu").set_(storage), 0)
    else:
        contents = run(trace)
        storage.resize_(trace.nbytes)
        storage.copy_(contents)


@torch.no_grad()
def run(trace: Trace) -> UntypedStorage:
    """Replay a trace into a new storage. An intermediate result is computed only once."""
    uses = collections.Counter([trace])
    waiting = [trace]
    while waiting:
        step = waiting.pop()
        for needed in _traces(step.operation.inputs) if isinstance(step, Result) else ():
            uses[needed] += 1
            waiting += [needed] * (uses[needed] == 1)
    return _make(trace, uses, {})


def _make(trace: Trace, uses: Any, made: dict[Trace, UntypedStorage]) -> UntypedStorage:
    if trace in made:
        storage = made.pop(trace)
    elif isinstance(trace, Fill):
        run_into(trace, storage := UntypedStorage(0, device="cpu"))
    else:
        operation = trace.operation
        # Replay the deepest input first, so that few finished inputs wait in memory.
        order = sorted(_traces(operation.inputs), key=lambda needed: -needed.cost)
        storages: dict[Any, UntypedStorage] = {r: _make(r, uses, made) for r in order}
        for source in {operation.inputs[position].source for position in operation.written}:
            if source in made or source not in storages:  # later operations need it unchanged
                storages[source] = storages.get(source, source).clone()
        leaves = [_value(item, storages) for item in operation.inputs]
        args, kwargs = pytree().tree_unflatten(leaves, operation.spec)
        with _rewound(operation.generator, operation.state), torch.autocast("cpu", enabled=False):
            result = operation.func(*args, **kwargs)
        storage = [*leaves, *pytree().tree_leaves(result)][trace.position].untyped_storage()
    uses[trace] -= 1
    if uses[trace]:
        made[trace] = storage
    return storage


def _value(item: Any, storages: dict[Any, Any]) -> Any:
    if isinstance(item, Argument):
        return item.on(storages.get(item.source, item.source))
    return item.read() if isinstance(item, Reread) else item
