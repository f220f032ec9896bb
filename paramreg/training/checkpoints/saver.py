"""Write a run's checkpoints, while training continues, and its final weights."""

import concurrent.futures
import contextlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import safetensors.torch
import torch.distributed as dist
from torch import Tensor

from paramreg.errors import CheckpointError
from paramreg.optim import RegistryOptimizer
from paramreg.registry import Registry
from paramreg.registry.tensors import is_sharded
from paramreg.training import events
from paramreg.training.checkpoints import catalog, contents
from paramreg.training.checkpoints.frozen import FrozenValues
from paramreg.training.checkpoints.shard_files import ShardFiles, merge
from paramreg.training.distributed.job import Job
from paramreg.training.loop.progress import Progress
from paramreg.training.outputs import folder
from paramreg.training.task import Task
from paramreg.weights.model_files import write_weights


class Saver:
    """Saves checkpoints in a run folder, deletes old ones, and reports each as ``Saved``.

    Every rank has one, and makes the same calls. Each writes its files into a hidden folder. When
    all are on disk, rank 0 adds the index and the manifest, and gives the folder its name.
    """

    def __init__(
        self, job: Job, run: Path, keep: int, report: Callable[[events.Event], None]
    ) -> None:
        self._job, self._run, self._keep, self._report = job, run, keep, report
        self._pending: concurrent.futures.Future[events.Saved] | None = None
        self._frozen: FrozenValues | None = None
        self._is_shared = True

    def start(
        self,
        progress: Progress,
        task: Task,
        optimizer: RegistryOptimizer,
        averaged_statistics: dict[str, Tensor],
    ) -> None:
        """Begin to save this step. Training may go on as soon as this returns."""
        self.wait()
        path = catalog.path_of(self._run, progress.step)
        partial = path.with_name(f".{path.name}.partial")
        group = self._job.cpu_group("saving") if self._job.world_size > 1 else None
        state, registry = contents.optimizer_state(optimizer), optimizer.registry
        with (
            contextlib.ExitStack() as renaming,
            self._job.failing_together(),
            folder.naming_failures(path),
        ):
            if self._frozen is None:
                self._frozen = self._prepare(task, registry)
            else:
                self._frozen.update(registry)
            if self._job.rank == 0:
                renaming.enter_context(folder.replacing(path)).mkdir()
                _write_task_files(task, partial / folder.TASK_FILES)
                if averaged_statistics:
                    content = safetensors.torch.save(averaged_statistics)
                    (partial / folder.AVERAGED_STATISTICS).write_bytes(content)
                plain = {"progress": attrs.asdict(progress), "optimizer": state.plain}
                (partial / catalog.STATE).write_text(json.dumps(plain) + "\n", encoding="utf-8")
            self._job.gather_objects(None)  # rank 0 has made the folder
            own = ShardFiles(partial, registry, state.tensors, self._is_shared, self._frozen)
            self._job.gather_objects(None)  # raises if another rank has failed to write
            commit = renaming.pop_all()
        thread = concurrent.futures.ThreadPoolExecutor(1, "paramreg-save")
        saved = events.Saved(step=progress.step, path=path)
        self._pending = thread.submit(self._finish, own, commit, saved, progress.best_step, group)
        thread.shutdown(wait=False)

    def _prepare(self, task: Task, registry: Registry) -> FrozenValues:
        """Before the first save, find out how this run's checkpoints can be written."""
        if any(is_sharded(info.param) for info in registry) and not is_shared(self._job, self._run):
            self._is_shared = False
            text = (
                f"Not all ranks see {self._run}, so checkpoints go through rank 0, and training "
                "waits for them. A shared file system is faster, and is needed to resume."
            )
            self._report(events.Notice(text=text, warning=True))
        frozen = FrozenValues(self._job, self._run, task)
        frozen.update(registry)
        if frozen.in_base and frozen.base is not None and frozen.base.hub is None:
            text = (
                f"The run refers to the frozen weights in {frozen.base.folder} and does not copy "
                "them. Keep that folder unchanged."
            )
            self._report(events.Notice(text=text))
        return frozen

    def _finish(
        self,
        own: ShardFiles,
        commit: contextlib.ExitStack,
        saved: events.Saved,
        best_step: int | None,
        group: Any,
    ) -> events.Saved:
        """Complete the checkpoint. This runs on a thread, and ``group`` is for that thread."""

        def seal() -> None:
            if self._job.rank == 0:
                with commit.pop_all():
                    partial = saved.path.with_name(f".{saved.path.name}.partial")
                    catalog.seal(partial, saved.step, written.index, written.sha256)
                catalog.prune(self._run, self._keep, best_step)

        with commit:
            written = merge(_on_all_ranks(own.finish, saved.path, group))
            # The others wait too. If one of them exited now, the launcher would kill rank 0.
            _on_all_ranks(seal, saved.path, group)
        return saved

    def poll(self) -> None:
        """Report a save that has ended since the last call, or raise its error."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Return once the last save is on disk, or raise its error."""
        if self._pending is not None:
            concurrent.futures.wait([self._pending])
            pending, self._pending = self._pending, None
            self._report(pending.result())

    def close(self) -> None:
        """Wait for a save that is under way, but do not let its error hide an earlier one."""
        with contextlib.suppress(Exception):
            self.wait()


def is_shared(job: Job, run: Path | None) -> bool:
    """Return whether there is a run folder, and all ranks see it. Every rank calls this."""
    if run is None or job.world_size == 1:
        return run is not None
    with contextlib.ExitStack() as stack, job.failing_together(), folder.naming_failures(run):
        name = ""
        if job.rank == 0:  # a new name, since each machine may have its own folder at this path
            name = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".", dir=run))).name
        return all(job.gather_objects((run / job.broadcast_object(name)).is_dir()))


class _FailedWrite(NamedTuple):
    message: str
    cause: BaseException | None  # pickling the exception itself would lose this


def _on_all_ranks(action: Callable[[], Any], path: Path, group: Any) -> list[Any]:
    """Return every rank's result of ``action``. If one rank cannot write, raise on all of them."""
    try:
        with folder.naming_failures(path):
            own = action()
    except CheckpointError as error:
        if group is None:
            raise
        own = _FailedWrite(f"Rank {group.rank()}: {error}", error.__cause__)
    results = [own] * (1 if group is None else group.size())
    if group is not None:
        dist.all_gather_object(results, own, group=group)
    for result in results:
        if isinstance(result, _FailedWrite):
            raise CheckpointError(result.message) from result.cause
    return results


def _write_task_files(task: Task, path: Path) -> None:
    path.mkdir()
    task.save(path)


def write_final(job: Job, run: Path, task: Task, registry: Registry) -> None:
    """Write the task's files and the weights of a finished run. Every rank calls this."""
    frozen = FrozenValues(job, run, task)
    if any(job.gather_objects(frozen.base is not None)):
        frozen.update(registry)
    if job.rank == 0:
        with folder.replacing(run / folder.TASK_FILES) as partial:
            _write_task_files(task, partial)
        with folder.replacing(run / folder.WEIGHTS) as partial:
            write_weights(registry, partial, frozen.in_base, frozen.reference)
    else:
        write_weights(registry, None, frozen.in_base)
