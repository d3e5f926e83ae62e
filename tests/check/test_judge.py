"""The judge of monitors, on plain facts."""

import pickle
from dataclasses import replace

import pytest

from hooklog._core.monitors import Logged, Moment, Obstacle, Watch, judge_monitor

STOP = Watch("Stop", "loss", "min")
OF_VALIDATION = replace(STOP, stage="val", level="epoch")
HIDDEN = Obstacle("which goes elsewhere", "Send it here.")


def said(watch, *logged, **options):
    verdict = judge_monitor(watch, logged, **options)
    return [(fault.code, fault.certain, str(fault)) for fault in verdict.faults]


@pytest.mark.parametrize(
    ("watch", "logged", "words"),
    [
        (STOP, Logged("los"), "which nothing logs where a monitor can see it. Did you mean `los`?"),
        (STOP, Logged("accuracy"), "The keys are accuracy."),
        (STOP, Logged("loss", obstacle=HIDDEN), "which goes elsewhere.\nSend it here."),
        (OF_VALIDATION, Logged("loss", "train", source="step"), "step logs in stage `train`"),
        (OF_VALIDATION, Logged("loss", "val", "step"), "for each step only"),
        (OF_VALIDATION, Logged("loss_epoch", "val", "epoch"), "its key here is `loss_epoch`"),
        (replace(STOP, level="step"), Logged("loss", level="epoch"), "for each epoch only"),
        (
            replace(STOP, due=(1, Moment.EPOCH)),
            Logged("loss", comes=(2, Moment.VALIDATION)),
            "before the first validation",
        ),
        (
            replace(STOP, due=(1, Moment.VALIDATION)),
            Logged("loss", comes=(1, Moment.EPOCH)),
            "when a training epoch ends",
        ),
    ],
)
def test_a_key_that_does_not_arrive_is_certain_if_the_monitor_is_strict(watch, logged, words):
    ((code, certain, text),) = said(watch, logged)
    assert (code, certain, words in text) == ("HL006", True, True)
    assert said(replace(watch, strict=False), logged) == [(code, False, text)]
    assert judge_monitor(watch, [logged]).fed_by is None


def test_one_way_in_which_the_key_arrives_is_enough():
    good = Logged("loss", "val", "epoch", comes=(1, Moment.VALIDATION))
    logged = [Logged("loss", "train"), Logged("loss", obstacle=HIDDEN), good]
    assert judge_monitor(replace(OF_VALIDATION, due=(1, Moment.EPOCH)), logged) == (good, [])


def test_the_way_that_comes_nearest_names_the_cause():
    ((_, _, text),) = said(OF_VALIDATION, Logged("loss", "train"), Logged("loss", "val", "step"))
    assert "for each step only" in text


def test_a_key_that_would_not_arrive_either_is_not_suggested():
    ((_, _, text),) = said(OF_VALIDATION, Logged("los", "train"))
    assert "`los`" not in text


def test_the_caller_words_an_absence():
    absent = Obstacle("which was not seen", "Wait.", certain=False)
    text = "Stop monitors `loss`, which was not seen.\nWait."
    assert said(STOP, absent=absent) == [("HL006", False, text)]


def test_an_epochs_decision_on_a_step_value_is_a_warning():
    watch, step = replace(STOP, each_epoch=True), Logged("loss", level="step")
    assert [it[:2] for it in said(watch, step)] == [("HL007", False)]
    assert said(watch, step, Logged("loss", level="epoch")) == []


def test_a_key_that_is_logged_only_under_a_condition_is_a_warning():
    sometimes = Logged("loss", source="Net.step", conditional=True)
    ((code, certain, text),) = said(STOP, sometimes)
    assert (code, certain) == ("HL006", False)
    assert "Net.step logs only under a condition" in text
    assert said(STOP, sometimes, Logged("loss")) == []
    assert said(replace(STOP, strict=False), sometimes) == []


def test_opposite_modes_are_one_warning_at_the_later_monitor():
    best = Watch("Best", "loss", "max")
    assert said(STOP, Logged("loss"), others=[STOP, best]) == []
    ((code, certain, text),) = said(best, Logged("loss"), others=[STOP, best])
    assert (code, certain) == ("HL013", False)
    assert "with mode='max', and Stop with mode='min'" in text


@pytest.mark.parametrize(
    "change", [{"mode": "min"}, {"mode": "auto"}, {"mode": None}, {"key": "acc"}, {"stage": "val"}]
)
def test_other_pairs_of_monitors_are_sound(change):
    other = replace(Watch("Best", "loss", "max"), **change)
    assert said(STOP, Logged("loss"), others=[other]) == []


def test_a_fault_is_harmless_text_and_survives_pickling():
    (fault,) = judge_monitor(
        Watch("Stop", "a\x1bb", level="epoch"), [Logged("a\x1bb_epoch")]
    ).faults
    copy = pickle.loads(pickle.dumps(fault))
    assert (str(copy), copy.code, copy.key) == (str(fault), "HL006", "a\x1bb")
    assert "\x1b" not in str(fault)
