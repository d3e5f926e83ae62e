"""The code of a Jupyter notebook, with its magics taken out."""

import json
import re
import textwrap

from hooklog._check import source

_RUNS_ITS_BODY = {"capture", "debug", "prun", "python", "python3", "time", "timeit"}
_CELL_MAGIC = re.compile(r"(?:[ \t]*(?:#.*)?\n)*[ \t]*%%(\w*).*")
_TIMED = re.compile(r"^([ \t]*(?:\w[\w., ]*= *)?)%time +", re.MULTILINE)
_LINE_MAGIC = re.compile(
    r"^([ \t]*)(?:(\w[\w., ]*= *)?(?:%\w|![^=])|\?|[\w.*]+\?\??[ \t]*$"
    r"|(?:% +)?(?:pip|conda|cd|ls|cat|cp|mv|rm|mkdir|run|env|load_ext|matplotlib|time) +[^ =(])"
    r"(?:.*\\\n)*.*",
    re.MULTILINE,
)


def code_cells(data: bytes) -> dict[int, str]:
    """The text of each Python cell, by its number among all cells. Raises SourceError."""
    source.check_size(len(data), source.MAX_FILE_BYTES)
    try:
        book = json.loads(data)
        language = book.get("metadata", {}).get("kernelspec", {}).get("language") or "python"
        cells = {
            number: re.sub(r"\r\n?", "\n", "".join(cell["source"]))
            for number, cell in enumerate(book["cells"], 1)
            if cell["cell_type"] == "code" and "python" in language.lower()
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        problem = f"it is not a valid nbformat 4 notebook ({type(error).__name__}: {error})"
        raise source.SourceError(problem, "Open it in Jupyter, and save it again.") from None
    source.check_size(sum(map(len, cells.values())), source.MAX_CODE_BYTES)
    return cells


def notebook_source(path: str, data: bytes) -> source.SourceFile:
    """The code cells of a notebook as one file. Raises SourceError."""
    lines: list[str] = []
    starts = []
    for number, text in code_cells(data).items():
        starts.append((len(lines) + 1, number))
        try:
            lines += _as_python(text).split("\n")
        except source.SourceError as error:
            error.cell = number
            raise
    return source.SourceFile(path, "\n".join(lines), starts)


def _as_python(cell: str) -> str:
    if magic := _CELL_MAGIC.match(cell):
        if magic[1] not in _RUNS_ITS_BODY:
            return ""
        cell = "\n" * magic[0].count("\n") + cell[magic.end() :]
    cell = _TIMED.sub(r"\1", textwrap.dedent(cell))
    try:
        source.parse(cell)
    except source.SourceError:  # only now is `%n` sure to be a magic, and no part of an expression
        cell = _LINE_MAGIC.sub(lambda it: it.expand(r"\1\2_") + "\n" * it[0].count("\n"), cell)
        source.parse(cell)
    return cell
