"""Ways in which users' code reaches `log`. Each takes a logbook and gives `log(value)`."""

import contextlib
import functools
import importlib.util
import sys
from collections import OrderedDict
from operator import methodcaller

import pytest

_LIBRARY = """
class Reporter:
    def __init__(self, book):
        self._book = book
    def report(self, value):
        self._emit(value)
    def _emit(self, value):
        self._book.log("score", value)

def report(value):
    book.log("score", value)
"""


def load(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def by_partial(book, folder):
    return functools.partial(book.log, "score")


def by_exec(book, folder):
    return eval("lambda value: book.log('score', value)", {"book": book})


def by_methodcaller(book, folder):
    make = functools.partial(methodcaller, "log", "score")
    return lambda value: make(value)(book)


def by_property(book, folder):
    class Helper:
        @property
        def emit(self):
            return lambda value: book.log("score", value)

    helper = Helper()
    return lambda value: helper.emit(value)


def by_slot(book, folder):
    class Helper:
        __slots__ = ("emit",)

    helper = Helper()
    helper.emit = lambda value: book.log("score", value)
    return lambda value: helper.emit(value)


def by_ordered_dict(book, folder):
    table = OrderedDict(emit=lambda value: book.log("score", value))
    return lambda value: table["emit"](value)


def by_context_manager(book, folder):
    class Timed(contextlib.AbstractContextManager):
        def __init__(self, value):
            self.value = value

        def __exit__(self, *_):
            book.log("score", self.value)

    def log(value):
        with Timed(value):
            pass

    return log


def by_constructor(book, folder):
    class Report:
        def __init__(self, value):
            book.log("score", value)

    return lambda value: Report(value)


def by_installed_object(book, folder):
    reporter = load(folder / "site-packages" / "library.py", _LIBRARY).Reporter(book)
    return lambda value: reporter.report(value)


def by_installed_function(book, folder):
    library = load(folder / "site-packages" / "library.py", _LIBRARY)
    library.book, report = book, library.report
    return lambda value: report(value)


def by_local_import(book, folder):
    sys.modules["reporting"] = load(folder / "reporting.py", _LIBRARY)
    sys.modules["reporting"].book = book

    def log(value):
        from reporting import report

        report(value)

    return log


@pytest.fixture(params=[way for name, way in list(vars().items()) if name.startswith("by_")])
def way(request, tmp_path):
    yield functools.partial(request.param, folder=tmp_path)
    sys.modules.pop("reporting", None)


def unseen(book):
    """A list this long counts as data, so reading the source does not find the call."""
    source = [lambda value: book.log("score", value)] * 1000
    return lambda value: source[0](value)
