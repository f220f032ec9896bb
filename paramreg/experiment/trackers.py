"""Trackers that come with paramreg. A tracker is anything that can be called with an event."""

import os
import re
import time
import urllib.parse
import warnings
from pathlib import Path
from typing import Any

import attrs

from paramreg.errors import ConfigError, import_extra
from paramreg.experiment.plain import flatten
from paramreg.experiment.reader import read_yaml
from paramreg.training import events
from paramreg.training.outputs import folder
from paramreg.training.outputs.log import scalars

_SECONDS_BETWEEN_WRITES = 5.0
_FOLDER_TAG = "paramreg.folder"
_LONGEST_PARAMETER = 500


@attrs.define(kw_only=True)
class MLflow:
    """Log a run's config and numbers to MLflow. A resumed run goes on in the same MLflow run.

    Attributes:
        uri: The tracking store. The default is MLflow's, which ``$MLFLOW_TRACKING_URI`` sets.
        experiment: Its name. It is created if need be.
        name: The run's name. The default is that of its folder.
    """

    uri: str | None = None
    experiment: str = "paramreg"
    name: str | None = None
    _run: "_MLflowRun | None" = attrs.field(default=None, init=False, repr=False, eq=False)

    def __call__(self, event: events.Event) -> None:
        if self._run is None:
            if isinstance(event, events.StageStarted):
                self._run = _MLflowRun(self, event)
            return
        match event:
            case events.StepDone():
                self._run.flush_if_due()  # between steps, so that a step is sent whole
                self._run.log({**event.record, "seconds": event.seconds}, event.step)
            case events.Evaluated(final=False):
                self._run.log({"eval": event.metrics}, event.step)
            case events.Saved():
                self._run.flush()
            case events.Finished():
                self._run.finish(event.result)

    def close(self) -> None:
        """Send what is waiting. The trainer calls this however the run ends."""
        if self._run is not None:
            self._run.close()
        self._run = None


class _MLflowRun:
    """Sends numbers in batches. Once it has started, a failing store does not stop training."""

    def __init__(self, settings: MLflow, start: events.StageStarted) -> None:
        self._mlflow = import_extra("mlflow", "mlflow")
        self._waiting: list[Any] = []
        self._sent_at, self._status = time.monotonic(), "KILLED"
        try:
            self._client = self._mlflow.MlflowClient(settings.uri)
            run = self._open(settings, start)
        except Exception as error:  # each kind of store has errors of its own
            raise ConfigError(
                f"MLflow cannot use {settings.uri or self._mlflow.get_tracking_uri()}: {error}",
                key="trackers",
            ) from error
        self._id = run.info.run_id
        # A run that was killed takes the steps since its checkpoint again, with the same results.
        self._logged_step = int(run.data.metrics.get("train/step", 0))

    def _open(self, settings: MLflow, start: events.StageStarted) -> Any:
        client = self._client
        known = client.get_experiment_by_name(settings.experiment)
        experiment = known.experiment_id if known else client.create_experiment(settings.experiment)
        out = start.out and Path(os.path.abspath(start.out))
        tags = {_FOLDER_TAG: urllib.parse.quote(str(out))} if out else {}
        if out and start.step:
            same_folder = f"tags.`{_FOLDER_TAG}` = '{tags[_FOLDER_TAG]}'"
            for run in client.search_runs([experiment], same_folder, max_results=1):  # the newest
                client.update_run(run.info.run_id, status="RUNNING")
                return run
        run = client.create_run(experiment, tags=tags, run_name=settings.name or (out and out.name))
        if out and (out / folder.CONFIG).exists():
            config = flatten(read_yaml(out / folder.CONFIG).untyped())
            parameters = [
                self._mlflow.entities.Param(_name(key), str(value)[:_LONGEST_PARAMETER])
                for key, value in config.items()
                if not key.startswith("trackers")  # a store's address may hold a password
            ]
            client.log_batch(run.info.run_id, params=parameters)
        return run

    def log(self, record: dict[str, Any], step: int) -> None:
        if step > self._logged_step:
            self._add(record, step)

    def flush_if_due(self) -> None:
        if time.monotonic() - self._sent_at > _SECONDS_BETWEEN_WRITES:
            self.flush()

    def finish(self, result: dict[str, Any]) -> None:
        self._add({"result": result}, result["steps"])
        self._status = "FINISHED"

    def flush(self) -> None:
        waiting, self._waiting, self._sent_at = self._waiting, [], time.monotonic()
        self._send(self._client.log_batch, metrics=waiting)

    def close(self) -> None:
        self.flush()
        self._send(self._client.set_terminated, status=self._status)

    def _add(self, record: dict[str, Any], step: int) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        self._waiting += [metric(_name(name), float(x), now, step) for name, x in scalars(record)]

    def _send(self, method: Any, **arguments: Any) -> None:
        try:
            method(self._id, **arguments)
        except Exception as error:
            warnings.warn(f"MLflow missed some numbers of this run: {error}", stacklevel=1)


def _name(text: str) -> str:
    """MLflow takes few characters in a name: ``p@5`` becomes ``p_5``, ``betas[0]`` ``betas_0``."""
    return re.sub(r"[^\w./ -]", "_", text.replace("]", ""))
