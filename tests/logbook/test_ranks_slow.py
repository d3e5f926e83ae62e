import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.logbook.programs import expected, make_program
from tests.logbook.rank_scenarios import SEEDS


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    """What each rank saw, in a run on two ranks, and in one on three that resumes it."""
    base, seen = tmp_path_factory.mktemp("ranks"), {}
    for ranks in (2, 3):
        folder = base / str(ranks)
        folder.mkdir()
        command = [sys.executable, "-m", "tests.logbook.rank_scenarios"]
        workers = [
            subprocess.Popen(
                [*command, str(rank), str(ranks), folder], cwd=Path(__file__).parents[2]
            )
            for rank in range(ranks)
        ]
        try:
            assert [worker.wait(300) for worker in workers] == [0] * ranks
        finally:
            for worker in workers:
                worker.kill()
        seen[ranks] = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
        (base / "state.json").write_text(json.dumps(seen[ranks][0]["resume"][1]))
    return seen


@pytest.fixture(params=[2, 3])
def ranks(request):
    return request.param


@pytest.fixture
def saw(launches, ranks):
    """Each rank's outcome of a scenario, and what each rank's sink received."""
    return lambda name: [
        list(each) for each in zip(*(s[name] for s in launches[ranks]), strict=True)
    ]


def test_uneven_weights_and_a_rank_without_a_batch(saw, ranks):
    read, heard = saw("weights")
    assert read == [[1.0, 1.0]] * ranks
    assert heard == [[{"constant": 1.0, "mean": 1.0}]] + [[]] * (ranks - 1)


def test_keys_meet_by_name(saw, ranks):
    assert saw("key_order_and_key_set")[0] == [[1, 100, 0, 1]] * ranks


def test_step_values_stay_local(saw, ranks):
    assert saw("step_values") == [list(range(ranks)), [[{"x": 0}]] + [[]] * (ranks - 1)]


def test_last_is_the_value_of_the_latest_step(saw, ranks):
    assert saw("last")[0] == [12] * ranks
    assert saw("last_when_compiled")[0] == [3] * ranks


def test_one_processs_state_loaded_before_the_group_starts_counts_once(saw, ranks):
    assert saw("from_one_process")[0] == [100] * ranks


def test_a_rank_that_has_ended_serves_the_flushes_of_a_longer_one(saw, ranks):
    assert saw("more_flushes_on_one_rank")[1][0] == [{"n": ranks}, {"n": 1}, {"n": 1}]


def test_collectives_do_not_grow_with_the_keys(saw, ranks):
    assert saw("collectives")[0] == [[2, 2]] * ranks


def test_sync_false_an_exception_and_close_start_no_collective(saw, ranks):
    collectives, heard = saw("alone")
    assert collectives == [0] * ranks
    assert heard[:2] == [[], [{"alone": 1}, {"interrupted": 2}, {"closed": 3}]]


def test_ranks_in_different_stages_all_raise_and_keep_their_values(saw, ranks):
    errors, heard = saw("different_stages")
    wanted = "rank 0 wants to reduce stage `test`; rank 1 wants to reduce stage `val`"
    assert all(wanted in error for error in errors)
    assert heard == [[{"x": rank}] for rank in range(ranks)]


def test_ranks_with_different_options_all_raise_or_warn(saw, ranks):
    for error in saw("different_options")[0]:
        assert error.startswith("KeyConflictError") and "(rank 0)" in error and "(rank 1)" in error
    assert saw("different_options_in_warn_mode")[0] == [[5, 1]] * ranks


def test_a_failing_sink_does_not_strand_the_other_ranks(saw, ranks):
    assert saw("failing_sink")[0] == [ranks] * ranks


def test_a_group_reduces_among_its_members(saw, ranks):
    assert saw("subgroup")[0] == {2: [[0, 1], [1, 1]], 3: [[0, 1], [3, 1], [3, 0]]}[ranks]


def test_another_ranks_partial_sums_are_refused(saw):
    own, *others = saw("another_ranks_state")[0]
    assert own is None
    assert all("partial sums of rank 0" in error for error in others)


