import copy
import inspect
import pickle
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hooklog import (
    HookLogError,
    HookLogWarning,
    LevelNotAllowedError,
    LoggingForbiddenError,
    NoActiveHookError,
    Registry,
    Rule,
    RuleError,
    UnknownHookError,
    Validator,
)


def make(**options):
    return Validator(Registry.preset("lightning"), **options)


@pytest.mark.parametrize("true", [1, 1.0, np.True_, np.array(True)])
def test_a_value_equal_to_a_bool_counts_as_that_bool(true):
    levels = make().resolve("training_step", 0, true)
    assert levels.on_step is False
    assert levels.on_epoch is True


@pytest.mark.parametrize("junk", ["false", "", 2, [], [True], np.ones(2), float("nan")])
def test_any_other_value_is_not_allowed(junk):
    with pytest.raises(LevelNotAllowedError, match="True, False or None") as caught:
        make().resolve("training_step", on_epoch=junk)
    assert caught.value.option == "on_epoch"


def test_a_forbidden_hook_says_why_and_where_instead():
    with pytest.raises(LoggingForbiddenError) as caught:
        make().resolve("on_train_end")
    assert str(caught.value) == (
        "log() is not allowed in `on_train_end`: the last epoch has already been written.\n"
        "Log it in `on_train_epoch_end` instead."
    )
    assert caught.value.__context__ is None


def test_on_step_is_checked_first():
    with pytest.raises(LevelNotAllowedError, match="Pass on_step=False") as caught:
        make().resolve("on_train_epoch_end", True, False)
    facts = {"hook": "on_train_epoch_end", "option": "on_step", "value": True, "allowed": (False,)}
    assert vars(caught.value) == facts


def test_an_unknown_hook_suggests_near_names_and_registering():
    with pytest.raises(UnknownHookError, match=r"(?s)`training_step`.*register\('trainig_step'"):
        make().resolve("trainig_step")
    assert issubclass(UnknownHookError, RuntimeError)


def test_a_message_does_not_carry_terminal_codes():
    validator = Validator(Registry({"a\x1b[2J": Rule.forbidden("b\x1b[2J", "c\x07")}))
    for hook in ("a\x1b[2J", "a\x1b[2K"):
        with pytest.raises(HookLogError) as caught:
            validator.resolve(hook)
        assert str(caught.value).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    "error",
    [
        UnknownHookError("a", ["ab"]),
        LoggingForbiddenError("a", "why", "b"),
        LevelNotAllowedError("a", "on_step", True, (False,)),
        NoActiveHookError(),
        RuleError("bad", "rules.toml", "hooks.a"),
    ],
)
def test_errors_survive_pickling(error):
    back = pickle.loads(pickle.dumps(error))
    assert (type(back), str(back), vars(back)) == (type(error), str(error), vars(error))


def test_hooks_nest_reenter_and_are_restored_after_an_exception():
    validator = make()
    scope = validator.hook("training_step")
    with scope:
        with pytest.raises(ZeroDivisionError), validator.hook("never registered"), scope:
            assert validator.resolve_current() == (True, False)
            raise ZeroDivisionError
        assert validator.current == "training_step"
    assert validator.current is None
    with pytest.raises(NoActiveHookError):
        validator.resolve_current()


def test_can_log():
    validator = make()
    answers = [validator.can_log(hook) for hook in ("test_step", "setup", "unknown", None)]
    assert answers == [True, False, False, False]
    with validator.hook("test_step"):
        assert validator.can_log()


def test_each_thread_has_its_own_current_hook():
    validator, hooks = make(), ["training_step", "test_step", "setup"]
    all_inside = threading.Barrier(len(hooks), timeout=30)

    def visit(hook):
        before = validator.current
        with validator.hook(hook):
            all_inside.wait()
            return before, validator.current

    with validator.hook("teardown"), ThreadPoolExecutor(len(hooks)) as pool:
        assert list(pool.map(visit, hooks)) == [(None, hook) for hook in hooks]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda v: pickle.loads(pickle.dumps(v))])
def test_a_copy_works_and_follows_its_own_registry(clone):
    validator = make()
    with validator.hook("training_step"):
        twin = clone(validator)
    twin.registry.register("mine", Rule.epoch_only())
    assert twin.current is None
    assert twin.resolve("mine") == (False, True)
    assert not validator.can_log("mine")


@pytest.mark.parametrize(
    ("call", "levels"),
    [
        (("on_train_epoch_end", True, False), (False, True)),
        (("training_step", "no", True), (True, True)),
        (("on_train_end", True), (False, False)),
        (("unknown",), (False, False)),
        ((None,), (False, False)),
    ],
)
def test_warn_mode_goes_on_with_what_is_allowed(call, levels):
    with pytest.warns(HookLogWarning) as seen:
        assert make(on_violation="warn").resolve(*call) == levels
    assert [warning.filename for warning in seen] == [__file__]


def test_warn_mode_warns_once_for_each_call_site_and_fault():
    validator = make(on_violation="warn", stacklevel=2)

    def log(hook, on_step=None):
        validator.resolve(hook, on_step)

    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        line = inspect.currentframe().f_lineno
        for turn in range(3):
            for hook in ("setup", "teardown"):
                log(hook)
            log("setup")
            log("training_step", turn + 2)
    assert [warning.lineno - line for warning in seen] == [3, 3, 4, 5]


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(RuleError, match="on_violation"):
        make(on_violation="ignore")
    with pytest.raises(RuleError, match=r"Registry\.preset"):
        Validator("lightning")
