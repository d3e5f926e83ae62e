"""One rank of a real gloo group: `python -m ... RANK RANKS FOLDER`. Writes what it saw as JSON."""

import contextlib
import json
import os
import sys
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torchmetrics
from torch.distributed.tensor import DTensor, Partial, Replicate, init_device_mesh

from hooklog import HookLogError, Logbook
from tests.logbook.programs import RULES, make_program, run

SEEDS = range(15)
SCENARIOS = []


def scenario(function):
    SCENARIOS.append(function)
    return function


@scenario
def weights(book, rank):
    with book.epoch("val"):
        if rank < 2:  # a third rank has no batch
            book.log("constant", 1.0, weight=2 - rank)
            book.log("mean", torch.tensor(3.0 * rank), weight=2 - rank)
    return [book.read(key).value for key in ("constant", "mean")]


@scenario
def key_order_and_key_set(book, rank):
    pairs = [("small", 1.0), ("large", 100.0), (f"only{rank}", rank)]
    with book.epoch("val"):
        book.log_dict(dict(reversed(pairs) if rank else pairs))
    return [book.read(key).value for key in ("small", "large", "only0", "only1")]


@scenario
def step_values(book, rank):
    book.log("x", rank, on_step=True, on_epoch=False)
    book.end_step()
    return book.read("x").value


@scenario
def last(book, rank):
    with book.epoch():
        for _ in range(0 if rank == 1 else 5):
            book.end_step()
    with book.epoch():
        for step in range(3 if rank == 1 else 1):
            book.log("x", 10 * rank + step, reduce="last")
            book.end_step()
    return book.read("x").value


@scenario
def last_when_compiled(book, rank):
    log = torch.compile(lambda x: book.log("x", x, reduce="last"), fullgraph=True, backend="eager")
    with book.epoch():
        for step in range(4):
            if step == (3 if rank == 1 else 0):
                log(torch.tensor(step))
            book.end_step()
    return book.read("x").value


@scenario
def more_flushes_on_one_rank(book, rank):
    with book.epoch():
        for _ in range(3 if rank == 1 else 1):
            book.log("n", 1, reduce="sum")
            book.flush()


@scenario
def collectives(book, rank):
    counts = []
    for keys in (1, 300):
        before = dist.group.WORLD._get_sequence_number_for_group()
        book.log_dict({f"k{number}": number for number in range(keys)})
        book.flush()
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
    return counts


@scenario
def alone(book, rank):
    before = dist.group.WORLD._get_sequence_number_for_group()
    if rank == 1:
        with book.epoch("val", sync=False), book.epoch("inner"):
            book.log("alone", 1)
        with contextlib.suppress(ZeroDivisionError), book.epoch("test"):
            book.log("interrupted", 2)
            raise ZeroDivisionError
        book.log("closed", 3)
        with warnings.catch_warnings(record=True):
            book.close()
    return dist.group.WORLD._get_sequence_number_for_group() - before


@scenario
def different_stages(book, rank):
    with book.epoch("val" if rank else "test"):
        book.log("x", rank)


@scenario
def different_options(book, rank):
    book.log("x", rank, reduce="sum" if rank else "mean")
    book.flush()


@scenario
def different_options_in_warn_mode(_, rank):
    book = Logbook(RULES, on_violation="warn")
    book.log("x", rank + 5, reduce="sum" if rank == 1 else "min", hook="test_step")
    with warnings.catch_warnings(record=True) as seen:
        book.flush()
    return [book.read("x").value, len(seen)]


@scenario
def failing_sink(_, rank):
    book = Logbook(RULES, sinks=[lambda record: 1 / 0])
    with contextlib.suppress(ZeroDivisionError), book.epoch():
        book.log("x", 1, on_step=True, reduce="sum", hook="test_step")
    return book.read("x_epoch").value


@scenario
def subgroup(_, rank):
    members = list(range(dist.get_world_size()))[1:]
    records = []
    book = Logbook(RULES, sinks=[records.append], group=dist.new_group(members))
    book.log("x", rank, reduce="sum", hook="test_step")
    book.flush()
    return [book.read("x").value, len(records)]


@scenario
def another_ranks_state(book, rank):
    book.log("x", 1)
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, book.state_dict())
    Logbook(RULES).load_state_dict(states[0])


def count_collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def messages_of(seen):
    return [str(warning.message) for warning in seen]


@scenario
def caught_exception(book, rank):
    for epoch in range(2):
        with contextlib.suppress(MemoryError), book.epoch():
            book.log("epoch", epoch)
            if (rank, epoch) == (1, 0):
                raise MemoryError


