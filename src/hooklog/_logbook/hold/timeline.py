"""Where a run stands: its stages, its open epochs and its counters.

Epochs nest, as a validation does in a training epoch, so the open ones make a stack. Values go to
the innermost. If none is open, they go to the *implicit* epoch, which becomes the next training
epoch. All threads use the training thread's stack, except one that opens an evaluation beside it:
that *background* thread gets a stack of its own.

There is one training axis for all records, which only training steps advance. Each stage also
counts its own steps.
"""

import threading
from typing import Any

from hooklog._core.stage import TRAIN, Loop
from hooklog._logbook.hold.epoch import Epoch
from hooklog._logbook.hold.keys import KeyTable
from hooklog._logbook.record import Level, Record, new_record

_NO_KEYS: frozenset[str] = frozenset()


class Axis:
    """Counts steps or epochs from 0.

    Attributes:
        now: The number that records carry. Between two steps it is that of the earlier one.
        following: The number that the next one gets.
        taken_by: The keys that have a value under `following` already.
    """

    def __init__(self, now: int = 0, following: int = 0) -> None:
        self.now = now
        self.following = following
        self.taken_by = _NO_KEYS

    def count(self) -> None:
        """Let the following one be the present one."""
        self.now = self.following
        self.following += 1
        self.taken_by = _NO_KEYS

    def save(self) -> list[int]:
        return [self.now, self.following]


class StageState:
    """What lasts from one epoch of a stage to the next.

    Attributes:
        is_declared: Whether the user has said if it trains.
        epochs: One object for each epoch that has been open at the same time. Usually just one.
        results: The epoch values of the last epoch that has ended.
        resumed_batches: For the first loop over `steps` after a resume, how many batches the step
            under way has had.
        may_repeat_epoch: A resume has ended an epoch that this loop may enter again.
    """

    def __init__(self, name: str, loop: Loop) -> None:
        self.name = name
        self.is_declared = name in loop.stages and loop.stages[name].training is not None
        self.is_training = loop.is_training(name)
        self.keys = KeyTable(name)
        self.steps = Axis()
        self.epochs = [Epoch(name, self.keys)]
        self.results: dict[str, float] | None = None
        self.resumed_batches = 0
        self.may_repeat_epoch = False

    def declare(self, training: bool) -> None:
        self.is_training = training
        self.is_declared = True

    def epoch(self, number: int) -> Epoch:
        """Return the object at this place of `epochs`, a new one if need be."""
        while len(self.epochs) <= number:
            self.epochs.append(Epoch(self.name, self.keys))
        return self.epochs[number]


class _ThreadEpochs(threading.local):
    def __init__(self) -> None:
        self.open: list[Epoch] = []


