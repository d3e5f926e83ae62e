import copy
import enum
import math
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hooklog import (
    HookLogWarning,
    Logbook,
    LogbookStateError,
    Reading,
    Record,
    Registry,
    Rule,
    UnknownKeyError,
    Validator,
)

EPOCH = {"on_step": False, "on_epoch": True}


def values(records, level):
    return [record.values for record in records if record.level == level]


def test_a_key_at_both_levels_forks(book, records):
    with book.epoch():
        for value, weight in ((1.0, 3), (5.0, 1)):
            book.log("loss", value, on_epoch=True, weight=weight)
            book.end_step()
    assert records == [
        Record("step", "train", 0, 0, 0, {"loss_step": 1.0}),
        Record("step", "train", 1, 1, 0, {"loss_step": 5.0}),
        Record("epoch", "train", 1, 1, 0, {"loss_epoch": 2.0}),
    ]


@pytest.mark.parametrize(
    ("reduce", "wanted"), [("mean", 3.25), ("sum", 12), ("min", 1), ("max", 7), ("last", 4)]
)
def test_a_step_and_an_epoch_reduce_alike_and_weights_shape_only_the_mean(book, reduce, wanted):
    for value, weight in ((1, 2), (7, 1), (4, 1)):
        book.log("x", value, on_epoch=True, reduce=reduce, weight=weight)
    book.end_step()
    book.flush()
    assert book.read("x_step").value == book.read("x_epoch").value == wanted


@pytest.mark.parametrize(
    "value", [2, 2.0, np.float16(2), np.int64(2), np.array(2), np.array([[2.0]]), np.longdouble(2)]
)
def test_numbers_arrive_as_floats(book, records, value):
    book.log_dict({"x": value, "flag": np.True_}, weight=value)
    book.end_step()
    assert records[0].values == {"x": 2.0, "flag": 1.0}
    assert {type(number) for number in records[0].values.values()} == {float}


def test_changing_an_array_afterwards_changes_nothing(book):
    array = np.ones(1)
    book.log("x", array)
    array += 1
    book.end_step()
    assert book.read("x").value == 1


def test_a_step_value_logged_in_one_batch_of_four_gives_one_row(book, records):
    for batch in range(4):
        if batch == 1:
            book.log("x", 1.0)
        book.end_step()
    assert [(record.step, record.values) for record in records] == [(1, {"x": 1.0})]


def test_the_sum_of_two_to_the_24_and_ten_ones(book):
    for value in (2**24, *[1] * 10):
        book.log("x", np.float32(value), reduce="sum", **EPOCH)
    book.flush()
    assert book.read("x").value == 16777226


@pytest.mark.parametrize(
    ("entries", "wanted"),
    [
        ([(0.1, 3)], 0.1),
        ([(1e300, 1), (3.0, 1), (-1e300, 1)], 1.0),
        ([(1.7e308, 1e308), (1.7e308, 0.1)], 1.7e308),
        ([(5e-324, 5e-324)], 5e-324),
        ([(math.nan, 0), (2.0, 1)], 2.0),
    ],
)
def test_a_mean_is_exact_at_the_edges(book, entries, wanted):
    for value, weight in entries:
        book.log("x", value, weight=weight, **EPOCH)
    book.flush()
    assert book.read("x").value == wanted


@pytest.mark.parametrize(
    ("reduce", "logged", "wanted"),
    [
        ("mean", [1, math.inf], "inf"),
        ("mean", [math.inf, -math.inf], "nan"),
        ("sum", [-1e308, -1e308], "-inf"),
        ("min", [1, math.nan, 0], "nan"),
        ("max", [1, math.nan, 2], "nan"),
    ],
)
def test_nan_and_infinity_are_delivered_as_they_are(book, reduce, logged, wanted):
    for value in logged:
        book.log("x", value, reduce=reduce, **EPOCH)
    with pytest.warns(HookLogWarning, match=f"`x` is {wanted}"):
        book.flush()
    assert str(book.read("x").value) == wanted


def test_a_key_that_is_not_finite_warns_once_with_its_step(book, records):
    with pytest.warns(HookLogWarning, match="`loss_step` is nan at step 1") as seen, book.epoch():
        for value in (1, math.nan, math.inf):
            book.log("loss", value, on_epoch=True)
            book.end_step()
    assert [warning.filename for warning in seen] == [__file__]
    assert len(records) == 4


def test_a_mean_without_weight_is_nan_and_not_a_guess(book):
    book.log("x", 2.0, on_epoch=True, weight=0)
    book.end_step()
    with pytest.warns(HookLogWarning, match="`x_epoch` is nan"):
        book.flush()
    assert book.read("x_step").value == 2


def test_a_nested_validation_has_its_own_values_and_count(book, records):
    with book.epoch("train"):
        for step in range(2):
            book.log("x", step, **EPOCH)
            book.end_step(10 * step)
            with book.epoch("val"):
                book.log("x", 100 + step, on_epoch=True)
                book.end_step()
    assert records == [
        Record("step", "val", 0, 0, 0, {"x_step": 100}),
        Record("epoch", "val", 0, 0, 0, {"x_epoch": 100}),
        Record("step", "val", 10, 1, 0, {"x_step": 101}),
        Record("epoch", "val", 10, 1, 0, {"x_epoch": 101}),
        Record("epoch", "train", 10, 1, 0, {"x": 0.5}),
    ]


