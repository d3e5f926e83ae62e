"""Works out from a trainer's hooks where its steps and epochs begin and end.

In a plain run, any hook of a stage opens that stage's epoch, leaving the last `step` hook ends the
step, and leaving the last `end` hook closes the epoch. The rest is for three kinds of other runs:

- The `end` hook never fires. The epoch closes when a later hook shows that it is over.
- An exception leaves a hook, or the state was saved inside one. The hook is *interrupted*: its step
  or epoch ends only once the run goes on, since the other ranks may never come to that end.
- A resumed trainer fires a hook *again* that it had fired before saving. That opens no new epoch.
"""

import threading

from hooklog._core.reporter import Reporter
from hooklog._core.stage import Loop
from hooklog._core.text import printable


class OpenEpoch:
    """How far the hooks have come in one epoch of a stage."""

    def __init__(self, stage: str) -> None:
        self.stage = stage
        self.forget_hooks()

    def forget_hooks(self) -> None:
        self.by_hand = False  # begin_epoch() opened it, so no hook closes it
        self.resumed = False  # it comes from a saved state, and no new hook has fired since
        self.last_hook: str | None = None  # the one that was entered last
        self.running: list[str] = []  # entered and not yet left, innermost last
        self.interrupted: list[str] = []  # to be finished once the run goes on, innermost first
        self.cut_short = False  # an exception has left a hook, and no batch has run since
        self.repeated_hook: str | None = None  # the one that is firing again, after a resume
        self.steps_have_a_start = False  # a step hook has fired that does not end the step


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.open: list[OpenEpoch] = []
        # The last hook and its stage, until the next one is entered.
        self.just_left: tuple[str, str | None] | None = None


