"""A tiny Trainer: an epoch is four batches of two rows, and each row's `x` is its number."""

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from hooklog.adapters.transformers import HookLogMixin


def rows(count):
    return [{"x": torch.tensor([float(n)]), "labels": torch.zeros(1)} for n in range(count)]


class Net(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        torch.nn.init.ones_(self.weight)
        torch.nn.init.ones_(self.bias)

    def forward(self, x, labels=None):
        y = super().forward(x)
        return {"loss": (y - labels).pow(2).mean(), "logits": y}


class Plain(HookLogMixin, Trainer):
    pass


class InOrder(Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class Logging(HookLogMixin, InOrder):
    def compute_loss(self, model, inputs, *args, **kwargs):
        self.logbook.log("x", inputs["x"].mean(), on_epoch=True, weight=len(inputs["x"]))
        return super().compute_loss(model, inputs, *args, **kwargs)


class Logger(TrainerCallback):
    """Hears what TensorBoard and the other integrations hear."""

    def __init__(self):
        self.rows = []

    def on_log(self, args, state, control, logs, **kwargs):
        self.rows += [(key, state.global_step, value) for key, value in logs.items()]


def on(event, action):
    """A callback that calls `action(logbook, state)` in `event`."""

    def method(self, args, state, control, logbook, **kwargs):
        action(logbook, state)

    return type(f"On_{event}", (TrainerCallback,), {event: method})()


def build(folder, cls=Plain, *, evals=None, callbacks=(), metrics=None, model=None, **options):
    defaults = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "save_strategy": "no",
        "report_to": "none",
    }
    args = TrainingArguments(str(folder), use_cpu=True, disable_tqdm=True, **defaults | options)
    trainer = cls(
        model or Net(),
        args,
        train_dataset=rows(8),
        eval_dataset=rows(5) if evals is None else evals,
        callbacks=list(callbacks),
        compute_metrics=metrics,
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


def series(trainer, key):
    return [(row["step"], row[key]) for row in trainer.state.log_history if key in row]


SAVING_EVENTS = [
    *("on_epoch_begin", "on_step_begin", "on_substep_end", "on_pre_optimizer_step"),
    *("on_step_end", "on_prediction_step", "on_evaluate", "on_epoch_end", "by_the_trainer"),
]
COUNTED = ["on_train_begin", "on_epoch_begin", "on_epoch_end", "on_evaluate", "on_save"]


def counter(event):
    """A callback that counts its calls, so that an event which is lost or repeated shows."""
    return on(event, lambda book, _: book.log(event, 1, reduce="sum", on_epoch=True))


def logged_rows(trainer):
    return [row for row in trainer.state.log_history if not any("loss" in key for key in row)]


def resume_from(event, folder, steps, **options):
    """Save in `event` at each of `steps`. Yield what each resumed run gives, and what it should."""
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    options["eval_strategy"] = "epoch"
    if event == "by_the_trainer":
        options |= {"save_strategy": "steps", "save_steps": 1}
    elif event in ("on_prediction_step", "on_evaluate"):
        options |= {"eval_strategy": "steps", "eval_steps": 1}

    def start(name, *callbacks):
        counters = map(counter, [*COUNTED, "on_step_begin", "on_step_end"])
        callbacks = [*callbacks, *counters]
        trainer = build(folder / name, Logging, evals=rows(2), callbacks=callbacks, **options)
        trainer.hooklog_sinks = [lambda record: records.append(record)]
        return trainer

    def save(book, state):
        if state.global_step in steps:
            recorded[state.global_step] = len(records)
            if event != "by_the_trainer":
                first._save_checkpoint(first.model, None)

    records, recorded = [], {}
    first = start("first", on("on_save" if event == "by_the_trainer" else event, save))
    first.train()
    first.accelerator.wait_for_everyone()
    whole = records
    assert recorded
    for step, count_before in recorded.items():
        records = whole[:count_before]
        again = start("again")
        again.train(str(folder / "first" / f"checkpoint-{step}"))
        yield (records, logged_rows(again)), (whole, logged_rows(first))
