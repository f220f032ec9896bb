"""Build a model without keeping its weights, then reproduce any rows of them bit for bit.

The meta device alone cannot do this. Modules draw their initial values from one random stream as
they are built, and on meta tensors nothing is drawn, or the code takes other branches. So the build
runs on the CPU as usual, while each operation on a large tensor is traced. The tensor's memory is
then freed, and the trace is replayed whenever its value is needed.
"""

import collections
import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor, UntypedStorage
from torch.overrides import TorchFunctionMode

from paramreg import torch_private
from paramreg.torch_private import pytree
from paramreg.training.sharded import replay
from paramreg.training.sharded.replay import Argument, Fill, Operation, Result, Trace
from paramreg.weights.sources import REREAD

SMALLEST_BYTES = 1 << 16  # smaller tensors keep their memory
KEPT_BYTES = 1 << 24  # this much of the most recently used tensors stays in memory
MOST_OPERATIONS = 200  # a tensor with a longer trace keeps its memory

aten = torch.ops.aten
_FILLS = (aten.normal_.default, aten.uniform_.default, aten.fill_.Scalar, aten.zero_.default)
# For each factory, the in-place fill that does the same to an empty tensor, and its arguments.
_FACTORIES: dict[Any, tuple[Any, ...]] = {
    aten.zeros.default: (aten.zero_.default,),
    aten.ones.default: (aten.fill_.Scalar, 1),
    aten.randn.default: (aten.normal_.default,),
    aten.rand.default: (aten.uniform_.default,),
}
_LOOKUPS = (aten.embedding, *torch_private.embedding_bag_operators())
_VIEWS_IN_PLACE = (aten.t_, aten.transpose_, aten.squeeze_, aten.unsqueeze_, aten.detach_)
_SHAPE_ONLY = (aten.empty_like, aten.zeros_like, aten.ones_like, aten.new_empty, aten.new_zeros)
# Methods that access a tensor's memory without going through the dispatcher.
_DIRECT_ACCESS = frozenset(
    {"numpy", "tolist", "data_ptr", "storage", "untyped_storage", "share_memory_", "apply_"}
    | {"__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__", "__repr__", "__format__"}
)


