"""Trackers that come with paramreg. A tracker is anything that can be called with an event."""

import collections
import os
import re
import threading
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
_SECONDS_TO_WAIT_AT_END = 10.0
_BATCH_SIZE = 1000  # numbers in one request
_MAX_WAITING_RECORDS = 50_000
_FOLDER_TAG = "paramreg.folder"
_MAX_PARAMETER_LENGTH = 500


@attrs.define(kw_only=True)
class MLflow:
    """Log a run's config and metrics to MLflow. A resumed run continues the same MLflow run.

    Attributes:
        uri: The tracking store. The default is MLflow's, which ``$MLFLOW_TRACKING_URI`` sets.
        experiment: The experiment's name. It is created if it does not exist.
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
        self._run.warn_of_errors()
        match event:
            case events.StepDone():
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
    """One MLflow run. A thread sends its numbers, so that a failing store never delays a step."""

    def __init__(self, settings: MLflow, start: events.StageStarted) -> None:
        self._mlflow = import_extra("mlflow", "mlflow")
        self._waiting: collections.deque[list[Any]] = collections.deque()
        self._status = "KILLED"
        self._wake, self._closing = threading.Event(), threading.Event()
        self._records_sent = self._records_added = 0
        self._error: Exception | None = None
        self._has_warned = False
        try:
            self._client = self._mlflow.MlflowClient(settings.uri)
            run = self._open(settings, start)
        except Exception as error:  # each kind of store has errors of its own
            raise ConfigError(
                f"MLflow cannot use {settings.uri or self._mlflow.get_tracking_uri()}: {error}",
                key="trackers",
            ) from error
        self._id = run.info.run_id
        # A resumed run repeats the steps since its checkpoint. Those are not logged twice.
        self._logged_step = int(run.data.metrics.get("train/step", 0))
        self._sender = threading.Thread(target=self._keep_sending, daemon=True)
        self._sender.start()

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
                self._mlflow.entities.Param(_name(key), str(value)[:_MAX_PARAMETER_LENGTH])
                for key, value in config.items()
                if not key.startswith("trackers")  # a store's address may hold a password
            ]
            client.log_batch(run.info.run_id, params=parameters)
        return run

    def log(self, record: dict[str, Any], step: int) -> None:
        if step > self._logged_step:
            self._add(record, step)

    def finish(self, result: dict[str, Any]) -> None:
        self._add({"result": result}, result["steps"])
        self._status = "FINISHED"

    def flush(self) -> None:
        self._wake.set()

    def warn_of_errors(self) -> None:
        if self._error is not None and not self._has_warned:
            self._has_warned = True
            warnings.warn(f"Cannot log to MLflow: {self._error} Training continues.", stacklevel=1)

    def close(self) -> None:
        """Wait for the remaining numbers to be sent, for as long as the store accepts them."""
        self._closing.set()
        self._wake.set()
        sent = None
        while self._sender.is_alive() and sent != self._records_sent:
            sent = self._records_sent
            self._sender.join(_SECONDS_TO_WAIT_AT_END)
        self.warn_of_errors()
        if missed := self._records_added - self._records_sent:
            cause = self._error or "the store does not answer."
            warnings.warn(f"MLflow missed {missed:,} records of this run: {cause}", stacklevel=1)

    def _add(self, record: dict[str, Any], step: int) -> None:
        self._records_added += 1
        if len(self._waiting) < _MAX_WAITING_RECORDS:
            now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
            self._waiting.append(
                [metric(_name(k), float(x), now, step) for k, x in scalars(record)]
            )

    def _keep_sending(self) -> None:
        is_last = False
        while not is_last:
            self._wake.wait(_SECONDS_BETWEEN_WRITES)
            self._wake.clear()
            is_last = self._closing.is_set()
            try:
                while self._waiting:
                    self._send_batch()
                if is_last:
                    self._client.set_terminated(self._id, status=self._status)
            except Exception as error:  # each kind of store has errors of its own
                self._error = error

    def _send_batch(self) -> None:
        """Send the oldest records. They stay queued if the store cannot be reached."""
        records: list[list[Any]] = []
        metrics: list[Any] = []
        while self._waiting and len(metrics) < _BATCH_SIZE:
            records.append(self._waiting.popleft())
            metrics += records[-1]
        try:
            self._client.log_batch(self._id, metrics=metrics)
        except Exception as error:
            # Records that the store rejects as invalid would block all later ones.
            if getattr(error, "error_code", None) != "INVALID_PARAMETER_VALUE":
                self._waiting.extendleft(reversed(records))
            raise
        self._records_sent += len(records)


def _name(text: str) -> str:
    """Replace characters that MLflow rejects: ``p@5`` becomes ``p_5``, ``a[0]`` ``a_0``."""
    return re.sub(r"[^\w./ -]", "_", text.replace("]", ""))
