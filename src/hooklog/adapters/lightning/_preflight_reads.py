"""The user's own reads of `callback_metrics`: whether the key is there, fresh, and of the epoch."""

from collections.abc import Iterator

from hooklog._check.evaluator.values import HOLE
from hooklog._check.facts import MetricRead
from hooklog._check.finding import Finding
from hooklog._check.frameworks import LIGHTNING
from hooklog._check.keys import Key
from hooklog.adapters.lightning import _schedule
from hooklog.adapters.lightning._preflight_keys import FitKeys, moment_of
from hooklog.adapters.lightning._schedule import Moment, Monitor, Verdict

# The hooks in which a read means the latest value, in the order in which they fire.
_ORDER = (
    "on_train_batch_end",
    "on_validation_batch_end",
    "on_validation_epoch_end",
    "on_validation_end",
    "on_train_epoch_end",
)
_FIRST_HOOK = {
    Moment.STEP: "on_train_batch_end",
    Moment.VALIDATION: "on_validation_epoch_end",
    Moment.EPOCH: "on_train_epoch_end",
}
_NEXT_HOOK = {
    "on_train_batch_end": "on_train_batch_start",
    "on_validation_epoch_end": "on_validation_end",
    "on_train_epoch_end": "on_train_epoch_start",
}


def read_findings(keys: FitKeys) -> list[Finding]:
    """A warning for each faulty read in the hooks of a fit."""
    return keys.run.unsilenced(list(_Reads(keys).findings()))


class _Reads:
    def __init__(self, keys: FitKeys) -> None:
        self.keys, self.run = keys, keys.run
        # An owner is the index of the module, which is 0, or of a callback.
        readers = enumerate(self.run.readers)
        self.traces = [(owner, trace) for owner, it in readers for trace in it.all_traces]
        self.owners = {call: owner for owner, trace in self.traces for call in trace.calls}

    def findings(self) -> Iterator[Finding]:
        for owner, trace in self.traces:
            is_of_fit = LIGHTNING.stage_of(trace.hook) in ("train", "validate")
            for read in trace.reads if is_of_fit else ():
                if verdict := self._judge(read, str(trace.hook), owner):
                    code, message, fix, _ = verdict
                    yield Finding(code, read.path[-1].place, message, fix, trace.hook, read.path)

    def _judge(self, read: MetricRead, hook: str, owner: int) -> Verdict | None:
        if HOLE in read.key or self.keys.is_built_in(read.key):
            return None
        each_epoch = hook in _ORDER and "batch" not in hook
        monitor = Monitor(read.path[0].name, read.key, False, each_epoch=each_epoch, verb="reads")
        found = self.keys.producers(read.key)
        if not found:
            return self.keys.missing(monitor)
        if all(key.last_batch for key in found) and each_epoch:
            return _schedule.last_batch_only(monitor)
        first = min(found, key=self._turn_of)
        return self._too_early(monitor, hook, first) if self._is_early(hook, owner, first) else None

    def _is_early(self, hook: str, owner: int, key: Key) -> bool:
        # In a training batch, a read can only mean the last validation.
        if hook not in _ORDER or (hook == "on_train_batch_end" and key.stage == "validate"):
            return False
        return self._turn(hook, owner) < self._turn_of(key)

    def _turn_of(self, key: Key) -> tuple[int, int]:
        """When a key gets its value: as in `_turn`, with -1 for before anybody's turn."""
        if key.call is None or key.call.hook is None:
            return 0, -1
        index = _ORDER.index(_FIRST_HOOK[moment_of(key)])
        if key.call.hook == _ORDER[index]:
            return self._turn(key.call.hook, self.owners[key.call])
        return index, -1

    def _turn(self, hook: str, owner: int) -> tuple[int, int]:
        """The callbacks run in their order, and then the module."""
        package, count = self.run.package, len(self.run.objects)
        monitoring = (package.callbacks.EarlyStopping, package.callbacks.Checkpoint)
        is_last = isinstance(self.run.objects[owner], monitoring) and hook == "on_train_epoch_end"
        if is_last and not package.__version__.startswith("1."):
            return _ORDER.index(hook), count + owner
        return _ORDER.index(hook), owner or count

    def _too_early(self, monitor: Monitor, hook: str, key: Key) -> Verdict:
        assert key.call is not None
        index, turn = self._turn_of(key)
        if _ORDER[index] == hook:
            order = "callbacks run in their order, and then the module"
            why = f"before {key.call.path[0].name} logs it ({order})"
        else:
            why = "before its epoch value is due"
        return Verdict(
            "HL006" if _ORDER[index] == hook else "HL007",
            f"{monitor.subject} `{monitor.key}` {why}, so it gets nothing at first, and then "
            "the previous value.",
            f"Read it in `{_ORDER[index] if turn < 0 else _NEXT_HOOK[_ORDER[index]]}`.",
            False,
        )
