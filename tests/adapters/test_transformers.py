import json
import pickle
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import (
    PrinterCallback,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
)

from hooklog import HookLogWarning, LoggingForbiddenError, NoActiveHookError, Registry, Rule
from hooklog.adapters.transformers import HookLogMixin
from tests.adapters import transformers_kit as kit
from tests.adapters.accelerate_kit import fresh_state
from tests.adapters.transformers_kit import Logging, build, on, rows, series

EVERY_STEP = list(enumerate([0.5, 2.5, 4.5, 6.5] * 2, 1))


@pytest.fixture(autouse=True)
def _fresh_state():
    with fresh_state():
        yield


def test_a_callbacks_value_reaches_tensorboard_and_the_loss_rows_stay(tmp_path):
    trainer = build(tmp_path, logging_steps=1, report_to="tensorboard")
    trainer.add_callback(on("on_step_end", lambda book, _: book.log("extra", torch.tensor(1.0))))
    trainer.train()
    (file,) = tmp_path.rglob("events.*")
    events = EventAccumulator(str(file)).Reload()
    for key in ("loss", "extra"):
        assert [point.step for point in events.Scalars(f"train/{key}")] == list(range(1, 9))
        assert len(series(trainer, key)) == 8


def test_logging_in_on_log_is_refused_and_leaves_no_stale_hook(tmp_path):
    callback = on("on_log", lambda book, _: book.log("extra", 1.0))
    trainer = build(tmp_path, callbacks=[callback], logging_steps=5)
    with pytest.raises(LoggingForbiddenError, match="on_log"):
        trainer.train()
    with pytest.raises(NoActiveHookError):
        trainer.logbook.log("extra", 1.0)


def test_in_warn_mode_a_value_from_on_log_becomes_a_summary_without_recursion(tmp_path):
    callback = on("on_log", lambda book, state: book.log("extra", state.global_step))
    trainer = build(tmp_path, callbacks=[callback], logging_steps=5)
    trainer.hooklog_on_violation = "warn"
    with pytest.warns(HookLogWarning, match="on_log") as caught:
        trainer.train()
    assert [w.filename for w in caught if w.category is HookLogWarning] == [__file__]
    assert set(series(trainer, "extra")) == {(5, 5), (8, 8)}


def test_each_step_is_written_but_printed_only_when_the_trainer_prints(tmp_path, capsys):
    trainer = build(tmp_path, Logging, logging_steps=3)
    trainer.add_callback(PrinterCallback)
    trainer.train()
    assert series(trainer, "x_step") == EVERY_STEP
    assert capsys.readouterr().out.count("x_step") == 2


def test_accumulated_batches_make_one_step_value(tmp_path):
    trainer = build(tmp_path, Logging, gradient_accumulation_steps=3, num_train_epochs=1)
    trainer.train()
    assert series(trainer, "x_step") == [(1, 2.5), (2, 6.5)]
    assert series(trainer, "x_epoch") == [(2, 3.5)]


def test_each_named_set_has_its_own_weighted_mean(tmp_path):
    trainer = build(tmp_path, Logging, evals={"dev": rows(5), "short": rows(2)})
    metrics = trainer.evaluate()
    assert (metrics["eval_dev_x"], metrics["eval_short_x"]) == (2.0, 0.5)
    assert series(trainer, "eval_dev_x") == [(0, 2.0)]


def test_every_key_of_an_evaluation_begins_with_its_prefix(tmp_path):
    values = {"eval_a": 1, "eval/b": 2, "c": 3}
    trainer = build(tmp_path, callbacks=[on("on_evaluate", lambda book, _: book.log_dict(values))])
    assert trainer.evaluate().items() >= {"eval_a": 1, "eval_eval/b": 2, "eval_c": 3}.items()


def test_predict_returns_and_writes_its_values(tmp_path):
    callback = on("on_predict", lambda book, _: book.log("late", 7))
    trainer = build(tmp_path, Logging, callbacks=[callback])
    metrics = trainer.predict(rows(5)).metrics
    assert (metrics["test_x"], metrics["test_late"]) == (2.0, 7)
    assert series(trainer, "test_x") == [(0, 2.0)]
    assert trainer.predict(rows(2), None, "holdout").metrics["holdout_x"] == 0.5


