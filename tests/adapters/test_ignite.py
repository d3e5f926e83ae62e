import inspect
import itertools
import runpy
from pathlib import Path

import pytest
import torch
from ignite.engine import DeterministicEngine, Engine, EventEnum, Events
from ignite.handlers import (
    Checkpoint,
    EarlyStopping,
    HandlersTimeProfiler,
    ProgressBar,
    global_step_from_engine,
)
from ignite.metrics import Average

from hooklog import (
    HookLogWarning,
    KeyConflictError,
    LevelNotAllowedError,
    LogbookStateError,
    LoggingForbiddenError,
    Registry,
    Rule,
    UnknownHookError,
    UnknownKeyError,
    Validator,
)
from hooklog.adapters.ignite import attach
from hooklog.adapters.ignite._internals import has_users_filter, target_of
from tests.adapters.drivers.ignite import scalars
from tests.adapters.ignite_kit import Board


class Backward(EventEnum):
    DONE = "backward_done"


@pytest.fixture
def board():
    return Board()


def counting(kind=Engine, **options):
    """An engine that logs its iteration as `n`, at both levels."""
    engine = kind(lambda engine, batch: book.log("n", engine.state.iteration, on_epoch=True))
    book = attach(engine, **options)
    return engine, book


@pytest.mark.parametrize(
    "order", list(itertools.permutations(["attach", "logger", "producer"])), ids=str
)
def test_a_value_arrives_once_whatever_was_attached_first(order, board):
    engine = Engine(lambda engine, batch: None)
    for step in order:
        if step == "attach":
            book = attach(engine)
        elif step == "logger":
            board.watch(engine)
        else:
            engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: log("once"))
            engine.add_event_handler(Events.EPOCH_COMPLETED(every=2), lambda: log("even"))

    def log(name):
        book.log(name, 7)

    engine.run(range(2), max_epochs=5)
    assert board.points == {"iteration/once": [(2, 7)], "epoch/even": [(2, 7), (4, 7)]}


@pytest.mark.parametrize("on", ["trainer", "evaluator"])
def test_early_stopping_and_the_best_checkpoint_decide_on_this_epochs_value(on, tmp_path):
    trainer, evaluator = Engine(lambda *_: None), Engine(lambda *_: None)
    engine, event = (
        (trainer, Events.EPOCH_COMPLETED) if on == "trainer" else (evaluator, Events.COMPLETED)
    )
    best = Checkpoint(
        {"net": torch.nn.Linear(1, 1)},
        tmp_path,
        score_name="score",
        global_step_transform=global_step_from_engine(trainer),
    )
    engine.add_event_handler(event, best)
    engine.add_event_handler(event, EarlyStopping(1, lambda e: e.state.metrics["score"], trainer))
    book = attach(engine)
    engine.add_event_handler(event, lambda: book.log("score", -abs(trainer.state.epoch - 2)))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
    assert trainer.run([0], max_epochs=9).epoch == 3
    assert [path.name for path in tmp_path.iterdir()] == ["net_2_score=0.0000.pt"]


def test_a_nested_evaluator_reduces_its_batches_and_stands_at_the_trainers_step(board):
    records = []
    trainer, _ = counting()
    evaluator = Engine(lambda engine, batch: book.log("acc", batch, weight=batch))
    book = attach(evaluator, trainer=trainer, sinks=[records.append])
    step = global_step_from_engine(trainer, Events.ITERATION_COMPLETED)
    board.watch(evaluator, Events.COMPLETED, global_step_transform=step)
    board.watch(trainer, Events.EPOCH_COMPLETED)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(every=3), lambda: evaluator.run([1, 3]))
    trainer.run(range(4), max_epochs=2)
    assert board.points == {
        "completed/acc": [(3, 2.5), (6, 2.5)],
        "epoch/n_epoch": [(1, 2.5), (2, 6.5)],
    }
    assert [(r.stage, r.step, r.epoch) for r in records] == [("val", 3, 0), ("val", 6, 1)]
    assert evaluator.state.metrics == {"acc": 2.5}


def test_a_second_run_does_not_repeat_the_values_of_the_first():
    engine = Engine(lambda engine, batch: book.log(batch, 1))
    book = attach(engine, stage="test")
    assert engine.run(["first"]).metrics == {"first": 1}
    assert engine.run(["second"]).metrics == {"second": 1}


