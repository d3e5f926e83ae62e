import inspect
import math
import pickle

import numpy as np
import pytest

from hooklog import (
    HookLogWarning,
    InvalidLogError,
    KeyConflictError,
    LevelNotAllowedError,
    Logbook,
    LogbookStateError,
    LoggingForbiddenError,
    Registry,
    UnknownHookError,
    Validator,
)

NOT_NUMBERS = [
    "1.0",
    b"1",
    None,
    [1.0],
    {"a": 1},
    1j,
    10**400,
    np.ones(2),
    np.ones(0),
    np.array("1"),
]
# Each follows a sound log("x", 1.0, on_epoch=True) in training_step.
BAD_CALLS = [
    ("", {}, InvalidLogError, "non-empty string"),
    (None, {}, InvalidLogError, "non-empty string"),
    (["x"], {}, InvalidLogError, "non-empty string"),
    ("x", {"weight": -1}, InvalidLogError, "weight is -1"),
    ("x", {"weight": math.nan}, InvalidLogError, "weight is nan"),
    ("x", {"weight": math.inf}, InvalidLogError, "weight is inf"),
    ("x", {"weight": 10**400}, InvalidLogError, "too large"),
    ("x", {"weight": "2"}, InvalidLogError, "weight is '2'"),
    ("x", {"reduce": "meen"}, InvalidLogError, "Did you mean `mean`"),
    ("x", {"reduce": np.ones(2)}, InvalidLogError, "Pass one of mean"),
    ("y", {"on_step": False, "on_epoch": None}, InvalidLogError, "both False"),
    ("x", {"reduce": "sum"}, KeyConflictError, "two values of reduce"),
    ("x", {"on_epoch": False}, KeyConflictError, "two values of on_epoch"),
    ("x", {"hook": "backward"}, KeyConflictError, "two hooks"),
    ("x_step", {"on_epoch": False}, KeyConflictError, "also what `x` becomes"),
    ("x_epoch", {"on_epoch": False}, KeyConflictError, "also what `x` becomes"),
    ("x", {"hook": "on_train_end"}, LoggingForbiddenError, "already been written"),
    ("x", {"hook": "on_nothing"}, UnknownHookError, "no rule"),
]


@pytest.fixture
def lenient(records):
    book = Logbook(Registry.preset("lightning"), sinks=[records.append], on_violation="warn")
    with book.hook("training_step"):
        yield book


@pytest.mark.parametrize(("name", "options", "kind", "message"), BAD_CALLS)
def test_a_bad_call_raises_and_changes_nothing(book, name, options, kind, message):
    book.log("x", 1.0, on_epoch=True)
    before = book.state_dict()
    with pytest.raises(kind, match=message) as caught:
        book.log(name, 5.0, **{"on_epoch": True, **options})
    assert book.state_dict() == before
    assert vars(pickle.loads(pickle.dumps(caught.value))) == vars(caught.value)


@pytest.mark.parametrize(("name", "options", "kind", "message"), BAD_CALLS)
def test_in_warn_mode_the_refused_number_lands_in_the_summary(
    lenient, records, name, options, kind, message
):
    lenient.log("x", 1.0, on_epoch=True)
    with pytest.warns(HookLogWarning, match=message) as seen:
        for value in (4.0, 5.0):
            lenient.log(name, value, **{"on_epoch": True, **options})
    lenient.close()
    assert [warning.filename for warning in seen] == [__file__]
    assert [(r.level, *r.values.values()) for r in records] == [
        ("summary", 4),
        ("summary", 5),
        ("step", 1),
        ("epoch", 1),
    ]
    assert lenient.read("x_step").value == 1


@pytest.mark.parametrize("value", NOT_NUMBERS, ids=lambda value: repr(value)[:20])
def test_what_is_not_one_number_is_refused(book, lenient, records, value):
    book.log("x", 1.0)
    for call in (book.log, book.summary):
        with pytest.raises(InvalidLogError, match="not one real number"):
            call("x", value)
    with pytest.warns(HookLogWarning, match="Nothing is logged"):
        lenient.log("x", value)
    lenient.close()
    assert records == []


