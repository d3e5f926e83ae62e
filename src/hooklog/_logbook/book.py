"""The logbook's public face."""

import operator
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, SupportsFloat, SupportsIndex

from typing_extensions import Self

from hooklog._core.errors import HookLogError
from hooklog._core.registry import Registry
from hooklog._core.rule import Hook
from hooklog._core.text import plain, printable
from hooklog._core.validator import OnViolation, Validator
from hooklog._logbook import state
from hooklog._logbook.delivery import Delivery
from hooklog._logbook.epoch import Epoch
from hooklog._logbook.errors import InvalidLogError, KeyConflictError, LogbookStateError
from hooklog._logbook.exact import Part, Reduce, result
from hooklog._logbook.intake import admit, refuse
from hooklog._logbook.keys import Spec
from hooklog._logbook.pooling import reduce_epoch
from hooklog._logbook.ranks import Ranks
from hooklog._logbook.record import Reading, Record, Sink
from hooklog._logbook.timeline import TRAIN, Timeline
from hooklog._logbook.values import as_number, check_name, check_value, is_compiling

_MAX = sys.float_info.max
_CLOSED = "The logbook is closed.\nMake this call before close(), or inside the logbook's `with`."


class Logbook:
    """Checks each logged value, reduces it as asked, and delivers it to the sinks.

    `rules` is a registry, or a validator to share. `group` is the torch.distributed process
    group to reduce over, by default all ranks.
    """

    def __init__(
        self,
        rules: Registry | Validator,
        *,
        sinks: Iterable[Sink] = (),
        on_violation: OnViolation = "raise",
        group: Any = None,
    ) -> None:
        if not isinstance(rules, Validator):
            rules = Validator(rules, on_violation=on_violation)
        self.validator = self._reporter = rules
        if on_violation not in ("raise", rules.on_violation):
            self._reporter = Validator(rules.registry, on_violation=on_violation)
            self._reporter._warn = rules._warn
            self._reporter.reporter.packages = rules.reporter.packages
        self._timeline = Timeline()
        self._delivery = Delivery(sinks, rules._warn)
        self._ranks = Ranks(group)
        self._closed = False
        self._lock = threading.RLock()

    def hook(self, name: Hook) -> AbstractContextManager[None, None]:
        """A context in which `name` is the current hook."""
        return self.validator.hook(name)

    def log(
        self,
        name: str,
        value: SupportsFloat,
        *,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce: Reduce = "mean",
        weight: SupportsFloat = 1,
        hook: Hook | None = None,
    ) -> None:
        """Log one number. `weight` is its share in a mean; `hook` overrides the current hook."""
        validator = self.validator
        if hook is None:
            hook = validator._thread.hooks[-1]
        if not is_compiling():
            self._lock.acquire()  # half the cost of `with`
            try:
                epoch = self._timeline.current
                try:
                    series = epoch.series[name]
                    call = (hook, validator._verdicts[hook][on_step][on_epoch], reduce)
                    repeated = call == series.call and not self._closed
                except (KeyError, TypeError, ValueError):
                    repeated = False
                if repeated and type(weight) in (int, float) and 0 <= weight <= _MAX:  # type: ignore[operator]
                    number = value if type(value) is float else as_number(value)
                    if type(number) is float:
                        return epoch.add_on_host(series, number, weight)
                    if number is not None:
                        return epoch.add(series, number, float(weight))
            finally:
                self._lock.release()
        return self._admit([(name, value)], hook, on_step, on_epoch, reduce, weight)

    def log_dict(
        self,
        values: Mapping[str, SupportsFloat],
        *,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce: Reduce = "mean",
        weight: SupportsFloat = 1,
        hook: Hook | None = None,
    ) -> None:
        """`log` each item with the same options: all of them or, if one is refused, none."""
        hook = self.validator.current if hook is None else hook
        if isinstance(values, Mapping):
            self._admit(values.items(), hook, on_step, on_epoch, reduce, weight)
        else:
            problem = f"log_dict() takes names with their values, not a {type(values).__name__}."
            self._reporter._report(InvalidLogError(None, "values", problem), "Nothing is logged.")

    def summary(self, name: str, value: SupportsFloat) -> None:
        """Deliver a value of the whole run, at once. Legal anywhere; the last one stands."""
        try:
            if self._closed:
                raise LogbookStateError(_CLOSED)
            values = {check_name(name): float(check_value(name, value))}
        except HookLogError as error:
            values = refuse(self._reporter, error, name, value)
        self._summarise(values)

    def end_step(self, step: SupportsIndex | None = None) -> None:
        """Deliver this step's values. `step` sets the training axis, which otherwise counts."""
        with self._lock:
            if self._is_open():
                number = None if step is None else self._step_number(step)
                epoch, first = self._timeline.current, self._ranks.is_first()
                values = epoch.take_step_values(first)
                self._timeline.end_step(number)
                if values:
                    record = self._timeline.record("step", epoch, values)
                    self._delivery.send([record], to_sinks=first or not epoch.sync)

    def move_to(self, step: int | None = None, epoch: int | None = None) -> None:
        """Put these counters on the records to come, without ending a step."""
        if step is not None:
            self._timeline.steps.move_to(step)
        if epoch is not None:
            self._timeline.epochs.move_to(epoch)

    def begin_epoch(self, stage: str = TRAIN, *, sync: bool = True) -> None:
        """Open an epoch inside the current one. With `sync=False` it is this rank's alone."""
        if not isinstance(stage, str) or not stage.strip():
            problem = f'{stage!r:.60} is no stage. Pass a name such as "train" or "val".'
            raise InvalidLogError(None, "stage", printable(problem))
        with self._lock:
            if self._is_open():
                self._timeline.begin(plain(stage), sync)

    def end_epoch(self) -> None:
        """Reduce and deliver the innermost epoch's values, and close it."""
        with self._lock:
            if self._timeline.open:
                self._end_epoch(self._timeline.current.sync)
            elif self._is_open():
                problem = "No epoch is open.\nCall begin_epoch() first, or use flush() instead."
                self._reporter._report(LogbookStateError(problem), "The call is ignored.")

    @contextmanager
    def epoch(self, stage: str = TRAIN, *, sync: bool = True) -> Iterator[None]:
        """`begin_epoch` and `end_epoch`. After an exception, each rank delivers its own values."""
        depth = len(self._timeline.open)
        self.begin_epoch(stage, sync=sync)
        try:
            yield
            while len(self._timeline.open) > depth:
                self.end_epoch()
        finally:
            self._abandon(depth)

    def flush(self) -> None:
        """Reduce, deliver and reset the open epoch's values, without ending it."""
        with self._lock:
            if self._is_open():
                epoch = self._timeline.current
                reduced = reduce_epoch(epoch, self._ranks, epoch.sync, self._on_rank_conflict)
                self._send(self._timeline.records("epoch", epoch, *reduced), epoch.sync)

    def read(self, key: str, *, stage: str | None = None, stale_ok: bool = False) -> Reading:
        """The last delivered value of `key`."""
        with self._lock:
            return self._delivery.readings.read(key, stage, stale_ok, self._timeline.stages)

    def state_dict(self, *, sync: bool = False) -> dict[str, Any]:
        """This rank's state as plain data; with `sync`, a collective that gives all ranks'."""
        with self._lock:
            saved = state.save(self._timeline, self._delivery.readings, self._ranks.position())
            if not sync:
                return saved
            several = self._ranks.are_several()
            states = self._ranks.meet("save the state", saved) if several else [saved]
            return state.combine(states, self._on_rank_conflict)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state. An epoch that was open continues when it is entered again."""
        with self._lock:
            if not self._is_open():
                return
            timeline, readings = state.load(state_dict, self._ranks.position())
            waiting = [name for e in self._timeline.all_epochs() for name in e.waiting_names()]
            if waiting:
                raise LogbookStateError(
                    f"Loading a state would drop undelivered values of `{printable(waiting[0])}`."
                    "\nLoad it before logging, or call end_step() and flush() first."
                )
            for epoch in self._timeline.open:
                timeline.begin(epoch.stage.name, epoch.sync)
            self._timeline, self._delivery.readings = timeline, readings

    def close(self) -> None:
        """Deliver what is pending on this rank, without a collective. Sinks stay open."""
        with self._lock:
            self._closed = True
            try:
                self._abandon(0)
            finally:
                drained = [self._drain(epoch, sync=False) for epoch in self._timeline.all_epochs()]
                self._send([record for records in drained for record in records], sync=False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_lock"}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes, _lock=threading.RLock())

    def _admit(self, items: Iterable[tuple[str, object]], *options: Any) -> None:
        if self._closed:
            for name, value in items:
                self._summarise(refuse(self._reporter, LogbookStateError(_CLOSED), name, value))
        elif is_compiling():  # which cannot trace a lock
            self._summarise(admit(self._reporter, self._timeline.current, items, *options))
        else:
            with self._lock:
                self._summarise(admit(self._reporter, self._timeline.current, items, *options))

    def _summarise(self, values: dict[str, float]) -> None:
        if values:
            with self._lock:
                epoch = self._timeline.current
                self._send(self._timeline.records("summary", epoch, values), epoch.sync)

    def _is_open(self) -> bool:
        if self._closed:
            self._reporter._report(LogbookStateError(_CLOSED), "The call is ignored.")
        return not self._closed

    def _step_number(self, step: SupportsIndex) -> int | None:
        try:
            if (number := operator.index(step)) >= 0:
                return number
        except TypeError:
            pass
        problem = printable(f"end_step({step!r:.60}): a step is an integer, 0 or more.")
        self._reporter._report(
            InvalidLogError(None, "step", problem), "The step is counted instead."
        )
        return None

    def _abandon(self, depth: int) -> None:
        """End the epochs beyond `depth` without a collective: the other ranks may never come."""
        with self._lock, ExitStack() as then:
            for _ in self._timeline.open[depth:]:
                then.callback(self._end_epoch, sync=False)

    def _end_epoch(self, sync: bool) -> None:
        records = self._drain(self._timeline.current, sync)
        self._timeline.end()
        self._send(records, sync)

    def _drain(self, epoch: Epoch, sync: bool) -> list[Record]:
        """Take all that `epoch` holds, the values of an unfinished step included."""
        reduced = reduce_epoch(epoch, self._ranks, sync, self._on_rank_conflict, ending=True)
        unfinished = epoch.take_step_values(self._ranks.is_first())
        if unfinished:
            self._timeline.enter_step(epoch)
        records = self._timeline.records
        return records("step", epoch, unfinished) + records("epoch", epoch, *reduced)

    def _send(self, records: list[Record], sync: bool) -> None:
        self._delivery.send(records, to_sinks=not sync or self._ranks.is_first())

    def _on_rank_conflict(self, error: KeyConflictError, spec: Spec, part: Part) -> None:
        self._summarise(refuse(self._reporter, error, spec.name, result(spec.reduce, part)))
