"""HL006 and HL007 in source code: the monitors of a file, against the models that it uses."""

import ast
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from hooklog._check import lightning
from hooklog._check.classes import SourceClass
from hooklog._check.finding import Finding, Step
from hooklog._check.keys import Keys, is_built_in, last_batch_only, not_logged
from hooklog._check.program import Scope
from hooklog._check.source import Source
from hooklog._check.trace import Trace
from hooklog._check.values import External, Role, Value, dotted

_MONITORS = ("ModelCheckpoint", "EarlyStopping")
_BY_STEP = {"every_n_train_steps", "train_time_interval", None}


class _Monitor(NamedTuple):
    who: str
    key: Value
    node: ast.expr
    each_epoch: bool


def monitor_faults(
    file: Scope, traces: Mapping[SourceClass, Trace], trace: Callable[[SourceClass], Trace]
) -> Iterator[Finding]:
    """`traces` has the project's classes that were read, and `trace` reads another."""
    source = file.source
    if not may_monitor(source.text.encode(errors="replace")):
        return
    keys_of: dict[SourceClass | None, Keys | None] = {}
    for node in _candidates(source):
        monitor = _monitor(node, file)
        if monitor is None or type(monitor.key) is not str or is_built_in(monitor.key):
            continue
        parents = file.source.around(node.lineno)
        owners = [file.inner(*parents[: index + 1]).cls for index in range(len(parents))]
        owner = next((cls for cls in reversed(owners) if cls and cls.role is Role.MODULE), None)
        if owner not in keys_of:
            classes = _in_view(file, owner, traces)
            keys_of[owner] = Keys.of(map(trace, classes), until_unknown=True) if classes else None
        keys = keys_of[owner]
        if keys is None:
            continue
        found = keys.matching(monitor.key)
        path = [Step(monitor.who, source, monitor.node)]
        hook = parents[-1].name if owner else None
        if not found:
            yield Finding("HL006", *not_logged(monitor.who, monitor.key, keys.names), hook, path)
        elif monitor.each_epoch and all(key.last_batch for key in found):
            yield Finding("HL007", *last_batch_only(monitor.who, monitor.key), hook, path)


def may_monitor(data: bytes) -> bool:
    return b"EarlyStopping(" in data or (
        b"monitor" in data and (b"ModelCheckpoint(" in data or b"Plateau" in data)
    )


def _candidates(source: Source) -> Iterator[ast.Call | ast.Dict]:
    """The calls and dicts on the lines that speak of a monitor."""
    rows = [row for row, line in enumerate(source.lines, 1) if "monitor" in line or "Early" in line]
    nodes: list[ast.AST] = [source.tree]
    for node in nodes:  # grows while it is read
        if isinstance(node, ast.Call | ast.Dict):
            yield node
        for child in ast.iter_child_nodes(node):
            first, last = getattr(child, "lineno", 1), getattr(child, "end_lineno", rows[-1])
            if bisect_left(rows, first) < bisect_right(rows, last):
                nodes.append(child)


def _value(node: ast.expr, file: Scope) -> Value:
    scope = file.inner(*file.source.around(node.lineno))
    return scope.evaluator(node).value(node)


def _monitor(node: ast.Call | ast.Dict, file: Scope) -> _Monitor | None:
    given: dict[object, ast.expr]
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        given = {getattr(key, "value", None): value for key, value in pairs}
    else:
        given = {word.arg: word.value for word in node.keywords}
        if node.args and dotted(node.func).endswith("EarlyStopping"):
            given["monitor"] = node.args[0]
    if "monitor" not in given or ("strict" in given and _value(given["strict"], file) is not True):
        return None
    if isinstance(node, ast.Call) and dotted(node.func) != "dict":
        callback = _value(node.func, file)
        who = callback.name.rpartition(".")[2] if lightning.is_lightning(callback) else ""
        if who not in _MONITORS or (
            "save_top_k" in given and _value(given["save_top_k"], file) == 0
        ):
            return None
        by_step = given.keys() & _BY_STEP or file.source.has("val_check_interval")
        return _Monitor(who, _value(given["monitor"], file), node, not by_step)
    # Lightning reads "monitor" for a plateau scheduler only, and for no other.
    parents = file.source.around(node.lineno)
    in_hook = parents and parents[-1].name == "configure_optimizers"
    if not in_hook or "Plateau" not in file.source.segment(parents[-1]):
        return None
    if not given.keys() & {"scheduler", "lr_scheduler"} or None in given:
        return None
    cls = file.inner(*parents[:-1]).cls
    if cls is None or cls.role is not Role.MODULE:
        return None
    if any(source.has("automatic_optimization") for source in cls.sources):
        return None
    each_epoch = "interval" not in given or _value(given["interval"], file) == "epoch"
    return _Monitor("The plateau scheduler", _value(given["monitor"], file), node, each_epoch)


