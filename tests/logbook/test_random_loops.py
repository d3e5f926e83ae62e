import json

import pytest

from hooklog import Logbook
from tests.logbook.loops import Call, RandomLoop, run


def uninterrupted(loop):
    """The records, and for each call the state saved in it and how many records came before."""
    records, checkpoints = [], []
    with Logbook(loop.registry(), sinks=[records.append], window=loop.window) as book:
        run(book, loop.calls, lambda _: checkpoints.append((book.state_dict(), len(records))))
    return records, checkpoints


def test_random_loops_give_the_records_that_their_nesting_implies():
    for seed in range(200):
        loop, records = RandomLoop(seed), []
        with Logbook(loop.registry(), sinks=[records.append], window=loop.window) as book:
            run(book, loop.calls)
        got = [(r.level, r.stage, r.step, r.epoch, r.values) for r in records]
        assert got == loop.expected, seed


@pytest.mark.parametrize("repeats_begin_hooks", [False, True])
def test_a_state_saved_inside_any_hook_resumes_to_the_uninterrupted_records(repeats_begin_hooks):
    for seed in range(20):
        loop = RandomLoop(seed)
        records, checkpoints = uninterrupted(loop)
        registry = loop.registry()
        for position, (state, done) in enumerate(checkpoints):
            later, calls = [], loop.calls[position + 1 :]
            if repeats_begin_hooks:
                calls = [Call("start"), *loop.calls[position].again, *calls]
            with Logbook(registry, sinks=[later.append], window=loop.window) as book:
                book.load_state_dict(json.loads(json.dumps(state, allow_nan=False)))
                run(book, calls)
            assert later == records[done:], (seed, position)
