"""TensorBoard's event files.

TensorBoard reads the files of a folder as one run, in the order of their names. Where a series goes
back to an earlier step, it hides that series' later points. A resume makes use of this. Any other
run has to avoid it, so its file moves into a subfolder before it would hide a point.
"""

import io
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ctypes import c_float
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

    After a resume, a series' new points replace its old ones from the same step on. Any other run
    that would hide old points goes into a subfolder: `rerun-1`, `rerun-2`. A run counts as resumed
    if the logbook has loaded a state and goes on from its steps, or Lightning a checkpoint.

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

    def _begin_attempt(self) -> None:
        """Go on in a new file, as a new sink would."""
        self._attempt = Attempt()
        self._path: Path | None = None
        self._older_files: list[Path] = []  # beside `_path`
        self._resumes_from: int | None = None
        self._saved_points: set[tuple[int, float]] = set()  # the steps and values of a loaded state
        # The highest step of each old series that must stay in view. None: not looked up yet.
        self._protected_steps: dict[str, int] | None = None
        self._highest_steps.clear()
        self._last_points.clear()

    def _expect_resume(self, step: int = 0) -> None:
        """Let the run replace old points, provided that it goes on at `step` or later."""
        self._begin_attempt()
        self._resumes_from = step

    def _note_resume(self, readings: list[Reading]) -> None:
        """The logbook has loaded a state, whose last delivered values are `readings`.

        A state from before any training has no curve to go on with. A retry loads such a one.
        """
        trained = [
            reading
            for reading in readings
            if reading.step > 0 or (reading.level, reading.stage) == ("step", "train")
        ]
        if trained:
            self._expect_resume(min(reading.step for reading in trained))
            self._saved_points = {(it.step, c_float(it.value).value) for it in trained}
        else:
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
        if not self._attempt.goes_on_with(record):
            self._begin_attempt()
            self._attempt.goes_on_with(record)
        if self._path is None:
            self._path = self._new_file()
        # A script may log a summary before it loads its checkpoint.
        if record.level != "summary" and self._would_hide_old_run(record):
            folder = self._log_dir / f"rerun-{self._last_rerun() + 1}"
            folder.mkdir()
            self._path = self._path.rename(folder / self._path.name)
            self._protected_steps = {}
        super().__call__(record)

    def _would_hide_old_run(self, record: Record) -> bool:
        if self._protected_steps is None:
            highest: dict[str, int] = {}
            if self._resumes_from is None or record.step < self._resumes_from:
                for name, step, _ in _points(self._older_files):
                    highest[name] = max(highest.get(name, 0), step)
            self._protected_steps = highest
        if not self._protected_steps:
            return False
        # Steps that the logbook counts itself began at 0, however late the first record comes.
        start = 0 if record.step == record.stage_step else record.step
        return any(start <= self._protected_steps.get(name, -1) for name in self._names.of(record))

    def _axis_of(self, record: Record) -> str | None:
        return None if record.level == "summary" else record.stage

    def _last_rerun(self) -> int:
        """Return the number of the latest `rerun-N` folder, or 0."""
        numbers = (path.name.removeprefix("rerun-") for path in self._log_dir.glob("rerun-*"))
        return max((int(number) for number in numbers if number.isdecimal()), default=0)

    def _choose_folder(self) -> Path:
        """Return the folder of the run that is resumed, or else that of the latest run."""
        reruns = [self._log_dir / f"rerun-{number}" for number in range(self._last_rerun(), 0, -1)]
        if not reruns:
            return self._log_dir
        if self._saved_points:
            for folder in [*reruns, self._log_dir]:
                points = _points(folder.glob("*tfevents*"))
                if any((step, value) in self._saved_points for _, step, value in points):
                    return folder
        self._resumes_from = None  # nothing tells which of the runs goes on, so none may be hidden
        return reruns[0]

    def _new_file(self) -> Path:
        """Start a file whose name sorts after the older ones in its folder."""
        folder = self._choose_folder()
        folder.mkdir(parents=True, exist_ok=True)
        self._older_files = list(folder.glob("*tfevents*"))
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.hooklog.{nanoseconds:09}.{uuid.uuid4().hex[:8]}"
        # In version 2 of the format, a restart drops the later points of all series, also those
        # that another script wrote. In version 1, a step back drops those of the one series.
        version = 1 if self._older_files else 2
        _append(folder / name, [{"file_version": f"brain.Event:{version}"}])
        return folder / name

    def _write(self, values: dict[str, float], step: int) -> None:
        events = []
        new = {name: values[name] for name in values if name not in self._last_points}
        if new and self._older_files:
            # The step back from this empty event makes readers drop the old points of `new`.
            events = [_scalars({}, step + 1), _scalars(new, step)]
            values = {name: values[name] for name in values if name not in new}
        if values:
            events.append(_scalars(values, step))
        assert self._path is not None
        _append(self._path, events)


def _points(paths: Iterable[Path]) -> Iterator[tuple[str, int, float]]:
    """Yield the name, the step and the value of each point, in each file up to any damage.

    TensorBoard's own loader imports TensorFlow, or else works out each checksum in Python.
    """
    from google.protobuf.message import DecodeError  # type: ignore
    from tensorboard.compat.proto.event_pb2 import Event  # type: ignore

    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file, suppress(DecodeError):
            # Each event stands between its length with a checksum, and a checksum of its own.
            while 0 < (length := int.from_bytes(file.read(12)[:8], "little")) < size:
                event = Event.FromString(file.read(length + 4)[:length])
                for value in event.summary.value:
                    yield value.tag, event.step, value.simple_value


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
