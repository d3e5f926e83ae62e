"""A setting of a validator that is changed later takes full effect, or is refused."""

import copy
import pickle
from pathlib import Path

import pytest

from hooklog import (
    HookLogWarning,
    LevelNotAllowedError,
    Logbook,
    LoggingForbiddenError,
    Registry,
    RuleError,
    Stage,
    Validator,
    guard,
)

RULES = Registry({"batch": "step-default", "end": "forbidden"})
STAGES = {"train": Stage("epoch", "batch"), "val": Stage("evaluation", "batch")}


@guard(RULES)
class Trainer:
    def log(self, on_step=None, on_epoch=None):
        return on_step, on_epoch

    def batch(self):
        return self.log()

    def end(self):
        return self.log()

    def helper(self):
        return self.log()


def log(book, value=1.0):
    book.log("loss", value)


def log_dict(book, value=1.0):
    book.log_dict({"loss": value})


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("on_violation", "Raise", RuleError),
        ("on_violation", None, RuleError),
        ("registry", {"end": "epoch-only"}, RuleError),
        ("reporter", Validator(RULES, on_violation="warn").reporter, AttributeError),
    ],
)
def test_a_bad_setting_is_refused_and_changes_nothing(name, value, error):
    validator = Validator(RULES)
    with pytest.raises(error):
        setattr(validator, name, value)
    with pytest.raises(LoggingForbiddenError):
        validator.resolve("end")


def test_a_bad_stack_level_is_refused_before_the_first_warning():
    with pytest.raises(RuleError, match="stacklevel"):
        Validator(RULES, stacklevel="2")


def test_new_rules_hold_inside_an_open_hook_and_take_later_registrations():
    validator = Validator(RULES)
    with validator.hook("batch"):
        validator.registry = Registry({"batch": "epoch-default"})
        assert validator.resolve_current() == (False, True)
        validator.registry.register("batch", "forbidden", replace=True)
        assert not validator.can_log()
        with pytest.raises(LoggingForbiddenError):
            validator.resolve_current()


def test_new_rules_with_the_same_stages_keep_the_open_epoch():
    validator = Validator(Registry.from_stages(STAGES))
    with validator.hook("evaluation"):
        validator.registry = Registry.from_stages(STAGES)
    with validator.hook("batch"):
        assert validator.resolve_current() == (False, True)


@pytest.mark.parametrize("call", [log, log_dict])
def test_a_key_that_was_logged_before_does_not_escape_new_rules(call):
    records = []
    with Logbook(Validator(RULES), sinks=[records.append]) as book, book.hook("batch"):
        call(book, 1.0)
        call(book, 3.0)
        book.validator.registry = Registry({"batch": "forbidden"})
        with pytest.raises(LoggingForbiddenError):
            call(book, 100.0)
        book.end_step()
    assert [record.values for record in records] == [{"loss": 2.0}]


def test_a_level_that_was_allowed_before_does_not_either():
    with Logbook(RULES) as book:
        book.log("loss", 1.0, on_step=True, hook="batch")
        book.validator.registry = Registry({"batch": "epoch-only"})
        with pytest.raises(LevelNotAllowedError):
            book.log("loss", 1.0, on_step=True, hook="batch")


def test_other_stages_are_refused_until_the_logbook_is_closed():
    validator = Validator(RULES)
    with Logbook(validator), pytest.raises(RuleError, match="other stages"):
        validator.registry = Registry.from_stages(STAGES)
    assert validator.registry is RULES
    validator.registry = Registry.from_stages(STAGES)
    with validator.hook("batch", stage="val"):
        assert validator.resolve_current() == (False, True)


def test_a_new_mode_reaches_each_logbook_that_has_none_of_its_own():
    validator, records = Validator(RULES), []
    following = Logbook(validator, sinks=[records.append])
    strict = Logbook(validator, on_violation="raise")
    validator.on_violation = "warn"
    with pytest.warns(HookLogWarning, match="summary"):
        following.log("late", 2.0, hook="end")
    assert [(record.level, record.values) for record in records] == [("summary", {"late": 2.0})]
    with pytest.raises(LoggingForbiddenError):
        strict.log("late", 2.0, hook="end")
    validator.on_violation = "raise"
    with pytest.raises(LoggingForbiddenError):
        following.log("late", 2.0, hook="end")


def test_under_guard_a_setting_holds_for_that_instance_alone():
    changed, other = Trainer(), Trainer()
    changed.validator.registry = Registry({"batch": "epoch-only", "end": "forbidden"})
    changed.validator.on_violation = "warn"
    assert (changed.batch(), other.batch()) == ((False, True), (True, False))
    with pytest.warns(HookLogWarning):
        assert changed.end() == (False, False)
    with pytest.raises(LoggingForbiddenError):
        other.end()


@pytest.mark.parametrize("clone", [lambda trainer: trainer, copy.deepcopy])
def test_under_guard_rules_for_a_method_that_it_has_not_wrapped_are_refused(clone):
    trainer, more = clone(Trainer()), Registry({**RULES, "helper": "forbidden"})
    with pytest.raises(RuleError, match="`helper`"):
        trainer.validator.registry = more
    with pytest.raises(RuleError, match="`helper`"):
        trainer.validator = Validator(more)
    assert "helper" not in trainer.validator.registry


def test_under_guard_the_validator_may_be_replaced_until_a_logbook_shares_it():
    trainer = Trainer()
    trainer.validator = Validator(
        Registry({"batch": "epoch-only", "of_another_class": "forbidden"})
    )
    assert trainer.batch() == (False, True)
    with Logbook(trainer.validator), pytest.raises(RuleError, match="open logbook"):
        trainer.validator = Validator(RULES)


def test_a_validator_that_0_2_0_pickled_keeps_its_stages_and_its_mode():
    validator = pickle.loads(Path(__file__).with_name("validator-0.2.0.pickle").read_bytes())
    with validator.hook("batch", stage="val"):
        assert validator.resolve_current() == (False, True)
    with pytest.warns(HookLogWarning, match="too late"):
        assert validator.resolve("end") == (False, False)
