"""A Fabric loop with a logbook: python examples/fabric_digits.py [--devices 2] [--folder DIR]"""

import argparse
import tempfile

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from sklearn.datasets import load_digits
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

from hooklog.adapters.fabric import attach
from hooklog.sinks import ConsoleSink

EPOCHS = 5


def set_up(fabric):
    torch.manual_seed(0)
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    digits = TensorDataset(images.float() / 16, labels)
    train = DataLoader(TensorDataset(*digits[:1500]), batch_size=32, shuffle=True)
    # Fabric's own sampler would repeat samples until all ranks have equally many.
    mine = range(1500 + fabric.global_rank, len(digits), fabric.world_size)
    val = DataLoader(digits, batch_size=32, sampler=mine)
    net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 10))
    net, optimizer = fabric.setup(net, torch.optim.Adam(net.parameters(), lr=0.01))
    val = fabric.setup_dataloaders(val, use_distributed_sampler=False)
    return net, optimizer, fabric.setup_dataloaders(train), val


def fit(fabric, book, net, optimizer, train, val):
    for _ in range(EPOCHS):
        with book.epoch("train"):
            for images, labels in train:
                with book.hook("training_step"):
                    loss = cross_entropy(net(images), labels)
                    book.log("loss", loss, on_epoch=True, weight=len(labels))
                optimizer.zero_grad()
                fabric.backward(loss)
                optimizer.step()
                fabric.call("on_train_batch_end")  # a callback may call book.log here
                book.end_step()
        validate(fabric, book, net, val)


@torch.no_grad()
def validate(fabric, book, net, val):
    with book.epoch("val"), book.hook("validation_step"):
        for images, labels in val:
            scores = net(images)
            hits = scores.argmax(1) == labels
            book.log("loss", cross_entropy(scores, labels), weight=len(labels))
            book.log("accuracy", hits.float().mean(), weight=len(labels))
            book.log("images", len(labels), reduce="sum")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--folder", help="keep the CSV file here")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        logger = CSVLogger(args.folder or temporary)
        fabric = Fabric(accelerator="cpu", devices=args.devices, loggers=logger)
        fabric.launch()
        with attach(fabric, sinks=[ConsoleSink()]) as book:
            fit(fabric, book, *set_up(fabric))