class Timeline:
    """The counters and the epochs of one logbook.

    Attributes:
        steps: The training axis.
        epochs: It counts the training epochs.
        main: The training thread's open epochs, innermost last.
        background: Those of each background thread.
        parked: The epochs of loops that have been left. They end at the logbook's next call.
    """

    def __init__(self, loop: Loop, has_window: bool) -> None:
        self.loop = loop
        self.has_window = has_window
        self.stages: dict[str, StageState] = {}
        self.steps = Axis()
        self.epochs = Axis()
        self.main: list[Epoch] = []
        self.background: dict[int, list[Epoch]] = {}
        self.parked: list[Epoch] = []
        self._thread = _ThreadEpochs()
        self._training_thread = threading.get_ident()
        # The implicit stage is the training epoch to come, so what `on_train_start` logs is
        # delivered with the first epoch, as in Lightning.
        self.implicit = self.stage([*loop.training_stages(), TRAIN][0]).epoch(0)

    @property
    def open(self) -> list[Epoch]:
        """This thread's open epochs, innermost last."""
        return self._thread.open or self.main

    @property
    def background_open(self) -> list[Epoch]:
        """The open epochs that this thread has to itself, if it is a background thread."""
        return self._thread.open

    @property
    def current(self) -> Epoch:
        """The epoch to which this thread's values go."""
        epochs = self._thread.open or self.main
        return epochs[-1] if epochs else self.implicit

    def active(self) -> list[Epoch]:
        """Return the implicit epoch, and this thread's open ones."""
        return list(dict.fromkeys([self.implicit, *self.open]))

    def current_for(self, thread: int | None) -> Epoch:
        """Return the current epoch of a thread that runs a hook of the thread `thread`."""
        if thread in self.background and not self._thread.open:
            return self.background[thread][-1]
        return self.current

    def stage(self, name: str) -> StageState:
        if name not in self.stages:
            self.stages[name] = StageState(name, self.loop)
        return self.stages[name]

    def is_training(self, epoch: Epoch) -> bool:
        return self.stages[epoch.stage].is_training

    def begin(self, name: str, *, sync: bool = True, counts: bool = True) -> Epoch:
        """Open an epoch of the stage `name`, or go on with one that a loaded state left open."""
        stage = self.stage(name)
        all_open = self.all_open()
        epoch = stage.epoch(0)
        while epoch in all_open:  # the stage nests in itself
            epoch = stage.epoch(stage.epochs.index(epoch) + 1)
        epoch.sync = sync and self.current.sync  # the other ranks are not in the outer epoch
        stack = self._stack_for(stage)
        if outer := self._innermost(stack):
            outer.clock.pause()
        epoch.clock.resume()
        if not epoch.resumed:
            self._restart_clock(epoch)
            epoch.counts = counts
            epoch.depth = len(stack)
            if counts and stage.is_training and not any(map(self.is_training, all_open)):
                self.epochs.count()
        # An epoch that goes on after a resume takes its old place, around those restored already.
        if all(inner.resumed for inner in stack[epoch.depth :]):
            stack.insert(epoch.depth, epoch)
        else:
            stack.append(epoch)
        epoch.resumed = False
        return epoch

    def end(self, epoch: Epoch) -> None:
        """Close `epoch`, and make the object ready for the stage's next one."""
        for stack in (self.main, *self.background.values()):
            if epoch in stack:
                stack.remove(epoch)
                if (outer := self._innermost(stack)) and outer not in self.parked:
                    outer.clock.resume()
        self.background = {thread: stack for thread, stack in self.background.items() if stack}
        if epoch.counts and self.is_training(epoch):
            self.epochs.following = max(self.epochs.following, self.epochs.now + 1)
        epoch.sync = True
        epoch.restored_names = set()
        epoch.is_numbered = False
        epoch.first_keys = None
        self._restart_clock(epoch)
        epoch.forget_hooks()

    def end_step(self, epoch: Epoch, step: int | None) -> None:
        """Count a step of `epoch`. `step` is its place on the training axis, if the user says."""
        stage = self.stages[epoch.stage]
        epoch.count_step()
        stage.steps.count()
        if not self.main and epoch is self.implicit:  # a loop with no epochs
            self._training_thread = threading.get_ident()
        epoch.is_numbered = step is not None
        if step is not None:
            self.steps.following = step
        if stage.is_training or step is not None:
            self.steps.count()

    def enter_step(self, epoch: Epoch) -> None:
        """Stand on the step under way without counting it, for values that cannot wait."""
        stage = self.stages[epoch.stage]
        stage.steps.now = stage.steps.following
        if stage.is_training:
            self.steps.now = self.steps.following

    def before_first_step(self, epoch: Epoch, is_numbered: bool) -> None:
        """Note the keys of an epoch's first step, and skip a number that one of them has had."""
        epoch.first_keys = _step_keys(epoch)
        if self.is_training(epoch) and not is_numbered:
            self._skip_taken_number(epoch, epoch.first_keys)

    def number_leftovers(self, epoch: Epoch, run_goes_on: bool) -> bool:
        """Move to the step under which to deliver the step values that no step has ended.

        Those of a batch count as a step, since the next epoch's first step will have the same
        keys. Others, such as a learning rate after the loop, leave the number to that step.

        Returns:
            False if they go on in the next epoch, since only the user knows their number.
        """
        if not self.is_training(epoch):
            self.end_step(epoch, None)
            return True
        steps = self.steps
        keys = _step_keys(epoch)
        is_batch = not keys.isdisjoint(epoch.first_keys or ())
        if is_batch and run_goes_on and epoch.is_numbered and steps.following > steps.now:
            return False
        self._skip_taken_number(epoch, keys)
        if is_batch:
            self.end_step(epoch, None)
        else:
            self.enter_step(epoch)
            steps.taken_by |= keys
        return True

    def park(self, epoch: Epoch) -> None:
        """Take the innermost epoch out of the way. It still counts as open in a saved state."""
        self.parked.append(self.main.pop())
        epoch.clock.pause()
        if self.current is not epoch:
            self.current.clock.resume()

    def all_open(self) -> list[Epoch]:
        """Return the open epochs of all threads, and the parked ones."""
        stacks = self.main, self.parked, *self.background.values()
        return [epoch for stack in stacks for epoch in stack]

    def is_between_epochs(self) -> bool:
        """Return whether a training epoch has ended, and nothing says which one is meant now."""
        has_ended = self.epochs.following > self.epochs.now
        return has_ended and not self.open and not self.implicit.resumed

    def has_begun(self) -> bool:
        return bool(self.all_open() or self.steps.following)

    def all_epochs(self) -> list[Epoch]:
        return [epoch for stage in self.stages.values() for epoch in stage.epochs]

    def waiting_names(self) -> list[str]:
        """Return the names that have undelivered values."""
        return [name for epoch in self.all_epochs() for name in epoch.waiting_names()]

    def seconds(self, epoch: Epoch, level: str) -> float:
        """Return the time over which `epoch` has collected what it holds at `level`."""
        return epoch.clock.seconds("window" if level == "step" and self.has_window else level)

    def record(self, level: Level, epoch: Epoch, values: dict[str, float]) -> Record:
        """Return a record of `values`, with the counters as they stand."""
        stage_step = self.stages[epoch.stage].steps.now
        return new_record((level, epoch.stage, self.steps.now, stage_step, self.epochs.now, values))

    def _skip_taken_number(self, epoch: Epoch, keys: frozenset[str]) -> None:
        """Count a step with no values if one of `keys` would otherwise get two at one number."""
        if not keys.isdisjoint(self.steps.taken_by):
            self.steps.count()
            self.stages[epoch.stage].steps.count()

    def _innermost(self, stack: list[Epoch]) -> Epoch | None:
        """Return the epoch whose clock runs in `stack`. A background thread has no implicit one."""
        if stack:
            return stack[-1]
        return self.implicit if stack is self.main else None

    def _restart_clock(self, epoch: Epoch) -> None:
        """Restart the clock, except for a window that an adapter keeps open over epochs."""
        if self.has_window and epoch.window_steps:
            epoch.clock.restart("step", "epoch")
        else:
            epoch.clock.restart()

    def _stack_for(self, stage: StageState) -> list[Epoch]:
        """Return the stack to which this thread adds an epoch of `stage`."""
        thread = threading.get_ident()
        if stage.is_training and not self._thread.open:
            self._training_thread = thread
        if thread == self._training_thread and not self._thread.open:
            return self.main
        self.background[thread] = self._thread.open
        return self._thread.open

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "background": {}, "parked": [], "_thread": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._thread = _ThreadEpochs()
        self._training_thread = threading.get_ident()


def _step_keys(epoch: Epoch) -> frozenset[str]:
    return frozenset(tally.key for tally in epoch.tallies_at("step"))
