"""Two ranks of torch.distributed, each with a fit of its own."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path


def train(rank, folder, *, fail_at=None, save_freq="epoch", epochs=5, **options):
    from keras.callbacks import BackupAndRestore, Callback, EarlyStopping

    from hooklog.adapters.keras import HookLog
    from tests.adapters.keras_kit import fit

    class Score(Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.epoch = epoch

        def on_train_batch_begin(self, batch, logs=None):
            if (self.epoch, batch) == fail_at:
                raise ZeroDivisionError

        def on_train_batch_end(self, batch, logs=None):
            hooks.logbook.log("rank", rank, on_epoch=True)

        def on_epoch_end(self, epoch, logs=None):
            # By its own values rank 0 would never stop, and rank 1 at once.
            hooks.logbook.log("score", [-epoch, 0 if epoch < 3 else 9][rank])

    records = []
    backup = BackupAndRestore(folder / str(rank), save_freq)
    callbacks = [Score(), EarlyStopping("score", mode="min"), backup]
    hooks = HookLog(callbacks, sinks=[records.append], **options)
    return fit(hooks, epochs=epochs), records


def run_rank(rank, folder):
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    history, whole = train(rank, folder)
    with contextlib.suppress(ZeroDivisionError):
        train(rank, folder, fail_at=(1, 0))
    _, resumed = train(rank, folder)
    with contextlib.suppress(ZeroDivisionError):
        train(rank, folder, fail_at=(1, 3), save_freq=3)
    _, from_mid_epoch = train(rank, folder, save_freq=3)
    groups = [dist.new_group([member]) for member in range(2)]
    alone, _ = train(rank, folder, epochs=2, group=groups[rank])
    found = {
        "scores": history["score"],
        "records": len(whole),
        "resumes exactly": resumed == [record for record in whole if record.epoch >= 1],
        "also in mid-epoch": from_mid_epoch == [record for record in whole if record.step > 6],
        "own group": alone["rank_epoch"],
    }
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


def test_ranks_decide_alike_resume_exactly_and_can_keep_to_a_group(tmp_path):
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "KERAS_BACKEND": "torch"}
    command = [sys.executable, "-m", "tests.adapters.test_keras_ranks", tmp_path]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True, timeout=300)
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == {
            "scores": [0, -0.5, -1, 3],
            "records": [24, 0][rank],
            "resumes exactly": True,
            "also in mid-epoch": True,
            "own group": [rank, rank],
        }


if __name__ == "__main__":
    import keras  # noqa: F401 (once, for both ranks)
    import torch

    folder = Path(sys.argv[1])
    torch.multiprocessing.start_processes(run_rank, (folder,), nprocs=2, start_method="fork")
