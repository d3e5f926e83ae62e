"""A logbook's state in a checkpoint folder of Accelerate or Transformers, a file for each rank.

Writing one needs no collective, so any rank may save at any time.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from hooklog import LogbookStateError
from hooklog.integration import AdapterLogbook, printable

_FORMAT = 1
_FILES = "hooklog_*_of_*.json"


class Saved(NamedTuple):
    """A state, and whether a resumed loop goes on after the epoch and the step that are open."""

    logbook: dict[str, Any]
    epoch_is_over: bool = False
    step_is_over: bool = False


def own_file(folder: str | Path, accelerator: Any) -> Path:
    """Return the path of this rank's file."""
    return Path(folder, f"hooklog_{accelerator.process_index}_of_{accelerator.num_processes}.json")


def write(path: Path, saved: Saved) -> None:
    """Write one rank's file, and delete those that another number of ranks left in the folder."""
    of_these_ranks = path.name[path.name.index("_of_") :]
    for other in path.parent.glob(_FILES):
        if not other.name.endswith(of_these_ranks):
            other.unlink(missing_ok=True)  # another rank may have been first
    path.write_text(json.dumps({"format": _FORMAT, **saved._asdict()}), encoding="utf-8")


def read(own: Path, book: AdapterLogbook) -> Saved | None:
    """Read this rank's file or, if the number of ranks has changed, merge those beside it."""
    if own.exists():
        return _read_one(own)
    ranks = [_read_one(path) for path in sorted(own.parent.glob(_FILES))]
    if not ranks:
        return None
    return ranks[0]._replace(logbook=book.merge_states([saved.logbook for saved in ranks]))


def _read_one(path: Path) -> Saved:
    fix = "Restore the file"
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] == _FORMAT:
            return Saved(saved["logbook"], saved["epoch_is_over"], saved.get("step_is_over", False))
        problem = f"it has format {saved['format']!r:.20}, and this hooklog reads {_FORMAT}"
        fix = "Upgrade hooklog"
    except OSError as error:
        problem, fix = f"it cannot be read ({error.strerror})", "Check its permissions"
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        problem = f"it is damaged ({type(error).__name__}: {error})"
    raise LogbookStateError(
        printable(f"Cannot resume the logbook from {path}: {problem}.")
        + f"\n{fix}, or remove the checkpoint's hooklog_*.json files to resume without its values."
    )
