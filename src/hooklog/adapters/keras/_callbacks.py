"""What each callback does with `logs`, and the help that CSVLogger needs."""

import csv
import os
import re
import shutil
from collections.abc import Collection
from typing import Any

from keras import callbacks as builtin
from keras.callbacks import Callback, CSVLogger

from hooklog._core.text import printable
from hooklog._logbook.book import Logbook
from hooklog.adapters._handover import Order, Role, role_without_writes
from hooklog.adapters._shared import warn
from hooklog.adapters._source import Source
from hooklog.adapters.keras import _internals

_LOGGERS = (
    builtin.BackupAndRestore,  # after a backup, an epoch that was not yet logged never would be
    builtin.CSVLogger,
    builtin.History,
    builtin.ProgbarLogger,
    builtin.RemoteMonitor,
    builtin.TensorBoard,
)
_ALIASES = {"on_train_batch_end": "on_batch_end"}
_ADD_THE_RATE = (builtin.LearningRateScheduler, builtin.ReduceLROnPlateau)
_DECISIONS = ("on_epoch_end", "get_monitor_value", "_save_model", "_should_save_model")


def order_of(
    callbacks: list[Callback], hook: str, logs: Collection[str], model: Any, source: Source
) -> Order[Callback]:
    """`logs` are the keys that are there before any callback has run."""
    names = (hook, _ALIASES.get(hook, hook))
    methods = {id(it): [getattr(it, name) for name in names] for it in callbacks}
    usages = {key: source.usage(*roots, model) for key, roots in methods.items()}
    validates = _internals.will_validate()
    written = {key for usage in usages.values() for key in usage.stored | usage.logged}
    settled = {*logs, *(f"val_{key}" for key in logs if validates)} - written

    def role(callback: Callback) -> Role:
        usage = usages[id(callback)]
        writes = usage.writes or (hook == "on_epoch_end" and adds_rate(callback))
        reads = usage.names & {"read", *map(_name_of_logs, methods[id(callback)])}
        if _is_keras_monitor(callback) and _needs(callback) <= settled:
            return Role.WRITES if writes else Role.FOLLOWS
        if isinstance(callback, _LOGGERS) and not writes:
            return Role.LOGS
        if isinstance(callback, _LOGGERS) or isinstance(getattr(callback, "monitor", None), str):
            return Role.READS_AND_WRITES if writes else Role.READS
        if writes:
            return Role.WRITES_AND_PEEKS if reads else Role.WRITES
        return role_without_writes(usage, reads, usage.unsure)

    return Order(callbacks, role)


def adds_rate(callback: Callback) -> bool:
    return isinstance(callback, _ADD_THE_RATE)


def decides(callback: Callback) -> bool:
    """Whether it can do nothing without the key in its `monitor`."""
    watches = isinstance(callback, builtin.EarlyStopping | builtin.ReduceLROnPlateau)
    return (watches or getattr(callback, "save_best_only", False)) and _is_keras_monitor(callback)


def is_keras(method: Any) -> bool:
    return str(getattr(method, "__module__", "")).startswith("keras.")


def _is_keras_monitor(callback: Callback) -> bool:
    """A subclass that decides in its own way may give `monitor` another meaning."""
    methods = (getattr(callback, name) for name in _DECISIONS if hasattr(callback, name))
    return isinstance(getattr(callback, "monitor", None), str) and all(map(is_keras, methods))


def _needs(monitor: Callback) -> set[str]:
    in_file_name = set(re.findall(r"\{(\w+)", str(getattr(monitor, "filepath", ""))))
    return (in_file_name - {"epoch", "batch"}) | ({monitor.monitor} if decides(monitor) else set())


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
