"""A resumed run counts each batch once, and goes on wherever Lightning does."""

import json

import pytest
import torch

from hooklog import HookLogWarning, LogbookStateError
from hooklog.adapters.lightning import HookLogMixin, _metrics
from tests.adapters.lightning_kit import BEFORE_2, BEFORE_2_5, Plain, pl
from tests.adapters.lightning_resuming import (
    KilledError,
    Net,
    Rare,
    Saver,
    Thorough,
    epoch_values,
    resumed,
    run,
    saved_at,
    stored_state,
    with_state,
    with_stored_state,
)

NO_VALIDATION = {"limit_val_batches": 0}
FIRST_EPOCH = {"loss_epoch": 7.5, "own": 30, "top": 16}
IN_TRAINING = [("on_train_batch_start", 1), ("on_before_backward", 3), ("on_train_batch_end", 2)]
IN_VALIDATION = [("on_validation_batch_end", 6), ("on_validation_end", 1)]
RUNS = {
    "no validation": (NO_VALIDATION, IN_TRAINING),
    "two loaders": ({"val_check_interval": 2, "loaders": 2}, IN_TRAINING + IN_VALIDATION),
    "accumulation": ({"accumulate_grad_batches": 3, "log_every_n_steps": 2}, IN_TRAINING),
}
lacks_validation = pytest.mark.filterwarnings("ignore:On resuming, Lightning skips the validation")


@pytest.fixture(scope="module")
def whole_epoch(tmp_path_factory):
    run(model := Thorough(), tmp_path_factory.mktemp("whole"))
    return epoch_values(model.records)


@lacks_validation
@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_in_an_epoch_resumes_to_that_epochs_values(name, whole_epoch, tmp_path):
    options, points = RUNS[name]
    savers = [Saver(*point, tmp_path) for point in points]
    run(Thorough(), tmp_path, *savers, **options)
    for saver in savers:
        assert epoch_values(resumed(saver.path, kind=Thorough, **options)) == whole_epoch, (
            saver.path
        )


def test_a_resumed_run_that_is_killed_again_resumes_too(whole_epoch, tmp_path):
    first = saved_at("on_before_backward", 2, tmp_path, Thorough)
    second = Saver("on_train_batch_start", 2, tmp_path, kills=True)
    resumed(first, second, kind=Thorough)
    assert epoch_values(resumed(second.path, kind=Thorough)) == whole_epoch


@pytest.mark.parametrize("hook", ["on_before_backward", "on_before_batch_transfer"])
def test_a_checkpoint_saved_after_fit_has_raised_holds_the_open_epoch(hook, whole_epoch, tmp_path):
    def fail(self, batch, *_):
        if self.global_step == 2:
            raise KilledError
        return batch

    run(type("Failing", (Thorough,), {hook: fail})(), tmp_path).save_checkpoint(tmp_path / "a.ckpt")
    assert epoch_values(resumed(tmp_path / "a.ckpt", kind=Thorough)) == whole_epoch


def test_an_epoch_saved_on_its_last_batch_is_written_at_its_own_step(tmp_path):
    path = saved_at("on_train_batch_end", 4, tmp_path, **NO_VALIDATION)
    records = [it for it in resumed(path, max_epochs=2, **NO_VALIDATION) if it.level == "epoch"]
    assert (records[0].epoch, records[0].values) == (0, FIRST_EPOCH)
    assert records[1].values == {"loss_epoch": 107.5, "own": 430, "top": 116}
    assert BEFORE_2_5 or [it.step for it in records] == [3, 7]


def test_a_kill_right_after_an_epochs_checkpoint_loses_no_row_and_repeats_none(tmp_path):
    first, saver = Net(), Saver("on_train_epoch_end", 1, tmp_path, kills=True)
    run(first, tmp_path, saver, max_epochs=2)
    run(whole := Net(), tmp_path, max_epochs=2)
    records = first.records + resumed(saver.path, max_epochs=2)
    assert epoch_values(records) == epoch_values(whole.records)
    assert [it.stage_step for it in records if "val_step" in it.values] == list(range(8))


def test_an_epoch_that_max_steps_cut_short_goes_on_with_its_values(tmp_path):
    options = {"max_epochs": -1, **NO_VALIDATION}
    run(Net(), tmp_path, max_steps=2, **options).save_checkpoint(tmp_path / "a.ckpt")
    records = resumed(tmp_path / "a.ckpt", max_steps=4, **options)
    assert records[-1].values["own"] == 16 + 9 + 104 + 101


def test_an_epoch_that_max_steps_ended_on_time_is_not_written_again(tmp_path):
    options = {"max_epochs": -1, **NO_VALIDATION}
    run(Net(), tmp_path, max_steps=4, **options).save_checkpoint(tmp_path / "a.ckpt")
    records = resumed(tmp_path / "a.ckpt", max_steps=8, **options)
    steps = [it.values["loss_step"] for it in records if it.level == "step"]
    assert len(steps) == 4
    assert sum(it["own"] for it in epoch_values(records)) == sum(steps)


