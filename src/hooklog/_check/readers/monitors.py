"""The monitors that a Python file makes, and what the options of any monitor mean."""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from hooklog._check.evaluator.values import UNKNOWN, External, Value
from hooklog._check.finding import Skip
from hooklog._check.frameworks import FRAMEWORKS, LIGHTNING, ClassKind, Framework, framework_of
from hooklog._check.place import Step
from hooklog._check.readers.classes import SourceClass
from hooklog._check.readers.scope import Scope
from hooklog._check.readers.usage import named_values
from hooklog._check.source import Definition, dotted, last_name

# The name of a setting that probably ends up as a monitor's key.
SETTING = re.compile(r"(.*[._ -])?monitor(ed)?([_-](metric|key|name|var))?", re.IGNORECASE)

_CLASSES = {name for framework in FRAMEWORKS for name in framework.monitors.classes}
_NEAR = ("onitor", "ONITOR", *sorted(_CLASSES))
_BY_STEP = {"every_n_train_steps", "train_time_interval", None}
_FOR_DIVERGENCE = {"check_finite", "divergence_threshold"}  # which one batch is enough to show

Options = Mapping[str | None, Value]  # None stands for further ones that are unknown


class Site(NamedTuple):
    """A monitor as it is written, before it is paired with models. See `Monitor`."""

    owner: str
    key: str
    step: Step
    each_epoch: bool = False
    tentative: bool = False


def site_of(framework: Framework, owner: str, options: Options, step: Step) -> list[Site | Skip]:
    """The monitor that a framework's class makes with these options, if it makes one."""
    key = options.get(framework.monitors.option, UNKNOWN if None in options else None)
    if key is None or _is_turned_off(options):
        return []
    if framework is not LIGHTNING:
        return [Skip("monitor", step.place, f"the monitors of {framework.title} are not checked")]
    if type(key) is not str:
        return [Skip("monitor", step.place, "its key is only known at run time")]
    step_is_meant = options.keys() & (_BY_STEP | _FOR_DIVERGENCE) or options.get("save_top_k") == -1
    by_epoch = not step_is_meant and options.get("interval", "epoch") == "epoch"
    return [Site(owner, key, step, by_epoch, tentative=options.get("strict", True) is not True)]


def _is_turned_off(options: Options) -> bool:
    never = options.get("every_n_epochs") == 0 and not options.keys() & _BY_STEP
    return never or options.get("save_top_k") == 0 or options.get("strict") is False


def monitor_class(name: str) -> Framework | None:
    """The framework whose monitoring class has this dotted name, if there is one."""
    framework = framework_of(name)
    return framework if framework and name.split(".")[-1] in framework.monitors.classes else None


def sites(file: Scope) -> list[Site | Skip]:
    """The monitors of a file, and then the other settings that are named like one."""
    found: list[Site | Skip] = []
    taken: set[ast.expr] = set()
    nodes = file.source.nodes_near(*_NEAR)
    for node in nodes:
        if isinstance(node, ast.Call | ast.Dict) and (made := _made_by(node, file)) is not None:
            found += made
            taken.update(_given(node).values())
    keys = {site.key for site in found if isinstance(site, Site)}
    return found + [it for it in _settings(nodes, taken, file) if it.key not in keys]


def _settings(nodes: list[ast.AST], taken: set[ast.expr], file: Scope) -> Iterator[Site]:
    for name, value in (pair for node in nodes for pair in named_values(node)):
        key = value.value if isinstance(value, ast.Constant) else None
        if key and isinstance(key, str) and SETTING.fullmatch(name) and value not in taken:
            yield Site("This setting", key, file.source.step(name, value), tentative=True)


def _given(node: ast.Call | ast.Dict) -> dict[str | None, ast.expr]:
    if isinstance(node, ast.Call):
        return {word.arg: word.value for word in node.keywords}
    keys = [str(key.value) if isinstance(key, ast.Constant) else None for key in node.keys]
    return dict(zip(keys, node.values, strict=True))


def _made_by(node: ast.Call | ast.Dict, file: Scope) -> list[Site | Skip] | None:
    """None if the node is no monitor's; nothing if it is one that is turned off."""
    given = _given(node)
    if isinstance(node, ast.Dict) or dotted(node.func) == "dict":
        is_scheduler = "monitor" in given and given.keys() & {"scheduler", "lr_scheduler"}
        return _scheduler(node, given, file) if is_scheduler else None
    if "monitor" in given or last_name(node.func) in _CLASSES:
        return _callback(node, given, file)
    return None


def _callback(
    node: ast.Call, given: dict[str | None, ast.expr], file: Scope
) -> list[Site | Skip] | None:
    made = file.value(node.func)
    if type(made) is not External or (framework := monitor_class(made.name)) is None:
        return None
    owner = made.name.rpartition(".")[2]
    if node.args and owner in framework.monitors.key_comes_first:
        given["monitor"] = node.args[0]
    options = {name: file.value(value) for name, value in given.items()}
    if "monitor" in file.source.stored_on_others:
        options["monitor"] = UNKNOWN  # the file sets it afterwards
    return site_of(framework, owner, options, file.source.step(owner, node))


def _scheduler(
    node: ast.expr, given: dict[str | None, ast.expr], file: Scope
) -> list[Site | Skip] | None:
    """The dict that `configure_optimizers` returns. Only a plateau scheduler reads its monitor."""
    parents, cls = file.source.around(node.lineno), module_around(file, node.lineno)
    if cls is None:
        return None
    is_plateau = _makes_a_plateau_scheduler(parents[-1], file)
    if is_plateau is False or any(it.mentions("automatic_optimization") for it in cls.sources):
        return []
    owner = "The plateau scheduler" if is_plateau else "The scheduler"
    options = {name: file.value(value) for name, value in given.items()}
    found = site_of(LIGHTNING, owner, options, file.source.step(owner, node))
    return found if is_plateau and None not in given else list(map(as_tentative, found))


def as_tentative(site: Site | Skip) -> Site | Skip:
    """The site as one that may not be in force."""
    return site._replace(tentative=True) if isinstance(site, Site) else site


def _makes_a_plateau_scheduler(function: Definition, file: Scope) -> bool | None:
    """None if the function names none of torch's schedulers."""
    nodes = [it for it in ast.walk(function) if isinstance(it, ast.Name | ast.Attribute)]
    values = [file.value(it) for it in nodes if re.search("Plateau|LR|Warm", str(last_name(it)))]
    names = [it.name for it in values if type(it) is External and "lr_scheduler." in it.name]
    return any(name.endswith("ReduceLROnPlateau") for name in names) if names else None


def module_around(file: Scope, line: int) -> SourceClass | None:
    """The innermost Lightning module whose definition holds a line."""
    parents = file.source.around(line)
    for depth in range(len(parents), 0, -1):
        if is_module(cls := file.inner(*parents[:depth]).cls):
            assert isinstance(cls, SourceClass)
            return cls
    return None


def is_module(cls: Value) -> bool:
    """Whether a value is a Lightning module that has source."""
    is_lightning = isinstance(cls, SourceClass) and cls.framework is LIGHTNING
    return is_lightning and cls.kind is ClassKind.MODULE
