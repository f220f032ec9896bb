"""Keep frozen parameters out of each checkpoint: refer to their base model, or store them once."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from paramreg import files
from paramreg.errors import CheckpointError
from paramreg.registry import ParamInfo, Registry
from paramreg.registry.tensors import is_sharded, local
from paramreg.shards import rows_of
from paramreg.training.checkpoints import catalog
from paramreg.training.distributed.job import Job
from paramreg.training.outputs import folder
from paramreg.training.task import Task
from paramreg.weights import base_model, checksums, tensor_files
from paramreg.weights.base_model import BaseModel

SMALLEST_BYTES = 1 << 20  # a model with fewer frozen bytes has them in every file


class FrozenValues:
    """Remembers where a run's frozen values are on disk, for as long as they stay unchanged.

    Attributes:
        in_base: The names of the parameters that the base model's files hold.
        others: The other frozen parameters.
        reference: On rank 0, what a weight file needs to say about ``in_base``.
    """

    def __init__(self, job: Job, run: Path, task: Task) -> None:
        self._job, self._run = job, run
        self.base = _find_base(run, task)
        self.in_base: set[str] = set()
        self.others: list[ParamInfo] = []
        self.reference = ""
        self._seen: object = None
        self._stored: tuple[Path, tuple[int, ...]] | None = None

    def update(self, registry: Registry) -> None:
        """Look at the model's current values. Every rank calls this before each save."""
        frozen = [info for info in registry if not info.computed and not info.trainable]
        if sum(info.param.nbytes for info in frozen) < SMALLEST_BYTES:
            frozen = []
        own = [info for info in frozen if self._job.rank == 0 or is_sharded(info.param)]
        stamps = (
            [checksums.file_stamp(self.base.folder / f) for f in self.base.files]
            if self.base
            else []
        )
        # A version counter would miss writes through ``.data``.
        seen = stamps, {info.name: fingerprint(local(info.full_value())) for info in own}
        if any(self._job.gather_objects(seen != self._seen)):
            self._compare_with_base(own)
            self._seen, self._stored = seen, None
        self.others = [info for info in frozen if info.name not in self.in_base]

    def _compare_with_base(self, own: list[ParamInfo]) -> None:
        found = {} if self.base is None else _find_in_base(own, self.base)
        by_rank = self._job.gather_objects((set(found), {i.name for i in own} - found.keys()))
        self.in_base = by_rank[0][0].difference(*(missing for _, missing in by_rank))
        self.reference = ""
        if self._job.rank == 0 and self.base is not None and self.in_base:
            self.reference = self.base.describe(self._run, {n: found[n] for n in self.in_base})

    def store(self, tensors: Mapping[str, Callable[[], Tensor]]) -> Path:
        """Return the file with this rank's part of ``others``, which is named by its checksum."""
        if self._stored is None or checksums.file_stamp(self._stored[0]) != self._stored[1]:
            digest = hashlib.sha256()
            for block in tensor_files.encode(tensors, {"format": "pt"}):
                digest.update(block)
            name = f"{digest.hexdigest()}.safetensors"
            path = self._run / folder.CHECKPOINTS / catalog.FROZEN / name
            if not (path.exists() and checksums.sha256(path) == path.stem):
                with files.replacing(path) as partial:
                    tensor_files.write(partial, tensor_files.encode(tensors, {"format": "pt"}))
            self._stored = path, checksums.file_stamp(path)
        return self._stored[0]


def fingerprint(tensor: Tensor) -> tuple[Any, ...]:
    """Return a checksum that is computed on the tensor's own device, without a copy to the host.

    It is the sum of each block's 32-bit words times random 64-bit factors.
    """
    data = _bytes(tensor)
    words = data if len(data) % 4 or data.storage_offset() % 4 else data.view(torch.int32)
    factors = _factors(tensor.device)
    sums = [(block * factors[: len(block)]).sum() for block in words.split(len(factors))]
    return tensor.shape, tensor.dtype, torch.stack(sums).tolist()


@functools.cache
def _factors(device: torch.device) -> Tensor:
    length = 1 << (15 if device.type == "cpu" else 20)  # a CPU's block should fit in its cache
    generator = torch.Generator().manual_seed(0)
    factors = torch.randint(-(2**63), 2**63 - 1, (length,), generator=generator, device="cpu")
    return (factors | 1).to(device)


def _bytes(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_conj().contiguous().view(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def _find_base(run: Path, task: Task) -> BaseModel | None:
    """Return the base model of the run's last checkpoint, or for a new run that of its task."""
    if (source := task.pretrained_source()) is None:
        return None
    if steps := catalog.saved_steps(run):
        weights = catalog.path_of(run, steps[-1]) / folder.WEIGHTS
        metadata = tensor_files.open_file(weights)[1]
        with contextlib.suppress(CheckpointError):  # it has changed since the run loaded it
            if base_model.METADATA_KEY in metadata:
                return BaseModel.of_file(weights, metadata)
        return None
    return BaseModel.find(source)


def _find_in_base(
    infos: list[ParamInfo], base: BaseModel
) -> dict[str, tuple[str, str, torch.dtype]]:
    """Return the file, key and dtype of each parameter whose rows on this rank the base has."""
    try:
        stored = base.open() if infos else {}
    except CheckpointError:
        return {}
    # Loading a model changes the start of its names, and peft wraps the layers that it adapts.
    by_ending = {
        (ending, entry.shape): place
        for place, entry in stored.items()
        for ending in _endings(place[1])
    }
    found = {}
    for info in infos:
        endings = _endings(info.name.replace(".base_layer.", "."))
        places = (by_ending.get((ending, tuple(info.shape))) for ending in endings)
        if (place := next(filter(None, places), None)) is None:
            continue
        value: Any = info.full_value()
        theirs = stored[place].read()
        if is_sharded(value):
            theirs = theirs[rows_of(len(value), value.device_mesh)]
        if torch.equal(_bytes(theirs.to(value.dtype)), _bytes(local(value)).cpu()):
            found[info.name] = *place, value.dtype
    return found


def _endings(name: str) -> list[str]:
    """Return "a.b.c", "b.c" and "c" for "a.b.c"."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]