@lacks_validation
@pytest.mark.parametrize("point", [("on_train_batch_end", 4), *IN_TRAINING[1:], *IN_VALIDATION])
def test_a_resumed_run_makes_the_calls_that_it_makes_under_plain_lightning(point, tmp_path):
    class Logging(Plain):
        def training_step(self, batch, batch_idx):
            self.log("loss", 1.0, on_epoch=True)
            return self(batch)

        def validation_step(self, batch, batch_idx):
            self.log("val", 1.0)

    def outcome(kind):
        calls, witness = [], pl.Callback()
        for hook in (
            "train_batch_end",
            "train_epoch_end",
            "validation_batch_end",
            "validation_end",
        ):
            setattr(
                witness,
                f"on_{hook}",
                lambda run, *_, hook=hook: calls.append((hook, run.global_step)),
            )
        path = saved_at(*point, tmp_path, kind, max_epochs=2)
        running = run(model := kind(), tmp_path, witness, checkpoint=path, max_epochs=2)
        return model.w.item(), calls, running.logger.of("loss_step")

    assert outcome(type("Net", (HookLogMixin, Logging), {})) == outcome(Logging)


@lacks_validation
def test_a_monitor_at_the_epochs_end_gets_the_value_of_the_validation_before_the_checkpoint(
    tmp_path,
):
    stopping = pl.callbacks.EarlyStopping("val", check_on_train_epoch_end=True)
    resumed(saved_at("on_validation_end", 1, tmp_path), stopping)
    assert stopping.best_score == 3.5


@pytest.mark.parametrize("at_epoch_end", [False, True])
@pytest.mark.parametrize("hook", ["on_validation_batch_end", "validation_step"])
def test_a_part_of_a_validation_feeds_no_monitor_and_stops_no_run(hook, at_epoch_end, tmp_path):
    class Saving(Net):
        def validation_step(self, batch, batch_idx):
            if (hook, batch_idx) == ("validation_step", 2):
                self.trainer.save_checkpoint(saver.path)
            super().validation_step(batch, batch_idx)

    saver = Saver("on_validation_batch_end", 2, tmp_path)
    run(Saving(), tmp_path, saver)
    stopping = pl.callbacks.EarlyStopping("val", check_on_train_epoch_end=at_epoch_end)
    best = pl.callbacks.ModelCheckpoint(
        tmp_path, monitor="val", save_on_train_epoch_end=at_epoch_end
    )
    with pytest.warns(HookLogWarning, match="skips the validation") as caught:
        records = resumed(saver.path, stopping, best, max_epochs=2)
    assert sum(it.category is HookLogWarning for it in caught) == 1
    assert epoch_values(records, "val") == [{"val_epoch": 3.5}]
    assert (stopping.best_score, stopping.wait_count, best.best_model_score) == (3.5, 0, 3.5)
    assert stopping.strict


@lacks_validation
def test_a_mistyped_monitor_is_refused_at_the_first_whole_validation_after_a_resume(tmp_path):
    path = saved_at("on_validation_batch_end", 2, tmp_path)
    with pytest.raises(RuntimeError, match="`vall` which is not available"):
        resumed(path, pl.callbacks.EarlyStopping("vall"), max_epochs=2)


@pytest.mark.skipif(BEFORE_2_5, reason="Lightning then runs the batch again")
def test_a_value_that_the_saved_batch_had_yet_to_log_gives_a_warning(tmp_path):
    class Late(Net):
        def on_train_batch_end(self, *_):
            self.log("late", 1.0, on_epoch=True)

    with pytest.warns(HookLogWarning, match="before `on_train_batch_end` could log `late_epoch`"):
        resumed(saved_at("on_train_batch_end", 2, tmp_path, Late), kind=Late)


def test_resuming_at_max_steps_warns_of_the_rows_that_lightning_will_not_write(tmp_path):
    with pytest.warns(HookLogWarning, match="remaining rows are not written"):
        resumed(saved_at("on_train_batch_end", 2, tmp_path, max_steps=2), max_steps=2)


def test_a_checkpoint_of_plain_lightning_resumes_with_a_warning_in_the_middle_of_an_epoch(tmp_path):
    with pytest.warns(HookLogWarning, match="resumed in the middle"):
        records = resumed(with_state(saved_at("on_train_batch_start", 3, tmp_path), None))
    assert epoch_values(records) == [{"loss_epoch": 2.5, "own": 5, "top": 4}]


def test_a_metric_too_large_to_save_gives_a_warning_on_resuming(tmp_path, monkeypatch):
    monkeypatch.setattr(_metrics, "_MOST_NUMBERS", 0)
    with pytest.warns(HookLogWarning, match="resumed in the middle"):
        records = resumed(saved_at("on_train_batch_start", 3, tmp_path))
    assert epoch_values(records) == [FIRST_EPOCH | {"top": 4}]


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-3"])
def test_a_stored_state_of_each_format_resumes(name, tmp_path):
    path = with_stored_state(saved_at("on_train_batch_start", 3, tmp_path), name)
    assert epoch_values(resumed(path)) == [FIRST_EPOCH]


