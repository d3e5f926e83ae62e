import pickle

import pytest
import torch
from transformers import EarlyStoppingCallback, TrainerCallback

from hooklog import HookLogWarning
from hooklog.adapters.transformers import MonitorError
from tests.adapters import transformers_kit as kit
from tests.adapters.accelerate_kit import fresh_state
from tests.adapters.transformers_kit import Logging, Plain, on, rows

DEV = {"dev": rows(4)}


@pytest.fixture(autouse=True)
def _fresh_state():
    with fresh_state():
        yield


@pytest.fixture
def build(tmp_path):
    def build(monitor, cls=Plain, **options):
        defaults = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": 4}
        return kit.build(tmp_path, cls, metric_for_best_model=monitor, **defaults | options)

    return build


def failure(trainer):
    with pytest.raises(MonitorError) as caught:
        trainer.train()
    return pickle.loads(pickle.dumps(caught.value)), trainer.state.global_step


def peak_at_step_8(book, state):
    book.log("score", -abs(state.global_step - 8))


@pytest.mark.parametrize("stopper_first", [True, False])
@pytest.mark.parametrize("event", ["on_prediction_step", "on_evaluate", "on_epoch_end"])
@pytest.mark.parametrize(
    ("evals", "monitor"), [(None, "score"), (DEV | {"b": rows(2)}, "dev_score")]
)
def test_the_best_checkpoint_and_early_stopping_see_a_logged_value(
    build, stopper_first, event, evals, monitor
):
    callbacks = [on(event, peak_at_step_8), EarlyStoppingCallback()][:: -1 if stopper_first else 1]
    trainer = build(monitor, evals=evals, callbacks=callbacks, load_best_model_at_end=True)
    assert trainer.train().global_step == 12
    assert trainer.state.best_model_checkpoint.endswith("checkpoint-8")


def test_a_later_callback_finds_the_value_in_the_metrics(build):
    seen = []

    class Reader(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            seen.append(metrics["eval_score"])

    build("score", callbacks=[on("on_evaluate", peak_at_step_8), Reader()]).train()
    assert seen == [-4, 0, -4, -8]


@pytest.mark.parametrize(
    ("event", "stage"),
    [("on_prediction_step", "eval"), ("on_evaluate", "eval"), ("on_epoch_end", "train")],
)
def test_a_monitor_of_the_logbook_follows_whole_epochs(build, event, stage):
    seen = []
    watch = on("on_save", lambda _, state: seen.append((monitor.improved, monitor.should_stop)))
    trainer = build(None, callbacks=[on(event, peak_at_step_8), watch])
    monitor = trainer.logbook.monitor("score", stage=stage, mode="max", patience=2)
    trainer.train()
    assert seen == [(True, False), (True, False), (False, False), (False, True)]


def test_a_plateau_scheduler_sees_a_logged_value(build):
    trainer = build("x", Logging, lr_scheduler_type="reduce_lr_on_plateau")
    trainer.train()
    assert trainer.lr_scheduler.best == 2.0


def test_a_key_without_its_sets_name_is_reported_at_the_first_evaluation(build):
    error, step = failure(build("accuracy", evals=DEV, metrics=lambda _: {"accuracy": 1}))
    assert (step, error.key, error.near[0]) == (4, "eval_accuracy", "eval_dev_accuracy")


def test_a_plateau_scheduler_without_a_monitor_is_reported_before_the_first_step(build):
    trainer = build(None)
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.1)
    trainer.lr_scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(trainer.optimizer)
    error, step = failure(trainer)
    assert step == 0
    assert "ReduceLROnPlateau" in str(error)


@pytest.mark.parametrize("scheduler", ["linear", "reduce_lr_on_plateau"])
def test_a_misspelt_key_is_reported_at_the_first_evaluation(build, scheduler):
    callback = on("on_evaluate", peak_at_step_8)
    error, step = failure(build("scroe", callbacks=[callback], lr_scheduler_type=scheduler))
    assert (step, error.near[0]) == (4, "eval_score")


def test_an_evaluation_at_the_start_warns_of_a_missing_key(build):
    trainer = build("acuracy", metrics=lambda _: {"accuracy": 1}, eval_on_start=True)
    with pytest.warns(HookLogWarning, match="before training. Did you mean `eval_accuracy`"):
        failure(trainer)


class Averaging(Plain):
    def evaluate(self, *args, **kwargs):
        metrics = super().evaluate(*args, **kwargs)
        self.logbook.log("mean", 1.0)
        return metrics


def test_a_key_that_comes_too_late_for_early_stopping_is_reported(build):
    error, step = failure(build("mean", Averaging, callbacks=[EarlyStoppingCallback()]))
    assert step == 4
    assert "EarlyStoppingCallback monitors `eval_mean`" in str(error)


def test_a_late_key_that_was_not_logged_only_gives_a_warning(build):
    class Adding(Plain):
        def evaluate(self, **options):
            return super().evaluate(**options) | {"eval_mean": 1.0}

    with pytest.warns(HookLogWarning, match="will never stop"):
        assert build("mean", Adding, callbacks=[EarlyStoppingCallback()]).train().global_step == 16


def test_the_loss_without_its_sets_name_is_told_of_before_the_first_step(build):
    trainer = build("loss", evals=DEV)
    with pytest.raises(HookLogWarning, match="Did you mean `eval_dev_loss`"):
        trainer.train()
    assert trainer.state.global_step == 0


class EditsMetrics(TrainerCallback):
    def on_evaluate(self, args, state, control, **kwargs):
        kwargs["metrics"]["eval_mean"] = 1.0


class EditsLogs(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **kwargs):
        (lambda: logs.update(eval_mean=1.0))()


class RenamesMonitor(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        args.metric_for_best_model = "dev_loss"


class EditsInLog(Plain):
    def log(self, logs, *args):
        logs["eval_mean"] = 1.0
        super().log(logs, *args)


@pytest.mark.parametrize(
    "options",
    [
        {"cls": Averaging},
        {"cls": EditsInLog},
        {"callbacks": [EditsMetrics()]},
        {"callbacks": [EditsLogs()]},
        {"eval_strategy": "no"},
        {"eval_delay": 9},
        {"eval_strategy": "steps", "eval_steps": 9, "eval_delay": 5},
        {"callbacks": [RenamesMonitor()]},
    ],
)
def test_a_sound_run_is_not_stopped(build, options):
    assert build("mean", evals=DEV, num_train_epochs=1, **options).train().global_step == 4


def test_a_patched_evaluate_or_a_model_that_logs_may_bring_the_key(build):
    trainer = build("mean", evals=DEV, num_train_epochs=1)
    trainer.evaluate = lambda **_: {"eval_mean": 1.0}
    trainer.train()
    assert trainer.state.best_metric == 1

    trainer = build("mean", num_train_epochs=1)
    trainer.model.register_forward_hook(lambda *_: trainer.logbook.log("mean", 2))
    trainer.train()
    assert trainer.state.best_metric == 2


def test_an_evaluation_on_the_side_need_not_have_the_key(build):
    trainer = build("loss", callbacks=[EarlyStoppingCallback(9)], num_train_epochs=1)
    trainer.add_callback(on("on_step_end", lambda *_: trainer.evaluate(metric_key_prefix="side")))
    assert trainer.train().global_step == 4


def test_another_key_error_is_left_as_it_is(build):
    with pytest.raises(KeyError, match="eval_loss"):
        build("loss", callbacks=[on("on_evaluate", lambda *_: {}["eval_loss"])]).train()
