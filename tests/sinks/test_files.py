"""What `CsvSink` and `JsonlSink` have in common."""

import copy
import csv
import json
import os
import pickle
import resource
import shutil
import tracemalloc
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from hooklog import InvalidLogError, Logbook, Record
from hooklog.sinks import CsvSink, JsonlSink
from tests.sinks.loops import reinforce, train


@pytest.fixture(params=[CsvSink, JsonlSink])
def sink_type(request):
    return request.param


@pytest.fixture
def path(sink_type, tmp_path):
    return tmp_path / ("metrics.csv" if sink_type is CsvSink else "metrics.jsonl")


def rows(path):
    """Each row as (level, stage, step, epoch, values), read without hooklog."""
    with path.open(encoding="utf-8", newline="") as file:
        if path.suffix == ".jsonl":
            return [tuple(json.loads(line).values()) for line in file]
        header, *lines = csv.reader(file)
    found = []
    for level, stage, step, epoch, *cells in lines:
        values = {key: float(cell) for key, cell in zip(header[4:], cells, strict=True) if cell}
        found.append((level, stage, int(step), int(epoch), values))
    return found


def as_rows(records):
    return [(it.level, it.stage, it.step, it.epoch, it.values) for it in records]


def write(sink, records):
    for record in records:
        sink(record)


def copies(path):
    return sorted(other for other in path.parent.iterdir() if other != path)


def step(number, **values):
    return Record("step", "train", number, number, 0, values or {"loss": 1.0})


def run(value, epochs=3):
    """Records of all kinds, many at one step. Each has `value`."""
    records = []
    with Logbook(sinks=[records.append]) as book:
        for _ in range(epochs):
            with book.epoch("train"):
                for _ in range(2):
                    book.log("loss", value, on_epoch=True)
                    book.end_step()
                with book.epoch("val"):
                    book.log("score", value, on_step=True, on_epoch=True)
                    book.end_step()
                book.flush()
                book.log("lr", value, on_step=False, on_epoch=True)
        book.summary("best", value)
    return records


