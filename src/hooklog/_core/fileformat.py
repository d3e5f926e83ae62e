"""The shape of a rule file: from plain data to rules, and back."""

from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from hooklog._core.errors import RuleError
from hooklog._core.rule import SHAPES, Rule
from hooklog._core.text import did_you_mean

FORMAT = 1
Model = TypeVar("Model", bound=BaseModel)


class Forbidden(BaseModel):
    """A hook that may not log: the reason, and a hook that may."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    forbidden: str
    instead: str | None = None


class RuleFile(BaseModel):
    """A hooklog rule file."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    format: Annotated[StrictInt, Field(ge=1, le=FORMAT)] = FORMAT
    extends: str | None = Field(None, description="A preset, or a path relative to this file.")
    remove: list[str] = Field([], description="Inherited hooks that no longer exist.")
    hooks: dict[str, Any] = Field({}, description="The rule of each hook.")
    check: dict[str, Any] = Field({}, description="The settings of `hooklog check`.")


def parse_file(data: dict[str, Any], path: Path, prefix: str = "") -> RuleFile:
    """Validate a file's table. In the result, the values of `hooks` are rules."""
    version = data.get("format")
    if isinstance(version, int) and version > FORMAT:
        problem = f"this hooklog reads format {FORMAT}, not {version}. Upgrade hooklog."
        raise RuleError(problem, path, f"{prefix}format")
    file = validate(RuleFile, {k: v for k, v in data.items() if k != "$schema"}, path, prefix)
    for name, entry in file.hooks.items():
        if not name.strip():
            raise RuleError("a hook's name is empty. Give it one.", path, f"{prefix}hooks")
        file.hooks[name] = _parse_rule(entry, path, f"{prefix}hooks.{name}")
    return file


def normal_name(name: str) -> str:
    """Names of shapes and presets are read in any letter case, and with `_` for `-`."""
    return name.strip().lower().replace("_", "-")


def _parse_rule(entry: object, path: Path, key: str) -> Rule:
    if entry is None:
        return Rule.forbidden()
    if isinstance(entry, dict):
        if entry.keys() & Forbidden.model_fields or not any("_on_" in field for field in entry):
            table = validate(Forbidden, entry, path, f"{key}.")
            return Rule.forbidden(table.forbidden, table.instead)
        return validate(Rule, entry, path, f"{key}.")
    if isinstance(entry, str) and normal_name(entry) in SHAPES:
        return SHAPES[normal_name(entry)]()
    problem = f"{entry!r:.100} is not a shape.{did_you_mean(str(entry), SHAPES)}"
    raise RuleError(f"{problem} Write one of {', '.join(SHAPES)}, or a table.", path, key)


def validate(model: type[Model], data: dict[str, Any], path: Path, prefix: str) -> Model:
    """`data` as a `model`, or a RuleError for its first fault. `prefix` leads to `data`."""
    fields = model.model_fields
    for key in data:
        if key not in fields:
            hint = did_you_mean(key, fields) or f" The keys here are {', '.join(fields)}."
            raise RuleError(f"unknown key.{hint}", path, prefix + key)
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
    raise RuleError(problem, path, (prefix + ".".join(map(str, fault["loc"]))).rstrip("."))


def entry_of(rule: Rule) -> str | dict[str, Any]:
    """The shortest way to write `rule` in a file."""
    for name, shape in SHAPES.items():
        if rule == shape():
            return name
    if rule.allowed_on_step:
        return rule.model_dump(mode="json", exclude_defaults=True)
    return Forbidden(forbidden=rule.reason, instead=rule.instead).model_dump(exclude_none=True)


def json_schema() -> dict[str, Any]:
    """The JSON Schema of rule files."""
    from pydantic import TypeAdapter

    entries: Any = dict[str, Literal[tuple(SHAPES)] | Forbidden | Rule | None]  # type: ignore[misc]
    hooks = TypeAdapter(entries).json_schema()
    schema = RuleFile.model_json_schema()
    schema["$defs"] = hooks.pop("$defs")
    schema["properties"]["hooks"] |= hooks
    schema["properties"]["$schema"] = {"type": "string"}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
