"""What each of two processes does in test_huggingface_processes.py."""

import json
import sys
from pathlib import Path

import torch
from transformers import EarlyStoppingCallback

from hooklog.adapters.accelerate import attach
from tests.adapters import accelerate_kit
from tests.adapters import transformers_kit as kit


def accelerate(folder):
    accelerator, tracker = accelerate_kit.start()
    book = attach(accelerator)

    def save(index):
        if index == 0:
            accelerator.save_state(folder / "all")
        elif accelerator.is_main_process:
            accelerator.save_state(folder / "first")

    accelerate_kit.train(accelerator, book, accelerate_kit.loader(accelerator), save)
    with book.epoch("eval"), book.hook("eval_step"):
        for batch in accelerate_kit.loader(accelerator, rows=5):
            real = accelerator.gather_for_metrics(batch)
            book.log("padded", batch.mean(), weight=len(batch))
            book.log("real", real.mean(), weight=len(real))
    read = {key: book.read(key).value for key in ("x_epoch", "padded", "real")}

    accelerator, _ = accelerate_kit.start()
    book = attach(accelerator)
    accelerator.load_state(folder / "all")
    rest = accelerator.skip_first_batches(accelerate_kit.loader(accelerator), 1)
    accelerate_kit.train(accelerator, book, rest)
    return read | {"rows": tracker.rows, "resumed": book.read("x_epoch").value}


class Gathering(kit.Logging):
    def prediction_step(self, model, inputs, *args, **kwargs):
        real = self.accelerator.gather_for_metrics(inputs["x"])
        self.logbook.log("real", real.mean(), weight=len(real))
        return super().prediction_step(model, inputs, *args, **kwargs)


def transformers(folder):
    options = {"ddp_backend": "gloo", "save_strategy": "steps", "save_steps": 1}
    trainer = kit.build(folder, Gathering, **options)
    trainer.train()
    metrics = trainer.evaluate()
    torch.distributed.barrier()
    resumed = kit.build(folder / "again", Gathering, **options)
    resumed.train(str(folder / "checkpoint-1"))

    options |= {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
    stopping = kit.build(folder / "stop", callbacks=[EarlyStoppingCallback()], **options)
    if stopping.is_world_process_zero():
        stopping.add_callback(kit.on("on_evaluate", lambda b, s: b.log("score", -s.global_step)))
    return {
        "means": kit.series(trainer, "x_epoch"),
        "resumed": kit.series(resumed, "x_epoch"),
        "evaluation": [metrics["eval_x"], metrics["eval_real"]],
        "stopped": stopping.train().global_step,
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    seen = {run.__name__: run(folder / run.__name__) for run in (accelerate, transformers)}
    (folder / f"{torch.distributed.get_rank()}.json").write_text(json.dumps(seen))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
