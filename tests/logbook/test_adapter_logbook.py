"""What the kit's logbook offers an adapter, tried without a framework."""

import pytest

from hooklog import LogbookStateError, Registry, Stage
from hooklog.integration import AdapterLogbook

RULES = Registry.from_stages({"train": Stage(begin="begin", step="batch", end="end")})


def make():
    published, delivered = [], []
    book = AdapterLogbook(RULES, publish=published.append, sinks=[delivered.append])
    return book, published, delivered


def batch(book, value):
    with book.hook("batch"):
        book.log("x", value, on_epoch=True)


def end(book):
    with book.hook("end"):
        pass


def rows(records):
    return [(record.step, dict(record.values)) for record in records]


def test_repeated_steps_count_for_the_epoch_but_reach_no_sink():
    book, published, delivered = make()
    with book.without_sinks():
        batch(book, 1.0)
    batch(book, 3.0)
    end(book)
    assert rows(delivered) == [(1, {"x_step": 3}), (1, {"x_epoch": 2})]
    assert rows(published) == [(0, {"x_step": 1}), *rows(delivered)]


def test_a_trial_run_leaves_no_trace():
    book, _, delivered = make()
    monitor = book.monitor("x", stage="train")
    batch(book, 4.0)
    with pytest.raises(MemoryError), book.muted():
        batch(book, -100.0)
        end(book)
        raise MemoryError
    assert (book.step_number, book.epoch_number, monitor.best) == (0, 0, None)
    batch(book, 6.0)
    end(book)
    assert rows(delivered) == [(0, {"x_step": 4}), (1, {"x_step": 6}), (1, {"x_epoch": 5})]
    assert monitor.best == 5


@pytest.mark.parametrize("epoch_ended", [False, True])
def test_a_hook_that_a_resume_repeats_counts_only_its_new_keys(epoch_ended):
    first, (book, _, delivered) = make()[0], make()
    with first.hook("begin"):
        first.log("old", 3)
    if epoch_ended:
        end(first)
    book.load_state_dict(first.state_dict())
    with book.forget_repeats("begin"), book.hook("begin"):
        book.log_dict({"old": 7, "new": 7})
    end(book)
    assert delivered[-1].values == ({"new": 7} if epoch_ended else {"old": 3, "new": 7})


def test_pending_values_can_be_seen_and_are_still_delivered():
    book, _, delivered = make()
    batch(book, 1.0)
    with book.hook("batch"):
        book.log("x", 2.0, on_epoch=True)
        assert (book.pending("step"), book.pending("epoch")) == ({"x_step": 2}, {"x_epoch": 1.5})
    end(book)
    assert rows(delivered)[1:] == [(1, {"x_step": 2}), (1, {"x_epoch": 1.5})]


@pytest.mark.parametrize("sync", [False, True])
def test_a_portable_state_has_the_epoch_values_and_no_step_values(sync):
    book, _, _ = make()
    book.begin_epoch()
    book.log("x", 1.0, on_epoch=True, hook="batch")
    state = book.portable_state(sync=sync)
    book.close()
    resumed, _, delivered = make()
    resumed.load_state_dict(state)
    batch(resumed, 3.0)
    end(resumed)
    assert rows(delivered) == [(0, {"x_step": 3}), (0, {"x_epoch": 2})]


def test_a_damaged_state_is_not_merged():
    book, _, _ = make()
    with pytest.raises(LogbookStateError, match="damaged"):
        book.merge_states([book.state_dict(), {"format": 1}])


def test_a_window_that_is_kept_over_an_epochs_end_keeps_its_seconds(monkeypatch):
    records, now = [], [0.0]
    monkeypatch.setattr("hooklog._logbook.hold.clock.perf_counter", lambda: now[0])
    rules = Registry({"batch": "step-default"})
    book = AdapterLogbook(rules, publish=records.append, window=3)
    for _ in range(3):
        book.begin_epoch()
        for _ in range(2):
            now[0] += 1
            book.log("tokens", 10, reduce="rate", hook="batch")
            book.end_step()
        book.end_epoch(keep_step=True)
        with book.epoch("eval"):
            now[0] += 100
    assert [(record.step, record.values) for record in records] == [
        (2, {"tokens": 10}),
        (5, {"tokens": 10}),
    ]
