import io
import subprocess
import sys

import pytest

from hooklog import Record
from hooklog.sinks import ConsoleSink


def test_each_record_is_one_readable_line(capsys):
    sink = ConsoleSink()
    sink(Record("step", "train", 7, 7, 0, {"loss": 0.123456, "tokens": 16777226.0}))
    sink(Record("epoch", "val", 7, 2, 0, {"a\x1b[2J\nb": float("nan")}))
    sink(Record("summary", "train", 7, 7, 0, {"best": 1e-7}))
    assert capsys.readouterr().out.splitlines() == [
        "train step  7                loss=0.1235  tokens=16777226",
        r"val   epoch 0   (step 7)     a\x1b[2J\nb=nan",
        "summary                      best=1e-07",
    ]


def printed_steps(records, every):
    sink = ConsoleSink(every=every, file=(file := io.StringIO()))
    for step, stage_step, keys in records:
        sink(Record("step", "train", step, stage_step, 0, dict.fromkeys(keys, 1.0)))
    return [int(line.split()[2]) for line in file.getvalue().splitlines()]


def test_a_rare_or_late_key_is_shown_and_the_steps_stay_round():
    records = [(n, n, ["loss", *["rare"] * (n == 13), *["late"] * (n >= 5)]) for n in range(31)]
    assert printed_steps(records, every=10) == [0, 5, 10, 13, 20, 30]


@pytest.mark.parametrize(
    ("steps", "stage_steps", "printed"),
    [
        pytest.param(range(1, 32), range(31), [1, 10, 20, 30], id="counted from 1"),
        pytest.param(range(17, 41), range(17, 41), [17, 20, 30, 40], id="resume"),
        pytest.param(range(17, 41), range(24), [17, 20, 30, 40], id="resume of the step alone"),
        pytest.param(range(0, 2100, 100), range(21), [0, 1000, 2000], id="tokens"),
        pytest.param(range(1, 30, 2), range(1, 30, 2), [1, 9, 19, 29], id="window"),
        pytest.param(range(9, 40, 10), range(9, 40, 10), [9, 19, 29, 39], id="window of every"),
        pytest.param(range(24, 99, 25), range(24, 99, 25), [24, 49, 74], id="long window"),
        pytest.param(*[[*range(15), *range(7, 12)]] * 2, [0, 10, 7, 10], id="rollback"),
    ],
)
def test_round_steps_are_printed(steps, stage_steps, printed):
    records = [(*counts, ["loss"]) for counts in zip(steps, stage_steps, strict=True)]
    assert printed_steps(records, every=10) == printed


@pytest.mark.parametrize(
    ("every", "printed"), [(0, [0, 1, 2]), (1, [0, 1, 2]), (float("inf"), [0])]
)
def test_all_steps_or_only_the_first(every, printed):
    assert printed_steps([(n, n, ["loss"]) for n in range(3)], every) == printed


def test_the_columns_keep_their_order(capsys):
    sink = ConsoleSink()
    for keys in ("ba", "cab"):
        sink(Record("epoch", "val", 0, 0, 0, dict.fromkeys(keys, 1)))
    assert capsys.readouterr().out.splitlines()[1].endswith("b=1  a=1  c=1")


def test_a_line_stands_above_a_bar_on_the_same_terminal():
    code = """if True:
        import multiprocessing, sys
        from hooklog import Record
        from hooklog.sinks import ConsoleSink

        sink, record = ConsoleSink(), Record("summary", "train", 0, 0, 0, {"best": 1.0})
        sink(record)
        assert "tqdm" not in sys.modules
        from tqdm import tqdm
        sink(record)
        multiprocessing.set_start_method("spawn")
        with tqdm(total=2, bar_format="a bar that is longer than the sink's line is, {n} of 2"):
            sink(record)
    """
    output = subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.STDOUT)
    screen = []
    for line in output.decode().split("\n"):
        shown = ""
        for part in line.split("\r"):
            shown = part + shown[len(part) :]
        screen.append(" ".join(shown.split()))
    bar = "a bar that is longer than the sink's line is, 0 of 2"
    assert screen == [*3 * ["summary best=1"], bar, ""]


def test_what_the_encoding_lacks_is_escaped():
    file = io.TextIOWrapper(io.BytesIO(), "cp1252")
    ConsoleSink(file=file)(Record("summary", "train", 0, 0, 0, {"λé": 1.0}))
    assert file.buffer.getvalue().split()[1] == b"\\u03bb\xe9=1"
