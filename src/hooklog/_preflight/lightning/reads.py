"""The user's own reads of `callback_metrics`: whether the key is there, fresh, and of the epoch."""

from hooklog._check.evaluator.values import HOLE
from hooklog._check.facts import MetricRead, Trace
from hooklog._check.finding import CheckFinding
from hooklog._check.frameworks import LIGHTNING
from hooklog._check.keys import Key
from hooklog._core.monitors import Logged, Moment, MonitorError, Obstacle, Watch, judge_monitor
from hooklog._preflight.lightning.keys import FitKeys, moment_of
from hooklog._preflight.lightning.run import LightningRun

# The hooks in which a read means the latest value, in the order in which they fire.
_HOOKS = (
    "on_train_batch_end",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_train_epoch_end",
)
# The first hook that sees the values of each moment, and the first that sees what that one logs.
_FIRST_HOOKS = {
    Moment.STEP: ("on_train_batch_end", "on_train_batch_start"),
    Moment.VALIDATION: ("on_validation_epoch_end", "on_validation_end"),
    Moment.EPOCH: ("on_train_epoch_end", "on_train_epoch_start"),
}


def read_findings(keys: FitKeys) -> list[CheckFinding]:
    """A warning for each faulty read in the hooks of a fit."""
    findings = [
        CheckFinding.of_monitor(fault, read.path, trace.hook)
        for trace in keys.run.hook_traces
        if LIGHTNING.stage_of(trace.hook) in ("train", "validate")
        for read in trace.reads
        if HOLE not in read.key and not keys.is_built_in(read.key)
        for fault in _faults(keys, trace, read)
    ]
    return keys.run.unsilenced(findings)


def _faults(keys: FitKeys, trace: Trace, read: MetricRead) -> list[MonitorError]:
    each_epoch = "batch" not in str(trace.hook)
    watch = Watch(read.path[0].name, read.key, each_epoch=each_epoch, strict=False, verb="reads")
    found = keys.matching(read.key)
    if not found:
        return keys.judge(watch, found).faults
    if trace.hook not in _HOOKS:
        return []
    logged = [
        Logged(read.key, level=key.level, obstacle=_too_early(keys.run, trace, key))
        for key in found
    ]
    return judge_monitor(watch, logged).faults


def _too_early(run: LightningRun, trace: Trace, key: Key) -> Obstacle | None:
    call = key.call
    hook = str(trace.hook)
    # In a training batch, a read can only mean the last validation.
    if not (call and call.hook) or (hook == "on_train_batch_end" and key.stage == "validate"):
        return None
    first, following = _FIRST_HOOKS[moment_of(key)]
    stale = "so it finds nothing at first, and then the previous value"
    fix = f"Read it in `{following if call.hook == first else first}`."
    if _HOOKS.index(hook) < _HOOKS.index(first):
        return Obstacle(f"which gets its epoch value later, {stale}", fix)
    logging = next(it for it in run.hook_traces if call in it.calls)
    if hook == first == call.hook and _turn(run, trace) < _turn(run, logging):
        order = "callbacks run in their order, and then the module"
        return Obstacle(f"which {key.source} logs later ({order}), {stale}", fix)
    return None


def _turn(run: LightningRun, trace: Trace) -> int:
    """A number that sorts the methods for one hook in the order in which Lightning calls them."""
    index = next(index for index, it in enumerate(run.readers) if trace in it.hook_traces)
    callbacks = run.package.callbacks
    count = len(run.objects)
    is_monitor = isinstance(run.objects[index], callbacks.EarlyStopping | callbacks.Checkpoint)
    if is_monitor and trace.hook == "on_train_epoch_end" and run.package.__version__ >= "2":
        return count + index
    return index or count  # the module is the first of the objects, and is called after the others
