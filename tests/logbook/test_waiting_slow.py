"""Ranks that are late, elsewhere, absent or dead."""

import contextlib
import json
import os
import signal as signals
import subprocess
import sys
import time
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from hooklog import Logbook, LogbookStateError, Registry
from hooklog.integration import AdapterLogbook
from hooklog.sinks import JsonlSink
from tests.logbook.ranks import curve, hurry, launch, on_ranks, signal, told, wait_for


class OnDevice(torch.Tensor):
    """The logbook holds a subclass as it does a tensor on a GPU."""


def steps(book, count):
    for _ in range(count):
        book.log("n", 1, reduce="sum")
        book.end_step()


def step_until(book, is_done):
    while not is_done():
        steps(book, 1)
        time.sleep(0.005)


def with_an_idle_rank(rank, kind):
    hurry(SILENCE=1, HELD=0.1)
    records = []
    if rank < 2 or kind != "no logbook":
        with Logbook(sinks=[records.append]) as book:
            if rank < 2:
                pair = dist.new_group([0, 1], use_local_synchronization=True)
                for _ in range(300):
                    steps(book, 1)
                    dist.barrier(pair)
                    time.sleep(0.005)
                assert rank or records
                signal("done")
            wait_for("done")
            if rank == 2 and kind == "never closes":
                dist.barrier()
                os._exit(0)
    assert curve(records) == ([] if rank else [(step, {"n": 2}) for step in range(300)])
    if kind != "never logs":
        dist.barrier()


@pytest.mark.parametrize("kind", ["no logbook", "never logs", "never closes"])
def test_an_idle_rank_holds_the_others_back_for_a_bounded_time(kind):
    assert launch(with_an_idle_rank, kind, size=3) == [0] * 3


@on_ranks()
def test_a_first_rank_that_never_logs_delivers_the_others_values(rank):
    records = []
    with Logbook(sinks=[records.append]) as book:
        steps(book, 3 * rank)
        book.flush()
        assert len(records) == (0 if rank else 3)
        steps(book, 2 * rank)
    assert curve(records) == ([] if rank else [(step, {"n": 1}) for step in range(5)])


@on_ranks()
def test_a_rank_whose_values_have_no_first_rank_to_go_to_says_so(rank):
    hurry(SILENCE=0.5)
    if rank == 1:
        with told() as messages, Logbook() as book:
            steps(book, 2)
        assert ["the first rank has no such logbook" in it for it in messages] == [True]
    dist.barrier()


@on_ranks()
def test_an_idle_rank_posts_what_it_holds_and_a_value_that_comes_late_is_told(rank):
    hurry(SILENCE=2, HELD=0.1)
    records = []
    with told() as messages, Logbook(sinks=[records.append]) as book:
        dist.barrier()
        steps(book, 3)
        if rank == 0:
            step_until(book, lambda: len(records) > 5)
            signal("went on")
        else:
            wait_for("went on")
            steps(book, 1)
    assert [it["n"] for _, it in curve(records)[:5]] == ([] if rank else [2, 2, 2, 1, 1])
    assert ["`n` from rank 1 came after step 3" in it for it in messages] == [True] * (not rank)


@on_ranks(3)
def test_whoever_waits_names_the_ranks_that_have_not_begun_and_then_goes_on(rank):
    hurry(SILENCE=0.3)
    messages = []

    def show(message, *_):
        messages.append(str(message))
        signal(f"told-{rank}")

    warnings.simplefilter("always")
    warnings.showwarning = show
    book = Logbook()
    if rank == 2:
        wait_for("told-0")
        wait_for("told-1")
    else:
        signal(f"here-{rank}")
        wait_for(f"here-{1 - rank}")
    with book.epoch("val"):
        book.log("n", 1, reduce="sum")
    assert book.read("n").value == 3
    if rank < 2:
        (message,) = messages
        assert "2, not yet there" in message and "sync=False" in message


