import pytest

from hooklog import HookLogWarning, Registry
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


def test_several_patterns():
    with pytest.raises(AssertionError, match=r"export_step, Child\.on_rollout_end"):
        assert_covers(Registry.preset("lightning"), Child, pattern=("on_*", "*_step"))


def test_it_warns_if_nothing_matches():
    with pytest.warns(HookLogWarning, match="nothing was checked"):
        assert_covers(Registry(), Child, pattern="before_*")
