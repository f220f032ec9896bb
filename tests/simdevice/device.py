"""The simulated device. Importing this module registers it with torch.

``counts`` has the bytes that are ``held`` now and at the ``peak``, those ``pinned``, those copied
``to_host`` and ``to_device``, and the number of ``waits`` of the host for the device.
"""

import contextlib
import functools
import weakref

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

from tests.simdevice import streams
from tests.simdevice.streams import counts, faults

aten = torch.ops.aten
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
TAKE_CPU_INDICES = {aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}
# The host cannot go on from these until it knows their result, or its size.
WAIT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
REFUSE_A_NUMBER = ("bitwise", "remainder", "shift")  # where their schema says Tensor

generator = torch.Generator()
_host_storages, _uses = {}, {}  # by the address of a sim storage
_pinned = set()  # the addresses of host storages


class Module(backend_registration._DummyBackendModule):
    """``torch.sim``."""

    _initialized = True  # without it, activation checkpointing ignores the device's random state
    Stream, Event = streams.Stream, streams.Event
    current_stream = staticmethod(streams.current_stream)
    synchronize = staticmethod(streams.synchronize)

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return generator.get_state()

    def set_rng_state(self, state, device=None):
        generator.set_state(state)

    def manual_seed(self, seed):
        generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def set_device(self, device):
        pass

    def device(self, index):
        return contextlib.nullcontext()


backend_registration._setup_privateuseone_for_python_backend("sim", Module())
DEVICE = torch.device("sim", 0)


def reset():
    """Finish all work, and count from here. The peak starts at what is held now."""
    with contextlib.suppress(RuntimeError):
        streams.synchronize()
    faults.clear()
    counts.update({key: -counts[key] for key in ("to_host", "to_device", "waits")})
    counts["peak"] = counts["held"]


def _is_sim(value):
    return isinstance(value, torch.Tensor) and value.device.type == "sim"


def _free(key, size):
    del _host_storages[key]
    _uses.pop(key).check_freeing()
    counts["held"] -= size


def _new_storage(host):
    storage = torch._C._construct_storage_from_data_pointer(host.data_ptr(), DEVICE, host.nbytes())
    _host_storages[storage._cdata], _uses[storage._cdata] = host, streams.Uses()
    weakref.finalize(storage, _free, storage._cdata, host.nbytes()).atexit = False
    counts["held"] += host.nbytes()
    counts["peak"] = max(counts["peak"], counts["held"])
    return storage


def _point(tensor, storage, like):
    set_storage = aten.set_.source_Storage_storage_offset.redispatch
    set_storage(CPU_KERNEL, tensor, storage, like.storage_offset(), like.shape, like.stride())
    return tensor


def _on_host(tensor):
    return _point(
        torch.empty(0, dtype=tensor.dtype, device="cpu"),
        _host_storages[tensor.untyped_storage()._cdata],
        tensor,
    )


def _use(tensor, writes):
    if tensor.numel():
        _uses[tensor.untyped_storage()._cdata].add(tensor, writes)


def _copy_from(source, target, non_blocking=False):
    streams.current_stream().tick()
    for tensor, writes in (source, False), (target, True):
        if _is_sim(tensor):
            _use(tensor, writes)
    read, written = (_on_host(x) if _is_sim(x) else x for x in (source, target))
    if _is_sim(source) == _is_sim(target):
        written.copy_(read)
        return target
    counts["to_host" if _is_sim(source) else "to_device"] += target.nbytes
    if non_blocking and _is_sim(source) and target.is_pinned():
        streams.start_transfer(target, read.clone())
        return target
    written.copy_(read)
    if non_blocking and _is_sim(target):  # CUDA first copies pageable memory to a buffer
        if source.is_pinned():
            streams.start_transfer(source)
    else:
        streams.current_stream().synchronize()
    return target


