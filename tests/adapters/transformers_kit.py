"""A tiny Trainer: an epoch is four batches of two rows, and each row's `x` is its number."""

import torch
from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from hooklog.adapters.transformers import HookLogMixin

# On several CPU ranks, Transformers 4.57 loads its optimizer onto "cpu:0", which torch refuses.
torch.serialization.register_package(
    0, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
)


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
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    if torch.distributed.is_initialized():
        defaults["ddp_backend"] = "gloo"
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
COUNTED = ["on_train_begin", "on_epoch_begin", "on_step_begin", "on_step_end"]


def counter(event):
    """A callback that counts its calls, so that an event which is lost or repeated shows."""
    return on(event, lambda book, _: book.log(event, 1, reduce="sum", on_epoch=True))


def resume_from(event, folder, steps, **options):
    """Save in `event` at each of `steps`. Yield what each resumed run gives, and what it should."""
    options |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    if event == "by_the_trainer":
        options |= {"save_strategy": "steps", "save_steps": 1}
    elif event in ("on_prediction_step", "on_evaluate"):
        options |= {"eval_strategy": "steps", "eval_steps": 1}

    def start(name, *callbacks):
        callbacks, records = [*map(counter, COUNTED), *callbacks], []
        trainer = build(folder / name, Logging, evals=rows(4), callbacks=callbacks, **options)
        trainer.hooklog_sinks = [lambda it: it.stage == "train" and records.append(it)]
        return trainer, records

    def save(book, state):
        if state.global_step in steps:
            delivered[state.global_step] = [it for it in whole if it.level == "epoch"]
            if event != "by_the_trainer":
                first._save_checkpoint(first.model, None)

    def comparable(records):
        return sorted([it.level, it.step, it.epoch, it.values] for it in records)

    delivered = {}
    first, whole = start("first", on("on_save" if event == "by_the_trainer" else event, save))
    first.train()
    first.accelerator.wait_for_everyone()
    assert delivered
    for step, epochs in delivered.items():
        again, records = start("again")
        again.train(str(folder / "first" / f"checkpoint-{step}"))
        rest = [it for it in whole if (it.step > step if it.level == "step" else it not in epochs)]
        yield comparable(records), comparable(rest)
