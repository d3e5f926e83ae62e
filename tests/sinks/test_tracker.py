import pytest

from hooklog import HookLogWarning, Record
from hooklog.sinks import TrackerSink


@pytest.fixture
def calls():
    return []


@pytest.fixture
def sink(calls):
    return TrackerSink(lambda values, step: calls.append((step, *values)))


def test_no_two_series_share_a_name(sink, calls):
    for _ in range(2):
        sink(Record("epoch", "train", 0, 0, 0, {"loss": 1, "val/odd": 1}))
        sink(Record("epoch", "val", 0, 0, 0, {"loss": 1, "val/top": 1, "val_low": 1, "odd": 1}))
        sink(Record("summary", "val", 0, 0, 0, {"best": 1, "loss": 1}))
    assert calls == 2 * [
        (0, "loss", "val/odd"),
        (0, "val/loss", "val/top", "val_low", "val/val/odd"),
        (0, "best", "summary/loss"),
    ]


def test_the_step_never_goes_backwards(sink, calls):
    with pytest.warns(HookLogWarning, match="went back from 5 to 2") as seen:
        for step in (5, 2, 3, 6):
            sink(Record("step", "train", step, 0, 0, {"x": 1}))
    assert [step for step, _ in calls] == [5, 5, 5, 6]
    assert len(seen) == 1


def test_a_second_value_at_one_step_is_warned_of_once(sink, calls):
    with pytest.warns(HookLogWarning, match="`val/x` has a second value at step 4") as seen:
        for batch in range(3):
            sink(Record("step", "val", 4, batch, 0, {"x": batch}))
    assert (len(seen), len(calls)) == (1, 3)


def test_a_summary_may_be_replaced(sink, calls):
    for best in (1, 2):
        sink(Record("summary", "train", 4, 0, 0, {"best": best}))
    assert calls == [(4, "best"), (4, "best")]
