"""Reading a TOML or JSON file into plain data, within limits."""

import json
import re
from pathlib import Path
from typing import Any

import tomli

from hooklog._core.errors import RuleError

MAX_BYTES = 4 * 2**20
SUFFIXES = (".toml", ".json")


def read_document(path: Path) -> dict[str, Any]:
    """Return the top-level table of the file, or raise a RuleError."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise RuleError("the file must be TOML or JSON, and end in .toml or .json.", path)
    text = _read_text(path)
    try:
        # Unlike the standard library's copy, tomli refuses a very long dotted key at once.
        data = tomli.loads(text) if suffix == ".toml" else _load_json(text)
    except RecursionError:
        raise RuleError("it is nested too deeply. Flatten it.", path) from None
    except ValueError as error:
        raise RuleError(f"not valid {suffix[1:].upper()}: {_explain(error, text)}", path) from None
    if not isinstance(data, dict):
        raise RuleError("the top level must be an object, in curly brackets.", path)
    return data


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        why = getattr(error, "strerror", None) or error
        raise RuleError(
            f"cannot be read ({why}). Check the path and its permissions.", path
        ) from None
    if len(raw) > MAX_BYTES:
        raise RuleError(
            f"larger than {MAX_BYTES >> 20} MiB. Check that it is the right file, or split it.",
            path,
        )
    try:
        text = raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise RuleError(f"byte {error.start} is not text. Save the file as UTF-8.", path) from None
    return re.sub(r"\r\n?", "\n", text)


def _load_json(text: str) -> Any:
    def refuse_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        table: dict[str, Any] = {}
        for key, value in pairs:
            if key in table:
                raise ValueError(f"`{key}` is a duplicate key")
            table[key] = value
        return table

    return json.loads(text, object_pairs_hook=refuse_duplicates)


def _explain(error: ValueError, text: str) -> str:
    """Return a parser's error with the line that it is about, and the likely fix."""
    if not text.strip():
        return "the file is empty. Write it again."
    problem = str(error)
    if number := getattr(error, "lineno", None):
        lines = text.rstrip().split("\n")
        line = lines[min(number, len(lines)) - 1]  # the error may lie past the last line
        problem += f" in `{line.strip()[:100]}`"
    if re.search("overwrite|twice|duplicate", str(error), re.IGNORECASE):
        return f"{problem}. A name may stand only once: remove the duplicate."
    return f"{problem}. Check the quotes, commas and brackets there."
