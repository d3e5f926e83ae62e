"""Two ranks of torch.distributed, whose callbacks need not be the same."""

import os

import pytest

from tests.logbook.ranks import hurry, on_ranks


def train(rank, *, fail_at=None, save_freq="epoch", epochs=5, **options):
    from keras.callbacks import BackupAndRestore, Callback, EarlyStopping, LambdaCallback

    from hooklog.adapters.keras import HookLog
    from tests.adapters.keras_kit import fit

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
    backup = BackupAndRestore(str(rank), save_freq)
    callbacks = [Score(), EarlyStopping("score", mode="min"), backup]
    if rank == 0:
        callbacks.append(LambdaCallback(on_epoch_end=lambda *_: hooks.logbook.log("alone", 1)))
    hooks = HookLog(callbacks, sinks=[records.append], **options)
    return fit(hooks, epochs=epochs), records


@on_ranks(2)
def test_ranks_decide_alike_resume_exactly_and_can_keep_to_a_group(rank):
    import torch.distributed as dist

    os.environ["KERAS_BACKEND"] = "torch"
    history, whole = train(rank)
    assert history["score"] == [0, -0.5, -1, 3]
    steps = [record.values["rank_step"] for record in whole if record.level == "step"]
    assert steps == ([] if rank else [0.5] * 16)

    with pytest.raises(ZeroDivisionError):
        train(rank, fail_at=(1, 0))
    assert train(rank)[1] == [record for record in whole if record.epoch >= 1]

    hurry(HELD=60, IDLE=60)  # so that only the backup gets the steps before it to the sinks
    with pytest.raises(ZeroDivisionError, match="None" if rank else "6"):
        train(rank, fail_at=(1, 3), save_freq=3)
    assert train(rank, save_freq=3)[1] == [record for record in whole if record.step > 6]

    own = [dist.new_group([member]) for member in range(2)][rank]
    assert train(rank, epochs=2, group=own)[0]["rank_epoch"] == [rank, rank]
