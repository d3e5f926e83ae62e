"""The monitors and the classes that a YAML file names, as Hydra and LightningCLI write them.

The file is only composed into nodes, so no tag is constructed and nothing is imported.
"""

import json
import os
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from hooklog._check.evaluator.values import UNKNOWN, Value
from hooklog._check.finding import Skip
from hooklog._check.frameworks import LIGHTNING
from hooklog._check.place import Place, Step
from hooklog._check.readers.monitors import (
    SETTING,
    Options,
    Site,
    as_tentative,
    monitor_class,
    site_of,
)
from hooklog._check.readers.usage import REPEATS_A_MONITOR
from hooklog._check.source import SourceError, check_size

MAX_YAML_BYTES = 2**20

_CLASS_KEYS = ("_target_", "class_path", "target")
_ARGUMENT_KEYS = ("init_args", "dict_kwargs", "params")
_MODEL_KEYS = ("model", "models", "module", "lightning_module", "system", "task")
_PLAIN = {"true": True, "false": False, "null": None, "~": None, "": None, "none": None}

_Work = tuple[Any, tuple[str, ...], str | None]  # a node, with the `keys` and `cls` of its block


class Scalar(NamedTuple):
    """A string as it is written, with its position. Counts start at 0."""

    text: str
    line: int
    column: int
    end_line: int
    end_column: int


class Block(NamedTuple):
    """The scalar entries of one mapping. A sequence's are named by their index."""

    keys: tuple[str, ...]  # the last two that lead to it; at the top, its folder's name
    entries: dict[str, Scalar]
    cls: str | None  # the dotted name of the class whose arguments these are


class ConfigFile:
    """One YAML file. It is parsed when `blocks` is first needed."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path, self._size = path, len(data)
        self.text = data.decode(json.detect_encoding(data), errors="replace")
        self.error: SourceError | None = None

    @cached_property
    def blocks(self) -> list[Block]:
        """All mappings and sequences. There are none if it cannot be parsed: see `error`."""
        try:
            check_size(self._size, MAX_YAML_BYTES)
            return list(_blocks(self.text, self.path))
        except SourceError as error:
            self.error = error
            return []

    @cached_property
    def _lines(self) -> list[str]:
        return re.split("\r\n|[\r\n\x85\u2028\u2029]", self.text)  # as YAML counts them

    def sites(self, overridden: Collection[str]) -> list[Site | Skip]:
        """The monitors, and the other settings that are named like one.

        A monitor that stands under one of the `overridden` keys is only a default.
        """
        return [
            as_tentative(site) if block.keys[-1] in overridden else site
            for block in self._blocks_with("(?i)monitor")
            for site in self._sites_in(block)
        ]

    def overrides(self) -> list[str]:
        """The keys under which it sets the monitor of a class that another file must name."""
        blocks = self._blocks_with("monitor")
        return [it.keys[-1] for it in blocks if "monitor" in it.entries and it.cls is None]

    def _blocks_with(self, pattern: str) -> list[Block]:
        return self.blocks if re.search(pattern, self.text) else []

    def _sites_in(self, block: Block) -> list[Site | Skip]:
        package, _, owner = (block.cls or "").rpartition(".")
        # LightningCLI also takes the bare name of a class.
        framework = monitor_class(f"{package or LIGHTNING.preset}.{owner}")
        if framework and "monitor" in block.entries:
            options: Options = {key: _value(it.text) for key, it in block.entries.items()}
            return site_of(framework, owner, options, self._step(block.entries["monitor"]))
        return [
            Site("This setting", scalar.text, self._step(scalar), tentative=True)
            for key, scalar in block.entries.items()
            if SETTING.fullmatch(key) and type(_value(scalar.text)) is str
        ]

    def _step(self, scalar: Scalar) -> Step:
        place = Place(self.path, scalar.line + 1, scalar.column + 1, text=self._lines[scalar.line])
        return Step("monitor", place, scalar.end_line + 1)

    def comments(self) -> Iterator[tuple[Place, str]]:
        """What follows the value of each setting that may be a monitor, on its line."""
        for block in self._blocks_with("hooklog"):
            for key, scalar in block.entries.items():
                if SETTING.fullmatch(key) and scalar.end_line < len(self._lines):
                    line = self._lines[scalar.end_line]
                    column = line.find("#", scalar.end_column) + 1
                    yield (
                        Place(self.path, scalar.end_line + 1, column, text=line),
                        line[scalar.end_column :],
                    )

    def classes(self) -> list[str]:
        """The dotted names of the classes that it gives as a model or as a callback."""
        return [
            block.cls
            for block in self._blocks_with("|".join(_CLASS_KEYS))
            if block.cls and (block.keys[-1] in _MODEL_KEYS or "callbacks" in block.keys)
        ]

    def strings(self, pattern: str) -> Iterator[str]:
        """Its keys and values, but for those of monitors, if its text matches a regex."""
        for block in self._blocks_with(pattern):
            yield from block.keys
            for key, scalar in block.entries.items():
                yield from () if REPEATS_A_MONITOR.search(key) else (key, scalar.text)


def _value(text: str) -> Value:
    if "${" in text or text == "???":  # Hydra fills these in
        return UNKNOWN
    return int(text) if re.fullmatch(r"-?[0-9]{1,9}", text) else _PLAIN.get(text.lower(), text)


def _blocks(text: str, path: str) -> Iterator[Block]:
    import yaml  # most projects have no YAML that needs parsing

    try:
        documents = list(yaml.compose_all(text, yaml.SafeLoader))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        problem = getattr(error, "problem", None) or type(error).__name__
        line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
        raise SourceError(f"it is not valid YAML ({problem})", "", line) from None
    # Hydra puts a file's content under the name of its folder.
    top = (os.path.basename(os.path.dirname(path)),)
    work: list[_Work] = [
        (node, top, None) for node in documents if isinstance(node, yaml.CollectionNode)
    ]
    seen = set()  # an alias is the very node of its anchor
    for node, keys, outer_class in work:  # grows while it is read
        if id(node) not in seen:
            seen.add(id(node))
            block, inner = _split(node, keys, outer_class)
            yield block
            work += inner


def _split(node: Any, keys: tuple[str, ...], cls: str | None) -> tuple[Block, list[_Work]]:
    """The block of a mapping or a sequence, and the collections in it."""
    items = _items(node)
    entries = {key: _scalar(value) for key, value in items if value.id == "scalar"}
    cls = next((entries[key].text for key in _CLASS_KEYS if key in entries), cls)
    inner: list[_Work] = [
        (value, (keys[-1], key), cls if key in _ARGUMENT_KEYS else None)
        for key, value in items
        if value.id != "scalar"
    ]
    return Block(keys, entries, cls), inner


def _items(node: Any) -> list[tuple[str, Any]]:
    if node.id == "mapping":
        return [(key.value, value) for key, value in node.value if key.id == "scalar"]
    return [(str(index), value) for index, value in enumerate(node.value)]


def _scalar(node: Any) -> Scalar:
    start, end = node.start_mark, node.end_mark
    return Scalar(node.value, start.line, start.column, end.line, end.column)
