"""MLflow."""

import os
import re
import sys
import time
import zlib
from typing import Any

from hooklog import Record
from hooklog.integration import SeriesNames
from hooklog.sinks._arguments import bad_argument

_LONGEST_NAME = 250
_BAD_CHARACTER = re.compile(r"[^/\w.\- ]" if os.name == "nt" else r"[^/\w.\- :]")
# A name has to be a normal relative path: no part is empty, `.` or `..`.
_BAD_PART = re.compile(r"^\.\.|(?<![^/])\.{0,2}(?![^/])")


class MlflowSink:
    """Logs to an MLflow run, at each record's own step, under names that MLflow accepts.

    Args:
        run: What `mlflow.start_run()`, `mlflow.get_run()` or `client.create_run()` returned.
        client: The `MlflowClient` of the run's store. The default uses the current tracking URI.

    Raises:
        InvalidLogError: `run` is not an MLflow run, or the client cannot find it.
    """

    def __init__(self, run: Any, *, client: Any = None) -> None:
        mlflow = sys.modules.get("mlflow")  # Whoever has a run has imported MLflow.
        if mlflow is None or not isinstance(run, mlflow.entities.Run):
            fix = "Pass what mlflow.start_run() or mlflow.get_run(run_id) returns."
            raise bad_argument("run", "an MLflow run", run, fix)
        if client is not None and not isinstance(client, mlflow.MlflowClient):
            fix = "Pass mlflow.MlflowClient(tracking_uri), or leave it out."
            raise bad_argument("client", "an MlflowClient", client, fix)
        self._client = client or mlflow.MlflowClient()
        self._run_id = run.info.run_id
        try:
            self._client.get_run(self._run_id)
        except mlflow.MlflowException as error:
            fix = "If it is in another store, pass client=mlflow.MlflowClient(tracking_uri)."
            raise bad_argument("run", "a run that MLflow can find", self._run_id, fix) from error
        self._metric = mlflow.entities.Metric
        self._names = SeriesNames(clean=mlflow_name)
        self._milliseconds = 0

    def __call__(self, record: Record) -> None:
        """Log the values of `record` in one request. An error of MLflow passes through."""
        # MLflow takes two points with the same time, step and value for one.
        self._milliseconds = max(self._milliseconds + 1, time.time_ns() // 1_000_000)
        metrics = [
            self._metric(name, float(value), self._milliseconds, record.step)
            for name, value in self._names.of(record).items()
        ]
        self._client.log_batch(self._run_id, metrics)


def mlflow_name(name: str) -> str:
    """Return `name` if MLflow accepts it, and otherwise a name like it that MLflow does."""
    name = _BAD_PART.sub("_", _BAD_CHARACTER.sub("_", name))
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 9]}_{zlib.crc32(name.encode()):08x}"
