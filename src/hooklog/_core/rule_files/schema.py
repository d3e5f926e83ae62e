"""The shape of a rule file: from plain data to rules, and back."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from hooklog._core.errors import RuleError
from hooklog._core.rule import SHAPES, Rule, normal_name, rule_of_shape
from hooklog._core.stage import Loop, Stage
from hooklog._core.text import did_you_mean

FORMAT = 2
_AT_THE_TOP = "it belongs at the top, above the first table."
HookList = str | list[str]
Model = TypeVar("Model", bound=BaseModel)


class Forbidden(BaseModel):
    """A hook that may not log: the reason, and a hook that may."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    forbidden: str
    instead: str | None = None


class StageTable(BaseModel):
    """The hooks of one stage, each place in the order in which they fire."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    begin: HookList = Field([], description="The hooks that begin an epoch.")
    step: HookList = Field([], description="The hooks of each batch.")
    end: HookList = Field([], description="The hooks that end an epoch.")
    training: bool | None = Field(None, description="Whether its steps advance the step axis.")
    ends_step: str | Literal[False] | None = Field(None, description="The hook that ends a step.")


class RuleFile(BaseModel):
    """A hooklog rule file."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    format: Annotated[StrictInt, Field(ge=1, le=FORMAT)] = FORMAT
    extends: str | None = Field(None, description="A preset, or a path relative to this file.")
    remove: list[str] = Field([], description="Inherited hooks that no longer exist.")
    before: Any = Field(None, description="The hooks that fire before the loop.")
    after: Any = Field(None, description="The hooks that fire after the loop.")
    stages: dict[str, Any] = Field({}, description="The hooks of each stage of the loop.")
    hooks: dict[str, Any] = Field({}, description="The rule of each hook.")
    check: dict[str, Any] = Field({}, description="The settings of `hooklog check`.")


def key_prefix(path: Path) -> str:
    """Return the keys that lead to hooklog's table in the file, as messages show them."""
    return "tool.hooklog." if path.name.lower() == "pyproject.toml" else ""


def parse_file(data: dict[str, Any], path: Path) -> RuleFile:
    """Validate a file's table. In the result, the values of `hooks` are rules."""
    prefix = key_prefix(path)
    version = data.get("format")
    if isinstance(version, int) and version > FORMAT:
        problem = f"this hooklog reads formats up to {FORMAT}, not {version}. Upgrade hooklog."
        raise RuleError(problem, path, f"{prefix}format")
    data = {key: value for key, value in data.items() if key != "$schema"}
    file = validate(RuleFile, data, path, prefix)

    for name, entry in file.hooks.items():
        if not name.strip():
            raise RuleError("a hook's name is empty. Give it one.", path, f"{prefix}hooks")
        file.hooks[name] = _parse_rule(name, entry, path, f"{prefix}hooks.{name}")

    for key in ("stages", "before", "after"):
        if key in data and file.format < 2:
            raise RuleError(f"format 1 has no `{key}`. Write format = 2.", path, f"{prefix}format")
    for name, table in file.stages.items():
        place = f"{prefix}stages.{name}"
        if not isinstance(table, dict):
            problem = f"it must be a table with the keys begin, step and end, got {table!r:.60}."
            raise RuleError(problem, path, place)
        _refuse_unknown_keys(StageTable, table, path, f"{place}.")
    return file


def _parse_rule(hook: str, entry: object, path: Path, key: str) -> Rule:
    if entry is None:
        return Rule.forbidden()
    if isinstance(entry, dict):
        # Misspelt keys too should get the hints of the kind of table that was meant.
        has_levels = any("_on_" in field for field in entry)
        if has_levels and not entry.keys() & Forbidden.model_fields:
            return validate(Rule, entry, path, f"{key}.")
        table = validate(Forbidden, entry, path, f"{key}.")
        return Rule.forbidden(table.forbidden, table.instead)
    # In TOML, a top-level key that is written below [hooks] becomes one of its entries.
    is_shape = isinstance(entry, str) and normal_name(entry) in SHAPES
    if hook in ("before", "after") and isinstance(entry, str | list) and not is_shape:
        raise RuleError(_AT_THE_TOP, path, key)
    return rule_of_shape(entry, key=key, or_else="a table", path=path)


