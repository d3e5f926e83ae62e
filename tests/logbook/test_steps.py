"""The plain loop: `steps`, its times and its bar, rates, `results` and monitors."""

import contextlib
import io
import itertools
import json
import math
import sys
from types import SimpleNamespace

import pytest

from hooklog import (
    HookLogWarning,
    InvalidLogError,
    KeyConflictError,
    Logbook,
    LogbookStateError,
    Registry,
    Stage,
)
from hooklog._logbook.hold import clock
from hooklog._logbook.take_in import steps

EPOCH = {"on_step": False, "on_epoch": True}
STAGES = {"train": Stage(step="batch", end="done"), "val": Stage(step="val_batch", end="val_done")}


@pytest.fixture
def book(records):
    with Logbook(sinks=[records.append]) as book:
        yield book


@pytest.fixture
def now(monkeypatch):
    """The seconds that hooklog reads, which pass only when a test says so."""
    now = SimpleNamespace(seconds=100.0)
    for module in (clock, steps):
        monkeypatch.setattr(module, "perf_counter", lambda: now.seconds)
    return now


def slowly(now, batches, seconds):
    for batch in batches:
        now.seconds += seconds
        yield batch


def rows(records):
    return [(it.level, it.stage, it.step, it.epoch, it.values) for it in records]


def values(records):
    return [record.values for record in records]


def test_each_pass_is_an_epoch_and_each_group_of_batches_a_step(book, records):
    for _ in range(2):
        numbers = []
        for index, x in enumerate(book.steps([1, 3, 8], accumulate=2, timing=False)):
            book.log("loss", x)
            numbers.append((index, book.step))
        for x in book.steps([1, 4], "val", timing=False):
            book.log("error", x, weight=x)
    assert numbers == [(0, 2), (1, 2), (2, 3)]
    assert rows(records[3:]) == [
        ("step", "train", 2, 1, {"loss": 2}),
        ("step", "train", 3, 1, {"loss": 8}),
        ("epoch", "val", 3, 1, {"error": 3.4}),
    ]
    assert (book.results("val"), book.results("train")) == ({"error": 3.4}, {})


def test_in_an_open_epoch_of_its_stage_it_only_ends_steps(book, records):
    with book.epoch("val"):
        for loader in ([1], [2, 6]):
            for x in book.steps(loader, "val", timing=False):
                book.log("error", x)
        assert records == []
    assert values(records) == [{"error": 3}]


def test_it_has_the_length_of_its_batches_and_can_be_advanced_by_hand(book, records):
    batches = book.steps([5, 6], timing=False)
    assert len(batches) == 2
    book.log("x", next(batches))
    for x in batches:
        book.log("x", x)
    assert values(records) == [{"x": 5}, {"x": 6}]
    assert list(book.steps(iter("ab"), "val")) == ["a", "b"]


@pytest.mark.parametrize("place", ["above the work", "below it"])
@pytest.mark.parametrize("call", ["step", "results", "monitor", "log", "state_dict", "close"])
def test_a_loop_that_is_left_ends_as_complete_at_the_next_call(book, records, place, call):
    best = book.monitor("x", stage="train")
    for x in book.steps(itertools.count(1)):
        if x == 4:
            break
        book.log("x", x, on_epoch=True)
        if x == 3 and place == "below it":
            break
    assert "epoch" not in [record.level for record in records]
    {
        "step": lambda: book.step,
        "results": lambda: book.results("train"),
        "monitor": lambda: best.best,
        "log": lambda: book.log("other", 1),
        "state_dict": book.state_dict,
        "close": book.close,
    }[call]()
    assert [record.step for record in records] == [0, 1, 2, 2]
    assert all("time/step" in it for it in values(records[:3]))
    assert (records[-1].values, best.best, book.step) == ({"x_epoch": 2}, 2, 3)


@pytest.mark.parametrize("leaves", ["the logbook", "the epoch"])
def test_a_loop_that_an_exception_leaves_is_cut_short(book, records, leaves):
    best = book.monitor("error", stage="val")
    with pytest.raises(MemoryError), book if leaves == "the logbook" else book.epoch("val"):
        try:
            for x in book.steps([1, 3], "val", timing=False):
                book.log("error", x)
                raise MemoryError
        finally:
            book.summary("failed", 1)
    assert (values(records), best.best) == ([{"failed": 1}, {"error": 1}], None)


