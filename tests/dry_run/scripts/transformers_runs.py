"""Many runs in one process. Each has a class of its own, by which the tests find it."""

import inspect
from contextlib import suppress

import torch
from transformers import (
    AutoModel,
    BertConfig,
    BertModel,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from hooklog.adapters.transformers import HookLogMixin

ROWS = [{"x": torch.ones(1), "labels": torch.zeros(1)}] * 20_000


class Net(torch.nn.Linear):
    def forward(self, x, labels=None):
        y = super().forward(x)
        return {"loss": (y - labels).pow(2).mean(), "logits": y}


def count_rows(prediction, compute_result=True):
    return {"rows": len(prediction.predictions)} if compute_result else {}


def build(name, *callbacks, cls=Trainer, evals=ROWS, **options):
    defaults = {"num_train_epochs": 1_000_000, "report_to": "none", "eval_strategy": "steps"}
    args = TrainingArguments("out", use_cpu=True, disable_tqdm=True, **defaults | options)
    model = type(name, (Net,), {})(1, 1)
    data = {"train_dataset": ROWS, "eval_dataset": evals}
    return cls(model, args, **data, compute_metrics=count_rows, callbacks=list(callbacks))


sound = build(
    "Sound",
    metric_for_best_model="rows",
    load_best_model_at_end=True,
    gradient_accumulation_steps=1000,
    report_to=["tensorboard", "wandb", "mlflow"],
    push_to_hub=True,
)
sound.train()
print("evaluated rows:", sound.evaluate()["eval_rows"])
sound.save_metrics("eval", {"rows": 1})
sound.push_to_hub()
sizes = {"hidden_size": 2, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 2}
Trainer(BertModel(BertConfig(**sizes)), TrainingArguments(report_to="none")).save_model("final")
AutoModel.from_pretrained("final").push_to_hub("someone/final")  # offline, a real push fails

build("ByBatch", metric_for_best_model="rows", batch_eval_metrics=True).train()
build(
    "NamedSets",
    evals={"dev": ROWS},
    metric_for_best_model="loss",
    load_best_model_at_end=True,
    lr_scheduler_type="reduce_lr_on_plateau",
).train()
build("Short", metric_for_best_model="rows", max_steps=100, eval_steps=50, eval_delay=200).train()


class Noisy(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        noisy.log({"extra": torch.ones(())})

    def on_log(self, args, state, control, logs, **kwargs):
        if "eval_loss" in logs:
            noisy.log(logs)


noisy = build("Faulty", Noisy())
noisy.train()


class Logs(TrainerCallback):
    def on_step_end(self, args, state, control, logbook, **kwargs):
        logbook.log("own", 1.0)

    def on_train_end(self, args, state, control, logbook, **kwargs):
        logbook.log("late", 1.0)


class Mixed(HookLogMixin, Trainer):
    pass


build("WithMixin", Logs(), cls=Mixed).train()
build("MisspeltWithMixin", cls=Mixed, metric_for_best_model="rwos").train()


class LogsSteps(TrainerCallback):
    def on_prediction_step(self, args, state, control, logbook, **kwargs):
        logbook.log("own", 1.0, on_step=True)


evaluated = build("Evaluated", LogsSteps(), cls=Mixed)
evaluated.evaluate()
print("predicted rows:", len(evaluated.predict(ROWS[:50]).predictions))


class OwnLoop(Trainer):
    _inner_training_loop = inspect.unwrap(Trainer._inner_training_loop)  # as if copied


class OwnTrain(Trainer):
    train = inspect.unwrap(Trainer.train)
    evaluate = inspect.unwrap(Trainer.evaluate)


class TooLarge(Trainer):
    def training_step(self, model, inputs, *args):
        if len(inputs["x"]) == 8:
            raise RuntimeError("CUDA out of memory.")
        return super().training_step(model, inputs, *args)


build("OwnLoop", cls=OwnLoop).train()
own = build("OwnTrain", cls=OwnTrain, num_train_epochs=3)
own.train()
print("rows of its own evaluate:", own.evaluate()["eval_rows"])
build("TooLarge", cls=TooLarge, auto_find_batch_size=True).train()
build("Opposite", metric_for_best_model="rows", lr_scheduler_type="reduce_lr_on_plateau").train()
with suppress(SystemExit):
    build("NoMetric", EarlyStoppingCallback()).train()
build("Unmatched", load_best_model_at_end=True, save_strategy="epoch")  # this ends the script
