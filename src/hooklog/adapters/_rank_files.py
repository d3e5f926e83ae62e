"""A logbook's state in a checkpoint folder of Accelerate or Transformers, a file for each rank.

Writing one needs no collective, so any rank may save at any time.
"""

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
    """A state, whether its open epoch and step are complete, and records to deliver on resuming."""

    logbook: dict[str, Any]
    epoch_is_over: bool = False
    step_is_over: bool = False
    records: Sequence[Record] = ()


def own_file(folder: str | Path, accelerator: Any) -> Path:
    """Return the path of this rank's file."""
    name = f"hooklog_{accelerator.process_index}_of_{accelerator.num_processes}.json"
    return Path(folder, name).absolute()


def remove_old(own: Path) -> None:
    """Delete this rank's file, and those that another number of ranks left in the folder."""
    of_these_ranks = own.name[own.name.index("_of_") :]
    for path in own.parent.glob(_FILES):
        if path == own or not path.name.endswith(of_these_ranks):
            path.unlink(missing_ok=True)  # another rank may have been first


def write(path: Path, saved: Saved) -> None:
    """Write a file whole or not at all, since its checkpoint may be complete without it."""
    draft = path.with_suffix(".tmp")
    draft.write_text(json.dumps({"format": _FORMAT, **saved._asdict()}), encoding="utf-8")
    draft.replace(path)


def read_for_rank(own: Path, book: AdapterLogbook) -> Saved | None:
    """Read this rank's file or, if the number of ranks has changed, merge those beside it."""
    if own.exists():
        return read(own)
    ranks = [read(path) for path in sorted(own.parent.glob(_FILES))]
    if not ranks:
        return None
    return ranks[0]._replace(logbook=book.merge_states([saved.logbook for saved in ranks]))


def read(path: Path) -> Saved:
    """Read one file, or raise a `LogbookStateError` that says why that cannot be done."""
    try:
        fields = json.loads(path.read_bytes())
        if (version := fields.pop("format")) == _FORMAT:
            return TypeAdapter(Saved).validate_python(fields)
        problem = f"it has format {version!r:.20}, and this hooklog reads {_FORMAT}"
        fix = "Upgrade hooklog"
    except OSError as error:
        problem, fix = f"it cannot be read ({error.strerror})", "Check its permissions"
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        problem, fix = "it is damaged", "Restore the file"
    raise LogbookStateError(
        printable(f"Cannot resume the logbook from {path}: {problem}.")
        + f"\n{fix}, or remove the checkpoint's hooklog_*.json files to resume without its values."
    )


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
