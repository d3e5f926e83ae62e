import pytest

from tests.dry_run.kit import assert_faults, copy, dry_run_each


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    copy(folder := tmp_path_factory.mktemp("runs"), "scripts/transformers_runs.py")
    return dry_run_each(folder, ["transformers_runs.py"])


def test_faults_are_exit_status_1_and_the_script_does_not_fail(result):
    assert result.has_status("transformers_runs.py"), result.errors[-4000:]
    assert (result.status, result.report["failure"]) == (1, None)


def test_a_million_epochs_and_each_evaluation_are_cut(result):
    run = result.run("Sound")
    assert (run["epochs"], run["steps"]) == (2, 6)
    assert "evaluated rows: 24" in result.errors
    assert "rows of its own evaluate: 24" in result.errors


@pytest.mark.parametrize("model", ["OwnLoop", "OwnTrain"])
def test_a_trainer_with_a_loop_or_a_train_of_its_own_is_cut_too(result, model):
    assert result.run(model, "train")["steps"] == 6


def test_a_batch_size_that_is_tried_and_too_large_is_no_failure(result):
    assert result.faults("TooLarge") == []


def test_a_prediction_has_all_its_rows(result):
    assert "predicted rows: 50" in result.errors


@pytest.mark.parametrize("model", ["Sound", "ByBatch"])
def test_a_sound_run_shows_its_keys_and_its_monitor(result, model):
    assert result.faults(model) == []
    assert result.keys(model) >= {
        ("loss", "log", "train", "step"),
        ("eval_rows", "evaluate", "eval", "epoch"),
        ("train_loss", "log", "train", "epoch"),
    }
    assert result.monitors(model) == {("metric_for_best_model", "eval_rows", "eval_rows")}


@pytest.mark.parametrize(
    ("model", "wanted"),
    [
        ("NamedSets", [("error HL006", "not seen in the dry run. Did you mean `eval_dev_loss`")]),
        ("Short", [("warning HL006", "no evaluation is due")]),
        (
            "Faulty",
            [
                ("error HL001", "drop its own row"),
                ("error HL001", "without end"),
                ("error HL010", "`extra` is a Tensor"),
            ],
        ),
        ("MisspeltWithMixin", [("error HL006", "Did you mean `eval_rows`")]),
        ("Opposite", [("warning HL013", "The plateau scheduler")]),
        ("NoMetric", [("error HL006", "refuses a monitor's settings: EarlyStoppingCallback")]),
        ("TrainingArguments", [("error HL006", "load_best_model_at_end requires")]),
        ("WithMixin", [("error HL001", "`on_train_end`")]),
    ],
)
def test_all_faults_come_at_once(result, model, wanted):
    assert_faults(result.faults(model), *wanted)


@pytest.mark.parametrize(("call", "key"), [("evaluate", "eval_loss"), ("predict", "test_loss")])
def test_the_mixins_refusal_outside_training_is_a_fault_too(result, call, key):
    assert_faults(result.faults("Evaluated", call), ("error HL002", "`on_prediction_step`"))
    assert (key, call, "eval", "epoch") in result.keys("Evaluated", call)
