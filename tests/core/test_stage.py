import copy
import json
import pickle

import jsonschema
import pytest

from hooklog import (
    HookLogWarning,
    LevelNotAllowedError,
    LoggingForbiddenError,
    Registry,
    Rule,
    RuleError,
    Stage,
    UnknownHookError,
    Validator,
)
from hooklog._cli.main import main

STAGES = {
    "train": Stage("before_epoch", ["batch", "optimizer"], "after_epoch"),
    "val": Stage("before_eval", "batch", "after_eval"),
}
FILE = """
format = 2
before = "before_run"
after = ["after_run"]

[stages.train]
begin = "before_epoch"
step = ["batch", "optimizer"]
end = "after_epoch"

[stages.val]
begin = "before_eval"
step = "batch"
end = "after_eval"
"""


def make():
    return Registry.from_stages(STAGES, before="before_run", after="after_run")


@pytest.fixture
def load(tmp_path):
    def load(text, name="rules.toml"):
        (tmp_path / name).write_text(text)
        return Registry.load(tmp_path / name)

    return load


def test_the_rules_follow_from_the_places():
    registry = make()
    assert registry["optimizer"] == Rule.step_default()
    assert {registry[hook] for hook in ("before_epoch", "after_eval")} == {Rule.epoch_only()}
    assert (registry["before_run"].instead, registry["after_run"].instead) == (
        "before_epoch",
        "after_epoch",
    )
    with pytest.raises(LoggingForbiddenError, match="already been written"):
        Validator(registry).resolve("after_run")


@pytest.mark.parametrize(
    ("name", "training", "rule"),
    [
        ("pretrain", True, Rule.step_default()),
        ("pretrain", None, Rule.epoch_default()),
        ("train", False, Rule.epoch_default()),
    ],
)
def test_training_is_declared_or_follows_the_name(name, training, rule):
    assert Registry.from_stages({name: Stage(step="a", training=training)})["a"] == rule


@pytest.mark.parametrize(
    "clone", [lambda r: r, Registry, copy.deepcopy, lambda r: pickle.loads(pickle.dumps(r))]
)
def test_a_shared_hook_has_the_rule_of_the_open_stage(clone):
    validator, seen = Validator(clone(make())), []
    for hook in [
        "before_epoch",
        "batch",
        "before_eval",
        "batch",
        "after_eval",
        "batch",
        "optimizer",
    ]:
        with validator.hook(hook):
            if hook == "batch":
                seen.append((validator.resolve_current(), validator.resolve("batch")))
    assert seen == [((True, False),) * 2, ((False, True),) * 2, ((True, False),) * 2]


def test_the_trainer_tells_the_stage_where_the_hooks_do_not():
    validator = Validator(Registry.from_stages({"train": Stage(step="b"), "val": Stage(step="b")}))
    with pytest.warns(HookLogWarning, match="none of them is open"), validator.hook("b"):
        pass
    for stage, levels in [("val", (False, True)), ("train", (True, False))] * 2:
        with validator.hook("b", stage=stage):
            assert validator.resolve_current() == levels


@pytest.mark.parametrize(
    ("registry", "hook", "stage", "message"),
    [
        (make(), "batch", "vall", "Did you mean `val`"),
        (make(), "optimizer", "val", "does not stand in a stage 'val'"),
        (Registry.preset("keras"), "train_step", "val", "no stages"),
    ],
)
def test_a_stage_that_cannot_be_meant_is_refused(registry, hook, stage, message):
    with pytest.raises(RuleError, match=message):
        Validator(registry).hook(hook, stage=stage)


def test_a_registered_rule_holds_in_every_stage_at_once():
    validator = Validator(make())
    with validator.hook("batch", stage="train"):
        validator.registry.register("batch", "Epoch_Only", replace=True)
        assert validator.resolve_current() == (False, True)
    assert validator.registry.stages == STAGES


