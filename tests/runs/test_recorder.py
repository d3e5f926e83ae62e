import copy
import json
import multiprocessing
import pickle
import threading
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hooklog import HookLogError
from hooklog.runs import RunError, RunRecorder, _writer, compare_runs
from tests.runs.helpers import diff_values, step, stored, write

GRID = np.arange(12.0).reshape(3, 4)


class Broken:
    def to_dict(self):
        return {}["missing"]


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


@pytest.mark.parametrize(
    "array",
    [
        GRID.T,
        GRID[::-1, ::2],
        GRID.astype(">f4"),
        GRID.astype(np.float16),
        GRID.astype(np.longdouble),
        np.broadcast_to(GRID, (2, 3, 4)),
        GRID.T * (1 + 2j),
        np.array(1 - 2j),
        np.zeros((0, 2), np.complex64),
        GRID > 4,
        np.array([2**64 - 1], np.uint64),
    ],
)
def test_an_array_is_read_back_whole(tmp_path, array):
    found = stored(tmp_path, array)
    assert found.shape == array.shape and found.dtype.kind == array.dtype.kind
    assert (found == array).all()


@settings(max_examples=30)
@given(st.floats() | st.integers() | st.text() | st.just("\udcff"))
def test_a_scalar_is_read_back_exactly_from_a_log_in_ascii(tmp_path_factory, value):
    folder = tmp_path_factory.getbasetemp() / "scalars"
    assert repr(stored(folder, value)) == repr(value)
    assert (folder / "a" / "rank-0.jsonl").read_bytes().isascii()


def test_a_mask_and_dates_are_part_of_an_array(tmp_path):
    assert not diff_values(tmp_path, *(np.ma.array([0, 0], mask=[0, m]) for m in (0, 1))).ok
    assert stored(tmp_path, np.datetime64("2020-01-02")) == "2020-01-02"


def test_a_run_is_not_overwritten_unasked(tmp_path):
    write(tmp_path, (0, {"x": GRID}), (1, {"x": GRID}))
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(RunError, match="overwrite=True") as caught:
        RunRecorder(tmp_path)
    assert compare_runs(tmp_path, tmp_path).ok
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(copy, HookLogError) and copy.path == str(tmp_path)

    RunRecorder(tmp_path, rank=3, ranks=4).close()
    RunRecorder(tmp_path, overwrite=True).close()
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", "rank-0.jsonl"}


def test_overwriting_spares_the_other_ranks_of_the_new_run(tmp_path):
    for rank in (1, 0):
        with RunRecorder(tmp_path, overwrite=True, rank=rank, ranks=2) as recorder:
            recorder.dump(0, {"x": GRID})
    assert compare_runs(tmp_path, tmp_path).compared == 2


def test_the_rank_comes_from_the_launcher_unless_one_records_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "2")
    monkeypatch.setenv("WORLD_SIZE", "4")
    RunRecorder(tmp_path / "all").close()
    RunRecorder(tmp_path / "alone", ranks=1).close()
    assert [log.name for log in sorted(tmp_path.glob("*/*"))] == ["rank-2.jsonl", "rank-0.jsonl"]
    with pytest.raises(RunError, match="no rank 4 of 4"):
        RunRecorder(tmp_path, rank=4)


def test_ranks_that_the_first_launches_later_join_its_run(tmp_path, monkeypatch):
    with RunRecorder(tmp_path, overwrite=True) as first:
        for name, value in (("LOCAL_RANK", "1"), ("NODE_RANK", "0"), ("WORLD_SIZE", "2")):
            monkeypatch.setenv(name, value)
        write(tmp_path, (0, {"x": 1}))
        first.dump(0, {"x": 0})
    result = compare_runs(tmp_path, tmp_path)
    assert result.ok and result.compared == 2


def test_a_recorder_whose_run_was_overwritten_says_so(tmp_path):
    with pytest.raises(RunError, match="another recorder"), RunRecorder(tmp_path):
        write(tmp_path, step(0, x=1.0))
    assert compare_runs(tmp_path, tmp_path).ok


@pytest.mark.parametrize("overwrite", ["False", "no", 1, None])
def test_overwrite_takes_only_a_bool(tmp_path, overwrite):
    write(tmp_path, (0, {"x": 1}))
    with pytest.raises(RunError, match="overwrite must be True or False"):
        RunRecorder(tmp_path, overwrite=overwrite)
    assert compare_runs(tmp_path, tmp_path).ok


def test_a_left_over_recorder_cannot_touch_the_run_that_replaced_its_own(tmp_path):
    old = RunRecorder(tmp_path / "a")
    write(tmp_path / "a", (0, {"x": GRID}))
    old(step(0, y=1.0))
    with pytest.raises(RunError, match="another recorder"):
        old.dump(0, {"x": -GRID})
    old.close()
    assert compare_runs(tmp_path / "a", write(tmp_path / "b", (0, {"x": GRID}))).ok


