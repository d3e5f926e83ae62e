"""Two Ignite engines with logbooks: python examples/ignite_digits.py [--folder DIR]

It writes a TensorBoard file, and so needs the `tensorboard` extra too.
"""

import argparse
import tempfile

import torch
from ignite.engine import Engine, Events
from ignite.handlers import EarlyStopping, TensorboardLogger, global_step_from_engine
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from hooklog.adapters.ignite import attach
from hooklog.sinks import ConsoleSink


def set_up():
    torch.manual_seed(0)
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    digits = TensorDataset(images.float() / 16, labels)
    train = DataLoader(TensorDataset(*digits[:1500]), batch_size=32, shuffle=True)
    val = DataLoader(TensorDataset(*digits[1500:]), batch_size=32)
    net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    return net, torch.optim.Adam(net.parameters(), lr=0.01), train, val


def engines(net, optimizer, sinks=()):
    def train_step(engine, batch):
        images, labels = batch
        loss = cross_entropy(net(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        book.log("loss", loss, on_epoch=True, weight=len(labels))

    @torch.no_grad()
    def val_step(engine, batch):
        images, labels = batch
        hits = net(images).argmax(1) == labels
        val_book.log("accuracy", hits.float().mean(), weight=len(labels))

    trainer, evaluator = Engine(train_step), Engine(val_step)
    book = attach(trainer, sinks=sinks)
    val_book = attach(evaluator, trainer=trainer, sinks=sinks)
    return trainer, evaluator


def fit(trainer, evaluator, train, val, logger):
    """Plain Ignite: the logger and early stopping read `state.metrics`."""
    for event in (Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED):
        logger.attach_output_handler(trainer, event, "train", "all")
    epoch = global_step_from_engine(trainer)
    logger.attach_output_handler(
        evaluator, Events.COMPLETED, "val", "all", global_step_transform=epoch
    )
    stop = EarlyStopping(3, lambda engine: engine.state.metrics["accuracy"], trainer)
    evaluator.add_event_handler(Events.COMPLETED, stop)
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val))
    trainer.run(train, max_epochs=5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--folder", help="keep the TensorBoard file here")
    folder = parser.parse_args().folder
    net, optimizer, train, val = set_up()
    with (
        tempfile.TemporaryDirectory() as temporary,
        TensorboardLogger(folder or temporary) as logger,
    ):
        fit(*engines(net, optimizer, [ConsoleSink()]), train, val, logger)
