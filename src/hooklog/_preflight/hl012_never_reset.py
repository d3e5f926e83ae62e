"""HL012: a torchmetrics object that is computed again and again, and never reset."""

import ast
from collections.abc import Iterator, Sequence

from hooklog._check.evaluator.values import Function
from hooklog._check.finding import CheckFinding
from hooklog._check.frameworks import LIGHTNING
from hooklog._check.syntax import last_name
from hooklog._preflight.live import LiveClass, has_base

# These are often meant to span the whole run: the best value so far, or the tokens seen.
_CUMULATIVE = ("MaxMetric", "MinMetric", "SumMetric", "MinMaxMetric", "Running", "MetricTracker")
_KEEP_THE_STATE = ("update", "forward", "compute", "to", "items", "keys")

_Use = tuple[ast.Attribute, ast.AST, Function]  # an attribute, the node around it, and its method


def never_reset(classes: Sequence[LiveClass]) -> Iterator[CheckFinding]:
    """The metrics that the code of these classes does nothing with but update and compute."""
    metrics = {name for cls in classes for name, it in cls.attributes.items() if _is_metric(it)}
    uses = list(_attributes_in(classes)) if metrics else []
    # A `reset` of something under another name, as in a loop, may be of any metric.
    if {last_name(node.value) for node, _, _ in uses if node.attr == "reset"} <= metrics:
        yield from filter(None, (_judge(name, uses) for name in sorted(metrics)))


def _judge(name: str, uses: list[_Use]) -> CheckFinding | None:
    if not all(_keeps_the_state(*use) for use in uses if use[0].attr == name):
        return None
    for node, _, method in uses:
        if (last_name(node.value), node.attr) == (name, "compute") and _may_repeat(method.name):
            link = method.source.link(method.name, node)
            message = f"`{name}` is computed and never reset, so its values mix in earlier epochs."
            fix = f"Call `{name}.reset()` after `compute()`, or log the metric object itself."
            return CheckFinding("HL012", link.place, message, fix, link.name, (link,))
    return None


def _is_metric(thing: object) -> bool:
    is_metric = has_base(thing, "torchmetrics", "Metric", "MetricCollection")
    return is_metric and not has_base(thing, "torchmetrics", *_CUMULATIVE)


def _attributes_in(classes: Sequence[LiveClass]) -> Iterator[_Use]:
    for method in [method for cls in classes for method in cls.methods.values()]:
        for parent in ast.walk(method.node):
            children = ast.iter_child_nodes(parent)
            yield from ((it, parent, method) for it in children if isinstance(it, ast.Attribute))


def _keeps_the_state(node: ast.Attribute, parent: ast.AST, method: Function) -> bool:
    if isinstance(node.ctx, ast.Store):
        return method.name in ("__init__", "setup")
    is_called = isinstance(parent, ast.Call) and parent.func is node
    return is_called or (isinstance(parent, ast.Attribute) and parent.attr in _KEEP_THE_STATE)


def _may_repeat(method: str) -> bool:
    is_last = method in ("on_train_end", "on_fit_end", "teardown")
    return not is_last and LIGHTNING.stage_of(method) not in ("test", "predict")
