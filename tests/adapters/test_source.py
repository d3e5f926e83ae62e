import functools
import math
import weakref

import pytest

from hooklog import Logbook, Registry
from hooklog.adapters._source import ANY, Source

book = Logbook(Registry())


def usage(root):
    return Source("keras", []).usage(root)


def helper():
    book.log("helped", 1)


class Base:
    def hook(self, logs):
        self.inner.write(logs)

    def unused(self):
        book.log("unused", 1)


class Inner:
    @staticmethod
    def write(values):
        values["inner"] = 1


class Derived(Base):
    def __init__(self):
        self.inner = Inner()
        self.actions = {"first": helper}

    def hook(self, logs):
        super().hook(logs)
        self.actions["first"]()


def aliased(logs):
    values = logs or {}
    values["aliased"] = 1


def keeps_its_own(self, logs):
    row = {}
    row["loss"] = math.log(logs["loss"])
    self.rows[0] = row
    self.tracker.log(row, step=1)


def test_calls_are_followed_through_bases_attributes_containers_and_globals():
    found = usage(Derived().hook)
    assert (found.logged, found.stored) == ({"helped"}, {"inner"})


def test_a_decorator_a_partial_and_an_alias_hide_nothing():
    assert usage(functools.partial(aliased, {})).stored == {"aliased"}
    assert usage(functools.cache(helper)).logged == {"helped"}


def test_a_callbacks_own_store_and_other_functions_named_log_are_not_writes():
    assert not usage(keeps_its_own).writes


@pytest.mark.parametrize(
    "root",
    [
        lambda name: book.log(name, 1),
        lambda name: book.log(f"val_{name}", 1),
        lambda *args: book.log(*args),
        lambda: book.log(name="x", value=1),
        lambda values: book.log_dict(values),
        lambda: map(book.log, "ab", [1, 2]),
        lambda name: getattr(book, name)("x", 1),
        functools.partial(book.log, "x"),
        eval("lambda: book.log('x', 1)"),
    ],
)
def test_a_name_that_the_source_does_not_spell_may_be_anything(root):
    assert ANY in usage(root).logged


def test_a_key_that_the_source_does_not_spell_may_be_anything():
    assert usage(lambda logs, more: logs.update(more)).stored == {ANY}


def test_a_reach_too_large_to_read_may_do_anything():
    chain = None
    for _ in range(5000):
        chain = [chain]
    assert usage(lambda: chain).stored == {ANY}


@pytest.mark.parametrize("statement", ["logs['a'] = 1", "logs |= more", "logs.update(more)"])
def test_code_without_a_source_is_judged_by_its_words(statement):
    exec(f"def writes(logs): {statement}\ndef reads(logs): print(logs['a'])", space := {})
    assert usage(space["writes"]).stored == {ANY}
    assert not usage(space["reads"]).writes


def test_reading_runs_no_code_of_the_objects_that_it_meets():
    class Touchy:
        __slots__ = ("__weakref__",)

        def __getattribute__(self, name):
            raise ZeroDivisionError

    touchy, gone = Touchy(), weakref.proxy(Touchy())
    assert usage(lambda: (touchy.x, gone.x, helper())).logged == {"helped"}