@lacks_validation
@pytest.mark.parametrize(
    ("name", "point", "options"),
    [
        ("in-a-batch", ("on_before_backward", 3), {}),
        ("batch-end", ("on_train_batch_end", 2), {"accumulate_grad_batches": 3}),
        ("after-validation", ("on_validation_end", 1), {"val_check_interval": 2}),
    ],
)
def test_a_state_of_format_2_resumes_from_each_place_and_through_a_second_checkpoint(
    name, point, options, whole_epoch, tmp_path
):
    path = with_stored_state(saved_at(*point, tmp_path, Thorough, **options), f"format-2-{name}")
    again = Saver("on_before_backward", 1, tmp_path)
    assert epoch_values(resumed(path, again, kind=Thorough, **options)) == whole_epoch
    assert epoch_values(resumed(again.path, kind=Thorough, **options)) == whole_epoch


@pytest.mark.skipif(BEFORE_2, reason="Lightning 1.9 ends the saved epoch again")
def test_a_state_of_format_2_from_an_epochs_end_keeps_the_validations_steps(tmp_path):
    path = with_stored_state(saved_at("on_train_epoch_end", 1, tmp_path), "format-2-epoch-end")
    records = resumed(path, max_epochs=2)
    assert [it.stage_step for it in records if "val_step" in it.values] == [4, 5, 6, 7]


@pytest.mark.parametrize("name", ["format-1", "format-2", None])
def test_a_step_value_that_awaited_a_row_is_written_after_a_resume(name, tmp_path):
    path = saved_at("on_train_batch_start", 3, tmp_path, Rare, log_every_n_steps=4)
    if name:
        state = json.loads(stored_state(name))
        state["epoch"]["held_back"] = {"rare": [0, 7.0], "loss_step": [1, 9.0]}
        path = with_state(path, json.dumps(state))
    first, second, *_ = resumed(path, kind=Rare, log_every_n_steps=4)
    assert (first.step, first.values) == (0, {"rare": 7.0})
    assert (second.step, list(second.values)) == (3, ["loss_step"])


@pytest.mark.skipif(BEFORE_2_5, reason="Lightning then runs the batch again")
@pytest.mark.parametrize(("batch", "every"), [(1, 1), (1, 2), (2, 2)])
def test_a_step_value_is_written_once_wherever_its_row_is_due(batch, every, tmp_path):
    """The first run is killed as the batch after the saved one begins."""
    saver = Saver("on_train_batch_end", batch, tmp_path)
    killer = Saver("on_train_batch_start", batch + 1, tmp_path, kills=True)
    run(first := Rare(), tmp_path, saver, killer, log_every_n_steps=every)
    records = first.records + resumed(saver.path, kind=Rare, log_every_n_steps=every)
    assert [it.step for it in records if "rare" in it.values] == [0]


def test_the_stored_state_of_the_newest_format_has_the_fields_that_are_saved_now(tmp_path):
    checkpoint = torch.load(saved_at("on_train_batch_start", 3, tmp_path), weights_only=True)
    now = json.loads(checkpoint["loops"]["fit_loop"]["hooklog"])
    stored = json.loads(stored_state("format-3"))
    assert now["format"] == stored["format"]
    assert now["epoch"].keys() == stored["epoch"].keys()
    assert now["epoch"]["ranks"][0]["series"] == stored["epoch"]["ranks"][0]["series"]


def test_a_state_that_cannot_be_read_names_the_way_out(tmp_path):
    path = saved_at("on_train_batch_start", 1, tmp_path)
    for text in ('{"format": 2}', '{"format": 3}', "{", "[]"):
        with pytest.raises(LogbookStateError, match=r"(?s)damaged.*To resume without it"):
            resumed(with_state(path, text))
    with pytest.raises(LogbookStateError, match="Upgrade hooklog"):
        resumed(with_state(path, '{"format": 4}'))


@pytest.mark.parametrize("point", [("on_validation_end", 1), ("on_train_batch_start", 3)])
def test_a_validation_that_was_over_counts_once_for_a_monitor_and_gives_no_warning(
    point, tmp_path, recwarn
):
    """Lightning 2.1 runs its last batch and its last hooks again."""
    options = {"val_check_interval": 2, "max_epochs": 2}

    def waits(*callbacks, checkpoint=None):
        stopping = pl.callbacks.EarlyStopping("val", patience=9)
        run(Net(), tmp_path, stopping, *callbacks, checkpoint=checkpoint, **options)
        return stopping.wait_count, stopping.strict

    saver = Saver(*point, tmp_path)
    assert waits(saver) == waits(checkpoint=saver.path) == (3, True)
    assert [it for it in recwarn if it.category is HookLogWarning] == []