@contextmanager
def disk_full_at(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("loop", [train, reinforce])
def test_each_record_is_in_the_file_at_once(sink_type, path, loop):
    sink, records = sink_type(path), []

    def check(record):
        sink(record)
        records.append(record)
        assert rows(path) == as_rows(records)

    loop(check)
    assert records and not copies(path)


def test_nothing_is_written_before_the_first_record(sink_type, path):
    sink = sink_type(path.parent / "a" / "b" / path.name)
    assert not copies(path)
    sink(step(0))
    assert len(rows(path.parent / "a" / "b" / path.name)) == 1


@pytest.mark.parametrize("saved", [*range(8), 18])
@pytest.mark.parametrize("lost", [0, 1, 4, 99])
def test_a_resume_from_any_point_gives_each_row_once(sink_type, path, saved, lost):
    first, second = run(1.0)[: saved + lost], run(2.0)[saved:]
    write(sink_type(path), first)
    held = path.read_bytes() if first else None
    write(sink_type(path), second)
    assert rows(path) == as_rows(first[:saved] + second)
    kept = [rows(copy) for copy in copies(path)]
    assert kept == ([as_rows(first)] if held and len(first) > saved else [])


@pytest.mark.parametrize("saved", [0, 1, 2, 6, 7])
def test_a_rollback_with_the_same_sink(sink_type, path, saved):
    first, second = run(1.0)[:14], run(2.0)[saved:]
    write(sink_type(path), first + second)
    assert rows(path) == as_rows(first[:saved] + second)
    assert [rows(copy) for copy in copies(path)] == [as_rows(first)]


def test_a_rollback_of_one_step(sink_type, path):
    write(sink_type(path), [step(0), step(1), step(1, loss=2.0)])
    assert rows(path) == as_rows([step(0), step(1, loss=2.0)])


@pytest.mark.parametrize("on_step", [False, True])
@pytest.mark.parametrize("stopped", [4, 5, 6])
@pytest.mark.parametrize("flushes", [False, True])
def test_a_resume_drops_the_row_of_an_epoch_that_was_cut_short(
    sink_type, path, on_step, stopped, flushes
):
    def attempt(sink, first=0, last=7):
        with suppress(KeyboardInterrupt), Logbook(sinks=[sink]) as book:
            if first:
                book.load_state_dict(states[first - 1])
            for epoch in range(first // 4, 2):
                with book.epoch():
                    for number in range(max(first, 4 * epoch), 4 * epoch + 4):
                        book.log("x", number, on_step=on_step, on_epoch=True)
                        book.end_step()
                        if flushes and number == 4:
                            book.flush()
                        states[number] = book.state_dict()
                        if number == last < 7:
                            raise KeyboardInterrupt

    states, whole = {}, []
    attempt(whole.append)
    attempt(sink_type(path), last=stopped)
    attempt(sink_type(path), first=5)
    assert rows(path) == as_rows(whole)


def test_a_resume_leaves_the_rows_of_another_logbook_that_shares_the_sink(sink_type, path):
    scores = [Record("epoch", "val", at, 0, 0, {"score": 1.0}) for at in (10, 20, 30, 40)]
    write(sink_type(path), scores[:2])
    sink = sink_type(path)
    Logbook(sinks=[sink]).load_state_dict(Logbook().state_dict())
    write(sink, scores[2:])
    assert rows(path) == as_rows(scores)


def test_a_second_run_with_the_same_sink_keeps_its_first_evaluation(sink_type, path):
    def records(value):
        before, after = (Record("epoch", "val", at, 0, 0, {"score": value}) for at in (0, 1))
        return [before, step(0), step(1), after]

    write(sink_type(path), records(1.0) + records(2.0))
    assert rows(path) == as_rows(records(2.0))


def test_a_resume_that_begins_with_an_evaluation_of_its_own(sink_type, path):
    first, second = run(1.0), run(2.0)
    write(sink_type(path), first)
    write(sink_type(path), second[2:4] + second[6:8])
    assert rows(path) == as_rows(first[:2] + first[4:6] + second[2:4] + second[6:8])
    assert len(copies(path)) == 1


def test_an_evaluation_of_an_old_checkpoint_leaves_the_training_after_it(sink_type, path):
    first, again = run(1.0), run(2.0)[3]
    write(sink_type(path), first)
    write(sink_type(path), [again, Record("epoch", "test", 0, 0, 0, {"score": 3.0})])
    assert rows(path)[:-1] == as_rows([*first[:3], *first[4:], again])


def test_several_records_of_one_series_at_one_step_all_stay(sink_type, path):
    def evaluate(value):
        batches = [Record("step", "val", 5, count, 0, {"x": value}) for count in range(3)]
        return batches + 2 * [Record("epoch", "val", 5, 2, 0, {"x": value})]

    for value in (1.0, 2.0):
        write(sink_type(path), evaluate(value))
        assert rows(path) == as_rows(evaluate(value))


@pytest.mark.parametrize("saved", range(6))
def test_a_resume_of_two_stages_with_a_counter_each(sink_type, path, saved):
    records = []
    reinforce(records.append)
    write(sink_type(path), records)
    write(sink_type(path), records[saved : saved + 2])
    assert rows(path) == as_rows(records[: saved + 2])


def test_a_step_that_starts_again_in_each_epoch(sink_type, path):
    records = [Record("step", "train", n % 3, n, n // 3, {"x": n}) for n in range(9)]
    write(sink_type(path), records[:8])
    write(sink_type(path), records[6:])
    assert rows(path) == as_rows(records)


def test_a_resume_that_restores_only_the_step(sink_type, path):
    write(sink_type(path), run(1.0))
    resumed = Record("step", "train", 4, 0, 0, {"loss_step": 2.0})
    sink_type(path)(resumed)
    assert rows(path) == as_rows([*run(1.0)[:12], resumed])


def test_each_new_run_starts_afresh_and_all_earlier_ones_are_kept(sink_type, path):
    runs = [run(1.0), [step(0, renamed=2.0)], run(3.0, epochs=1)]
    write(sink_type(path), runs[0])
    write(sink_type(path), runs[1])
    assert rows(path) == as_rows(runs[1])
    assert "loss" not in path.read_text()
    write(sink_type(path), runs[2])
    assert rows(path) == as_rows(runs[2])
    assert [copy.stem for copy in copies(path)] == ["metrics.old-1", "metrics.old-2"]
    assert [rows(copy) for copy in copies(path)] == [as_rows(runs[0]), as_rows(runs[1])]


def test_a_file_that_was_sorted_by_stage_keeps_its_earlier_epochs(sink_type, path):
    records = sorted(run(1.0), key=lambda record: record.stage)
    write(sink_type(path), records)
    sink_type(path)(run(2.0)[12])
    assert [row[2] for row in rows(path) if row[:2] == ("epoch", "val")] == [1, 3]


def test_a_line_that_a_kill_cut_off_is_left_out(sink_type, path):
    records = [step(0, a=1.0, b=2.0), Record("epoch", "välid", 0, 0, 0, {"a": 1.0, "b": 2.0})]
    write(sink_type(path), records)
    whole = path.read_bytes()
    for size in range(whole.rindex(b"\n", 0, -1) + 2, len(whole) - 5):
        path.write_bytes(whole[:size])
        sink_type(path)(step(1))
        assert rows(path) == as_rows([records[0], step(1)])
        (kept,) = copies(path)
        assert kept.read_bytes() == whole[:size]
        kept.unlink()


@pytest.mark.parametrize("failing", [step(2), step(2, new=1.0), step(1)], ids=str)
def test_a_full_disk_leaves_the_file_whole(sink_type, path, failing):
    sink = sink_type(path)
    write(sink, [step(0), step(1)])
    held = path.read_bytes()
    with disk_full_at(len(held) + 3 if failing.step == 2 else 20):
        sink(failing)
    assert (path.read_bytes(), copies(path)) == (held, [])
    sink(step(3, new=2.0))
    assert rows(path) == as_rows([step(0), step(1), step(3, new=2.0)])


@pytest.mark.parametrize(
    "content",
    [
        b"step,loss\n0,1.0\n",
        b"level,message",
        b'{"level": "info", "message": "started"}',
        b'{"format": 2, "level": "step", "stage": "a", "step": 0, "epoch": 0, "values": {}}\n',
        b"format,level,stage,step,epoch\n",
        b"PK\x03\x04\xff\x00",
        b"[" * 200_000,
    ],
    ids=lambda content: str(content[:12]),
)
def test_a_file_of_another_kind_is_refused_and_left_whole(sink_type, path, content):
    made_earlier = sink_type(path)
    path.write_bytes(content)
    with pytest.raises(InvalidLogError, match=r"line 1 of .*\nThe file is left as it is"):
        sink_type(path)
    with pytest.raises(InvalidLogError, match="line 1 of"):
        made_earlier(step(0))
    assert (path.read_bytes(), copies(path)) == (content, [])


def test_a_damaged_line_is_named(sink_type, path):
    write(sink_type(path), [step(0), step(1)])
    content = path.read_bytes() + b"a note\n"
    path.write_bytes(content)
    with pytest.raises(InvalidLogError, match=f"line {len(content.splitlines())} of"):
        sink_type(path)(step(2))
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    "given", [None, 3, "", ".", "s3://a/b", "a\0b", f"{__file__}/a", os.devnull]
)
def test_the_path_must_be_a_local_file(sink_type, given):
    with pytest.raises(InvalidLogError, match="`path` must be a local file"):
        sink_type(given)


def test_a_file_that_an_editor_saves_during_the_run(sink_type, path):
    sink = sink_type(path)
    write(sink, [step(0), step(1)])
    saved = b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n").rstrip()
    path.unlink()
    path.write_bytes(saved)
    sink(step(2, new=1.0))
    assert rows(path) == as_rows([step(0), step(1), step(2, new=1.0)])
    path.unlink()
    sink(step(3))
    assert rows(path) == as_rows([step(3)])


def test_two_sinks_and_copies_of_them_lose_no_row(sink_type, path):
    sink = sink_type(path)
    sink(step(0))
    sinks = [pickle.loads(pickle.dumps(sink)), sink, copy.deepcopy(sink), sink]
    records = [step(number, **{f"k{number}": 1.0}) for number in range(1, 5)]
    for sink, record in zip(sinks, records, strict=True):
        sink(record)
    assert rows(path) == as_rows([step(0), *records])


def test_a_link_and_the_permissions_stay(sink_type, path):
    path.touch(mode=0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    write(sink_type(link), [step(0), step(1, new=1.0)])
    assert (len(rows(path)), link.is_symlink(), path.stat().st_mode & 0o777) == (2, True, 0o600)


def test_memory_does_not_grow_with_the_rows(sink_type, path):
    def peak(count):
        path.unlink(missing_ok=True)
        tracemalloc.start()
        write(sink_type(path), map(step, range(count)))
        sink_type(path)(step(count - 1))
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(3000) < peak(1000) + 50_000


def test_the_stored_sample_of_format_1_goes_on(sink_type, path):
    sample = Path(__file__).with_name(f"format-1{path.suffix}")
    shutil.copyfile(sample, path)
    sink_type(path)(Record("step", "train", 2, 2, 1, {"loss": 0.125, "=sum": 3.0, "step": 4.0}))
    assert path.read_text("utf-8").splitlines()[:-1] == sample.read_text("utf-8").splitlines()
    assert len(rows(path)[-1][-1]) == 3 and not copies(path)
