import sys
from pathlib import Path

import pytest

from tests.dry_run.kit import assert_faults, copy, dry_run_each

SWEEP = "train.py --multirun monitor=val/mae,val_mse"
ON_RANKS = "-m main fit --config config.yaml --trainer.strategy=ddp --trainer.devices=2"


def run(folder, package, *commands, **options):
    (folder / "final.ckpt").write_text("the real run's")
    copy(folder, "scripts/lightning_runs.py", "hydra_project", "cli_project")
    commands = ["lightning_runs.py", *commands]
    return dry_run_each(folder, commands, package, LIGHTNING_PACKAGE=package, **options)


@pytest.fixture(scope="module")
def newest(tmp_path_factory):
    return run(tmp_path_factory.mktemp("runs"), "lightning.pytorch", SWEEP, ON_RANKS)


@pytest.fixture(scope="module", params=["lightning", "pytorch_lightning-1.9"])
def result(request, tmp_path_factory):
    if request.param == "lightning":
        return request.getfixturevalue("newest")
    path = Path(sys.prefix, "lightning-1.9")
    return run(tmp_path_factory.mktemp("runs"), "pytorch_lightning", path=path)


def test_a_hydra_sweep_shows_the_misspelt_monitor_of_one_job(newest):
    sound, faulty = [it for it in newest.report["runs"] if it["model"] == "Regressor"]
    assert sound["monitors"][0]["fed_by"]["hook"] == "validation_step" and not sound["faults"]
    assert faulty["monitors"] == [{"watcher": "ModelCheckpoint", "key": "val_mse", "fed_by": None}]
    assert "Did you mean `val/mse`" in faulty["faults"][0]["message"]


def test_a_lightning_cli_module_on_two_ranks_passes(newest):
    assert newest.has_status(ON_RANKS), newest.errors[-4000:]
    assert newest.run("FromYaml")["steps"] == 6 and newest.faults("FromYaml") == []
    assert newest.monitors("FromYaml") == {
        ("EarlyStopping", "val_err", "val_err"),
        ("The plateau scheduler", "val_err", "val_err"),
    }


def test_faults_are_exit_status_1_and_the_script_does_not_fail(result):
    assert result.has_status("lightning_runs.py"), result.errors[-4000:]
    assert (result.status, result.report["failure"]) == (1, None)


def test_the_mixins_logbook_is_no_loop_of_its_own(result):
    assert {run["framework"] for run in result.report["runs"]} == {"Lightning"}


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
