"""TensorBoard's event files."""

import io
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hooklog import InvalidLogError, Reading, Record
from hooklog.integration import SeriesNames, require
from hooklog.sinks._arguments import bad_argument, local_path
from hooklog.sinks._attempt import Attempt
from hooklog.sinks._file import append_whole
from hooklog.sinks._tracker import TrackerSink


class TensorBoardSink(TrackerSink):
    """Writes scalars, as float32, into a local folder. Nothing is buffered or needs closing.

    Once the logbook has loaded a state, a series' new points replace its old ones from the same
    step on. Any other run that would hide old points goes into a subfolder: `rerun-1`, `rerun-2`.

    Args:
        log_dir: The folder. It is made when the first record arrives.

    Raises:
        InvalidLogError: `log_dir` cannot be a local folder.
        MissingExtraError: The `tensorboard` extra is not installed.
    """

    _has_one_writer = True  # tells the logbook that several ranks would hide each other's points

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        require("tensorboard", "tensorboard")
        folder = local_path(log_dir, is_folder=True)
        if folder is None:
            fix = 'Pass a path such as "logs/run1". It cannot be a URL, a file, or below a file.'
            raise bad_argument("log_dir", "a local folder", log_dir, fix)
        super().__init__(self._write)
        self._log_dir = folder
        self._names = SeriesNames(clean=_as_utf8)
        self._begin_attempt()

    def _begin_attempt(self, readings: list[Reading] | None = None) -> None:
        """Go on in a new file, as a new sink would. `readings` are those of a loaded state."""
        self._attempt = Attempt(readings)
        self._path: Path | None = None
        self._old_steps: dict[str, int] = {}  # the highest of each series that must stay in view
        self._highest_steps.clear()
        self._last_points.clear()

    _note_resume = _begin_attempt  # the logbook calls it

    def __call__(self, record: Record) -> None:
        """Write the values of `record`.

        Raises:
            InvalidLogError: The step does not fit into 64 bits.
            OSError: The write failed. The file stays readable, and later records are written.
        """
        if record.step >= 2**63:
            problem = f"TensorBoard takes steps below 2**63, got {record.step}."
            raise InvalidLogError(None, "step", f"{problem}\nCount the steps in larger units.")
        if not self._attempt.takes(record):
            self._begin_attempt()
            self._attempt.takes(record)
        if self._path is None:
            self._path = self._new_file()
        # A script may log a summary before it loads its checkpoint.
        if self._old_steps and record.level != "summary":
            self._path = self._spare_old_points(self._path, record)
        super().__call__(record)

    def _spare_old_points(self, path: Path, record: Record) -> Path:
        """Move the file to a new subfolder if `record` would run into an earlier run's curve."""
        start = 0 if record.step == record.stage_step else record.step  # the logbook counts from 0
        if all(start > self._old_steps.get(name, -1) for name in self._names.of(record)):
            return path
        folder = self._log_dir / f"rerun-{self._reruns() + 1}"
        folder.mkdir()
        self._old_steps = {}
        return path.rename(folder / path.name)

    def _axis_of(self, record: Record) -> str | None:
        return None if record.level == "summary" else record.stage

    def _reruns(self) -> int:
        numbers = (path.name.removeprefix("rerun-") for path in self._log_dir.glob("rerun-*"))
        return max((int(number) for number in numbers if number.isdecimal()), default=0)

    def _new_file(self) -> Path:
        """Start a file in the latest run's folder, whose name sorts after the older ones."""
        folder = self._log_dir / f"rerun-{self._reruns()}" if self._reruns() else self._log_dir
        folder.mkdir(parents=True, exist_ok=True)
        older = list(folder.glob("*tfevents*"))
        for path in older if self._attempt.readings is None else ():
            for name, step in _points(path):
                self._old_steps[name] = max(self._old_steps.get(name, 0), step)
        self._has_older_files = bool(older)
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.hooklog.{nanoseconds:09}.{uuid.uuid4().hex[:8]}"
        # In version 2 of the format, a restart drops the later points of all series, also those
        # that another script wrote. In version 1, a step back drops those of the one series.
        _append(folder / name, [{"file_version": f"brain.Event:{1 if older else 2}"}])
        return folder / name

    def _write(self, values: dict[str, float], step: int) -> None:
        events = []
        new = {name: values[name] for name in values if name not in self._last_points}
        if new and self._has_older_files:
            # The step back from this empty event makes readers drop the old points of `new`.
            events = [_scalars({}, step + 1), _scalars(new, step)]
            values = {name: values[name] for name in values if name not in new}
        assert self._path is not None
        _append(self._path, [*events, _scalars(values, step)] if values else events)


def _points(path: Path) -> Iterator[tuple[str, int]]:
    """Yield the name and the step of each point, up to any damage.

    TensorBoard's own loader imports TensorFlow, or else works out each checksum in Python.
    """
    from google.protobuf.message import DecodeError  # type: ignore
    from tensorboard.compat.proto.event_pb2 import Event  # type: ignore

    size = path.stat().st_size
    with path.open("rb") as file, suppress(DecodeError):
        # Each event stands between its length with a checksum, and a checksum of its own.
        while 0 < (length := int.from_bytes(file.read(12)[:8], "little")) < size:
            event = Event.FromString(file.read(length + 4)[:length])
            for value in event.summary.value:
                yield value.tag, event.step


def _scalars(values: dict[str, float], step: int) -> dict[str, Any]:
    scalars = [{"tag": name, "simple_value": float(value)} for name, value in values.items()]
    return {"step": step, "summary": {"value": scalars}}


def _append(path: Path, events: list[dict[str, Any]]) -> None:
    """Write all of `events` or none: no reader gets past half of one."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore

    data = io.BytesIO()
    for fields in events:
        RecordWriter(data).write(Event(wall_time=time.time(), **fields).SerializeToString())
    with path.open("ab", buffering=0) as file:
        append_whole(file, data.getvalue())


def _as_utf8(name: str) -> str:
    """Return `name` without the lone surrogates that an undecodable file name has."""
    return name.encode(errors="backslashreplace").decode()