class StageTracker:
    """Knows which epochs are open on this thread.

    By itself it only tells which stage's rule a hook has. The logbook's subclass overrides the
    first five methods, to hold, reduce and deliver values there.
    """

    def __init__(self, loop: Loop, reporter: Reporter) -> None:
        self.loop = loop
        self._reporter = reporter
        self._thread = _ThreadState()

    def open_epochs(self) -> list[OpenEpoch]:
        """Return the open epochs, innermost last."""
        return self._thread.open

    def begin_epoch(self, stage: str, *, counts: bool) -> OpenEpoch:
        """Open an epoch. Unless it `counts`, it takes no epoch number."""
        epoch = OpenEpoch(stage)
        self._thread.open.append(epoch)
        return epoch

    def end_step(self, epoch: OpenEpoch) -> None:
        """Called when the hook that ends a step is left."""

    def reduce_epoch(self, epoch: OpenEpoch) -> None:
        """Called when an `end` hook is entered."""

    def end_epoch(self, epoch: OpenEpoch) -> None:
        """Close `epoch`."""
        self._thread.open.remove(epoch)

    # Entering a hook

    def enter(self, hook: str, stage: str | None) -> OpenEpoch | None:
        """Enter `hook`, and return its epoch. A hook that stands in no stage has none.

        `stage` is the one that the trainer has named, if it has.
        """
        epochs = self.open_epochs()
        if epochs and self._go_on_with_steps(hook, stage, epochs[-1]):
            return epochs[-1]
        if epochs and epochs[-1].interrupted:
            is_retry = self._may_be_retry(hook, stage, epochs[-1])
            self.catch_up(hook if is_retry else None)

        if hook not in self.loop.places:
            if hook in self.loop.before:
                self._warn_if_entered_twice(hook, None, None)
            elif hook in self.loop.after:
                self._thread.just_left = None
                self._close_epochs_left_for(None)
            return None

        if len(self._possible_stages(hook, stage)) != 1:
            problem = (
                f"`{hook}` stands in the stages {', '.join(self.loop.places[hook])}, and none of "
                f"them is open, so it counts as `{self.stage_of(hook, stage)}`."
            )
            fix = f"Say which one it is: hook({hook!r}, stage=...)."
            self._reporter.warn_once(f"{printable(problem)}\n{fix}")
        epoch = self._enter_stage(hook, self.stage_of(hook, stage))
        epoch.running.append(hook)
        return epoch

    def _go_on_with_steps(self, hook: str, stage: str | None, epoch: OpenEpoch) -> bool:
        """Enter `hook` if it is a step hook of `epoch` that follows another, and say if it is.

        This is a shortcut for nearly every call, since no epoch begins or ends between the two.
        """
        if epoch.resumed or epoch.interrupted or stage not in (None, epoch.stage):
            return False
        hooks = self.loop.stages.get(epoch.stage)
        if hooks is None or hook not in hooks.step or epoch.last_hook not in hooks.step:
            return False
        if hook in epoch.running:
            return False
        if hook == self.loop.step_ends[epoch.stage]:
            self._warn_if_entered_twice(hook, epoch.stage, epoch)
        else:
            self._thread.just_left = None
            epoch.steps_have_a_start = True
        epoch.last_hook, epoch.cut_short = hook, False
        epoch.running.append(hook)
        return True

    def _enter_stage(self, hook: str, stage: str) -> OpenEpoch:
        """Close the epochs that `hook` shows to be over, and return its own, opened if need be."""
        epoch = self.find(stage)
        self._warn_if_entered_twice(hook, stage, epoch)
        if epoch is not None and self._fires_again(hook, epoch):
            epoch.repeated_hook = hook
            epoch.interrupted = [other for other in epoch.interrupted if other != hook]
            return epoch

        self._close_epochs_left_for(stage)
        epoch = self.find(stage)
        if epoch is not None and self._starts_next_epoch(hook, epoch):
            self.end_epoch(epoch)
            epoch = None
        if epoch is None:
            # An epoch that opens at its `end` hook has had no batch, unless it has no other hooks.
            hooks = self.loop.stages[stage]
            is_empty = hook in hooks.end and bool(hooks.begin or hooks.step)
            epoch = self.begin_epoch(stage, counts=not is_empty)
        self._advance(epoch, hook)
        return epoch

    def _advance(self, epoch: OpenEpoch, hook: str) -> None:
        """Note that `epoch` has come as far as `hook`, and reduce it if that is an `end` hook."""
        if hook in epoch.running:  # an override calls its guarded base method
            return
        epoch.last_hook = hook
        epoch.resumed = False
        place = self.loop.places[hook][epoch.stage]
        if place == "step":
            epoch.cut_short = False
            if hook != self.loop.step_ends[epoch.stage]:
                epoch.steps_have_a_start = True
        elif place == "end":
            self.reduce_epoch(epoch)

    # Leaving a hook

    def leave(self, hook: str, epoch: OpenEpoch | None, failed: bool) -> None:
        """Leave `hook`, whose `enter` returned `epoch`. It has `failed` if an exception left it."""
        if epoch is None:
            if hook in self.loop.before and not failed:
                self._thread.just_left = (hook, None)
            return
        if hook not in epoch.running:  # a state was loaded inside it, or end_step() stood in for it
            if not failed:
                self.catch_up()
            return

        epoch.running.remove(hook)
        epoch.repeated_hook = None
        if hook in epoch.running:  # only the base method has returned, and not yet its override
            return
        if failed:
            epoch.interrupted.append(hook)
            epoch.cut_short = True
            return
        self._thread.just_left = None  # while sinks run, and if one raises
        self._finish(hook, epoch)
        self._thread.just_left = (hook, epoch.stage)

    def _finish(self, hook: str, epoch: OpenEpoch) -> None:
        """End the step or the epoch, if `hook` is the one that does."""
        ends_step = hook == self.loop.step_ends[epoch.stage]
        ends_epoch = hook in self.loop.stages[epoch.stage].end[-1:]
        if not ends_step and not ends_epoch:
            return
        while (inner := self._epoch_left_for(epoch.stage)) is not None:
            self.end_epoch(inner)
        if ends_step:
            self.end_step(epoch)
        elif epoch.by_hand:
            self.reduce_epoch(epoch)
        else:
            self.end_epoch(epoch)

    # Which stage a hook is in

    def find(self, stage: str) -> OpenEpoch | None:
        """Return the innermost open epoch of `stage`."""
        for epoch in self.open_epochs()[::-1]:
            if epoch.stage == stage:
                return epoch
        return None

    def stage_of(self, hook: str, given: str | None) -> str:
        """Return the stage in which `hook` stands now. In doubt, that is the first that has it."""
        stages = self._possible_stages(hook, given) or list(self.loop.places[hook])
        return stages[0]

    def _possible_stages(self, hook: str, given: str | None) -> list[str]:
        places = self.loop.places[hook]
        if len(places) == 1:
            return list(places)
        if given is not None:
            return [given]
        for epoch in self.open_epochs()[::-1]:
            if epoch.stage in places:
                return [epoch.stage]
        # A stage with a `begin` hook would be open by now, if the trainer were in it.
        return [
            stage
            for stage, place in places.items()
            if place == "begin" or not self.loop.stages[stage].begin
        ]

    # Epochs whose `end` hook never fires

    def _close_epochs_left_for(self, stage: str | None) -> None:
        while (epoch := self._epoch_left_for(stage)) is not None:
            self.end_epoch(epoch)
            self.catch_up()

    def _epoch_left_for(self, stage: str | None) -> OpenEpoch | None:
        """Return the innermost epoch if it is over once the run is in `stage`, or past its loop."""
        epochs = self.open_epochs()
        if not epochs:
            return None
        epoch = epochs[-1]
        if epoch.stage == stage or epoch.by_hand or epoch.running:
            return None
        if stage is None or self.find(stage):  # the run is back outside it
            return epoch
        if not self.loop.is_training(epoch.stage):  # no new stage nests in an evaluation
            return epoch
        # New stages nest in a training epoch, unless they train too and it has no `end` hook.
        if self.loop.is_training(stage) and not self.loop.stages[epoch.stage].end:
            return epoch
        return None

    def _starts_next_epoch(self, hook: str, epoch: OpenEpoch) -> bool:
        """Return whether `hook` goes back to an earlier place of the stage than `epoch` is at."""
        if epoch.by_hand or epoch.running or epoch.last_hook is None:
            return False
        place = self.loop.places[hook][epoch.stage]
        if place == "begin":
            order = self.loop.hooks_of(epoch.stage)
            return order.index(hook) < order.index(epoch.last_hook)
        return place == "step" and epoch.last_hook in self.loop.stages[epoch.stage].end

    # After an exception or a resume

    def catch_up(self, continued: str | None = None) -> None:
        """Finish the interrupted hooks, innermost first. Stop at the one that is `continued`."""
        while epochs := self.open_epochs():
            epoch = epochs[-1]
            if not epoch.interrupted or epoch.interrupted[0] == continued:
                return
            self._finish(epoch.interrupted.pop(0), epoch)

    def start_over(self) -> None:
        """Let the hook that fired last fire again without a warning, as after an exception."""
        self._thread.just_left = None

    def _may_be_retry(self, hook: str, stage: str | None, epoch: OpenEpoch) -> bool:
        """Return whether entering `hook` right after it was interrupted repeats that same call."""
        places = self.loop.places.get(hook, {})
        if epoch.stage not in places:
            return False
        if len(places) > 1 and stage != epoch.stage:
            return False
        return self._never_follows_itself(hook, epoch.stage, epoch)

    def _fires_again(self, hook: str, epoch: OpenEpoch) -> bool:
        """Return whether `hook` has fired in `epoch` before, and the trainer is repeating it."""
        if hook in epoch.interrupted and self._never_follows_itself(hook, epoch.stage, epoch):
            return True
        hooks = self.loop.stages[epoch.stage]
        if not epoch.resumed or hook not in hooks.begin or epoch.last_hook in hooks.end:
            return False
        # Without an `end` hook, `begin` is all that tells one epoch from the next.
        return bool(hooks.end) or epoch.last_hook in hooks.begin

    def _never_follows_itself(self, hook: str, stage: str, epoch: OpenEpoch | None) -> bool:
        """Return whether a sound loop fires another hook of the stage between two of `hook`."""
        if self.loop.places[hook][stage] != "step":
            return len(self.loop.hooks_of(stage)) > 1
        return epoch is not None and epoch.steps_have_a_start and self.loop.ends_step(hook, stage)

    # Slips of the trainer

    def _warn_if_entered_twice(self, hook: str, stage: str | None, epoch: OpenEpoch | None) -> None:
        just_left = self._thread.just_left
        self._thread.just_left = None
        if just_left != (hook, stage):
            return
        if stage is None or self._never_follows_itself(hook, stage, epoch):
            self._reporter.warn_once(
                f"`{printable(hook)}` was entered twice in a row. If your dispatcher enters a "
                "hook once for each callback, steps and epochs end too often.\n"
                "Enter it once, around all the callbacks. If it does fire several times, take it "
                "out of the stages and give it a rule with register().",
                "entered twice",
            )
