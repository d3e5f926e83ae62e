import pytest

from hooklog import Registry
from hooklog.testing import assert_covers


class Callback:
    on_gpu = False

    def on_train_start(self): ...
    def on_rollout_end(self): ...


class Child(Callback):
    def export_step(self): ...


def test_it_names_the_methods_without_a_rule_inherited_ones_too():
    with pytest.raises(AssertionError, match=r"no rule: Child\.on_rollout_end\.\n"):
        assert_covers(Registry.preset("lightning"), Child)


def test_the_pattern_chooses_the_methods():
    registry = Registry.preset("lightning")
    assert_covers(registry, Callback, Child, pattern="on_train_*")
    with pytest.raises(AssertionError, match="export_step"):
        assert_covers(registry, Callback, Child, pattern="*_step")


def test_it_does_not_pass_for_want_of_classes():
    with pytest.raises(TypeError, match="at least one class"):
        assert_covers(Registry())