def test_evaluating_the_training_set_from_a_callback_leaves_the_training_values_alone(tmp_path):
    trainer = build(tmp_path, Logging)
    evaluate = on("on_step_end", lambda *_: trainer.evaluate(rows(2), metric_key_prefix="train"))
    trainer.add_callback(evaluate)
    trainer.train()
    assert series(trainer, "train_x") == [(step, 0.5) for step in range(1, 9)]
    assert series(trainer, "x_step") == EVERY_STEP
    assert series(trainer, "x_epoch") == [(4, 3.5), (8, 3.5)]


def test_the_mixin_works_after_the_trainer_too(tmp_path):
    class Late(Trainer, HookLogMixin):
        def training_step(self, *args):
            self.logbook.log("one", 1)
            return super().training_step(*args)

    trainer = build(tmp_path, Late, max_steps=2)
    trainer.train()
    assert series(trainer, "one") == [(1, 1), (2, 1)]


def test_an_override_of_log_sees_only_the_trainers_rows(tmp_path):
    class Counting(Logging):
        calls = 0

        def log(self, logs, *args):
            self.calls += 1
            super().log({**logs, "calls": self.calls}, *args)

    trainer = build(tmp_path, Counting, logging_steps=4)
    trainer.train()
    assert series(trainer, "calls") == [(4, 1), (8, 2), (8, 3)]
    assert series(trainer, "x_step") == EVERY_STEP


def test_an_override_of_evaluate_that_drives_the_loop_itself(tmp_path):
    class OwnWay(Logging):
        def evaluate(self, **options):
            output = self.evaluation_loop(self.get_eval_dataloader(), "Evaluation")
            self.logbook.log("score", 3)
            return {"eval_loss": output.metrics["eval_loss"]}

    metrics = build(tmp_path, OwnWay).evaluate()
    assert (metrics["eval_x"], metrics["eval_score"]) == (2.0, 3)


