"""The code of a Jupyter notebook, with its magics taken out."""

import json
import re
import textwrap

from hooklog._check.source import (
    MAX_CODE_BYTES,
    MAX_FILE_BYTES,
    SourceError,
    SourceFile,
    check_size,
    parse,
)

_RUNS_ITS_BODY = {"capture", "debug", "prun", "python", "python3", "time", "timeit"}
_MAGIC = re.compile(
    r"[ \t]*(?:[%!?]|[\w.*]+\?\??[ \t]*$"
    r"|(?:pip|conda|cd|ls|cat|cp|mv|rm|mkdir|run|env|load_ext|matplotlib|time) +[^ =(])"
)
_CAPTURE = re.compile(r"([ \t]*\w[\w., ]*=) *[%!]")
_TIMED = re.compile(r"^([ \t]*(?:\w[\w., ]*= *)?)%time +", re.MULTILINE)
_MAX_RETRIES = 20


def code_cells(data: bytes) -> dict[int, str]:
    """The text of each Python cell, by its number among all cells. Raises SourceError."""
    check_size(len(data), MAX_FILE_BYTES)
    try:
        book = json.loads(data)
        metadata = book.get("metadata", {})
        language = metadata.get("kernelspec", {}).get("language") or "python"
        cells = {
            number: re.sub(r"\r\n?", "\n", "".join(cell["source"]))
            for number, cell in enumerate(book["cells"], 1)
            if cell["cell_type"] == "code" and "python" in language.lower()
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        problem = f"it is not a valid nbformat 4 notebook ({type(error).__name__}: {error})"
        raise SourceError(problem, "Open it in Jupyter, and save it again.") from None
    check_size(sum(map(len, cells.values())), MAX_CODE_BYTES)
    return cells


def notebook_source(path: str, data: bytes) -> SourceFile:
    """The code cells of a notebook as one file. Raises SourceError."""
    lines: list[str] = []
    starts = []
    for number, text in code_cells(data).items():
        starts.append((len(lines) + 1, number))
        lines += _without_magics(text, number)
    return SourceFile(path, "\n".join(lines), starts)


def _without_magics(text: str, number: int) -> list[str]:
    magic = re.match(r"(?:[ \t]*(?:#.*)?\n)*[ \t]*%%(\w*).*", text)
    if magic:
        if magic[1] not in _RUNS_ITS_BODY:
            return []
        text = "\n" * magic[0].count("\n") + text[magic.end() :]
    lines = _TIMED.sub(r"\1", textwrap.dedent(text)).split("\n")
    # A line is a magic only if Python refuses it: `% 2` may as well continue an expression.
    retries = 0
    while True:
        try:
            parse("\n".join(lines))
        except SourceError as error:
            retries += 1
            at_error = retries < _MAX_RETRIES and _blank(lines, error.line - 1)
            if not at_error and not sum(_blank(lines, row) for row in range(len(lines))):
                raise SourceError(error.problem, error.fix, error.line, number) from None
        else:
            return lines


def _blank(lines: list[str], row: int) -> bool:
    """Turn the magic in this row into Python. False if there is none."""
    line = lines[row] if row < len(lines) else ""
    capture = _CAPTURE.match(line)
    if not capture and not _MAGIC.match(line):
        return False
    lines[row] = f"{capture[1]} _" if capture else line[: len(line) - len(line.lstrip())] + "pass"
    while line.endswith("\\") and row + 1 < len(lines):
        row += 1
        line, lines[row] = lines[row], ""
    return True
