"""Takes the task and the model from one stage into the next."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from paramreg.data import file_lists
from paramreg.training import events
from paramreg.training.distributed.job import Job
from paramreg.training.models.growth import Growth, growing
from paramreg.training.recipe import StageRecipe
from paramreg.training.task import Task


@contextlib.contextmanager
def next_task(
    task: Task, before: StageRecipe, stage: StageRecipe, job: Job | None
) -> Iterator[tuple[Task, Growth]]:
    """Yield the task of a stage that changes the model, and the context for ``Task.grow``."""
    kind, has_new_data = type(task), stage.data.train != before.data.train
    reads_files = kind.start_from is not Task.start_from
    reads_files |= kind.matching_rows is not Task.matching_rows
    with growing(task, job, save=has_new_data or reads_files) as growth:
        if growth.task_files is not None and has_new_data:
            # A restored task keeps its vocabulary when it meets new data. A run that is resumed
            # here has a restored task, and one that was never interrupted must do the same.
            task = copy.copy(task)  # the caller may train its own task again from the beginning
            task.restore(growth.task_files)
        task = stage.task(task)
        if growth.task_files is not None:
            task.start_from(growth.task_files, True)
        yield task, growth


def explained_task(task: Task, before: StageRecipe, stage: StageRecipe) -> Task:
    """Return the task of a stage for ``explain``, which has built no model for it to save."""
    if type(task).start_from is Task.start_from:
        return stage.task(task)
    with next_task(task, before, stage, None) as (changed, _):
        return changed


def warn_of_missing_files(
    later: Sequence[StageRecipe], report: Callable[[events.Event], None]
) -> None:
    """Report now the files that later stages name and that do not exist. They may still come."""
    for stage in (stage for stage in later if stage.own.data is not None):
        for split in ("train", "validation", "test"):
            files = getattr(stage.own.data, split) or ()
            for path in [files] if isinstance(files, Path) else files:
                if not (path.exists() or file_lists.matches(path)):
                    text = f"stages[{stage.index}].data.{split}: {path} does not exist yet."
                    report(events.Notice(text=text, warning=True))
