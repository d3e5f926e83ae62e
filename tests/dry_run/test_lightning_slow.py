import json
import sys
from pathlib import Path

import pytest

from tests.dry_run.kit import assert_faults, dry_run

PACKAGES = {
    "lightning": ("lightning.pytorch", None),
    "pytorch_lightning-1.9": ("pytorch_lightning", Path(sys.prefix, "lightning-1.9")),
}


@pytest.fixture(scope="module", params=PACKAGES)
def result(request, tmp_path_factory):
    package, path = PACKAGES[request.param]
    folder = tmp_path_factory.mktemp("runs")
    (folder / "final.ckpt").write_text("the real run's")
    words = "--format", "json", "lightning_runs.py"
    script = "scripts/lightning_runs.py"
    return dry_run(folder, *words, project=script, path=path, LIGHTNING_PACKAGE=package)


def test_faults_are_exit_status_1(result):
    assert (result.status, json.loads(result.output)["failure"]) == (1, None), result.errors[-4000:]


def test_the_mixins_logbook_is_no_loop_of_its_own(result):
    assert {run["framework"] for run in json.loads(result.output)["runs"]} == {"Lightning"}


def test_loggers_and_checkpoints_write_nothing(result):
    assert result.changed == []


def test_a_million_epochs_are_cut_and_schedulers_still_plan_for_them(result):
    run = result.run("Sound")
    assert (run["epochs"], run["steps"]) == (2, 6)
    assert "planned steps: 100000000" in result.errors
    assert result.run("Stream")["steps"] == result.run("Resumed")["steps"] == 6


def test_a_prediction_has_all_its_rows(result):
    assert "predicted: 9" in result.errors


def test_each_key_has_its_hook_stage_and_level(result):
    assert result.keys("Sound", "fit") == {
        ("loss_step", "training_step", "train", "step"),
        ("loss_epoch", "training_step", "train", "epoch"),
        ("last", "training_step", "train", "step"),
        ("val/err", "validation_step", "validate", "epoch"),
    }
    assert result.keys("Sound", "test") == {("test/err", "test_step", "test", "epoch")}


def test_each_monitor_stands_beside_its_key(result):
    assert result.monitors("Sound") == {
        ("ModelCheckpoint", "val/err", "val/err"),
        ("EarlyStopping", "val/err", "val/err"),
        ("The plateau scheduler", "loss", "loss_epoch"),
    }
    second = "val/err/dataloader_idx_1"
    assert result.monitors("Exact") == {
        ("EarlyStopping", second, second),
        ("ModelCheckpoint", "los", None),
    }


@pytest.mark.parametrize("model", ["Sound", "Resumed", "RareDecision", "Stream"])
def test_a_sound_run_has_no_fault(result, model):
    assert result.faults(model) == []


@pytest.mark.parametrize("model", ["Faulty", "FaultyWithMixin"])
def test_all_faults_come_at_once(result, model):
    assert_faults(
        result.faults(model),
        ("error HL002", "`on_train_start`"),
        ("error HL003", "on_epoch=True"),
        ("error HL005", "prog_bar=False and"),
        ("error HL010", "`d`"),
        ("error HL010", "`g`"),
        ("error HL001", "Log it in `on_train_epoch_end`"),
        ("error HL006", "`val_err`, which was not seen in the dry run. Did you mean `val/err`"),
        ("error HL006", "EarlyStopping monitors `val/er`"),
        ("error HL006", "Did you mean `loss`"),
    )
    assert ("e", "on_validation_epoch_end", "validate", "epoch") in result.keys(model)


def test_a_refused_call_has_the_users_line(result):
    (place,) = [it["place"] for it in result.run("Faulty")["faults"] if it["code"] == "HL001"]
    lines = Path(__file__).with_name("scripts").joinpath("lightning_runs.py").read_text()
    line = lines.splitlines().index('        self.log("f", 1.0)') + 1
    assert place == f"lightning_runs.py:{line}"


@pytest.mark.parametrize(
    ("model", "wanted"),
    [
        ("TwoLoaders", [("error HL006", "`val/err/dataloader_idx_1`")]),
        ("RareValidation", [("error HL006", "decides before the first validation")]),
        ("FrequentValidation", [("error HL006", "comes when a training epoch ends")]),
        ("NoValidation", [("error HL006", "there is no validation loader")]),
        ("LastBatch", [("warning HL007", "last batch"), ("warning HL006", "filename uses")]),
        ("FastDevRun", [("error HL006", "Did you mean `val/err`")]),
        ("WarmUp", [("error HL006", "before epoch 2, in which the key was first seen")]),
        ("Opposite", [("warning HL013", "mode='max', and EarlyStopping with mode='min'")]),
        ("EarlyStopping", [("error HL006", "Lightning refuses a monitor's settings: `mode`")]),
        ("ModelCheckpoint", [("error HL006", "save_top_k=3")]),
        ("NoMonitor", [("error HL006", "must include a monitor")]),
        ("Direct", [("error HL006", "straight to the logger")]),
    ],
)
def test_monitors_are_held_against_the_real_run(result, model, wanted):
    assert_faults(result.faults(model), *wanted)


def test_a_key_that_may_come_before_it_is_needed_is_a_warning(result):
    assert_faults(result.faults("Late"), ("warning HL006", "`fid`, which was not seen"))


def test_the_source_adds_what_no_run_shows(result):
    assert_faults(result.faults("Dead"), ("warning HL004", "`on_validation_epoch_end`"))
    assert_faults(result.faults("Scored"), ("warning HL006", "Read it in `on_validation_end`"))