@pytest.mark.parametrize(
    "fired", [Backward.DONE, Backward.DONE(every=2), "DONE"], ids=["plain", "filtered", "by name"]
)
def test_an_event_of_ones_own_is_a_hook_with_its_own_rule(fired, board):
    def process(engine, batch):
        engine.fire_event(fired)
        book.log("after", 1)  # at the step, so the process function is the current hook again

    registry = Registry.preset("ignite")
    engine = Engine(process)
    engine.register_events(*Backward)
    book = attach(engine, registry=registry)
    engine.add_event_handler(Backward.DONE, lambda: book.log("norm", engine.state.iteration))
    with pytest.raises(UnknownHookError, match="backward_done"):
        engine.run(range(2))

    registry.register(Backward.DONE, Rule.epoch_only())
    board.watch(engine)
    engine.state.max_epochs = None
    engine.run(range(2))
    assert board.points == {"iteration/after": [(1, 1), (2, 1)], "epoch/norm": [(1, 1.5)]}


def test_an_event_stands_for_its_value_though_it_equals_and_hashes_like_its_name():
    assert {"EPOCH_COMPLETED": 1}[Events.EPOCH_COMPLETED] == 1
    registry = Registry.preset("ignite")
    validator = Validator(registry)
    assert validator.resolve(Events.EPOCH_COMPLETED) == (False, True)
    with pytest.raises(LevelNotAllowedError, match="`epoch_completed`"):
        validator.resolve(Events.EPOCH_COMPLETED, on_step=True)

    registry.register("EPOCH_COMPLETED", Rule.step_default())
    engine, book = counting(registry=registry)
    engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: book.log("x", 1, on_step=True))
    with pytest.raises(LevelNotAllowedError, match="`epoch_completed`"):
        engine.run([0])


@pytest.mark.parametrize(
    ("stop", "epochs"),
    [
        (lambda engine: engine.terminate(), [(1, 2), (2, 4.5)]),
        (lambda engine: engine.terminate(skip_completed=True), [(1, 2), (2, 4.5)]),
        (lambda engine: engine.terminate_epoch(), [(1, 2), (2, 4.5), (3, 7)]),
        (lambda engine: engine.terminate_epoch(True), [(1, 2), (2, 4.5), (3, 7)]),
    ],
    ids=["terminate", "skip_completed", "terminate_epoch", "skip_epoch_completed"],
)
def test_an_epoch_that_is_cut_short_still_reaches_the_epochs_loggers(stop, epochs, board):
    engine, _ = counting()
    board.watch(engine, Events.EPOCH_COMPLETED)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=5), stop)
    engine.run(range(3), max_epochs=3)
    assert board.points == {"epoch/n_epoch": epochs}


def test_values_written_without_their_event_come_alone_and_only_if_asked_for(board):
    engine, book = counting()
    board.watch(
        engine, Events.EPOCH_COMPLETED, metric_names=["n_epoch"], state_attributes=["epoch"]
    )
    engine.add_event_handler(Events.COMPLETED, lambda: book.log("unasked", 1))
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=4), engine.terminate)
    engine.run(range(3), max_epochs=2)
    assert board.points == {"epoch/n_epoch": [(1, 2), (2, 4)], "epoch/epoch": [(1, 1)]}


@pytest.mark.skipif("max_iters" not in inspect.signature(Engine.run).parameters, reason="too old")
def test_so_does_an_epoch_that_max_iters_cuts_short(board):
    engine, _ = counting()
    board.watch(engine, Events.EPOCH_COMPLETED)
    engine.run(range(3), max_iters=4)
    assert board.points == {"epoch/n_epoch": [(1, 2), (2, 4)]}


def test_a_step_that_is_terminated_before_it_completes_is_delivered(board):
    engine = Engine(lambda *_: None)
    book = attach(engine)
    board.watch(engine)
    engine.add_event_handler(Events.ITERATION_STARTED, lambda: book.log("lr", 0.5))
    engine.add_event_handler(Events.ITERATION_STARTED(once=2), engine.terminate)
    engine.run(range(3))
    assert board.points == {"iteration/lr": [(1, 0.5), (2, 0.5)]}


def test_an_interrupted_epoch_goes_on_when_the_run_is_resumed(board):
    engine, book = counting()
    board.watch(engine, Events.EPOCH_COMPLETED)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), engine.interrupt)
    assert engine.run(range(4)).metrics == {}
    assert book.validator.current is None
    engine.run(range(4))
    assert board.points == {"epoch/n_epoch": [(1, 2.5)]}


def test_a_checkpoint_with_the_logbook_resumes_in_mid_epoch(tmp_path):
    engine, book = counting()
    save = Checkpoint({"engine": engine, "book": book}, tmp_path)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=6), save)
    engine.run(range(4), max_epochs=2)

    records = []
    engine, book = counting(sinks=[records.append])
    assert b"hooklog." not in save.last_checkpoint.read_bytes()
    saved = torch.load(save.last_checkpoint, weights_only=True)
    Checkpoint.load_objects({"engine": engine, "book": book}, saved)
    engine.run(range(4))
    assert [(r.step, r.epoch, r.values) for r in records] == [
        (7, 1, {"n_step": 7}),
        (8, 1, {"n_step": 8}),
        (8, 1, {"n_epoch": 6.5}),
    ]