def test_random_nestings_resumes_and_rank_splits_match_exact_arithmetic(saw, ranks):
    assert saw("random_programs")[0][0] == [expected(make_program(seed, ranks)) for seed in SEEDS]


def test_a_synced_state_keeps_its_totals_on_another_number_of_ranks(saw, ranks):
    totals, states = saw("resume")
    assert totals == [{2: 11, 3: 11 + 111}[ranks]] * ranks
    assert states == [states[0]] * ranks


def test_when_a_rank_dies_the_others_raise_and_deliver_their_own_values(launches, ranks):
    survivors = [seen["a_rank_dies"] for seen in launches[ranks][:-1]]
    assert [heard for _, heard in survivors] == [[{"x": rank}] for rank in range(ranks - 1)]
    assert all("to reduce stage `train`. One of them has died" in it for it, _ in survivors)


def test_an_exception_that_one_rank_catches_makes_all_raise_and_mixes_no_epochs(saw, ranks):
    errors, heard = saw("caught_exception")
    assert all("rank 1 wants to reduce stage `train` after 1 of its epochs" in it for it in errors)
    assert heard[:2] == [[{"epoch": 0}], [{"epoch": 0}, {"epoch": 1}]]


def test_a_window_is_one_exchange_over_all_ranks_and_so_is_the_rest_at_close(saw, ranks):
    (counts, records), *others = saw("window")[0]
    loss, tokens = {2: (2 / 3, 3), 3: (8 / 6, 6)}[ranks]

    def values(steps, last_stage):
        sums = {"total": 6 * tokens * steps, "tokens": tokens * steps, "seen": 100 * steps}
        return {"loss": loss, **sums, "last_stage": last_stage, "per_token": 6}

    assert counts == [0, 0, 2, 0]
    assert records == [[2, values(3, 1)], [3, values(1, 3)]]
    assert others == [[counts, []]] * (ranks - 1)


def test_a_rank_that_has_ended_serves_the_windows_of_a_longer_one(saw, ranks):
    steps = [{"n_step": ranks + 1}, {"n_step": 2}, {"n_step": 1}]
    assert saw("uneven_windows")[0][0] == [*steps, {"n_epoch": ranks + 4}]


def test_a_window_goes_on_after_a_resume(saw, ranks):
    assert saw("window_resumed")[0] == [[{2: 2011, 3: 3111}[ranks]] * 2] * ranks


def test_values_that_reach_no_sink_and_a_share_at_close_are_warned_of(saw):
    for rank, (loss, best, tail) in enumerate(saw("told")[0]):
        assert loss.startswith("The step value `loss` of rank 1 reaches no sink")
        assert best.startswith("The summary `best` of rank 1 reaches no sink")
        assert f"only the share of rank {rank} of `tail`" in tail


def test_the_last_rank_to_close_warns_of_a_summary_that_reached_no_sink(saw):
    (message,) = (it for messages in saw("told_without_an_exchange")[0] for it in messages)
    assert message.startswith("The summary `best` of rank 1 reaches no sink")


@pytest.mark.parametrize("slip", ["skipped_step", "skipped_flush"])
def test_ranks_that_reduce_at_different_steps_are_warned_of_it(saw, slip):
    assert all("at different steps, [0, 1" in message for (message,) in saw(slip)[0])


def test_a_metric_object_covers_all_ranks_and_each_monitor_has_it(saw, ranks):
    mean = pytest.approx({2: 2 / 3, 3: 8 / 6}[ranks])
    assert saw("metric_objects")[0] == [[mean, 0]] * ranks


def test_a_metric_object_of_one_rank_is_an_error_and_no_deadlock(saw):
    assert all("Only some ranks have logged" in it for it in saw("metric_on_one_rank")[0])


def test_a_partial_dtensor_is_refused_without_a_collective(saw):
    for whole, error, collectives in saw("dtensors")[0]:
        assert (whole, collectives) == (2, 0)
        assert "full_tensor()" in error
