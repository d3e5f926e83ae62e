"""Programs that wrote the samples of 0.1.0, and resume from them.

In every training run an epoch is four batches of two rows, and a row's value is its number
plus 10 for each epoch before.
"""

import copy
import json
import random
from pathlib import Path

from hooklog import Logbook, Registry

SAMPLES = Path(__file__).with_name("samples")
SAMPLES_0_2 = SAMPLES.with_name("samples-0.2.0")
PRESETS = ["accelerate", "fabric", "ignite", "ignite-evaluator", "keras", "transformers"]
PRESETS += ["lightning-2.6"]
REDUCTIONS = ["mean", "sum", "min", "max", "last"]


def stored(name):
    return json.loads((SAMPLES / name).read_text())


def plain_book(records):
    return Logbook(Registry.preset("lightning"), sinks=[records.append])


def log_each_reduction(book, value, weight=1):
    with book.hook("training_step"):
        for reduce in REDUCTIONS:
            book.log(reduce, value, on_epoch=True, reduce=reduce, weight=weight)


def run_accelerate(records, *, save_at=None, resume=None, skip=0, epochs=(0, 1)):
    import torch
    from accelerate import Accelerator

    from hooklog.adapters.accelerate import attach

    accelerator = Accelerator(cpu=True)
    book = attach(accelerator, sinks=[records.append])
    loader = accelerator.prepare(torch.utils.data.DataLoader(torch.arange(8.0), batch_size=2))
    if resume:
        accelerator.load_state(resume)
    for epoch in epochs:
        batches = accelerator.skip_first_batches(loader, skip) if epoch == epochs[0] else loader
        with book.epoch("train"):
            for index, batch in enumerate(batches):
                with accelerator.accumulate(), book.hook("train_step"):
                    book.log("x", batch.mean() + 10 * epoch, on_epoch=True, weight=len(batch))
                book.end_step()
                if folder := (save_at or {}).get((epoch, index)):
                    accelerator.save_state(folder)
    book.close()


def make_transformers(records, folder, **options):
    import torch
    from transformers import Trainer, TrainingArguments

    from hooklog.adapters.transformers import HookLogMixin

    class Net(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    class Logging(HookLogMixin, Trainer):
        hooklog_sinks = (records.append,)

        def compute_loss(self, model, inputs, *args, **kwargs):
            x = inputs["x"] + 10 * int(self.state.epoch)
            self.logbook.log("x", x.mean(), on_epoch=True, weight=len(x))
            return super().compute_loss(model, inputs, *args, **kwargs)

        def _get_train_sampler(self, *args):
            return torch.utils.data.SequentialSampler(self.train_dataset)

    args = TrainingArguments(
        str(folder),
        num_train_epochs=2,
        per_device_train_batch_size=2,
        report_to="none",
        use_cpu=True,
        disable_tqdm=True,
        **options,
    )
    rows = [{"x": x, "labels": x} for x in torch.arange(8.0).view(-1, 1)]
    return Logging(Net(1, 1), args, train_dataset=rows)


def make_ignite(records):
    """An engine to run on `range(4)`, and what its `Checkpoint` saves."""
    from ignite.engine import Engine

    from hooklog.adapters.ignite import attach

    def step(engine, batch):
        epoch, index = divmod(engine.state.iteration - 1, 4)
        book.log("x", 2 * index + 0.5 + 10 * epoch, on_epoch=True, weight=2)

    engine = Engine(step)
    book = attach(engine, sinks=[records.append])
    return engine, {"trainer": engine, "logbook": book}


def run_keras(records, *, state=None, initial_epoch=0):
    """Returns the logbook's state as a callback found it at the end of each epoch."""
    import keras
    import numpy as np

    from hooklog.adapters.keras import HookLog

    states = []

    class Logging(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch

        def on_train_batch_end(self, batch, logs=None):
            hooks.logbook.log("x", 2 * batch + 0.5 + 10 * self.epoch, on_epoch=True, weight=2)

    class Saving(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            states.append(copy.deepcopy(hooks.logbook.state_dict()))

    hooks = HookLog([Logging(), Saving()], sinks=[records.append])
    if state:
        hooks.logbook.load_state_dict(state)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x = np.ones((8, 1))
    model.fit(x, x, 2, epochs=2, initial_epoch=initial_epoch, verbose=0, callbacks=[hooks])
    return states


def record_run(recorder, lr=0.5):
    """Two steps whose arithmetic is exact, with every section of a snapshot."""
    import numpy as np
    import torch

    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    model = torch.nn.Linear(2, 1)
    for parameter in model.parameters():
        torch.nn.init.ones_(parameter)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    with Logbook(Registry.preset("lightning"), sinks=[recorder]) as book:
        with book.epoch("train"):
            for step in range(2):
                optimizer.zero_grad()
                loss = model(torch.tensor([1.0, 2.0])).sum()
                loss.backward()
                optimizer.step()
                scheduler.step()
                book.log("loss", loss, on_epoch=True, hook="training_step")
                book.end_step()
                recorder.dump(step, {"grad": model.weight.grad, "source": "web"})
        book.summary("best", -0.5)
    config = {"lr": lr, "layers": [2, 1], "name": "tiny"}
    recorder.snapshot(
        "end", model=model, optimizers=[optimizer], schedulers=[scheduler], config=config
    )
