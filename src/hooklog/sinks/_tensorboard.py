"""TensorBoard's event files."""

import os
import time
import uuid
from pathlib import Path
from typing import Any

from hooklog._core.extras import require
from hooklog.sinks._tracker import TrackerSink


class TensorBoardSink(TrackerSink):
    """Writes scalars into a local folder. Each record is written at once: nothing needs closing."""

    def __init__(self, log_dir: str | os.PathLike[str]) -> None:
        require("tensorboard", "tensorboard")
        name = f"events.out.tfevents.{int(time.time())}.hooklog.{uuid.uuid4().hex[:8]}"
        self._path = Path(log_dir, name).absolute()
        super().__init__(self._write)

    def _write(self, values: dict[str, float], step: int) -> None:
        event: Any = require("tensorboard.compat.proto.event_pb2", "tensorboard").Event
        writer = require("tensorboard.summary.writer.record_writer", "tensorboard").RecordWriter
        scalars = [{"tag": key, "simple_value": value} for key, value in values.items()]
        events = [event(wall_time=time.time(), step=step, summary={"value": scalars})]
        if not self._path.exists():  # not before, so that the other ranks leave no empty files
            self._path.parent.mkdir(parents=True, exist_ok=True)
            events.insert(0, event(wall_time=time.time(), file_version="brain.Event:2"))
        with self._path.open("ab") as file:
            for each in events:
                writer(file).write(each.SerializeToString())
