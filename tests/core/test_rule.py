import pytest

from hooklog import Rule

FIELDS = Rule.epoch_only().model_dump()


@pytest.mark.parametrize(
    ("rule", "steps", "epochs", "defaults"),
    [
        (Rule.step_default(), (False, True), (False, True), (True, False)),
        (Rule.epoch_default(), (False, True), (False, True), (False, True)),
        (Rule.epoch_only(), (False,), (True,), (False, True)),
        (Rule.forbidden(), (), (), (None, None)),
    ],
)
def test_the_four_shapes(rule, steps, epochs, defaults):
    assert (rule.allowed_on_step, rule.allowed_on_epoch) == (steps, epochs)
    assert rule.fill(None, None) == defaults


def test_fill_checks_nothing():
    assert Rule.epoch_only().fill(True, False) == (True, False)


@pytest.mark.parametrize(
    "change",
    [
        {"default_on_step": True},
        {"default_on_epoch": None},
        {"allowed_on_epoch": ()},
        {"allowed_on_step": ("false",)},
        {"reason": "it may log"},
        {"default": True},
    ],
)
def test_a_contradictory_rule_is_refused(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        Rule(**FIELDS | change)


def test_a_rule_is_a_frozen_value():
    rule = Rule(
        **FIELDS | {"allowed_on_step": [True, False, True], "allowed_on_epoch": [True, False]}
    )
    assert {rule} == {Rule.epoch_default()}
    with pytest.raises(ValueError, match="frozen"):
        rule.default_on_step = True
