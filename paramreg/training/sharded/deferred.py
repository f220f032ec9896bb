"""Build a model without holding it, and then make any rows of a tensor as one process has them.

The meta device alone cannot do this. A module draws its first values from one random stream as it
is built, and on meta tensors nothing is drawn, or code takes other branches. So the build runs on
the CPU as ever, while each operation on a large tensor is recorded. The tensor's memory is then
given back, and its value is made again from the record when something needs it.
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
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves

from paramreg.training.sharded import replay
from paramreg.training.sharded.replay import Argument, Fill, Operation, Recipe, Result
from paramreg.weights.sources import REREAD

SMALLEST_BYTES = 1 << 16  # smaller tensors keep their memory
KEPT_BYTES = 1 << 24  # of the tensors used last, which the next operation is likely to need
MOST_OPERATIONS = 200  # a value that takes more to make again keeps its memory

aten = torch.ops.aten
_FILLS = (aten.normal_.default, aten.uniform_.default, aten.fill_.Scalar, aten.zero_.default)
# Factories, as a fill of an empty tensor and its arguments.
_FACTORIES: dict[Any, tuple[Any, ...]] = {
    aten.zeros.default: (aten.zero_.default,),
    aten.ones.default: (aten.fill_.Scalar, 1),
    aten.randn.default: (aten.normal_.default,),
    aten.rand.default: (aten.uniform_.default,),
}
_LOOKUPS = (aten.embedding, aten._embedding_bag, aten._embedding_bag_forward_only)
_VIEWS_IN_PLACE = (aten.t_, aten.transpose_, aten.squeeze_, aten.unsqueeze_, aten.detach_)
_SHAPE_ONLY = (aten.empty_like, aten.zeros_like, aten.ones_like, aten.new_empty, aten.new_zeros)
# Methods that reach a tensor's memory without an operation.
_DIRECT_ACCESS = frozenset(
    {"numpy", "tolist", "data_ptr", "storage", "untyped_storage", "share_memory_", "apply_"}
    | {"__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__", "__repr__", "__format__"}
)


def _storage(tensor: Any) -> UntypedStorage | None:
    """Return the storage of an ordinary tensor on the CPU, or None."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return tensor.untyped_storage() if is_plain and tensor.is_cpu else None


