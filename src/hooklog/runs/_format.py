"""What the writer and the reader of a run agree on. docs/run-format.md describes it."""

import re
import zlib
from pathlib import Path

FORMAT = 1
MAX_LINE = 16 * 2**20
MAX_DEPTH = 32

LEVELS = ("step", "epoch", "summary")
STEPPED = ("step", "epoch", "dump")  # the sections whose values lie along the step axis
SNAPSHOT_SECTIONS = ("config", "random", "optimizers", "schedulers", "parameters", "state")

LOG_NAME = re.compile(r"rank-(0|[1-9][0-9]{0,8})\.jsonl")
ARRAYS_NAME = re.compile(r"rank-([0-9]{1,9})\.[0-9]{1,18}\.safetensors")

KeyPath = tuple[str | int, ...]


def log_name(rank: int) -> str:
    return f"rank-{rank}.jsonl"


def arrays_name(rank: int, number: int) -> str:
    return f"rank-{rank}.{number:06}.safetensors"


def key_of(path: KeyPath) -> str:
    """A path as people write it: `model.layers[0].width`."""
    steps = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in path)
    return "".join(steps).removeprefix(".")


def checksum(log: Path, length: int) -> int:
    """The CRC-32 of a log's first bytes, without the carriage returns that git may have added."""
    crc = 0
    with log.open("rb") as file:
        while block := file.read(min(length, 2**20)):
            crc = zlib.crc32(block.replace(b"\r", b""), crc)
            length -= len(block)
    return crc
