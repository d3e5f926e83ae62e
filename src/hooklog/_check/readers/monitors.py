"""The monitors that a Python file makes, and what the options of any monitor mean."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

from hooklog._check.evaluator.values import UNKNOWN, External, Function, Value
from hooklog._check.finding import Skip
from hooklog._check.frameworks import (
    FRAMEWORKS,
    LIGHTNING,
    ClassKind,
    Framework,
    framework_of,
)
from hooklog._check.keys import SourceMonitor
from hooklog._check.place import Link
from hooklog._check.readers.classes import SourceClass
from hooklog._check.readers.scope import Scope
from hooklog._check.syntax import dotted, last_name, named_values, strings, targets
from hooklog._core.monitors import Watch

# The name of a setting that probably ends up as a monitor's key.
SETTING = re.compile(r"(.*[._ -])?monitor(ed)?([_-](metric|key|name|var))?", re.IGNORECASE)

# With one of these options, a single batch's value is meant.
_STEP_OPTIONS = {
    "every_n_train_steps",
    "train_time_interval",
    "check_finite",
    "divergence_threshold",
}
_Given = dict[str | None, ast.expr]  # None stands for further options, as after `**`


class Signs(NamedTuple):
    """By what the monitors of one project are known."""

    words: list[str]  # the frameworks' monitor classes and options, and the project's subclasses
    settings: bool  # whether a setting that is named like a monitor counts
    imports: Callable[..., bool]  # whether the project imports one of some packages

    def other_framework(self, options: Iterable[Any]) -> tuple[str, Framework | None]:
        """The one of these options that makes a monitor of another framework than Lightning."""
        for option in options:
            for framework in FRAMEWORKS:
                if option in framework.monitor_options and self.imports(*framework.packages):
                    return option, framework
        return "", None


def is_monitor_class(cls: Value) -> bool:
    """Whether a value is a framework's class that monitors a key, or a subclass of one."""
    if isinstance(cls, SourceClass):
        return any(is_monitor_class(base) for base in cls.mro if type(base) is External)
    framework = framework_of(cls.name) if type(cls) is External else None
    return framework is not None and cls.name.rpartition(".")[2] in framework.monitor_classes


def monitor_of(
    cls: str, options: Mapping[str | None, Value], link: Link
) -> SourceMonitor | Skip | None:
    """The monitor that a class or a scheduler, by its name, makes with these options, if any."""
    framework = framework_of(cls) or LIGHTNING
    if framework is not LIGHTNING:
        return not_checked(framework, link)
    may_be_more = None in options
    key = options.get("monitor", UNKNOWN if may_be_more else None)
    if key is None:
        return None
    if type(key) is not str:
        return unknown_key(link)
    means_a_step = (
        may_be_more
        or not _STEP_OPTIONS.isdisjoint(options)
        or options.get("save_top_k") in (-1, UNKNOWN)
        or options.get("interval") in ("step", UNKNOWN)
    )
    is_off = options.get("save_top_k") == 0 or options.get("every_n_epochs") == 0
    mode = options.get("mode", UNKNOWN if may_be_more else "min")
    if is_off or options.get("save_top_k") == -1:  # it picks no best
        mode = None
    watch = Watch(cls.rpartition(".")[2], key, mode, each_epoch=not means_a_step)
    is_lenient = options.get("strict", True) is not True
    return SourceMonitor(watch, link, tentative=is_off or is_lenient)


def not_checked(framework: Framework, link: Link) -> Skip:
    """The skip for a monitor of another framework than Lightning."""
    return Skip("monitor", link.place, f"the monitors of {framework.title} are not checked")


def unknown_key(link: Link) -> Skip:
    """The skip for a monitor whose key the source does not tell."""
    return Skip("monitor", link.place, "its key is only known at run time")


def setting(key: str, link: Link, mode: Value = None) -> SourceMonitor:
    """The monitor for a setting that is only named like one."""
    return SourceMonitor(Watch("This setting", key, mode), link, tentative=True)


