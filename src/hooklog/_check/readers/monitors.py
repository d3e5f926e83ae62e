"""The monitors that a Python file makes, and what the options of any monitor mean."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeGuard

from hooklog._check.evaluator.scope import Scope
from hooklog._check.evaluator.values import UNKNOWN, External, Value
from hooklog._check.finding import Link, Skip
from hooklog._check.frameworks import FRAMEWORKS, LIGHTNING, ClassKind, Framework, framework_of
from hooklog._check.keys import SourceMonitor
from hooklog._check.outline import Guards
from hooklog._check.readers.classes import SourceClass
from hooklog._check.syntax import dotted, last_name, named_values, strings, targets
from hooklog._core.monitors import Watch

# The name of a setting that probably ends up as a monitor's key.
SETTING = re.compile(r"(.*[._ -])?monitor(ed)?([_-](metric|key|name|var))?", re.IGNORECASE)

# With one of these options, a single batch's value is meant.
_STEP_OPTIONS = (
    "every_n_train_steps",
    "train_time_interval",
    "check_finite",
    "divergence_threshold",
)
_Given = dict[str | None, ast.expr]  # None stands for further options, as after `**`
_Node = ast.Call | ast.Dict
MonitorOrSkip = SourceMonitor | Skip


class Signs(NamedTuple):
    """What makes a call or a setting a monitor, in one project."""

    words: list[str]  # the frameworks' monitor classes and options, and the project's subclasses
    settings: bool  # whether a setting that is named like a monitor counts
    imports: Callable[..., bool]  # whether the project imports one of some packages

    def other_framework(self, option: str) -> Framework | None:
        """The framework other than Lightning whose monitor an option of this name makes."""
        found = (it for it in FRAMEWORKS if option in it.monitor_options)
        return next((it for it in found if self.imports(*it.packages)), None)


def is_monitor_class(cls: Value) -> bool:
    """Whether a value is a framework's class that monitors a key, or a subclass of one."""
    if isinstance(cls, SourceClass):
        return any(is_monitor_class(base) for base in cls.mro if type(base) is External)
    framework = framework_of(cls.name) if type(cls) is External else None
    return framework is not None and cls.name.rpartition(".")[2] in framework.monitor_classes


def monitor_of(cls: str, options: Mapping[str | None, Value], link: Link) -> MonitorOrSkip | None:
    """The monitor that a class or a scheduler, by its name, makes with these options, if any."""
    framework = framework_of(cls) or LIGHTNING
    if framework is not LIGHTNING:
        return not_checked(framework, link)
    may_be_more = None in options
    key = options.get("monitor", UNKNOWN if may_be_more else None)
    if type(key) is not str:
        return None if key is None else unknown_key(link)
    saved = options.get("save_top_k")
    is_off = 0 in (saved, options.get("every_n_epochs"))
    picks_the_best = not is_off and saved != -1
    default_mode = UNKNOWN if may_be_more else "min"
    mode = options.get("mode", default_mode) if picks_the_best else None
    may_mean_a_step = (
        not options.keys().isdisjoint([None, *_STEP_OPTIONS])
        or saved in (-1, UNKNOWN)
        or options.get("interval") in ("step", UNKNOWN)
    )
    watch = Watch(cls.rpartition(".")[2], key, mode, each_epoch=not may_mean_a_step)
    return SourceMonitor(watch, link, tentative=is_off or options.get("strict", True) is not True)


def not_checked(framework: Framework, link: Link) -> Skip:
    """The skip for a monitor of another framework than Lightning."""
    return Skip("monitor", link.place, f"the monitors of {framework.title} are not checked")


def unknown_key(link: Link) -> Skip:
    """The skip for a monitor whose key the source does not tell."""
    return Skip("monitor", link.place, "its key is only known at run time")


def setting(key: str, link: Link, mode: Value = None) -> SourceMonitor:
    """The monitor for a setting that is only named like one."""
    return SourceMonitor(Watch("This setting", key, mode), link, tentative=True)


