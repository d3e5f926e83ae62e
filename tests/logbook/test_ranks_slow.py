"""Values on several ranks. test_waiting_slow.py has the ranks that are late, absent or dead."""

import contextlib
import json
import math
import random
import time
from fractions import Fraction
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from hooklog import InvalidLogError, KeyConflictError, Logbook, LogbookStateError
from hooklog.integration import AdapterLogbook
from tests.logbook.programs import RULES, exactly, expected, make_program, run
from tests.logbook.ranks import curve, hurry, launch, on_ranks, signal, told, wait_for

EPOCH = {"on_step": False, "on_epoch": True}


def on_first(rank, wanted):
    return [] if rank else wanted


def collectives():
    return dist.group.WORLD._get_sequence_number_for_group()


def random_steps(rank):
    """What a rank logs in each of its steps: any number of values of each reduction."""
    rng = random.Random(rank)

    def number():
        value = rng.uniform(-1, 1) * 10.0 ** rng.randrange(-9, 9)
        return rng.choice([value, torch.tensor(value).item(), 2**60 + rng.randrange(99)])

    return [
        [
            (key, number(), rng.choice([1, 1, 7, rng.random()]))
            for key in rng.sample(["mean", "sum", "min", "max", "last"], rng.randrange(6))
            for _ in range(rng.choice([1] * 8 + [3, 300]))
        ]
        for _ in range(130 + 7 * rank)
    ]


def exact_steps(rank, window):
    records, before = [], collectives()
    with Logbook(sinks=[records.append], window=window) as book:
        for step in random_steps(rank):
            for key, value, weight in step:
                book.log(key, value, reduce=key, weight=weight)
            book.end_step()
    assert collectives() == before
    if rank:
        assert not records
        return
    wanted, everyone = [], [random_steps(it) for it in range(3)]
    for start in range(0, 144, window or 1):
        found, steps = {}, range(start, min(start + (window or 1), 144))
        for step in steps:
            for theirs in everyone[::-1]:  # among equally new values, `last` is the lowest rank's
                for key, *numbers in theirs[step] if step < len(theirs) else []:
                    found.setdefault(key, []).append(list(map(Fraction, numbers)))
        if found:
            wanted.append((steps[-1], {key: float(exactly(key, found[key])) for key in found}))
    assert curve(records) == wanted


@pytest.mark.parametrize(("window", "tcp"), [(None, False), (5, True)])
def test_uneven_steps_keys_and_weights_give_exact_step_values_with_no_collective(window, tcp):
    assert launch(exact_steps, window, size=3, tcp=tcp) == [0] * 3


@on_ranks(3)
def test_random_nestings_resumes_and_rank_splits_match_exact_arithmetic(rank):
    hurry(HELD=0.05, DROPPED=0.05)  # the programs save and drop logbooks amid uneven steps
    for seed in range(15):
        program = make_program(seed, 3)
        assert run(program, rank) == on_first(rank, expected(program))


@on_ranks(3)
def test_ranks_that_log_alike_give_sums_means_and_the_lowest_ranks_value(rank):
    records = []
    with Logbook(sinks=[records.append]) as book:
        book.derive("per_token", lambda loss, tokens: loss / tokens, "loss", "tokens")
        for step in range(70):
            book.log("loss", 0.1 * rank + step, weight=rank + 1)
            book.log("tokens", 100, reduce="sum")
            book.log("seen", 5 + rank, reduce="sum", sync=False)
            book.log("norm", [1, math.inf, 3][rank], reduce="finitemean")
            book.end_step()
            assert book.read("loss").value == 0.1 * rank + step
    assert len(records) == (0 if rank else 70)
    for step, values in curve(records):
        loss = float(exactly("mean", [(Fraction(0.1 * it + step), it + 1) for it in range(3)]))
        assert values == {
            "loss": loss,
            "tokens": 300,
            "seen": 5,
            "norm": 2,
            "per_token": loss / 300,
        }


@on_ranks(3)
def test_epoch_values_meet_by_name_and_every_rank_reads_them(rank):
    records, pairs = [], [("small", 1.0), ("large", 100.0), (f"only{rank}", rank)]
    with Logbook(sinks=[records.append]) as book, book.epoch("val"):
        if rank < 2:  # the third has no batch
            book.log_dict(dict(reversed(pairs) if rank else pairs))
            book.log("mean", torch.tensor(3.0 * rank), weight=2 - rank)
    wanted = {"small": 1, "large": 100, "only0": 0, "only1": 1, "mean": 1}
    assert book.results("val") == wanted
    assert [record.values for record in records] == on_first(rank, [wanted])


