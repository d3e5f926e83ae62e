"""A logbook's state in a checkpoint's folder. With a file for each rank, no rank waits to save."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter

from hooklog import LogbookStateError, Record
from hooklog.integration import AdapterLogbook, printable

_FORMAT = 1
_FILES = "hooklog_*_of_*.json"


class Saved(NamedTuple):
    """One rank's file. Only releases up to 0.2.0 wrote more than the state."""

    logbook: dict[str, Any]
    epoch_is_over: bool = False
    step_is_over: bool = False
    records: Sequence[Record] = ()


def write_for_rank(folder: str | Path, accelerator: Any, state: dict[str, Any]) -> None:
    """Write this rank's file, and delete those that another number of ranks left in the folder."""
    for path in Path(folder).glob(_FILES):
        if not path.name.endswith(f"_of_{accelerator.num_processes}.json"):
            path.unlink(missing_ok=True)  # another rank may have been first
    write_json(_file_of_rank(folder, accelerator), {"format": _FORMAT, "logbook": state})


def read_for_rank(folder: str | Path, accelerator: Any, book: AdapterLogbook) -> Saved | None:
    """Read this rank's file or, if the number of ranks has changed, merge those in the folder."""
    rank_file = _file_of_rank(folder, accelerator)
    if rank_file.exists():
        return read(rank_file)
    paths = sorted(Path(folder).glob(_FILES))
    if not paths:
        return None
    if not paths[0].stem.endswith(f"_of_{len(paths)}"):  # a rank did not save, and loading warns
        return read(paths[0])
    files = [read(path) for path in paths]
    return files[0]._replace(logbook=book.merge_states([saved.logbook for saved in files]))


def read(path: Path) -> Saved:
    """Read one file, or raise a `LogbookStateError` that says why that cannot be done."""
    with reading_json(path) as fields:
        if (version := fields.pop("format")) != _FORMAT:
            raise LogbookStateError(
                f"It has format {version!r:.20}, and this hooklog reads {_FORMAT}.\n"
                "Upgrade hooklog."
            )
        return TypeAdapter(Saved).validate_python(fields)


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write a file whole or not at all. Several ranks may write the same one."""
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    draft.write_text(json.dumps(content), encoding="utf-8")
    draft.replace(path)


@contextmanager
def reading_json(path: Path) -> Iterator[Any]:
    """Return a context that gives a file's content. A fault in taking it apart names the file."""
    try:
        yield json.loads(path.read_bytes())
    except OSError as error:
        problem = f"It cannot be read ({error.strerror}).\nCheck its permissions."
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        problem = "It is damaged.\nRestore it."
    except LogbookStateError as error:
        problem = str(error)
    else:
        return
    raise LogbookStateError(
        f"Cannot resume the logbook from {printable(str(path))}. {problem} "
        "To resume without its values, delete the hooklog*.json files in that folder."
    )


def _file_of_rank(folder: str | Path, accelerator: Any) -> Path:
    return Path(folder, f"hooklog_{accelerator.process_index}_of_{accelerator.num_processes}.json")