def monitors_in(file: Scope, signs: Signs) -> Iterator[tuple[int, MonitorOrSkip]]:
    """The monitors of a file with their lines, and then the other settings named like one."""
    nodes = file.source.nodes_near("onitor", "ONITOR", *signs.words)
    aliases = [it.asname for it in nodes if isinstance(it, ast.alias) and it.name in signs.words]
    names = [*signs.words, *filter(None, aliases)]
    nodes = file.source.nodes_near("onitor", "ONITOR", *names)
    made = dict(_made(nodes, names, file))
    _add_rivals({node: it for node, it in made.items() if isinstance(it, SourceMonitor)}, file)
    yield from ((node.lineno, monitor) for node, monitor in made.items() if monitor)
    yield from _settings(nodes, made, signs, file)


def _settings(
    nodes: list[ast.AST], made: dict[_Node, MonitorOrSkip | None], signs: Signs, file: Scope
) -> Iterator[tuple[int, MonitorOrSkip]]:
    """The settings that are no option of a monitor in `made`, and do not repeat the key of one."""
    options = {value for node in made for value in _given(node).values()}
    keys = {monitor.key for monitor in made.values() if isinstance(monitor, SourceMonitor)}
    for node in nodes:
        for name, value in named_values(node):
            is_repeat = value in options or getattr(value, "value", None) in keys
            if not is_repeat and (monitor := _setting(node, name, value, signs, file)):
                yield value.lineno, monitor


def _made(
    nodes: list[ast.AST], names: list[str], file: Scope
) -> Iterator[tuple[_Node, MonitorOrSkip | None]]:
    """Each node that makes a monitor class or names a scheduler, with its monitor if it has one."""
    for node in nodes:
        if isinstance(node, ast.Call) and (cls := _monitor_class(node, names, file)):
            yield node, _callback(cls, node, file)
        elif isinstance(node, _Node) and _is_scheduler(node, file):
            yield node, _scheduler(node, file)


def _setting(
    node: ast.AST, name: str, value: ast.expr, signs: Signs, file: Scope
) -> MonitorOrSkip | None:
    """The monitor that a value may be for, which `node` gives to something of this name."""
    if (other := signs.other_framework(name)) and file.value(value):
        return not_checked(other, file.source.link(name, value))
    if not signs.settings or not SETTING.fullmatch(name):
        return None
    if key := "".join(strings([value])):
        return setting(key, file.source.link(name, value))
    # A variable of unknown value counts where it is passed on.
    sets_an_item = any(isinstance(target, ast.Subscript) for target in targets(node))
    is_passed_on = sets_an_item or isinstance(node, ast.keyword | ast.Dict)
    if name == "monitor" and is_passed_on and not isinstance(value, ast.Constant):
        return unknown_key(file.source.link(name, value))
    return None


def _add_rivals(monitors: dict[_Node, SourceMonitor], file: Scope) -> None:
    """Tell each monitor of the earlier ones in its function that can be in the same run."""
    if len({monitor.watch.mode == "max" for monitor in monitors.values()}) < 2:
        return
    source = file.source
    trainers = Counter(source.around(call.lineno) for call in source.calls("Trainer"))
    earlier: dict[object, list[tuple[Watch, Guards]]] = defaultdict(list)
    for node in sorted(monitors, key=lambda node: (node.lineno, node.col_offset)):
        monitor = monitors[node]
        function = source.around(node.lineno)
        if trainers[function] > 1:
            continue
        guards = file.inner(*function).outline.sites.get(node, ())
        opposite = {(it.test, not it.arm) for it in guards}
        for other, its_guards in earlier[function, monitor.key]:
            # Under another condition, one of the same class may well replace it.
            may_replace = guards != its_guards and other.watcher == monitor.watch.watcher
            if not may_replace and opposite.isdisjoint((it.test, it.arm) for it in its_guards):
                monitor.rivals.append(other)
        earlier[function, monitor.key].append((monitor.watch, guards))