@on_ranks()
def test_last_is_the_value_of_the_latest_step_also_when_compiled(rank):
    book = Logbook()
    log = torch.compile(
        lambda x: book.log("y", x, reduce="last", **EPOCH), fullgraph=True, backend="eager"
    )
    with book, book.epoch():
        for step in range(3 if rank else 1):
            book.log("x", 10 * rank + step, reduce="last", **EPOCH)
            log(torch.tensor(10 * rank + step))
            book.end_step()
    assert book.results("train") == {"x": 12, "y": 12}


@on_ranks()
def test_records_keep_the_order_of_their_steps_around_evaluations_and_summaries(rank):
    records = []
    with Logbook(sinks=[records.append]) as book:
        for step in range(4):
            book.log("n", 1, reduce="sum")
            book.end_step()
            if step == 0 and rank == 0:
                book.summary("early", 1)
                signal("summarised")
            if step == 1 and rank == 0:
                with book.epoch("test", sync=False):
                    book.log("alone", 1)
            if step == 2:
                for _ in book.steps(range(2 + rank), "val", timing=False):
                    book.log("n", 1, on_step=True, reduce="sum")
            wait_for("summarised")
    steps = [(2, {"n_step": n}) for n in (2, 2, 1)]
    wanted = [(0, {"n": 2}), (0, {"early": 1}), (1, {"n": 2}), (1, {"alone": 1}), (2, {"n": 2})]
    wanted += [*steps, (2, {"n_epoch": 5}), (3, {"n": 2})]
    assert [(record.step, record.values) for record in records] == on_first(rank, wanted)


@on_ranks()
def test_steps_meet_by_their_numbers_and_go_on_after_a_rollback(rank):
    records = []
    with told(), Logbook(sinks=[records.append]) as book:
        for step in (10, 20, 30, 30, 20, 30):
            if (rank, step) != (0, 10):
                book.log("n", 1, reduce="sum")
                book.end_step(step)
    wanted = [(10, {"n": 1})] + [(step, {"n": 2}) for step in (20, 30, 30, 20, 30)]
    assert curve(records) == on_first(rank, wanted)


@on_ranks()
def test_ranks_that_number_their_steps_differently_are_told(rank):
    with told() as messages, Logbook() as book:
        for step in range(5):
            book.log("loss", 1)
            book.end_step(10 * step + rank)
    assert ["same number on every rank" in it for it in messages] == on_first(rank, [True])


@on_ranks()
def test_a_value_that_one_rank_logs_after_the_loop_moves_the_next_step_on_all(rank):
    records = []
    with Logbook(sinks=[records.append]) as book:
        for epoch in range(2):
            with book.epoch():
                book.log(["a", "n"][epoch], 1, reduce="sum")
                book.end_step()
                if (rank, epoch) == (1, 0):
                    book.log("n", 1, reduce="sum")
    assert curve(records) == on_first(rank, [(0, {"a": 2}), (1, {"n": 1}), (2, {"n": 2})])


def join(rank, window, wanted):
    model, records = DistributedDataParallel(torch.nn.Linear(2, 1)), []
    with Logbook(sinks=[records.append], window=window) as book:
        for _ in range(2):
            with Join([model]):
                for batch in book.steps(torch.ones(5 - 2 * rank, 2), timing=False):
                    model(batch).sum().backward()
                    book.log("n", 1, on_epoch=True, reduce="sum")
            dist.barrier()
            assert book.results("train") == {"n_epoch": 8}
        assert book.step == 10
    assert [(step, it["n_step"]) for step, it in curve(records)] == on_first(rank, wanted)


@pytest.mark.parametrize(
    ("window", "wanted"),
    [
        (None, list(enumerate([2, 2, 2, 1, 1] * 2))),
        (2, [(1, 4), (3, 3), (4, 1), (6, 4), (8, 3), (9, 1)]),
    ],
)
def test_a_loop_over_steps_inside_join_ends_and_the_ranks_go_on_from_the_longest(window, wanted):
    assert launch(join, window, wanted, size=2) == [0, 0]


