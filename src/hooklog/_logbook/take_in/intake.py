"""Judging a call to `log()` in full. The logbook's quick path skips this for a repeated call."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple, cast

from hooklog._core.errors import HookLogError
from hooklog._core.levels import NOWHERE, Levels
from hooklog._core.registry import Registry, Verdicts
from hooklog._core.rule import Hook, Rule, hook_name
from hooklog._core.text import did_you_mean, plain, printable
from hooklog._core.validator import Validator
from hooklog._logbook import slips
from hooklog._logbook.aggregator import Aggregator
from hooklog._logbook.errors import InvalidLogError
from hooklog._logbook.hold.epoch import Epoch, Series
from hooklog._logbook.hold.exact import REDUCTIONS, Reduce
from hooklog._logbook.hold.keys import Spec
from hooklog._logbook.hold.metrics import is_metric
from hooklog._logbook.take_in.hooks import LogbookTracker
from hooklog._logbook.values import (
    LazyScalar,
    Number,
    as_number,
    check_name,
    check_value,
    check_weight,
    is_compiling,
)

Items = Iterable[tuple[str, Any]]
# What stands for the hook in a logbook with no rules, by whether the open stage trains.
_NO_HOOK = {True: "training", False: "evaluation"}
_STAGE_DEFAULTS = Registry({_NO_HOOK[True]: "step-default", _NO_HOOK[False]: "epoch-default"})
_METRIC_DEFAULTS = Rule.epoch_default()
_MOST_IN_A_STEP = 4096  # values of one key: more than any gradient accumulation
_BETWEEN_EPOCHS = (
    "it is an epoch value, and could belong to the epoch that has ended or to the next.\n"
    "For the one that has ended, log it before the end, inside a `with book.epoch():` around the "
    "loop. For the next, log it once that has begun, or after move_to(epoch=...)."
)


class CallOptions(NamedTuple):
    """The options of one call."""

    hook: Hook | None
    on_step: bool | None
    on_epoch: bool | None
    reduce: Reduce
    weight: Any
    sync: bool


class Intake:
    """Checks the calls to `log` and `log_dict`, and adds their values to the right epoch.

    `admit` judges a call in full. `repeat` and `repeat_all` serve one that it has accepted before.
    """

    def __init__(self, validator: Validator, aggregator: Aggregator, has_rules: bool) -> None:
        self.validator = validator
        self.aggregator = aggregator
        self.tracker: LogbookTracker | None = None
        self.same_hook: Mapping[str, str] = {}
        self._defaults = None if has_rules else Validator(_STAGE_DEFAULTS)
        self.verdicts: dict[object, Verdicts] = {}  # of a logbook with no rules
        self._logged_in_forward: set[str] = set()

    @property
    def rules(self) -> "Validator | Intake":
        """What has the table of legal calls, as its `verdicts`."""
        return self.validator if self._defaults is None else self

    def admit(self, items: Items, call: CallOptions) -> None:
        """Log all of `items`, or raise. In warn mode, the numbers refused go to the summary."""
        aggregator = self.aggregator
        if is_compiling() and not aggregator.closed:  # it cannot trace a lock
            scope = self.validator.running.stack[-1]
            hook = scope.name if call.hook is None else call.hook
            self._add(aggregator.timeline.current, items, call._replace(hook=hook), scope.key)
            return
        with aggregator.lock:
            if (refusal := aggregator.refusal()) is not None:
                for name, value in items:
                    aggregator.summarise(aggregator.refuse(refusal, name, value))
            else:
                aggregator.loops.end_left()
                self._admit(items, call)

    def repeat(self, series: Series, value: object, weight: object) -> bool:
        """Log a call whose options `series` has accepted before, if its numbers are sound."""
        number = as_number(value)
        weight = _sound_weight(weight)
        if number is None or weight is None:
            return False
        self._append(series, number, weight)
        return True

    def repeat_all(self, values: Mapping[str, object], call: CallOptions) -> bool:
        """Log all of `values` if each repeats an accepted call, else none."""
        hook, on_step, on_epoch, reduce, weight, sync = call
        key = self.validator.running.stack[-1].key if hook is None else hook
        try:
            known = [self.aggregator.quick[name] for name in values]
            verdicts = self.rules.verdicts[key]
            for series in known:
                if not (
                    series.on_step is on_step
                    and series.on_epoch is on_epoch
                    and series.sync is sync
                    and series.reduce == reduce
                    and series.hook == key
                    and series.verdicts is verdicts
                ):
                    return False
        except (KeyError, TypeError, ValueError):
            return False
        numbers = list(map(as_number, values.values()))
        weight = _sound_weight(weight)
        if weight is None or None in numbers:
            return False
        for series, number in zip(known, numbers, strict=True):
            self._append(series, number, weight)
        return True

    def _append(self, series: Series, number: Number, weight: Number) -> None:
        if type(number) is type(weight) is float and series.append(number, weight):
            return
        aggregator = self.aggregator
        epoch = series.epoch
        with aggregator.lock:
            epoch.add(series, number, weight)
            if (tally := epoch.tallies["step"].get(series.name)) and tally.count > _MOST_IN_A_STEP:
                slips.check_steps_end(aggregator.timeline, epoch, aggregator.delivery)
                aggregator.delivery.finish()

    def _admit(self, items: Items, call: CallOptions) -> None:
        """Find the hook and the epoch of a call, and add its values there."""
        scope, thread = self.validator.running.in_force()
        hook = scope.name if call.hook is None else hook_name(call.hook)
        epoch = None
        if self.tracker is not None and isinstance(hook, str | None):
            epoch = self.tracker.epoch_of(hook, scope)
        epoch = epoch or self.aggregator.timeline.current_for(thread)
        items = self._without_repeats(items, epoch, hook)
        key = scope.key if call.hook is None else hook
        self.aggregator.summarise(self._add(epoch, items, call._replace(hook=hook), key))
        if self.tracker is not None:
            self.tracker.catch_up(scope.name)

    def _without_repeats(self, items: Items, epoch: Epoch, hook: str | None) -> Items:
        """Leave out the values of code that runs for the second time."""
        if is_recomputing():
            logged = self._logged_in_forward
        else:
            self._logged_in_forward.update(name for name, _ in items if isinstance(name, str))
            if hook is None or hook != epoch.repeated_hook:
                return items
            logged = epoch.restored_names
        return [
            (name, value) for name, value in items if not (isinstance(name, str) and name in logged)
        ]

    def _add(self, epoch: Epoch, items: Items, call: CallOptions, key: object) -> dict[str, float]:
        """Add `items` to `epoch`, and return those that were refused in warn mode.

        `key` is the hook as the quick path will see it.
        """
        validator = self.validator
        if self._defaults is not None and call.hook is None:
            validator = self._defaults
            call = call._replace(hook=_NO_HOOK[self.aggregator.timeline.is_training(epoch)])
            if not is_compiling():
                self.verdicts[None] = validator.registry.verdicts[call.hook]
        accepted = []
        refused: dict[str, float] = {}
        for name, value in items:
            try:
                accepted.append(self._check(validator, epoch, name, value, call))
            except HookLogError as error:
                refused |= self.aggregator.refuse(error, name, value)
        for spec, site, value, weight in accepted:
            self._store(epoch.declare(spec, site), value, weight, call, key)
        return refused

    def _check(
        self, validator: Validator, epoch: Epoch, name: str, value: Any, call: CallOptions
    ) -> tuple[Spec, str, Any, Any]:
        """Return how the value is logged, the user's line, the value and its weight; or raise."""
        metric = is_metric(value)
        on_step, on_epoch = call.on_step, call.on_epoch
        if metric:
            on_step, on_epoch = _METRIC_DEFAULTS.fill(on_step, on_epoch)
        if self._defaults is not None and not validator.registry:
            problem = "this logbook has no rules for hooks.\nOpen no hook, or give it a Registry."
            raise InvalidLogError(name, "hook", problem)
        levels, fault = validator.judge(call.hook, on_step, on_epoch, stage=epoch.stage)
        spec = self._spec_of(name, levels, fault, call, metric)
        is_in_no_hook = validator is self._defaults and not is_compiling()
        if spec.on_epoch and is_in_no_hook and self.aggregator.timeline.is_between_epochs():
            raise InvalidLogError(spec.name, "on_epoch", _BETWEEN_EPOCHS)
        if metric:
            self._check_metric(epoch, spec, value)
        else:
            value = check_value(name, value)
        weight = check_weight(name, call.weight)
        site = ""  # looking it up is slow, and only a new or a conflicting name needs it
        if spec.name not in epoch.series or epoch.series[spec.name].spec != spec:
            site = "compiled code" if is_compiling() else self.aggregator.reporter.call_site()[0]
            epoch.keys.check(spec, site)
        return spec, site, value, weight

    def _spec_of(
        self, name: str, levels: Levels, fault: HookLogError | None, call: CallOptions, metric: bool
    ) -> Spec:
        """Return how a call is logged, given the validator's ruling on it; or raise."""
        if fault is not None:
            if levels == NOWHERE:
                raise fault
            outcome = f"It is logged with on_step={levels.on_step}, on_epoch={levels.on_epoch}."
            self.aggregator.reporter.report(fault, outcome)
        name = check_name(name)
        reduce = call.reduce
        hook = plain(hook_name(cast(Hook, call.hook)))
        if levels == NOWHERE:
            problem = f"on_step and on_epoch are both False in `{printable(hook)}`"
            fix = "Pass on_step=True or on_epoch=True."
            raise InvalidLogError(name, "on_epoch", f"{problem}, so it would go nowhere.\n{fix}")
        if not isinstance(reduce, str) or reduce not in REDUCTIONS:
            problem = f"reduce={reduce!r:.60} is unknown.{did_you_mean(str(reduce), REDUCTIONS)}"
            fix = f"Pass one of {', '.join(REDUCTIONS)}, or log a metric object."
            raise InvalidLogError(name, "reduce", f"{printable(problem)}\n{fix}")
        if not isinstance(call.sync, bool):
            raise InvalidLogError(name, "sync", "sync must be True or False.")
        hook = self.same_hook.get(hook, hook)
        return Spec(name, hook, *levels, cast(Reduce, plain(reduce)), call.sync, metric)

    def _check_metric(self, epoch: Epoch, spec: Spec, metric: Any) -> None:
        """Raise if the metric object cannot be logged like this."""
        epochs = self.aggregator.timeline.all_epochs()
        holder = next((other for other in epochs if other.metrics.holds(metric)), epoch)
        if spec.on_step:
            problem = (
                "a metric object has only an epoch value.\nLeave on_step out. For a step value, "
                "log what the metric returns for the batch, under another name."
            )
        elif hasattr(metric, "items"):
            problem = "it is a collection of metrics.\nLog them all: log_dict(dict(it.items()))."
        elif holder is not epoch:
            problem = (
                f"the same metric object is in use in stage `{printable(holder.stage)}`, whose "
                "batches it would mix in.\nMake one object for each stage."
            )
        elif epoch.metrics.logged.get(spec.name, (spec, metric))[1] is not metric:
            problem = "another metric object has this name in this epoch.\nMake the metric once."
        elif not epoch.sync and self.aggregator.ranks.are_needed_by(metric):
            problem = (
                "this epoch has sync=False, but the metric's compute() would wait for the other "
                "ranks.\nMake the metric with sync_on_compute=False."
            )
        else:
            return
        raise InvalidLogError(spec.name, "value", problem)

    def _store(self, series: Series, value: Any, weight: Any, call: CallOptions, key: Any) -> None:
        """Add a value that has been checked."""
        epoch, spec = series.epoch, series.spec
        if spec.is_metric:
            if epoch.metrics.add(spec, value):
                self.aggregator.reporter.warn(
                    f"The metric `{printable(spec.name)}` has lost the updates from before the "
                    "resume, so this epoch's value covers only the later batches.\nSave the metric "
                    "with your checkpoint; for torchmetrics, call its persistent(True)."
                )
        elif is_compiling():
            epoch.add_on_device(series, value, weight)
        else:
            epoch.add(series, value, weight)
            if spec.reduce == "finitemean":  # its steps are meant to have gaps
                self.aggregator.delivery.not_finite.add((epoch.stage, spec.name))
            if epoch.sync:
                self.aggregator.router.connect()
            self._accept_repeats(series, call, key)

    def _accept_repeats(self, series: Series, call: CallOptions, key: object) -> None:
        """Open the quick path for calls like this one, in the hook `key`."""
        self.aggregator.was_given_values = True
        try:
            verdicts = self.rules.verdicts[key]
            verdicts[call.on_step][call.on_epoch]  # in warn mode, the call may have a fault
        except (KeyError, TypeError):
            return
        series.on_step = call.on_step
        series.on_epoch = call.on_epoch
        series.hook = key
        series.verdicts = verdicts
        timeline = self.aggregator.timeline
        epoch = series.epoch
        if epoch is timeline.current and not (timeline.background or epoch.interrupted):
            self.aggregator.quick[series.name] = series

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "tracker": None, "verdicts": {}}


