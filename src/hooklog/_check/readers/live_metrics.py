"""HL012: a torchmetrics object that is computed again and again, and never reset."""

import ast
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from hooklog._check.evaluator.values import Function
from hooklog._check.finding import Finding
from hooklog._check.readers.live import LiveClass, has_base
from hooklog._check.syntax import last_name

# These are often meant to span the whole run: the best value so far, or the tokens seen.
_CUMULATIVE = ("MaxMetric", "MinMetric", "SumMetric", "MinMaxMetric", "Running", "MetricTracker")
_KEEP_THE_STATE = ("create", "update", "forward", "compute", "to", "items", "keys")


class _Use(NamedTuple):
    """Code does `action` to the attribute `name`. An empty action may be anything."""

    name: str | None
    action: str
    node: ast.expr
    method: Function
    cls: LiveClass


def never_reset(classes: Sequence[LiveClass]) -> Iterator[Finding]:
    """The metrics that the code of these classes does nothing with but update and compute."""
    names = {name for cls in classes for name in _metrics_of(cls)}
    uses = list(chain(*map(_uses, classes))) if names else []
    # A `reset` of something under another name, as in a loop, may be of any metric.
    if {use.name for use in uses if use.action == "reset"} <= names:
        for name in sorted(names):
            yield from _judge(name, [use for use in uses if use.name == name])


def _judge(name: str, uses: list[_Use]) -> Iterator[Finding]:
    computed = next((use for use in uses if use.action == "compute" and _may_repeat(use)), None)
    if computed and all(use.action in _KEEP_THE_STATE for use in uses):
        step = computed.method.source.step(computed.method.name, computed.node)
        message = f"`{name}` is computed and never reset, so each value mixes in earlier epochs."
        fix = f"Call `{name}.reset()` after `compute()`, or log the metric object itself."
        yield Finding("HL012", step.place, message, fix, step.name, (step,))


def _metrics_of(cls: LiveClass) -> Iterator[str]:
    for name, part in cls.attributes.items():
        is_metric = has_base(part, "torchmetrics", "Metric", "MetricCollection")
        if is_metric and not has_base(part, "torchmetrics", *_CUMULATIVE):
            yield name


def _uses(cls: LiveClass) -> Iterator[_Use]:
    for method in cls.methods().values():
        for parent in ast.walk(method.node):
            if isinstance(parent, ast.Attribute):
                yield _Use(last_name(parent.value), parent.attr, parent, method, cls)
                continue
            for node in ast.iter_child_nodes(parent):
                if isinstance(node, ast.Attribute):
                    yield _Use(node.attr, _action(node, parent, method), node, method, cls)


def _action(node: ast.Attribute, parent: ast.AST, method: Function) -> str:
    if isinstance(parent, ast.Call) and parent.func is node:
        return "forward"
    return (
        "create" if isinstance(node.ctx, ast.Store) and method.name in ("__init__", "setup") else ""
    )


def _may_repeat(use: _Use) -> bool:
    name = use.method.name
    is_last = name in ("on_train_end", "on_fit_end", "teardown")
    return not is_last and use.cls.framework.stage_of(name) not in ("test", "predict")
