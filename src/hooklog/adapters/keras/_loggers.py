"""Giving Keras's own loggers the keys that callbacks after them add to `logs`."""

import csv
import io
import os
import shutil
from collections.abc import Callable
from typing import Any

from keras.callbacks import Callback, CSVLogger, History, ProgbarLogger, RemoteMonitor, TensorBoard

from hooklog.adapters.keras import _internals
from hooklog.integration import AdapterLogbook, printable

Logs = dict[str, Any]
_WRITE_ONLY = (ProgbarLogger, RemoteMonitor)
LOGGERS = (CSVLogger, History, TensorBoard, *_WRITE_ONLY)


def run_logger(
    logger: Callback, hook: str, args: tuple[int, ...], logs: Logs, book: AdapterLogbook
) -> Callable[[Logs], None]:
    """Call `logger` in its place, where later callbacks may count on what it has written.

    Returns:
        A function to call when the event ends, with the values that have come since.
    """
    call = getattr(logger, hook)
    is_csv = isinstance(logger, CSVLogger) and hook == "on_epoch_end"
    seen, start = dict(logs), None

    def write(values: Logs) -> None:
        nonlocal start
        if is_csv:
            _add_columns(logger, values, book)
            start = logger.csv_file.tell() if _can_rewrite(logger) else None
        call(*args, values)

    def amend(late: Logs) -> None:
        if not late:
            return
        if isinstance(logger, History) and hook == "on_epoch_end":
            _amend_history(logger.history, seen, late)
        elif isinstance(logger, TensorBoard):
            # TensorBoard has written the learning rate of its own accord.
            late = {key: it for key, it in late.items() if not key.startswith("learning_rate")}
            getattr(TensorBoard, hook)(_internals.scalars_only(logger), *args, late)
        elif start is not None and _internals.is_stock(call):
            _truncate(logger, start)
            write(seen | late)

    # What these send cannot be amended, and no callback can read it back, so they write last.
    is_final = not _can_rewrite(logger) if is_csv else isinstance(logger, _WRITE_ONLY)
    if is_final and _internals.is_stock(call):
        return lambda late: write(seen | late)
    write(logs)
    seen = dict(logs)
    return amend


def _amend_history(history: dict[str, list[Any]], seen: Logs, late: Logs) -> None:
    for key, value in late.items():
        if key in seen:
            history[key][-1] = value
        else:
            history.setdefault(key, []).append(value)


def _can_rewrite(logger: CSVLogger) -> bool:
    return isinstance(logger.csv_file, io.TextIOBase) and os.path.isfile(logger.filename)


def _truncate(logger: CSVLogger, size: int) -> None:
    logger.csv_file.seek(size)
    logger.csv_file.truncate()
    if size == 0:
        logger.keys = logger.writer = None  # so that it writes a header again


def _add_columns(logger: CSVLogger, logs: Logs, book: AdapterLogbook) -> None:
    """Give the file a column for each key. CSVLogger keeps to those of its first epoch."""
    is_new = logger.keys is None and logger.append_header
    if is_new or (logger.keys is not None and logs.keys() <= {"epoch", *logger.keys}):
        return
    rows = _read_rows(logger)
    if rows and rows[0][0] == "epoch":
        _rewrite(logger, rows, sorted(logs.keys() - rows[0]))
    elif logger.keys is not None:
        missing = printable(", ".join(sorted(logs.keys() - logger.keys)))
        book.warn(
            f"CSVLogger has no column for `{missing}`, and its file cannot be rewritten.\n"
            "Log the key from the first epoch on, or write to a new file on a local disk."
        )


def _read_rows(logger: CSVLogger) -> list[list[str]]:
    if not _can_rewrite(logger):
        return []
    with open(logger.filename, newline="") as file:
        return [row for row in csv.reader(file, delimiter=logger.sep) if row]


def _rewrite(logger: CSVLogger, rows: list[list[str]], added: list[str]) -> None:
    header = rows[0] + added
    if added:
        path = os.path.realpath(logger.filename)
        logger.csv_file.close()
        with open(draft := f"{path}.widened", "w", newline="") as file:
            writer = csv.writer(file, delimiter=logger.sep)
            writer.writerow(header)
            writer.writerows(row + ["NA"] * len(added) for row in rows[1:])
        shutil.copymode(path, draft)
        os.replace(draft, path)
        logger.csv_file = open(path, "a", newline="")  # noqa: SIM115 (CSVLogger closes it)
    logger.keys = header[1:]
    logger.writer = csv.DictWriter(logger.csv_file, header, delimiter=logger.sep)