@on_ranks()
def test_a_rank_that_is_only_slow_is_named_later(rank):
    hurry(SILENCE=0.1, SLOW=1)
    book = Logbook()
    with told() as messages, book.epoch("val"):
        dist.barrier()
        time.sleep(2.5 * rank)
    assert ["rank 1, still in that epoch" in it for it in messages] == [True] * (not rank)


@on_ranks(timeout=1)
def test_at_the_groups_timeout_the_wait_is_an_error_and_the_own_values_are_delivered(rank):
    records = []
    book = Logbook(sinks=[records.append])
    if rank == 0:
        with pytest.raises(LogbookStateError, match=r"(?s)rank 1.*sync=False"), book.epoch("val"):
            book.log("x", 1)
        assert curve(records, "epoch") == [(0, {"x": 1})]
        signal("raised")
    wait_for("raised")


@on_ranks(3)
def test_ranks_in_different_stages_all_raise_and_keep_their_values(rank):
    records = []
    book = Logbook(sinks=[records.append])
    wanted = "rank 0 wants to end an epoch of stage `test`; rank . wants to end .* `val`"
    with pytest.raises(LogbookStateError, match=wanted), book.epoch("val" if rank else "test"):
        book.log("x", rank)
    assert [record.values for record in records] == [{"x": rank}]
    dist.barrier()


def one_rank_fails(rank, failing, place):
    records = []
    wanted = f"rank {failing} has .* with MemoryError: no room"
    raises = pytest.raises(LogbookStateError, match=wanted)
    with told(), pytest.raises(MemoryError) if rank == failing else raises:  # noqa: SIM117
        with Logbook(sinks=[records.append]) as book:
            if (rank, place) == (failing, "before the epoch"):
                raise MemoryError("no room")
            with book.epoch():
                steps(book, 3)
                book.log("x", rank, on_step=False, on_epoch=True)
                if rank == failing:
                    raise MemoryError("no room")
    if place == "in the epoch":
        assert curve(records) == ([] if rank else [(step, {"n": 3}) for step in range(3)])
        assert curve(records, "epoch") == [(2, {"x": rank})]
    dist.barrier()


@pytest.mark.parametrize("place", ["before the epoch", "in the epoch"])
@pytest.mark.parametrize("failing", [0, 1])
def test_an_exception_on_one_rank_gives_the_others_an_error_with_its_cause(failing, place):
    assert launch(one_rank_fails, failing, place, size=3) == [0] * 3


@on_ranks()
def test_ranks_that_all_catch_an_epochs_error_go_on_together(rank):
    with Logbook() as book:
        for epoch in range(2):
            with contextlib.suppress(MemoryError, LogbookStateError), book.epoch():
                book.log("n", 1, on_step=False, on_epoch=True, reduce="sum")
                if (rank, epoch) == (1, 0):
                    raise MemoryError
            assert book.read("n").value == epoch + 1


def one_rank_is_killed(rank, killed, wanted):
    records = []
    with told(), pytest.raises(LogbookStateError, match=wanted):  # noqa: SIM117
        with Logbook(sinks=[records.append]) as book, book.epoch("val"):
            book.log("x", rank)
            dist.barrier()
            if rank == killed:
                time.sleep(0.2)
                os.kill(os.getpid(), signals.SIGKILL)
    assert [record.values for record in records] == [{"x": rank}]
    signal(f"done-{rank}")
    wait_for(f"done-{3 - killed - rank}")


@pytest.mark.skipif(not Path("/proc/self/stat").exists(), reason="only Linux shows a dead process")
@pytest.mark.parametrize(
    ("killed", "tcp", "wanted"),
    [
        (2, True, "rank 2 has died"),
        (0, False, "rank 0 has died"),
        (0, True, "has (ended or )?died"),
    ],
)
def test_a_rank_that_is_killed_gives_the_others_an_error(killed, tcp, wanted):
    statuses = launch(one_rank_is_killed, killed, wanted, size=3, tcp=tcp)
    assert statuses == [-9 * (rank == killed) for rank in range(3)]


