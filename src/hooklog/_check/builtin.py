"""Built-in functions and methods, on values that may be known only in part."""

import re
from collections.abc import Sequence

from hooklog._check.values import (
    ANY,
    COUNTER,
    HOLE,
    MISSING,
    RANK,
    UNKNOWN,
    Bound,
    Class,
    External,
    Table,
    Text,
    Value,
    force,
    is_constant,
    pattern_of,
    text_of,
    truth,
)

INHERITED = External("<inherited>")  # a framework's own method, called through super()

_PURE = {"lower", "upper", "strip", "startswith", "endswith", "removeprefix", "removesuffix"}
_KEEP_ARGUMENTS = re.compile(
    r"builtins\.(len|print|isinstance|issubclass|hasattr|getattr|type|id|repr|sum|sorted|list)"
    r"|(torch|copy|timm|torchinfo|wandb)\..*|<inherited>"
)


def sequence(value: Value) -> Sequence[Value] | None:
    """What iterating over `value` gives, if that is known."""
    if type(value) is Table:
        return list(value.items) if value.exact else None
    return value if type(value) is tuple else None


def item(owner: Value, key: Value, default: Value = UNKNOWN) -> Value:
    if type(owner) is Table and not owner.is_open and is_constant(key := force(key)):
        return owner.items.get(key, default)
    if type(owner) is tuple and type(key) is int and -len(owner) <= key < len(owner):
        return owner[key]
    return owner if isinstance(owner, Class | External) and default is UNKNOWN else UNKNOWN  # C[T]


def call(name: str, args: list[Value], options: Table, new: Table) -> Value:
    """The result of an external function; MISSING for one that may do anything."""
    first = args[0] if args else UNKNOWN
    if name in ("builtins.dict", "collections.OrderedDict"):
        for table in (*args, options):
            new.update(force(table))
        return new
    if name == "builtins.str":
        return text_of(pattern_of(force(first)))
    if name in ("builtins.float", "builtins.int", "torch.tensor") and first is COUNTER:
        return COUNTER
    if name == "builtins.bool":
        known = truth(force(first))
        return UNKNOWN if known is None else known
    if name == "functools.partial" and args:
        return Bound(first, tuple(args[1:]), options.items)
    if name == "typing.cast" and len(args) == 2 and args[1] is not MISSING:
        return args[1]
    if name.endswith((".utilities.grad_norm", ".utilities.grads.grad_norm")):
        new.put(Text(f"grad_{HOLE}"), UNKNOWN)
        return new
    if name == "torch.distributed.get_rank":
        return RANK
    return UNKNOWN if _KEEP_ARGUMENTS.fullmatch(name) else MISSING


def call_method(owner: Value, name: str, args: list[Value], options: Table) -> Value:
    args = [UNKNOWN if arg is MISSING else force(arg) for arg in args]
    if type(owner) is Table:
        return _dict_method(owner, name, args, options)
    if type(owner) is str:
        if name == "format":
            return _format(owner, args, options)
        if name == "join" and len(args) == 1 and type(args[0]) is tuple:
            return text_of(owner.join(pattern_of(force(part)) for part in args[0]))
        if name in _PURE and all(type(arg) is str for arg in args):
            try:
                return getattr(owner, name)(*args)
            except TypeError:
                return UNKNOWN
    if type(owner) is Text and name == "startswith" and args and type(args[0]) is str:
        return True if owner.pattern.startswith(args[0]) else UNKNOWN
    return UNKNOWN


def _dict_method(table: Table, name: str, args: list[Value], options: Table) -> Value:
    if name in ("items", "keys", "values"):
        return tuple(getattr(table.items, name)()) if table.exact else UNKNOWN
    if name == "copy":
        return table.copy()
    if name == "get" and args:
        return item(table, args[0], args[1] if len(args) > 1 else None)
    if name == "update":
        for other in (*args, options):
            table.update(other)
    elif name == "setdefault" and len(args) == 2:
        if not (is_constant(args[0]) and args[0] in table.items):
            table.put(*args)
    elif name == "pop" and args and not table.is_open and is_constant(args[0]):
        return table.items.pop(args[0], args[1] if len(args) > 1 else UNKNOWN)
    else:
        table.items, table.exact = dict.fromkeys(table.items, UNKNOWN), False
    return UNKNOWN


def _format(template: str, args: list[Value], options: Table) -> str | Text:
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
