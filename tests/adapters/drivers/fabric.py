"""A hand-written Fabric loop that fires every hook of the preset."""

import re
from collections import Counter
from contextlib import nullcontext
from functools import partial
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


def train(trial):
    class Witness:
        def __init__(self, name):
            self.on_train_batch_end = lambda *_: trial.saw(f"{name} on_train_batch_end")
            self.on_after_optimizer_step = lambda **_: trial.saw(f"{name} on_after_optimizer_step")

    ranks = {"strategy": "ddp", "devices": 2} if torch.distributed.is_initialized() else {}
    callbacks = [Witness("first"), Witness("second")]
    fabric = lightning.fabric.Fabric(accelerator="cpu", callbacks=callbacks, **ranks)
    fabric.launch()
    book = attach(fabric, sinks=[trial.sink]) if trial.uses_hooklog else None
    net = kit.Plain()
    model, optimizer = fabric.setup(net, net.configure_optimizers())
    loader = torch.utils.data.DataLoader(torch.tensor(trial.samples), batch_size=trial.batch_size)
    loader = fabric.setup_dataloaders(loader)
    state = {"model": model, "done": 0} | ({"logbook": book} if book else {})
    if trial.resumes:
        fabric.load(trial.folder / "last.ckpt", state)
    for epoch in range(state["done"] // len(loader), trial.epochs):
        with book.epoch("train") if book else nullcontext():
            for count, batch in enumerate(loader, epoch * len(loader) + 1):
                if count <= state["done"]:
                    continue
                optimizer.zero_grad()
                fabric.backward(model(batch / 64))
                optimizer.step()
                fabric.call("on_train_batch_end", None, batch, count)
                if book:
                    trial.log(partial(book.log, hook="training_step"), batch)
                    book.end_step()
                state["done"] = count
                if count == trial.save_at:
                    fabric.save(trial.folder / "last.ckpt", state)
    if book:
        book.close()
    return [net.w.item()]
