import os

import pytest

from tests.dry_run.kit import assert_faults, copy, dry_run, dry_run_each, write


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    (folder / "best.keras").write_text("the real run's")
    copy(folder, "scripts/keras_runs.py")
    return dry_run_each(folder, ["keras_runs.py"])


def test_faults_are_exit_status_1_and_the_script_does_not_fail(result):
    assert result.has_status("keras_runs.py"), result.errors[-4000:]
    assert (result.status, result.report["failure"]) == (1, None)


def test_a_million_epochs_are_cut(result):
    assert [result.run(model)["steps"] for model in ("Sequential", "Stream")] == [6, 6]


def test_a_fit_that_is_restored_at_a_late_epoch_still_trains(result):
    assert result.run("Restored")["steps"] == 6


def test_a_prediction_has_all_its_rows(result):
    said = [line for line in result.errors.splitlines() if line.startswith("predicted")]
    assert said == ["predicted (400, 1)", "predicted (20, 1)"]


def test_a_sound_run_shows_its_keys_and_monitors(result):
    assert result.faults("Sequential") == []
    assert result.keys("Sequential") == {
        *(
            (key, "train_step", "train", level)
            for key in ("loss", "mae")
            for level in ("step", "epoch")
        ),
        ("val_loss", "test_step", "val", "epoch"),
        ("val_mae", "test_step", "val", "epoch"),
        ("score", "on_epoch_end", "train", "epoch"),
    }
    assert result.monitors("Sequential") == {
        ("EarlyStopping", "score", "score"),
        ("ModelCheckpoint", "val_loss", "val_loss"),
    }


@pytest.mark.parametrize(
    ("model", "wanted"),
    [
        (
            "Faulty",
            [
                (
                    "error HL006",
                    "`val_mea`, which was not seen in the dry run. Did you mean `val_mae`",
                ),
                ("error HL006", "`score`, which a later callback"),
                ("error HL006", "`filepath` that uses `val_los`"),
            ],
        ),
        ("NoValidation", [("error HL006", "Pass `validation_data`")]),
        ("RareValidation", [("warning HL006", "900000 of 1000000 epochs")]),
        ("NeverValidates", [("error HL006", "5 of 5 epochs")]),
        ("ByBatch", [("error HL006", "not in `logs` in `on_train_batch_end`")]),
        ("MisspeltWithHookLog", [("error HL006", "Did you mean `val_loss`")]),
        ("Opposite", [("warning HL013", "ReduceLROnPlateau monitors `val_loss`, with mode='max'")]),
        ("NoMode", [("error HL006", "Keras refuses a monitor's settings")]),
        ("WithHookLog", [("error HL001", "`on_train_end`")]),
    ],
)
def test_all_faults_come_at_once(result, model, wanted):
    assert_faults(result.faults(model), *wanted)


def test_what_tensorflow_writes_by_itself_is_redirected(tmp_path):
    if os.environ.get("KERAS_BACKEND") != "tensorflow":
        pytest.skip("only for TensorFlow as the backend")
    write(tmp_path, {"saved/variables/variables.index": "old", "curves/train/events": "old"})
    (tmp_path / "train.py").write_text(
        "import keras, numpy, tensorflow\n"
        "model, x = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), numpy.ones(9)\n"
        "model.compile('sgd', 'mse')\n"
        "model.fit(x, x, callbacks=[keras.callbacks.TensorBoard('curves')])\n"
        "model.export('saved')\n"
        "tensorflow.saved_model.load('saved')\n"
    )
    result = dry_run(tmp_path, "train.py")
    assert (result.status, result.changed) == (0, []), result.errors[-4000:]
