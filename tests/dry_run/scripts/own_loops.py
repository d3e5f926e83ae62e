"""Loops of a million epochs. As a script, it runs the one for torchrun."""

import itertools

import torch
from torch.utils.data import DataLoader

from hooklog import Logbook

DATA = torch.ones(100_000, 1)
EPOCHS = 1_000_000


def parts():
    model = torch.nn.Linear(1, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.01), DataLoader(DATA, batch_size=2)


def on_ranks():
    model, optimizer, loader = parts()
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
    with Logbook() as book:
        book.monitor("eror", stage="val")
        for _ in range(EPOCHS):
            with book.epoch():
                for batch in loader:
                    model(batch).sum().backward()
                    optimizer.step()
                    book.log("loss", 1.0)
                    book.end_step()
            for _ in book.steps(loader, "val"):
                book.log("error", 1.0)
            torch.save(model.state_dict(), "best.pt")


def by_next():
    batches = iter(parts()[2])
    with Logbook() as book:
        for _ in range(EPOCHS):
            for _ in book.steps(range(1000)):
                book.log("loss", sum(next(batches).mean() for _ in range(8)))


def by_slices():
    batches = iter(parts()[2])
    with Logbook() as book:
        book.monitor("loss", stage="train")
        for _ in range(EPOCHS):
            with book.epoch():
                for batch in itertools.islice(batches, 1000):
                    book.log("loss", batch.mean(), on_epoch=True)
                    book.end_step()


def with_workers():
    loader, book = DataLoader(DATA, num_workers=1, persistent_workers=True), Logbook()
    mean = torch.compile(torch.mean)
    for _ in range(EPOCHS):
        for batch in book.steps(loader):
            book.log("loss", mean(batch))


def without_logbook():
    optimizer = parts()[1]
    while True:
        optimizer.step()


def without_steps():
    optimizer, book = parts()[1], Logbook()
    while True:
        optimizer.step()
        book.log("loss", 1.0)


def fabric():
    from lightning.fabric import Fabric
    from lightning.fabric.loggers import CSVLogger

    from hooklog.adapters.fabric import attach

    fabric = Fabric(accelerator="cpu", loggers=CSVLogger("logs"))
    book = attach(fabric)
    book.monitor("eror", stage="val")
    model, optimizer, loader = parts()
    model, optimizer = fabric.setup(model, optimizer)
    loader = fabric.setup_dataloaders(loader)
    for _ in range(EPOCHS):
        with book.epoch():
            for batch in loader:
                with book.hook("training_step"):
                    book.log("loss", model(batch).sum())
                book.end_step()
        with book.epoch("val"), book.hook("validation_step"):
            for _ in loader:
                book.log("error", 1.0)
        fabric.save("best.pt", {"model": model, "book": book})


def accelerate():
    from accelerate import Accelerator

    from hooklog.adapters.accelerate import attach

    options = {"log_with": "tensorboard", "project_dir": "logs"}
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=1000, **options)
    book = attach(accelerator)
    book.monitor("eror", stage="val")
    model, optimizer, loader = accelerator.prepare(*parts())
    accelerator.init_trackers("run")
    for _ in range(EPOCHS):
        for batch in book.steps(loader, timing=False):
            with accelerator.accumulate(model), book.hook("train_step"):
                accelerator.backward(model(batch).sum())
                optimizer.step()
                book.log("loss", 1.0)
        with book.epoch("val"), book.hook("eval_step"):
            for _ in loader:
                book.log("error", 1.0)
        accelerator.save_state("state")


def ignite():
    from ignite.engine import Engine, Events
    from ignite.handlers import ModelCheckpoint

    from hooklog.adapters.ignite import attach

    model, _, loader = parts()
    trainer = Engine(lambda *_: book.log("loss", 1.0))
    evaluator = Engine(lambda *_: scores.log("error", 1.0))
    book, scores = attach(trainer), attach(evaluator, trainer=trainer)
    attach(Engine(lambda *_: None), trainer=trainer, stage="test")
    scores.monitor("eror", stage="val")
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(loader))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, ModelCheckpoint("saved"), {"model": model})
    trainer.run(loader, max_epochs=EPOCHS)
    print("came to the end")


if __name__ == "__main__":
    on_ranks()