def _given(node: _Node) -> _Given:
    if isinstance(node, ast.Call):
        return {word.arg: word.value for word in node.keywords}
    keys = [str(key.value) if isinstance(key, ast.Constant) else None for key in node.keys]
    return dict(zip(keys, node.values, strict=True))


def _monitor_class(node: ast.Call, names: list[str], file: Scope) -> Value:
    """The class that a call or a `partial` makes, if it is a monitor class; else None."""
    function = node.args[0] if last_name(node.func) == "partial" and node.args else node.func
    if "monitor" not in _given(node) and last_name(function) not in names:
        return None  # and not worth parsing a file for
    made = file.value(function)
    return made if is_monitor_class(made) else None


def _callback(cls: External | SourceClass, node: ast.Call, file: Scope) -> MonitorOrSkip | None:
    link = file.source.link(cls.name, node)
    options = {name: file.value(value) for name, value in _given(node).items()}
    if isinstance(cls, SourceClass):
        if type(options.get("monitor")) is str and cls.framework is LIGHTNING:
            return setting(options["monitor"], link)
        return Skip("monitor", link.place, f"`{cls.name}` may find its key in a way of its own")
    if len(node.args) > 1 or last_name(node.func) == "partial":
        options[None] = UNKNOWN
    if node.args and cls.name.endswith("EarlyStopping"):
        options.setdefault("monitor", file.value(node.args[0]))
    # The file may set these afterwards.
    options.update(dict.fromkeys(file.source.stored_on_others & {"monitor", "mode"}, UNKNOWN))
    return monitor_of(cls.name, options, link)


def _is_scheduler(node: _Node, file: Scope) -> bool:
    """Whether a node is a dict in which a module names a scheduler and its key."""
    given = _given(node) if isinstance(node, ast.Dict) or dotted(node.func) == "dict" else {}
    has_keys = "monitor" in given and given.keys() & {"scheduler", "lr_scheduler"}
    return bool(has_keys and module_around(file, node.lineno))


def _scheduler(node: _Node, file: Scope) -> MonitorOrSkip | None:
    """The monitor of a scheduler's dict. Only a plateau scheduler reads its key."""
    module = module_around(file, node.lineno)
    scope = file.inner(*file.source.around(node.lineno))
    calls = [it for it in scope.outline.sites if _is_torch_scheduler(it, file)]
    plateaus = [call for call in calls if last_name(call.func) == "ReduceLROnPlateau"]
    if calls and not file.source.mentions("ReduceLROnPlateau"):
        return None
    owner = "The plateau scheduler" if plateaus else "The scheduler"
    link = file.source.link(owner, node)
    if module and any(source.mentions("automatic_optimization") for source in module.sources):
        return Skip("monitor", link.place, "the module may step its schedulers by itself")
    options = {name: file.value(value) for name, value in _given(node).items()}
    modes = [scope.arguments_of(call).get(1, "mode", "min") for call in plateaus]
    options["mode"] = modes[0] if len(modes) == 1 else UNKNOWN
    monitor = monitor_of(owner, options, link)
    if isinstance(monitor, SourceMonitor):
        monitor.tentative |= not plateaus or None in options
    return monitor


def _is_torch_scheduler(node: ast.AST, file: Scope) -> TypeGuard[ast.Call]:
    if not isinstance(node, ast.Call) or not re.search("Plateau|LR|Warm", last_name(node.func)):
        return False
    made = file.value(node.func)
    return type(made) is External and "lr_scheduler." in made.name


def module_around(file: Scope, line: int) -> SourceClass | None:
    """The innermost Lightning module whose definition holds a line."""
    parents = file.source.around(line)
    classes = (file.inner(*parents[:depth]).cls for depth in range(len(parents), 0, -1))
    return next(filter(is_module, classes), None)


def is_module(cls: Value) -> TypeGuard[SourceClass]:
    """Whether a value is a Lightning module that has source."""
    is_lightning = isinstance(cls, SourceClass) and cls.framework is LIGHTNING
    return is_lightning and cls.kind is ClassKind.MODULE
