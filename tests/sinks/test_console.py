import io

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


def test_step_values_are_thinned_but_a_rare_key_is_shown(capsys):
    sink = ConsoleSink(every=10)
    for step in range(25):
        values = {"loss": 1.0, "rare": 2.0} if step == 13 else {"loss": 1.0}
        sink(Record("step", "train", step, step, 0, values))
    assert [line.split()[2] for line in capsys.readouterr().out.splitlines()] == [
        "0",
        "10",
        "13",
        "23",
    ]


def test_what_the_encoding_lacks_is_escaped():
    file = io.TextIOWrapper(io.BytesIO(), "cp1252")
    ConsoleSink(file=file)(Record("summary", "train", 0, 0, 0, {"λé": 1.0}))
    assert file.buffer.getvalue().split()[1] == b"\\u03bb\xe9=1"
