import pytest
import torch
import torch.distributed as dist
from transformers import EarlyStoppingCallback, TrainerCallback

from hooklog.adapters.transformers import MonitorError
from tests.adapters import transformers_kit as kit
from tests.adapters.transformers_kit import Logging, build, on, rows, series

MEANS = [(2, 3.5), (4, 3.5)]
SAVING = {"save_strategy": "steps", "save_steps": 1}


def check_means_also_after_a_resume(rank, folder):
    trainer = build(folder, Logging, **SAVING)
    trainer.train()
    assert series(trainer, "x_step") == [(1, 1.5), (2, 5.5), (3, 1.5), (4, 5.5)]
    dist.barrier()
    resumed = build(folder / "again", Logging)
    resumed.train(str(folder / "checkpoint-1"))
    assert series(trainer, "x_epoch") == series(resumed, "x_epoch") == MEANS


def check_padding_is_told_of_before_the_first_batch_and_gather_for_metrics_drops_it(rank, folder):
    class Gathering(Logging):
        def prediction_step(self, model, inputs, *args, **kwargs):
            assert len(told) == 1
            real = self.accelerator.gather_for_metrics(inputs["x"])
            self.logbook.log("real", real.mean(), weight=len(real))
            return super().prediction_step(model, inputs, *args, **kwargs)

    trainer = build(folder, Gathering)
    with pytest.warns(match=r"\b3\b") as told:
        metrics = trainer.evaluate()
    assert (metrics["eval_x"], metrics["eval_real"]) == (1.625, 2)


def check_exchanges_do_not_depend_on_the_callbacks_and_an_early_read_is_explained(rank, folder):
    class Reducing(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            dist.all_reduce(total := torch.ones(1))
            metrics["eval_ranks"] = total.item()

    class ReadingEarly(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            print(metrics["eval_score"])

    score = on("on_evaluate", lambda book, _: book.log("score", 3))
    metrics = build(folder, evals=rows(4), callbacks=[score, Reducing()][rank:]).evaluate()
    assert (metrics["eval_ranks"], metrics["eval_score"]) == (2, 3)
    with pytest.raises(MonitorError, match=r"^ReadingEarly reads `eval_score`, which is reduced"):
        build(folder, evals=rows(4), callbacks=[score, ReadingEarly()]).evaluate()


def check_ranks_that_save_in_different_events_resume_with_all_sums(rank, folder):
    def save(book, state):
        if state.global_step == 1:
            first._save_checkpoint(first.model, None)

    event = ["on_step_end", "on_step_begin"][rank]  # as a signal reaches one rank a moment later
    first = build(folder, Logging, callbacks=[on(event, save)], logging_steps=2)
    first.train()
    dist.barrier()
    again = build(folder, Logging, logging_steps=2)
    again.train(str(folder / "checkpoint-1"))
    assert series(again, "x_step") == series(again, "x_epoch") == MEANS


def check_both_ranks_stop_on_a_value_that_a_callback_of_one_logs(rank, folder):
    options = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "score"}
    trainer = build(folder, evals=rows(4), callbacks=[EarlyStoppingCallback()], **SAVING | options)
    if rank == 0:
        trainer.add_callback(on("on_evaluate", lambda b, state: b.log("score", -state.global_step)))
    assert trainer.train().global_step == 2


def check_values_are_reduced_over_the_given_group_alone(rank, folder):
    trainer = build(folder, Logging)
    trainer.hooklog_group = [dist.new_group([member]) for member in range(2)][rank]
    trainer.train()
    assert trainer.logbook.read("x_epoch").value == [2.5, 4.5][rank]


def check_a_checkpoint_from_any_event_resumes_to_the_uninterrupted_records(rank, folder):
    for event in kit.SAVING_EVENTS:
        for resumed, uninterrupted in kit.resume_from(event, folder / event, steps=[1, 2]):
            assert resumed == uninterrupted, event
            assert uninterrupted or rank
