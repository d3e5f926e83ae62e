"""Training with accumulation, evaluation and checkpoints, and then a prediction."""

from transformers import Trainer, TrainerCallback

from hooklog.adapters.transformers import HookLogMixin
from tests.adapters import transformers_kit as kit

PRESET = "transformers"
UNREACHABLE = {"on_push_begin": "it needs the Hub"}
METHODS = ["training_step", "prediction_step", "evaluation_loop", "evaluate", "predict", "log"]
STEPS_IN_EPOCH = 2


def framework_hooks():
    return [name for name in vars(TrainerCallback) if name.startswith("on_")]


def run(probe, folder):
    predicting = False

    def visit(hook, log, state):
        done = state.global_step
        step = done if hook == "on_step_end" else done + 1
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
        logging_steps=3,
        eval_strategy="steps",
        eval_steps=3,
        save_strategy="steps",
        save_steps=1,
    )
    trainer.train()
    predicting = True
    trainer.predict(kit.rows(4))
    return logger.rows
