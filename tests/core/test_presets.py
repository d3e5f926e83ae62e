import itertools
import json
from pathlib import Path

import pytest

from hooklog import (
    LevelNotAllowedError,
    LoggingForbiddenError,
    Registry,
    Rule,
    RuleError,
    Validator,
)
from hooklog._core.rule_files.chain import preset_names

TABLES = {
    path.stem: json.loads(path.read_text())["hooks"]
    for path in Path(__file__).with_name("lightning-tables").glob("*.json")
}
PAIRS = list(itertools.product([None, False, True], repeat=2))
FORGOTTEN = {"predict_dataloader", "on_predict_model_eval"}


def verdict_of_table(row, on_step, on_epoch):
    if row is None:
        return "forbidden"
    levels = []
    for option, given in (("on_step", on_step), ("on_epoch", on_epoch)):
        levels.append(row[f"default_{option}"] if given is None else given)
        if levels[-1] not in row[f"allowed_{option}"]:
            return option
    return tuple(levels)


def verdict_of_validator(validator, *call):
    try:
        return validator.resolve(*call)
    except LoggingForbiddenError:
        return "forbidden"
    except LevelNotAllowedError as error:
        return error.option


def test_every_preset_hook_and_pair_gives_its_tables_verdict():
    count = 0
    for name, table in TABLES.items():
        validator = Validator(Registry.preset(name))
        for (hook, row), pair in itertools.product(table.items(), PAIRS):
            wanted = verdict_of_table(row, *pair)
            assert verdict_of_validator(validator, hook, *pair) == wanted, (name, hook, pair)
            count += 1
    assert count == 8046


@pytest.mark.parametrize("name", sorted(TABLES))
def test_a_preset_adds_only_the_two_hooks_that_lightning_2_forgot(name):
    registry = Registry.preset(name)
    added = FORGOTTEN if name.startswith("lightning-2") else set()
    assert set(registry) == set(TABLES[name]) | added
    assert not any(Validator(registry).can_log(hook) for hook in added)


@pytest.mark.parametrize("name", preset_names())
def test_each_forbidden_hook_has_a_reason_and_any_instead_may_log(name):
    validator = Validator(Registry.preset(name))
    for hook, rule in validator.registry.items():
        assert validator.can_log(hook) or rule.reason, hook
        assert rule.instead is None or validator.can_log(rule.instead), hook


def test_lightning_is_the_newest():
    assert Registry.preset("lightning") == Registry.preset(max(TABLES))


def test_each_call_gives_a_fresh_copy():
    Registry.preset("lightning").register("mine", Rule.epoch_only())
    assert "mine" not in Registry.preset("lightning")


def test_a_name_is_read_in_any_case_and_with_underscores():
    assert Registry.preset("Lightning_1.6_DEV") == Registry.preset("lightning-1.6-dev")


@pytest.mark.parametrize("name", ["lightning-2.60", "../presets/lightning", "", None])
def test_an_unknown_preset_lists_the_known_ones(name):
    with pytest.raises(RuleError, match=r"no preset.*lightning-2\.6"):
        Registry.preset(name)
