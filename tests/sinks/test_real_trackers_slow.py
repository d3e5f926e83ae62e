import csv
import json
from collections import defaultdict

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from hooklog import Logbook, Registry
from hooklog.sinks import TensorBoardSink, TrackerSink

WANTED = {
    "loss_step": [(0, 0), (1, 1), (2, 2), (3, 3)],
    "loss_epoch": [(1, 0.5), (3, 2.5)],
    "score": [(1, 7), (3, 8)],
    "val/score": [(1, 10), (3, 11)],
    "best": [(3, 11)],
}


def train(sink):
    with Logbook(Registry.preset("lightning"), sinks=[sink]) as book:
        for epoch in range(2):
            with book.epoch("train"):
                for batch in range(2):
                    book.log("loss", 2 * epoch + batch, on_epoch=True, hook="training_step")
                    book.end_step()
                with book.epoch("val"):
                    book.log("score", 10 + epoch, hook="validation_step")
                book.log("score", 7 + epoch, hook="on_train_epoch_end")
        book.summary("best", 11)


def read_events(folder):
    events = EventAccumulator(str(folder)).Reload()
    tags = events.Tags()["scalars"]
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


def series_of(rows, axis):
    series = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            if key != axis and not key.startswith("_") and value != "":
                series[key].append((int(row[axis]), float(value)))
    return series


def test_tensorboard(tmp_path):
    sink = TensorBoardSink(tmp_path / "new")
    assert not (tmp_path / "new").exists()
    train(sink)
    assert read_events(tmp_path / "new") == WANTED


def test_a_lightning_logger(tmp_path):
    from lightning.fabric.loggers import CSVLogger

    logger = CSVLogger(tmp_path)
    train(TrackerSink(logger.log_metrics))
    logger.save()
    with next(tmp_path.rglob("metrics.csv")).open() as file:
        assert series_of(csv.DictReader(file), "step") == WANTED


def test_an_accelerate_tracker(tmp_path):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, log_with="tensorboard", project_dir=tmp_path)
    accelerator.init_trackers("run")
    train(TrackerSink(accelerator.log))
    accelerator.end_training()
    assert read_events(tmp_path / "run") == WANTED


def test_mlflow(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    import mlflow

    with mlflow.start_run() as run:
        train(TrackerSink(mlflow.log_metrics))
    client, run_id = mlflow.MlflowClient(), run.info.run_id
    assert WANTED == {  # noqa: SIM300
        key: sorted((point.step, point.value) for point in client.get_metric_history(run_id, key))
        for key in client.get_run(run_id).data.metrics
    }


def test_wandb(tmp_path, monkeypatch):
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    import wandb
    from wandb.proto.wandb_internal_pb2 import Record

    with wandb.init(mode="offline", settings=wandb.Settings(x_disable_stats=True)) as run:
        train(TrackerSink(run.log))
    wandb.teardown()

    rows = []
    for payload in leveldb_records(next(tmp_path.rglob("*.wandb")).read_bytes()):
        items = Record.FromString(payload).history.item
        rows.append({it.key or it.nested_key[0]: json.loads(it.value_json) for it in items})
    assert series_of(rows, "_step") == WANTED


def leveldb_records(data, block=32768, header=7):
    """An offline run is a header and a LevelDB log: pieces with a checksum, a size and a kind."""
    at, record = header, b""
    while at + header <= len(data):
        if block - at % block < header:
            at += block - at % block
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record += data[at + header : at + header + size]
        at += header + size
        if kind in (1, 4):  # whole, or the last piece
            yield record
            record = b""
