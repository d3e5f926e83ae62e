import math

import mlflow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric

from hooklog import InvalidLogError, Record
from hooklog.sinks import MlflowSink, TrackerSink
from hooklog.sinks._mlflow import mlflow_name
from tests.sinks.loops import SERIES, TWO_COUNTERS, infer, reinforce, train


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/mlflow.db"


@pytest.fixture
def run(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)
    with mlflow.start_run() as run:
        yield run


def series(run):
    client, run_id = mlflow.MlflowClient(), run.info.run_id
    found = {}
    for key in client.get_run(run_id).data.metrics:
        points = sorted(client.get_metric_history(run_id, key), key=lambda p: (p.timestamp, p.step))
        found[key] = [(point.step, point.value) for point in points]
    return found


@pytest.fixture(params=["MlflowSink", "TrackerSink"])
def either_sink(request, run):
    return MlflowSink(run) if request.param == "MlflowSink" else TrackerSink(mlflow.log_metrics)


def test_every_series_arrives(run, either_sink):
    train(either_sink)
    assert series(run) == SERIES


def test_two_counters(run):
    reinforce(MlflowSink(run))
    assert series(run) == TWO_COUNTERS


def test_equal_values_at_one_step_are_all_kept(run):
    infer(MlflowSink(run), [5, 5, 5, 5, 6, 5])
    assert series(run)["inference/latency"] == [(0, 5), (0, 5), (0, 5), (1, 5), (1, 6), (1, 5)]


def test_keys_that_mlflow_refuses_arrive_under_names_of_their_own(run, either_sink):
    keys = ["recall@10", "recall_10", "top-1 (%)", "a//b/", "../up", "x" * 300, "x" * 301, "λ.1"]
    either_sink(Record("epoch", "train", 3, 3, 0, {key: float(n) for n, key in enumerate(keys)}))
    names = [name for name, _ in sorted(series(run).items(), key=lambda item: item[1])]
    assert names[:5] == ["recall_10", "train/recall_10", "top-1 ___", "a/_/b/_", "_/up"]
    assert [len(name) for name in names[5:]] == [250, 250, 3]


@given(st.text("./a@ \n") | st.text(), st.sampled_from([0, 240, 249]))
def test_mlflow_accepts_any_cleaned_name(key, padding):
    name = mlflow_name("x" * padding + key)
    _validate_metric(name, 1.0, 0, 0)
    assert mlflow_name(name) == name


def test_values_that_are_not_finite(run):
    MlflowSink(run)(Record("epoch", "train", 0, 0, 0, {"nan": math.nan, "inf": math.inf}))
    found = series(run)
    assert math.isnan(found["nan"][0][1])
    assert found["inf"][0][1] > 1e308


def test_a_run_in_another_store_needs_its_client(run, store, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
        patch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "other").as_uri())
        with pytest.raises(InvalidLogError, match="`run` must be a run that MLflow can find"):
            MlflowSink(run)
        with pytest.raises(InvalidLogError, match="`client` must be an MlflowClient"):
            MlflowSink(run, client=store)
        train(MlflowSink(run, client=mlflow.MlflowClient(store)))
    assert series(run) == SERIES


@pytest.fixture
def run_in_files(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "mlruns").as_uri())
    with mlflow.start_run() as run:
        yield run


@pytest.mark.parametrize("new_sink", [MlflowSink, lambda run: TrackerSink(mlflow.log_metrics)])
@pytest.mark.parametrize(
    ("keys", "names"),
    [
        (["loss", "loss/aux", "loss_aux"], ["loss", "loss_aux", "train/loss_aux"]),
        (["loss/aux", "loss", "loss/aux/a"], ["loss/aux", "loss_", "loss/aux_a"]),
        (["lr/a", "norm"], ["lr_a", "norm_"]),
    ],
)
def test_a_file_store_takes_a_name_beside_those_below_it(run_in_files, new_sink, keys, names):
    sink = new_sink(run_in_files)
    mlflow.log_metrics({"lr": 9, "norm/a": 9})
    values = {key: float(number) for number, key in enumerate(keys)}
    sink(Record("step", "train", 0, 0, 0, values))
    new_sink(run_in_files)(Record("step", "train", 1, 1, 0, values))
    ours = {name: [(0, number), (1, number)] for number, name in enumerate(names)}
    assert series(run_in_files) == {"lr": [(0, 9)], "norm/a": [(0, 9)], **ours}


def test_a_resume_in_a_file_store_may_bring_the_names_in_another_order(run_in_files):
    for step, keys in enumerate([["loss", "loss/aux"], ["loss/aux", "loss"]]):
        MlflowSink(run_in_files)(Record("step", "train", step, step, 0, {k: len(k) for k in keys}))
    assert series(run_in_files) == {"loss": [(0, 4), (1, 4)], "loss_aux": [(0, 8), (1, 8)]}


def test_a_database_keeps_such_names(run, either_sink):
    either_sink(Record("step", "train", 0, 0, 0, {"loss": 1.0, "loss/aux": 2.0}))
    assert set(series(run)) == {"loss", "loss/aux"}
