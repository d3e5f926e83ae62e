"""A tiny loop: an epoch is four batches of two rows, and each row's value is its number."""

import gc
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.tracking import GeneralTracker

from hooklog.adapters.accelerate import attach


class Tracker(GeneralTracker):
    name = "rows"
    requires_logging_directory = False
    tracker = None

    def __init__(self):
        super().__init__()
        self.rows = []

    def log(self, values, step=None):
        self.rows += [(key, step, value) for key, value in values.items()]

    def series(self, key):
        return [(step, value) for name, step, value in self.rows if name == key]


@contextmanager
def fresh_state():
    """Accelerate keeps its state in singletons."""

    def reset():
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()

    reset()
    gc.freeze()  # each run starts with a full collection, which would outlast the run itself
    try:
        yield
    finally:
        gc.unfreeze()
        reset()


def start(**options):
    tracker = Tracker()
    accelerator = Accelerator(cpu=True, log_with=tracker, **options)
    accelerator.init_trackers("run")
    return accelerator, tracker


def loader(accelerator, rows=8):
    return accelerator.prepare(torch.utils.data.DataLoader(torch.arange(float(rows)), batch_size=2))


def train(accelerator, book, batches, after_step=lambda index: None):
    with book.epoch("train"):
        for index, batch in enumerate(batches):
            with accelerator.accumulate(), book.hook("train_step"):
                book.log("x", batch.mean(), on_epoch=True, weight=len(batch))
            book.end_step()
            after_step(index)


def resume_from_each_batch(
    folder, *, prepared, before_end_step, reenter, accumulate=1, window=None
):
    """Save at each batch of three epochs. Yield what each resumed run records, and what it should.

    With `reenter`, a run that was saved on an epoch's last batch enters that epoch again.
    """

    def run(done):
        accelerator, _ = start(gradient_accumulation_steps=accumulate)
        book = attach(accelerator, sinks=[records.append], window=window)
        rank, ranks = accelerator.process_index, accelerator.num_processes
        batches = list(torch.arange(8.0 * ranks).split(2))[rank::ranks]
        if done:
            accelerator.load_state(folder / str(done))

        def save(count):
            if not done:
                accelerator.save_state(folder / str(count))

        for epoch in range((done - 1) // 4 if done and reenter else done // 4, 3):
            skipped = max(done - 4 * epoch, 0)
            rest = batches[skipped:]
            if prepared and rest:
                rest = accelerator.skip_first_batches(loader(accelerator, 8 * ranks), skipped)
            if not prepared:
                book.move_to(epoch=epoch)
            with book.epoch("train"):
                for count, batch in enumerate(rest, 4 * epoch + skipped + 1):
                    with accelerator.accumulate(), book.hook("train_step"):
                        book.log("x", batch.mean() + 100 * epoch, on_epoch=True)
                        book.log("batch", count, on_epoch=True, reduce="max")
                    if before_end_step:
                        save(count)
                    book.end_step()
                    if not before_end_step:
                        save(count)
        book.close()
        accelerator.wait_for_everyone()

    records = []
    run(0)
    whole = records
    for count in range(1, 13):
        records = []
        run(count)
        # An epoch is delivered after the checkpoint of its last batch, and a step is not.
        first = {"step": count + 1, "epoch": count}
        yield records, [it for it in whole if it.values[f"batch_{it.level}"] >= first[it.level]]