def test_log_dict_with_one_bad_value_logs_nothing(book, records):
    with pytest.raises(InvalidLogError, match="`bad`"):
        book.log_dict({"good": 1.0, "bad": "text"})
    book.log("good", 2.0, reduce="sum")
    book.close()
    assert [record.values for record in records] == [{"good": 2.0}]


def test_a_forked_name_is_refused_beside_an_earlier_plain_one(book):
    book.log("x_step", 1.0)
    with pytest.raises(KeyConflictError, match="`x_step`"):
        book.log("x", 1.0, on_epoch=True)


def test_a_conflict_names_the_option_and_both_places_across_epochs(book):
    line = inspect.currentframe().f_lineno
    with book.epoch():
        book.log("x", 1.0)
    with pytest.raises(KeyConflictError) as caught, book.epoch():
        book.log("x", 1.0, hook="backward")
    assert caught.value.option == "hook"
    assert f"`training_step` ({__file__}:{line + 2})" in str(caught.value)
    assert f"`backward` ({__file__}:{line + 4})" in str(caught.value)


def test_a_level_that_is_not_allowed_raises_or_gives_way(book, lenient):
    with pytest.raises(LevelNotAllowedError):
        book.log("x", 1.0, on_step=True, hook="on_train_epoch_end")
    with pytest.warns(HookLogWarning, match="logged with on_step=False, on_epoch=True"):
        lenient.log("x", 1.0, on_step=True, hook="on_train_epoch_end")
    lenient.flush()
    assert lenient.read("x").level == "epoch"


@pytest.mark.parametrize(
    ("method", "args"),
    [
        ("log", ("x", 2.0)),
        ("log_dict", ({"x": 2.0},)),
        ("summary", ("x", 2.0)),
        ("end_step", ()),
        ("begin_epoch", ()),
        ("end_epoch", ()),
        ("flush", ()),
    ],
)
def test_a_call_after_close(book, lenient, records, method, args):
    for each in (book, lenient):
        each.log("x", 1.0)
        each.close()
    with pytest.raises(LogbookStateError, match="closed"):
        getattr(book, method)(*args)
    with pytest.warns(HookLogWarning, match="closed"):
        getattr(lenient, method)(*args)
    assert [(r.level, r.values) for r in records[2:]] == [("summary", {"x": 2})] * bool(args)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda book: book.end_step(-1), "integer, 0 or more"),
        (lambda book: book.end_step(1.5), "integer, 0 or more"),
        (lambda book: book.end_epoch(), "No epoch is open"),
        (lambda book: book.begin_epoch(3), "stage must be a name"),
        (lambda book: book.log_dict([("x", 1)]), "not a list"),
        (lambda book: Logbook(book.validator, sinks=print), "list of callables"),
    ],
)
def test_other_misuse_is_explained(book, call, message):
    before = book.state_dict()
    with pytest.raises((InvalidLogError, LogbookStateError), match=message):
        call(book)
    assert book.state_dict() == before


def test_warn_mode_comes_from_the_argument_or_from_a_shared_validator():
    rules = Registry.preset("lightning")
    for book in (
        Logbook(Validator(rules), on_violation="warn"),
        Logbook(Validator(rules, on_violation="warn")),
    ):
        with pytest.warns(HookLogWarning, match="outside any hook"):
            book.log("x", 1.0)
        assert book.read("x").level == "summary"


def test_an_explicit_raise_wins_over_a_validator_that_warns():
    validator = Validator(Registry.preset("lightning"), on_violation="warn")
    with pytest.raises(LoggingForbiddenError):
        Logbook(validator, on_violation="raise").log("x", 1.0, hook="on_train_end")
    assert validator.on_violation == "warn"


@pytest.mark.parametrize(
    ("values", "options"), [({"b": "text"}, {}), ({}, {"weight": -1}), ({}, {"reduce": "max"})]
)
def test_a_repeated_log_dict_is_all_or_nothing_too(book, values, options):
    for value in (1.0, np.float32(3)):
        book.log_dict({"a": value, "b": value})
    with pytest.raises((InvalidLogError, KeyConflictError)):
        book.log_dict({"a": 100.0, "b": 100.0, **values}, **options)
    book.end_step()
    assert book.read("a").value == book.read("b").value == 2
