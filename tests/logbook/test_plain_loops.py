"""What a loop with no hooks gets: windows, metric objects, derived values, peek and monitors."""

import json
import math

import pytest

from hooklog import (
    HookLogWarning,
    InvalidLogError,
    KeyConflictError,
    Logbook,
    LogbookStateError,
    UnknownKeyError,
)


class Median:
    def __init__(self):
        self.values = []

    def compute(self):
        return sorted(self.values)[len(self.values) // 2]

    def reset(self):
        self.values = []


@pytest.fixture
def book(records):
    return Logbook(sinks=[records.append])


def rows(records):
    return [(r.level, r.step, r.values) for r in records]


def validate(book, **values):
    with book.epoch("val"):
        book.log_dict(values)


def resumed(book, **options):
    new = Logbook(**options)
    new.load_state_dict(json.loads(json.dumps(book.state_dict(), allow_nan=False)))
    return new


def test_the_defaults_follow_the_open_stage(book, records):
    for _ in range(2):
        book.log("loss", 1)
        book.end_step()
        with book.epoch("val"):
            for loss in (1, 3):
                book.log("loss", loss)
                book.end_step()
    assert rows(records)[2:] == [("step", 1, {"loss": 1}), ("epoch", 1, {"loss": 2})]


def test_a_window_weighs_all_its_values_and_a_partial_one_leaves_with_its_epoch(records):
    with Logbook(sinks=[records.append], window=2) as book:
        with book.epoch():
            for step, (loss, tokens) in enumerate([(1, 3), (5, 1), (7, 1)]):
                book.log("loss", loss, weight=tokens)
                book.log("lr", step, reduce="last")
                book.end_step(10 * step)
                book.flush()
        book.log("loss", 9)
        book.end_step(30)
    assert rows(records) == [
        ("step", 10, {"loss": 2, "lr": 1}),
        ("step", 20, {"loss": 7, "lr": 2}),
        ("step", 30, {"loss": 9}),
    ]


def test_nanmean_leaves_out_nan_and_its_weight(book):
    for value, weight in [(1, 1), (math.nan, 50), (4, 2)] * 100:
        book.log("x", value, weight=weight, reduce="nanmean")
    book.end_step()
    assert book.read("x").value == 3


def test_integers_above_two_to_the_53_sum_exactly(book):
    for value in [2**60 + 1, -(2**60)] * 100:
        book.log("x", value, reduce="sum")
    book.end_step()
    assert book.read("x").value == 100


def test_a_metric_object_is_computed_when_its_epoch_value_is_due_and_reset(book, records):
    median = Median()
    for values in ([9, 1, 2], [5]):
        with book.epoch():
            for value in values:
                median.values.append(value)
                book.log("median", median)
                book.end_step()
            assert book.peek("median") == median.compute()
    assert rows(records) == [("epoch", 2, {"median": 2}), ("epoch", 3, {"median": 5})]


def test_a_metric_object_is_refused_where_it_would_give_a_wrong_value(book):
    median = Median()
    book.log("median", median)
    with pytest.raises(InvalidLogError, match="in use in stage `train`"), book.epoch("val"):
        book.log("median", median)
    with pytest.raises(InvalidLogError, match="only an epoch value"):
        book.log("other", Median(), on_step=True)
    with pytest.raises(InvalidLogError, match="another metric object"):
        book.log("median", Median())
    with pytest.raises(KeyConflictError, match="as a metric object and as a number"):
        book.log("median", 1.0)


def test_a_metric_that_fails_takes_no_other_value_with_it(book, records):
    with pytest.raises(IndexError):
        validate(book, median=Median(), error=1)
    assert rows(records) == [("epoch", 0, {"error": 1})]


def test_a_metric_that_is_not_logged_again_after_a_resume_is_warned_of(book):
    book.log("median", Median())
    with pytest.warns(HookLogWarning, match="`median` has no value"):
        resumed(book).flush()


def test_a_derived_value_comes_after_all_reducing_and_forks_as_its_keys_do(book, records):
    book.derive("ppl", math.exp, "loss")
    book.derive("bits", math.log2, "ppl")
    for loss in (1, 3):
        book.log("loss", loss, on_epoch=True)
        book.end_step()
    assert book.peek("ppl") == math.exp(2)
    book.flush()
    validate(book, loss=0)
    assert [record.values for record in records[1:]] == [
        {"loss_step": 3, "ppl_step": math.exp(3), "bits_step": math.log2(math.exp(3))},
        {"loss_epoch": 2, "ppl_epoch": math.exp(2), "bits_epoch": math.log2(math.exp(2))},
        {"loss": 0, "ppl": 1, "bits": 0},
    ]
    with book.epoch("val"), pytest.raises(LogbookStateError, match="newer epoch values"):
        book.log("loss", 5)
        book.read("ppl")


def test_a_derived_value_that_overflows_or_fails_loses_no_record(book, records):
    book.derive("ppl", math.exp, "loss")
    book.derive("broken", lambda error: error.upper(), "error")
    with pytest.warns(HookLogWarning, match="`ppl` is inf"):
        validate(book, loss=1000)
    with pytest.raises(AttributeError):
        validate(book, error=1)
    assert [record.values for record in records] == [{"loss": 1000, "ppl": math.inf}, {"error": 1}]


def test_a_derived_value_or_a_monitor_that_a_slip_left_empty_is_warned_of(book):
    book.derive("ppl", math.exp, "los")
    book.monitor("loss", stage="validation")
    validate(book, loss=1)
    with pytest.warns(HookLogWarning) as seen:
        book.close()
    assert "Did you mean `loss`" in str(seen[0].message)
    assert "such as `val`" in str(seen[1].message)


def test_peek_gives_the_running_value_and_resets_nothing(records):
    book, seen = Logbook(sinks=[records.append], window=2), []
    for loss in (1, 3, 8):
        book.log("loss", loss, on_epoch=True)
        book.end_step()
        seen.append((book.peek("loss"), book.peek("loss_step")))
    assert seen == [(1, 1), (2, 2), (4, 8)]
    with book.epoch("val"):
        book.log("loss", 50)
        assert (book.peek("loss"), book.peek("loss", stage="train")) == (50, 4)
    book.close()
    assert [record.values for record in records[2:]] == [{"loss_step": 8}, {"loss_epoch": 4}]
    assert resumed(book).peek("loss") == 4
    with pytest.raises(UnknownKeyError, match="Did you mean `loss`"):
        book.peek("los")


@pytest.mark.filterwarnings("ignore:`error` is nan")
@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_a_monitor_tells_when_to_save_and_when_to_stop_also_through_a_resume(book, mode, sign):
    seen = []
    for error in (3, 4, 2, 2, math.nan):
        book = resumed(resumed(book))
        monitor = book.monitor("error", stage="val", mode=mode, patience=2)
        validate(book, error=sign * error)
        seen.append((sign * monitor.best, monitor.improved, monitor.should_stop))
    assert seen == [
        (3, True, False),
        (3, False, False),
        (2, True, False),
        (2, False, False),
        (2, False, True),
    ]


def test_an_epoch_without_the_monitored_key_is_an_error_after_its_delivery(book, records):
    book.monitor("eror", stage="val")
    with pytest.raises(UnknownKeyError, match=r"for its monitor\. Did you mean `error`"):
        validate(book, error=1)
    assert len(records) == 1


def test_an_epoch_that_an_exception_cuts_short_does_not_count_for_a_monitor(book):
    monitor = book.monitor("error", stage="val")
    validate(book, error=5)
    with pytest.raises(MemoryError), book.epoch("val"):
        book.log("error", 0)
        raise MemoryError
    assert (monitor.best, monitor.improved) == (5, False)


@pytest.mark.parametrize(
    ("call", "option"),
    [
        (lambda book: Logbook(window=0), "window"),
        (lambda book: Logbook(window=2.5), "window"),
        (lambda book: book.log("x", 1, sync="no"), "sync"),
        (lambda book: book.move_to(epoch=-1), "epoch"),
        (lambda book: book.begin_epoch(training="yes"), "training"),
        (lambda book: book.derive("ppl", math.exp), "keys"),
        (lambda book: book.derive("ppl", "loss", "x"), "function"),
        (lambda book: book.derive("loss", math.exp, "loss"), "name"),
        (lambda book: book.monitor("x", stage="val", mode="minimum"), "mode"),
        (lambda book: book.monitor("x", stage="val", patience=-1), "patience"),
    ],
)
def test_a_bad_argument_is_named(book, call, option):
    with pytest.raises(InvalidLogError) as caught:
        call(book)
    assert caught.value.option == option


@pytest.mark.parametrize(
    ("reduce", "wanted"),
    [("mean", 500), ("sum", 500_500), ("min", 0), ("max", 1000), ("last", 1000)],
)
def test_a_thousand_values_in_one_step_reduce_alike_at_both_levels(book, reduce, wanted):
    for value in range(1001):
        book.log("x", float(value), on_epoch=True, reduce=reduce)
        if value == 300:
            book.peek("x")
    book.close()
    assert book.read("x_step").value == book.read("x_epoch").value == wanted