def test_the_verdict_never_raises():
    judge = Validator(make()).judge
    assert judge("batch", stage="val") == ((False, True), None)
    levels, fault = judge("after_epoch", True)
    assert (levels, type(fault)) == ((False, True), LevelNotAllowedError)
    assert [type(judge(hook)[1]) for hook in ("after_run", "other", 3)] == [
        LoggingForbiddenError,
        UnknownHookError,
        UnknownHookError,
    ]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Stage(step={"a", "b"}), "^step: .*list of names"),
        (lambda: Stage(begin=["a", ""]), "^begin: "),
        (lambda: Stage("a", "b", "a"), "^end: `a` stands in `begin`"),
        (lambda: Stage(step="a", training="yes"), "^training: "),
        (lambda: Stage(step="optimizer", ends_step="optimiser"), "^ends_step: .*`optimizer`"),
        (lambda: Stage(step="a", ends_step=True), "^ends_step: "),
        (lambda: Registry.from_stages([Stage()]), "^stages: .*mapping"),
        (lambda: Registry.from_stages({"": Stage()}), "^stages: .*name"),
        (lambda: Registry.from_stages({"val": {"step": "a"}}), r"^stages\.val: "),
        (lambda: Registry.from_stages(STAGES, after="batch"), "^after: .*stage `train`"),
    ],
)
def test_a_bad_stage_is_named_with_its_place(build, message):
    with pytest.raises(RuleError, match=message):
        build()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format = 2", "format = 1", "format: .*Write format = 2"),
        ('end = "after_eval"', 'ende = "after_eval"', r"stages\.val\.ende: .*`end`"),
        ('step = "batch"', "step = 3", r"stages\.val\.step: "),
        ('end = "after_eval"', 'after = "x"', r"stages\.val\.after: .*at the top"),
        ('end = "after_eval"', 'ends_step = "x"', r"stages\.val\.ends_step: "),
        ("[stages.val]", "[stages]", r"stages\.begin: .*table"),
        ('"before_run"', '"batch"', "before: `batch` also stands"),
        ('step = "batch"', 'step = "a, b"', r"stages\.val\.step: .*as a list"),
        ('end = "after_eval"', '[hooks]\nafter = "x"', r"hooks\.after: .*at the top"),
        ('"before_run"', "false", "before: "),
    ],
)
def test_a_bad_stage_table_is_named_with_its_file_and_place(load, old, new, message):
    with pytest.raises(RuleError, match=f"rules.toml: {message}"):
        load(FILE.replace(old, new))


def test_a_file_says_what_the_code_does(load):
    registry = load(FILE)
    assert (dict(registry), registry.stages) == (dict(make()), STAGES)


def test_a_file_extends_stages_and_overrides_their_rules(load):
    load(FILE + '[hooks]\nbefore_eval = "forbidden"', "base.toml")
    registry = load(
        'extends = "base.toml"\nremove = ["optimizer", "before_run"]\n'
        'stages.val = {step = "eval_batch", end = []}\nstages.test.step = "probe"'
    )
    assert registry.stages == {
        "train": Stage("before_epoch", "batch", "after_epoch"),
        "val": Stage("before_eval", "eval_batch"),
        "test": Stage(step="probe"),
    }
    assert registry["before_eval"] == Rule.forbidden()
    assert not {"optimizer", "before_run", "after_eval"} & set(registry)


@pytest.mark.parametrize("kind", ["toml", "json"])
def test_printed_rules_load_again_and_fit_the_schema(load, tmp_path, capsys, kind):
    registry = load(FILE + 'ends_step = false\ntraining = false\n[hooks]\nmine = "epoch-only"')
    assert main(["rules", "--config", str(tmp_path / "rules.toml"), "--format", kind]) == 0
    text = capsys.readouterr().out
    again = load(text, f"again.{kind}")
    assert (dict(again), again.stages) == (dict(registry), registry.stages)
    if kind == "json":
        main(["schema"])
        schema = json.loads(capsys.readouterr().out)
        jsonschema.validate(json.loads(text), schema)
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate({"stages": {"train": {"steps": "a"}}}, schema)


def test_the_table_of_rules_shows_each_place(load, tmp_path, capsys):
    load(FILE)
    main(["rules", "batch", "--config", str(tmp_path / "rules.toml")])
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:]] == [
        ["batch", "train", "step", "default", "True", "default", "False"],
        ["batch", "val", "step,", "ends", "it", "default", "False", "default", "True"],
    ]
