import itertools

from lightning.pytorch.trainer.connectors.logger_connector.fx_validator import _FxValidator
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from hooklog import HookLogError, Registry, Validator
from tests.core.test_presets import FORGOTTEN, PAIRS


def outcome(function, refusal, *call):
    try:
        return tuple(function(*call))
    except refusal:
        return "refused"


def test_the_newest_preset_agrees_with_the_installed_lightning():
    validator = Validator(Registry.preset("lightning"))
    assert set(validator.registry) == set(_FxValidator.functions) | FORGOTTEN
    theirs = _FxValidator.check_logging_and_get_default_levels
    for hook, pair in itertools.product(_FxValidator.functions, PAIRS):
        wanted = outcome(theirs, MisconfigurationException, hook, *pair)
        assert outcome(validator.resolve, HookLogError, hook, *pair) == wanted, (hook, pair)
