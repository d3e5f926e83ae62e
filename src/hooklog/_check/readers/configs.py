"""The monitors and the classes that a YAML file names, as Hydra and LightningCLI write them.

The file is only composed into nodes, so no tag is constructed and nothing is imported.
"""

import json
import os
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import yaml

from hooklog._check.evaluator.values import UNKNOWN, External, Value
from hooklog._check.finding import Link, Place, Skip
from hooklog._check.readers.monitors import (
    SETTING,
    MonitorOrSkip,
    Signs,
    is_monitor_class,
    monitor_of,
    not_checked,
    setting,
    unknown_key,
)

MAX_YAML_BYTES = 2**20

_CLASS_KEYS = ("_target_", "class_path", "target")
_ARGUMENT_KEYS = ("init_args", "dict_kwargs", "params")
_MODEL_KEYS = ("model", "models", "module", "lightning_module", "system", "task")
_PLAIN = {"true": True, "false": False, "null": None, "~": None, "": None, "none": None}


class _Composer(yaml.composer.Composer, yaml.resolver.BaseResolver):
    """libyaml's fast parser under Python's composer, since its own crashes on deep nesting."""

    def __init__(self, text: str) -> None:
        yaml.composer.Composer.__init__(self)
        yaml.resolver.BaseResolver.__init__(self)
        parser = yaml.CBaseLoader(text) if yaml.__with_libyaml__ else yaml.BaseLoader(text)
        self.check_event, self.peek_event = parser.check_event, parser.peek_event
        self.get_event, self.dispose = parser.get_event, parser.dispose


class Block(NamedTuple):
    """The scalar entries of one mapping. A sequence's are named by their index."""

    keys: tuple[str, ...]  # the last two that lead to it; at the top, its folder's name
    entries: dict[str, Any]  # YAML's nodes
    cls: str  # the dotted name of the class whose arguments these are, if any


class ConfigFile:
    """One YAML file. It is parsed on demand; if that fails, it has no blocks and a `failure`."""

    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self.text = data[: MAX_YAML_BYTES + 1].decode(json.detect_encoding(data), errors="replace")
        self.failure: Skip | None = None
        if len(data) > MAX_YAML_BYTES:
            self.failure = Skip("file", Place(path), "it is larger than 1 MiB")

    def blocks_with(self, pattern: str) -> list[Block]:
        """All its mappings and sequences, unless its text lacks any match of a regex."""
        return self._blocks if not self.failure and re.search(pattern, self.text) else []

    @cached_property
    def _blocks(self) -> list[Block]:
        try:
            documents = list(yaml.compose_all(self.text, _Composer))  # type: ignore[arg-type]
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            reason = f"it is not valid YAML ({getattr(error, 'problem', type(error).__name__)})"
            line = getattr(getattr(error, "problem_mark", None), "line", 0) + 1
            self.failure = Skip("file", Place(self.path, line), reason)
            return []
        # Hydra puts a file's content under the name of its folder.
        top: tuple[str, ...] = (os.path.basename(os.path.dirname(self.path)),)
        blocks: dict[int, Block] = {}  # by the node's id: an alias is the very node of its anchor
        work = [(node, top, "") for node in documents]
        for node, keys, cls in work:  # grows while it is read
            if isinstance(node, yaml.CollectionNode) and id(node) not in blocks:
                children = _children(node)
                entries = {key: it for key, it in children.items() if it.id == "scalar"}
                cls = next((entries[key].value for key in _CLASS_KEYS if key in entries), cls)
                blocks[id(node)] = Block(keys, entries, cls)
                for key, child in children.items():
                    inherited = cls if key in _ARGUMENT_KEYS else ""
                    work.append((child, (keys[-1], key), inherited))
        return list(blocks.values())

    @cached_property
    def _lines(self) -> list[str]:
        return re.split("\r\n|[\r\n\x85\u2028\u2029]", self.text)  # as YAML counts them

    def _link(self, node: Any) -> Link:
        start = node.start_mark
        place = Place(self.path, start.line + 1, start.column + 1, text=self._lines[start.line])
        return Link("monitor", place, place.line)

    def monitors(self, signs: Signs) -> Iterator[tuple[Block, MonitorOrSkip]]:
        """The monitors, and the other settings that are named like one, each with its block."""
        for block in self.blocks_with("|".join(["(?i)monitor", *signs.words])):
            # LightningCLI also takes the bare name of a class.
            cls = block.cls if "." in block.cls else f"lightning.{block.cls}"
            options: dict[Any, Value] = {key: _value(it) for key, it in block.entries.items()}
            if is_monitor_class(External(cls)):
                keys = [key for key in ("monitor", *_CLASS_KEYS) if key in options][:1]
                found = [monitor_of(cls, options, self._link(block.entries[key])) for key in keys]
            else:
                found = [self._setting(key, block, options, signs) for key in options]
            yield from ((block, monitor) for monitor in found if monitor)

    def _setting(
        self, key: str, block: Block, options: dict[str, Value], signs: Signs
    ) -> MonitorOrSkip | None:
        value = options[key]
        if value and (other := signs.other_framework(key)):
            return not_checked(other, self._link(block.entries[key]))
        if not signs.settings or not SETTING.fullmatch(key):
            return None
        link = self._link(block.entries[key])
        if type(value) is str:
            return setting(value, link, options.get("mode") if key == "monitor" else None)
        return unknown_key(link) if key == "monitor" and value is UNKNOWN else None

    def overrides(self, option: str) -> list[str]:
        """The keys under which it sets an option of a monitor whose class another file names."""
        blocks = self.blocks_with(r"monitor|mode\W+m(in|ax)\b")
        return [it.keys[-1] for it in blocks if option in it.entries and not it.cls]

    def comments(self) -> Iterator[tuple[Place, str]]:
        """The rest of the line of each setting that may be a monitor."""
        for block in self.blocks_with("hooklog"):
            for key in filter(SETTING.fullmatch, block.entries):
                place = self._link(block.entries[key]).place
                yield place._replace(column=place.text.find("#") + 1), place.text[place.column :]

    def classes(self) -> list[str]:
        """The dotted names of the classes that it gives as a model or as a callback."""
        blocks = [it for it in self.blocks_with("|".join(_CLASS_KEYS)) if "." in it.cls]
        return [it.cls for it in blocks if it.keys[-1] in _MODEL_KEYS or "callbacks" in it.keys]


def _children(node: Any) -> dict[str, Any]:
    if isinstance(node, yaml.MappingNode):
        return {key.value: it for key, it in node.value if key.id == "scalar"}
    return {str(index): it for index, it in enumerate(node.value)}


def _value(node: Any) -> Value:
    text = node.value
    if "${" in text or text == "???":  # Hydra fills these in
        return UNKNOWN
    return int(text) if re.fullmatch(r"-?[0-9]{1,9}", text) else _PLAIN.get(text.lower(), text)
