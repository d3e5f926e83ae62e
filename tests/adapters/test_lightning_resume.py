"""Resuming from a checkpoint: exact values with the switch, and a warning without it."""

import json
from pathlib import Path

import pytest
import torch

from hooklog import HookLogWarning, LogbookStateError
from tests.adapters.lightning_kit import BEFORE_2, Plain, pl
from tests.adapters.lightning_resuming import (
    KilledError,
    Killer,
    Net,
    Thorough,
    joined,
    killed_and_resumed,
    run,
    uninterrupted,
)

NO_VALIDATION = {"limit_val_batches": 0}


def epoch_values(records, stage):
    return [(it.epoch, it.values) for it in records if (it.level, it.stage) == ("epoch", stage)]


IN_TRAINING = [
    ("on_train_epoch_start", 2),
    ("on_train_batch_start", 1),
    ("on_train_batch_start", 3),
    ("on_before_backward", 3),
    ("on_before_backward", 4),
    ("on_train_batch_end", 1),
    ("on_train_batch_end", 2),
    ("on_train_batch_end", 4),
    ("on_train_epoch_end", 1),
]
IN_VALIDATION = [
    ("on_validation_start", 1),
    ("on_validation_batch_start", 3),
    ("on_validation_batch_end", 4),
    ("on_validation_batch_end", 6),
    ("on_validation_epoch_end", 1),
    ("on_validation_end", 1),
]
RUNS = {
    "no validation": (NO_VALIDATION, [*IN_TRAINING, ("on_train_batch_end", 8)]),
    "two loaders": ({"val_check_interval": 2, "loaders": 2}, IN_TRAINING + IN_VALIDATION),
    "accumulation": (
        {"accumulate_grad_batches": 3, "val_check_interval": 2, "log_every_n_steps": 2},
        IN_TRAINING + IN_VALIDATION,
    ),
    "last batch not validated": ({"val_check_interval": 3}, [("on_train_batch_end", 4)]),
    "epoch not validated": ({"check_val_every_n_epoch": 2}, [("on_train_batch_end", 4)]),
    "max_steps": ({"max_steps": 8, "max_epochs": -1}, IN_TRAINING + IN_VALIDATION[:3]),
}


@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_anywhere_resumes_to_the_same_records(name, tmp_path):
    options, points = RUNS[name]
    wanted = uninterrupted(tmp_path, Thorough, **options)
    for hook, count in points:
        if not (BEFORE_2 and hook == "on_train_epoch_end"):  # it saves before the module's hook
            resumed = killed_and_resumed(hook, count, tmp_path, Thorough, **options)
            assert resumed == wanted, (hook, count)


@pytest.mark.parametrize("point", [("on_train_batch_end", 2), ("on_validation_end", 1)])
def test_the_resumed_epoch_gives_a_plateau_scheduler_and_early_stopping_their_value(
    point, tmp_path
):
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            self.plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": self.plateau, "monitor": "val"}

    model, path = Scheduled(), tmp_path / "last.ckpt"
    stopping = pl.callbacks.EarlyStopping("val", patience=2, check_on_train_epoch_end=True)
    run(Scheduled(), tmp_path, Killer(*point, path), max_epochs=9)
    resumed = run(model, tmp_path, stopping, checkpoint=path, max_epochs=9)
    assert (resumed.current_epoch, model.plateau.last_epoch) == (3, 3)
    assert resumed.optimizers[0].param_groups[0]["lr"] == pytest.approx(0.001 / 100)


def test_a_resumed_run_that_is_killed_again_in_its_first_validation_resumes_too(tmp_path):
    parts, path = [Thorough() for _ in range(3)], tmp_path / "last.ckpt"
    run(parts[0], tmp_path, Killer("on_train_batch_end", 4, path))
    run(parts[1], tmp_path, Killer("on_validation_batch_end", 2, path), checkpoint=path)
    run(parts[2], tmp_path, checkpoint=path)
    assert joined(*parts) == uninterrupted(tmp_path, Thorough)


def test_a_checkpoint_saved_after_fit_has_raised_holds_the_open_epoch(tmp_path):
    first, second, path = Thorough(), Thorough(), tmp_path / "last.ckpt"
    failed = run(first, tmp_path, Killer("on_before_backward", 3, tmp_path / "unused.ckpt"))
    failed.save_checkpoint(path)
    run(second, tmp_path, checkpoint=path)
    assert joined(first, second) == uninterrupted(tmp_path, Thorough)