@on_ranks()
def test_under_fsdp2_a_mesh_is_the_group_and_a_partial_dtensor_is_refused(rank):
    mesh, records = init_device_mesh("cpu", (2,)), []
    model = fully_shard(torch.nn.Linear(2, 2), mesh=mesh)
    with Logbook(sinks=[records.append], group=mesh) as book:
        for batch in book.steps(torch.ones(3, 2), timing=False):
            model(batch).sum().backward()
            book.log("n", rank + 1, reduce="sum")
            book.log("whole", DTensor.from_local(torch.tensor(2.0), mesh, [Replicate()]))
        before = collectives()
        with pytest.raises(InvalidLogError, match="full_tensor"):
            book.log("partial", DTensor.from_local(torch.tensor(2.0), mesh, [Partial()]))
        assert collectives() == before
    assert curve(records) == on_first(rank, [(it, {"n": 3, "whole": 2}) for it in range(3)])
    with pytest.raises(InvalidLogError, match="mesh of 2 dimensions"):
        Logbook(group=init_device_mesh("cpu", (1, 2)))


@on_ranks(3)
def test_a_subgroup_and_two_logbooks_keep_apart_and_an_outsider_writes_to_no_sink(rank):
    group, records = dist.new_group([1, 2]), {"sub": [], "a": [], "b": []}
    sub = Logbook(sinks=[records["sub"].append], group=group)
    a, b = Logbook(sinks=[records["a"].append]), Logbook(sinks=[records["b"].append])
    best = sub.monitor("n", stage="val", patience=1)
    with sub, a, b:
        for book, n in [(sub, 1), (a, 10), (b, 100)][:: -1 if rank else 1]:
            book.log("n", n, reduce="sum")
            book.end_step()
        with sub.epoch("val"):
            sub.log("n", 1, reduce="sum")
        sub.summary("best", 1)
    found = {name: [next(iter(it.values.values())) for it in records[name]] for name in records}
    wanted = [{"a": [30], "b": [300]}, {"sub": [2, 2, 1]}, {}][rank]
    assert found == {"sub": [], "a": [], "b": []} | wanted
    with contextlib.nullcontext() if rank else pytest.raises(LogbookStateError):
        assert not best.should_stop


@on_ranks()
def test_logbooks_pair_up_across_branches_and_past_one_that_stayed_on_its_rank(rank):
    records = []
    if rank == 0:
        with Logbook() as alone, alone.epoch("test", sync=False):
            alone.log("x", 1)
        book = Logbook(sinks=[records.append])
    else:
        book = Logbook()
    with book:
        book.log("n", 1, reduce="sum")
        book.end_step()
    assert curve(records) == on_first(rank, [(0, {"n": 2})])


@on_ranks()
def test_logbooks_that_would_pair_up_wrongly_are_refused(rank):
    extra = None if rank else Logbook()
    book = Logbook()
    if rank == 0:
        book.log("x", 1)
        signal("logged")
    else:
        wait_for("logged")
        with pytest.raises(LogbookStateError, match="in a function of its own"):
            book.log("x", 1)
    del extra


@on_ranks(3)
def test_any_rank_reads_a_reduced_window_while_the_first_is_busy(rank):
    with Logbook(window=2) as book:
        book.derive("twice", lambda n: 2 * n, "n")
        for step in range(200):
            book.log("n", 10**rank, reduce="sum")
            if (rank, step) == (2, 0):
                book.log("once", 7)
            book.end_step()
        if rank == 1:
            assert book.read("n") == (222, "step", "train", 199, 0)
            assert (book.read("twice").value, book.read("once")[::3]) == (444, (7, 1))
        dist.barrier()
        book.log("n", 1, reduce="sum")
        book.end_step()
    assert book.read("n").value == 3


@on_ranks()
def test_a_rank_that_has_ended_serves_the_flushes_and_windows_of_a_longer_one(rank):
    records, read = [], []
    with Logbook(sinks=[records.append], window=1) as book, book.epoch():
        for _ in range(3 if rank else 1):
            book.log("n", 1, on_epoch=True, reduce="sum")
            book.end_step()
            read.append(book.read("n_step").value)
            book.flush()
    assert read == [[2], [2, 1, 1]][rank]
    wanted = [(step, {key: n}) for step, n in enumerate([2, 1, 1]) for key in ("n_step", "n_epoch")]
    assert [(record.step, record.values) for record in records] == on_first(rank, wanted)


def flush_uneven_steps(rank, window):
    records = []
    with told(), Logbook(sinks=[records.append], window=window) as book:
        for count in (3 - 2 * rank, 1 + rank):
            for _ in range(count):
                book.log("n", 1, reduce="sum")
                book.end_step()
            book.flush()
            assert len(records) == (0 if rank else book.step)
    assert curve(records) == on_first(rank, list(enumerate({"n": n} for n in (2, 1, 1, 2, 1))))