@on_ranks()
def test_close_stops_waiting_for_a_rank_that_never_closes_and_says_so(rank):
    hurry(CLOSE=1)
    records = []
    book = Logbook(sinks=[records.append])
    steps(book, 2)
    dist.barrier()
    if rank == 0:
        with told() as messages:
            book.close()
        assert ["stopped waiting for rank 1" in it for it in messages] == [True]
        assert curve(records) == [(0, {"n": 2}), (1, {"n": 2})]
    dist.barrier()


@on_ranks()
def test_a_rank_with_nothing_to_read_does_not_wait_in_close(rank):
    records = []
    with Logbook(sinks=[records.append]) as book:
        steps(book, 1)
        dist.barrier()
        if rank == 0:
            wait_for("closed")
            for _ in range(2):
                steps(book, 1)
                book.flush()
    signal("closed")
    assert curve(records) == ([] if rank else [(0, {"n": 2}), (1, {"n": 1}), (2, {"n": 1})])


@on_ranks()
def test_the_first_rank_alone_may_read_after_a_break_or_a_resume(rank):
    with Logbook() as book:
        best = book.monitor("n", stage="val")
        for _ in book.steps(range(2)):
            book.log("n", 1, on_step=False, on_epoch=True, reduce="sum")
            state = book.state_dict(sync=True)
        for _ in book.steps(range(9)):
            for _ in book.steps(range(9), "val"):
                book.log("n", 1, reduce="sum")
                break
            break
        if rank == 0:
            assert (best.best, book.results("train")) == (2, {})
        dist.barrier()
    with Logbook() as book:
        book.load_state_dict(state)
        assert book.step == 2
        if rank == 0:
            assert book.results("train") == {"n": 4}
        dist.barrier()


@on_ranks()
def test_an_exception_in_a_loop_over_steps_is_not_taken_for_a_break(rank):
    hurry(IDLE=5)
    raises = pytest.raises(LogbookStateError, match="MemoryError")
    with told(), pytest.raises(MemoryError) if rank else raises, Logbook() as book:
        best = book.monitor("n", stage="val")
        for _ in book.steps(range(2), "val"):
            book.log("n", 1)
            if rank:
                raise MemoryError
    assert best.best is None


def end_early(rank, how):
    records = []
    with contextlib.suppress(SystemExit), Logbook(sinks=[records.append]) as book:
        for _ in book.steps(range(4), timing=False):
            book.log("n", 1, on_step=False, on_epoch=True, reduce="sum")
            break
        dist.destroy_process_group() if how == "destroy" else sys.exit(0)
    assert curve(records, "epoch") == ([] if rank else [(0, {"n": 2})])


@pytest.mark.parametrize("how", ["destroy", "exit"])
def test_a_left_loop_is_reduced_after_the_group_has_gone_and_at_a_plain_exit(how):
    assert launch(end_early, how, size=2, tcp=True) == [0, 0]


@on_ranks()
def test_steps_on_a_device_are_not_given_up_while_the_first_rank_evaluates_alone(rank):
    hurry(SILENCE=0.3, HELD=0.1 if rank == 0 else 99)
    records = []
    with Logbook(sinks=[records.append]) as book:
        book.log("n", torch.ones(()).as_subclass(OnDevice), reduce="sum")
        book.end_step()
        if rank == 0:
            with book.epoch("val", sync=False):
                for _ in book.steps(range(20), "val"):
                    time.sleep(0.05)
        dist.barrier()
    assert curve(records) == ([] if rank else [(0, {"n": 2})])


def hold_a_step(rank, kind):
    hurry(SILENCE=1, IDLE=0.05, HELD=0.05 if rank == 0 else 99)
    records, one = [], torch.ones(())
    with Logbook(sinks=[records.append], window=2 if kind == "window" else None) as book:
        book.log("n", one.as_subclass(OnDevice) if kind == "device" else one, reduce="sum")
        book.end_step()
        dist.barrier()
        if rank == 0:
            until = time.monotonic() + 2
            step_until(book, lambda: time.monotonic() > until)
        dist.barrier()
    assert rank or records[0].values == {"n": 3 if kind == "window" else 2}


