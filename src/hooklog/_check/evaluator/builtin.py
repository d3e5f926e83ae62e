"""Functions, methods and constants from outside the project, on values known only in part."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache

from hooklog._check.evaluator.values import (
    ANY,
    COUNTER,
    HOLE,
    MISSING,
    RANK,
    UNKNOWN,
    Bound,
    Class,
    DictValue,
    External,
    Pattern,
    RankTest,
    Value,
    force,
    is_constant,
    pattern_of,
    text_of,
    truth,
)
from hooklog._check.frameworks import Framework, framework_of

_PURE = {"lower", "upper", "strip", "startswith", "endswith", "removeprefix", "removesuffix"}
_KEEP_ARGUMENTS = re.compile(
    r"builtins\.(len|print|isinstance|issubclass|hasattr|getattr|type|id|repr|sum|sorted|list)"
    r"|(torch|copy|timm|torchinfo|wandb)\..*|<inherited>"
)
_PLACEHOLDERS = {"<rank>": RANK, "<counter>": COUNTER, "<is rank zero>": RankTest(True, True)}


def from_data(value: object, framework: Framework) -> Value:
    """The value that an entry in a framework's data file stands for."""
    if isinstance(value, str) and value.startswith("<"):
        return _PLACEHOLDERS.get(value) or framework.log[value.strip("<>")]
    return value


@lru_cache(maxsize=4096)
def external(name: str) -> Value:
    """The value of a dotted name from outside the project."""
    if name == "typing.TYPE_CHECKING":
        return False
    if framework := framework_of(name):
        for pattern, value in framework.constants.items():
            if re.search(rf"\.{pattern}$", name):
                return from_data(value, framework)
    return External(name)


def sequence(value: Value) -> Sequence[Value] | None:
    """What iterating over `value` gives, if that is known."""
    if type(value) is DictValue:
        return list(value.items) if value.exact else None
    return value if type(value) is tuple else None


def item(owner: Value, key: Value, default: Value = UNKNOWN) -> Value:
    """`owner[key]`. A generic class with its type argument is that class."""
    if type(owner) is DictValue and not owner.is_open and is_constant(key := force(key)):
        return owner.items.get(key, default)
    if type(owner) is tuple and type(key) is int and -len(owner) <= key < len(owner):
        return owner[key]
    return owner if isinstance(owner, Class | External) and default is UNKNOWN else UNKNOWN


def _keep_counter(value: Value) -> Value:
    return COUNTER if value is COUNTER else UNKNOWN


def _bool(value: Value) -> Value:
    known = truth(force(value))
    return UNKNOWN if known is None else known


_OF_FIRST_ARGUMENT: dict[str, Callable[[Value], Value]] = {
    "builtins.str": lambda value: text_of(pattern_of(force(value))),
    "builtins.bool": _bool,
    "builtins.float": _keep_counter,
    "builtins.int": _keep_counter,
    "torch.tensor": _keep_counter,
    "torch.distributed.get_rank": lambda _: RANK,
}


def call(name: str, args: list[Value], options: DictValue, new: DictValue) -> Value:
    """The result of an external function; MISSING for one that may do anything.

    A function that returns a dict fills `new`.
    """
    first, second, *_ = *args, UNKNOWN, UNKNOWN
    if name in _OF_FIRST_ARGUMENT:
        return _OF_FIRST_ARGUMENT[name](first)
    if name in ("builtins.dict", "collections.OrderedDict"):
        for other in (*args, options):
            new.update(force(other))
        return new
    if name == "functools.partial":
        return Bound(first, tuple(args[1:]), options.items)
    if name == "typing.cast":
        return second
    if name.endswith((".utilities.grad_norm", ".utilities.grads.grad_norm")):
        new.put(Pattern(f"grad_{HOLE}"), UNKNOWN)
        return new
    return UNKNOWN if _KEEP_ARGUMENTS.fullmatch(name) else MISSING


def call_method(owner: Value, name: str, args: list[Value], options: DictValue) -> Value:
    """The result of a method of a string, a dict or a list."""
    args = [UNKNOWN if arg is MISSING else force(arg) for arg in args]
    if type(owner) is DictValue:
        return _dict_method(owner, name, args, options)
    if type(owner) is str:
        return _format(owner, args, options) if name == "format" else _str_method(owner, name, args)
    return True if name == "startswith" and _starts_with(owner, args) else UNKNOWN


def _starts_with(owner: Value, args: list[Value]) -> bool:
    has_prefix = len(args) == 1 and type(args[0]) is str
    return type(owner) is Pattern and has_prefix and owner.text.startswith(args[0])


def _str_method(text: str, name: str, args: list[Value]) -> Value:
    if name == "join" and len(args) == 1 and type(args[0]) is tuple:
        return text_of(text.join(pattern_of(force(part)) for part in args[0]))
    if name in _PURE and all(type(arg) is str for arg in args):
        try:
            return getattr(text, name)(*args)
        except TypeError:
            pass
    return UNKNOWN


def _dict_method(owner: DictValue, name: str, args: list[Value], options: DictValue) -> Value:
    if name in ("items", "keys", "values"):
        return tuple(getattr(owner.items, name)()) if owner.exact else UNKNOWN
    if name == "copy":
        return owner.copy()
    if name == "get" and args:
        return item(owner, args[0], args[1] if len(args) > 1 else None)
    if name == "update":
        for other in (*args, options):
            owner.update(other)
        return UNKNOWN
    return _change_key(owner, name, *(*args, UNKNOWN, UNKNOWN)[:2])


def _change_key(owner: DictValue, name: str, key: Value, default: Value) -> Value:
    if name == "setdefault":
        if not (is_constant(key) and key in owner.items):
            owner.put(key, default)
    elif name == "pop" and not owner.is_open and is_constant(key):
        return owner.items.pop(key, default)
    else:
        owner.items, owner.exact = dict.fromkeys(owner.items, UNKNOWN), False
    return UNKNOWN


def _format(template: str, args: list[Value], options: DictValue) -> str | Pattern:
    unnamed = iter(args)

    def fill(field: re.Match[str]) -> str:
        name = field[1]
        if not name:
            value = next(unnamed, UNKNOWN)
        elif name.isascii() and name.isdigit():
            value = item(tuple(args), int(name[:9]))
        else:
            value = force(options.items.get(name, UNKNOWN))
        return HOLE if field[2] else pattern_of(value)

    return ANY if "{{" in template else text_of(re.sub(r"\{(\w*)([^{}]*)\}", fill, template))


def percent_format(template: str, given: Value) -> str | Pattern:
    """`template % given`."""
    parts = iter(given if type(given) is tuple else [given])

    def fill(field: re.Match[str]) -> str:
        value = next(parts, UNKNOWN)
        return pattern_of(force(value)) if field[0] in ("%s", "%d") else HOLE

    return ANY if "%%" in template else text_of(re.sub(r"%(\(\w*\))?[-+#\d.]*.", fill, template))