@pytest.mark.parametrize("window", [None, 1])
def test_after_a_flush_all_steps_have_arrived_and_none_comes_twice(window):
    assert launch(flush_uneven_steps, window, size=2) == [0, 0]


@on_ranks(tcp=True)
def test_close_reduces_what_is_left_also_after_the_group_has_gone(rank):
    records = []
    with Logbook(sinks=[records.append]) as book:
        book.log("tail", rank, **EPOCH)
        book.log("n", 1, reduce="sum")
        book.summary("everyones", rank)
        if rank == 1:
            book.summary("best", 7)
        dist.destroy_process_group()
    wanted = [{"everyones": 0}, {"n": 2}, {"tail": 0.5}, {"best": 7}]
    assert [record.values for record in records] == on_first(rank, wanted)
    assert book.read("tail").value == 0.5


@on_ranks()
def test_a_rate_is_the_sum_of_all_ranks_over_the_longest_time(rank):
    records = []
    with Logbook(sinks=[records.append]) as book:
        started = time.perf_counter()
        for _ in book.steps([0]):
            time.sleep(0.2 * rank)
            book.log("samples", 100, on_epoch=True, reduce="rate")
        book.results("train")
        seconds = time.perf_counter() - started
    for record in records:
        assert 200 / (seconds + 0.2) < record.values[f"samples_{record.level}"] <= 200 / 0.2
    assert len(records) == (0 if rank else 2)


@on_ranks()
def test_different_options_are_an_error_or_in_warn_mode_a_summary(rank):
    reduce = "sum" if rank else "min"
    with pytest.raises(KeyConflictError, match=r"(?s)\(rank 0\).*\(rank 1\)"):
        book = Logbook()
        with book.epoch("val"):
            book.log("x", rank, reduce=reduce)
    with told() as messages, Logbook(on_violation="warn") as book:
        book.log("x", rank + 5, on_epoch=True, reduce=reduce)
        book.end_step()
    assert book.read("x_epoch").value == 5
    assert len(messages) == 1


@on_ranks()
def test_a_failing_sink_does_not_strand_the_other_ranks(rank):
    book = Logbook(sinks=[lambda record: 1 / 0])
    with contextlib.nullcontext() if rank else pytest.raises(ZeroDivisionError), book.epoch():
        for _ in range(30):
            book.log("x", 1, on_epoch=True, reduce="sum")
            book.end_step()
    assert book.read("x_epoch").value == 60


@on_ranks()
def test_ranks_that_flush_at_different_steps_or_differ_in_window_are_told(rank):
    with told() as messages, Logbook() as book:
        for _ in range(rank + 1):
            book.end_step()
        book.flush()
    assert ["at different steps, [0, 1]" in it for it in messages] == [True]
    with pytest.raises(LogbookStateError, match="differ in `window`"):
        Logbook(window=rank + 1).flush()


@on_ranks()
def test_a_metric_object_covers_all_ranks_and_on_one_rank_it_is_an_error(rank):
    metric, book = torchmetrics.MeanMetric(), Logbook()
    best = book.monitor("mean", stage="val")
    with book.epoch("val"):
        book.log("mean", metric)
        metric.update(torch.full((rank + 1,), float(rank)))
    assert (best.best, metric.update_count) == (pytest.approx(2 / 3), 0)
    with told(), pytest.raises(LogbookStateError, match="Only some ranks"), book.epoch("test"):
        if rank == 0:
            book.log("mean", metric)


@on_ranks()
def test_should_stop_is_refused_after_an_epoch_of_one_rank_and_best_is_not(rank):
    with Logbook() as book:
        best = book.monitor("loss", stage="val", patience=1)
        book.end_step()
        if rank == 0:
            with book.epoch("val", sync=False):
                book.log("loss", 1)
            assert best.improved
            with pytest.raises(LogbookStateError, match="without sync=False"):
                _ = best.should_stop
            book.load_state_dict(book.state_dict())
            with pytest.raises(LogbookStateError, match="without sync=False"):
                _ = best.should_stop


@on_ranks()
def test_a_batch_in_which_only_the_last_rank_has_logged_is_saved_as_done(rank):
    with Logbook() as first:
        for _ in first.steps(range(2), timing=False):
            if rank:
                first.log("loss", 1)
            state = first.state_dict(sync=True)
    with Logbook() as book:
        book.load_state_dict(state)
        assert book.step == 2