def _in_view(
    file: Scope,
    owner: SourceClass | None,
    traces: Mapping[SourceClass, Trace],
) -> list[SourceClass]:
    """The classes whose keys a monitor may see. Empty if there may be others."""
    used = {cls for cls in traces if cls.source is file.source}
    if owner is None:
        calls = [node for node in ast.walk(file.source.tree) if isinstance(node, ast.Call)]
        if not all(_is_ours(node, file) for node in _handed_to_trainer(calls, file)):
            return []
        names = [part for call in calls for part in (call.func, *call.args)]
        names += [name.value for name in names if isinstance(name, ast.Attribute)]
        values = [_value(name, file) for name in names if _names_a_class(name)]
        used |= {value for value in values if isinstance(value, SourceClass)}
    models = {owner} if owner else {cls for cls in used if cls.role is Role.MODULE}
    models |= {cls for cls in traces if models.intersection(cls.lineage)}
    callbacks = {cls for cls in (*used, *traces) if cls.role is Role.CALLBACK}
    trains = any("training_step" in cls.methods() for cls in models)
    if not trains or any(cls.has_unknown_base for cls in models | (callbacks & used)):
        return []
    # A class that logs nothing, and that this file does not train, is a base for other people's.
    if not file.source.has(".fit(") and not any(map(_logs, models)):
        return []
    return [*models, *callbacks]


def _logs(cls: SourceClass) -> bool:
    return any(".log" in base.source.segment(base.node) for base in cls.lineage)


def _names_a_class(node: ast.expr) -> bool:
    name = dotted(node)
    return not name.startswith(".") and name.rpartition(".")[2][:1].isupper()


def _handed_to_trainer(calls: list[ast.Call], file: Scope) -> Iterator[ast.expr]:
    """The expressions that make the models and the callbacks."""
    found: list[ast.expr] = []
    for call in calls:
        name = dotted(call.func)
        if name.endswith(".fit") or re.search(r"callbacks\.(append|extend|insert)$", name):
            found += call.args[-1:] if "callbacks" in name else call.args[:1]
        wanted = ("callbacks", "model") if name.endswith(".fit") else ("callbacks",)
        found += [word.value for word in call.keywords if word.arg in wanted]
    seen = set()
    for node in found:  # grows while it is read
        if node in seen:
            continue
        seen.add(node)
        if isinstance(node, ast.List | ast.Tuple):
            found += node.elts
        elif isinstance(node, ast.BinOp):
            found += [node.left, node.right]
        elif isinstance(node, ast.Name):
            for scope in dict.fromkeys([file.inner(*file.source.around(node.lineno)), file]):
                bound = scope.bindings.get(node.id, ())
                found += filter(None, [getattr(statement, "value", None) for statement, _ in bound])
        elif not isinstance(node, ast.Constant):
            yield node


def _is_ours(node: ast.expr, file: Scope) -> bool:
    """Whether `node` makes one of Lightning's own callbacks, or a class that can be read."""
    if not isinstance(node, ast.Call):
        return False
    maker = node.func
    if isinstance(maker, ast.Attribute) and maker.attr == "load_from_checkpoint":
        maker = maker.value
    made = _value(maker, file)
    if isinstance(made, External):
        plain = not made.name.endswith(("LambdaCallback", "BoringModel"))
        return plain and lightning.role_of(made.name) is not None
    return isinstance(made, SourceClass) and made.role is not None
