"""What `callback_metrics`, `progress_bar_metrics` and `logged_metrics` show."""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._call import is_tensor
from hooklog.adapters.lightning._early import EarlyValues
from hooklog.adapters.lightning._series import LoggedKey, place_of

if TYPE_CHECKING:
    from hooklog.adapters.lightning._run import Run


class Shown:
    """Fills Lightning's dicts when they are read, so that other values stay on their device.

    One rank alone may read them: that waits for no more than what the others have to post anyway.
    """

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.early = EarlyValues(run.book)
        self._new_steps: set[str] = set()
        self._to_share: set[str] = set()
        self._has_unread_share = False
        self._has_bar = False
        self._bar_is_shared = False

    def note(self, series: LoggedKey, step_key: str | None, value: Any, weight: float) -> None:
        """Note a new value. A training step's is shared if it is synced or monitored."""
        run = self._run
        self._has_bar |= series.prog_bar
        if step_key is None:
            if run.is_distributed and not run.is_in_batches:
                self._note_epoch_value(series, value, weight)
            return
        self._new_steps.add(step_key)
        is_wanted = series.sync_dist or series.name in run.monitored or step_key in run.monitored
        if is_wanted and run.is_distributed and run.book.stage == "train":
            self._to_share.add(step_key)
            self._bar_is_shared |= series.prog_bar
            # A post for each call is slow, so only where checkpoints and users' schedulers decide.
            may_decide = run.is_batch_ending or not run.module.automatic_optimization
            if may_decide and series.sync_dist is not False:
                step = _private.logger_step(run.trainer)
                self.early.post(step_key, series, _number(value), weight, step)

    def _note_epoch_value(self, series: LoggedKey, value: Any, weight: float) -> None:
        if series.metric_attribute:  # computing it takes all ranks, and its last value is stale
            _private.shown_metrics(self._run.trainer)[0].pop(series.name + series.suffix, None)
        elif series.sync_dist:
            self.early.post(series.keys[1], series, _number(value), weight, step=None)

    def share(self) -> None:
        """Post the new shared values. All ranks do, since one alone may have logged a key."""
        if not self._run.is_distributed:
            return
        self._run.book.share_step(self._to_share)
        self.early.end_round()
        self._new_steps -= self._to_share
        self._to_share, self._has_unread_share = set(), True

    def forget_steps(self) -> None:
        self._new_steps, self._to_share, self._has_unread_share = set(), set(), False

    def update_progress_bar(self) -> None:
        if self._has_bar:
            self.update_steps(wait=self._bar_is_shared)
            self.show("epoch", self._run.own_epoch_values())

    def update(self) -> None:
        """Show all new values, for somebody who reads them."""
        self.update_steps()
        self.show("epoch", self._run.own_epoch_values())
        if self._run.is_distributed and not self._run.trainer.interrupted:
            for level in ("step", "epoch"):
                self.show(level, self.early.reduced(level))

    def update_steps(self, *, wait: bool = True) -> None:
        """Show the shared step values as reduced, and the others as this rank has them."""
        run = self._run
        if self._has_unread_share and wait and not run.trainer.interrupted:
            self._has_unread_share = False
            self.show("step", run.book.shared_values())
        if self._new_steps:
            keys, self._new_steps = self._new_steps, set()
            book, values = run.book, run.book.pending("step")
            for key in keys - values.keys():
                values[key] = book.read(key, stage=book.stage).value
            self.show("step", {key: values[key] for key in sorted(keys)})

    def show(self, level: str, values: Mapping[str, float]) -> None:
        """Show values of the logbook's open epoch."""
        run = self._run
        stage, loader = place_of(run.book.stage)
        monitored, on_bar, logged = _private.shown_metrics(run.trainer)
        is_monitored = level == "epoch" or stage == "train"
        withheld = run.monitored if run.epochs[stage].is_partial else set()
        for key, value in values.items():
            series = run.table.find(stage, loader, key)
            name, key = series.name + series.suffix, key + series.suffix
            tensor = as_tensor(value, series.is_double)
            if is_monitored and withheld.isdisjoint((name, key)):
                monitored[name] = monitored[key] = tensor
            if series.prog_bar:
                on_bar[key] = value
            if series.logger:
                logged[key] = tensor


def _number(value: Any) -> float:
    return float(value.detach() if is_tensor(value) else value)


def monitors_of(trainer: Any) -> list[Any]:
    """The callbacks and the schedulers that decide on a key."""
    deciders = [*trainer.callbacks, *trainer.lr_scheduler_configs]
    return [it for it in deciders if isinstance(getattr(it, "monitor", None), str)]


def as_tensor(value: float, is_double: bool = False) -> Any:
    """A number as monitors expect it. It is float32 by default, since MPS has no float64."""
    torch = sys.modules["torch"]
    return torch.tensor(value, dtype=torch.float64 if is_double else torch.float32, device="cpu")