def save_in_mid_epoch(rank, folder):
    with Logbook(window=2) as book, book.epoch():
        book.log("n", 10**rank, on_epoch=True, reduce="sum")
        book.end_step()
        Path(folder, f"{rank}.json").write_text(json.dumps(book.state_dict()))
        whole = book.state_dict(sync=True)
        if rank == 1:
            Path(folder, "whole.json").write_text(json.dumps(whole))


def resume_in_mid_epoch(rank, folder):
    size = dist.get_world_size()
    cases = [
        ("whole", 11, False),
        ("0", 1, (rank, size) != (0, 2)),
        ("1", 10, (rank, size) != (1, 2)),
    ]
    for name, total, is_told in cases + [(rank, 11, False)] * (size == 2):
        with told() as messages, Logbook(window=2) as book:
            book.load_state_dict(json.loads(Path(folder, f"{name}.json").read_text()))
            with book.epoch():
                book.log("n", 100, on_epoch=True, reduce="sum")
                book.end_step()
        assert book.read("n_step").value == book.read("n_epoch").value == total + 100 * size
        assert ["sync=True" in it for it in messages] == [True] * is_told


def test_any_state_loads_on_any_rank_and_number_of_ranks_and_says_what_it_lacks(tmp_path):
    assert launch(save_in_mid_epoch, tmp_path, size=2) == [0, 0]
    for size in (1, 2, 3):
        assert launch(resume_in_mid_epoch, tmp_path, size=size) == [0] * size


@on_ranks()
def test_a_state_that_is_loaded_before_the_group_starts_counts_once(rank):
    dist.barrier()  # or the other rank may still be connecting
    dist.destroy_process_group()
    first, book = Logbook(), Logbook()
    first.log("n", 100, reduce="sum", **EPOCH)
    book.load_state_dict(first.state_dict())
    dist.init_process_group("gloo", f"file://{Path.cwd()}/second", rank=rank, world_size=2)
    book.flush()
    assert book.read("n").value == 100


@on_ranks()
def test_the_first_rank_saves_alone_only_once_its_sinks_have_the_steps_so_far(rank):
    hurry(HELD=30)
    records = []
    with Logbook(sinks=[records.append]) as book:
        for _ in range(5):
            book.log("n", 1, reduce="sum")
            book.end_step()
        if rank == 0:
            state = book.state_dict()
            assert curve(records) == [(step, {"n": 2}) for step in range(5)]
            AdapterLogbook(RULES, publish=print, alone=True).load_state_dict(state)
        dist.barrier()


@on_ranks(3, tcp=True)
def test_the_store_stays_flat_and_is_all_but_empty_after_the_close(rank):
    store, sizes = dist.distributed_c10d._get_default_store(), []
    dist.barrier()
    before = store.num_keys()
    dist.barrier()
    for window in (None, 1):
        with Logbook(window=window) as book:
            for _ in range(2):
                for step in book.steps(range(1000)):
                    book.log("x", 1.0, on_epoch=True)
                    if step % 50 == 0:
                        dist.barrier()  # as training does
                        sizes.append(store.num_keys() - before)
    dist.barrier()
    assert max(sizes[:40]) < 40 and max(sizes[40:]) < 3 * 300
    left = [key for key in store.list_keys() if "hooklog" in key and "/made by/" not in key]
    assert len(left) == 2, left  # each logbook's turn
    dist.barrier()  # the store ends with the first rank


@on_ranks(3)
def test_an_adapter_shares_steps_looks_at_an_epoch_and_gathers_in_time(rank):
    published = []
    book = AdapterLogbook(RULES, publish=published.append)
    with book.epoch(), book.hook("training_step"):
        for step in range(2):
            book.log("n", 10**rank, on_epoch=True, reduce="sum")
            if step == 0 and rank:
                book.log("rare", rank)
            book.share_step()
            book.end_step()
            assert book.last_step()["n_step"] == 10**rank
        if rank == 2:
            assert book.shared_values() == {"n_step": 111, "rare": 1.5}
        book.flush(keep=True)
    assert curve(published, "epoch") == [(1, {"n_epoch": 222})] * 2
    assert book.gather(rank) == [0, 1, 2]
    if rank < 2:
        wait_for("ready")
        signal(f"here-{rank}")
        wait_for(f"here-{1 - rank}")
        assert book.gather(rank, patience=1) == [0, 1, None]
    signal("ready") if rank == 2 else None
