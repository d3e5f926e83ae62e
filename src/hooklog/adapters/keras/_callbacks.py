"""What each callback does with `logs`, and the help that CSVLogger needs."""

import csv
import os
import shutil
from typing import Any

from keras import callbacks as builtin
from keras.callbacks import Callback, CSVLogger

from hooklog._core.text import printable
from hooklog._logbook.book import Logbook
from hooklog.adapters._handover import Role
from hooklog.adapters._shared import warn
from hooklog.adapters._source import Source

_READERS = (
    builtin.BackupAndRestore,  # after a backup, an epoch that was not yet logged never would be
    builtin.CSVLogger,
    builtin.History,
    builtin.ProgbarLogger,
    builtin.RemoteMonitor,
    builtin.TensorBoard,
)
_ALIASES = {"on_train_batch_end": "on_batch_end"}


def role_of(callback: Callback, hook: str, model: Any, source: Source) -> Role:
    methods = [getattr(callback, name) for name in (hook, _ALIASES.get(hook, hook))]
    usage = source.usage(*methods, model)
    ends_epoch = hook == "on_epoch_end"
    if isinstance(callback, _READERS) or isinstance(getattr(callback, "monitor", None), str):
        adds_rate = ends_epoch and isinstance(callback, builtin.ReduceLROnPlateau)
        return Role.DECIDES_AND_WRITES if usage.writes or adds_rate else Role.READS
    reads = usage.names & {"read", *map(_name_of_logs, methods)}
    if usage.writes or (ends_epoch and isinstance(callback, builtin.LearningRateScheduler)):
        return Role.WRITES_AND_PEEKS if reads else Role.WRITES
    return Role.READS if reads else Role.NEITHER


def _name_of_logs(method: Any) -> str:
    code = getattr(method, "__code__", None)
    return code.co_varnames[code.co_argcount - 1] if code and code.co_argcount else "logs"


def widen(logger: CSVLogger, logs: dict[str, Any], book: Logbook) -> None:
    """Give the file a column for each key. CSVLogger keeps to those of its first epoch."""
    if logger.keys is None and logger.append_header:
        return
    if logger.keys is not None and logs.keys() <= {"epoch", *logger.keys}:
        return
    path = os.path.realpath(logger.filename)
    rows = []
    if os.path.isfile(path):
        with open(path, newline="") as file:
            rows = [row for row in csv.reader(file, delimiter=logger.sep) if row]
    if not rows or rows[0][0] != "epoch":
        if logger.keys is not None:
            missing = printable(", ".join(sorted(logs.keys() - logger.keys)))
            warn(book, f"CSVLogger has no column for `{missing}`, and its file cannot be widened.")
        return
    added = sorted(logs.keys() - rows[0])
    if added:
        logger.csv_file.close()
        with open(draft := f"{path}.widened", "w", newline="") as file:
            writer = csv.writer(file, delimiter=logger.sep)
            writer.writerow(rows[0] + added)
            writer.writerows(row + ["NA"] * len(added) for row in rows[1:])
        shutil.copymode(path, draft)
        os.replace(draft, path)
        logger.csv_file = open(path, "a", newline="")  # noqa: SIM115 (CSVLogger closes it)
    logger.keys = rows[0][1:] + added
    logger.writer = csv.DictWriter(logger.csv_file, rows[0] + added, delimiter=logger.sep)
