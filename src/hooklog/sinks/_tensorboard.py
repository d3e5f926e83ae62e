"""TensorBoard's event files."""

import io
import os
import time
import uuid
from pathlib import Path
from typing import Any

from hooklog import InvalidLogError, Record
from hooklog.integration import SeriesNames, require
from hooklog.sinks._arguments import bad_argument, can_be_folder, local_path
from hooklog.sinks._tracker import TrackerSink


class TensorBoardSink(TrackerSink):
    """Writes scalars, as float32, into a local folder. Nothing is buffered or needs closing.

    After a resume or a rollback, a series' new points replace its old ones from the same step on.

    Args:
        log_dir: The folder. It is made when the first record arrives.

    Raises:
        InvalidLogError: `log_dir` cannot be a local folder.
        MissingExtraError: The `tensorboard` extra is not installed.
    """

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        require("tensorboard", "tensorboard")
        super().__init__(self._write)
        self._folder = _local_folder(log_dir)
        self._names = SeriesNames(clean=_as_utf8)
        self._path: Path | None = None
        self._last_steps: dict[tuple[str, str], tuple[int, int]] = {}
        self._is_resumed = False
        self._written: set[str] = set()

    def __call__(self, record: Record) -> None:
        """Write the values of `record`.

        Raises:
            InvalidLogError: The step does not fit into 64 bits.
            OSError: The write failed. The file stays readable, and later records are written.
        """
        if record.step >= 2**63:
            problem = f"TensorBoard takes steps below 2**63, got {record.step}."
            raise InvalidLogError(None, "step", f"{problem}\nCount the steps in larger units.")
        kind = record.stage, record.level
        step, stage_step = self._last_steps.get(kind, (0, 0))
        # The user may set any step, but a stage's own count goes back only in a rollback.
        if record.step < step and record.stage_step < stage_step:
            self._roll_back()
        self._last_steps[kind] = record.step, record.stage_step
        super().__call__(record)

    def _axis_of(self, record: Record) -> str | None:
        return None if record.level == "summary" else record.stage

    def _roll_back(self) -> None:
        """Go on in a new file, as a resumed run would."""
        self._path = None
        for memory in (self._last_steps, self._written, self._highest_steps, self._last_points):
            memory.clear()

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
        self._folder.mkdir(parents=True, exist_ok=True)
        self._is_resumed = any(self._folder.glob("*tfevents*"))
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.hooklog.{nanoseconds:09}.{uuid.uuid4().hex[:8]}"
        version = 1 if self._is_resumed else 2
        return self._folder / name, [{"file_version": f"brain.Event:{version}"}]


def _scalars(values: dict[str, float], step: int) -> dict[str, Any]:
    scalars = [{"tag": name, "simple_value": float(value)} for name, value in values.items()]
    return {"step": step, "summary": {"value": scalars}}


def _append(path: Path, events: list[dict[str, Any]]) -> None:
    """Write all of `events` or none: no reader gets past half of one."""
    from tensorboard.compat.proto.event_pb2 import Event  # type: ignore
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
