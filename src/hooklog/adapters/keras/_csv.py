"""Adds columns to a CSVLogger's file. By itself, it drops keys that its first epoch lacked."""

import csv
import io
import os
import shutil
from collections.abc import Set

from keras.callbacks import CSVLogger

from hooklog.integration import AdapterLogbook, printable


def add_columns(logger: CSVLogger, keys: Set[str], book: AdapterLogbook) -> None:
    """Make sure that the row that `logger` writes next has all `keys`, under the right header."""
    if logger.keys is None and logger.append_header:  # it is about to write the header itself
        return
    missing = keys - {"epoch", *(logger.keys or ())}
    if not missing:
        return
    rows = []
    if isinstance(logger.csv_file, io.TextIOBase) and os.path.isfile(logger.filename):
        with open(logger.filename, newline="") as file:
            rows = list(filter(None, csv.reader(file, delimiter=logger.sep)))
    if not rows or rows[0][0] != "epoch":
        if logger.keys is not None:
            names = printable(", ".join(sorted(missing)))
            book.warn(
                f"CSVLogger has no column for `{names}`, and its file cannot be rewritten.\n"
                "Log the key from the first epoch on, or write to a new file on a local disk."
            )
        return
    added = sorted(keys - set(rows[0]))
    header = rows[0] + added
    if added:
        path = os.path.realpath(logger.filename)
        logger.csv_file.close()
        draft = f"{path}.widened"
        with open(draft, "w", newline="") as file:
            writer = csv.writer(file, delimiter=logger.sep)
            writer.writerow(header)
            writer.writerows(row + ["NA"] * len(added) for row in rows[1:])
        shutil.copymode(path, draft)
        os.replace(draft, path)
        logger.csv_file = open(path, "a", newline="")  # noqa: SIM115 (CSVLogger closes it)
    logger.keys = header[1:]
    logger.writer = csv.DictWriter(logger.csv_file, header, delimiter=logger.sep)