def test_an_evaluation_that_is_left_inside_a_batch_carries_that_batchs_step(book, records):
    for x in book.steps([1, 2], timing=False):
        book.log("loss", x)
        for y in book.steps(itertools.count(5), "val", timing=False):
            book.log("error", y)
            break
    assert [(it.stage, it.step) for it in records] == [
        (stage, step) for step in (0, 1) for stage in ("val", "train")
    ]


def test_a_step_that_the_loop_numbers_itself_is_not_ended_twice(book, records):
    for tokens in book.steps([100, 250]):
        book.log("loss", 1)
        book.end_step(tokens)
    assert [(it.step, it.stage_step, len(it.values)) for it in records] == [
        (100, 0, 3),
        (250, 1, 3),
    ]


def test_an_iterator_that_is_kept_ends_with_the_next_loop_and_cannot_go_on(book, records):
    kept = iter(book.steps([1, 2], "val", timing=False))
    book.log("error", next(kept))
    with pytest.warns(HookLogWarning, match="ends only now"):
        for x in book.steps([5], "val", timing=False):
            book.log("error", x)
    assert values(records) == [{"error": 1}, {"error": 5}]
    with pytest.raises(LogbookStateError, match="one loop of a stage at a time"):
        next(kept)


@pytest.mark.parametrize("is_nested", [False, True])
def test_training_ends_an_evaluation_whose_iterator_is_kept(book, records, is_nested):
    def evaluate():
        kept.append(enumerate(book.steps([7], "val", timing=False)))
        book.log("error", next(kept[-1])[1])

    kept = []
    if not is_nested:
        evaluate()
    with contextlib.nullcontext() if is_nested else pytest.warns(HookLogWarning, match="only now"):
        for x in book.steps([1], timing=False):
            book.log("loss", x)
            if is_nested:
                evaluate()
    assert [(it.stage, it.values) for it in records] == [
        ("val", {"error": 7}),
        ("train", {"loss": 1}),
    ]


def test_a_training_loop_directly_inside_another_stages_epoch_is_told(book):
    with book.epoch("val"), pytest.warns(HookLogWarning, match=r"steps\(batches, 'val'\)"):
        list(book.steps([0]))


def test_a_handler_that_reads_and_saves_ends_no_epoch(records):
    with pytest.raises(KeyboardInterrupt), Logbook() as first:
        best = first.monitor("error", stage="val")
        try:
            for x in first.steps([1, 2, 6], timing=False):
                first.log("x", x, **EPOCH)
                for _ in first.steps([0, 0] * (x - 1), "val") if x == 2 else ():
                    raise KeyboardInterrupt
        finally:
            assert (first.step, best.best, first.peek("x")) == (2, None, 1.5)
            state = first.state_dict()
    with Logbook(sinks=[records.append]) as book:
        book.load_state_dict(state)
        for x in book.steps([6], timing=False):
            book.log("x", x, **EPOCH)
    assert rows(records) == [("epoch", "train", 2, 0, {"x": 3})]


def test_the_time_after_a_break_is_the_outer_loops(now, book, records):
    for _ in book.steps(itertools.count()):
        for _ in book.steps(itertools.count(), "val"):
            now.seconds += 1
            book.log("n", 5, reduce="rate")
            break
        now.seconds += 2
        book.log("n", 8, on_epoch=True, reduce="rate")
        break
    now.seconds += 100
    assert book.results("train") == {"n_epoch": 4}
    assert [(it["time/step"], it.get("n")) for it in values(records[:2])] == [(1, 5), (2, None)]


def test_a_timer_above_a_checkpoint_does_not_make_the_batch_done(book):
    for _ in book.steps([0]):
        with book.timer("evaluation"):
            book.state_dict()
        state = book.state_dict()
    with Logbook() as resumed:
        resumed.load_state_dict(state)
        assert resumed.step == 0


