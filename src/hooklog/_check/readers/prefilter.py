"""Which files are worth parsing. Searching bytes is a hundred times cheaper than parsing them.

The text only rules files out. What a file means is always read from its syntax tree.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from hooklog._check.evaluator.summary import NOT_MATH
from hooklog._check.frameworks import LOGBOOK, MONITOR_WORDS, PACKAGES
from hooklog._check.readers.notebook import code_cells
from hooklog._check.readers.program import Program
from hooklog._check.source import MAX_CODE_BYTES, SourceFile, read_bytes

_PACKAGE = rf"(?:{'|'.join(PACKAGES)})\b".encode()
_IMPORTS = (
    re.compile(rb"from +" + _PACKAGE),
    re.compile(rb"import +(?:[\w., ]{0,500}, *)?" + _PACKAGE),
)
_BASE_WORDS = b"LightningModule", b"LightningDataModule", b"BoringModel", b"allback", b"Trainer"
_BASES = re.compile(rb"class +\w+ *(?:\[[^\]]{0,500}\])? *\(([^)]{1,2000})")
# Searched one by one, since `re` is fast only after a literal start. A NUL hides what a file holds.
_SIGNS = (r"def +(?:on_|\w+_step\b)", r"""onitor[\w-]*["'\] ]*[=:,]""", "ONITOR", "hooklog", r"\0")


def code_in(path: str) -> bytes:
    """The code of a Python file or a notebook, to search in. Raises SourceError."""
    data = read_bytes(path)
    if path.lower().endswith(".ipynb"):
        return "\n".join(code_cells(data).values()).encode(errors="replace")
    return data[: MAX_CODE_BYTES + 1]


class Prefilter:
    """Chooses among a project's Python files, of which `contents` has the bytes by path."""

    def __init__(self, program: Program, contents: dict[str, bytes]) -> None:
        self._program, self.contents = program, contents
        self._subclassing: dict[bytes, list[str]] = defaultdict(list)
        for path, data in contents.items():
            for name in set(re.findall(rb"\w+", b" ".join(_BASES.findall(data)))):
                self._subclassing[name].append(path)

    def first_round(self) -> list[str]:
        """The files that may log, monitor, or define a hook or a subclass of a framework's."""
        settings = self._program.settings
        signs = [*_SIGNS, *(rf"{word}\W" for word in MONITOR_WORDS)]
        signs += [rf"\.(?:{'|'.join(map(re.escape, {*LOGBOOK.log, settings.log}))}){NOT_MATH}"]
        signs.append(r"\.monitor\(")
        if any(b"hooklog" in data for data in self.contents.values()):
            signs.append(r"\.(?:register|derive|steps|timer)\(")
        regexes = [re.compile(sign.encode()) for sign in signs]
        found = []
        for path, data in self.contents.items():
            has_sign = len(data) > MAX_CODE_BYTES or any(it.search(data) for it in regexes)
            if has_sign or _may_subclass_a_framework(data):
                found.append(path)
        named = (*settings.bases, *settings.callbacks)
        return found + self.subclassing(re.split("[.:]", name)[-1] for name in named)

    def subclassing(self, names: Iterable[str]) -> list[str]:
        """The files that may derive a class from one of these, each name's only once."""
        return [path for name in names for path in self._subclassing.pop(name.encode(), ())]

    def search(self, *patterns: str) -> Iterator[SourceFile]:
        """The files whose text matches all of some regexes. Those already parsed come first."""
        regexes = [re.compile(pattern.encode(errors="replace")) for pattern in patterns]
        for path in sorted(self.contents, key=lambda path: path not in self._program.files):
            matches = all(regex.search(self.contents[path]) for regex in regexes)
            if matches and (scope := self._program.load(path)):
                yield scope.source


def _may_subclass_a_framework(data: bytes) -> bool:
    if not _BASES.search(data) or not any(word in data for word in _BASE_WORDS):
        return False
    return any(pattern.search(data) for pattern in _IMPORTS)
