"""What `callback_metrics`, `progress_bar_metrics` and `logged_metrics` show."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._early import EarlyValues
from hooklog.adapters.lightning._installed import torch
from hooklog.adapters.lightning._keys import LoggedKey, place_of

if TYPE_CHECKING:
    from hooklog.adapters.lightning._run import Run


class Shown:
    """Fills Lightning's dicts when they are read, so that other values stay on their device.

    On several ranks, the synced and the monitored values of a training step are shared before and
    after `on_train_batch_end`. One rank alone may read them: that waits for no more than what the
    others have to post anyway.
    """

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.early = EarlyValues(run.book)
        self.forget_steps()

    def forget_steps(self) -> None:
        self._unshown: set[LoggedKey] = set()
        self._unshared: set[LoggedKey] = set()
        self._has_unread_share = False

    def note(self, key: LoggedKey, value: Any, weight: float) -> None:
        """Note a new value."""
        if key.on_step:
            self._unshown.add(key)
        if self._run.is_distributed:
            self._note_for_other_ranks(key, value, weight)

    def _note_for_other_ranks(self, key: LoggedKey, value: Any, weight: float) -> None:
        run = self._run
        if self._is_shared(key) and run.stage == "train":
            self._unshared.add(key)
            # A post for each call is slow, so only where checkpoints and users' schedulers decide.
            is_ending = run.batch and run.batch.is_ending
            if key.sync_dist is not False and (is_ending or not run.module.automatic_optimization):
                self.early.post(key, value, weight, _private.logger_step(run.trainer))
        elif key.sync_dist and not key.on_step and run.batch is None:
            self.early.post(key, value, weight, step=None)

    def _is_shared(self, key: LoggedKey) -> bool:
        monitored = self._run.monitored
        return key.on_step and bool(key.sync_dist or (monitored and monitored & key.names))

    def share(self) -> None:
        """Post the new shared values. All ranks do, since one alone may have logged a key."""
        if self._run.is_distributed:
            self._run.book.share_step([key.key("step") for key in self._unshared])
            self.early.end_round()
            self._unshown -= self._unshared
            self._unshared, self._has_unread_share = set(), True

    def update_progress_bar(self) -> None:
        if keys := [key for key in self._run.keys.own if key.prog_bar]:
            self.update_steps(wait=any(map(self._is_shared, keys)))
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
        book = self._run.book
        if self._has_unread_share and wait and not self._run.trainer.interrupted:
            self._has_unread_share = False
            self.show("step", book.shared_values())
        if self._unshown:
            keys, self._unshown = {it.key("step") for it in self._unshown}, set()
            values = book.pending("step")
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
            found = run.keys.find(stage, loader, key)
            name, key = found.name + found.suffix, key + found.suffix
            tensor = as_tensor(value, found.is_double)
            if is_monitored and withheld.isdisjoint((name, key)):
                monitored[name] = monitored[key] = tensor
            if found.prog_bar:
                on_bar[key] = value
            if found.logger:
                logged[key] = tensor


def monitors_of(trainer: Any) -> list[Any]:
    """The callbacks and the schedulers that decide on a key."""
    deciders = [*trainer.callbacks, *trainer.lr_scheduler_configs]
    return [it for it in deciders if isinstance(getattr(it, "monitor", None), str)]


def as_tensor(value: float, is_double: bool = False) -> Any:
    """A number as monitors expect it. It is float32 by default, since MPS has no float64."""
    return torch.tensor(value, dtype=torch.float64 if is_double else torch.float32, device="cpu")
