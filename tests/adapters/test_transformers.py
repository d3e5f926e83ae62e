import json
import pickle
import re
import runpy
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from transformers.trainer_callback import CallbackHandler

import hooklog.adapters.transformers
from hooklog import HookLogWarning, LoggingForbiddenError, NoActiveHookError, Registry, Rule
from hooklog.adapters.transformers import HookLogMixin
from tests.adapters import transformers_kit as kit
from tests.adapters.accelerate_kit import fresh_state
from tests.adapters.transformers_kit import Logging, build, on, rows, series

EVERY_STEP = list(enumerate([0.5, 2.5, 4.5, 6.5] * 2, 1))
STORED = Path(__file__).with_name("stored-0.2.0") / "transformers"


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


@pytest.mark.parametrize(
    ("options", "means"),
    [
        ({"logging_steps": 4}, {4: 3.5, 8: 3.5}),
        ({"logging_steps": 3}, {3: 2.5, 6: 9.5 / 3, 8: 5.5}),
        ({"logging_steps": 0.5, "logging_first_step": True}, {1: 0.5, 4: 4.5, 8: 3.5}),
        ({"logging_strategy": "epoch"}, {4: 3.5, 8: 3.5}),
        ({"logging_strategy": "no"}, {8: 3.5}),
    ],
)
def test_step_values_are_reduced_over_the_steps_of_the_trainers_row(tmp_path, options, means):
    trainer, records = build(tmp_path, Logging, **options), []
    trainer.hooklog_sinks = [records.append]
    trainer.train()
    joined = [row for row in trainer.state.log_history if row.keys() & {"loss", "train_loss"}]
    assert {row["step"]: row["x_step"] for row in joined if "x_step" in row} == means
    assert series(trainer, "x_step") == list(means.items())
    assert {it.step: it.values["x_step"] for it in records if it.level == "step"} == means
    assert series(trainer, "x_epoch") == [(4, 3.5), (8, 3.5)]


def test_values_that_have_a_row_of_the_trainers_add_none(tmp_path):
    def keys(cls):
        trainer = build(tmp_path, cls, logging_strategy="epoch", eval_strategy="epoch")
        trainer.train()
        return [set(row) for row in trainer.state.log_history]

    added = [ours - theirs for ours, theirs in zip(keys(Logging), keys(Trainer), strict=True)]
    assert added == [{"x_step", "x_epoch"}, {"eval_x"}] * 2 + [set()]


def test_a_derived_value_joins_the_row(tmp_path):
    trainer = build(tmp_path, Logging, logging_steps=4)
    trainer.logbook.derive("double", lambda x: 2 * x, "x")
    trainer.train()
    assert series(trainer, "double_step") == series(trainer, "double_epoch") == [(4, 7), (8, 7)]


def test_two_callbacks_that_log_one_key_in_on_evaluate_give_their_mean(tmp_path):
    callbacks = [on("on_evaluate", lambda book, _, n=n: book.log("score", n)) for n in (1, 3)]
    trainer = build(tmp_path, callbacks=callbacks)
    assert trainer.evaluate()["eval_score"] == 2
    assert series(trainer, "eval_score") == [(0, 2)]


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
    assert series(trainer, "x_step") == [(4, 3.5), (8, 3.5)]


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


def test_a_key_that_an_override_of_log_adds_too_is_renamed_with_a_warning(tmp_path):
    class Adding(Logging):
        def log(self, logs, *args):
            logs["eval_x"] = -1.0
            super().log(logs, *args)

    with pytest.warns(HookLogWarning, match="`x` is written as `eval_hooklog_x`"):
        metrics = build(tmp_path, Adding).evaluate()
    assert (metrics["eval_x"], metrics["eval_hooklog_x"]) == (-1, 2)


def test_a_metric_that_the_trainer_takes_up_later_is_not_replaced(tmp_path):
    trainer = build(tmp_path, Logging)
    assert trainer.evaluate()["eval_x"] == 2
    trainer.compute_metrics = lambda _: {"x": -1.0}
    with pytest.warns(HookLogWarning, match="the Trainer and the logbook log `eval_x`"):
        assert trainer.evaluate()["eval_x"] == -1


def test_a_method_that_is_set_on_a_callback_runs_in_its_hook(tmp_path):
    callback = TrainerCallback()
    callback.on_optimizer_step = lambda *_, logbook, **__: logbook.log("one", 1)
    trainer = build(tmp_path, callbacks=[callback], max_steps=1)
    trainer.train()
    assert series(trainer, "one") == [(1, 1)]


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
    callbacks = [*callbacks, *map(kit.counter, ["on_epoch_begin", "on_epoch_end"])]
    return build(folder, Logging, callbacks=callbacks, **options)