def monitors_in(file: Scope, signs: Signs) -> list[tuple[int, SourceMonitor | Skip]]:
    """The monitors of a file with their lines, and then the other settings named like one."""
    source = file.source
    names = list(signs.words)
    for node in source.nodes_near("onitor", "ONITOR", *names):
        if isinstance(node, ast.alias) and node.asname and node.name in signs.words:
            names.append(node.asname)
    nodes = source.nodes_near("onitor", "ONITOR", *names)

    found: dict[ast.expr, SourceMonitor | Skip] = {}
    taken: set[ast.expr] = set()  # the options of these, which are no further settings
    for node in nodes:
        if not isinstance(node, ast.Call | ast.Dict):
            continue
        given = _given(node)
        option, other = signs.other_framework(given)
        monitor: SourceMonitor | Skip | None
        if other and file.value(given[option]):
            monitor = not_checked(other, source.link(option, node))
        elif _is_scheduler(node, given, file):
            monitor = _scheduler(node, given, file)
        elif isinstance(node, ast.Dict):
            continue
        elif cls := _monitor_class(node, given, names, file):
            monitor = _callback(cls, node, given, file)
        elif signs.settings and _hides_a_monitor(node, given, file):
            monitor = unknown_key(source.link("monitor", node))
        else:
            continue
        taken.update(given.values())
        if monitor:
            found[node] = monitor

    known = {node: it for node, it in found.items() if isinstance(it, SourceMonitor)}
    _add_rivals(known, nodes, file)
    monitors = [(node.lineno, monitor) for node, monitor in found.items()]
    if signs.settings:
        monitors += _settings(nodes, taken, {monitor.key for monitor in known.values()}, file)
    return monitors


def _add_rivals(monitors: dict[ast.expr, SourceMonitor], nodes: list[ast.AST], file: Scope) -> None:
    """Tell each monitor of the earlier ones in its function that can be in the same run."""
    if len({monitor.watch.mode == "max" for monitor in monitors.values()}) < 2:
        return
    source = file.source
    runs = Counter(source.around(call.lineno) for call in source.calls("Trainer"))
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    earlier: dict[object, list[tuple[Watch, dict[ast.AST, object]]]] = defaultdict(list)
    for node in sorted(monitors, key=lambda node: (node.lineno, node.col_offset)):
        monitor = monitors[node]
        function = source.around(node.lineno)
        arms = _arms(node, parents)
        if runs[function] > 1:
            continue
        for other, other_arms in earlier[function, monitor.key]:
            is_exclusive = any(arms.get(fork, arm) != arm for fork, arm in other_arms.items())
            # Under another condition, one of the same class may well replace it.
            may_replace = arms != other_arms and other.watcher == monitor.watch.watcher
            if not is_exclusive and not may_replace:
                monitor.rivals.append(other)
        earlier[function, monitor.key].append((monitor.watch, arms))


def _arms(node: ast.AST, parents: dict[ast.AST, ast.AST]) -> dict[ast.AST, object]:
    """Each choice that lies around a node, with the alternative that holds it."""
    arms: dict[ast.AST, object] = {}
    while parent := parents.get(node):
        if isinstance(parent, ast.If | ast.Try):
            arms[parent] = node in parent.body
        elif isinstance(parent, ast.IfExp | ast.Match | ast.Dict):
            arms[parent] = node
        node = parent
    return arms


def _settings(
    nodes: list[ast.AST], taken: set[ast.expr], keys: set[str], file: Scope
) -> Iterator[tuple[int, SourceMonitor | Skip]]:
    """The settings that are named like a monitor, unless they only repeat one of `keys`."""
    for node in nodes:
        # As in `config["monitor"] = key`. A variable of unknown value counts where it is used.
        sets_an_item = any(isinstance(target, ast.Subscript) for target in targets(node))
        for name, value in named_values(node):
            if value in taken or not SETTING.fullmatch(name):
                continue
            link = file.source.link(name, value)
            key = "".join(strings([value]))
            if key and key not in keys:
                yield value.lineno, setting(key, link)
            elif sets_an_item and name == "monitor" and not isinstance(value, ast.Constant):
                yield value.lineno, unknown_key(link)