def extend_loop(loop: Loop, file: RuleFile, path: Path) -> Loop:
    """Return `loop` with each key that `file` gives in place of the inherited one."""
    prefix = key_prefix(path)
    stages = dict(loop.stages)
    for name, table in file.stages.items():
        with _located(path, f"{prefix}stages.{name}."):
            stages[name] = replace(stages.get(name, Stage()), **table)
    before = loop.before if file.before is None else file.before
    after = loop.after if file.after is None else file.after
    with _located(path, prefix):
        return Loop(stages, before, after)


@contextmanager
def _located(path: Path, prefix: str) -> Iterator[None]:
    """Add the file, and the way to the key, to an error that knows only the key."""
    try:
        yield
    except RuleError as error:
        raise RuleError(error.problem, path, f"{prefix}{error.key}") from None


def validate(model: type[Model], data: dict[str, Any], path: Path, prefix: str) -> Model:
    """Return `data` as a `model`, or raise a RuleError. `prefix` is the way to `data`."""
    _refuse_unknown_keys(model, data, path, prefix)
    try:
        return model.model_validate(data)
    except ValidationError as error:
        fault = error.errors()[0]
    if fault["type"] == "value_error":
        problem = str(fault["ctx"]["error"])
    elif fault["type"] == "missing":
        problem = "this key is missing. Add it."
    else:
        wanted = fault["msg"].replace("Input", "it").replace("tuple", "list")
        problem = f"{wanted}, not {fault['input']!r:.100}."
    key = prefix + ".".join(map(str, fault["loc"]))
    raise RuleError(problem, path, key.rstrip("."))


def _refuse_unknown_keys(
    model: type[BaseModel], data: dict[str, Any], path: Path, prefix: str
) -> None:
    fields = model.model_fields
    for key in data:
        if key in ("before", "after") and model is StageTable:
            raise RuleError(_AT_THE_TOP, path, prefix + key)
        if key not in fields:
            hint = did_you_mean(key, fields) or f" The keys here are {', '.join(fields)}."
            raise RuleError(f"unknown key.{hint}", path, prefix + key)


def entry_of(rule: Rule) -> str | dict[str, Any]:
    """Return the shortest way to write `rule` in a file."""
    for name, shape in SHAPES.items():
        if rule == shape():
            return name
    if rule.allowed_on_step:
        return rule.model_dump(mode="json", exclude_defaults=True)
    return Forbidden(forbidden=rule.reason, instead=rule.instead).model_dump(exclude_none=True)


def document_of(loop: Loop, overrides: Mapping[str, Rule]) -> dict[str, Any]:
    """Return the rule file of these rules, as plain data in the oldest format that holds them."""
    hooks = {name: entry_of(rule) for name, rule in overrides.items()}
    if not loop:
        return {"format": 1, "hooks": hooks}
    stages = {
        name: {key: value for key, value in vars(stage).items() if value not in (None, ())}
        for name, stage in loop.stages.items()
    }
    return {
        "format": FORMAT,
        "before": loop.before,
        "after": loop.after,
        "stages": stages,
        "hooks": hooks,
    }


def json_schema() -> dict[str, Any]:
    """Return the JSON Schema of rule files."""
    from pydantic import TypeAdapter

    shapes: Any = Literal[tuple(SHAPES)]
    schema = RuleFile.model_json_schema()
    schema["$defs"] = {}
    kinds: dict[str, Any] = {
        "hooks": dict[str, shapes | Forbidden | Rule | None],
        "stages": dict[str, StageTable],
        "before": HookList,
        "after": HookList,
    }
    for key, kind in kinds.items():
        part = TypeAdapter(kind).json_schema()
        schema["$defs"] |= part.pop("$defs", {})
        schema["properties"][key] |= part
    schema["properties"]["$schema"] = {"type": "string"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