def test_the_values_of_an_unfinished_step_leave_with_their_epoch(book, records):
    with book.epoch():
        book.end_step()
        book.log("x", 1.0)
    assert records == [Record("step", "train", 1, 1, 0, {"x": 1.0})]


def test_an_exception_delivers_all_that_is_pending(book, records):
    with pytest.raises(ZeroDivisionError), book:
        book.begin_epoch()
        book.log("x", 1.0, on_epoch=True)
        with book.epoch("val"):
            book.log("x", 2.0, **EPOCH)
            raise ZeroDivisionError
    book.close()
    assert [record.values for record in records] == [{"x": 2}, {"x_step": 1}, {"x_epoch": 1}]


def test_a_summary_is_legal_anywhere_and_the_last_one_stands(book, records):
    with book.hook("on_train_end"):
        book.summary("best", 1)
        with book.epoch("test"):
            book.summary("best", 2)
    assert values(records, "summary") == [{"best": 1}, {"best": 2}]
    assert book.read("best") == Reading(2.0, "summary", "test", 0, 0)


def test_read_suggests_near_keys(book):
    book.log("loss", 1.0, on_epoch=True)
    book.end_step()
    with pytest.raises(UnknownKeyError, match="Did you mean `loss_step`") as caught:
        book.read("loss")
    assert pickle.loads(pickle.dumps(caught.value)).near == ("loss_step",)


def test_read_refuses_a_stale_value(book):
    book.log("x", 1.0, **EPOCH)
    book.flush()
    book.log("x", 2.0, **EPOCH)
    with pytest.raises(LogbookStateError, match="stale_ok"):
        book.read("x")
    assert book.read("x", stale_ok=True).value == 1


def test_read_refuses_a_key_of_two_stages_from_the_first_call_on(book):
    book.log("x", 1.0)
    book.end_step()
    with book.epoch("val"):
        book.log("x", 2.0, **EPOCH)
        with pytest.raises(LogbookStateError, match="stage='train' or stage='val'"):
            book.read("x")
    assert [book.read("x", stage=stage).value for stage in ("train", "val")] == [1, 2]
    with pytest.raises(UnknownKeyError, match="in stage `test`"):
        book.read("x", stage="test")


def test_a_failing_sink_keeps_nothing_from_the_others_and_is_heard(records):
    def full(record):
        record.values.clear()
        raise OSError(f"disk full at {record.level}")

    book = Logbook(Registry.preset("lightning"), sinks=[full, records.append], on_violation="warn")
    with pytest.raises(OSError, match="at step") as caught, book.epoch():
        book.log("x", 1.0, on_epoch=True, hook="training_step")
    book.close()
    assert "at epoch" in str(caught.value.__context__)
    assert [record.values for record in records] == [{"x_step": 1}, {"x_epoch": 1}]


def test_a_shared_validator_shares_its_hook_and_its_later_rules():
    validator = Validator(Registry({"a": Rule.step_default()}))
    book = Logbook(validator)
    with validator.hook("a"):
        book.log("x", 1.0)
        validator.registry.register("a", Rule.forbidden("closed now"), replace=True)
        with pytest.raises(Exception, match="closed now"):
            book.log("x", 1.0)
    assert book.validator is validator


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda b: pickle.loads(pickle.dumps(b))])
def test_a_copy_goes_on_by_itself(book, clone):
    book.log("x", 1.0)
    twin = clone(book)
    twin.log("x", 3.0, hook="training_step")
    book.end_step()
    twin.end_step()
    assert (book.read("x").value, twin.read("x").value) == (1, 2)


@pytest.mark.filterwarnings("ignore:No step of stage")  # a thread may end its first step late
def test_threads_lose_nothing(book, records):
    def work(_):
        for _ in range(1500):
            book.log("n", 1.0, reduce="sum", hook="training_step")
        book.end_step()

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert sum(record.values["n"] for record in records) == 6000


def test_memory_does_not_grow_with_the_steps():
    book = Logbook(Registry.preset("lightning"))
    tracemalloc.start()
    try:
        for step in range(3000):
            book.log("x", step / 7, on_epoch=True, hook="training_step")
            book.end_step()
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held < 50_000


def test_names_and_stages_may_be_any_kind_of_string(book, records):
    class Name(str, enum.Enum):
        LOSS, VAL, SUM = "loss", "val", "sum"

    with book.epoch(Name.VAL):
        for _ in range(2):
            book.log(Name.LOSS, 1, on_epoch=True, reduce=Name.SUM, hook=np.str_("backward"))
        book.summary(np.str_("best"), 1)
        assert "Name." not in repr(book.state_dict()) and "np." not in repr(book.state_dict())
    assert repr([(r.stage, *r.values) for r in records[1:]]) == repr(
        [("val", "loss_step"), ("val", "loss_epoch")]
    )


def test_a_masked_value_is_nan_and_not_zero(book):
    with pytest.warns(HookLogWarning, match="`x` is nan"):
        book.summary("x", np.ma.masked_invalid([np.nan]).mean())