def fork(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    return process


def test_a_forked_child_adds_to_the_run_and_cannot_end_it(tmp_path):
    with RunRecorder(tmp_path / "a") as recorder:
        child = fork(lambda: (recorder.dump(0, {"batch": GRID}), recorder.close()))
        child.join()
        recorder.dump(0, {"weight": -GRID})
    expected = write(tmp_path / "b", (0, {"batch": GRID, "weight": -GRID}))
    assert child.exitcode == 0 and compare_runs(tmp_path / "a", expected).ok


@pytest.mark.parametrize("kind", ["fork", "thread"])
def test_a_writer_that_outlives_the_run_is_refused_and_does_no_damage(tmp_path, kind):
    for attempt in range(10):
        recorder = RunRecorder(folder := tmp_path / str(attempt))
        writing = multiprocessing.get_context("fork").Event()

        def write_until_refused(recorder=recorder, writing=writing):
            with suppress(RunError):
                while True:
                    recorder(step(0, x=1.0))
                    writing.set()

        if kind == "fork":
            writer = fork(write_until_refused)
        else:
            (writer := threading.Thread(target=write_until_refused, daemon=True)).start()
        assert writing.wait(60)
        recorder.close()
        writer.join(60)
        assert not writer.is_alive() and not getattr(writer, "exitcode", 0)
        assert compare_runs(folder, folder).ok


def test_forks_and_threads_that_write_at_once_lose_nothing(tmp_path):
    def dump_all(recorder, name):
        for number in range(20):
            recorder.dump(number, {name: GRID + number})

    with RunRecorder(tmp_path / "a") as recorder:
        writers = [fork(partial(dump_all, recorder, name)) for name in "wx"]
        writers.append(threading.Thread(target=dump_all, args=(recorder, "y")))
        writers[-1].start()
        dump_all(recorder, "z")
        for writer in writers:
            writer.join()
    expected = write(tmp_path / "b", *(partial(dump_all, name=name) for name in "wxyz"))
    assert compare_runs(tmp_path / "a", expected).ok


def test_a_second_recorder_is_refused_while_the_first_still_writes(tmp_path):
    with RunRecorder(tmp_path) as recorder:
        with pytest.raises(RunError, match="already holds a run"):
            RunRecorder(tmp_path)
        recorder.dump(0, {"x": GRID})
    assert compare_runs(tmp_path, tmp_path).ok


def test_a_file_in_the_way_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(RunError, match="file: no run can be written"):
        RunRecorder(tmp_path / "file")


def test_a_change_of_folder_does_not_move_the_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("run", lambda _: monkeypatch.chdir(tmp_path / "run"), (0, {"x": GRID}))
    assert compare_runs(".", ".").ok


def test_an_exception_leaves_the_run_unfinished(tmp_path):
    with pytest.raises(KeyboardInterrupt), RunRecorder(tmp_path) as recorder:
        recorder(step(0, x=1.0))
        raise KeyboardInterrupt
    recorder.close()
    result = compare_runs(tmp_path, tmp_path)
    assert (result.ok, result.matched) == (False, ["x"])
    assert str(result).startswith("A is unfinished")
    with pytest.raises(RunError, match="closed"):
        recorder(step(1, x=1.0))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda r: r.dump(0, {"fine": GRID, "bad": object()}), "`bad` cannot be stored"),
        (lambda r: r.dump(0, {"fine": GRID, "bad": np.array([print])}), r"`bad\[0\]`"),
        (lambda r: r.dump(0, {"fine": GRID, "deep": nested(32)}), "more than 32 levels"),
        (lambda r: r.dump(0, {"fine": GRID, "text": "x" * 2**24}), "more than 16 MiB"),
        (lambda r: r.dump(0, {"fine": GRID, "huge": 10**5000}), "cannot be stored"),
        (lambda r: r.dump(0.5, {"x": 1}), "must be an integer"),
        (lambda r: r.dump(2**63, {"x": 1}), "must be an integer"),
        (lambda r: r.dump(0, GRID), "must be a dict"),
        (lambda r: r(step(0, x=None)), "must be numbers"),
        (lambda r: r(step(0, level="batch", x=1)), "its level"),
        (lambda r: r(step(0)._replace(values=[1.0])), "must be numbers"),
        (lambda r: r.snapshot("s", config={"c": Broken()}), "`c` cannot be stored"),
        (pickle.dumps, "one in each process"),
    ],
)
def test_a_refused_call_stores_nothing_and_the_run_goes_on(tmp_path, monkeypatch, call, words):
    monkeypatch.setattr(_writer, "_PART_BYTES", 1)
    with RunRecorder(tmp_path) as recorder:
        with pytest.raises(RunError, match=words):
            call(recorder)
        recorder.dump(np.int64(1), {"after": nested(31)})
    result = compare_runs(tmp_path, tmp_path)
    assert result.ok and result.compared == 1
    assert [path.name for path in tmp_path.iterdir()] == ["rank-0.jsonl"]


def test_a_deep_copy_of_its_owner_writes_to_the_same_run(tmp_path):
    with RunRecorder(tmp_path) as recorder:
        copy.deepcopy({"recorder": recorder})["recorder"].dump(0, {"x": 1})
    assert compare_runs(tmp_path, tmp_path).matched == ["x"]


def test_a_large_dump_is_cut_into_parts(tmp_path, monkeypatch):
    values = {f"w{i}": GRID + i for i in range(5)}
    whole = write(tmp_path / "whole", (0, values))
    monkeypatch.setattr(_writer, "_PART_BYTES", 2 * GRID.nbytes)
    cut = write(tmp_path / "cut", (0, values))
    assert len(list(cut.glob("*.safetensors"))) == 3
    assert compare_runs(whole, cut).ok


def test_a_record_is_on_disk_when_the_call_returns(tmp_path):
    with RunRecorder(tmp_path) as recorder:
        recorder(step(3, loss=np.float32(0.5)))
        last = json.loads((tmp_path / "rank-0.jsonl").read_text().splitlines()[-1])
    assert (last["step"], last["values"]) == (3, {"loss": 0.5})


def test_who_may_read_the_log_may_read_the_arrays(tmp_path):
    assert len({path.stat().st_mode for path in write(tmp_path, (0, {"x": GRID})).iterdir()}) == 1