@scenario
def window(_, rank):
    records, counts = [], []
    with Logbook(sinks=[records.append], window=3) as book:
        book.derive("per_token", lambda total, tokens: total / tokens, "total", "tokens")
        for step in range(4):
            before = count_collectives()
            book.log("loss", rank, weight=rank + 1)
            book.log_dict({"total": 6 * (rank + 1), "tokens": rank + 1}, reduce="sum")
            book.log("seen", 100, reduce="sum", sync=False)
            if rank == 1:
                book.log("last_stage", step)
            book.end_step()
            counts.append(count_collectives() - before)
    return [counts, [[record.step, record.values] for record in records]]


@scenario
def uneven_windows(_, rank):
    records = []
    with Logbook(sinks=[records.append], window=2) as book, book.epoch():
        for _ in range(5 if rank == 1 else 1):
            book.log("n", 1, on_epoch=True, reduce="sum")
            book.end_step()
    return [record.values for record in records]


@scenario
def window_resumed(_, rank):
    first = Logbook(window=2)
    first.log("n", 10**rank, reduce="sum")
    first.end_step()
    totals = []
    for sync in (False, True):
        book = Logbook(window=2)
        book.load_state_dict(json.loads(json.dumps(first.state_dict(sync=sync))))
        book.log("n", 1000, reduce="sum")
        book.end_step()
        totals.append(book.read("n").value)
    return totals


@scenario
def told(_, rank):
    with warnings.catch_warnings(record=True) as seen, Logbook() as book:
        book.log("everyones", 1)
        if rank == 1:
            book.log("loss", 3)
            book.summary("best", 1)
        book.end_step()
        book.flush()
        book.log("tail", 1, on_step=False, on_epoch=True)
    return messages_of(seen)


@scenario
def told_without_an_exchange(_, rank):
    with warnings.catch_warnings(record=True) as seen, Logbook() as book:
        book.summary("everyones", 1)
        if rank == 1:
            book.summary("best", 1)
    return messages_of(seen)


@scenario
def skipped_flush(_, rank):
    with warnings.catch_warnings(record=True) as seen, Logbook() as book:
        for _ in range(rank + 1):
            book.end_step()
        book.flush()
    return messages_of(seen)


@scenario
def skipped_step(_, rank):
    with warnings.catch_warnings(record=True) as seen, Logbook(window=1) as book:
        book.end_step(rank)
    return messages_of(seen)


@scenario
def metric_objects(book, rank):
    metric, best = torchmetrics.MeanMetric(), book.monitor("mean", stage="val")
    with book.epoch("val"):
        book.log("mean", metric)
        metric.update(torch.full((rank + 1,), float(rank)))
    return [best.best, metric.update_count]


@scenario
def metric_on_one_rank(book, rank):
    with warnings.catch_warnings(record=True), book.epoch("val"):
        if rank == 0:
            book.log("mean", torchmetrics.MeanMetric())


@scenario
def dtensors(book, rank):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    whole = DTensor.from_local(torch.tensor(2.0), mesh, [Replicate()])
    partial = DTensor.from_local(torch.tensor(2.0), mesh, [Partial()])
    before = count_collectives()
    book.log("whole", whole)
    try:
        book.log("partial", partial)
    except HookLogError as error:
        return [book.peek("whole"), str(error), count_collectives() - before]


@scenario
def random_programs(_, rank):
    return [run(make_program(seed, dist.get_world_size()), rank) for seed in SEEDS]


def main(rank, ranks, folder):
    resumed, saved = Logbook(RULES), folder.parent / "state.json"
    if saved.exists():  # before the group starts, when each process looks like the first
        resumed.load_state_dict(json.loads(saved.read_text()))
    single, from_single = Logbook(RULES), Logbook(RULES)
    single.log("n", 100, reduce="sum", hook="test_step")
    from_single.load_state_dict(single.state_dict())
    store = f"file://{folder}/store"
    dist.init_process_group("gloo", store, timedelta(seconds=120), ranks, rank)
    seen = {}
    for function in SCENARIOS:
        records = []
        book = Logbook(RULES, sinks=[records.append])
        try:
            with book.hook("validation_step"):
                outcome = function(book, rank)
        except HookLogError as error:
            outcome = f"{type(error).__name__}: {error}"
        seen[function.__name__] = [outcome, [record.values for record in records]]

    from_single.flush()
    seen["from_one_process"] = [from_single.read("n").value, None]
    with resumed.epoch():
        resumed.log("total", 10**rank, reduce="sum", hook="test_step")
        state = resumed.state_dict(sync=True)
    seen["resume"] = [resumed.read("total").value, state]

    if rank == ranks - 1:
        (folder / f"{rank}.json").write_text(json.dumps(seen))
        os._exit(0)
    records = []
    try:
        with Logbook(RULES, sinks=[records.append]) as book, book.epoch():
            book.log("x", rank, hook="test_step")
    except HookLogError as error:
        seen["a_rank_dies"] = [str(error), [record.values for record in records]]
    (folder / f"{rank}.json").write_text(json.dumps(seen))
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
