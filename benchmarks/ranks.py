"""Step values on several ranks: two real ones beside an all_reduce, and many simulated ones."""

import argparse
import multiprocessing
import os
import random
import resource
import tempfile
import time
from array import array

import torch
import torch.distributed as dist
from timing import best_times

from hooklog import Logbook
from hooklog._logbook.combine import waits
from hooklog._logbook.combine.exchange import Exchange
from hooklog._logbook.combine.mailbox import Mailbox

KEYS = list("abcdefghij")


def losses(rank, steps):
    """Ten values for each step, in single precision as a model gives them."""
    rng = random.Random(rank)
    return [array("f", (rng.uniform(0, 3) for _ in KEYS)).tolist() for _ in range(steps)]


def train(book, steps):
    for values in steps:
        for key, value in zip(KEYS, values, strict=True):
            book.log(key, value)
        book.end_step()


def start_group(rank, folder):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    ports = dist.FileStore(f"{folder}/ports", 2)
    if rank == 0:
        store = dist.TCPStore("127.0.0.1", 0, 2, is_master=True, wait_for_workers=False)
        ports.set("port", str(store.port))
    else:
        store = dist.TCPStore("127.0.0.1", int(ports.get("port")), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    return store


def beside_all_reduce(rank, folder):
    start_group(rank, folder)
    steps = losses(rank, 2000)

    def with_hooklog():
        rows = []
        with Logbook(sinks=[lambda record: rows.append(record.values)]) as book:
            train(book, steps)
        return rows

    def by_hand():
        rows = []
        for values in steps:
            sums = torch.tensor(values, dtype=torch.float64)
            dist.all_reduce(sums)
            rows.append(dict(zip(KEYS, (sums / 2).tolist(), strict=True)))
        return rows

    best, rows = {}, {}
    for run in [with_hooklog, by_hand] * 7:
        dist.barrier()
        start = time.perf_counter()
        rows[run] = run()
        best[run] = min(best.get(run, 1), (time.perf_counter() - start) / len(steps))
    if rank == 0:
        assert rows[with_hooklog] == rows[by_hand]
        ours, theirs = best[with_hooklog], best[by_hand]
        print(f"two ranks: {ours * 1e6:.0f} µs a step, and {theirs * 1e6:.0f} µs with all_reduce")
        print(f"two ranks: {theirs / ours:.1f} times as fast, with the same values")
    dist.barrier()


def long_run(rank, folder, count):
    store, steps = start_group(rank, folder), losses(rank, 100)
    with Logbook(sinks=[len]) as book:
        for done in range(100, count + 1, 100):
            train(book, steps)
            dist.barrier()  # training keeps the ranks in step
            if done in (count // 100, count):
                peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
                print(
                    f"rank {rank}, {done:>9,} steps: {peak:.1f} MB, {store.num_keys()} store keys"
                )
    dist.barrier()


def on_two_ranks(function, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=function, args=(it, folder, *arguments)) for it in (0, 1)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()


def simulate(size):
    """Return the first rank's seconds for a step. The others run in turn, outside that time."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    records, books = [], []
    for rank in range(size):
        book = Logbook(sinks=[records.append])
        router = book._aggregator.router
        mailbox = Mailbox(store, "simulated/", rank, size, timeout=60)
        router.exchange = Exchange(mailbox, router.delivery, is_window=False)
        books.append((book, losses(rank, waits.HELD_STEPS)))
    best = float("inf")
    for _ in range(5):
        for book, steps in books[1:]:
            train(book, steps)
        start = time.perf_counter()
        train(*books[0])
        best = min(best, (time.perf_counter() - start) / waits.HELD_STEPS)
    mean = sum(steps[-1][0] for _, steps in books) / size
    assert len(records) == 5 * waits.HELD_STEPS and abs(records[-1].values["a"] - mean) < 1e-9
    return best


def many_ranks():
    waits.HELD = waits.IDLE = 1e6  # in turn, the ranks take far longer than side by side
    book, steps = Logbook(sinks=[len]), losses(0, 64)
    for size in (8, 64, 1024):
        seconds = simulate(size)
        alone = best_times({0: lambda: train(book, steps)})[0] / len(steps)
        ratio = f"{seconds / alone:.1f} times one process's {alone * 1e6:.0f} µs"
        print(f"{size:>4} simulated ranks: {seconds * 1e6:.0f} µs a step on the first, {ratio}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="of the long run")
    count = parser.parse_args().steps
    on_two_ranks(beside_all_reduce)
    on_two_ranks(long_run, count)
    many_ranks()