class DeferredBuild(TorchDispatchMode):
    """Records how large tensors get their values, and frees their memory.

    Call ``reader`` for each parameter after the build, drop the parameters, and ``close``.
    """

    def __init__(self) -> None:
        super().__init__()
        self._recipes = weakref.WeakKeyDictionary[UntypedStorage, Recipe]()
        self._in_memory = weakref.WeakKeyDictionary[UntypedStorage, int]()  # oldest first
        self._from_numpy = weakref.WeakSet[UntypedStorage]()

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        """Record within the block. After it, only ``reader`` may read the large tensors."""
        with self, _DirectAccess(self._keep):
            yield
        self._free(0, keep=[])

    def reader(self, tensor: Tensor) -> Callable[[slice], Tensor]:
        """Return a function that gives a copy, on the CPU, of some rows of the tensor."""
        storage = _storage(tensor)
        recipe = None if storage is None else self._recipes.get(storage)
        if recipe is not None and replay.is_streamed(recipe, tensor):
            return functools.partial(replay.make_rows, recipe, tensor)
        full = tensor if recipe is None else Argument.of(tensor, recipe).on(replay.run(recipe))
        return lambda rows: full[rows].to("cpu", copy=True, memory_format=torch.contiguous_format)

    def is_mapped(self, tensor: Tensor) -> bool:
        """Whether the tensor is a view of a mapped file, and so takes no memory of its own."""
        storage = _storage(tensor)
        return storage is not None and not storage.resizable() and storage not in self._from_numpy

    def holds_memory(self, tensor: Tensor) -> bool:
        """Whether this is a large tensor whose memory could not be given back."""
        storage = _storage(tensor)
        is_deferred = storage is not None and storage in self._recipes
        return tensor.nbytes >= SMALLEST_BYTES and not is_deferred and not self.is_mapped(tensor)

    def close(self) -> None:
        """Restore every tensor that is still referred to."""
        if self._recipes:
            gc.collect()
        for storage in list(self._recipes):
            self._restore(storage)
        self._recipes.clear()

    def _keep(self, tensor: Tensor) -> None:
        storage = _storage(tensor)
        if storage is not None and storage in self._recipes:
            with torch.utils._python_dispatch._disable_current_modes():
                self._restore(storage)
            self._forget(storage)
        if storage is not None and storage.resizable():
            self._from_numpy.add(storage)  # numpy may now bar resizing, as a mapping does

    def _forget(self, storage: UntypedStorage) -> None:
        self._recipes.pop(storage, None)
        self._in_memory.pop(storage, None)

    def _restore(self, storage: UntypedStorage) -> None:
        recipe = self._recipes[storage]
        if self._in_memory.pop(storage, None) is None:
            replay.run_into(recipe, storage)
        self._in_memory[storage] = recipe.nbytes

    def _free(self, most: int, keep: list[Any]) -> None:
        total = sum(self._in_memory.values())
        for storage in list(self._in_memory):
            if total > most and not any(storage is kept for kept in keep):
                total -= self._in_memory.pop(storage)
                storage.resize_(0)

    def _defer(self, storage: UntypedStorage, recipe: Recipe) -> None:
        self._recipes[storage] = recipe
        self._in_memory.pop(storage, None)
        storage.resize_(0)

    @contextlib.contextmanager
    def _untouched(self, storage: UntypedStorage | None) -> Iterator[None]:
        """Lend a freed storage its size. Pages that nothing touches take no memory."""
        if storage is None or storage not in self._recipes or storage in self._in_memory:
            yield
            return
        storage.resize_(self._recipes[storage].nbytes)
        try:
            yield
        finally:
            storage.resize_(0)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        with torch._C.DisableTorchFunction():
            if torch.is_inference_mode_enabled() and _is_composite(func):
                with self:  # only in this mode do they come undivided, and some pass for views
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
            with self._untouched(first):
                result = func(*args, **kwargs)
            if not is_view and _is_large(storage := _storage(result)):
                self._defer(storage, _blank(result))
                if func.overloadpacket not in (aten.empty_like, aten.new_empty):
                    value = int(func.overloadpacket is aten.ones_like)
                    self._dispatch(aten.fill_.Scalar, (result, value), {})
            return result
        if first is not None and first in self._recipes:
            recipe = self._recipes[first]
            if func in _FILLS and (fill := Fill.record(func, args, kwargs, recipe)):
                self._defer(first, fill)
                return args[0]
            rows = _rows_looked_up(func, args)
            is_freed = first not in self._in_memory
            if rows is not None and is_freed and replay.is_streamed(recipe, args[0]):
                with self._untouched(first):
                    replay.write_rows(recipe, args[0], rows)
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
        leaves, spec = tree_flatten((args, kwargs))
        storages = [_storage(leaf) for leaf in leaves]
        for storage in storages:
            if storage is not None and storage in self._recipes:
                self._restore(storage)
        written = _written(func, args, kwargs, leaves)
        inputs = [self._as_input(*pair) for pair in zip(leaves, storages, strict=True)]
        operation = Operation.before(func, inputs, spec, written, kwargs)
        result = func(*args, **kwargs)

        is_known = not any(isinstance(item, Tensor) for item in inputs)
        is_known &= torch.Tag.inplace_view not in func.tags and operation.cost <= MOST_OPERATIONS
        if torch.Tag.inplace_view in func.tags:  # it may resize a storage, or share another
            written = list(range(len(leaves)))
        outputs = [_storage(leaf) for leaf in tree_leaves(result)]
        for position, storage in enumerate([*storages, *outputs]):
            if storage is None:
                continue
            if position < len(leaves):
                is_made = position in written and storage in self._recipes
            else:
                is_made = _is_large(storage) and not any(storage is old for old in storages)
            if is_made and is_known:
                self._recipes[storage] = Result(operation, position, storage.nbytes())
                self._in_memory[storage] = storage.nbytes()
            elif is_made:
                self._forget(storage)
        self._free(KEPT_BYTES, keep=outputs)
        return result

    def _as_input(self, leaf: Any, storage: UntypedStorage | None) -> Any:
        """Return what a replay can use for an argument, or the tensor itself if nothing is."""
        if storage is None or leaf.is_conj() or leaf.is_neg():
            return leaf
        if storage in self._recipes:
            return Argument.of(leaf, self._recipes[storage])
        if hasattr(leaf, REREAD) and not leaf._version:
            return replay.Reread(getattr(leaf, REREAD))
        if storage.nbytes() < SMALLEST_BYTES:
            return Argument.of(leaf, storage.clone())
        return leaf


def _is_composite(func: Any) -> bool:
    return func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)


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
    schema = func._schema.arguments
    given = collections.ChainMap(kwargs, {a.name: v for a, v in zip(schema, args, strict=False)})
    targets = [given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write]
    ids = {id(target) for target in tree_leaves(targets) if isinstance(target, Tensor)}
    return [position for position, leaf in enumerate(leaves) if id(leaf) in ids]


class _DirectAccess(TorchFunctionMode):
    def __init__(self, keep: Callable[[Tensor], None]) -> None:
        super().__init__()
        self._keep = keep

    def __torch_function__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in _DIRECT_ACCESS:
            self._keep(args[0])
        elif func in (torch.tensor, torch.as_tensor, torch.asarray):  # these hide their operations
            for leaf in tree_leaves((args, kwargs)):
                self._keep(leaf)
        return func(*args, **(kwargs or {}))
