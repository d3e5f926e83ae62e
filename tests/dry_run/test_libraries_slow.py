import base64
import json
import runpy
import socket
import sys
import warnings
from pathlib import Path

import pytest

from tests.dry_run.kit import HERE, dry_run, dry_run_each

MLFLOW = """
import os, mlflow

mlflow.set_tracking_uri("sqlite:///runs.db")
with mlflow.start_run() as run:
    mlflow.log_metrics({"loss": 1.0, "loss/aux": 2.0})
assert mlflow.get_run(run.info.run_id).data.metrics == {"loss": 1.0, "loss/aux": 2.0}
server = os.environ["SERVER"]
experiment = mlflow.create_experiment("far", artifact_location=f"{server}/artifacts")
with mlflow.start_run(experiment_id=experiment):
    mlflow.log_artifact(__file__)

mlflow.set_tracking_uri(server)
with mlflow.start_run(run_id="a" * 32):
    mlflow.log_metrics({"loss": 1.0, "loss/aux": 2.0})
    mlflow.log_artifact(__file__)
mlflow.set_experiment(experiment_id="12")
with mlflow.start_run():
    mlflow.MlflowClient().create_registered_model("net")

import wandb

with wandb.init(mode="online") as run:
    run.log({"loss": 1.0})
print("came to the end")
"""
# Each attempt to reach any address is printed, and fails before anything is sent.
NO_NETWORK = """
import sys

def refuse(event, args):
    if event in ("socket.getaddrinfo", "socket.connect"):
        print("tried to reach", args)
        raise OSError

sys.addaudithook(refuse)
"""
OTHER_TRACKERS = {
    "comet_ml": """
comet_ml.login()
comet_ml.Experiment(disabled=False).log_metric("loss", 1)
comet_ml.ExistingExperiment(previous_experiment="a" * 32).log_metric("loss", 1)
comet_ml.start().log_metric("loss", 1)
comet_ml.end()
comet_ml.start(online=True, experiment_key="a" * 32).log_metric("loss", 1)
""",
    "neptune": """
for tracked in neptune.init_run(mode="sync", with_id="A-1"), neptune.init_project(mode="sync"):
    tracked["loss"].append(1)
    tracked.stop()
""",
    "swanlab": """
swanlab.login(api_key="k" * 21)
swanlab.init(mode="online").log({"loss": 1})
swanlab.finish()
""",
}


def test_compiled_libraries_read_back_what_they_save_and_change_nothing(tmp_path, monkeypatch):
    script = str(HERE / "scripts" / "library_writes.py")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [script, "1"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        runpy.run_path(script)
    result = dry_run_each(tmp_path, [f"{script} 2"])
    assert "came to the end" in result.errors, result.errors[-4000:]


def test_trackers_work_and_call_no_server(tmp_path):
    (tmp_path / "train.py").write_text(MLFLOW)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        quick = {"MLFLOW_HTTP_REQUEST_TIMEOUT": "1", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
        result = dry_run_each(tmp_path, ["train.py"], SERVER=url, WANDB_BASE_URL=url, **quick)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "came to the end" in result.errors, result.errors[-4000:]


@pytest.mark.parametrize("name", OTHER_TRACKERS)
def test_other_trackers_are_off_whatever_the_script_passes(name, tmp_path):
    trackers = Path(sys.prefix, "trackers")  # `make test` installs them
    code = f"{NO_NETWORK}import {name}{OTHER_TRACKERS[name]}print('came to the end')"
    (tmp_path / "train.py").write_text(code)
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        token = base64.b64encode(json.dumps({"api_address": url}).encode()).decode()
        hosts = {"COMET_URL_OVERRIDE": url, "SWANLAB_API_HOST": url, "NEPTUNE_API_TOKEN": token}
        accounts = {"COMET_API_KEY": "key", "NEPTUNE_PROJECT": "a/b"}
        result = dry_run(tmp_path, "train.py", path=trackers, **accounts, **hosts)
    assert "came to the end" in result.errors, result.errors[-4000:]
    assert "tried to reach" not in result.errors
    assert result.changed == []


@pytest.mark.parametrize(("where", "found"), [("runs/new", False), (".", True)])
def test_a_hydra_job_works_in_its_own_folder(where, found, tmp_path):
    (tmp_path / "input.txt").touch()
    (tmp_path / "job.py").write_text(
        "import hydra, os\n"
        "hydra.main(version_base=None)(lambda _: print(os.getcwd(), os.path.exists('input.txt')))()"
    )
    result = dry_run(tmp_path, "job.py", "hydra.job.chdir=True", f"hydra.run.dir={where}")
    assert f"{(tmp_path / where).resolve()} {found}" in result.errors
    assert result.changed == []
