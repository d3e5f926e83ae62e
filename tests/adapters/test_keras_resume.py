"""A fit that is restored from a backup goes on with the records of the uninterrupted one."""

import json

import pytest
from keras.callbacks import BackupAndRestore, Callback

from hooklog import LogbookStateError
from hooklog.adapters.keras import HookLog
from tests.adapters.keras_kit import X, fit, model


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


def train(folder, save_freq, fail_at=None, *, backup_first=True):
    """Return the records of a fit of three epochs and an evaluation, as far as they got."""
    records, net = [], model()
    hooks = HookLog(sinks=[records.append])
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
    [("epoch", 5, 4), ("epoch", 12, 8), (2, 4, 2), (3, 8, 6), (1, 5, 4), (4, 11, 8), (1, 12, 11)],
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


def test_a_backup_that_has_a_plain_state_resumes_at_the_optimizers_step(whole, tmp_path):
    train(tmp_path, "epoch", 6)
    path = tmp_path / "backup" / "hooklog.json"
    state = json.loads(path.read_bytes())
    del state["keras"]
    path.write_text(json.dumps(state))
    assert train(tmp_path, "epoch") == after(whole, 4, ends_epoch=True)


@pytest.mark.parametrize("text", ['{"format": ', "[]", '{"keras": {"format": 2}}'])
def test_a_damaged_state_in_a_backup_names_its_file(text, tmp_path):
    (tmp_path / "hooklog.json").write_text(text)
    with pytest.raises(LogbookStateError, match=r"hooklog.json cannot be loaded.\nDelete"):
        fit(HookLog([BackupAndRestore(tmp_path)]))
