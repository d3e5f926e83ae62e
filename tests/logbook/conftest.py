import pytest

from hooklog import Logbook, Registry


@pytest.fixture
def records():
    return []


@pytest.fixture
def book(records):
    """A logbook that is inside `training_step`."""
    book = Logbook(Registry.preset("lightning"), sinks=[records.append])
    with book.hook("training_step"):
        yield book
