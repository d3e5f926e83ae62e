"""Random lists of handlers do and see the same with a logbook attached as without one."""

import copy
import random

import pytest
import torch
from ignite import handlers as stock
from ignite.engine import Engine, Events
from ignite.handlers.tensorboard_logger import OutputHandler
from ignite.metrics import Average, RunningAverage

from hooklog.adapters.ignite import attach
from tests.adapters.ignite_kit import Board

ENDS = [
    Events.ITERATION_COMPLETED,
    Events.EPOCH_COMPLETED,
    Events.EPOCH_COMPLETED,
    Events.COMPLETED,
]


def own_keys(metrics):
    return {key: value for key, value in metrics.items() if "diagnostic" not in key}


class Run:
    """One run with the handlers that `seed` picks. `trace` is all that they saw."""

    def __init__(self, seed, mode, folder):
        self.folder, self.to_save = folder / mode, []
        self.random, self.mode, self.trace, self.logger = random.Random(seed), mode, [], Board()
        self.net = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.ones_(self.net.weight)
        self.sgd = torch.optim.SGD(self.net.parameters(), 0.05)
        self.trainer, self.evaluator = Engine(self.train), Engine(self.evaluate)
        Average().attach(self.evaluator, "error")
        self.evaluator.run([1.0])
        self.trainer.state.metrics.update(mean=0.0, score=0.0)

        adders = [getattr(self, name) for name in sorted(dir(self)) if name.startswith("add_")]
        steps = [self.add_watcher, *self.random.choices(adders, k=self.random.randint(6, 16))]
        if seed % 3 == 0:
            self.trainer.add_event_handler(Events.EXCEPTION_RAISED, self.note_error)
            steps.insert(self.random.randrange(len(steps)), self.failing_reader)
        steps.insert(self.random.randrange(len(steps)), self.attach)
        for step in steps:
            step()
        for parts in self.to_save if mode != "plain" else ():
            parts["book"] = self.book
        state = self.trainer.run([1.0, 2.0, 3.0], max_epochs=5)
        files = map(torch.load, sorted(self.folder.rglob("*.pt")))
        saved = [(file["net"]["weight"].item(), file["sgd"]) for file in files]
        self.outcome = self.snapshot(), state.iteration, saved

    def written(self):
        return [(tag, step) for tag, points in self.logger.points.items() for step, _ in points]

    def note_error(self, error):
        self.trace.append(error.args[0])

    def failing_reader(self):
        key = self.random.choice(["absent", "late"])
        self.handwritten(lambda: self.trainer.state.epoch > 2 and self.trainer.state.metrics[key])

    def attach(self):
        if self.mode != "plain":
            self.book = attach(self.trainer)
            self.val_book = attach(self.evaluator, trainer=self.trainer)

    def train(self, engine, batch):
        loss = (self.net(torch.tensor([batch])) - 3 * batch).square().sum()
        self.sgd.zero_grad()
        loss.backward()
        self.sgd.step()
        if self.mode == "diagnostics":
            self.book.log("diagnostic", loss, on_epoch=True)
        return loss.item()

    def evaluate(self, engine, batch):
        if self.mode == "diagnostics" and hasattr(self, "val_book"):
            self.val_book.log("diagnostic", batch)
        return abs(self.net.weight.item() - batch)

    def snapshot(self):
        metrics = [own_keys(engine.state.metrics) for engine in (self.trainer, self.evaluator)]
        stops = self.trainer.should_terminate
        return metrics, self.net.weight.item(), self.sgd.param_groups[0]["lr"], stops

    def event(self):
        event = self.random.choice(ENDS)
        is_filtered = event is not Events.COMPLETED and self.random.random() < 0.3
        return event(every=2) if is_filtered else event

    def handwritten(self, action):
        name = f"diagnostic{self.random.randrange(10**9)}"

        def handler(engine):
            self.trace.append((name, engine.last_event_name.name, self.snapshot()))
            action()
            if self.mode == "diagnostics":
                self.book.log(name, 1, on_epoch=True)

        self.trainer.add_event_handler(self.event(), handler)

    def add_watcher(self):
        self.handwritten(lambda: None)

    def add_writer(self):
        self.handwritten(lambda: self.trainer.state.metrics.update(score=self.net.weight.item()))

    def add_evaluation(self):
        data = [self.random.uniform(0, 9)]
        self.handwritten(lambda: self.evaluator.run(data))

    def add_weight_changer(self):
        self.handwritten(lambda: self.net.weight.data.mul_(0.9))

    def add_stopper(self):
        self.handwritten(
            lambda: self.trainer.state.metrics["score"] > 2.9 and self.trainer.terminate()
        )

    def add_handler_that_adds_one(self):
        def once():
            self.trainer.add_event_handler(event, lambda: self.trace.append(self.snapshot()))
            self.trainer.remove_event_handler(once, event)

        self.trainer.add_event_handler(event := self.random.choice(ENDS), once)

    def add_metrics(self):
        Average().attach(self.trainer, "mean")
        RunningAverage(output_transform=lambda loss: loss).attach(self.trainer, "running")

    def score(self):
        engine, key = self.random.choice([(self.evaluator, "error"), (self.trainer, "mean")])

        def score(_):
            self.trace.append(("score", engine.state.metrics[key]))
            return -engine.state.metrics[key]

        return score

    def add_early_stopping(self):
        stopper = stock.EarlyStopping(4, self.score(), self.trainer)
        self.trainer.add_event_handler(self.event(), stopper)

    def add_checkpoint(self):
        def save(checkpoint, name, metadata):
            self.trace.append((name, copy.deepcopy(checkpoint["sgd"]), self.net.weight.item()))

        score = self.random.choice([None, self.score()])
        checkpoint = stock.Checkpoint(
            {"net": self.net, "sgd": self.sgd}, save, score_function=score
        )
        self.trainer.add_event_handler(self.event(), checkpoint)

    def add_checkpoint_of_the_logbook(self):
        self.to_save.append(parts := {"net": self.net, "sgd": self.sgd})
        checkpoint = stock.Checkpoint(parts, self.folder / str(len(self.to_save)))
        self.trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), checkpoint)

    def add_plateau_before_its_metric(self):
        def write(engine):
            engine.state.metrics["late"] = engine.state.epoch % 3

        plateau = stock.ReduceLROnPlateauScheduler(self.sgd, "late", patience=0, factor=0.5)
        self.trainer.add_event_handler(Events.EPOCH_COMPLETED(every=2), plateau)
        self.trainer.add_event_handler(Events.EPOCH_COMPLETED, write)

    def add_plateau(self):
        plateau = stock.ReduceLROnPlateauScheduler(self.sgd, "mean", patience=1, factor=0.5)
        self.trainer.add_event_handler(self.event(), plateau)

    def add_scheduler(self):
        schedule = stock.PiecewiseLinear(self.sgd, "lr", [(0, 0.05), (9, 0.01)])
        self.trainer.add_event_handler(self.event(), schedule)

    def add_logger(self):
        names = self.random.choice(["all", ["mean", "score"]])
        output = OutputHandler(f"tag{self.random.random()}", names, lambda loss: loss)
        self.logger.attach(self.trainer, output, self.event())


@pytest.mark.parametrize("seed", range(40))
def test_a_logbook_and_diagnostics_change_nothing_but_what_loggers_gain(seed, tmp_path):
    plain = Run(seed, "plain", tmp_path)
    assert plain.trace
    for mode in ("silent", "diagnostics"):
        adapted = Run(seed, mode, tmp_path)
        assert adapted.trace == plain.trace
        assert adapted.outcome == plain.outcome
        written = adapted.written()
        assert len(written) == len(set(written))
        assert set(written) >= set(plain.written())


def test_an_engine_that_fires_events_in_its_own_way_still_does():
    class Noting(Engine):
        def _fire_event(self, event, *args, **kwargs):
            fired.append(event.name)
            super()._fire_event(event, *args, **kwargs)

    runs = []
    for adapt in (lambda engine: None, attach):
        runs.append(fired := [])
        adapt(engine := Noting(lambda *_: None))
        engine.run([0])
    assert runs[0] == runs[1] != []
