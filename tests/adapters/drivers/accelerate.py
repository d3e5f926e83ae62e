"""A loop with accumulation, evaluation and a checkpoint."""

import re
from contextlib import nullcontext

import torch
from accelerate import Accelerator

from hooklog.adapters.accelerate import attach
from tests.adapters import accelerate_kit as kit

PRESET = "accelerate"


def framework_hooks():
    return [
        found[1] for name in dir(Accelerator) if (found := re.match(r"register_(.*hook)$", name))
    ]


def run(probe, folder):
    def visit(hook):
        probe(hook, book.log, step=(step, step), epoch=(epoch, last))

    def fire(hook):
        with book.hook(hook):
            visit(hook)

    with kit.fresh_state():
        accelerator, tracker = kit.start(gradient_accumulation_steps=3)
        book = attach(accelerator)
        accelerator.register_save_state_pre_hook(lambda *_: visit("save_state_pre_hook"))
        accelerator.register_load_state_pre_hook(lambda *_: visit("load_state_pre_hook"))
        batches, step = kit.loader(accelerator), 0
        for epoch in range(2):
            last = 2 * epoch + 1  # four batches make a step of three and a step of one
            with book.epoch("train"):
                fire("train_epoch_start")
                for _ in batches:
                    with accelerator.accumulate():
                        fire("train_step")
                    book.end_step()
                    step += accelerator.sync_gradients
                accelerator.save_state(folder)
                fire("train_epoch_end")
            with book.epoch("eval"):
                fire("eval_epoch_start")
                for _ in batches:
                    fire("eval_step")
                    book.end_step()
                fire("eval_epoch_end")
        accelerator.load_state(folder)
        accelerator.end_training()
    return tracker.rows


def train(trial):
    with kit.fresh_state():
        accelerator, _ = kit.start()
        book = attach(accelerator, sinks=[trial.sink]) if trial.uses_hooklog else None
        accelerator.register_save_state_pre_hook(lambda *_: trial.saw("save_state_pre_hook"))
        torch.manual_seed(0)
        net = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(net.parameters(), lr=1e-4)
        loader = torch.utils.data.DataLoader(torch.tensor(trial.samples), trial.batch_size)
        net, optimizer, loader = accelerator.prepare(net, optimizer, loader)
        done = 0
        if trial.resumes:
            (checkpoint,) = trial.folder.glob("step-*")
            accelerator.load_state(checkpoint)
            done = int(checkpoint.name.removeprefix("step-"))
        for _ in range(done // 4, trial.epochs):
            with book.epoch("train") if book else nullcontext():
                for batch in accelerator.skip_first_batches(loader, done % 4):
                    with accelerator.accumulate(net):
                        accelerator.backward(net(batch[:, None]).square().mean())
                        optimizer.step()
                        optimizer.zero_grad()
                    if book:
                        with book.hook("train_step"):
                            trial.log(book.log, batch)
                        book.end_step()
                    done += 1
                    if done == trial.save_at:
                        accelerator.save_state(trial.folder / f"step-{done}")
        accelerator.save_state(trial.folder / "last")
        return [weight.item() for weight in net.parameters()]
