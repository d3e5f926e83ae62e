"""Which files are worth parsing. Searching bytes is a hundred times cheaper than parsing them.

The text only rules files out. What a file means is always read from its syntax tree.
"""

import re
from collections.abc import Iterable, Iterator

from hooklog._check.frameworks import FRAMEWORKS, LOGBOOK
from hooklog._check.readers.program import Program
from hooklog._check.source import MAX_CODE_BYTES, SourceFile

_PACKAGES = "|".join(package for framework in FRAMEWORKS for package in framework.packages)
_IMPORT = re.compile(rf"(?:from|import|,) +(?:{_PACKAGES})\b".encode())
# Each of these starts with a literal, which is what makes `re` fast.
_HOOK = re.compile(rb"def +(?:on_|\w+_step\b)")
_BASES = re.compile(rb"class +\w+ *(?:\[[^\]]{0,500}\])? *\(([^)]{1,2000})")
_ALIAS = re.compile(rb"import +(\([^)]{0,4000}|.*)")
_WORD = re.compile(rb"\w+")
_MARKS = (b"hooklog", b"ONITOR", b"EarlyStopping", b"Checkpoint(", b"metric_for_best_model")
_MONITOR = re.compile(rb"""onitor[\w-]*["']?\s*[=:,]""")
_UTF16 = (b"\xff\xfe", b"\xfe\xff")  # which hides what a file holds


class Prefilter:
    """The bytes of a project's Python files, by path."""

    def __init__(self, program: Program, contents: dict[str, bytes]) -> None:
        self._program, self._contents = program, contents
        names = "|".join(map(re.escape, {*LOGBOOK.log, program.settings.log}))
        self._log_call = re.compile(
            rf"\.(?:{names})\b(?<!torch\.log)(?<!np\.log)(?<!math\.log)(?!\(\))".encode()
        )
        self._heirs: dict[bytes, list[str]] = {}
        self._with_bases: set[str] = set()
        for path, data in contents.items():
            if bases := set(_WORD.findall(b" ".join(_BASES.findall(data)))):
                self._with_bases.add(path)
                renamed = [names for names in _ALIAS.findall(data) if b" as " in names]
                for name in bases.union(_WORD.findall(b" ".join(renamed))):
                    self._heirs.setdefault(name, []).append(path)

    def first_round(self) -> list[str]:
        """The files that may log, monitor, or define a hook or a subclass of a framework's."""
        settings = self._program.settings
        named = [re.split("[.:]", name)[-1] for name in (*settings.bases, *settings.callbacks)]
        found = [path for path, data in self._contents.items() if self._may_matter(path, data)]
        if any(b"hooklog" in self._contents[path] for path in found):
            found += [path for path, data in self._contents.items() if b".register(" in data]
        return found + self.heirs(named)

    def _may_matter(self, path: str, data: bytes) -> bool:
        if len(data) > MAX_CODE_BYTES or data.startswith(_UTF16):
            return True
        if (
            self._log_call.search(data)
            or _MONITOR.search(data)
            or any(mark in data for mark in _MARKS)
        ):
            return True
        return bool(_HOOK.search(data) or (path in self._with_bases and _IMPORT.search(data)))

    def heirs(self, names: Iterable[str]) -> list[str]:
        """The files that may derive a class from one of these, each name's only once."""
        return [path for name in names for path in self._heirs.pop(name.encode(), ())]

    def search(self, pattern: str) -> Iterator[SourceFile]:
        """The files whose text matches a regex, parsed. Those already parsed come first."""
        regex = re.compile(pattern.encode(errors="replace"))
        for path in sorted(self._contents, key=lambda path: path not in self._program.files):
            if regex.search(self._contents[path]) and (scope := self._program.load(path)):
                yield scope.source

    def words(self) -> set[str]:
        """Each run of letters in any file, in lower case."""
        runs = {
            it for data in self._contents.values() for it in re.findall(rb"[a-z]+", data.lower())
        }
        return {run.decode() for run in runs}
