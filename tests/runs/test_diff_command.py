import json
import math

import pytest

from hooklog import Logbook
from hooklog._cli.main import main
from hooklog.runs import RunRecorder, compare_runs
from tests.runs.helpers import step, write


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a", *(step(i, loss=1.0, time=1.0) for i in range(3)))
    write("b", *(step(i, loss=1.0 + (i == 1) / 8, time=1.0 + (i == 1)) for i in range(3)))


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("a a", 0),
        ("a b", 1),
        ("a b --atol 1", 0),
        ("a b --rtol 0.5", 0),
        ("a b --atol 0.2", 1),
        ("a b --atol 0.2 --atol t*=inf", 0),
        ("a b --atol 9 --atol loss=0", 1),
        ("a b --ignore time --atol 0.2", 0),
        ("a b --step 0", 0),
        ("a b --step 1", 1),
        ("a b --step 9", 1),
        ("a b --since 2", 0),
        ("a b --atol -1", 2),
        ("a nowhere", 2),
    ],
)
def test_the_exit_status_tells_equal_from_different_from_failed(capsys, arguments, status):
    assert main(["diff", *arguments.split()]) == status
    out, err = capsys.readouterr()
    assert (bool(out), err.startswith("hooklog: ")) == (status < 2, status == 2)


def test_the_first_divergence_is_on_top_and_each_difference_has_its_size(capsys):
    main(["diff", "a", "b"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].startswith("First divergence at step 1: `loss`")
    assert lines[-2:] == [
        "  step 1: `loss`: A 1.0, B 1.125, off by 0.125; 1 of 3 values differ",
        "  step 1: `time`: A 1.0, B 2.0, off by 1; 1 of 3 values differ",
    ]


def test_the_json_is_strict(capsys):
    write("c", step(0, loss=math.nan), step(1, loss=3.0, time=2.0))
    assert main(["diff", "a", "c", "--format", "json"]) == 1
    report = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (report["format"], report["ok"], report["first_divergence"]["step"]) == (1, False, 0)
    assert [(each["key"], each["size"]) for each in report["mismatched"]] == [
        ("loss", None),
        ("time", 1.0),
    ]


def test_a_page_that_cannot_be_written_does_not_cost_the_report(capsys, tmp_path):
    assert main(["diff", "a", "b", "--html", "page.html"]) == 1
    assert "<svg" in (tmp_path / "page.html").read_text()
    capsys.readouterr()
    for path in ("no/page.html", "a", "/dev/full"):
        assert main(["diff", "a", "b", "--html", path]) == 2
        out, err = capsys.readouterr()
        assert out.startswith("First divergence") and f"{path}: the page cannot be written" in err


def plain_loop(recorder, timing=True):
    with Logbook(sinks=[recorder]) as book:
        for batch in book.steps(range(3), timing=timing):
            with book.timer("forward"):
                book.log("loss", batch)
            book.log("time/samples_per_second", 8, reduce="rate")
        for batch in book.steps(range(2), "val", timing=timing):
            book.log("accuracy", batch)


def test_the_times_of_a_plain_loop_are_left_out_and_named(capsys):
    write("a", plain_loop)
    write("b", plain_loop)
    write("untimed", lambda recorder: plain_loop(recorder, timing=False))
    assert main(["diff", "a", "b", "--atol", "0", "--rtol", "0"]) == 0
    assert capsys.readouterr().out.splitlines()[:2] == [
        "The runs match.",
        "Wall-clock times were left out: `time/data`, `time/forward`, `time/samples_per_second`, "
        "`time/step`, `val/time/data`, `val/time/step`.",
    ]
    result = compare_runs("a", "untimed")
    assert result.ok and result.matched == ["loss", "val/accuracy"]
    assert "times were left out" in result.html()


def test_a_summary_with_the_name_of_a_rate_is_compared():
    def loop(total):
        def record(recorder):
            with Logbook(sinks=[recorder]) as book:
                book.derive("minutes", lambda seconds: seconds / 60, "time/total")
                book.log("tokens", 8, reduce="rate")
                book.end_step()
                book.summary("tokens", total)
                book.summary("time/total", total)

        return record

    result = compare_runs(write("a", loop(8)), write("b", loop(9)))
    assert [(each.section, each.key) for each in result.mismatched] == [("summary", "tokens")]


def test_the_baseline_fixture_leaves_times_out(hooklog_baseline, tmp_path):
    with hooklog_baseline(write(tmp_path / "baseline", plain_loop), atol=0) as recorder:
        plain_loop(recorder)


def test_only_a_logbooks_time_keys_are_left_out_and_they_alone_do_not_pass():
    for name, x in (("a", 1), ("b", 2)):
        write(name, step(0, **{"time/x": x, "lifetime/x": x}), (0, {"time/x": x}))
        with RunRecorder(f"times-{name}") as recorder:
            recorder(step(0, **{"time/x": 1}))
    found = [(each.section, each.key) for each in compare_runs("a", "b").mismatched]
    assert found == [("step", "lifetime/x"), ("dump", "time/x")]
    assert str(compare_runs("times-a", "times-b")).startswith("Nothing was compared")


@pytest.mark.parametrize("window", [None, 2])
def test_a_rate_is_left_out_at_both_levels_and_in_its_own_stage_alone(window):
    def loop(recorder):
        with Logbook(sinks=[recorder], window=window) as book:
            for _ in book.steps(range(4), timing=False):
                book.log("samples", 8, reduce="rate")
                book.log("tokens", 8, reduce="rate", on_epoch=True)
            for _ in book.steps(range(2), "val", timing=False):
                book.log("samples", 8, reduce="sum")

    result = compare_runs(write("a", loop), write("b", loop), atol=0, rtol=0)
    assert result.ok and result.matched == ["val/samples"]
    assert result.left_out == [
        "time/rate/samples",
        "time/rate/tokens_epoch",
        "time/rate/tokens_step",
    ]