@pytest.mark.parametrize("kind", ["device", "window"])
def test_a_step_that_an_idle_rank_cannot_post_yet_is_waited_for(kind):
    assert launch(hold_a_step, kind, size=2) == [0, 0]


@on_ranks()
def test_a_rank_that_owes_a_step_holds_back_records_and_close_for_a_bounded_time(rank):
    hurry(SILENCE=0.2, OWED=1, CLOSE=0.5, IDLE=0.02, HELD=0.05 if rank == 0 else 99)
    records = []
    book = Logbook(sinks=[records.append])
    book.log("n", torch.ones(()).as_subclass(OnDevice), reduce="sum")
    book.end_step()
    dist.barrier()
    if rank == 0:
        step_until(book, lambda: records)
        assert records[0].values == {"n": 1}
        with told() as messages:
            book.close()
        assert "close() has stopped waiting for rank 1" in messages[-1]
    dist.barrier()


@on_ranks()
def test_after_an_interrupt_only_the_first_rank_writes_the_file(rank):
    with contextlib.suppress(KeyboardInterrupt), Logbook(sinks=[JsonlSink("run.jsonl")]) as book:
        for _ in book.steps([0], "val", timing=False):
            book.log("x", rank)
            raise KeyboardInterrupt
    dist.barrier()
    (path,) = Path().glob("run*")
    assert json.loads(path.read_text())["values"] == {"x": 0}


@on_ranks()
def test_a_logbook_does_not_keep_a_destroyed_groups_store_or_give_its_turn_to_a_fork(rank):
    def make():
        return Logbook()

    if rank == 0 and not (child := os.fork()):
        make().close()
        os._exit(0)
    assert rank or os.waitpid(child, 0)[1] == 0
    with make() as closed:
        closed.log("n", 1, on_epoch=True, reduce="sum")
    assert closed.read("n_epoch").value == 2
    assert closed.state_dict(sync=True)["rank"] is None
    unclosed = AdapterLogbook(Registry({}), publish=len)
    with unclosed.epoch():
        unclosed.end_step()
    store = weakref.ref(dist.distributed_c10d._get_process_group_store(dist.group.WORLD))
    dist.barrier()
    dist.destroy_process_group()
    assert store() is None
    unclosed.summary("best", 1)
    unclosed.close()


@on_ranks()
def test_a_sink_may_call_the_logbook(rank):
    def sink(record):
        records.append(record)
        if record.level == "step":
            book.summary("last", record.step)

    records = []
    with Logbook(sinks=[sink]) as book:
        steps(book, 3)
        book.flush()
    assert [it.level for it in records] == ([] if rank else ["step"] * 3 + ["summary"] * 3)


RESTARTED = """
import os, torch.distributed as dist
from hooklog import Logbook

rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
# hooklog's keys come to lie where the first attempt's are, and only gloo's own are kept apart.
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
if (rank, attempt) == (0, 0):  # it dies before it has a logbook
    store.wait(["posted"])
    for key in store.list_keys():
        if "hooklog" not in key:
            store.delete_key(key)
    os._exit(1)
book = Logbook(sinks=[lambda record: print(record.step, record.values)])
for step in range(100):
    book.log("attempt", attempt + 1, reduce="sum")
    book.end_step()
if attempt == 0:
    store.set("posted", "")
    store.wait(["never"])
# The logbook is never closed, so the last steps are delivered at the exit.
"""


def test_a_job_that_torchrun_restarts_does_not_meet_its_old_keys(tmp_path):
    (tmp_path / "train.py").write_text(RESTARTED)
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "--max-restarts=1"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
    assert done.returncode == 0, done.stderr
    lines = [line for line in done.stdout.splitlines() if "attempt" in line]
    assert lines == [f"{step} {{'attempt': 4.0}}" for step in range(100)]
