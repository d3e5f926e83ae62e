"""What the writer and the reader of a run agree on. docs/run-format.md describes it."""

import json
import re
import zlib
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from pydantic_core import from_json, to_json

from hooklog.runs._errors import RunError

FORMAT = 1
MAX_LINE = 16 * 2**20
MAX_DEPTH = 32

LEVELS = ("step", "epoch", "summary")
STEPPED = ("step", "epoch", "dump")  # the sections whose values lie along the step axis
SNAPSHOT_SECTIONS = ("config", "random", "optimizers", "schedulers", "parameters", "state")

LOG_NAME = re.compile(r"rank-(0|[1-9][0-9]{0,8})\.jsonl")
ARRAYS_NAME = re.compile(r"rank-([0-9]{1,9})\.[0-9]{1,18}\.safetensors")

Array = NDArray[Any]
KeyPath = tuple[str | int, ...]


def encode(line: dict[str, Any]) -> bytes:
    """Return a line of the log. pydantic is several times faster than json, but cannot escape."""
    try:
        data = to_json(line, inf_nan_mode="constants")
    except ValueError:  # a lone surrogate, as in a file name that is not UTF-8
        data = b""
    if not (data and data.isascii()):
        data = json.dumps(line, separators=(",", ":")).encode()
    if len(data) >= MAX_LINE:
        raise RunError(f"keys and strings take more than {MAX_LINE >> 20} MiB. Store less text.")
    return data + b"\n"


def decode(data: bytes) -> Any:
    """The reverse of `encode`. Only json reads lone surrogates."""
    return json.loads(data) if b"\\ud" in data else from_json(data)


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
