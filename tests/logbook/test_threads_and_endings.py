import gc
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from hooklog import HookLogWarning, Logbook, LogbookStateError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def on_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result(timeout=30)


def test_a_thread_without_a_hook_logs_as_the_training_threads(book, records):
    book.log("norm", 1)
    on_a_thread(book.log, "norm", 3)
    book.end_step()
    assert records == [("step", "train", 0, 0, 0, {"norm": 2})]


def test_a_validation_on_a_background_thread_does_not_take_the_training_values(book, records):
    turn = threading.Barrier(2, timeout=30)

    def validate():
        with book.epoch("val"), book.hook("validation_step"):
            book.log("loss", 10)
            turn.wait()
            turn.wait()
            book.log("loss", 20)

    with book.epoch(), ThreadPoolExecutor(1) as pool:
        book.log("loss", 1)
        validation = pool.submit(validate)
        turn.wait()
        book.log("loss", 3)
        book.end_step()
        turn.wait()
        validation.result()
        book.log("loss", 4)
        book.end_step()
    assert [(r.stage, r.step, r.values["loss"]) for r in records] == [
        ("train", 0, 2),
        ("val", 0, 15),
        ("train", 1, 4),
    ]


def log_in_child(book, answers):
    try:
        book.log("x", 1)
        book.end_step()
        answers.put("accepted")
    except LogbookStateError as error:
        answers.put(str(error))


def answer_of_child(book, method):
    context = multiprocessing.get_context(method)
    answers = context.Queue()
    child = context.Process(target=log_in_child, args=(book, answers), daemon=True)
    child.start()
    try:
        return answers.get(timeout=60)
    finally:
        child.kill()
        child.join()


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_worker_of_a_run_is_refused_and_a_rank_that_starts_before_it_is_not(method):
    book = Logbook()
    assert answer_of_child(book, method) == "accepted"
    book.log("x", 1)
    book.end_step()
    assert "worker process" in answer_of_child(book, method)


def test_no_call_hangs_after_a_fork_while_another_thread_delivers():
    turn = threading.Barrier(2, timeout=30)
    book = Logbook(sinks=[lambda record: record.level == "summary" and (turn.wait(), turn.wait())])
    with ThreadPoolExecutor(1) as pool:
        pool.submit(book.summary, "best", 1)
        turn.wait()
        assert answer_of_child(book, "fork") == "accepted"
        turn.wait()


def test_ctrl_c_in_one_sink_loses_nothing_for_the_others_and_holds_no_lock(records):
    def failing(record):
        raise OSError

    def interrupted(record):
        raise KeyboardInterrupt

    book = Logbook(sinks=[failing, interrupted, records.append])
    book.log("x", 1, on_epoch=True)
    with pytest.raises(KeyboardInterrupt):
        book.close()
    assert [record.values for record in records] == [{"x_step": 1}, {"x_epoch": 1}]
    assert on_a_thread(book.read, "x_epoch").value == 1


def test_a_sink_may_call_summary_during_the_last_delivery(records):
    def keep_best(record):
        if "accuracy" in record.values:
            book.summary("best", record.values["accuracy"])

    with Logbook(sinks=[records.append, keep_best]) as book:
        book.log("accuracy", 0.9)
    assert [record.values for record in records] == [{"accuracy": 0.9}, {"best": 0.9}]


def test_a_logbook_that_is_dropped_names_what_it_still_holds():
    book = Logbook(sinks=[print])
    book.log("accuracy", 0.9)
    with pytest.warns(HookLogWarning, match="never closed.*`accuracy`"):
        del book


@pytest.mark.parametrize(("ending", "warnings"), [("", 1), ("book.close()", 0)])
def test_so_does_one_that_lives_until_the_program_ends(ending, warnings):
    code = f"import hooklog; book = hooklog.Logbook(sinks=[id]); book.log('x', 1); {ending}"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stderr.count("never closed, so its last values of `x`") == warnings


def test_a_flush_does_no_work_for_the_keys_of_earlier_flushes():
    def lines_run_by_a_flush(book, key):
        lines = []
        book.log(key, 1, on_epoch=True)
        sys.settrace(trace := lambda *event: lines.append(event[1]) or trace)
        try:
            book.end_step()
            book.flush()
        finally:
            sys.settrace(None)
        return len(lines)

    gc.collect()  # the logbooks of other tests would be traced too
    book = Logbook()
    counts = [lines_run_by_a_flush(book, f"episode{number}") for number in range(50)]
    assert counts[-1] == counts[1]
