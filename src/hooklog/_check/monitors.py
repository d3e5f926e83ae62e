"""HL006 and HL007 in source code: the monitors of a file, against the models that it uses."""

import ast
import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import NamedTuple

from hooklog._check import lightning
from hooklog._check.classes import SourceClass
from hooklog._check.finding import Finding, Step
from hooklog._check.keys import Keys, is_built_in, last_batch_only, not_logged
from hooklog._check.origins import Origins
from hooklog._check.program import Scope
from hooklog._check.source import Source
from hooklog._check.trace import Trace
from hooklog._check.values import HOLE, External, Role, Value, dotted

_CHOICES = (ast.If, ast.IfExp, ast.Match, ast.Dict, ast.Tuple)
_BY_STEP = {"every_n_train_steps", "train_time_interval", None}
_FOR_DIVERGENCE = {"check_finite", "divergence_threshold"}  # which one batch is enough to show


class _Monitor(NamedTuple):
    who: str
    key: Value
    each_epoch: bool


def monitor_faults(
    file: Scope, traces: Mapping[SourceClass, Trace], trace: Callable[[SourceClass, bool], Trace]
) -> Iterator[Finding]:
    """`traces` has the project's classes that were read, and `trace` reads one, fully or not."""
    source = file.source
    data = source.text.encode(errors="replace")
    if not may_monitor(data):
        return
    origins = cache(partial(Origins, file))
    made = [(node, file) for node in _candidates(source)]
    if _may_borrow(data):
        made += [it for it in origins().calls if it[1] is not file and _is_always_made(*it)]
    in_view = cache(lambda owner: tuple(_in_view(file, owner, traces, origins)))

    @cache
    def keys_of(classes: tuple[SourceClass, ...], fully: bool) -> Keys:
        return Keys.of((trace(cls, fully) for cls in classes), until_unknown=True)

    for node, home in made:
        monitor = _monitor(node, home)
        if monitor is None or type(monitor.key) is not str or is_built_in(monitor.key):
            continue
        if any(store.receiver != "self" for store in source.stores.get("monitor", ())):
            return
        parents = source.around(node.lineno) if home is file else ()
        owners = [file.inner(*parents[: index + 1]).cls for index in range(len(parents))]
        owner = next((cls for cls in reversed(owners) if cls and cls.role is Role.MODULE), None)
        classes = in_view(owner)
        if not classes or _is_plainly_logged(monitor.key, keys_of(classes, fully=False)):
            continue
        keys = keys_of(classes, fully=True)
        found = keys.matching(monitor.key)
        path = [Step(monitor.who, home.source, node)]
        hook = parents[-1].name if owner else None
        if not found:
            yield Finding("HL006", *not_logged(monitor.who, monitor.key, keys.names), hook, path)
        elif monitor.each_epoch and all(key.last_batch for key in found):
            yield Finding("HL007", *last_batch_only(monitor.who, monitor.key), hook, path)


def _is_plainly_logged(name: str, keys: Keys) -> bool:
    """Most monitors are sound, which the quick traces show without reading every helper."""
    found = keys.matching(name)
    return any(key.call and not (key.last_batch or key.pattern.endswith(HOLE)) for key in found)


def may_monitor(data: bytes) -> bool:
    return (
        b"EarlyStopping(" in data
        or (b"monitor" in data and (b"ModelCheckpoint(" in data or b"Plateau" in data))
        or _may_borrow(data)
    )


def _may_borrow(data: bytes) -> bool:
    """Whether it is a script that may get all its monitors from another file."""
    fits = b"callbacks=" in data and b".fit(" in data and b"lightning" in data
    return fits and b"EarlyStopping(" not in data and b"ModelCheckpoint(" not in data