def test_an_exception_leaves_no_hook_and_loses_no_value(board):
    engine, book = counting()
    board.watch(engine)
    with (
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: book.log("x", 1 / 0)),
        pytest.raises(ZeroDivisionError),
    ):
        engine.run(range(4))
    assert book.validator.current is None
    assert board.points == {"iteration/n_step": [(1, 1), (2, 2)], "epoch/n_epoch": [(1, 1.5)]}


def test_a_logger_that_wrote_before_an_exception_does_not_write_again(board):
    engine, _ = counting()
    board.watch(engine)
    engine.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run(range(4))
    assert board.points == {"iteration/n_step": [(1, 1), (2, 2)], "epoch/n_epoch": [(1, 1.5)]}


def test_a_refusal_that_an_exception_handler_swallows_is_still_heard():
    engine, book = counting()
    engine.add_event_handler(Events.EPOCH_STARTED, lambda: book.log("x", 1, on_step=True))
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda error: None)
    with pytest.warns(HookLogWarning, match="swallowed this error: log.on_step=True"):
        engine.run([0])


def test_a_key_that_a_metric_has_too_is_never_overwritten():
    def run(on_violation):
        def process(engine, batch):
            book.log("avg", 1, on_step=False, on_epoch=True)
            return 2.0

        engine = Engine(process)
        book = attach(engine, on_violation=on_violation)
        Average().attach(engine, "avg")
        return engine.run([0], max_epochs=2).metrics

    with pytest.raises(KeyConflictError, match="`avg` is logged through hooklog"):
        run("raise")
    with pytest.warns(HookLogWarning, match="delivered as `hooklog_avg`"):
        assert run("warn") == {"avg": 2, "hooklog_avg": 1}


def test_summaries_and_values_refused_in_warn_mode_are_in_the_final_metrics(board):
    registry = Registry.preset("ignite")
    registry.register(Events.STARTED, Rule.forbidden("too early"), replace=True)
    engine, book = counting(registry=registry, on_violation="warn")
    board.watch(engine, Events.COMPLETED, metric_names=["refused", "best"])
    engine.add_event_handler(Events.STARTED, lambda: book.log("refused", 3))
    engine.add_event_handler(Events.COMPLETED, lambda: book.summary("best", 4))
    with pytest.warns(HookLogWarning, match="too early") as caught:
        engine.run([0])
    assert [warning.filename for warning in caught] == [__file__]
    assert board.points == {"completed/refused": [(1, 3)], "completed/best": [(1, 4)]}


def test_handlers_may_be_added_and_removed_while_their_event_fires():
    def first():
        calls.append("first")
        engine.add_event_handler(Events.EPOCH_COMPLETED, second)
        engine.remove_event_handler(first, Events.EPOCH_COMPLETED)

    def second():
        calls.append("second")

    runs = []
    for adapted in (False, True):
        calls = []
        engine = counting()[0] if adapted else Engine(lambda *_: None)
        engine.add_event_handler(Events.EPOCH_COMPLETED, first)
        engine.run([0], max_epochs=3)
        runs.append(calls)
    assert runs[0] == runs[1] == ["first", "second", "second", "second"]


@pytest.mark.parametrize("legacy", [False, True])
def test_it_works_beside_ignites_other_engine_profiler_and_progress_bar(legacy, board, capsys):
    engine, _ = counting(DeterministicEngine)
    engine.interrupt_resume_enabled = not legacy
    board.watch(engine, Events.EPOCH_COMPLETED)
    HandlersTimeProfiler().attach(engine)
    ProgressBar(persist=True).attach(engine, "all")
    with torch.random.fork_rng():
        engine.run(range(2), max_epochs=2)
    assert board.points == {"epoch/n_epoch": [(1, 1.5), (2, 3.5)]}
    assert "n_step=4" in capsys.readouterr().err


def test_logging_once_a_checkpoint_is_saved_is_refused(tmp_path):
    engine, book = counting()
    engine.register_events(Checkpoint.SAVED_CHECKPOINT)
    engine.add_event_handler(Events.COMPLETED, Checkpoint({"engine": engine}, tmp_path))
    engine.add_event_handler(Checkpoint.SAVED_CHECKPOINT, lambda: book.log("size", 1))
    with pytest.raises(LoggingForbiddenError, match="saved_checkpoint"):
        engine.run([0])


