import pytest

from tests.dry_run.kit import dry_run


def test_a_hydra_sweep_shows_the_misspelt_monitor_of_one_job(tmp_path):
    words = "train.py", "--multirun", "monitor=val/mae,val_mse"
    result = dry_run(tmp_path, *words, project="hydra_project")
    assert result.status == 1, result.errors[-4000:]
    assert "ModelCheckpoint  val/mae  val/mae from validation_step" in result.output
    assert "ModelCheckpoint  val_mse  not seen" in result.output
    assert "Did you mean `val/mse`" in result.output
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


def test_a_lightning_cli_module_on_two_ranks_passes_and_writes_nothing(tmp_path):
    ranks = "--trainer.strategy=ddp", "--trainer.devices=2"
    words = "--format", "json", "--batches", "2", "--epochs", "3", "-m", "main", "fit"
    result = dry_run(tmp_path, *words, "--config", "config.yaml", *ranks, project="cli_project")
    assert (result.status, result.changed) == (0, []), result.errors[-4000:]
    assert result.run("Regressor")["steps"] == 6
    assert result.monitors("Regressor") == {
        ("EarlyStopping", "val_err", "val_err"),
        ("The plateau scheduler", "val_err", "val_err"),
    }