def _sound_weight(weight: object) -> Number | None:
    """Return `weight` if it is a sound number, or on a device, where that cannot be checked."""
    number = as_number(weight)
    is_sound = type(number) is float and 0 <= number < math.inf
    return number if is_sound or isinstance(number, LazyScalar) else None


def probes() -> tuple[Callable[[], bool], Callable[[], int], Any]:
    """Return torch's own functions for the quick path, which cannot afford to look them up.

    Returns:
        Whether the code may be compiling; the running backward pass, or -1; and the tensor class.
    """
    if "torch" not in sys.modules:
        return lambda: "torch" in sys.modules, _no_backward_pass, None
    return (
        getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", is_compiling),
        getattr(sys.modules.get("torch._C"), "_current_graph_task_id", _no_backward_pass),
        getattr(sys.modules["torch"], "Tensor", None),
    )


def _no_backward_pass() -> int:
    return -1


def is_recomputing() -> bool:
    """Return whether activation checkpointing is repeating a forward pass.

    That happens inside the backward pass, as gradient hooks do, whose values count.
    """
    _, backward_pass, _ = probes()
    if backward_pass() < 0:
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module in ("torch.autograd", "torch.autograd.graph"):  # the innermost backward pass
            return False
        if function == "recompute_fn" and module == "torch.utils.checkpoint":
            return True
        # The reentrant kind is an autograd function: torch's, Megatron's, DeepSpeed's.
        if function == "backward" and "Checkpoint" in type(frame.f_locals.get("ctx")).__name__:
            return True
        frame = frame.f_back
    return False
