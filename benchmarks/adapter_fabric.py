"""The Fabric example's training, beside the same loop with sums of its own and `fabric.log`."""

import runpy
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from timing import overhead
from torch.nn.functional import cross_entropy

from hooklog.adapters.fabric import attach

example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "fabric_digits.py"))


def fit_natively(fabric, net, optimizer, train, val):
    step = -1
    for _ in range(example["EPOCHS"]):
        total = count = 0
        for images, labels in train:
            loss = cross_entropy(net(images), labels)
            optimizer.zero_grad()
            fabric.backward(loss)
            optimizer.step()
            fabric.call("on_train_batch_end")
            step, value = step + 1, loss.item()
            total, count = total + value * len(labels), count + len(labels)
            fabric.log("loss_step", value, step)
        fabric.log("loss_epoch", total / count, step)
        total = hits = count = 0
        with torch.no_grad():
            for images, labels in val:
                scores = net(images)
                total += cross_entropy(scores, labels).item() * len(labels)
                hits += (scores.argmax(1) == labels).float().mean().item() * len(labels)
                count += len(labels)
        means = {"val/loss": total / count, "val/accuracy": hits / count, "val/images": count}
        fabric.log_dict(means, step)


def train(adapted):
    with tempfile.TemporaryDirectory() as folder:
        fabric = Fabric(accelerator="cpu", loggers=CSVLogger(folder))
        book = attach(fabric) if adapted else None
        parts = example["set_up"](fabric)
        start = time.perf_counter()
        if adapted:
            with book:
                example["fit"](fabric, book, *parts)
        else:
            fit_natively(fabric, *parts)
        fabric.logger.finalize("success")
        return time.perf_counter() - start


if __name__ == "__main__":
    torch.set_num_threads(1)
    overhead("Fabric", partial(train, False), partial(train, True), rounds=45)
