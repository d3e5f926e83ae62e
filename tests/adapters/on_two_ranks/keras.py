"""The ranks' callbacks need not be the same."""

import pytest
import torch.distributed as dist
from keras.callbacks import BackupAndRestore, Callback, EarlyStopping, LambdaCallback

from hooklog.adapters.keras import HookLog
from tests.adapters.keras_kit import fit


def train(rank, folder, *, fail_at=None, save_freq="epoch", epochs=5, **options):
    class Score(Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch

        def on_train_batch_begin(self, batch, logs=None):
            if (self.epoch, batch) == fail_at:
                raise ZeroDivisionError(max((it.step for it in records), default=None))

        def on_train_batch_end(self, batch, logs=None):
            hooks.logbook.log("rank", rank, on_epoch=True)

        def on_epoch_end(self, epoch, logs=None):
            # By its own values rank 0 would never stop, and rank 1 at once.
            hooks.logbook.log("score", [-epoch, 0 if epoch < 3 else 9][rank])

    records = []
    backup = BackupAndRestore(folder / str(rank), save_freq)
    callbacks = [Score(), EarlyStopping("score", mode="min"), backup]
    if rank == 0:
        callbacks.append(LambdaCallback(on_epoch_end=lambda *_: hooks.logbook.log("alone", 1)))
    hooks = HookLog(callbacks, sinks=[records.append], **options)
    return fit(hooks, epochs=epochs), records


def check_ranks_decide_alike_and_resume_exactly(rank, folder):
    history, whole = train(rank, folder)
    assert history["score"] == [0, -0.5, -1, 3]
    steps = [record.values["rank_step"] for record in whole if record.level == "step"]
    assert steps == ([] if rank else [0.5] * 16)

    with pytest.raises(ZeroDivisionError):
        train(rank, folder, fail_at=(1, 0))
    assert train(rank, folder)[1] == [record for record in whole if record.epoch >= 1]

    # The backup of step 6 gets the steps that are held back to the sinks.
    with pytest.raises(ZeroDivisionError, match="None" if rank else "6|7"):
        train(rank, folder, fail_at=(1, 3), save_freq=3)
    assert train(rank, folder, save_freq=3)[1] == [record for record in whole if record.step > 6]


def check_values_are_reduced_over_the_given_group_alone(rank, folder):
    own = [dist.new_group([member]) for member in range(2)][rank]
    assert train(rank, folder, epochs=2, group=own)[0]["rank_epoch"] == [rank, rank]
