"""MLflow."""

import os
import re
import sys
import time
import zlib
from typing import Any
from urllib.parse import urlparse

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
        self._names = MlflowNames(self._client, self._run_id)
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


class MlflowNames:
    """Gives each series a name that the store of a run accepts. The default is the active run.

    A file store keeps `loss` in a file and `loss/aux` in a folder of that name, so it cannot have
    both. The later of the two becomes `loss_aux`, or `loss_`.
    """

    def __init__(self, client: Any = None, run_id: str | None = None) -> None:
        self._client = client
        self._run_id = run_id
        self._names = SeriesNames(clean=self._clean)
        self._paths: set[str] = set()  # the files, and the folders with a slash at the end
        self._is_file_store: bool | None = None  # None: not looked at for this record yet

    def of(self, record: Record) -> dict[str, float]:
        """Return the values of `record` under the names of their series."""
        self._is_file_store = None
        return self._names.of(record)

    def _clean(self, name: str) -> str:
        name = mlflow_name(name)
        if self._is_file_store is None:
            self._look_at_run()
        if self._is_file_store:
            for slash in re.finditer("/", name):
                if (folder := name[: slash.start()]) in self._paths:
                    name = f"{folder}_{name[slash.end() :]}"
            while f"{name}/" in self._paths:
                name = mlflow_name(f"{name}_")
            self._add_path(name)
        return name

    def _look_at_run(self) -> None:
        """Note the names that the script, another sink or an earlier attempt has logged."""
        mlflow = sys.modules["mlflow"]
        uri = self._client.tracking_uri if self._client else mlflow.get_tracking_uri()
        scheme = urlparse(str(uri)).scheme
        self._is_file_store = scheme == "file" or len(scheme) <= 1  # a path, or one with a drive
        if self._is_file_store and (self._run_id or mlflow.active_run()):
            run_id = self._run_id or mlflow.active_run().info.run_id
            for name in (self._client or mlflow).get_run(run_id).data.metrics:
                self._add_path(name)

    def _add_path(self, name: str) -> None:
        self._paths.add(name)
        self._paths.update(name[: slash.end()] for slash in re.finditer("/", name))


def mlflow_name(name: str) -> str:
    """Return `name` if MLflow accepts it, and otherwise a name like it that MLflow does."""
    name = _BAD_PART.sub("_", _BAD_CHARACTER.sub("_", name))
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[: _LONGEST_NAME - 9]}_{zlib.crc32(name.encode()):08x}"
