"""A Fabric loop that is saved and resumed, on any number of ranks."""

from contextlib import nullcontext

import torch

from hooklog import Registry, Stage
from hooklog.adapters.fabric import attach

STAGES = {"train": Stage(begin="start", step="training_step", end="finish")}


def resume_from_batches(
    make_fabric, folder, *, reenter, set_up=True, stages=False, counts=(1, 3, 4, 5, 12)
):
    """Save at these batches of three epochs. Yield each resumed run's records, and the right ones.

    With `reenter`, a run that was saved on an epoch's last batch enters that epoch again.
    """

    def run(done):
        def save(count):
            if not done and count in counts:
                fabric.save(folder / f"{count}.ckpt", {"logbook": book})

        fabric = make_fabric()
        registry = Registry.from_stages(STAGES) if stages else None
        book = attach(fabric, registry=registry, sinks=[records.append])
        book.monitor("x", stage="train")
        loader = torch.arange(4.0) + 10 * fabric.global_rank
        if set_up:
            rows = torch.utils.data.DataLoader(torch.arange(4.0 * fabric.world_size))
            loader = fabric.setup_dataloaders(rows)
        if done:
            fabric.load(folder / f"{done}.ckpt", {"logbook": book})
        first = (done - 1) // 4 if done and reenter else done // 4
        if done and not set_up:
            book.move_to(epoch=first)
        for epoch in range(first, 3):
            with nullcontext() if stages else book.epoch("train"):
                fabric.call("start")
                for count, batch in enumerate(loader, 4 * epoch + 1):
                    if count <= done:
                        continue
                    with book.hook("training_step"):
                        book.log("x", batch + 100 * epoch, on_epoch=True)
                        if stages:
                            save(count)
                    if not stages:
                        book.end_step()
                        save(count)
                fabric.call("finish")

    whole = records = []
    run(0)
    for count in counts:
        # An epoch's record comes after the checkpoint of its last step.
        records = [it for it in whole if it.step < count - (it.level == "epoch")]
        run(count)
        yield records, whole
