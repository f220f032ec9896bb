"""Write safetensors files a block at a time, and read rows of the tensors in them.

The safetensors library needs all tensors in memory to write them. It also orders the metadata at
random, so equal weights would give different files.
"""

import collections
import functools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import torch
from torch import Tensor

from paramreg import communication
from paramreg.errors import CheckpointError
from paramreg.registry.tensors import full_tensor, is_sharded, local
from paramreg.shards import is_row_sharded, rows_of

BLOCK_BYTES = 1 << 24
_OWN_MAPPING_ELEMENTS = 1 << 18
_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.bool: "BOOL",
    torch.complex64: "C64",
}


class LazyTensor(NamedTuple):
    """A tensor that is not read yet. ``read_rows`` is set if rows can be read on their own."""

    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    read_rows: Callable[[slice], Tensor] | None = None

    def rows(self, rows: slice) -> Tensor:
        return self.read()[rows] if self.read_rows is None else self.read_rows(rows)


def encode(
    tensors: Mapping[str, Callable[[], Tensor]], metadata: Mapping[str, str]
) -> Iterator[Any]:
    """Yield the bytes of a safetensors file, holding one block of one tensor at a time.

    Each function in ``tensors`` is called twice. If any tensor is sharded, every rank must iterate
    over the whole result.
    """
    specs = {}
    for name, get in tensors.items():
        tensor = get()
        if tensor.dtype not in _DTYPE_NAMES or tensor.layout != torch.strided:
            raise OSError(f"safetensors cannot hold {name!r}, a {tensor.layout} of {tensor.dtype}")
        specs[name] = tensor.dtype, tensor.shape
    # The widest dtypes first, so that every tensor is aligned.
    order = sorted(specs, key=lambda name: (-specs[name][0].itemsize, name))
    header: dict[str, Any] = {"__metadata__": dict(metadata)}
    end = 0
    for name in order:
        dtype, shape = specs[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for name in order:
        for block in _blocks(tensors[name]().detach()):
            if block.numel():
                flat = block.cpu().resolve_conj().contiguous().view(-1)
                yield _buffer(flat.as_strided(flat.shape, (1,)).view(torch.uint8))


def _buffer(data: Tensor) -> Any:
    """Return a tensor's bytes without a copy. ``numpy()`` would make its storage unresizable."""
    return np.from_dlpack(data)


def _blocks(tensor: Any) -> Iterator[Tensor]:
    """Yield a tensor in consecutive blocks of rows. A block may reuse the last one's memory."""
    if tensor.nbytes <= BLOCK_BYTES or (is_sharded(tensor) and not is_row_sharded(tensor)):
        yield full_tensor(tensor)
        return
    each = max(1, BLOCK_BYTES * len(tensor) // tensor.nbytes)
    if not is_sharded(tensor):
        yield from tensor.split(each)
        return
    mesh, own = tensor.device_mesh, local(tensor)
    group = mesh.get_group(mesh.ndim - 1)
    buffer = own.new_empty(each, *own.shape[1:])
    for owner in range(group.size()):
        rows = rows_of(len(tensor), mesh, owner)
        for start in range(0, rows.stop - rows.start, each):
            if owner == group.rank():
                block = own[start : start + each].contiguous()
            else:
                block = buffer[: rows.stop - rows.start - start]
            communication.broadcast(block, group, owner)
            yield block


def write(path: Path | None, blocks: Iterator[Any]) -> None:
    """Write what ``encode`` yields.

    Without a path, or after a failure, the blocks are still consumed, because the other ranks wait
    for this one in their collectives.
    """
    try:
        if path is not None:
            with path.open("wb") as file:
                file.writelines(blocks)
    except OSError:
        collections.deque(blocks, maxlen=0)
        raise
    collections.deque(blocks, maxlen=0)


def open_file(path: Path) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """Return the tensors and the metadata of a safetensors file."""
    try:
        shared = safetensors.safe_open(path, framework="pt", device="cpu")
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(f"Cannot read weights from {path}: {error}") from error

    def read(key: str, is_large: bool) -> Tensor:
        # Pages that were read stay resident until they are unmapped, so map a large tensor alone.
        file = safetensors.safe_open(path, framework="pt", device="cpu") if is_large else shared
        return file.get_tensor(key)

    shapes = {key: tuple(shared.get_slice(key).get_shape()) for key in shared.keys()}  # noqa: SIM118
    entries = {
        key: LazyTensor(
            shape, functools.partial(read, key, math.prod(shape) >= _OWN_MAPPING_ELEMENTS)
        )
        for key, shape in shapes.items()
    }
    return entries, shared.metadata() or {}


def open_index(path: Path, section: str) -> dict[str, LazyTensor]:
    """Return the tensors of one section of a checkpoint's index, whichever files hold them."""
    opened = functools.cache(lambda name: open_file(path.parent / name)[0])
    entries = {}
    for key, described in json.loads(path.read_bytes())[section].items():
        shards = [(shard["first_row"], opened(shard["file"])[key]) for shard in described["shards"]]
        shape = tuple(described["shape"])
        if len(shards) == 1:
            entries[key] = shards[0][1]
        else:
            read_rows = functools.partial(_join_rows, shards)
            entries[key] = LazyTensor(
                shape, functools.partial(read_rows, slice(0, shape[0])), read_rows
            )
    return entries


def _join_rows(shards: list[tuple[int, LazyTensor]], rows: slice) -> Tensor:
    parts = [
        shard.rows(slice(max(0, rows.start - first), rows.stop - first))
        for first, shard in shards
        if first < rows.stop and rows.start < first + shard.shape[0]
    ]
    return parts[0] if len(parts) == 1 else torch.cat(parts or [shards[0][1].rows(slice(0, 0))])