def test_a_number_that_is_given_twice_is_told(book):
    with pytest.warns(HookLogWarning, match=r"end_step\(0\) repeats.*`loss`"):
        for batch in range(2):
            book.log("loss", 1)
            book.end_step(batch // 2)


def test_times_and_rates_leave_out_a_nested_evaluation(now, records):
    with Logbook(sinks=[records.append]) as book:
        now.seconds += 50
        for size in book.steps(slowly(now, [10, 20, 60], 1), accumulate=2):
            now.seconds += 2
            book.log("samples", size, on_epoch=True, reduce="rate")
            for _ in book.steps(slowly(now, [0, 0], 3), "val"):
                now.seconds += 4
    assert values(records)[0] == {"time/step": 7, "time/data": 3}
    assert values(it for it in records if it.stage == "train") == [
        {"samples_step": 5, "time/step": 6, "time/data": 2},
        {"samples_step": 20, "time/step": 3, "time/data": 1},
        {"samples_epoch": 10},
    ]


def test_a_rate_is_over_its_window_or_since_the_last_flush_and_no_mean_of_rates(now, records):
    with Logbook(sinks=[records.append], window=2) as book:
        for seconds in (1, 9, 2, 2):
            now.seconds += seconds
            book.log("n", 10, on_epoch=True, reduce="rate")
            book.end_step()
            if seconds == 9:
                assert book.peek("n") == 2
                book.flush()
    assert values(records) == [{"n_step": 2}, {"n_epoch": 2}, {"n_step": 5}, {"n_epoch": 5}]


def test_with_stages_the_hooks_end_the_steps_and_it_adds_the_times(now, records):
    with Logbook(Registry.from_stages(STAGES), sinks=[records.append]) as book:
        for x in book.steps(slowly(now, [1, 2], 1)):
            with book.hook("batch"):
                now.seconds += 2
                book.log("loss", x)
        with book.hook("done"):
            pass
        with pytest.raises(InvalidLogError, match="Did you mean `train`"):
            book.steps([], "training")
        with pytest.raises(InvalidLogError, match="ends_step"):
            book.steps([], accumulate=2)
    assert values(records) == [{"loss": x, "time/step": 3, "time/data": 1} for x in (1, 2)]


def test_a_timer_logs_at_the_stages_level_in_any_hook_and_nothing_after_an_error(
    now, records, monkeypatch
):
    monkeypatch.setattr("hooklog._logbook.book.perf_counter", lambda: now.seconds)
    with Logbook(Registry({"batch": "forbidden"}), sinks=[records.append]) as book:
        for stage in ("train", "val"):
            for seconds in book.steps([1, 3], stage, timing=False):
                with book.timer("forward"):
                    now.seconds += seconds
                with contextlib.suppress(MemoryError), book.timer("failed"):
                    raise MemoryError
    assert [(it.level, it.values) for it in records] == [
        (level, {"time/forward": it}) for level, it in [("step", 1), ("step", 3), ("epoch", 2)]
    ]


@pytest.mark.parametrize("is_timed", [False, True])
def test_a_time_of_the_users_own_conflicts_with_the_loops(book, is_timed):
    with pytest.raises(KeyConflictError, match=r"steps\(timing=True\)"):
        for _ in book.steps([0]):
            with book.timer("data") if is_timed else contextlib.nullcontext():
                book.log("loss" if is_timed else "time/step", 1)


def train(now, state=None, start=0, save_at=None, place="below"):
    """Two epochs of five batches, with an evaluation after each. It stops where it saves."""
    records = []
    book = Logbook(sinks=[records.append])
    if state:
        book.load_state_dict(json.loads(state))
    for epoch in range(max(start - 1, 0) // 5, 2):
        batches = range(max(start, 5 * epoch), 5 * epoch + 5)
        for x in book.steps(batches, accumulate=2):
            if (x, place) == (save_at, "above"):
                return records.copy(), json.dumps(book.state_dict())
            now.seconds += x + 1
            book.log("x", x, on_epoch=True)
            book.log("n", 7, on_epoch=True, reduce="rate")
            if (x, place) == (save_at, "below"):
                return records.copy(), json.dumps(book.state_dict())
        for x in book.steps([epoch], "val"):
            book.log("error", x)
    book.close()
    return records, book.results("train")


@pytest.mark.parametrize("place", ["above", "below"])
@pytest.mark.parametrize("batch", [1, 2, 3, 4, 6, 9])
def test_a_resume_at_any_batch_gives_the_same_records_without_the_time_down(now, batch, place):
    straight, results = train(now)
    before, state = train(now, save_at=batch, place=place)
    now.seconds += 1000
    after, resumed_results = train(now, state, batch + (place == "below"))
    assert (before + after, resumed_results) == (straight, results)


def test_a_rollback_inside_the_loop_goes_on_from_the_saved_step(book, records):
    for x in book.steps(range(5), timing=False):
        book.log("x", x)
        if x == 1:
            state = book.state_dict()
        if x == 3:
            book.load_state_dict(state, discard=True)
    assert [(it.step, it.values["x"]) for it in records] == [(0, 0), (1, 1), (2, 2), (1, 1), (2, 4)]


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        ({"batches": 5}, "batches"),
        ({"batches": "train"}, "batches"),
        ({"stage": None}, "stage"),
        ({"accumulate": 0}, "accumulate"),
        ({"accumulate": 1.5}, "accumulate"),
        ({"progress": "yes"}, "progress"),
        ({"timing": None}, "timing"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call(book, arguments, option):
    with pytest.raises(InvalidLogError) as refusal:
        book.steps(**{"batches": [], **arguments})
    assert refusal.value.option == option


def test_other_bad_arguments_and_calls(book):
    for min_delta in (-1, math.nan, "0"):
        with pytest.raises(InvalidLogError, match="min_delta must be"):
            book.monitor("loss", stage="val", min_delta=min_delta)
    with pytest.raises(InvalidLogError, match="name must be"):
        book.timer(3)
    with pytest.raises(InvalidLogError, match="process group or a DeviceMesh"):
        Logbook(group=[0, 1])
    list(book.steps([0], "val"))
    with pytest.raises(LogbookStateError, match="Did you mean `val`"):
        book.results("vall")
    book.close()
    with pytest.raises(LogbookStateError, match="closed"):
        book.steps([])


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "progress", "is_shown"),
    [
        (Terminal, None, True),
        (Terminal, False, False),
        (io.StringIO, None, False),
        (io.StringIO, True, True),
    ],
)
def test_the_bar_shows_the_count_the_time_left_and_the_values_as_text(
    book, monkeypatch, stream, progress, is_shown
):
    monkeypatch.setattr(sys, "stderr", stream())
    for x in book.steps([1, 2.5], progress=progress):
        book.log("loss\x1b[2J", x)
    shown = sys.stderr.getvalue()
    assert bool(shown) == is_shown and "\x1b[2J" not in shown
    for part in ("train 0: 100%", "2/2", "<00:00", "batch/s", "loss\\x1b[2J=2.5"):
        assert (part in shown) == is_shown


def test_finitemean_leaves_out_nan_and_infinity_without_a_warning(book, records):
    for norm in book.steps([1, math.inf, math.nan, 3], timing=False):
        book.log("norm", norm, on_epoch=True, reduce="finitemean")
    assert str(values(records)) == str(
        [*({"norm_step": it} for it in (1.0, math.nan, math.nan, 3.0)), {"norm_epoch": 2.0}]
    )


def evaluate(book, loss):
    for _ in book.steps([0], "val"):
        book.log("loss", loss)


def test_a_monitor_needs_more_than_min_delta_and_keeps_the_place_of_its_best():
    state, seen = None, []
    for loss in (4, 3, 2.5, 2.25, 2.25):
        with Logbook() as book:
            if state:
                book.load_state_dict(json.loads(state))
            best = book.monitor("loss", stage="val", min_delta=0.5, patience=2)
            list(book.steps(range(3)))
            evaluate(book, loss)
            seen.append((best.best, best.best_step, best.best_epoch, best.improved))
            state = json.dumps(book.state_dict())
    assert seen == [
        (4, 2, 0, True),
        (3, 5, 1, True),
        (3, 5, 1, False),
        (2.25, 11, 3, True),
        (2.25, 11, 3, False),
    ]


@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("is_cut_short", [False, True])
def test_an_evaluation_that_a_resume_repeats_counts_once(steps_before, is_cut_short):
    with Logbook() as first:
        first.monitor("loss", stage="val", patience=1)
        list(first.steps(range(steps_before)))
        with contextlib.suppress(MemoryError), first.epoch("val"):
            first.log("loss", 2)
            if is_cut_short:
                raise MemoryError
    with Logbook() as book:
        best = book.monitor("loss", stage="val", patience=1)
        book.load_state_dict(first.state_dict())
        evaluate(book, 2)
        assert (best.best, best.should_stop) == (2, False)
        book.end_step()
        evaluate(book, 2)
        assert best.should_stop


def test_an_epoch_value_between_epochs_is_refused_until_the_epoch_is_named(book, records):
    for _ in book.steps([0], timing=False):
        book.log("lr", 1, **EPOCH)
    book.log("for_the_next_step", 1)
    with pytest.raises(InvalidLogError, match=r"(?s)with book.epoch\(\).*move_to"):
        book.log("lr", 2, **EPOCH)
    book.move_to(epoch=1)
    book.log("lr", 3, **EPOCH)
    list(book.steps([0], timing=False))
    assert [(it.epoch, it.values) for it in records if it.level == "epoch"] == [
        (0, {"lr": 1}),
        (1, {"lr": 3}),
    ]


@pytest.mark.parametrize(
    ("stage", "ends_steps", "wanted"),
    [
        ("train", False, "Call end_step"),
        ("training", False, "training=True"),
        ("fit", True, "training=True"),
    ],
)
def test_steps_that_never_advance_are_told_in_the_first_epoch(book, stage, ends_steps, wanted):
    with pytest.warns(HookLogWarning, match=wanted), book.epoch(stage):
        for _ in range(3):
            book.log("loss", 1)
            if ends_steps:
                book.end_step()


def test_a_misspelt_hook_is_told_long_before_a_long_epoch_ends():
    book = Logbook(Registry.from_stages({"train": Stage(step=["forward", "after_batch"])}))
    with pytest.warns(HookLogWarning, match="Its steps end with `after_batch`"):
        for _ in range(5000):
            with book.hook("forward"):
                book.log("loss", 1.0)


@pytest.mark.parametrize("window", [None, 1])
@pytest.mark.parametrize(
    ("program", "wanted"),
    [
        ("x. x | x.", [(0, "x"), (1, "x"), (2, "x")]),  # a batch that is left over is a step
        ("x. y | x. x. y", [(0, "x"), (1, "y"), (1, "x"), (2, "x"), (3, "y")]),  # this is none
        ("x. y x. y | x.", [(0, "x"), (1, "x", "y"), (2, "y"), (2, "x")]),  # nor is this
        ("x. y | y.", [(0, "x"), (1, "y"), (2, "y")]),
        ("x | x | x.", [(0, "x"), (1, "x"), (2, "x")]),
        ("x5 x | x6", [(5, "x"), (6, "x")]),
        ("x5 x |", [(5, "x"), (6, "x")]),
    ],
)
def test_a_series_never_has_two_values_at_one_step(records, window, program, wanted):
    """A letter logs, a dot or a number ends a step, and a bar ends the epoch and resumes."""
    book = Logbook(sinks=[records.append], window=window)
    for epoch in program.split("|"):
        state, book = book.state_dict(), Logbook(sinks=[records.append], window=window)
        book.load_state_dict(state)
        with book.epoch():
            for key, *end in epoch.split():
                book.log(key, 1)
                if end:
                    book.end_step(None if end == ["."] else int(end[0]))
    book.close()
    assert [(record.step, *sorted(record.values)) for record in records] == wanted


def test_a_derived_key_combines_the_batches_with_the_end_hook_but_not_with_another_epoch(records):
    with Logbook(Registry.from_stages(STAGES), sinks=[records.append]) as book:
        book.derive("share", lambda hits, total: hits / total, "hits", "total")
        best = book.monitor("share", stage="val", mode="max")
        for hits, total in [(2, 4), (3, 12)]:
            with book.hook("val_batch"):
                book.log("hits", hits, reduce="sum")
            with book.hook("val_done"):
                book.log("total", total)
    assert [it["share"] for it in values(records) if "share" in it] == [0.5, 0.25]
    assert (best.best, book.results("val")) == (0.5, {"hits": 3, "total": 12, "share": 0.25})


@pytest.mark.filterwarnings("ignore:`y` is")
@pytest.mark.parametrize(
    ("function", "x", "wanted"),
    [
        (math.exp, 1e4, math.inf),
        (math.sinh, -1e4, -math.inf),
        (lambda x: 2**x, 1e4, math.inf),
        (lambda x: -math.exp(x), 1e300, -math.inf),
        (lambda x: x**3, -1e200, -math.inf),
        (lambda x: int(x) ** 3, -1e200, -math.inf),
    ],
)
def test_an_overflow_keeps_its_sign(book, function, x, wanted):
    book.derive("y", function, "x")
    book.log("x", x)
    book.end_step()
    assert book.read("y").value == wanted


def test_a_sink_learns_which_keys_depend_on_the_clock_before_it_gets_them():
    class Sink:
        def _note_timed(self, stage, key):
            timed.add((stage, key))

        def __call__(self, record):
            steady.update(key for key in record.values if (record.stage, key) not in timed)

    timed, steady = set(), set()
    with Logbook(sinks=[Sink()]) as book:
        for name, source in [("mfu", "n"), ("share", "mfu"), ("ms", "time/step"), ("y", "x")]:
            book.derive(name, abs, source)
        for _ in book.steps([0]):
            book.log("n", 1, on_epoch=True, reduce="rate")
            book.log("x", 1)
    assert steady == {"x", "y", "time/step", "time/data"}
