"""Resuming from a checkpoint: exact values with the switch, and a warning without it."""

import json
import warnings
from pathlib import Path

import pytest
import torch

from hooklog import HookLogWarning, LogbookStateError
from tests.adapters.lightning_kit import pl
from tests.adapters.lightning_resuming import Killer, Net, killed_and_resumed, run, uninterrupted

NO_VALIDATION = {"limit_val_batches": 0}


def epoch_values(records, stage):
    return [(it.epoch, it.values) for it in records if (it.level, it.stage) == ("epoch", stage)]


@pytest.mark.parametrize(
    ("hook", "count"),
    [
        ("on_train_batch_start", 3),
        ("on_before_backward", 3),
        ("on_before_backward", 4),
        ("on_train_batch_end", 1),
        ("on_train_batch_end", 2),
        ("on_train_batch_end", 4),
        ("on_train_batch_end", 8),
        ("on_train_epoch_end", 1),
    ],
)
@pytest.mark.parametrize("options", [{}, {"accumulate_grad_batches": 2}, {"log_every_n_steps": 3}])
def test_a_checkpoint_anywhere_in_training_resumes_to_the_same_records(
    hook, count, options, tmp_path
):
    options = options | NO_VALIDATION
    resumed = killed_and_resumed(hook, count, tmp_path, **options)
    assert resumed == uninterrupted(tmp_path, **options)


@pytest.mark.parametrize(
    ("hook", "count"),
    [
        ("on_validation_start", 1),
        ("on_validation_batch_start", 3),
        ("on_validation_batch_end", 2),
        ("on_validation_batch_end", 4),
        ("on_validation_batch_end", 6),
        ("on_validation_epoch_end", 1),
        ("on_validation_end", 1),
    ],
)
@pytest.mark.parametrize("interval", [1.0, 2])
def test_a_checkpoint_anywhere_in_validation_resumes_to_the_same_records(
    hook, count, interval, tmp_path
):
    resumed = killed_and_resumed(hook, count, tmp_path, val_check_interval=interval)
    assert resumed == uninterrupted(tmp_path, val_check_interval=interval)


def test_an_epoch_that_max_steps_cut_short_goes_on_with_its_values(tmp_path):
    options = {"max_epochs": -1, **NO_VALIDATION}
    run(Net(), tmp_path, max_steps=2, **options).save_checkpoint(tmp_path / "last.ckpt")
    resumed = Net()
    run(resumed, tmp_path, checkpoint=tmp_path / "last.ckpt", max_steps=4, **options)
    assert resumed.records[-1].values["own"] == 16 + 9 + 104 + 101


@pytest.mark.parametrize("options", [{}, NO_VALIDATION])
def test_an_epoch_that_max_steps_ended_on_time_is_not_written_again(options, tmp_path):
    def resumed_rows(exact):
        first, second, path = Net(), Net(), tmp_path / "last.ckpt"
        first.hooklog_exact = second.hooklog_exact = exact
        run(first, tmp_path, max_steps=4, max_epochs=-1, **options).save_checkpoint(path)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            running = run(second, tmp_path, checkpoint=path, max_steps=8, max_epochs=-1, **options)
        return running.logger.of("own")

    assert resumed_rows(exact=True) == resumed_rows(exact=False) != []


@pytest.mark.parametrize("exact_now", [False, True])
@pytest.mark.parametrize(
    ("hook", "count"),
    [("on_train_batch_end", 2), ("on_train_batch_end", 4), ("on_validation_batch_end", 2)],
)
def test_resuming_without_the_epochs_values_gives_a_warning(hook, count, exact_now, tmp_path):
    first, second, path = Net(), Net(), tmp_path / "last.ckpt"
    first.hooklog_exact, second.hooklog_exact = False, exact_now
    run(first, tmp_path, Killer(hook, count, path))
    with pytest.warns(HookLogWarning, match="(?s)resumed in the middle.*hooklog_exact = True"):
        run(second, tmp_path, checkpoint=path)


@pytest.mark.parametrize("exact", [False, True])
def test_resuming_at_an_epochs_end_gives_no_warning_and_no_row_twice(exact, tmp_path):
    first, second = Net(), Net()
    first.hooklog_exact = second.hooklog_exact = exact
    last = pl.callbacks.ModelCheckpoint(str(tmp_path), save_on_train_epoch_end=True)
    run(first, tmp_path, last, max_epochs=1, enable_checkpointing=True)
    run(second, tmp_path, checkpoint=last.best_model_path)
    wanted = epoch_values(uninterrupted(tmp_path), "train")
    assert epoch_values(first.records + second.records, "train") == wanted


def with_state(text, folder):
    """A checkpoint from the start of the third batch, with `text` as its state."""
    run(Net(), folder, Killer("on_train_batch_start", 3, folder / "last.ckpt"), **NO_VALIDATION)
    checkpoint = torch.load(folder / "last.ckpt", weights_only=True)
    assert json.loads(checkpoint["loops"]["fit_loop"]["hooklog"])["format"] == 1
    checkpoint["loops"]["fit_loop"]["hooklog"] = text
    torch.save(checkpoint, folder / "last.ckpt")
    return folder / "last.ckpt"


def test_a_stored_state_of_format_1_resumes(tmp_path):
    stored, model = Path(__file__).with_name("lightning-state-format-1.json").read_text(), Net()
    run(model, tmp_path, checkpoint=with_state(stored, tmp_path), **NO_VALIDATION)
    assert epoch_values(model.records, "train")[0] == (0, {"loss_epoch": 7.5, "own": 30, "top": 16})


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 2}', "Upgrade hooklog"), ("{", "damaged"), ("[]", "damaged")]
)
def test_a_state_that_cannot_be_read_names_the_way_out(text, message, tmp_path):
    with pytest.raises(LogbookStateError, match=message):
        run(Net(), tmp_path, checkpoint=with_state(text, tmp_path))
