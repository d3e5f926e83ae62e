import asyncio
import copy
import functools
import inspect
import pickle
from dataclasses import dataclass

import pytest

from hooklog import (
    HookLogWarning,
    LoggingForbiddenError,
    NoActiveHookError,
    Registry,
    Rule,
    RuleError,
    guard,
)

REGISTRY = Registry.preset("lightning")


@guard(REGISTRY)
class Trainer:
    def __init__(self, size=1):
        self.size = size

    def log(self, name, value, on_step=None, on_epoch=None, *, note=""):
        return on_step, on_epoch

    def training_step(self, *args, **options):
        """One batch."""
        return self.log("loss", 1.0, *args, **options)


@pytest.mark.parametrize(
    ("args", "options", "levels"),
    [
        ((), {}, (True, False)),
        ((), {"on_epoch": 1}, (True, True)),
        ((None,), {"on_epoch": True}, (True, True)),
        ((False, True), {"note": "x"}, (False, True)),
        ((None, None), {}, (True, False)),
    ],
)
def test_log_receives_resolved_levels_however_they_were_passed(args, options, levels):
    assert Trainer().training_step(*args, **options) == levels


def test_subclasses_their_mixins_and_super_are_covered():
    class Mixin:
        def test_step(self):
            return self.validator.current

    class Child(Mixin, Trainer):
        def training_step(self):
            return super().training_step(on_epoch=True), self.validator.current

        def on_train_end(self):
            self.log("best", 1.0)

    child = Child()
    assert child.test_step() == "test_step"
    assert child.training_step() == ((True, True), "training_step")
    with pytest.raises(LoggingForbiddenError):
        child.on_train_end()
    with pytest.raises(NoActiveHookError):
        child.log("x", 1.0)


def test_an_inherited_hook_keeps_the_method_resolution_order():
    class Base:
        def log(self, name, value, **options): ...

        def test_step(self):
            return ["base"]

    class Side(Base):
        def test_step(self):
            return [self.validator.current, *super().test_step()]

    class Both(guard(REGISTRY)(type("Guarded", (Base,), {})), Side): ...

    assert Both().test_step() == ["test_step", "base"]


def test_an_override_that_copies_the_parents_attributes_is_still_guarded():
    class Child(Trainer):
        @functools.wraps(Trainer.training_step)
        def training_step(self):
            return self.validator.current

    assert Child().training_step() == "training_step"


def test_an_override_of_log_may_pass_its_arguments_on():
    class Child(Trainer):
        def log(self, *args, **options):
            return super().log(*args, **options)

    assert Child().training_step(False, True) == (False, True)


def test_a_hook_registered_later_takes_effect():
    registry = Registry()

    @guard(registry, log="record")
    class Base:
        def record(self, **options):
            return options

    class Child(Base):
        def on_rollout_end(self):
            return self.record()

    child = Child()
    registry.register("on_rollout_end", Rule.epoch_only())
    assert child.on_rollout_end() == {"on_step": False, "on_epoch": True}


def test_generators_and_coroutines_are_in_their_hook_only_while_they_run():
    class Child(Trainer):
        def test_step(self):
            yield self.validator.current
            yield self.validator.current

        async def validation_step(self):
            await asyncio.sleep(0)
            return self.log("x", 1.0)

    child = Child()
    assert [(inside, child.validator.current) for inside in child.test_step()] == [
        ("test_step", None)
    ] * 2
    assert inspect.iscoroutinefunction(child.validation_step)
    assert asyncio.run(child.validation_step()) == (False, True)


def test_signatures_and_the_classs_own_subclass_hook_are_kept():
    @guard(REGISTRY)
    @dataclass(frozen=True)
    class Base:
        size: int

        def __init_subclass__(cls, tag):
            cls.tag = tag

        def log(self, on_step=None, on_epoch=None): ...

    class Child(Base, tag="x"): ...

    assert (Child.tag, Child(3).size) == ("x", 3)
    assert str(inspect.signature(Trainer)) == "(size=1)"
    assert "on_step=None, on_epoch=None, *, note=''" in str(inspect.signature(Trainer.log))
    assert inspect.getfullargspec(Trainer().log).args[1:3] == ["name", "value"]
    assert Trainer.training_step.__doc__ == "One batch."


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_each_instance_and_copy_has_its_own_validator(clone):
    first = Trainer(2)
    second = clone(first)
    with first.validator.hook("setup"):
        assert second.validator.current is Trainer().validator.current is None
    assert (second.size, second.training_step()) == (2, (True, False))


def test_warn_mode_points_once_at_the_users_line():
    @guard(REGISTRY, on_violation="warn")
    class Base:
        def log(self, on_step=None, on_epoch=None):
            return on_step, on_epoch

    class Child(Base):
        def log(self, on_step=None, on_epoch=None):
            return super().log(on_step, on_epoch)

        def on_train_end(self):
            return self.log(), inspect.currentframe().f_lineno

    with pytest.warns(HookLogWarning) as seen:
        levels, line = Child().on_train_end()
    assert levels == (False, False)
    assert [(warning.filename, warning.lineno) for warning in seen] == [(__file__, line)]


@pytest.mark.parametrize(
    ("body", "hint"),
    [
        ({}, "log=..."),
        ({"log": lambda self, name: None}, "on_step=None"),
        ({"log": Trainer.log, "__slots__": ()}, "__slots__"),
        ({"log": Trainer.log, "validator": None}, "Rename"),
    ],
)
def test_a_class_that_cannot_be_guarded_is_refused(body, hint):
    with pytest.raises(RuleError, match=hint):
        guard(REGISTRY)(type("Mine", (), body))


def test_another_kind_of_validator_is_not_silently_taken():
    with pytest.raises(RuleError, match="Rename"):
        Trainer().validator = object()