def test_the_logbooks_monitors_and_derived_values_follow_the_engines_epochs(board):
    engine, book = counting()
    board.watch(engine)
    book.derive("double", lambda n: 2 * n, "n")
    best = book.monitor("n_epoch", stage="train", patience=1)
    engine.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: best.should_stop and engine.terminate()
    )
    assert engine.run([0], max_epochs=5).epoch == 2
    points = board.points
    assert points["iteration/double_step"] == points["epoch/double_epoch"] == [(1, 2), (2, 4)]

    book.monitor("absent", stage="train")
    with pytest.raises(UnknownKeyError, match="absent"):
        engine.run([0], max_epochs=5)


def test_a_value_of_the_last_event_survives_an_exception_there():
    records = []
    engine, book = counting(sinks=[records.append])
    engine.add_event_handler(Events.COMPLETED, lambda: book.log("last", 1))
    engine.add_event_handler(Events.COMPLETED, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run([0], max_epochs=2)
    assert (records[-1].epoch, records[-1].step, records[-1].values) == (1, 2, {"last": 1})


def test_a_second_attach_and_something_that_is_no_engine_are_refused():
    engine, book = counting()
    with pytest.raises(LogbookStateError, match="has a logbook already"):
        attach(engine)
    with pytest.raises(LogbookStateError, match="takes an Engine, not a Logbook"):
        attach(Engine(lambda *_: None), trainer=book)


def test_the_example_learns_the_digits(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["example", "--folder", str(tmp_path)])
    with torch.random.fork_rng():
        runpy.run_path(
            str(Path(__file__).parents[2] / "examples/ignite_digits.py"), run_name="__main__"
        )
    rows = scalars(tmp_path)
    assert [step for tag, step, _ in rows if tag == "train/loss_step"] == list(range(1, 236))
    assert max(value for tag, _, value in rows if tag == "val/accuracy") > 0.85


@pytest.mark.parametrize("stops", [False, True])
def test_a_window_thins_what_loggers_and_sinks_get_and_handlers_see_it_so_far(stops, board):
    records, seen = [], []
    engine, _ = counting(window=2, sinks=[records.append])
    board.watch(engine, Events.ITERATION_COMPLETED)
    engine.add_event_handler(
        Events.ITERATION_COMPLETED, lambda: seen.append(engine.state.metrics["n_step"])
    )
    if stops:
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=5), engine.terminate)
    engine.run(range(9 if stops else 5))
    windows = [(2, 1.5), (4, 3.5), (5, 5)]
    assert board.points == {"iteration/n_step": windows}
    assert [(it.step, it.values["n_step"]) for it in records if it.level == "step"] == windows
    assert seen == [1, 1.5, 3, 3.5, 5]


def test_a_step_that_fails_ends_its_window_and_stays_out_of_the_next_epochs(board):
    def step(engine, batch):
        book.log("n", engine.state.iteration)
        return 1 / (engine.state.iteration - 3)

    records, engine = [], Engine(step)
    book = attach(engine, window=2, sinks=[records.append])
    board.watch(engine, Events.ITERATION_COMPLETED)
    engine.add_event_handler(Events.EXCEPTION_RAISED, lambda error: None)
    engine.run(range(4), max_epochs=2)
    windows = [(2, 1.5), (3, 3), (5, 4.5), (7, 6.5)]
    assert [(it.step, it.values["n"]) for it in records] == board.points["iteration/n"] == windows


def test_an_evaluator_tells_of_repeated_samples_before_its_first_batch():
    sampler = torch.utils.data.DistributedSampler(range(5), num_replicas=2, rank=0)
    loader, batches = torch.utils.data.DataLoader(range(5), sampler=sampler), []
    trainer, evaluator = counting()[0], Engine(lambda engine, batch: batches.append(batch))
    attach(evaluator, trainer=trainer)
    trainer.run(loader)
    with pytest.raises(HookLogWarning, match="repeat"):  # the tests make it an error
        evaluator.run(loader)
    assert batches == []


def test_ignite_has_the_private_names_that_the_adapter_uses():
    engine = Engine(print)
    engine.add_event_handler(Events.STARTED, handler := lambda engine, extra: None, "extra")
    [(function, (reference, extra), keywords)] = engine._event_handlers[Events.STARTED]
    assert (function, reference(), extra, keywords) == (handler, engine, "extra", {})
    assert engine._process_function is print
    assert Events.STARTED in engine._allowed_events
    assert callable(Engine._fire_event)
    engine.add_event_handler(Events.COMPLETED(every=2), handler, "extra")
    engine.add_event_handler(Events.COMPLETED(event_filter=lambda *_: True), handler, "extra")
    filtered = engine._event_handlers[Events.COMPLETED]
    assert [target_of(it) for it in filtered] == [handler, handler]
    assert [has_users_filter(it) for it in filtered] == [False, True]