def test_the_end_of_an_epoch_that_a_resumed_trainer_skips_is_told_of_once(tmp_path):
    counting(tmp_path, save_strategy="steps", save_steps=4).train()
    trainer = counting(tmp_path, num_train_epochs=3)
    with pytest.warns(HookLogWarning, match="before `on_epoch_end` could log") as warned:
        trainer.train(str(tmp_path / "checkpoint-4"))
    assert sum(it.category is HookLogWarning for it in warned) == 1
    assert series(trainer, "x_epoch") == [(4, 3.5), (8, 3.5), (12, 3.5)]
    assert series(trainer, "on_epoch_end") == [(8, 1), (12, 1)]


def test_the_on_save_that_a_resumed_trainer_skips_is_told_of(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 3, "callbacks": [kit.counter("on_save")]}
    build(tmp_path, **options).train()
    trainer = build(tmp_path, **options)
    with pytest.warns(HookLogWarning, match="before `on_save` could log"):
        trainer.train(str(tmp_path / "checkpoint-3"))
    assert series(trainer, "on_save") == [(6, 1), (8, 1)]


@pytest.mark.parametrize(
    ("before", "step", "after", "means"),
    [
        (1, 2, 2, [(2, 0, 1.5), (4, 1, 3.5)]),
        (1, 3, 2, [(3, 0, 2.5), (4, 1, 5.5)]),
        (2, 2, 1, [(4, 0, 50 / 12), (8, 1, 3.5)]),
    ],
)
def test_a_resume_with_other_steps_in_an_epoch_follows_the_trainers_epochs(
    tmp_path, before, step, after, means
):
    options = {"save_strategy": "steps", "save_steps": step}
    build(tmp_path, Logging, gradient_accumulation_steps=before, **options).train()
    trainer, records = build(tmp_path, Logging, gradient_accumulation_steps=after), []
    trainer.hooklog_sinks = [records.append]
    trainer.train(str(tmp_path / f"checkpoint-{step}"))
    epochs = [it for it in records if it.level == "epoch"]
    assert [(it.step, it.epoch, it.values["x_epoch"]) for it in epochs] == means


def test_a_handler_of_the_users_hears_the_events_that_no_callback_takes(tmp_path):
    class Listening(CallbackHandler):
        def call_event(self, event, *args, **kwargs):
            events.append(event)
            return super().call_event(event, *args, **kwargs)

    trainer, events = build(tmp_path), []
    trainer.callback_handler.__class__ = Listening
    trainer.train()
    assert events.count("on_optimizer_step") == 8


@pytest.mark.parametrize("event", ["by_the_trainer", "on_step_end", "on_pre_optimizer_step"])
def test_a_row_that_a_checkpoint_interrupts_has_all_its_steps_once(tmp_path, event):
    for resumed, uninterrupted in kit.resume_from(event, tmp_path, [2, 3, 4], logging_steps=3):
        assert resumed == uninterrupted


def test_a_checkpoint_from_inside_training_step_counts_that_step_once(tmp_path):
    class Saving(Logging):
        def training_step(self, *args):
            loss = super().training_step(*args)
            self._save_checkpoint(self.model, None)
            return loss

    build(tmp_path, Saving).train()
    trainer = build(tmp_path, Logging)
    trainer.train(str(tmp_path / "checkpoint-1"))
    assert series(trainer, "x_step") == EVERY_STEP
    assert series(trainer, "x_epoch") == [(4, 3.5), (8, 3.5)]


@pytest.mark.parametrize(
    ("name", "first_step"), [("mid-epoch", 3), ("inside-a-step", 3), ("last-step", 5), ("held", 1)]
)
def test_a_checkpoint_of_0_2_0_resumes(tmp_path, name, first_step):
    trainer, records = build(tmp_path, Logging, callbacks=[kit.counter("on_epoch_end")]), []
    trainer.hooklog_sinks = [records.append]
    trainer.add_callback(on("on_train_begin", lambda _, state: setattr(state, "logging_steps", 1)))
    shutil.copytree(STORED / name, tmp_path / name)
    trainer.save_model(tmp_path / name)
    trainer.train(str(tmp_path / name))
    steps = [(it.step, it.values["x_step"]) for it in records if it.level == "step"]
    assert steps == EVERY_STEP[first_step - 1 :]
    assert [it.values for it in records if it.level == "epoch"] == [
        {"x_epoch": 3.5, "on_epoch_end": 1}
    ] * 2
    assert series(trainer, "x_step") == EVERY_STEP
    assert series(trainer, "on_epoch_end") == [(4, 1), (8, 1)]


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
    assert series(trainer, "x_step")[-6:] == EVERY_STEP[2:]
    assert series(trainer, "x_epoch") == [(4, 3.5), (8, 3.5)]
    assert series(trainer, "on_epoch_end") == [(4, 1), (8, 1)]


