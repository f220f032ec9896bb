"""Write a run's checkpoints and its final weights."""

from collections.abc import Callable
from pathlib import Path

from paramreg.optim import RegistryOptimizer
from paramreg.registry import Registry
from paramreg.training import events, folder
from paramreg.training.checkpoints import catalog, contents
from paramreg.training.distributed import ranks
from paramreg.training.progress import Progress
from paramreg.training.task import Task


class Saver:
    """Saves checkpoints in a run folder, deletes old ones, and reports each as ``Saved``.

    Every rank has one, and makes the same calls.
    """

    def __init__(self, run: Path, keep: int, report: Callable[[events.Event], None]) -> None:
        self._run, self._keep, self._report = run, keep, report

    def start(self, progress: Progress, task: Task, optimizer: RegistryOptimizer) -> None:
        """Begin to save this step. Training may go on as soon as this returns."""
        contents.save(self._run, progress, task, optimizer)
        if ranks.rank() == 0:
            catalog.prune(self._run, self._keep, progress.best_step)
        ranks.gather_numbers([0])  # a rank that left now would have the launcher end rank 0
        self._report(
            events.Saved(step=progress.step, path=catalog.path_of(self._run, progress.step))
        )

    def poll(self) -> None:
        """Report a save that has ended since the last call, or raise its error."""

    def wait(self) -> None:
        """Return once the last save is on disk, or raise its error."""

    def close(self) -> None:
        """Let a save that is under way end. This is called after an error too."""


def write_final(run: Path, task: Task, registry: Registry) -> None:
    """Write the task's files and the weights of a finished run. Every rank calls this."""
    path = run / folder.WEIGHTS
    if ranks.rank() == 0:
        with folder.replacing(run / folder.TASK_FILES) as partial:
            contents.write_task_files(task, partial)
    with folder.naming_failures(path):
        contents.write_weights(registry, path if ranks.rank() == 0 else None)