def _candidates(source: Source) -> Iterator[ast.Call | ast.Dict]:
    """The calls and dicts on the lines that speak of a monitor."""
    rows = [row for row, line in enumerate(source.lines, 1) if "monitor" in line or "Early" in line]
    nodes: list[ast.AST] = [source.tree]
    for node in nodes:  # grows while it is read
        if isinstance(node, ast.Call | ast.Dict):
            yield node
        for child in ast.iter_child_nodes(node):
            first, last = getattr(child, "lineno", 1), getattr(child, "end_lineno", math.inf)
            if bisect_left(rows, first) < bisect_right(rows, last):
                nodes.append(child)


def _is_always_made(node: ast.Call, home: Scope) -> bool:
    """A function that has a choice of monitors may make this one for other models only."""
    parents = home.source.around(node.lineno)
    return bool(parents) and not any(isinstance(it, _CHOICES) for it in ast.walk(parents[-1]))


def _monitor(node: ast.Call | ast.Dict, file: Scope) -> _Monitor | None:
    given: dict[object, ast.expr]
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        given = {getattr(key, "value", None): value for key, value in pairs}
    else:
        given = {word.arg: word.value for word in node.keywords}
        if node.args and dotted(node.func).endswith("EarlyStopping"):
            given["monitor"] = node.args[0]
    if "monitor" not in given or ("strict" in given and file.value(given["strict"]) is not True):
        return None
    if isinstance(node, ast.Call) and dotted(node.func) != "dict":
        callback = file.value(node.func)
        who = callback.name.rpartition(".")[2] if lightning.is_lightning(callback) else ""
        known = {name: file.value(value) for name, value in given.items()}
        by_step, kept = given.keys() & _BY_STEP, known.get("save_top_k")
        never_saves = kept == 0 or (known.get("every_n_epochs") == 0 and not by_step)
        if who not in lightning.MONITORS or never_saves:
            return None
        step_is_meant = by_step or kept == -1 or given.keys() & _FOR_DIVERGENCE
        each_epoch = not (step_is_meant or file.source.has("val_check_interval"))
        return _Monitor(who, known["monitor"], each_epoch)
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
    each_epoch = "interval" not in given or file.value(given["interval"]) == "epoch"
    return _Monitor("The plateau scheduler", file.value(given["monitor"]), each_epoch)


def _in_view(
    file: Scope,
    owner: SourceClass | None,
    traces: Mapping[SourceClass, Trace],
    origins: Callable[[], Origins],
) -> list[SourceClass]:
    """The classes whose keys a monitor may see. Empty if there may be others."""
    used = {cls for cls in traces if cls.source is file.source}
    # A model's own monitor holds for every run of it, however the script makes the model.
    makers = origins().makers if not owner or file.source.has("callbacks") else []
    if not all(_can_be_read(it) for it in makers if not owner or type(it) is External):
        return []
    if owner is None:
        made = [maker for maker in makers if isinstance(maker, SourceClass)]
        used -= {base for cls in made for base in cls.lineage}  # they count through their heirs
        names = [part for call in origins().index.calls for part in (call.func, *call.args)]
        names += [name.value for name in names if isinstance(name, ast.Attribute)]
        values = [file.value(name) for name in names if _names_a_class(name)]
        used |= {value for value in (*values, *made) if isinstance(value, SourceClass)}
    models = {owner} if owner else {cls for cls in used if cls.role is Role.MODULE}
    models |= {cls for cls in traces if models.intersection(cls.lineage)}
    callbacks = {cls for cls in (*used, *traces) if cls.role is Role.CALLBACK}
    own = [hook for cls in models if (hook := cls.methods().get("configure_callbacks"))]
    if own and not all(map(_can_be_read, Origins(file, own).makers)):
        return []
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


def _can_be_read(maker: Value) -> bool:
    """Whether it is one of Lightning's own callbacks, or a class with source."""
    if isinstance(maker, External):
        plain = not maker.name.endswith(("LambdaCallback", "BoringModel"))
        return plain and lightning.role_of(maker.name) is not None
    return isinstance(maker, SourceClass) and maker.role is not None
