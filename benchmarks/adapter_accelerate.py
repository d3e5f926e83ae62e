"""The Accelerate example's training, beside the same loop with its own sums and accelerator.log."""

import runpy
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from timing import overhead
from torch.nn.functional import cross_entropy

from hooklog.adapters.accelerate import attach

example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "accelerate_digits.py"))


def fit_natively(accelerator, net, optimizer, train, val):
    step = -1
    for _ in range(example["EPOCHS"]):
        total = count = step_total = step_count = 0
        for images, labels in train:
            with accelerator.accumulate(net):
                loss = cross_entropy(net(images), labels)
                step_total += loss.item() * len(labels)
                step_count += len(labels)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                step, total, count = step + 1, total + step_total, count + step_count
                accelerator.log({"loss_step": step_total / step_count}, step)
                step_total = step_count = 0
        accelerator.log({"loss_epoch": total / count}, step)
        total = count = 0
        with torch.no_grad():
            for images, labels in val:
                hits = accelerator.gather_for_metrics(net(images).argmax(1) == labels)
                total, count = total + hits.float().mean().item() * len(hits), count + len(hits)
        accelerator.log({"eval/accuracy": total / count, "eval/images": count}, step)


def train(adapted):
    with tempfile.TemporaryDirectory() as folder:
        accelerator, *parts = example["set_up"](folder)
        fit = partial(example["fit"], attach(accelerator)) if adapted else fit_natively
        start = time.perf_counter()
        fit(accelerator, *parts)
        accelerator.end_training()
        return time.perf_counter() - start


if __name__ == "__main__":
    torch.set_num_threads(1)
    overhead("Accelerate", partial(train, False), partial(train, True), rounds=45)