def _given(node: ast.Call | ast.Dict) -> _Given:
    if isinstance(node, ast.Call):
        return {word.arg: word.value for word in node.keywords}
    keys = [str(key.value) if isinstance(key, ast.Constant) else None for key in node.keys]
    return dict(zip(keys, node.values, strict=True))


def _monitor_class(node: ast.Call, given: _Given, names: list[str], file: Scope) -> Value:
    """The class that a call makes, if it is a monitor class or a subclass of one; else None."""
    if "monitor" not in given and last_name(node.func) not in names:
        return None  # and not worth parsing a file for
    made = file.value(node.func)
    return made if is_monitor_class(made) else None


def _hides_a_monitor(node: ast.Call, given: _Given, file: Scope) -> bool:
    """Whether a call leaves it to a library, or to `partial`, to make a monitor of unknown key."""
    if "monitor" in given:
        # A literal is judged as a setting, and the project's own code where it makes the monitor.
        if isinstance(given["monitor"], ast.Constant) or dotted(node.func).startswith(
            ("self.", ".")
        ):
            return False
        return not isinstance(file.value(node.func), Function | SourceClass)
    if last_name(node.func) == "partial" and node.args:
        return is_monitor_class(file.value(node.args[0]))
    return False


def _callback(
    cls: External | SourceClass, node: ast.Call, given: _Given, file: Scope
) -> SourceMonitor | Skip | None:
    link = file.source.link(cls.name, node)
    if isinstance(cls, SourceClass):
        key = file.value(given["monitor"]) if "monitor" in given else UNKNOWN
        if type(key) is str and cls.framework is LIGHTNING:
            return setting(key, link)
        return Skip("monitor", link.place, f"`{cls.name}` may find its key in a way of its own")
    options = {name: file.value(value) for name, value in given.items()}
    if node.args and cls.name.endswith("EarlyStopping"):
        options["monitor"] = file.value(node.args[0])
    if len(node.args) > 1 or "mode" in file.source.stored_on_others:
        options["mode"] = UNKNOWN
    if "monitor" in file.source.stored_on_others:
        options["monitor"] = UNKNOWN  # the file sets it afterwards
    return monitor_of(cls.name, options, link)


def _is_scheduler(node: ast.expr, given: _Given, file: Scope) -> bool:
    is_dict = not isinstance(node, ast.Call) or dotted(node.func) == "dict"
    if not (is_dict and "monitor" in given and given.keys() & {"scheduler", "lr_scheduler"}):
        return False
    if module_around(file, node.lineno):
        return True
    # In another function, a literal key counts as a setting.
    return bool(file.source.around(node.lineno)) and not strings([given["monitor"]])


def _scheduler(node: ast.expr, given: _Given, file: Scope) -> SourceMonitor | Skip | None:
    """The dict that a module gives with its optimizers. Only a plateau scheduler reads its key."""
    function = file.source.around(node.lineno)[-1]
    module = module_around(file, node.lineno)
    names = _torch_schedulers(function, file)
    is_plateau = "ReduceLROnPlateau" in names
    if names and not is_plateau:
        return None
    owner = "The plateau scheduler" if is_plateau else "The scheduler"
    link = file.source.link(owner, node)
    if module and any(source.mentions("automatic_optimization") for source in module.sources):
        return Skip("monitor", link.place, "the module may step its schedulers by itself")
    options = {name: file.value(value) for name, value in given.items()}
    options["mode"] = _plateau_mode(function, file)
    monitor = monitor_of(owner, options, link)
    if isinstance(monitor, SourceMonitor):
        monitor.tentative |= not is_plateau or None in given or module is None
    return monitor


def _plateau_mode(function: ast.AST, file: Scope) -> Value:
    """The mode of the one plateau scheduler that a function makes, if that is known."""
    calls = [it for it in ast.walk(function) if isinstance(it, ast.Call)]
    plateaus = [call for call in calls if last_name(call.func) == "ReduceLROnPlateau"]
    if len(plateaus) != 1:
        return UNKNOWN
    given = _given(plateaus[0])
    if "mode" in given:
        return file.value(given["mode"])
    if len(plateaus[0].args) > 1:
        return file.value(plateaus[0].args[1])
    return UNKNOWN if None in given else "min"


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
