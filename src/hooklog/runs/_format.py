"""What the writer and the reader of a run agree on. docs/run-format.md describes it."""

import re
import zlib
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

FORMAT = 1
MAX_LINE = 16 * 2**20

LEVELS = ("step", "epoch", "summary")
STEPPED = ("step", "epoch", "dump")  # the sections whose values lie along the step axis
SNAPSHOT_SECTIONS = ("config", "random", "optimizers", "schedulers", "parameters", "state")

FILE_NAME = re.compile(
    r"rank-(?P<rank>0|[1-9][0-9]{0,8})\.((?P<log>jsonl)|[0-9]{1,18}\.safetensors)"
)

Array = NDArray[Any]
KeyPath = tuple[str | int, ...]


def key_of(path: KeyPath) -> str:
    """Return a path as people write it: `model.layers[0].width`."""
    steps = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return "".join(steps).removeprefix(".")


def checksum(log: Path, length: int) -> int:
    """Return the CRC-32 of a log's first bytes, without carriage returns, which git may add."""
    crc = 0
    with log.open("rb") as file:
        while block := file.read(min(length, 2**20)):
            crc = zlib.crc32(block.replace(b"\r", b""), crc)
            length -= len(block)
    return crc
