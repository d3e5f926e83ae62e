"""A fit that is restored from a backup goes on with the records of the uninterrupted one."""

import shutil
from pathlib import Path

import pytest
from keras.callbacks import BackupAndRestore, Callback, LambdaCallback

from hooklog import LogbookStateError
from hooklog.adapters.keras import HookLog
from tests.adapters.keras_kit import X, fit, model

SAMPLES = Path(__file__).with_name("samples")


class Producer(Callback):
    """Logs values that depend on the place in the fit alone, and fails before step `fail_at`."""

    def __init__(self, book, fail_at):
        super().__init__()
        self.book, self.fail_at = book, fail_at

    def on_train_begin(self, logs=None):
        self.book.log("fits", 1, reduce="sum")

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch
        self.book.log("epochs", 1, reduce="sum")

    def on_train_batch_begin(self, batch, logs=None):
        self.step = 4 * self.epoch + batch + 1
        if self.step == self.fail_at:
            raise ZeroDivisionError

    def on_train_batch_end(self, batch, logs=None):
        self.book.log("n", self.step**2, on_epoch=True)

    def on_test_batch_end(self, batch, logs=None):
        self.book.log("m", batch, on_step=True)

    def on_epoch_end(self, epoch, logs=None):
        before = self.book.read("total").value if epoch else 0
        self.book.log("total", before + logs["n_epoch"])


def train(folder, save_freq, fail_at=None, *, backup_first=True, **options):
    """Return the records of a fit of three epochs and an evaluation, as far as they got."""
    records, net = [], model()
    hooks = HookLog(sinks=[records.append], **options)
    callbacks = [BackupAndRestore(folder / "backup", save_freq), Producer(hooks.logbook, fail_at)]
    hooks.callbacks = callbacks if backup_first else callbacks[::-1]
    try:
        fit([hooks], net, epochs=3, validate=True)
        net.evaluate(X, X, verbose=0, callbacks=[hooks])
    except ZeroDivisionError:
        pass
    return records


def after(records, step, *, ends_epoch):
    """The records that were still to come when the backup of `step` was made."""
    trained = [at for at, record in enumerate(records) if "n_step" in record.values]
    return records[trained[step] if ends_epoch else trained[step - 1] + 1 :]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return train(tmp_path_factory.mktemp("whole"), "epoch")


@pytest.mark.parametrize(
    ("save_freq", "fail_at", "saved"),
    [("epoch", 5, 4), ("epoch", 12, 8), (2, 4, 2), (3, 8, 6), (1, 5, 4), (1, 12, 11)],
)
def test_any_backup_resumes_to_the_same_records(save_freq, fail_at, saved, whole, tmp_path):
    backup_first = fail_at % 2
    train(tmp_path, save_freq, fail_at, backup_first=backup_first)
    resumed = train(tmp_path, save_freq, backup_first=backup_first)
    assert resumed == after(whole, saved, ends_epoch=save_freq == "epoch")
    assert not (tmp_path / "backup").exists()


@pytest.mark.parametrize(("first", "second"), [(4, 2), (3, 8), (7, 11)])
def test_so_does_a_second_backup_of_the_resumed_fit(first, second, whole, tmp_path):
    train(tmp_path, 1, first)
    train(tmp_path, 1, second)
    assert train(tmp_path, 1) == after(whole, max(first, second) - 1, ends_epoch=False)


def test_steps_count_on_where_keras_forgets_the_epoch_and_starts_over(tmp_path):
    train(tmp_path, 1, 7)
    train(tmp_path, 1, 8)
    steps = [(it.epoch, it.step) for it in train(tmp_path, 1) if "n_step" in it.values]
    assert (steps[0], [step for _, step in steps]) == ((0, 8), list(range(8, 17)))


@pytest.mark.parametrize("text", ['{"format": ', "[]", '{"keras": {"format": 2}}'])
def test_a_damaged_state_in_a_backup_names_its_file(text, tmp_path):
    (tmp_path / "hooklog.json").write_text(text)
    with pytest.raises(LogbookStateError, match=r"(?s)from \S*hooklog.json\..*delete the"):
        fit(HookLog([BackupAndRestore(tmp_path)]))


@pytest.mark.parametrize(
    ("sample", "save_freq", "saved"),
    [("0.2.0-epoch", "epoch", 4), ("0.2.0-mid-epoch", 3, 6)],
)
def test_a_backup_of_release_0_2_resumes(sample, save_freq, saved, whole, tmp_path):
    train(tmp_path, save_freq, fail_at=8)  # for Keras's own files
    shutil.copy(SAMPLES / f"keras-{sample}.json", tmp_path / "backup" / "hooklog.json")
    assert train(tmp_path, save_freq) == after(whole, saved, ends_epoch=save_freq == "epoch")


def test_a_window_that_a_backup_cuts_is_delivered_whole_and_once(tmp_path):
    before = train(tmp_path, 1, fail_at=8, window=2)
    resumed = train(tmp_path, 1, window=2)
    windows = [(it.step, it.values["n_step"]) for it in resumed if "n_step" in it.values]
    assert (6, (25 + 36) / 2) in [(it.step, it.values.get("n_step")) for it in before]
    assert windows == [(8, (49 + 64) / 2), (10, (81 + 100) / 2), (12, (121 + 144) / 2)]


def test_a_backup_without_a_state_as_of_release_0_1_resumes_at_the_optimizers_step(tmp_path):
    fit([BackupAndRestore(tmp_path, delete_checkpoint=False)], epochs=1)
    records, log = [], LambdaCallback(on_epoch_end=lambda *_: hooks.logbook.log("n", 1))
    fit(hooks := HookLog([BackupAndRestore(tmp_path), log], sinks=[records.append]))
    assert [(record.epoch, record.step) for record in records] == [(1, 8)]
