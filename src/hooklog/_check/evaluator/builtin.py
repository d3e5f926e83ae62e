"""Operators, functions and constants from outside the project, on values known only in part."""

import ast
import operator
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial

from hooklog._check.evaluator import values
from hooklog._check.evaluator.values import (
    COUNTER,
    HOLE,
    RANK,
    UNKNOWN,
    Arguments,
    DictValue,
    External,
    Pattern,
    Value,
    is_constant,
    merged,
    pattern_of,
    text_of,
)
from hooklog._check.frameworks import Framework, framework_of

_ORDERS = {ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge}
_PLACEHOLDERS = {"<rank>": RANK, "<counter>": COUNTER, "<grad_norm>": External("<grad_norm>")}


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
    return External(name)


def sequence(value: Value) -> Sequence[Value] | None:
    """What iterating over `value` gives, if that is known."""
    if type(value) is DictValue:
        return list(value.items) if value.exact else None
    return value if type(value) is tuple else None


def item(owner: Value, key: Value) -> Value:
    """`owner[key]`. A generic class with its type argument is that class."""
    if type(owner) is DictValue:
        return owner.get(key, UNKNOWN)
    if type(owner) is tuple and type(key) is int and -len(owner) <= key < len(owner):
        # A dict that is taken out in this way may be filled under another name.
        return merged(owner[key], UNKNOWN) if type(owner[key]) is DictValue else owner[key]
    is_imported = type(owner) is External and not owner.name.startswith("<")
    return owner if is_imported or isinstance(owner, values.Class) else UNKNOWN


def combine(left: Value, op: type[ast.operator], right: Value) -> Value:
    """The result of `+`, `%` or `|`, where it is a string or a dict."""
    if op is ast.Add and {type(left), type(right)} & {str, Pattern}:
        return text_of(pattern_of(left) + pattern_of(right))
    if op is ast.Mod and type(left) is str:
        given = iter(right if type(right) is tuple else [right])
        if left.count("%") == left.count("%s"):
            return text_of(re.sub("%s", lambda _: pattern_of(next(given, UNKNOWN)), left))
    if op is ast.BitOr and DictValue in (type(left), type(right)):
        return merged(left, right)
    return UNKNOWN


def compare(left: Value, op: type[ast.cmpop], right: Value) -> Value:
    """The result of a comparison."""
    if left is RANK:
        splits = type(right) is tuple or (right == 0 and op in (ast.Eq, ast.NotEq, ast.Gt))
        return RANK if splits else UNKNOWN
    if op in _ORDERS:
        are_numbers = {type(left), type(right)} <= {int, float}
        return _ORDERS[op](left, right) if are_numbers else UNKNOWN
    found = _contains(right, left) if op in (ast.In, ast.NotIn) else _equal(left, right)
    if found is None:
        return UNKNOWN
    return found if op in (ast.Eq, ast.Is, ast.In) else not found


def _equal(a: Value, b: Value) -> bool | None:
    """`a == b`, or None if that is not known."""
    if is_constant(a) and is_constant(b):
        # A framework's enums, which stand here as strings, may compare in any letter case.
        is_other_case = a != b and str(a).lower() == str(b).lower()
        return None if is_other_case else bool(a == b)
    other = b if a is None else a
    is_object = type(other) in (Pattern, DictValue, tuple) or values.can_log(other)
    return False if is_object and None in (a, b) else None


def _contains(whole: Value, part: Value) -> bool | None:
    """`part in whole`, or None if that is not known."""
    if type(whole) is type(part) is str:
        return part in whole
    items = sequence(whole)
    found = [None] if items is None else [_equal(it, part) for it in items]
    if True in found:
        return True
    return None if None in found else False


def _str_method(name: str, given: Arguments) -> Value:
    text, *rest = given.positional
    with suppress(TypeError, LookupError, ValueError):
        if name == "join" and type(rest[0]) is tuple:
            return text_of(text.join(map(pattern_of, rest[0])))
        if name != "format":
            return getattr(text, name)(*rest) if given.complete else UNKNOWN
        if re.search(r"\{\w*[^\w{}]", text):  # a field with a format spec or an attribute
            return text_of(re.sub(r"\{[^{}]*\}", HOLE, text))
        named = {key: pattern_of(it) for key, it in given.named.items()}
        return text_of(text.format(*map(pattern_of, rest), **named))
    return UNKNOWN


def _dict_view(name: str, given: Arguments) -> Value:
    table = given.get(0)
    return tuple(getattr(table.items, name)()) if table.exact else UNKNOWN


def _dict_get(given: Arguments) -> Value:
    return given.get(0).get(given.get(1), given.get(2, default=None))


def new_dict(given: Arguments) -> DictValue:
    """`dict(...)`."""
    hidden = [] if given.complete else [UNKNOWN]
    return merged(*given.positional, *hidden, DictValue(dict(given.named)))


def _partial(given: Arguments) -> Value:
    return values.Bound(given.get(0), Arguments(given.positional[1:], given.named, given.complete))


def _number(given: Arguments) -> Value:
    return COUNTER if given.get(0) is COUNTER else UNKNOWN


def _bool(given: Arguments) -> Value:
    found = values.truth(given.get(0))
    return UNKNOWN if found is None else found


def _same_loop(given: Arguments) -> Value:
    return given.get(0) if type(given.get(0)) is values.EpochValue else UNKNOWN


_STR_METHODS = "format join lower upper strip startswith endswith removeprefix removesuffix"

# The functions whose result is worked out. `<str>` and `<dict>` stand for a value of that type.
FUNCTIONS: dict[str, Callable[[Arguments], Value]] = {
    **{f"<str>.{name}": partial(_str_method, name) for name in _STR_METHODS.split()},
    **{f"<dict>.{name}": partial(_dict_view, name) for name in ("items", "keys", "values")},
    **dict.fromkeys(("<dict>.get", "<dict>.pop"), _dict_get),
    **dict.fromkeys(("<dict>.copy", "builtins.dict", "collections.OrderedDict"), new_dict),
    **dict.fromkeys(("builtins.float", "builtins.int", "torch.tensor"), _number),
    **dict.fromkeys(("builtins.enumerate", "tqdm.tqdm", "tqdm.auto.tqdm"), _same_loop),
    "builtins.bool": _bool,
    "builtins.str": lambda given: text_of(pattern_of(given.get(0))),
    "functools.partial": _partial,
    "torch.distributed.get_rank": lambda given: RANK,
    "typing.cast": lambda given: given.get(1),
    "<grad_norm>": lambda given: DictValue().put(Pattern(f"grad_{HOLE}"), UNKNOWN),
}
