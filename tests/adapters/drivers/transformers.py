"""Training with accumulation, evaluation and checkpoints, and then a prediction."""

import torch
from transformers import Trainer, TrainerCallback

from hooklog.adapters.transformers import HookLogMixin
from tests.adapters import transformers_kit as kit

PRESET = "transformers"
UNREACHABLE = {"on_push_begin": "it needs the Hub"}
METHODS = ["training_step", "prediction_step", "evaluation_loop", "evaluate", "predict", "log"]
STEPS_IN_EPOCH = 2
LOGGING_STEPS = 3


def framework_hooks():
    return [name for name in vars(TrainerCallback) if name.startswith("on_")]


def run(probe, folder):
    predicting = False

    def visit(hook, log, state):
        done = state.global_step
        step = done if hook == "on_step_end" else done + 1
        step = min(-(-step // LOGGING_STEPS) * LOGGING_STEPS, 2 * STEPS_IN_EPOCH)
        end = (done // STEPS_IN_EPOCH + 1) * STEPS_IN_EPOCH
        if hook in ("on_step_end", "on_epoch_end") and done % STEPS_IN_EPOCH == 0:
            end = done
        if any(word in hook for word in ("eval", "predict", "metrics", "save")):
            end = done
        probe(hook, log, step=(step, step), epoch=((end, predicting), end))

    def event(hook):
        return lambda self, args, state, control, logbook, **_: visit(hook, logbook.log, state)

    def method(hook):
        def probed(self, *args, **kwargs):
            visit(hook, self.logbook.log, self.state)
            return getattr(Trainer, hook)(self, *args, **kwargs)

        return probed

    def compute_metrics(prediction):
        visit("compute_metrics", trainer.logbook.log, trainer.state)
        return {}

    cls = type("Probed", (HookLogMixin, Trainer), {hook: method(hook) for hook in METHODS})
    probing = type("Probing", (TrainerCallback,), {hook: event(hook) for hook in framework_hooks()})
    logger = kit.Logger()
    trainer = kit.build(
        folder,
        cls,
        callbacks=[probing(), logger],
        metrics=compute_metrics,
        gradient_accumulation_steps=2,
        logging_steps=LOGGING_STEPS,
        eval_strategy="steps",
        eval_steps=3,
        save_strategy="steps",
        save_steps=1,
    )
    trainer.train()
    predicting = True
    trainer.predict(kit.rows(4))
    return logger.rows


def train(trial):
    class Logging(HookLogMixin, kit.InOrder):
        hooklog_sinks = (trial.sink,)

        def compute_loss(self, model, inputs, *args, **kwargs):
            if model.training:
                trial.log(self.logbook.log, inputs["x"])
            return super().compute_loss(model, inputs, *args, **kwargs)

    def spy(name):
        def method(event):
            return lambda *_, **__: trial.saw(f"{name} {event}")

        return type(name, (TrainerCallback,), {it: method(it) for it in framework_hooks()})()

    class RowAtEachStep(TrainerCallback):
        """An epoch's last row waits for its end, so the epoch's values need no further on_log."""

        def on_step_end(self, args, state, control, **kwargs):
            control.should_log = state.global_step % 4 > 0

    trainer = kit.build(
        trial.folder,
        Logging if trial.uses_hooklog else kit.InOrder,
        evals=kit.rows(4),
        callbacks=[spy("first"), spy("second"), RowAtEachStep()],
        logging_strategy="epoch",
        eval_strategy="epoch",
        num_train_epochs=trial.epochs,
        per_device_train_batch_size=trial.batch_size,
        save_strategy="steps" if trial.save_at else "no",
        save_steps=trial.save_at or 1,
    )
    trainer.train_dataset = [
        {"x": torch.tensor([x]), "labels": torch.zeros(1)} for x in trial.samples
    ]
    saved = sorted(trial.folder.glob("checkpoint-*"))
    trainer.train(str(saved[0]) if trial.resumes else None)
    return [weight.item() for weight in trainer.model.parameters()]
