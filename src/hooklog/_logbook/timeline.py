"""Where a run stands: its stages, its open epochs and its counters."""

from collections.abc import Iterator

from hooklog._logbook.epoch import Counter, Epoch, Stage
from hooklog._logbook.record import Level, Record

TRAIN = "train"


class Timeline:
    def __init__(self) -> None:
        self.stages = {TRAIN: Stage(TRAIN)}
        self.steps = Counter()
        self.epochs = Counter()
        self.open: list[Epoch] = []
        # The implicit stage is the training epoch to come, so what `on_train_start` logs is
        # delivered with the first epoch, as in Lightning.
        self.implicit = self.current = self.stages[TRAIN].epoch(0)

    def stage(self, name: str) -> Stage:
        return self.stages.get(name) or self.stages.setdefault(name, Stage(name))

    def begin(self, name: str, sync: bool) -> Epoch:
        epoch = self.stage(name).epoch(sum(other.stage.name == name for other in self.open))
        if epoch is self.implicit and not epoch.resumed:
            self.epochs.move_to(self.epochs.following)
        epoch.resumed = False
        epoch.sync = sync and self.current.sync  # the other ranks are not in the outer epoch
        self.open.append(epoch)
        self.current = epoch
        return epoch

    def end(self) -> None:
        self.open.pop().sync = True
        self.current = self.open[-1] if self.open else self.implicit

    def end_step(self, step: int | None) -> None:
        stage = self.current.stage
        self.current.count_step()
        stage.steps.move_to(stage.steps.following)
        if step is not None:
            self.steps.move_to(step)
        elif stage.name == TRAIN:
            self.steps.move_to(self.steps.following)

    def enter_step(self, epoch: Epoch) -> None:
        """Stand on the step under way without counting it, for values that cannot wait."""
        epoch.stage.steps.now = epoch.stage.steps.following
        if epoch.stage.name == TRAIN:
            self.steps.now = self.steps.following

    def all_epochs(self) -> Iterator[Epoch]:
        return (epoch for stage in self.stages.values() for epoch in stage.epochs)

    def record(self, level: Level, epoch: Epoch, values: dict[str, float]) -> Record:
        stage = epoch.stage
        return Record(level, stage.name, self.steps.now, stage.steps.now, self.epochs.now, values)

    def records(self, level: Level, epoch: Epoch, *groups: dict[str, float]) -> list[Record]:
        """A record for each group of values that is not empty."""
        return [self.record(level, epoch, values) for values in groups if values]
