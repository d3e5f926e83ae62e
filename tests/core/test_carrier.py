"""One resume for every framework, on a loop that can save in any hook."""

import json
import pickle

import pytest

from hooklog import HookLogWarning, Logbook, LogbookStateError, Registry, Stage
from hooklog.integration import AdapterLogbook, Carrier

RULES = Registry.from_stages(
    {
        "train": Stage(begin="begin", step=("forward", "stepped"), end="end"),
        "val": Stage(begin="val_begin", step="val_step", end="val_end"),
    }
)


def ignore(record):
    pass


class Run:
    def __init__(self, saved=None, **options):
        self.records = []
        self.book = AdapterLogbook(RULES, publish=ignore, sinks=[self.records.append], **options)
        self.carrier = Carrier(self.book)
        if saved is not None:
            self.notes = self.carrier.load(json.loads(json.dumps(saved)))

    def fire(self, hook, save=None, **values):
        """Log `values` and then, if `save` says what becomes of the step, return a state."""
        with self.book.hook(hook), self.carrier.counted_once(hook):
            for name, value in values.items():
                self.book.log(name, value, on_epoch=True, reduce="sum")
            return save and self.carrier.save(sync=True, step=save)

    def steps(self, *values):
        for value in values:
            self.carrier.mark()
            self.fire("forward", x=value)
            self.fire("stepped")
        return self

    def series(self, key):
        return [(it.step, it.values[key]) for it in self.records if key in it.values]


def begun(**options):
    run = Run(**options)
    run.fire("begin", started=1)
    return run


def resumed(saved, **options):
    run = Run(saved, **options)
    run.carrier.resume(repeated=["begin"])
    run.fire("begin", started=1)
    return run


def test_a_step_that_is_over_is_counted_and_not_delivered_again():
    first = begun().steps(1)
    first.fire("forward", x=2)
    second = resumed(first.fire("stepped", save="over")).steps(4)
    second.fire("end")
    assert first.series("x_step") + second.series("x_step") == [(0, 1), (1, 2), (2, 4)]
    assert second.series("x_epoch") == [(2, 7)]
    assert second.series("started") == [(2, 1)]


@pytest.mark.parametrize("before", [0, 1, 255, 300])
def test_a_batch_that_is_repeated_counts_once(before):
    first = begun().steps(*[1.0] * before)
    first.carrier.mark()
    saved = first.fire("forward", save="repeated", x=2.0)
    first.fire("stepped")
    second = resumed(saved).steps(2.0)
    for run in (first, second):
        run.fire("end")
        assert run.series("x_step")[-1] == (before, 2)
        assert run.series("x_epoch") == [(before, before + 2)]


@pytest.mark.parametrize("step", ["over", "repeated"])
@pytest.mark.parametrize("before", [0, 1, 2, 3])
def test_a_window_has_each_step_once(step, before):
    values = [1, 2, 4, 8, 16, 32]
    first = begun(window=3).steps(*values[:before])
    first.carrier.mark()
    saved = first.fire("forward", save=step, x=values[before])
    if step == "over":
        first.fire("stepped")
    second = resumed(saved, window=3).steps(*values[before + (step == "over") :])
    assert first.series("x_step") + second.series("x_step") == [(2, 7), (5, 56)]


def test_the_ranks_own_states_merge_with_the_first_ones_notes():
    runs = [begun().steps(value) for value in (1, 2)]
    states = [run.carrier.save(sync=False, notes={"rank": n}) for n, run in enumerate(runs)]
    run = Run(runs[0].book.merge_states(states))
    assert (run.notes, run.book.peek("x")) == ({"rank": 0}, 3)


def test_an_epoch_that_the_framework_never_ends_is_delivered_on_resuming():
    run = Run(begun().steps(1, 2).carrier.save(sync=True))
    assert run.carrier.is_loaded
    run.carrier.resume(epoch_is_over=True)
    assert not run.carrier.is_loaded
    run.fire("begin")
    run.steps(4).fire("end")
    epochs = [(it.epoch, it.values["x_epoch"]) for it in run.records if "x_epoch" in it.values]
    assert epochs == [(0, 3), (1, 4)]


def test_an_epoch_that_had_ended_is_not_counted_again():
    first = begun().steps(1)
    first.fire("end")
    run = Run(first.carrier.save(sync=True))
    run.carrier.resume(epoch_is_over=True)
    run.fire("begin")
    assert [it.epoch for it in run.steps(1).records] == [1]


def test_a_value_of_a_skipped_hook_is_told_of_once():
    run = Run(begun().steps(1).carrier.save(sync=True))
    run.carrier.resume(epoch_is_over=True, skipped=["end"])
    with pytest.warns(HookLogWarning, match="before `end` could log `a`") as warned:
        for _ in range(2):
            run.fire("begin")
            run.steps(1).fire("end", a=1, b=1)
    assert sum("could log" in str(it.message) for it in warned) == 1


def test_of_the_hook_that_saved_only_what_it_had_not_yet_logged_is_missing():
    first = begun()
    first.fire("stepped", early=1, late=1)
    saved = first.fire("stepped", save="over", early=1)
    second = resumed(saved)
    second.fire("stepped", early=1)
    with pytest.warns(HookLogWarning, match="before `stepped` could log `late_epoch`"):
        second.fire("end")


def test_a_part_of_an_evaluation_joins_no_other_and_feeds_no_monitor():
    first = begun().steps(1)
    first.fire("val_begin")
    second = Run(first.fire("val_step", save="open", loss=1))
    best = second.book.monitor("loss", stage="val")
    second.carrier.resume()
    assert second.carrier.dropped_stages == ["val"]
    second.fire("val_begin")
    second.fire("val_step", loss=5)
    second.fire("val_end")
    assert second.series("loss") == [(0, 5)]
    assert best.best == 5


def test_notes_come_back_and_a_plain_logbook_shares_the_format():
    saved = begun().steps(1).carrier.save(sync=False, notes={"offset": [3]})
    assert Run(saved).notes == {"offset": [3]}
    plain = Logbook(RULES)
    assert saved.keys() == plain.state_dict().keys()
    plain.load_state_dict(saved)
    assert plain.peek("x") == 1
    assert Run(plain.state_dict()).notes == {}


@pytest.mark.parametrize("extras", [1, {"notes": 1}, {"logged": [[]]}])
def test_a_damaged_state_is_refused(extras):
    saved = Run().carrier.save(sync=False)
    saved["readings"] = json.dumps(json.loads(saved["readings"]) | {"adapter": extras})
    with pytest.raises(LogbookStateError, match="damaged"):
        Run(saved)


def test_a_resumed_carrier_pickles():
    run = Run(begun().steps(1).carrier.save(sync=False))
    run.carrier.resume(skipped=["end"])
    assert pickle.loads(pickle.dumps(run)).book.peek("x") == 1


def test_a_repeated_batch_leaves_the_newest_earlier_value_as_the_last():
    run = begun()
    for value in range(300):  # so many that the older ones are folded
        run.book.log("x", value, on_step=False, on_epoch=True, reduce="last", hook="forward")
    run.carrier.mark()
    run.book.log("x", -1, on_step=False, on_epoch=True, reduce="last", hook="forward")
    assert Run(run.carrier.save(sync=False, step="repeated")).book.peek("x") == 299
