"""The Ignite example's training, beside the same with Ignite's own metrics."""

import runpy
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from ignite.engine import Engine, Events
from ignite.handlers import TensorboardLogger
from ignite.metrics import Accuracy, Average
from timing import overhead
from torch.nn.functional import cross_entropy

example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "ignite_digits.py"))


def native_engines(net, optimizer):
    def train_step(engine, batch):
        images, labels = batch
        loss = cross_entropy(net(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        engine.state.metrics["loss_step"] = value = loss.item()
        return value

    @torch.no_grad()
    def val_step(engine, batch):
        return net(batch[0]), batch[1]

    trainer, evaluator = Engine(train_step), Engine(val_step)
    # Or the logger would write each value again at the other level, and have more to do.
    trainer.add_event_handler(Events.EPOCH_STARTED, lambda: trainer.state.metrics.clear())
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: trainer.state.metrics.clear())
    Average().attach(trainer, "loss_epoch")
    Accuracy().attach(evaluator, "accuracy")
    return trainer, evaluator


def train(engines):
    net, optimizer, *loaders = example["set_up"]()
    with tempfile.TemporaryDirectory() as folder, TensorboardLogger(folder) as logger:
        trainer, evaluator = engines(net, optimizer)
        start = time.perf_counter()
        example["fit"](trainer, evaluator, *loaders, logger)
        return time.perf_counter() - start


if __name__ == "__main__":
    torch.set_num_threads(1)
    plain, adapted = (partial(train, make) for make in (native_engines, example["engines"]))
    overhead("Ignite", plain, adapted, rounds=45)
