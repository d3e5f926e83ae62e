"""What the writer and the reader of a run agree on. docs/run-format.md describes it."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from hooklog.runs._errors import RunError

FORMAT = 1
MAX_LINE = 16 * 2**20
MAX_DEPTH = 32

LEVELS = ("step", "epoch", "summary")
STEPPED = ("step", "epoch", "dump")  # the sections whose values lie along the step axis
SNAPSHOT_SECTIONS = ("config", "random", "optimizers", "schedulers", "parameters", "state")

LOG_NAME = re.compile(r"rank-(0|[1-9][0-9]{0,8})\.jsonl")
FILE_NAME = re.compile(r"rank-(0|[1-9][0-9]{0,8})\.(jsonl|[0-9]{1,18}\.safetensors)")

_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False)

Array = NDArray[Any]
KeyPath = tuple[str | int, ...]


def encode(line: dict[str, Any]) -> bytes:
    """Return one line of the log, or raise RunError if it is too long."""
    data = _ENCODER.encode(line).encode()
    if len(data) >= MAX_LINE:
        raise RunError(f"keys and strings take more than {MAX_LINE >> 20} MiB. Store less text.")
    return data + b"\n"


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