def _to_copy(tensor, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    """As on CUDA, a non-blocking copy to the host goes to new pinned memory."""
    memory_format = memory_format or torch.preserve_format
    result = torch.empty_like(tensor, dtype=dtype, device=device, memory_format=memory_format)
    return _copy_from(tensor, _pin(result) if non_blocking else result, non_blocking)


@contextlib.contextmanager
def _own_random_state():
    outer = torch.get_rng_state()
    torch.set_rng_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(torch.get_rng_state())
        torch.set_rng_state(outer)


def _note_uses(op, args, kwargs):
    streams.current_stream().tick()
    for index, argument in enumerate(op._schema.arguments):
        value = args[index] if index < len(args) else kwargs.get(argument.name)
        writes = argument.alias_info is not None and argument.alias_info.is_write
        for tensor in filter(_is_sim, value if isinstance(value, list) else [value]):
            _use(tensor, writes)


def _run_on_host(op, *args, **kwargs):
    """Run any operation with the CPU's kernel, on the memory behind its tensors."""
    given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if op.overloadpacket not in TAKE_CPU_INDICES and any(x.is_cpu and x.ndim for x in given):
        raise RuntimeError(f"Expected all tensors on the same device, but {op} got sim and cpu.")
    if not op.is_view and torch.Tag.inplace_view not in op.tags:
        _note_uses(op, args, kwargs)
    originals, storages = {}, {}

    def to_host(value):
        if isinstance(value, torch.device) and value.type == "sim":
            return torch.device("cpu")
        if isinstance(value, torch.UntypedStorage) and value.device.type == "sim":
            storages[_host_storages[value._cdata]._cdata] = value
            return _host_storages[value._cdata]
        if not _is_sim(value):
            return value
        if value.untyped_storage()._cdata not in _host_storages:  # made empty by torch itself
            host = torch.empty(value.shape, dtype=value.dtype, device="cpu")
        else:
            host = _on_host(value)
            storages[host.untyped_storage()._cdata] = value.untyped_storage()
        originals[id(host)] = value, host
        return host

    def to_sim(value):
        if not isinstance(value, torch.Tensor) or any(value is tensor for tensor in given):
            return value
        storage = storages.get(value.untyped_storage()._cdata)
        is_new = storage is None or storage.nbytes() != value.untyped_storage().nbytes()
        storage = _new_storage(value.untyped_storage()) if is_new else storage
        if id(value) in originals:  # written in place, and perhaps resized
            return _point(originals[id(value)][0], storage, value)
        result = _point(torch._C._acc.create_empty_tensor((0,), value.dtype), storage, value)
        if is_new and "empty" not in op.name():
            _use(result, writes=True)
        return result

    host_args, host_kwargs = tree_map(to_host, (args, kwargs))
    if any(word in op.name() for word in REFUSE_A_NUMBER):
        host_args = [
            torch.tensor(x) if isinstance(x, int) and str(argument.type) == "Tensor" else x
            for x, argument in zip(host_args, op._schema.arguments, strict=False)
        ]
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with _own_random_state() if is_random else contextlib.nullcontext():
        result = op(*host_args, **host_kwargs)
    by_integers = op.overloadpacket is aten.index and all(x.dtype != torch.bool for x in given[1:])
    if not WAIT.isdisjoint(op.tags) and not by_integers:
        streams.current_stream().synchronize()
    return tree_map(to_sim, result)


def _unpin(key, size):
    _pinned.remove(key)
    counts["pinned"] -= size


def _pin(tensor):
    storage = tensor.untyped_storage()
    if tensor.is_cpu and storage._cdata not in _pinned:
        _pinned.add(storage._cdata)
        counts["pinned"] += storage.nbytes()
        weakref.finalize(storage, _unpin, storage._cdata, storage.nbytes()).atexit = False
    return tensor


def _with_pinning(factory):
    @functools.wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        return _pin(tensor) if pin_memory else tensor

    return make


def _record_stream(tensor, stream):
    _uses[tensor.untyped_storage()._cdata].recorded.add(stream)


_everything = torch.library.Library("_", "IMPL")
_everything.fallback(_run_on_host, "PrivateUse1")
_aten = torch.library.Library("aten", "IMPL")
_aten.impl("_copy_from", _copy_from, "PrivateUse1")
_aten.impl("_to_copy", _to_copy, "PrivateUse1")
for _op in aten.convolution.default, aten.convolution_backward.default:
    _aten.impl(_op, functools.partial(_run_on_host, _op), "PrivateUse1")

# A backend that is written in Python cannot give torch streams or a pinned allocator.
torch.Stream, torch.Event = streams.Stream, streams.Event
for _name in "current_stream", "set_stream", "synchronize":
    setattr(torch.accelerator, _name, getattr(streams, _name))
for _name in "empty", "empty_like", "zeros":
    setattr(torch, _name, _with_pinning(getattr(torch, _name)))
torch.Tensor.pin_memory = lambda tensor: tensor if tensor.is_pinned() else _pin(tensor.clone())
torch.Tensor.is_pinned = lambda tensor: tensor.untyped_storage()._cdata in _pinned
torch.Tensor.record_stream = _record_stream
