"""Rule files and logbook states of each release open whole."""

import itertools
import json
import pickle
import shutil

import pytest

from hooklog import (
    HookLogError,
    HookLogWarning,
    Logbook,
    Registry,
    Rule,
    Validator,
)
from hooklog._cli.main import main
from tests.released.programs import (
    PRESETS,
    SAMPLES,
    SAMPLES_0_2,
    log_each_reduction,
    plain_book,
    stored,
)

TEAM = {
    "on_batch": Rule.step_default(),
    "on_eval_batch": Rule.epoch_default(),
    "on_epoch_end": Rule.epoch_only(),
    "on_start": Rule.forbidden(),
    "on_end": Rule.forbidden("the loggers are closed", "on_epoch_end"),
    "on_tick": Rule(
        allowed_on_step=(True,),
        allowed_on_epoch=(False, True),
        default_on_step=True,
        default_on_epoch=False,
    ),
}
AGENT = """\
from loops import Trainer

class Agent(Trainer):
    def on_rollout_end(self):
        self.record("ignored", 1, on_step=True)

    def on_end(self):
        self.record("late", 1)
"""


@pytest.mark.parametrize("name", ["team.toml", "printed.toml", "printed.json"])
def test_a_rule_file_gives_the_same_rules(name):
    assert dict(Registry.load(SAMPLES / "rules" / name)) == TEAM


def test_a_rule_file_over_a_preset():
    rules = Registry.load(SAMPLES / "rules/over-a-preset.json")
    assert rules["training_step"] == Rule.forbidden()
    assert rules["validation_step"] == Rule.epoch_default()


def test_a_pyproject_keeps_its_rules_and_its_settings_of_the_checker(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLES / "rules/project.toml", "pyproject.toml")
    shutil.copy(SAMPLES / "rules/team.toml", ".")
    assert set(Registry.load("pyproject.toml")) == {*TEAM, "on_rollout_end"} - {"on_tick"}
    (tmp_path / "old").mkdir()
    for name in ("agent.py", "old/agent.py"):
        (tmp_path / name).write_text(AGENT)
    assert main(["check", "--format", "json"]) == 1
    findings = json.loads(capsys.readouterr().out)
    assert [(f["code"], f["path"], f["line"]) for f in findings] == [("HL001", "agent.py", 8)]


@pytest.mark.parametrize("name", PRESETS)
def test_what_a_preset_allowed_has_the_same_levels(name):
    released = Validator(Registry.load(SAMPLES / f"presets/{name}.json"))
    current = Validator(Registry.preset(name))
    options = (None, False, True)
    legal = {}
    for call in itertools.product(released.registry, options, options):
        try:
            legal[call] = released.resolve(*call)
        except HookLogError:
            assert call[0] in current.registry
    assert legal
    assert {call: current.resolve(*call) for call in legal} == legal


def test_a_preset_leaves_steps_and_epochs_to_the_program():
    for name in PRESETS:
        records = []
        with Logbook(Registry.preset(name), sinks=[records.append]) as book:
            for hook in book.validator.registry:
                with book.hook(hook):
                    pass
            book.summary("done", 1)
        assert records == [("summary", "train", 0, 0, 0, {"done": 1})]


def test_a_pickled_validator_keeps_its_rules_and_its_mode():
    validator = pickle.loads((SAMPLES / "validator.pickle").read_bytes())
    with validator.hook("on_batch"):
        assert validator.resolve_current() == (True, False)
    with pytest.warns(HookLogWarning, match="too late"):
        assert validator.resolve("on_end") == (False, False)


def resumed(name):
    records = []
    book = plain_book(records)
    book.load_state_dict(stored(f"logbook/{name}.json"))
    return book, records


def values(level, mean, total, low, high, last):
    named = {"mean": mean, "sum": total, "min": low, "max": high, "last": last}
    return {f"{name}_{level}": value for name, value in named.items()}


def test_a_state_saved_between_epochs():
    book, records = resumed("between-epochs")
    assert book.read("error") == (0.25, "epoch", "val", 512, 0)
    assert book.read("sum_epoch") == (100, "epoch", "train", 512, 0)
    assert book.read("best").value == 0.25
    with book, book.epoch("train"):
        log_each_reduction(book, 2.0)
        book.end_step()
    assert records == [
        ("step", "train", 513, 1, 1, values("step", 2, 2, 2, 2, 2)),
        ("epoch", "train", 513, 1, 1, values("epoch", 2, 2, 2, 2, 2)),
    ]


def test_a_state_saved_inside_a_step():
    book, records = resumed("in-a-step")  # a step with 1 of weight 3, then an open one with 8
    with book, book.epoch("train"):
        log_each_reduction(book, 4.0)
        book.end_step(1536)
    assert records == [
        ("step", "train", 1536, 2, 1, values("step", 6, 12, 4, 8, 4)),
        ("epoch", "train", 1536, 2, 1, values("epoch", 3, 13, 1, 8, 4)),
    ]


def test_a_state_of_a_loop_with_no_epochs():
    book, records = resumed("no-epochs")  # one step with 10
    with book:
        book.log("reward", 20, on_step=False, on_epoch=True, hook="training_step")
        book.end_step()
        book.flush()
    assert records == [("epoch", "train", 1, 1, 0, {"reward": 15})]


def test_a_state_of_two_ranks_resumes_on_one():
    book, records = resumed("two-ranks-synced")  # 1 of weight 3 on one rank, and 5 on the other
    with book, book.epoch("train"):
        book.log("x", 7.0, on_epoch=True, hook="training_step")
        book.end_step()
    assert records == [
        ("step", "train", 1, 1, 0, {"x_step": 7}),
        ("epoch", "train", 1, 1, 0, {"x_epoch": 3}),
    ]


def test_one_ranks_share_loads_elsewhere_and_says_what_it_lacks():
    with pytest.warns(HookLogWarning, match="Rank 1 of 2 saved this state alone"):
        book, _ = resumed("rank-1-of-2")
    assert book.peek("x") == 5


def test_a_validator_with_stages_that_0_2_0_pickled():
    validator = pickle.loads((SAMPLES_0_2 / "validator.pickle").read_bytes())
    assert list(validator.registry.stages) == ["train", "val"]
    with validator.hook("val_batch"):
        assert validator.resolve_current() == (False, True)
    with pytest.warns(HookLogWarning, match="last epoch"):
        assert validator.resolve("after_run") == (False, False)


def test_a_rule_file_with_stages_that_0_2_0_printed():
    rules = Registry.load(SAMPLES_0_2 / "skorch.toml")
    assert rules.stages["train"].step[-1] == "on_batch_end"
    assert rules["on_train_end"].allowed_on_step == ()


def test_a_state_that_0_2_0_saved_in_a_hook_in_a_window_with_a_monitor():
    rules = pickle.loads((SAMPLES_0_2 / "validator.pickle").read_bytes()).registry
    records = []
    with Logbook(rules, sinks=[records.append], window=2) as book:
        best = book.monitor("error", stage="val", patience=2)
        book.load_state_dict(json.loads((SAMPLES_0_2 / "in-a-hook.json").read_text()))
        assert (best.best, best.best_step, best.should_stop) == (1, None, False)
        for hook, key in [("batch", "loss"), ("val_batch", "error")]:
            with book.hook(hook):
                book.log(key, 5.0, on_epoch=True)
        with book.hook("done"):
            assert best.should_stop
    assert [(record.step, record.values) for record in records] == [
        (1, {"loss_step": 2}),
        (1, {"error": 5}),
        (1, {"loss_epoch": 2}),
    ]
