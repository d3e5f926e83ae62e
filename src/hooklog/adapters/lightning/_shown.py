"""What `callback_metrics`, `progress_bar_metrics` and `logged_metrics` show.

They are filled when somebody reads them, so that other values stay on their device.

On several ranks, a training step's value is shared if it is synced or monitored. All ranks post
those before and after `on_train_batch_end`. One rank alone may then read them reduced: that waits
for no more than what the others have to post anyway.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._early import EarlyValues
from hooklog.adapters.lightning._installed import torch
from hooklog.adapters.lightning._keys import LoggedName, stage_and_loader

if TYPE_CHECKING:
    from hooklog.adapters.lightning._run import Run


class TrainerMetrics:
    """Fills the trainer's three dicts from the logbook of a run."""

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.early = EarlyValues(run.book)
        self.forget_steps()

    def forget_steps(self) -> None:
        """Drop the step values that have not been shown."""
        self._unshown: dict[str, LoggedName] = {}  # by name
        self._unshared: dict[str, LoggedName] = {}
        self._has_unread_share = False

    def note(self, logged: LoggedName, value: Any, weight: float) -> None:
        """Note a new value, and post it if another rank may read it before it is reduced."""
        run = self._run
        if logged.on_step:
            self._unshown[logged.name] = logged
        if not run.is_distributed:
            return
        if self._is_shared(logged) and run.stage == "train":
            self._unshared[logged.name] = logged
            # A post for each call is slow, so only where checkpoints and users' schedulers decide.
            in_batch_end = run.batch and run.batch.is_ending
            may_be_read = in_batch_end or not run.module.automatic_optimization
            if may_be_read and logged.sync_dist is not False:
                self.early.post(logged, value, weight, step=_private.logger_step(run.trainer))
        elif logged.sync_dist and not logged.on_step and run.batch is None:
            self.early.post(logged, value, weight, step=None)

    def _is_shared(self, logged: LoggedName) -> bool:
        if not logged.on_step:
            return False
        if logged.sync_dist:
            return True
        monitored = self._run.monitored
        return bool(monitored) and not monitored.isdisjoint((logged.name, *logged.keys))

    def share_step(self) -> None:
        """Post the new shared values. All ranks do, since one alone may have logged a key."""
        if not self._run.is_distributed:
            return
        self._run.book.share_step([logged.step_key for logged in self._unshared.values()])
        self.early.end_round()
        for name in self._unshared:
            self._unshown.pop(name, None)
        self._unshared = {}
        self._has_unread_share = True

    def update_progress_bar(self) -> None:
        """Show the new values if the bar has any. Wait for other ranks only if it needs theirs."""
        on_bar = [logged for logged in self._run.names.on_this_rank if logged.prog_bar]
        if on_bar:
            self.update_steps(wait=any(map(self._is_shared, on_bar)))
            self.show("epoch", self._run.unreduced_values())

    def update(self) -> None:
        """Show all new values, for somebody who reads them."""
        self.update_steps()
        self.show("epoch", self._run.unreduced_values())
        if self._run.is_distributed and not self._run.trainer.interrupted:
            self.show("step", self.early.reduced("step"))
            self.show("epoch", self.early.reduced("epoch"))

    def update_steps(self, *, wait: bool = True) -> None:
        """Show the shared step values as reduced, and the others as this rank has them."""
        book = self._run.book
        if self._has_unread_share and wait and not self._run.trainer.interrupted:
            self._has_unread_share = False
            self.show("step", book.shared_values())
        if self._unshown:
            keys = {logged.step_key for logged in self._unshown.values()}
            self._unshown = {}
            values = book.pending("step")
            for key in keys - values.keys():  # their step has ended
                values[key] = book.read(key, stage=book.stage).value
            self.show("step", {key: values[key] for key in sorted(keys)})

    def show(self, level: Literal["step", "epoch"], values: Mapping[str, float]) -> None:
        """Show values of the logbook's open epoch."""
        run = self._run
        stage, loader = stage_and_loader(run.book.stage)
        dicts = _private.metric_dicts(run.trainer)
        is_for_callbacks = level == "epoch" or stage == "train"
        withheld = run.monitored if run.epochs[stage].is_partial else set()
        for logbook_key, value in values.items():
            logged = run.names.find(stage, loader, logbook_key)
            name = logged.name + logged.suffix
            key = logbook_key + logged.suffix
            tensor = as_tensor(value, is_double=logged.is_double)
            if is_for_callbacks and withheld.isdisjoint((name, key)):
                dicts.callback[name] = dicts.callback[key] = tensor
            if logged.prog_bar:
                dicts.progress_bar[key] = value
            if logged.logger:
                dicts.logged[key] = tensor


def monitors_of(trainer: Any) -> list[Any]:
    """Return the callbacks and the schedulers that decide on a key."""
    candidates = [*trainer.callbacks, *trainer.lr_scheduler_configs]
    return [each for each in candidates if isinstance(getattr(each, "monitor", None), str)]


def monitored_keys(trainer: Any) -> set[str]:
    """Return the keys that callbacks and schedulers decide on."""
    return {monitor.monitor for monitor in monitors_of(trainer)}


def as_tensor(value: float, *, is_double: bool = False) -> Any:
    """Return a number as monitors expect it: float32 by default, since MPS has no float64."""
    dtype = torch.float64 if is_double else torch.float32
    return torch.tensor(value, dtype=dtype, device="cpu")
