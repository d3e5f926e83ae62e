"""`TensorBoardSink` under Lightning, whose checkpoints no logbook of the sinks loads."""

import pytest

from hooklog.sinks import TensorBoardSink
from tests.adapters.lightning_kit import Base, data, pl
from tests.sinks.test_real_trackers_slow import read_events


class Constant(Base):
    def training_step(self, batch, batch_idx):
        self.log("x", self.value)
        return self(batch)


def fit(folder, value, checkpoint=None):
    model = Constant()
    model.value = value
    model.hooklog_sinks = [TensorBoardSink(folder / "logs")]
    saver = pl.callbacks.ModelCheckpoint(folder / str(value), "{step}", save_top_k=-1)
    options = {"max_epochs": 2, "log_every_n_steps": 1, "enable_progress_bar": False}
    trainer = pl.Trainer(default_root_dir=folder, callbacks=[saver], **options)
    trainer.fit(model, data(), ckpt_path=checkpoint)


@pytest.mark.parametrize("resumes", [False, True])
def test_only_a_resume_replaces_old_points(tmp_path, resumes):
    fit(tmp_path, 1.0)
    fit(tmp_path, 2.0, tmp_path / "1.0/step=4.ckpt" if resumes else None)
    values = [1.0] * 4 + [2.0 if resumes else 1.0] * 4
    assert read_events(tmp_path / "logs") == {"x": list(enumerate(values))}
    assert (tmp_path / "logs/rerun-1").exists() != resumes