def test_a_seq2seq_trainer_logs_while_it_trains_and_generates(tmp_path):
    class Translator(HookLogMixin, Seq2SeqTrainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            self.logbook.log("tokens", inputs["labels"].numel(), reduce="sum")
            return super().compute_loss(model, inputs, *args, **kwargs)

        def prediction_step(self, *args, **kwargs):
            loss, generated, labels = super().prediction_step(*args, **kwargs)
            self.logbook.log("sentences", len(generated), reduce="sum")
            return loss, generated, labels

    sizes = {"d_model": 4, "d_kv": 2, "d_ff": 4, "num_layers": 1, "num_heads": 1}
    model = T5ForConditionalGeneration(T5Config(vocab_size=8, decoder_start_token_id=0, **sizes))
    data = [{"input_ids": [2, 3, 1], "attention_mask": [1, 1, 1], "labels": [4, 1]}] * 3
    args = Seq2SeqTrainingArguments(
        str(tmp_path), use_cpu=True, report_to="none", max_steps=1, predict_with_generate=True
    )
    args.generation_max_length = 3
    trainer = Translator(
        model, args, train_dataset=data, eval_dataset={"dev": data}, compute_metrics=lambda _: {}
    )
    trainer.train()
    assert series(trainer, "tokens") == [(1, 6)]
    assert trainer.evaluate()["eval_dev_sentences"] == 3
    assert trainer.predict(data).metrics["test_sentences"] == 3


def test_a_key_of_the_trainers_own_is_renamed_with_a_warning(tmp_path):
    callbacks = [
        on("on_step_end", lambda book, _: book.log("loss", -1)),
        on("on_prediction_step", lambda book, _: book.log_dict({"loss": -2, "f1": -3})),
    ]
    trainer = build(tmp_path, callbacks=callbacks, metrics=lambda _: {"f1": 1.0}, max_steps=1)
    with pytest.warns(HookLogWarning, match="`loss` is written as `hooklog_loss`"):
        trainer.train()
    with pytest.warns(HookLogWarning, match="is written as `eval_hooklog_"):
        metrics = trainer.evaluate()
    assert series(trainer, "hooklog_loss") == [(1, -1)]
    assert (metrics["eval_hooklog_loss"], metrics["eval_hooklog_f1"]) == (-2, -3)
    assert metrics["eval_loss"] > 0
    assert metrics["eval_f1"] == 1


def test_a_key_that_the_trainer_takes_up_later_gives_a_warning(tmp_path):
    trainer = build(tmp_path, Logging)
    trainer.add_callback(on("on_epoch_end", lambda *_: trainer.log({"x_step": 0})))
    with pytest.warns(HookLogWarning, match="the Trainer and the logbook log `x_step`"):
        trainer.train()


def test_an_evaluation_key_that_an_override_of_log_adds_too_gives_a_warning(tmp_path):
    class Adding(Logging):
        def log(self, logs, *args):
            logs["eval_x"] = -1.0
            super().log(logs, *args)

    with pytest.warns(HookLogWarning, match="the Trainer and the logbook log `eval_x`"):
        assert build(tmp_path, Adding).evaluate()["eval_x"] == -1


def test_metrics_that_hold_a_logged_value_may_be_logged_again(tmp_path):
    trainer = build(tmp_path, Logging)
    trainer.log(trainer.predict(rows(5)).metrics)
    assert series(trainer, "test_x") == [(0, 2.0), (0, 2.0)]


def test_summaries_reach_the_loggers_from_before_and_after_the_run(tmp_path):
    logger = kit.Logger()
    last = on("on_train_end", lambda book, _: book.summary("after", 2))
    trainer = build(tmp_path, callbacks=[last, logger])
    trainer.logbook.summary("before", 1)
    trainer.train()
    assert (series(trainer, "before"), series(trainer, "after")) == ([(0, 1)], [(8, 2)])
    assert {("before", 0, 1), ("after", 8, 2)} <= set(logger.rows)


def test_settings_on_the_instance_apply_to_a_logbook_that_is_held_already(tmp_path):
    trainer, records = build(tmp_path), []
    book = trainer.logbook

    def sample(*_):
        with book.hook("on_sample"):
            book.log("length", 5)

    trainer.add_callback(on("on_step_end", sample))
    trainer.hooklog_registry = Registry.preset("transformers")
    trainer.hooklog_registry.register("on_sample", Rule.epoch_only())
    trainer.hooklog_sinks = [records.append]
    trainer.train()
    assert [(r.step, r.epoch, r.values["length"]) for r in records] == [(4, 0, 5), (8, 1, 5)]


def test_an_exception_delivers_what_is_pending_and_a_second_run_starts_afresh(tmp_path):
    failing = on("on_optimizer_step", lambda _, state: 1 / (state.global_step - 2))
    logger = kit.Logger()
    trainer = build(tmp_path, Logging, callbacks=[failing, logger])
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert trainer.logbook.validator.current is None
    assert ("x_step", 3, 4.5) in logger.rows
    assert series(trainer, "x_epoch") == [(3, 2.5)]

    trainer.remove_callback(failing)
    trainer.train()
    assert series(trainer, "x_step") == EVERY_STEP
    assert series(trainer, "x_epoch") == [(4, 3.5), (8, 3.5)]


@pytest.mark.parametrize(
    ("strategy", "step"), [("steps", 1), ("steps", 4), ("steps", 6), ("epoch", 4)]
)
def test_a_resumed_run_gives_the_means_over_all_batches(tmp_path, strategy, step):
    options = {"save_strategy": strategy, "save_steps": 1, "num_train_epochs": 3}
    build(tmp_path, Logging, **options).train()
    trainer, records = build(tmp_path / "again", Logging, **options), []
    trainer.hooklog_sinks = [records.append]
    trainer.train(str(tmp_path / f"checkpoint-{step}"))
    assert series(trainer, "x_epoch") == [(4, 3.5), (8, 3.5), (12, 3.5)]
    assert series(trainer, "x_step")[:8] == EVERY_STEP
    assert {record.epoch - (record.step - 1) // 4 for record in records} == {0}


@pytest.mark.parametrize("event", kit.SAVING_EVENTS)
def test_a_checkpoint_from_any_event_resumes_to_the_uninterrupted_records(tmp_path, event):
    for resumed, uninterrupted in kit.resume_from(event, tmp_path, steps=[1, 4, 6, 8]):
        assert resumed == uninterrupted


def counting(folder, *callbacks, **options):
    callbacks = [*callbacks, *map(kit.counter, kit.COUNTED)]
    return build(folder, Logging, callbacks=callbacks, **options)


def test_a_run_that_dies_before_on_epoch_end_resumes_without_that_hooks_values(tmp_path):
    dying = on("on_save", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        counting(tmp_path, dying, save_strategy="steps", save_steps=4).train()
    trainer = counting(tmp_path)
    trainer.train(str(tmp_path / "checkpoint-4"))
    assert series(trainer, "x_epoch") == [(4, 3.5), (8, 3.5)]
    assert series(trainer, "on_epoch_end") == [(8, 1)]


@pytest.mark.parametrize("event", ["on_step_end", "on_epoch_end"])
@pytest.mark.parametrize("raises", [False, True])
def test_a_run_that_saves_and_stops_in_mid_epoch_ends_that_epoch_once(tmp_path, event, raises):
    def save(*_):
        if first.state.global_step == 2:
            first._save_checkpoint(first.model, None)
            if raises:
                raise SystemExit

    first = counting(tmp_path, max_steps=2)
    first.add_callback(on(event, save))
    with suppress(SystemExit):
        first.train()
    trainer = counting(tmp_path)
    trainer.train(str(tmp_path / "checkpoint-2"))
    assert series(trainer, "x_step") == EVERY_STEP
    assert series(trainer, "x_epoch") == [(4, 3.5), (8, 3.5)]
    assert series(trainer, "on_epoch_end") == [(4, 1), (8, 1)]


def test_a_checkpoint_from_on_epoch_begin_leaves_that_hooks_values_out(tmp_path):
    first = counting(tmp_path)
    first.add_callback(on("on_epoch_begin", lambda *_: first._save_checkpoint(first.model, None)))
    first.train()
    trainer = counting(tmp_path)
    trainer.train(str(tmp_path / "checkpoint-4"))
    assert series(trainer, "on_epoch_begin") == [(4, 1), (8, 1)]


def test_an_evaluation_from_before_a_resume_adds_nothing_to_the_next_ones_metrics(tmp_path):
    score = on("on_evaluate", lambda book, state: book.log("score", state.global_step))
    options = {"eval_strategy": "epoch", "metric_for_best_model": "score", "callbacks": [score]}
    build(tmp_path, save_strategy="steps", save_steps=4, **options).train()
    trainer = build(tmp_path, **options)
    trainer.train(str(tmp_path / "checkpoint-4"))
    assert series(trainer, "eval_score") == [(4, 4), (8, 8)]
    assert trainer.state.best_metric == 8


def test_the_trainers_checkpoint_replaces_one_that_a_callback_saved_in_that_folder(tmp_path):
    first = build(tmp_path, Logging, save_strategy="steps", save_steps=2)
    first.add_callback(on("on_step_end", lambda *_: first._save_checkpoint(first.model, None)))
    first.train()
    trainer = build(tmp_path, Logging)
    trainer.train(tmp_path / "checkpoint-2")
    assert series(trainer, "x_step") == EVERY_STEP
    assert series(trainer, "x_epoch") == [(4, 3.5), (8, 3.5)]


@pytest.mark.parametrize(
    ("is_new", "step", "row"),
    [(True, 2, 4), (False, 2, 4), (True, 4, 8), (False, 4, 4), (True, 6, 8), (False, 6, 4)],
)
def test_a_key_from_the_start_of_a_resumed_run_counts_once(tmp_path, is_new, step, row):
    note = on("on_train_begin", lambda book, _: book.log("starts", 1, reduce="sum"))
    saving = {"save_strategy": "steps", "save_steps": 2}
    build(tmp_path, Logging, callbacks=[] if is_new else [note], **saving).train()
    trainer = build(tmp_path, Logging, callbacks=[note])
    trainer.train(str(tmp_path / f"checkpoint-{step}"))
    assert series(trainer, "starts") == [(row, 1)]


class Hungry(Logging):
    """Runs out of memory at one step, if its batches have more than two rows."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        loss = super().compute_loss(model, inputs, *args, **kwargs)
        if self._train_batch_size > 2 and self.state.global_step == self.fails_at:
            raise RuntimeError("CUDA out of memory.")
        return loss


@pytest.fixture
def hungry(tmp_path, monkeypatch):
    # It collects garbage at each attempt, which takes longer than these runs.
    monkeypatch.setattr("accelerate.utils.memory.clear_device_cache", lambda **_: None)

    def make(fails_at, **options):
        trainer, records = build(tmp_path, Hungry, **options), []
        trainer.fails_at, trainer.hooklog_sinks = fails_at, [records.append]
        return trainer, records

    return make


FINDING = {"auto_find_batch_size": True, "per_device_train_batch_size": 4}
SAVING = {"save_strategy": "steps", "save_steps": 1}


@pytest.mark.parametrize(("fails_at", "options"), [(0, {}), (1, {}), (3, {}), (3, SAVING)])
def test_the_trials_of_auto_find_batch_size_reach_no_sink(hungry, fails_at, options):
    direct, wanted = hungry(None)
    direct.train()
    trainer, records = hungry(fails_at, **FINDING, **options)
    trainer.train()
    assert records == wanted
    assert series(trainer, "x_epoch") == [(4, 3.5), (8, 3.5)]


def test_under_auto_find_batch_size_sinks_wait_100_steps_and_a_later_failure_is_named(hungry):
    trainer, records = hungry(101, max_steps=102, **FINDING | {"per_device_train_batch_size": 3})
    heard = {}
    listen = on("on_step_begin", lambda _, state: heard.setdefault(state.global_step, records[:]))
    trainer.add_callback(listen)
    with pytest.warns(HookLogWarning, match="starts again after 101 steps"):
        trainer.train()
    assert heard[99] == []
    assert [r.step for r in heard[101] if r.level == "step"] == [*range(1, 102)]
    assert [r.step for r in records if r.level == "step"] == [*range(1, 102), *range(1, 103)]


@pytest.mark.parametrize("was_killed", [True, False])
def test_a_resumed_run_delivers_what_auto_find_batch_size_still_held(hungry, tmp_path, was_killed):
    def copy_as_a_kill_would_leave_it(_, state):
        if state.global_step == 3:
            shutil.copytree(tmp_path / "checkpoint-2", tmp_path / "killed")

    first, whole = hungry(None, auto_find_batch_size=True, **SAVING)
    first.add_callback(on("on_save", copy_as_a_kill_would_leave_it))
    first.train()
    trainer, records = hungry(None, auto_find_batch_size=True)
    trainer.train(str(tmp_path / ("killed" if was_killed else "checkpoint-2")))
    assert records == (whole if was_killed else whole[2:])
    assert series(trainer, "x_step") == EVERY_STEP


def test_checkpoints_hold_nothing_that_needs_hooklog(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2}
    options["restore_callback_states_from_checkpoint"] = True
    build(tmp_path, Logging, **options).train()
    checkpoint = tmp_path / "checkpoint-2"
    state = checkpoint / "trainer_state.json"
    assert json.loads(state.read_text())["stateful_callbacks"]["hooklog"]["format"] == 2
    assert [path for path in checkpoint.iterdir() if b"hooklog." in path.read_bytes()] == []
    assert build(tmp_path, kit.InOrder, **options).train(str(checkpoint)).global_step == 8


def test_a_pickled_trainer_logs_into_its_own_logbook(tmp_path):
    original = build(tmp_path, Logging)
    trainer = pickle.loads(pickle.dumps(original))
    trainer.train()
    assert series(trainer, "x_step") == EVERY_STEP
    assert original.state.log_history == []


@pytest.mark.parametrize("name", ["transformers", "accelerate"])
@pytest.mark.parametrize(
    ("found", "named"),
    [("None", "`{}` extra"), ("types.SimpleNamespace(__version__='0.1')", "found 0.1")],
)
def test_a_missing_or_old_framework_is_named(name, found, named):
    code = f"import sys, types; sys.modules['{name}'] = {found}; import hooklog.adapters.{name}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert named.format(name) in done.stderr


def test_a_state_that_a_trainer_without_hooklog_has_carried_along_is_ignored(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1}
    build(tmp_path, Logging, **options).train()
    build(tmp_path, kit.InOrder, **options).train(str(tmp_path / "checkpoint-1"))
    resumed = build(tmp_path, Logging)
    resumed.train(str(tmp_path / "checkpoint-7"))
    assert series(resumed, "x_epoch") == [(8, 6.5)]
