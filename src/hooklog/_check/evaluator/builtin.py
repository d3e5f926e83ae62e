"""Operators, functions and constants from outside the project, on values known only in part."""

import ast
import operator
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache

from hooklog._check.evaluator import values
from hooklog._check.evaluator.values import (
    COUNTER,
    HOLE,
    MISSING,
    RANK,
    UNKNOWN,
    DictValue,
    EpochValue,
    External,
    Pattern,
    Value,
    is_constant,
    pattern_of,
    text_of,
)
from hooklog._check.frameworks import Framework, framework_of

_STR_METHODS = {"lower", "upper", "strip", "startswith", "endswith", "removeprefix", "removesuffix"}
# These neither log with their arguments nor change them.
_HARMLESS = re.compile(
    r"builtins\.(len|print|isinstance|issubclass|hasattr|getattr|type|id|repr|sum|sorted|list)"
    r"|(torch|copy|timm|torchinfo|wandb)\..*|<inherited>"
)
_ORDERS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_PLACEHOLDERS = {
    "<rank>": RANK,
    "<counter>": COUNTER,
    "<is rank zero>": values.RankTest(True, True),
}


def from_data(value: object, framework: Framework) -> Value:
    """The value that an entry in a framework's data file stands for."""
    if isinstance(value, str) and value.startswith("<"):
        return _PLACEHOLDERS.get(value) or framework.log[value.strip("<>")]
    return value


@lru_cache(maxsize=4096)
def external(name: str) -> Value:
    """The value of a dotted name from outside the project."""
    if framework := framework_of(name):
        for pattern, value in framework.constants.items():
            if re.search(rf"\.{pattern}$", name):
                return from_data(value, framework)
    return False if name == "typing.TYPE_CHECKING" else External(name)


def sequence(value: Value) -> Sequence[Value] | None:
    """What iterating over `value` gives, if that is known."""
    if type(value) is DictValue:
        return list(value.items) if value.exact else None
    return value if type(value) is tuple else None


def item(owner: Value, key: Value) -> Value:
    """`owner[key]`. A generic class with its type argument is that class."""
    if type(owner) is DictValue and not owner.is_open and is_constant(key):
        return owner.items.get(key, UNKNOWN)
    if type(owner) is tuple and type(key) is int and -len(owner) <= key < len(owner):
        return owner[key]
    return owner if isinstance(owner, values.Class | External) else UNKNOWN


def compare(left: Value, op: type[ast.cmpop], right: Value) -> Value:
    """The result of a comparison."""
    if op in _ORDERS:
        are_numbers = {type(left), type(right)} <= {int, float}
        return _ORDERS[op](left, right) if are_numbers else UNKNOWN
    found = contains(right, left) if op in (ast.In, ast.NotIn) else _equal(left, right)
    if found is None:
        return UNKNOWN
    return found if op in (ast.Eq, ast.Is, ast.In) else not found


def percent_format(text: str, given: Value) -> Value:
    """`text % given`. Only a plain `%s` is worked out."""
    args = iter(given if type(given) is tuple else [given])

    def fill(field: re.Match[str]) -> str:
        if field[0] == "%%":
            return "%"
        value = next(args, UNKNOWN)
        return pattern_of(value) if field[0] == "%s" else HOLE

    return text_of(re.sub(r"%(\(\w*\))?[^a-zA-Z%]*.", fill, text))


def _equal(a: Value, b: Value) -> bool | None:
    """`a == b`, or None if that is not known."""
    if is_constant(a) and is_constant(b):
        # A framework's enums, which stand here as strings, may compare in any letter case.
        if type(a) is type(b) is str and a != b and a.lower() == b.lower():
            return None
        return bool(a == b)
    if a is None or b is None:
        other = b if a is None else a
        if type(other) in (Pattern, DictValue, tuple, values.Instance) or other == values.TRAINER:
            return False
    return None


def contains(whole: Value, part: Value) -> bool | None:
    """`part in whole`, or None if that is not known."""
    if type(whole) is type(part) is str:
        return part in whole
    items = sequence(whole)
    if items is None:
        return None
    found = [_equal(it, part) for it in items]
    if True in found:
        return True
    return None if None in found else False


def call(name: str, args: list[Value], options: DictValue, new: DictValue) -> Value:
    """The result of an external function; MISSING for one that may do anything.

    A function that returns a dict fills `new`.
    """
    first = args[0] if args else UNKNOWN
    match name:
        case "builtins.str":
            return text_of(pattern_of(first))
        case "builtins.bool":
            return UNKNOWN if values.truth(first) is None else values.truth(first)
        case "builtins.float" | "builtins.int" | "torch.tensor":
            return COUNTER if first is COUNTER else UNKNOWN
        case "torch.distributed.get_rank":
            return RANK
        case "builtins.dict" | "collections.OrderedDict":
            return new.update(*args, options)
        case "functools.partial":
            return values.Bound(first, tuple(args[1:]), options.items)
        case "builtins.enumerate" | "tqdm.tqdm" | "tqdm.auto.tqdm" if type(first) is EpochValue:
            return first
        case "typing.cast" if len(args) == 2:
            return args[1]
    if name.endswith(".grad_norm") and framework_of(name):
        return new.update(DictValue({Pattern(f"grad_{HOLE}"): UNKNOWN}, exact=False))
    return UNKNOWN if _HARMLESS.fullmatch(name) else MISSING


def str_method(text: str, name: str, args: list[Value], options: DictValue) -> Value:
    """The result of a method of a string."""
    with suppress(TypeError, LookupError, ValueError):
        if name == "format":
            # A format spec or an attribute in a field is not worked out.
            if re.search(r"\{\w*[^\w{}]", text):
                return text_of(re.sub(r"\{[^{}]*\}", HOLE, text))
            named = {str(key): pattern_of(it) for key, it in options.items.items()}
            return text_of(text.format(*map(pattern_of, args), **named))
        if name == "join" and type(args[0]) is tuple:
            return text_of(text.join(map(pattern_of, args[0])))
        if name in _STR_METHODS:
            return getattr(text, name)(*args)
    return UNKNOWN


def dict_method(owner: DictValue, name: str, args: list[Value], options: DictValue) -> Value:
    """The result of a method of a dict, which may change it."""
    key, default, *_ = *args, None, None
    is_certain = is_constant(key) and not owner.is_open
    match name:
        case "items" | "keys" | "values":
            return tuple(getattr(owner.items, name)()) if owner.exact else UNKNOWN
        case "copy":
            return values.fresh(owner)
        case "get":
            return owner.items.get(key, default) if is_certain else UNKNOWN
        case "pop" if is_certain:
            return owner.items.pop(key, default)
        case "update":
            owner.update(*args, options)
        case "setdefault":
            owner.put(key, owner.items.get(key, default))
        case _:
            owner.items = dict.fromkeys(owner.items, UNKNOWN)
            owner.exact = False
    return UNKNOWN
