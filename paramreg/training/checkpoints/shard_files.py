"""The tensor files that one rank writes for a checkpoint, and their entries in the index."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs
from torch import Tensor

from paramreg import files
from paramreg.registry import Registry
from paramreg.registry.tensors import is_sharded, local
from paramreg.shards import is_row_sharded, rows_of
from paramreg.training.checkpoints import catalog
from paramreg.training.checkpoints.frozen import FrozenValues
from paramreg.training.distributed import ranks
from paramreg.training.outputs import folder
from paramreg.weights import checksums, tensor_files
from paramreg.weights.model_files import file_metadata
from paramreg.weights.sources import INDEX_KEY

COPIED_BYTES = 1 << 26  # on a CPU, more than this is not copied before it is written

Getters = dict[str, Callable[[], Tensor]]


@attrs.define
class Written:
    """What a rank tells rank 0: ``index[section][key]``, and checksums by relative path."""

    index: dict[str, dict[str, dict[str, Any]]] = attrs.Factory(dict)
    sha256: dict[str, str] = attrs.Factory(dict)


def merge(by_rank: list[Written]) -> Written:
    """Return the index and the checksums of all ranks together."""
    merged = Written({"weights": {}, "optimizer": {}})
    for written in by_rank:
        merged.sha256 |= written.sha256
        for section, tensors in written.index.items():
            for key, described in tensors.items():
                entry = merged.index[section].setdefault(key, described | {"shards": []})
                entry["shards"] += described["shards"]
    return merged


class ShardFiles:
    """This rank's share of one checkpoint. The tensors may change once the constructor returns.

    Tensors on a GPU, and small ones, are copied to the host, and ``finish`` writes them. Large ones
    are written at once if the run trains on a CPU or offloads to it, so that the system's file
    cache is their only copy.

    Args:
        partial: The folder that will become the checkpoint.
        registry: The model's records.
        state: The optimizer's tensors by key.
        is_shared: Whether all ranks see the folder. If not, their shards go through rank 0.
        frozen: Says which parameters are stored outside the checkpoint.
    """

    def __init__(
        self,
        partial: Path,
        registry: Registry,
        state: Mapping[str, Tensor],
        is_shared: bool,
        frozen: FrozenValues,
    ) -> None:
        self._partial, self._is_shared = partial, is_shared
        self._written = Written({"weights": {}, "optimizer": {}})
        self._names: list[str] = []
        self._postponed: list[Callable[[], None]] = []
        stored_once: Getters = {i.name: i.full_value for i in frozen.others if is_shared}
        elsewhere = frozen.in_base | stored_once.keys()
        saved = [info for info in registry if info.name not in elsewhere]
        weights: Getters = {info.name: info.full_value for info in saved}
        sharded = {i.name for i in registry if is_shared and is_sharded(i.param)}
        size = sum(local(t).nbytes for t in (*state.values(), *(i.param for i in saved)))
        host_is_full = all(i.param.is_cpu for i in registry) or any(
            i.value.is_offloaded for i in registry
        )
        self._copies = is_shared and (size <= COPIED_BYTES or not host_is_full)

        metadata = file_metadata(registry, frozen.reference)
        if stored_once or sharded:
            metadata |= {INDEX_KEY: catalog.INDEX}
        rank = ranks.rank()
        plain = {name: get for name, get in weights.items() if name not in sharded}
        self._add(folder.WEIGHTS, "weights", plain, metadata, always=rank == 0)
        shards = {name: get for name, get in weights.items() if name in sharded}
        self._add(f"weights-{rank}.safetensors", "weights", shards)
        by_key: Getters = {key: tensor.detach for key, tensor in state.items()}
        self._add(f"optimizer-{rank}.safetensors", "optimizer", by_key)
        self._add_frozen(stored_once, frozen)

    def _own(self, tensors: Getters) -> tuple[Getters, dict[str, tuple[list[int], int]]]:
        """Return the parts that this rank writes, and each one's full shape and first row."""
        own: Getters = {}
        places = {}
        for key, get in tensors.items():
            tensor: Any = get()
            if self._is_shared and is_row_sharded(tensor):
                mesh = tensor.device_mesh
                rows = rows_of(len(tensor), mesh)
                is_first_replica = ranks.rank() < mesh.size(mesh.ndim - 1)
                if ranks.rank() and not (is_first_replica and rows.stop > rows.start):
                    continue
            elif ranks.rank() and (self._is_shared or not is_sharded(tensor)):
                continue
            else:
                rows = slice(0, None)
            own[key] = functools.partial(_local_part, get) if self._is_shared else get
            places[key] = list(tensor.shape), rows.start
        return own, places

    def _describe(self, name: str, section: str, places: dict[str, tuple[list[int], int]]) -> None:
        for key, (shape, first) in places.items():
            shards = [{"file": name, "first_row": first}]
            self._written.index[section][key] = {"shape": shape, "shards": shards}

    def _add(
        self,
        name: str,
        section: str,
        tensors: Getters,
        metadata: Mapping[str, str] | None = None,
        always: bool = False,
    ) -> None:
        own, places = self._own(tensors)
        if not (own or always):
            return
        writes = self._is_shared or ranks.rank() == 0
        if writes:
            self._names.append(name)
            self._describe(name, section, places)
        if self._copies:
            own = {key: get().to("cpu", copy=True).detach for key, get in own.items()}
        blocks = tensor_files.encode(own, metadata or {"format": "pt"})
        write = functools.partial(
            tensor_files.write, self._partial / name if writes else None, blocks
        )
        if self._copies:
            self._postponed.append(write)
        else:
            write()

    def _add_frozen(self, tensors: Getters, frozen: FrozenValues) -> None:
        own, places = self._own(tensors)
        if own:
            path = frozen.store(own)
            name = f"../{catalog.FROZEN}/{path.name}"
            self._written.sha256[name] = path.stem
            self._describe(name, "weights", places)

    def finish(self) -> Written:
        """Put the files on disk and compute their checksums. Any thread may call this."""
        while self._postponed:
            self._postponed.pop(0)()
        for name in self._names:
            files.sync(self._partial / name)
            self._written.sha256[name] = checksums.sha256(self._partial / name)
        return self._written


def _local_part(get: Callable[[], Tensor]) -> Tensor:
    return local(get())
