"""The Transformers example's training, beside a Trainer that sums and logs the same by itself."""

import contextlib
import io
import runpy
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from timing import overhead
from transformers import Trainer, TrainerCallback

example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "transformers_digits.py"))


class Native(Trainer):
    def __init__(self, *args, callbacks, **kwargs):
        self.sums = {key: [0.0, 0] for key in ("accuracy_step", "accuracy_epoch", "eval_accuracy")}
        callbacks[0].trainer = self
        super().__init__(*args, callbacks=callbacks, **kwargs)

    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **kwargs)
        hits = outputs["logits"].argmax(1) == inputs["labels"]
        accuracy = hits.float().mean().item()
        for key in ("accuracy_step", "accuracy_epoch") if model.training else ("eval_accuracy",):
            self.sums[key][0] += accuracy * len(hits)
            self.sums[key][1] += len(hits)
        return (loss, outputs) if return_outputs else loss

    def evaluation_loop(self, *args, **kwargs):
        output = super().evaluation_loop(*args, **kwargs)
        output.metrics.update(self.take("eval_accuracy"))
        return output

    def log(self, logs, *args):
        if "loss" in logs:
            logs.update(self.take("accuracy_step"))
        super().log(logs, *args)

    def take(self, key):
        (total, count), self.sums[key] = self.sums[key], [0.0, 0]
        return {key: total / count}


class Rows(TrainerCallback):
    def on_epoch_end(self, args, state, control, model, **kwargs):
        norm = model.head.weight.norm().item()
        self.trainer.log(self.trainer.take("accuracy_epoch") | {"head_norm": norm})


def train(*classes):
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        trainer = example["set_up"](folder, *classes)
        start = time.perf_counter()
        trainer.train()
        return time.perf_counter() - start


if __name__ == "__main__":
    torch.set_num_threads(1)
    overhead("Transformers", partial(train, Native, Rows), train)
