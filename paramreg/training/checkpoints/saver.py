"""Write a run's checkpoints, while it trains on, and its final weights."""

import concurrent.futures
import contextlib
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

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
        self._sound_frozen: set[Path] = set()
        self._has_warned = False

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
        state = contents.optimizer_state(optimizer)
        with (
            contextlib.ExitStack() as renaming,
            self._job.failing_together(),
            folder.naming_failures(path),
        ):
            if self._job.rank == 0:
                renaming.enter_context(folder.replacing(path)).mkdir()
                _write_task_files(task, partial / folder.TASK_FILES)
                if averaged_statistics:
                    content = safetensors.torch.save(averaged_statistics)
                    (partial / folder.AVERAGED_STATISTICS).write_bytes(content)
                plain = {"progress": attrs.asdict(progress), "optimizer": state.plain}
                (partial / catalog.STATE).write_text(json.dumps(plain) + "\n", encoding="utf-8")
            is_shared = self._is_shared(partial, optimizer.registry)
            own = ShardFiles(
                partial, optimizer.registry, state.tensors, is_shared, self._sound_frozen
            )
            self._job.gather_objects(None)  # raises if another rank has failed to write
            commit = renaming.pop_all()
        thread = concurrent.futures.ThreadPoolExecutor(1, "paramreg-save")
        saved = events.Saved(step=progress.step, path=path)
        self._pending = thread.submit(self._finish, own, commit, saved, progress.best_step, group)
        thread.shutdown(wait=False)

    def _is_shared(self, partial: Path, registry: Registry) -> bool:
        """Whether every rank that has shards to write sees the folder that rank 0 has made."""
        if not any(is_sharded(info.param) for info in registry):
            return True
        self._job.gather_objects(None)
        is_shared = all(self._job.gather_objects(partial.is_dir()))
        if not is_shared and not self._has_warned:
            text = (
                f"Not all ranks see {self._run}, so checkpoints go through rank 0, and training "
                "waits for them. A shared file system is faster, and is needed to resume."
            )
            self._report(events.Notice(text=text, warning=True))
            self._has_warned = True
        return is_shared

    def _finish(
        self,
        own: ShardFiles,
        commit: contextlib.ExitStack,
        saved: events.Saved,
        best_step: int | None,
        group: Any,
    ) -> events.Saved:
        """Run on a thread, whose collectives have their own ``group``."""

        def write() -> None:
            with commit:
                written = merge(_on_all_ranks(own.finish, saved.path, group))
                if self._job.rank == 0:
                    partial = saved.path.with_name(f".{saved.path.name}.partial")
                    catalog.seal(partial, saved.step, written.index, written.sha256)
            if self._job.rank == 0:
                catalog.prune(self._run, self._keep, best_step)

        # No rank may leave before rank 0 is done, or the launcher would end that one.
        _on_all_ranks(write, saved.path, group)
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
        """Let a save that is under way end. This is called after an error too, which stands."""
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


def _on_all_ranks(action: Callable[[], Any], path: Path, group: Any) -> list[Any]:
    """Return every rank's result of ``action``, or raise on all if it could not write on one."""
    try:
        with folder.naming_failures(path):
            own = action()
    except CheckpointError as error:
        own = error
    results = [own] * (1 if group is None else group.size())
    if group is not None:
        dist.all_gather_object(results, own, group=group)
    for result in (own, *results):
        if isinstance(result, CheckpointError):
            raise result
    return results


def _write_task_files(task: Task, path: Path) -> None:
    path.mkdir()
    task.save(path)


def write_final(job: Job, run: Path, task: Task, registry: Registry) -> None:
    """Write the task's files and the weights of a finished run. Every rank calls this."""
    if job.rank == 0:
        with folder.replacing(run / folder.TASK_FILES) as partial:
            _write_task_files(task, partial)
        with folder.replacing(run / folder.WEIGHTS) as partial:
            write_weights(registry, partial)
    else:
        write_weights(registry, None)