@pytest.mark.parametrize("batches", [2, 3])
def test_a_checkpoint_saved_between_two_batches_goes_on_with_the_second(batches, tmp_path):
    class Failing(Thorough):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            if self.global_step == batches:
                raise KilledError
            return batch

    first, second, path = Failing(), Thorough(), tmp_path / "last.ckpt"
    run(first, tmp_path).save_checkpoint(path)
    run(second, tmp_path, checkpoint=path)
    assert joined(first, second) == uninterrupted(tmp_path, Thorough)


def test_a_value_that_the_saved_batch_had_yet_to_log_gives_a_warning(tmp_path):
    class Late(Net):
        def on_train_batch_end(self, *_):
            self.log("late", 1.0, on_epoch=True)

    with pytest.warns(HookLogWarning, match="before its last batch could log `late`"):
        killed_and_resumed("on_train_batch_end", 2, tmp_path, Late)


def test_resuming_at_max_steps_warns_of_the_rows_that_lightning_will_not_write(tmp_path):
    with pytest.warns(HookLogWarning, match="remaining rows are not written"):
        killed_and_resumed("on_train_batch_end", 2, tmp_path, max_steps=2)


@pytest.mark.parametrize("point", [("on_train_batch_end", 4), ("on_validation_batch_end", 2)])
def test_a_run_that_logs_nothing_resumes_as_under_plain_lightning(point, tmp_path):
    class Silent(Net):
        training_step, validation_step = Plain.training_step, Plain.validation_step

    def outcome(kind):
        class Witness(pl.Callback):
            def on_validation_batch_end(self, running, *_):
                validated.append(running.global_step)

        model, validated = kind(), []
        run(kind(), tmp_path, Killer(*point, tmp_path / "last.ckpt"))
        run(model, tmp_path, Witness(), checkpoint=tmp_path / "last.ckpt")
        return model.w.item(), validated

    assert outcome(Silent) == outcome(Plain)


def test_an_epoch_that_max_steps_cut_short_goes_on_with_its_values(tmp_path):
    options = {"max_epochs": -1, **NO_VALIDATION}
    run(Net(), tmp_path, max_steps=2, **options).save_checkpoint(tmp_path / "last.ckpt")
    resumed = Net()
    run(resumed, tmp_path, checkpoint=tmp_path / "last.ckpt", max_steps=4, **options)
    assert resumed.records[-1].values["own"] == 16 + 9 + 104 + 101


@pytest.mark.parametrize("options", [{}, NO_VALIDATION])
def test_an_epoch_that_max_steps_ended_on_time_is_not_written_again(options, tmp_path):
    first, second, path = Net(), Net(), tmp_path / "last.ckpt"
    run(first, tmp_path, max_steps=4, max_epochs=-1, **options).save_checkpoint(path)
    run(second, tmp_path, checkpoint=path, max_steps=8, max_epochs=-1, **options)
    assert first.records + second.records == uninterrupted(tmp_path, **options)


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
    assert json.loads(checkpoint["loops"]["fit_loop"]["hooklog"])["format"] == 2
    checkpoint["loops"]["fit_loop"]["hooklog"] = text
    torch.save(checkpoint, folder / "last.ckpt")
    return folder / "last.ckpt"


@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_state_of_each_format_resumes(version, tmp_path):
    stored = Path(__file__).with_name(f"lightning-state-format-{version}.json").read_text()
    model = Net()
    run(model, tmp_path, checkpoint=with_state(stored, tmp_path), **NO_VALIDATION)
    assert epoch_values(model.records, "train")[0] == (0, {"loss_epoch": 7.5, "own": 30, "top": 16})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 2}', "damaged"),
        ('{"format": 3}', "Upgrade hooklog"),
        ("{", "damaged"),
        ("[]", "damaged"),
    ],
)
def test_a_state_that_cannot_be_read_names_the_way_out(text, message, tmp_path):
    with pytest.raises(LogbookStateError, match=message):
        run(Net(), tmp_path, checkpoint=with_state(text, tmp_path))
