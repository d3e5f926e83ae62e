"""A hand-written Fabric loop that fires every hook of the preset."""

import re
from collections import Counter
from pathlib import Path

import lightning.fabric
import torch

from hooklog import Registry
from hooklog.adapters.fabric import attach
from tests.adapters import lightning_kit as kit

PRESET = "fabric"


def framework_hooks():
    """Fabric has no list of them, so they are read from where it fires them."""
    fired = re.compile(r'(?:self\.call\(|getattr\(callback, )"(\w+)"')
    files = Path(lightning.fabric.__file__).parent.rglob("*.py")
    return {hook for file in files for hook in fired.findall(file.read_text(encoding="utf-8"))}


def run(probe, folder):
    done = Counter()

    def handler(hook):
        def probed(self, **_):
            stage = "val" if "validation" in hook else "test" if "test" in hook else "train"
            step, last = done[stage], (done["epochs"] + 1) * 4 - 1
            probe(hook, book.log, step=(step, step), epoch=(done["epochs"], last))

        return probed

    def evaluate(stage, word):
        with book.epoch(stage):
            fabric.call(f"on_{word}_epoch_start")
            for _ in range(3):
                for hook in (f"on_{word}_batch_start", f"{word}_step", f"on_{word}_batch_end"):
                    fabric.call(hook)
                book.end_step()
                done[stage] += 1
            fabric.call(f"on_{word}_epoch_end")

    callback = type("Probing", (), {hook: handler(hook) for hook in Registry.preset(PRESET)})()
    fabric = lightning.fabric.Fabric(accelerator="cpu", callbacks=callback, loggers=kit.Rows())
    with attach(fabric) as book:
        net = torch.nn.Linear(1, 1)
        net, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.001))
        fabric.call("on_train_start")
        for _ in range(2):
            with book.epoch("train"):
                fabric.call("on_train_epoch_start")
                for batch in kit.data():
                    fabric.call("on_train_batch_start")
                    for part in batch.split(1):  # gradient accumulation
                        fabric.call("training_step")
                        fabric.call("on_before_backward")
                        fabric.backward(net(part).sum())
                        fabric.call("on_after_backward")
                    fabric.call("on_before_optimizer_step")
                    optimizer.step()
                    fabric.call("on_before_zero_grad")
                    optimizer.zero_grad()
                    fabric.call("on_train_batch_end")
                    book.end_step()
                    done["train"] += 1
                fabric.call("on_validation_model_eval")
                evaluate("val", "validation")
                fabric.call("on_validation_model_train")
                fabric.call("on_train_epoch_end")
            evaluate("test", "test")
            done["epochs"] += 1
        fabric.call("on_train_end")
    return fabric.logger.rows
