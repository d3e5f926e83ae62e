import copy
import enum

import pytest

from hooklog import Registry, Rule, RuleError, Validator


class Event(enum.Enum):
    NAMED = "on_named"
    NUMBERED = 7


def test_it_is_a_mapping_that_copies_its_source():
    source = {"a": Rule.epoch_only()}
    registry = Registry(source)
    source.clear()
    assert dict(registry) == {"a": Rule.epoch_only()}
    assert registry.get("b") is None


def test_an_enum_member_stands_for_its_string_value_or_else_its_name():
    registry = Registry({Event.NAMED: Rule.epoch_only(), Event.NUMBERED: Rule.step_default()})
    validator = Validator(registry)
    assert list(registry) == ["on_named", "NUMBERED"]
    assert Event.NAMED in registry
    assert validator.resolve(Event.NUMBERED) == (True, False)
    assert validator.can_log(Event.NAMED)
    assert Rule.forbidden(instead=Event.NAMED).instead == "on_named"
    with validator.hook(Event.NAMED):
        assert validator.current == "on_named"


@pytest.mark.parametrize(
    ("name", "rule", "hint"),
    [
        ("a", Rule.step_default(), "replace=True"),
        ("b", "epoch-onyl", "Did you mean `epoch-only`"),
        ("b", Rule.epoch_only, "not a shape.*or a Rule"),
        ("", Rule.epoch_only(), "non-empty"),
        (None, Rule.epoch_only(), "non-empty"),
    ],
)
def test_a_failed_registration_changes_nothing(name, rule, hint):
    registry = Registry({"a": Rule.epoch_only()})
    with pytest.raises(RuleError, match=hint):
        registry.register(name, rule)
    assert dict(registry) == {"a": Rule.epoch_only()}
    assert Validator(registry).resolve("a") == (False, True)


def test_a_presets_name_is_not_taken_for_rules():
    with pytest.raises(RuleError, match=r"Registry\.preset"):
        Registry("lightning")


def test_a_later_registration_reaches_an_existing_validator():
    registry = Registry()
    validator = Validator(registry)
    registry.register("a", Rule.epoch_only())
    assert validator.resolve("a") == (False, True)
    registry.register("a", Rule.forbidden(), replace=True)
    assert not validator.can_log("a")


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, Registry])
def test_a_copy_is_independent(clone):
    registry = Registry({"a": Rule.epoch_only()})
    clone(registry).register("b", Rule.epoch_only())
    assert not Validator(registry).can_log("b")
