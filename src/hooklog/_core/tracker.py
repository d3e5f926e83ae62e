"""Following a trainer's hooks through the stages of its loop."""

import threading

from hooklog._core.errors import RuleError
from hooklog._core.reporter import Reporter
from hooklog._core.stage import Loop
from hooklog._core.text import did_you_mean, printable


class OpenEpoch:
    """How far the hooks have come in one epoch of a stage."""

    def __init__(self, stage: str) -> None:
        self.stage = stage
        self.forget_hooks()

    def forget_hooks(self) -> None:
        self.by_hand = False  # begin_epoch() opened it, so no hook closes it
        self.resumed = False  # it comes from a saved state, and no batch has run since
        self.last_hook: str | None = None
        self.running: list[str] = []
        # Hooks that an exception or a restart cut short. Leaving them takes effect once the run
        # goes on: during an exception, the other ranks may never come to an exchange.
        self.interrupted: list[str] = []
        self.cut_short = False  # an exception has left a hook, and no batch has run since
        self.repeated_hook: str | None = None  # running again, after a resume
        self.steps_have_a_start = False  # a step hook has fired that does not end the step


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.open: list[OpenEpoch] = []
        # The last hook and its stage, until the next one is entered.
        self.just_left: tuple[str, str | None] | None = None


class StageTracker:
    """Knows which epochs are open on this thread.

    By itself it only tells which stage's rule a hook has. The logbook's subclass overrides the
    four events, to reduce and deliver values there.
    """

    def __init__(self, loop: Loop, reporter: Reporter) -> None:
        self.loop = loop
        self._reporter = reporter
        self._thread = _ThreadState()

    def open_epochs(self) -> list[OpenEpoch]:
        """Return the open epochs, innermost last."""
        return self._thread.open

    def begin_epoch(self, stage: str, *, counts: bool) -> OpenEpoch:
        """Open an epoch. One that an `end` hook opens has had no batch, and is not counted."""
        self._thread.open.append(OpenEpoch(stage))
        return self._thread.open[-1]

    def end_step(self, epoch: OpenEpoch) -> None:
        """Called when the hook that ends a step is left."""

    def reduce_epoch(self, epoch: OpenEpoch) -> None:
        """Called when an `end` hook is entered."""

    def end_epoch(self, epoch: OpenEpoch) -> None:
        """Close `epoch`."""
        self._thread.open.remove(epoch)

    def enter(self, hook: str, stage: str | None) -> OpenEpoch | None:
        """Move to `hook`, and return its epoch. A hook with no place has none."""
        epochs = self.open_epochs()
        if epochs and epochs[-1].interrupted:
            self.catch_up(self._continued(hook, stage))
        if hook not in self.loop.places:
            self._enter_outside(hook)
            return None
        if epochs and self._continues_steps(hook, stage, epochs[-1]):
            epoch = epochs[-1]
            self._check_repeat(hook, epoch.stage, epoch)
            self._record(hook, epoch)
        else:
            epoch = self._enter_stage(hook, self._choose_stage(hook, stage))
        epoch.running.append(hook)
        return epoch

    def leave(self, hook: str, epoch: OpenEpoch | None, failed: bool) -> None:
        """Leave `hook`, whose `enter` returned `epoch`."""
        if epoch is None:
            if hook in self.loop.before and not failed:
                self._thread.just_left = (hook, None)
            return
        if hook in epoch.running:  # not if a state was loaded meanwhile
            epoch.running.remove(hook)
            epoch.repeated_hook = None
            if hook in epoch.running:  # an override called its guarded base method
                return
            if failed:
                epoch.interrupted.append(hook)
                epoch.cut_short = True
            else:
                self._thread.just_left = None
                self._finish(hook, epoch)
                self._thread.just_left = (hook, epoch.stage)
        elif not failed:
            self.catch_up()

    def catch_up(self, continued: str | None = None) -> None:
        """Leave the interrupted hooks of the innermost epochs, up to one that is `continued`."""
        while (epochs := self.open_epochs()) and (epoch := epochs[-1]).interrupted:
            if epoch.interrupted[0] == continued:
                return
            self._finish(epoch.interrupted.pop(0), epoch)

    def start_over(self) -> None:
        """Let the hook that fired last fire again without a warning, as after an exception."""
        self._thread.just_left = None

    def find(self, stage: str) -> OpenEpoch | None:
        """Return the innermost open epoch of `stage`."""
        for epoch in self.open_epochs()[::-1]:
            if epoch.stage == stage:
                return epoch
        return None

    def stage_of(self, hook: str, given: str | None) -> str:
        """Return the stage in which `hook`, which has a place, stands now."""
        return (self._possible_stages(hook, given) or list(self.loop.places[hook]))[0]

    def _possible_stages(self, hook: str, given: str | None) -> list[str]:
        stages = self.loop.places[hook]
        if len(stages) == 1:
            return list(stages)
        if given is not None:
            return [given]
        for epoch in self.open_epochs()[::-1]:
            if epoch.stage in stages:
                return [epoch.stage]
        # A stage with a `begin` hook would be open by now, if the trainer were in it.
        return [s for s in stages if stages[s] == "begin" or not self.loop.stages[s].begin]

    def _choose_stage(self, hook: str, given: str | None) -> str:
        """Like `stage_of`, with a warning if the hooks leave the stage in doubt."""
        stage = self.stage_of(hook, given)
        if len(self._possible_stages(hook, given)) != 1:
            self._reporter.warn_once(
                printable(
                    f"`{hook}` stands in the stages {', '.join(self.loop.places[hook])}, and none "
                    f"of them is open, so it counts as `{stage}`."
                )
                + f"\nSay which one it is: hook({hook!r}, stage=...)."
            )
        return stage

    def _continues_steps(self, hook: str, given: str | None, epoch: OpenEpoch) -> bool:
        """Whether `hook` is one more step hook of `epoch`, so that no epoch begins or ends."""
        stage = self.loop.stages.get(epoch.stage)
        if stage is None or given not in (None, epoch.stage) or epoch.resumed or epoch.interrupted:
            return False
        return hook in stage.step and epoch.last_hook in stage.step

    def _enter_outside(self, hook: str) -> None:
        if hook in self.loop.before:
            self._check_repeat(hook, None, None)
        elif hook in self.loop.after:
            self._thread.just_left = None
            self._close_inner_epochs(None)

    def _enter_stage(self, hook: str, stage: str) -> OpenEpoch:
        """Close and open epochs as `hook` requires, and return its own."""
        epoch = self.find(stage)
        self._check_repeat(hook, stage, epoch)
        if epoch is not None and self._fires_again(hook, epoch):
            epoch.repeated_hook = hook
            epoch.interrupted = [other for other in epoch.interrupted if other != hook]
            return epoch
        self._close_inner_epochs(stage)
        epoch = self.find(stage)
        if epoch is not None and self._starts_next_epoch(hook, epoch):
            self.end_epoch(epoch)
            epoch = None
        if epoch is None:
            end = self.loop.stages[stage].end
            epoch = self.begin_epoch(
                stage, counts=hook not in end or self.loop.hooks_of(stage) == end
            )
        self._record(hook, epoch)
        return epoch

    def _record(self, hook: str, epoch: OpenEpoch) -> None:
        """Note that `epoch` has come as far as `hook`."""
        if hook in epoch.running:
            return
        epoch.last_hook, epoch.resumed = hook, False
        place = self.loop.places[hook][epoch.stage]
        if place == "step":
            epoch.cut_short = False
            epoch.steps_have_a_start |= hook != self.loop.step_ends[epoch.stage]
        elif place == "end":
            self.reduce_epoch(epoch)

    def _finish(self, hook: str, epoch: OpenEpoch) -> None:
        """End the step or the epoch, if `hook` is the one that does."""
        ends_step = hook == self.loop.step_ends[epoch.stage]
        if not ends_step and hook not in self.loop.stages[epoch.stage].end[-1:]:
            return
        self._close_inner_epochs(epoch.stage, catch_up=False)
        if ends_step:
            self.end_step(epoch)
        elif epoch.by_hand:
            self.reduce_epoch(epoch)
        else:
            self.end_epoch(epoch)

    def _close_inner_epochs(self, stage: str | None, *, catch_up: bool = True) -> None:
        """Close the epochs that the run has left, now that it is in `stage` or after the loop."""
        while (epochs := self.open_epochs()) and self._is_left(epochs[-1], stage):
            self.end_epoch(epochs[-1])
            if catch_up:
                self.catch_up()

    def _is_left(self, epoch: OpenEpoch, stage: str | None) -> bool:
        if epoch.stage == stage or epoch.by_hand or epoch.running:
            return False
        if stage is None or self.find(stage) or not self.loop.is_training(epoch.stage):
            return True
        # An evaluation nests in a training epoch. The next training stage replaces one that has
        # no `end` hook to wait for.
        return self.loop.is_training(stage) and not self.loop.stages[epoch.stage].end

    def _starts_next_epoch(self, hook: str, epoch: OpenEpoch) -> bool:
        """Whether `hook` shows that `epoch` is over, though its last hook never fired."""
        if epoch.by_hand or epoch.running or epoch.last_hook is None:
            return False
        place = self.loop.places[hook][epoch.stage]
        if place == "begin":
            order = self.loop.hooks_of(epoch.stage)
            return order.index(hook) < order.index(epoch.last_hook)
        return place == "step" and epoch.last_hook in self.loop.stages[epoch.stage].end

    def _fires_again(self, hook: str, epoch: OpenEpoch) -> bool:
        """Whether `hook` has fired in `epoch` before, and a trainer that resumes repeats it."""
        if hook in epoch.interrupted and self._fires_once(hook, epoch.stage, epoch):
            return True
        stage = self.loop.stages[epoch.stage]
        if not epoch.resumed or hook not in stage.begin or epoch.last_hook in stage.end:
            return False
        # Without an `end` hook, `begin` is all that tells one epoch from the next.
        return bool(stage.end) or epoch.last_hook in stage.begin

    def _continued(self, hook: str, given: str | None) -> str | None:
        """Return `hook` if entering it goes on with an interrupted call, and is no new one."""
        stages = self.loop.places.get(hook, {})
        if (epoch := self.open_epochs()[-1]).stage not in stages:
            return None
        is_that_stage = len(stages) == 1 or given == epoch.stage
        return hook if is_that_stage and self._fires_once(hook, epoch.stage, epoch) else None

    def _fires_once(self, hook: str, stage: str, epoch: OpenEpoch | None) -> bool:
        """Whether a sound loop fires another hook of the stage before it fires `hook` again."""
        if self.loop.places[hook][stage] != "step":
            return len(self.loop.hooks_of(stage)) > 1
        return epoch is not None and epoch.steps_have_a_start and self.loop.ends_step(hook, stage)

    def _check_repeat(self, hook: str, stage: str | None, epoch: OpenEpoch | None) -> None:
        just_left, self._thread.just_left = self._thread.just_left, None
        if just_left == (hook, stage) and (stage is None or self._fires_once(hook, stage, epoch)):
            self._reporter.warn_once(
                f"`{printable(hook)}` was entered twice in a row. If your dispatcher enters a "
                "hook once for each callback, steps and epochs end too often.\n"
                "Enter it once, around all the callbacks. If it does fire several times, take it "
                "out of the stages and give it a rule with register().",
                "entered twice",
            )


def check_stage(loop: Loop, hook: str, stage: object) -> None:
    """Raise a RuleError if `hook` cannot fire in `stage`."""
    places = loop.places.get(hook, {})
    # A dispatcher may pass its stage with every hook, and switch it only after a `begin` hook or
    # before an `end` hook. But a batch of one stage must not pass for another's.
    known = list(places if len(places) > 1 or "step" in places.values() else loop.stages)
    if not known:
        problem = "these rules have no stages. Declare them with Registry.from_stages()."
        raise RuleError(f"hook() got stage={stage!r:.60}, but {problem}", key=hook)
    if stage not in known:
        hint = did_you_mean(str(stage), known) or f" Pass {' or '.join(known)}, or add it there."
        raise RuleError(f"this hook does not stand in a stage {stage!r:.60}.{hint}", key=hook)