def test_a_checkpoint_from_on_epoch_begin_leaves_that_hooks_values_out(tmp_path):
    first = counting(tmp_path)
    first.add_callback(on("on_epoch_begin", lambda *_: first._save_checkpoint(first.model, None)))
    first.train()
    trainer = counting(tmp_path)
    trainer.train(str(tmp_path / "checkpoint-4"))
    assert series(trainer, "on_epoch_begin") == [(4, 1), (8, 1)]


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


@pytest.mark.parametrize(("fails_at", "options"), [(0, {}), (1, {}), (1, SAVING)])
def test_an_attempt_of_auto_find_batch_size_leaves_no_values_behind(hungry, fails_at, options):
    direct, wanted = hungry(None, logging_steps=4)
    direct.train()
    trainer, records = hungry(fails_at, logging_steps=4, **FINDING, **options)
    trainer.train()
    assert [it[2:3] + it[4:] for it in records] == [it[2:3] + it[4:] for it in wanted]
    assert series(trainer, "x_epoch") == [(4, 3.5), (8, 3.5)]


def test_steps_that_auto_find_batch_size_gives_the_sinks_twice_are_told_of(hungry):
    trainer, records = hungry(1, **FINDING)
    with pytest.warns(HookLogWarning, match="steps twice"):
        trainer.train()
    assert [it.step for it in records[:2]] == [1, 1]


def test_checkpoints_hold_nothing_that_needs_hooklog(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 2}
    options["restore_callback_states_from_checkpoint"] = True
    build(tmp_path, Logging, **options).train()
    checkpoint = tmp_path / "checkpoint-2"
    state = checkpoint / "trainer_state.json"
    assert "hooklog" in json.loads(state.read_text())["stateful_callbacks"]
    assert [path for path in checkpoint.iterdir() if b"hooklog." in path.read_bytes()] == []
    assert build(tmp_path, kit.InOrder, **options).train(str(checkpoint)).global_step == 8


def test_a_pickled_trainer_logs_into_its_own_logbook(tmp_path):
    original = build(tmp_path, Logging)
    trainer = pickle.loads(pickle.dumps(original))
    trainer.train()
    assert series(trainer, "x_step") == EVERY_STEP
    assert original.state.log_history == []


def test_a_state_that_a_trainer_without_hooklog_has_carried_along_is_ignored(tmp_path):
    options = {"save_strategy": "steps", "save_steps": 1}
    build(tmp_path, Logging, **options).train()
    build(tmp_path, kit.InOrder, **options).train(str(tmp_path / "checkpoint-1"))
    resumed = build(tmp_path, Logging)
    resumed.train(str(tmp_path / "checkpoint-7"))
    assert series(resumed, "x_epoch") == [(8, 6.5)]


def test_the_trainers_private_names_are_few_stand_in_one_file_and_still_exist():
    used = {
        (path.name, name)
        for path in Path(hooklog.adapters.transformers.__file__).parent.glob("*.py")
        for name in re.findall(r'(?:trainer\.|wrap\(trainer, ")(_[a-z]\w+)', path.read_text())
    }
    names = ["_load_callback_state", "_save_checkpoint"]
    assert sorted(used) == [("_checkpoints.py", name) for name in names]
    assert [name for name in names if not callable(getattr(Trainer, name, None))] == []


def test_processes_that_do_not_use_torch_distributed_are_told_of(tmp_path):
    trainer = build(tmp_path)
    trainer.args.__class__ = type("OnTwoChips", (TrainingArguments,), {"world_size": 2})
    with pytest.raises(HookLogWarning, match="each has only its own values"):
        trainer.train()


def test_the_example_picks_its_best_checkpoint_by_a_logged_value(tmp_path):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples/transformers_digits.py"))
    trainer = example["set_up"](tmp_path)
    trainer.train()
    accuracies = [value for _, value in series(trainer, "eval_accuracy")]
    assert trainer.state.best_metric == max(accuracies) > 0.85
