"""The monitors that a Python file makes, and what the options of any monitor mean."""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import TypeGuard

from hooklog._check.evaluator.values import UNKNOWN, External, Value
from hooklog._check.finding import Skip
from hooklog._check.frameworks import LIGHTNING, MONITOR_WORDS, ClassKind, framework_of
from hooklog._check.keys import SourceMonitor
from hooklog._check.place import Step
from hooklog._check.readers.classes import SourceClass
from hooklog._check.readers.scope import Scope
from hooklog._check.syntax import dotted, last_name, named_values, strings

# The name of a setting that probably ends up as a monitor's key.
SETTING = re.compile(r"(.*[._ -])?monitor(ed)?([_-](metric|key|name|var))?", re.IGNORECASE)

_RULES = LIGHTNING.monitors
_Given = dict[str | None, ast.expr]  # None stands for further options, as after `**`


def is_monitor_class(name: str) -> bool:
    """Whether a dotted name is that of a framework's class which monitors a key."""
    framework = framework_of(name)
    return framework is not None and name.rpartition(".")[2] in framework.monitors.classes


def monitor_of(
    cls: str, options: Mapping[str | None, Value], step: Step
) -> SourceMonitor | Skip | None:
    """The monitor that a class or a scheduler, by its name, makes with these options, if any."""
    framework = framework_of(cls) or LIGHTNING
    key = options.get(framework.monitors.option, UNKNOWN if None in options else None)
    if key is None:
        return None
    if framework is not LIGHTNING:
        return Skip("monitor", step.place, f"the monitors of {framework.title} are not checked")
    if type(key) is not str:
        return Skip("monitor", step.place, "its key is only known at run time")
    means_a_step = options.keys() & {None, *_RULES.step_options} or any(
        options.get(name) in (value, UNKNOWN) for name, value in _RULES.step_values.items()
    )
    is_off = any(options.get(name) == value for name, value in _RULES.off_values.items())
    tentative = is_off or options.get(_RULES.strict_option, True) is not True
    return SourceMonitor(cls.rpartition(".")[2], key, step, not means_a_step, tentative)


def setting(key: str, step: Step) -> SourceMonitor:
    """The monitor for a setting that is only named like one."""
    return SourceMonitor("This setting", key, step, tentative=True)


def monitors_in(file: Scope) -> list[tuple[int, SourceMonitor | Skip]]:
    """The monitors of a file with their lines, and then the other settings named like one."""
    found, taken = [], set[ast.expr]()
    nodes = file.source.nodes_near("onitor", "ONITOR", *MONITOR_WORDS)
    for node in nodes:
        if not isinstance(node, ast.Call | ast.Dict):
            continue
        given = _given(node)
        if _is_scheduler(node, given, file):
            monitor = _scheduler(node, given, file)
        elif isinstance(node, ast.Call) and (cls := _monitor_class(node, given, file)):
            monitor = _callback(cls, node, given, file)
        else:
            continue
        taken.update(given.values())
        found += [(node.lineno, monitor)] if monitor else []
    keys = {getattr(monitor, "key", "") for _, monitor in found} | {""}
    return [*found, *_settings(nodes, taken, keys, file)]


def _settings(
    nodes: list[ast.AST], taken: set[ast.expr], keys: set[str], file: Scope
) -> Iterator[tuple[int, SourceMonitor]]:
    for name, value in (pair for node in nodes for pair in named_values(node)):
        key = "".join(strings([value]))
        if SETTING.fullmatch(name) and value not in taken and key not in keys:
            yield value.lineno, setting(key, file.source.step(name, value))


def _given(node: ast.Call | ast.Dict) -> _Given:
    if isinstance(node, ast.Call):
        return {word.arg: word.value for word in node.keywords}
    keys = [str(key.value) if isinstance(key, ast.Constant) else None for key in node.keys]
    return dict(zip(keys, node.values, strict=True))


def _monitor_class(node: ast.Call, given: _Given, file: Scope) -> str | None:
    is_likely = _RULES.option in given or last_name(node.func) in MONITOR_WORDS
    made = file.value(node.func) if is_likely else UNKNOWN
    return made.name if type(made) is External and is_monitor_class(made.name) else None


def _callback(cls: str, node: ast.Call, given: _Given, file: Scope) -> SourceMonitor | Skip | None:
    options = {name: file.value(value) for name, value in given.items()}
    if node.args and cls.endswith(tuple(_RULES.key_comes_first)):
        options[_RULES.option] = file.value(node.args[0])
    if _RULES.option in file.source.stored_on_others:
        options[_RULES.option] = UNKNOWN  # the file sets it afterwards
    return monitor_of(cls, options, file.source.step(cls, node))


def _is_scheduler(node: ast.expr, given: _Given, file: Scope) -> bool:
    is_dict = not isinstance(node, ast.Call) or dotted(node.func) == "dict"
    has_keys = _RULES.option in given and given.keys() & _RULES.scheduler_keys
    return bool(is_dict and has_keys and module_around(file, node.lineno))


def _scheduler(node: ast.expr, given: _Given, file: Scope) -> SourceMonitor | Skip | None:
    """The dict that a module gives with its optimizers. Only a plateau scheduler reads its key."""
    names = _torch_schedulers(file.source.around(node.lineno)[-1], file)
    is_plateau = "ReduceLROnPlateau" in names
    sources = getattr(module_around(file, node.lineno), "sources", ())
    if (names and not is_plateau) or any(it.mentions(_RULES.manual_schedulers) for it in sources):
        return None
    options = {name: file.value(value) for name, value in given.items()}
    owner = "The plateau scheduler" if is_plateau else "The scheduler"
    monitor = monitor_of(owner, options, file.source.step(owner, node))
    if isinstance(monitor, SourceMonitor):
        monitor.tentative |= not is_plateau or None in given
    return monitor


def _torch_schedulers(function: ast.AST, file: Scope) -> list[str]:
    nodes = [it for it in ast.walk(function) if isinstance(it, ast.Name | ast.Attribute)]
    found = [file.value(it) for it in nodes if re.search("Plateau|LR|Warm", last_name(it))]
    names = [it.name for it in found if type(it) is External]
    return [name.rpartition(".")[2] for name in names if "lr_scheduler." in name]


def module_around(file: Scope, line: int) -> SourceClass | None:
    """The innermost Lightning module whose definition holds a line."""
    parents = file.source.around(line)
    classes = (file.inner(*parents[:depth]).cls for depth in range(len(parents), 0, -1))
    return next(filter(is_module, classes), None)


def is_module(cls: Value) -> TypeGuard[SourceClass]:
    """Whether a value is a Lightning module that has source."""
    is_lightning = isinstance(cls, SourceClass) and cls.framework is LIGHTNING
    return is_lightning and cls.kind is ClassKind.MODULE
