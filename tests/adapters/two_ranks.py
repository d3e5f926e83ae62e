"""What each of two processes does in test_two_ranks.py."""

import contextlib
import gc
import io
import json
import runpy
import sys
import warnings
from pathlib import Path

import torch
from transformers import EarlyStoppingCallback, TrainerCallback

from hooklog import HookLogWarning
from hooklog.adapters.accelerate import attach
from hooklog.adapters.transformers import MonitorError
from tests.adapters import accelerate_kit
from tests.adapters import transformers_kit as kit

EXAMPLES = Path(__file__).parents[2] / "examples"


def own_group():
    """A process group with this rank alone in it. Every rank has to make each group."""
    return [torch.distributed.new_group([rank]) for rank in range(2)][torch.distributed.get_rank()]


@contextlib.contextmanager
def heard():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", HookLogWarning)
        yield caught


def run_example(name, *arguments):
    sys.argv = [name, *arguments]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return output.getvalue()


def accelerate(folder):
    accelerator, tracker = accelerate_kit.start()
    book, told_in_time = attach(accelerator), []

    def save(index):
        if index == 0:
            accelerator.save_state(folder / "all")
        elif accelerator.is_main_process:
            accelerator.save_state(folder / "first")

    accelerate_kit.train(accelerator, book, accelerate_kit.loader(accelerator), save)
    with book.epoch("eval"), book.hook("eval_step"), heard() as told:
        for batch in accelerate_kit.loader(accelerator, rows=5):
            told_in_time.append(len(told))
            real = accelerator.gather_for_metrics(batch)
            book.log("padded", batch.mean(), weight=len(batch))
            book.log("real", real.mean(), weight=len(real))
    read = {key: book.read(key).value for key in ("x_epoch", "padded", "real")}
    read["told"] = [told_in_time[0], [str(it.message) for it in told]]

    accelerator, _ = accelerate_kit.start()
    book = attach(accelerator)
    accelerator.load_state(folder / "all")
    rest = accelerator.skip_first_batches(accelerate_kit.loader(accelerator), 1)
    accelerate_kit.train(accelerator, book, rest)
    read |= {"rows": tracker.rows, "resumed": book.read("x_epoch").value}

    accelerator, _ = accelerate_kit.start()
    book = attach(accelerator, group=own_group())
    accelerate_kit.train(accelerator, book, accelerate_kit.loader(accelerator))
    resumes = [
        pair
        for plain in (True, False)
        for pair in accelerate_kit.resume_from_each_batch(
            folder / str(plain), prepared=plain, before_end_step=plain, reenter=not plain
        )
    ]
    return read | {"in a group": book.read("x_epoch").value, "resumes": resumes}


class Gathering(kit.Logging):
    def prediction_step(self, model, inputs, *args, **kwargs):
        real = self.accelerator.gather_for_metrics(inputs["x"])
        self.logbook.log("real", real.mean(), weight=len(real))
        return super().prediction_step(model, inputs, *args, **kwargs)


class Reducing(TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **kwargs):
        total = torch.ones(1)
        torch.distributed.all_reduce(total)
        metrics["eval_ranks"] = total.item()


class ReadingEarly(TrainerCallback):
    def on_evaluate(self, args, state, control, metrics, **kwargs):
        print(metrics["eval_score"])


def with_uneven_callbacks(folder):
    """The first rank has one more callback, before one with a collective of its own."""
    score = kit.on("on_evaluate", lambda book, _: book.log("score", 3))
    is_first = torch.distributed.get_rank() == 0
    metrics = kit.build(folder, callbacks=[score] * is_first + [Reducing()]).evaluate()
    seen = [metrics["eval_ranks"], metrics["eval_score"]]
    try:
        kit.build(folder, callbacks=[score, ReadingEarly()]).evaluate()
    except MonitorError as error:
        seen.append(str(error))
    return seen


def saved_in_different_events(folder):
    """As after a signal, which reaches one rank a moment later."""

    def save(book, state):
        if state.global_step == 1:
            first._save_checkpoint(first.model, None)

    event = ["on_step_end", "on_step_begin"][torch.distributed.get_rank()]
    first = kit.build(folder, kit.Logging, callbacks=[kit.on(event, save)], logging_steps=2)
    first.train()
    torch.distributed.barrier()
    again = kit.build(folder, kit.Logging, logging_steps=2)
    with heard() as told:
        again.train(str(folder / "checkpoint-1"))
    return [kit.series(again, "x_step"), kit.series(again, "x_epoch"), len(told)]


def transformers(folder):
    options = {"save_strategy": "steps", "save_steps": 1}
    trainer = kit.build(folder, Gathering, **options)
    trainer.train()
    told_in_time = []
    trainer.add_callback(kit.on("on_prediction_step", lambda *_: told_in_time.append(len(told))))
    with heard() as told:
        metrics = trainer.evaluate()
    torch.distributed.barrier()
    resumed = kit.build(folder / "again", Gathering, **options)
    resumed.train(str(folder / "checkpoint-1"))

    options |= {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
    stopping = kit.build(folder / "stop", callbacks=[EarlyStoppingCallback()], **options)
    if stopping.is_world_process_zero():
        stopping.add_callback(kit.on("on_evaluate", lambda b, s: b.log("score", -s.global_step)))
    grouped = kit.build(folder / "group", kit.Logging)
    grouped.hooklog_group = own_group()
    grouped.train()
    resumes = [
        pair
        for event in kit.SAVING_EVENTS
        for pair in kit.resume_from(event, folder / event, steps=[1, 2])
    ]
    return {
        "in a group": grouped.logbook.read("x_epoch").value,
        "resumes": resumes,
        "told": [told_in_time[0], [str(it.message) for it in told]],
        "signalled": saved_in_different_events(folder / "signalled"),
        "uneven": with_uneven_callbacks(folder / "uneven"),
        "steps": kit.series(trainer, "x_step"),
        "means": kit.series(trainer, "x_epoch"),
        "resumed": kit.series(resumed, "x_epoch"),
        "evaluation": [metrics["eval_x"], metrics["eval_real"]],
        "stopped": stopping.train().global_step,
    }


if __name__ == "__main__":
    gc.freeze()  # each run starts with a full collection
    folder = Path(sys.argv[1])
    seen = {run.__name__: run(folder / run.__name__) for run in (accelerate, transformers)}
    rank = torch.distributed.get_rank()
    # It comes last because it ends the process group.
    seen["accelerate"]["example"] = run_example("accelerate_digits.py", "--cpu")
    (folder / f"{rank}.json").write_text(json.dumps(seen))