def _storage(tensor: Any) -> UntypedStorage | None:
    """Return the storage of an ordinary tensor on the CPU, or None."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_plain and tensor.is_cpu else None


class DeferredBuild(torch_private.dispatch_mode_class()):  # type: ignore[misc]
    """Traces how large tensors get their values, and frees their memory.

    Build the model inside ``recording()``. Then call ``reader`` for each parameter, drop all
    references to the parameters, and call ``close``.
    """

    def __init__(self) -> None:
        super().__init__()
        self._traces = weakref.WeakKeyDictionary[UntypedStorage, Trace]()
        self._in_memory = weakref.WeakKeyDictionary[UntypedStorage, int]()  # oldest first
        self._from_numpy = weakref.WeakSet[UntypedStorage]()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Trace the block. Afterwards, large tensors can be read only through ``reader``."""
        with self, _DirectAccess(self._keep):
            yield
        self._free(0, keep=[])

    def reader(self, tensor: Tensor) -> Callable[[slice], Tensor]:
        """Return a function that copies a slice of the tensor's rows to the CPU."""
        storage = _storage(tensor)
        trace = None if storage is None else self._traces.get(storage)
        if trace is not None and replay.can_replay_rows(trace, tensor):
            return functools.partial(replay.make_rows, trace, tensor)
        full = tensor if trace is None else Argument.of(tensor, trace).on(replay.run(trace))
        return lambda rows: full[rows].to("cpu", copy=True, memory_format=torch.contiguous_format)

    def is_mapped(self, tensor: Tensor) -> bool:
        """Return whether the tensor is a view of a mapped file, with no memory of its own."""
        storage = _storage(tensor)
        return storage is not None and not storage.resizable() and storage not in self._from_numpy

    def holds_memory(self, tensor: Tensor) -> bool:
        """Return whether this is a large tensor whose memory could not be freed."""
        storage = _storage(tensor)
        is_deferred = storage is not None and storage in self._traces
        return tensor.nbytes >= SMALLEST_BYTES and not is_deferred and not self.is_mapped(tensor)

    def close(self) -> None:
        """Restore the values of all traced tensors that are still referenced."""
        if self._traces:
            gc.collect()
        for storage in list(self._traces):
            self._restore(storage)
        self._traces.clear()

    def _keep(self, tensor: Tensor) -> None:
        """Restore a tensor's value, and stop tracing it."""
        storage = _storage(tensor)
        if storage is not None and storage in self._traces:
            with torch_private.without_dispatch_modes():
                self._restore(storage)
            self._forget(storage)
        if storage is not None and storage.resizable():
            self._from_numpy.add(storage)  # numpy makes it unresizable, like a mapped file

    def _forget(self, storage: UntypedStorage) -> None:
        self._traces.pop(storage, None)
        self._in_memory.pop(storage, None)

    def _restore(self, storage: UntypedStorage) -> None:
        trace = self._traces[storage]
        if self._in_memory.pop(storage, None) is None:
            replay.run_into(trace, storage)
        self._in_memory[storage] = trace.nbytes

    def _free(self, most: int, keep: list[Any]) -> None:
        """Free the least recently used storages, until at most ``most`` bytes remain."""
        total = sum(self._in_memory.values())
        for storage in list(self._in_memory):
            if total > most and not any(storage is kept for kept in keep):
                total -= self._in_memory.pop(storage)
                storage.resize_(0)

    def _defer(self, storage: UntypedStorage, trace: Trace) -> None:
        self._traces[storage] = trace
        self._in_memory.pop(storage, None)
        storage.resize_(0)

    @contextlib.contextmanager
    def _temporarily_resized(self, storage: UntypedStorage | None) -> Iterator[None]:
        """Temporarily resize a freed storage, so that view operations pass their bounds checks.

        This takes no memory, as long as nothing writes to the pages.
        """
        if storage is None or storage not in self._traces or storage in self._in_memory:
            yield
            return
        storage.resize_(self._traces[storage].nbytes)
        try:
            yield
        finally:
            storage.resize_(0)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        with torch_private.without_torch_function():
            if torch.is_inference_mode_enabled() and torch_private.is_composite(func):
                # Inference mode does not decompose these, and some would be mistaken for views.
                with self:
                    return func.decompose(*args, **(kwargs or {}))
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if func is aten.empty.memory_format or func in _FACTORIES:
            return self._create(func, args, kwargs)
        first = _storage(args[0]) if args else None
        if func is aten.lift_fresh.default and first is not None:
            self._from_numpy.add(first)
        is_view = func.is_view or func.overloadpacket in _VIEWS_IN_PLACE
        if is_view or func.overloadpacket in _SHAPE_ONLY:
            with self._temporarily_resized(first):
                result = func(*args, **kwargs)
            if not is_view and _is_large(storage := _storage(result)):
                self._defer(storage, _blank(result))
                if func.overloadpacket not in (aten.empty_like, aten.new_empty):
                    value = int(func.overloadpacket is aten.ones_like)
                    self._dispatch(aten.fill_.Scalar, (result, value), {})
            return result
        if first is not None and first in self._traces:
            trace = self._traces[first]
            if func in _FILLS and (fill := Fill.record(func, args, kwargs, trace)):
                self._defer(first, fill)
                return args[0]
            rows = _rows_looked_up(func, args)
            is_freed = first not in self._in_memory
            if rows is not None and is_freed and replay.can_replay_rows(trace, args[0]):
                with self._temporarily_resized(first):
                    replay.write_rows(trace, args[0], rows)
                    return func(*args, **kwargs)
        return self._run_and_record(func, args, kwargs)

    def _create(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor:
        tensor = aten.empty.memory_format(*args, **kwargs)
        if not _is_large(storage := _storage(tensor)):
            return func(*args, **kwargs)
        self._defer(storage, _blank(tensor))
        if func in _FACTORIES:
            self._dispatch(_FACTORIES[func][0], (tensor, *_FACTORIES[func][1:]), {})
        return tensor

    def _run_and_record(self, func: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        leaves, spec = pytree().tree_flatten((args, kwargs))
        storages = [_storage(leaf) for leaf in leaves]
        for storage in storages:
            if storage is not None and storage in self._traces:
                self._restore(storage)
        written = _written(func, args, kwargs, leaves)
        inputs = [self._as_input(*pair) for pair in zip(leaves, storages, strict=True)]
        operation = Operation.before(func, inputs, spec, written, kwargs)
        result = func(*args, **kwargs)

        is_replayable = not any(isinstance(item, Tensor) for item in inputs)
        is_replayable &= (
            torch.Tag.inplace_view not in func.tags and operation.cost <= MOST_OPERATIONS
        )
        if torch.Tag.inplace_view in func.tags:  # it may resize a storage, or share another
            written = list(range(len(leaves)))
        outputs = [_storage(leaf) for leaf in pytree().tree_leaves(result)]
        for position, storage in enumerate([*storages, *outputs]):
            if storage is None:
                continue
            if position < len(leaves):
                is_made = position in written and storage in self._traces
            else:
                is_made = _is_large(storage) and not any(storage is old for old in storages)
            if is_made and is_replayable:
                self._traces[storage] = Result(operation, position, storage.nbytes())
                self._in_memory[storage] = storage.nbytes()
            elif is_made:
                self._forget(storage)
        self._free(KEPT_BYTES, keep=outputs)
        return result

    def _as_input(self, leaf: Any, storage: UntypedStorage | None) -> Any:
        """Return a replayable form of an argument, or the argument itself if it has none."""
        if storage is None or leaf.is_conj() or leaf.is_neg():
            return leaf
        if storage in self._traces:
            return Argument.of(leaf, self._traces[storage])
        if hasattr(leaf, REREAD) and not torch_private.version_of(leaf):
            return replay.Reread(getattr(leaf, REREAD))
        if storage.nbytes() < SMALLEST_BYTES:
            return Argument.of(leaf, storage.clone())
        return leaf


def _is_large(storage: UntypedStorage | None) -> TypeGuard[UntypedStorage]:
    return storage is not None and storage.nbytes() >= SMALLEST_BYTES and storage.resizable()


def _blank(tensor: Tensor) -> Fill:
    return Fill(tensor.dtype, tensor.untyped_storage().nbytes())


def _rows_looked_up(func: Any, args: tuple) -> Tensor | None:
    """Return the indices, if the operation reads some rows of its first argument and no more."""
    indices = args[1] if func.overloadpacket in _LOOKUPS else None
    if func is aten.index_select.default and args[1] == 0:
        indices = args[2]
    others = [_storage(arg) for arg in args[1:] if isinstance(arg, Tensor)]
    is_small = all(other is not None and 0 < other.nbytes() < SMALLEST_BYTES for other in others)
    return indices if is_small else None


def _written(func: Any, args: tuple, kwargs: dict[str, Any], leaves: list[Any]) -> list[int]:
    """Return the positions, among ``leaves``, of the tensors that the operation writes to."""
    schema = torch_private.schema_of(func).arguments
    given = collections.ChainMap(kwargs, {a.name: v for a, v in zip(schema, args, strict=False)})
    targets = [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
    ids = {id(target) for target in pytree().tree_leaves(targets) if isinstance(target, Tensor)}
    return [position for position, leaf in enumerate(leaves) if id(leaf) in ids]


class _DirectAccess(TorchFunctionMode):
    """Calls ``keep`` on a tensor before its memory is accessed outside the dispatcher."""

    def __init__(self, keep: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._keep = keep

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in _DIRECT_ACCESS:
            self._keep(args[0])
        elif func in (torch.tensor, torch.as_tensor, torch.asarray):  # these bypass dispatch modes
            for leaf in pytree().tree_leaves((args, kwargs)):
                self._keep(leaf)
        return func(*args, **(kwargs or {}))
