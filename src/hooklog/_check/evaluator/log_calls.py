"""Adds to a trace what a logging method, or another method of a logbook, is called with."""

import ast
from dataclasses import replace

from hooklog._check.evaluator.tracer import Tracer
from hooklog._check.evaluator.values import (
    MISSING,
    UNKNOWN,
    DictValue,
    EpochValue,
    Hook,
    Instance,
    LogbookValue,
    MetricValue,
    Value,
    known_text,
    pattern_of,
)
from hooklog._check.facts import Branch, BranchKind, LogCall, MonitorCall
from hooklog._check.frameworks import LOGBOOK, LogMethod
from hooklog._check.place import Link
from hooklog._core.monitors import Level, Logged
from hooklog._core.validator import Validator


def add_log_call(
    tracer: Tracer,
    method: LogMethod,
    args: list[Value],
    options: DictValue,
    link: Link,
    node: ast.Call,
    is_in_override: bool,
) -> None:
    """Add a call for each key. `args` begins with the object that logs."""
    call = _new_call(tracer, method, args, options, tracer.path_to(link))
    if is_in_override:  # a fault lies in the call of the overriding `log`
        is_log = [it.name in tracer.framework.log for it in call.path]
        call.path = call.path[: is_log.index(True) + 1]
    given = [call.arguments.get(name, UNKNOWN) for name in method.positional]
    given += [UNKNOWN, UNKNOWN]  # a home-made method's parameters may be unknown
    if method.takes_dict:
        logged = given[0].as_dict() if type(given[0]) is MetricValue else given[0]
        table = DictValue().update(logged)
        items = table.items
        if not table.exact:  # it may lack any of these keys
            call.branches += (Branch(BranchKind.LIKELY),)
    else:
        items = {given[0]: given[1]}
    # A test of the value's type may lie among the conditions, so only a literal counts there.
    written = node.args[:1] if method.takes_dict else node.args[1:2]
    is_literal = any(isinstance(it, ast.Constant | ast.JoinedStr | ast.Dict) for it in written)
    if tracer.branches and not is_literal:
        items = dict.fromkeys(items, UNKNOWN)
    tracer.work += len(items)
    for key, value in items.items():
        tracer.trace.calls.append(replace(call, key=pattern_of(key), value=value))


def _new_call(
    tracer: Tracer, method: LogMethod, args: list[Value], options: DictValue, path: tuple[Link, ...]
) -> LogCall:
    """The fact of a call at this point, as yet without a key or a value."""
    owner, *args = args or [UNKNOWN]
    arguments = {name: value for name, value in options.items.items() if type(name) is str}
    for index, value in enumerate(arg for arg in args if arg is not MISSING):
        name = method.positional[index] if index < len(method.positional) else str(index + 1)
        arguments[name] = value
    framework, validator, hook = tracer.framework, tracer.context.validator, tracer.hook
    if type(owner) is LogbookValue:
        rules = owner.registry.rules
        if rules is None:
            rules = tracer.context.logbook_rules
        framework = LOGBOOK
        validator = None if rules is None else Validator(rules)
        if (named := arguments.get("hook")) is not None:
            hook = Hook(known_text(named), is_named=True)
    is_complete = options.exact and MISSING not in args[-1:]
    branches = tuple(tracer.branches)
    call = LogCall(framework, method, validator, arguments, is_complete, path, branches)
    call.origin = path[-1].place

    has_rule = validator is not None and str(hook.name) in validator.registry
    if has_rule or (framework is LOGBOOK and hook.is_named):
        call.hook, call.stage = hook.name, hook.stage
    # Where the rules have stages, any hook may begin an epoch.
    if validator and not validator.registry.loop.places and not tracer.loose_epochs:
        call.stage = call.stage or tracer.stage
    if call.hook or call.stage or tracer.has_begun_epoch:
        inner = branches[tracer.outer_branches :]
        call.is_under_a_test = any(it.is_test and it.kind < BranchKind.IN_LOG for it in inner)
    if type(owner) is Instance:
        call.caller = owner.kind
        if owner.cls:
            call.overridable, call.has_mixin = owner.cls.has_unknown_base, owner.cls.has_mixin
    return call


def call_logbook(tracer: Tracer, args: list[Value], options: DictValue, link: Link) -> Value:
    """The result of the logbook's method that `link` names. `args` begins with the logbook."""
    trace = tracer.trace
    method = link.name
    book = args[0]

    def argument(index: int | None, name: str, default: Value = UNKNOWN) -> Value:
        if MISSING in args:
            return options.items.get(name, UNKNOWN)
        if index is not None and index < len(args):
            return args[index]
        return options.items.get(name, default if options.exact else UNKNOWN)

    if method == "monitor":
        key = argument(1, "key")
        mode = argument(None, "mode", "min")
        branches = tuple(tracer.branches)
        trace.monitors.append(MonitorCall(book, key, argument(None, "stage"), mode, link, branches))
    elif method == "derive":
        name = pattern_of(argument(1, "name"))
        trace.logbook_keys += [Logged(name), Logged(f"{name}_epoch")]
    elif method == "timer":
        trace.logbook_keys.append(Logged("time/" + pattern_of(argument(1, "name"))))
    else:  # it begins an epoch
        stage = known_text(argument(2 if method == "steps" else 1, "stage", "train"))
        if method == "steps" and argument(None, "timing") is not False:
            level: Level = "step" if stage == "train" else "epoch"
            trace.logbook_keys += [Logged(it, stage, level) for it in ("time/step", "time/data")]
        if method == "begin_epoch":
            tracer.has_begun_epoch = True
            tracer.outer_branches = len(tracer.branches)
        tracer.loose_epochs += 1  # until a `for` or a `with` takes it
        return EpochValue(stage)
    return UNKNOWN
