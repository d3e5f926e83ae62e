"""TensorBoard's event files."""

import io
import os
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from hooklog import InvalidLogError, Record
from hooklog.integration import SeriesNames, require
from hooklog.sinks._arguments import bad_argument, can_be_folder, local_path
from hooklog.sinks._repeats import goes_back
from hooklog.sinks._tracker import TrackerSink


class TensorBoardSink(TrackerSink):
    """Writes scalars, as float32, into a local folder. Nothing is buffered or needs closing.

    After a resume or a rollback, a series' new points replace its old ones from the same step on.
    A run that starts over leaves the old curves, and goes into a subfolder: `rerun-1`, `rerun-2`.

    Args:
        log_dir: The folder. It is made when the first record arrives.

    Raises:
        InvalidLogError: `log_dir` cannot be a local folder.
        MissingExtraError: The `tensorboard` extra is not installed.
    """

    _has_one_writer = True  # tells the logbook that several ranks would hide each other's points

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        require("tensorboard", "tensorboard")
        super().__init__(self._write)
        self._log_dir = _local_folder(log_dir)
        self._names = SeriesNames(clean=_as_utf8)
        self._starts_over = False
        self._begin_attempt()

    def __call__(self, record: Record) -> None:
        """Write the values of `record`.

        Raises:
            InvalidLogError: The step does not fit into 64 bits.
            OSError: The write failed. The file stays readable, and later records are written.
        """
        if record.step >= 2**63:
            problem = f"TensorBoard takes steps below 2**63, got {record.step}."
            raise InvalidLogError(None, "step", f"{problem}\nCount the steps in larger units.")
        kind = record.level, record.stage
        if kind in self._last and goes_back(record, self._last[kind]):
            self._begin_attempt()
        self._last[kind] = record
        if record.level != "summary":  # a script may log one before it loads its checkpoint
            self._spare_earlier_run(self._names.of(record), 0 if self._starts_over else record.step)
            self._starts_over = False
        super().__call__(record)

    def _note_start(self) -> None:
        self._starts_over = True

    def _axis_of(self, record: Record) -> str | None:
        return None if record.level == "summary" else record.stage

    def _begin_attempt(self) -> None:
        """Go on in a new file, as a new sink would."""
        self._path: Path | None = None
        self._last: dict[tuple[str, str], Record] = {}
        self._earlier_run: dict[str, int] | None = None
        self._is_resumed = False
        self._written: set[str] = set()
        self._highest_steps.clear()
        self._last_points.clear()

    def _spare_earlier_run(self, names: Collection[str], step: int) -> None:
        """Move to a new subfolder if this run starts over, and its points would hide another's."""
        if self._earlier_run is None:
            folder = self._path.parent if self._path else self._folder()
            files = sorted(path for path in folder.glob("*tfevents*") if path != self._path)
            self._earlier_run = _series_at_risk(files, names, step)
        if any(step <= self._earlier_run.get(name, -1) for name in names):
            folder = self._log_dir / f"rerun-{self._reruns() + 1}"
            folder.mkdir()
            if self._path:
                self._path = self._path.rename(folder / self._path.name)
            self._earlier_run = {}

    def _reruns(self) -> int:
        numbers = (path.name.removeprefix("rerun-") for path in self._log_dir.glob("rerun-*"))
        return max((int(number) for number in numbers if number.isdecimal()), default=0)

    def _folder(self) -> Path:
        """Return the folder of the latest run."""
        reruns = self._reruns()
        return self._log_dir / f"rerun-{reruns}" if reruns else self._log_dir

    def _write(self, values: dict[str, float], step: int) -> None:
        path, events = (self._path, []) if self._path else self._new_file()
        new = {name: values[name] for name in values if name not in self._written}
        if self._is_resumed and new:
            # The step back from this empty event makes readers drop the old points of `new`.
            events += [_scalars({}, step + 1), _scalars(new, step)]
            values = {name: values[name] for name in values if name not in new}
        _append(path, [*events, _scalars(values, step)] if values else events)
        self._path = path
        self._written.update(new)

    def _new_file(self) -> tuple[Path, list[dict[str, Any]]]:
        """Return its path, which sorts after the older files, and its first event.

        In version 2 of the format, a restart drops the later points of all series, also those
        that another script wrote. In version 1, a step back drops those of the one series.
        """
        folder = self._folder()
        folder.mkdir(parents=True, exist_ok=True)
        self._is_resumed = any(folder.glob("*tfevents*"))
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.hooklog.{nanoseconds:09}.{uuid.uuid4().hex[:8]}"
        version = 1 if self._is_resumed else 2
        return folder / name, [{"file_version": f"brain.Event:{version}"}]


def _series_at_risk(files: list[Path], names: Collection[str], start: int) -> dict[str, int]:
    """Return series of `files` with their highest steps, or none if a run resumes from them.

    The run begins with `names` at the step `start`. It is a resume if the files had got somewhere
    by then. Step 0 of another series shows nothing: it may be an evaluation before any training.
    """
    highest: dict[str, int] = {}
    for name, step in (point for path in files for point in _points(path)):
        if step < start and (step > 0 or name in names):
            return {}
        highest[name] = max(highest.get(name, 0), step)
        if name in names:
            break  # its whole curve is at risk, which settles it
    return highest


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
    file = path.open("ab")
    size = file.tell()
    try:
        with file:
            file.write(data.getvalue())
    except OSError:
        if size:
            os.truncate(path, size)
        else:
            path.unlink()
        raise


def _local_folder(log_dir: str | os.PathLike[str]) -> Path:
    folder = local_path(log_dir)
    if folder is not None and can_be_folder(folder):
        return folder
    fix = 'Pass a path such as "logs/run1". It cannot be a URL, a file, or a path below a file.'
    raise bad_argument("log_dir", "a local folder", log_dir, fix)


def _as_utf8(name: str) -> str:
    """Return `name` without the lone surrogates that an undecodable file name has."""
    return name.encode(errors="backslashreplace").decode()
