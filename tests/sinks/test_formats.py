"""What is particular to CSV, and to JSON Lines."""

import csv
import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hooklog import InvalidLogError, Record
from hooklog.sinks import CsvSink, JsonlSink

CLEAN = "level,stage,step,epoch,loss,acc\nstep,train,0,0,0.5,\nepoch,val,0,0,,1\n"
NOT_FINITE = Record("step", "train", 0, 0, 0, {"a": math.nan, "b": math.inf, "c": -math.inf})


def step(number, values, stage="train"):
    return Record("step", stage, number, number, 0, values)


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.reader(file))


def test_json_is_strict(tmp_path):
    JsonlSink(tmp_path / "m")(NOT_FINITE)
    row = json.loads((tmp_path / "m").read_text(), parse_constant=pytest.fail)
    assert row["values"] == {"a": "NaN", "b": "Infinity", "c": "-Infinity"}


def test_csv_tells_nan_from_no_value(tmp_path):
    sink = CsvSink(tmp_path / "m")
    sink(NOT_FINITE)
    sink(step(1, {"b": 0.1 + 0.2}))
    assert [row[4:] for row in table(tmp_path / "m")[1:]] == [
        ["nan", "inf", "-inf"],
        ["", "0.30000000000000004", ""],
    ]


def test_no_name_is_a_formula_or_a_fixed_column(tmp_path):
    keys = ["=1+1", "+a", "-a", "@a", "\t=a", " =a", "'=1+1", "epoch", 'a,"b"', "a\nb", "λ"]
    CsvSink(tmp_path / "m")(step(0, dict.fromkeys(keys, 1.0), stage="=A1"))
    header, row = table(tmp_path / "m")
    assert header[4:11] == ["'=1+1", "'+a", "'-a", "'@a", r"'\t=a", "' =a", "''=1+1"]
    assert header[11:] == ["'epoch", 'a,"b"', r"'a\nb", "λ"]
    assert row[1] == "'=A1"


names = (st.text("='\" ,\\\nxλ\udcff\ufeff") | st.text()).filter(str.strip)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(names, min_size=1, unique=True), names)
def test_any_name_finds_its_column_again(tmp_path_factory, keys, stage):
    path = tmp_path_factory.mktemp("names") / "m"
    values = {key: float(number) for number, key in enumerate(keys)}
    for number in (1, 2, 2):
        CsvSink(path)(step(number, values, stage))
    header, first, second = table(path)
    assert len(set(header)) == len(header) == 4 + len(keys)
    assert first[4:] == second[4:] == list(map(str, values.values()))


def test_a_new_key_at_every_step_costs_few_rewrites(tmp_path):
    path, rewrites = tmp_path / "m", 0
    sink = CsvSink(path)
    sink(step(0, {"class/0": 0}))
    for number in range(1, 300):
        with path.open() as before:
            sink(step(number, {f"class/{number}": number}))
            rewrites += before.readline() != path.read_text().partition("\n")[0] + "\n"
        if number % 23 == 0:
            assert len(set(map(len, table(path)))) == 1
    assert rewrites < 25
    for _ in range(2):
        header, *rows = table(path)
        for number, row in enumerate(rows[:300]):
            cells = zip(header[4:], row[4:], strict=True)
            assert [pair for pair in cells if pair[1]] == [(f"class/{number}", str(number))]
        CsvSink(path)(step(300, {"class/0": 0}))
    assert len(header) == 304


@pytest.mark.parametrize(
    "saved",
    [
        '"level","stage","step","epoch","loss","acc"\n"step","train",0,0,0.5,\nepoch,val,0,0,,1',
        "level,stage,step,epoch,loss,acc,,\nstep,train,0,0,0.5,,,\nepoch,val,0,0,,1,,\n,,,,,,,\n",
        "level, stage, step, epoch, loss, acc \rstep,train, 0.0, 0, 0.5\repoch, val, 0E+0, 0,, 1\r",
    ],
)
def test_a_csv_file_that_a_spreadsheet_saved_goes_on(tmp_path, saved):
    (tmp_path / "m").write_bytes(saved.encode())
    CsvSink(tmp_path / "m")(step(1, {"loss": 0.25}))
    assert (tmp_path / "m").read_text() == CLEAN + "step,train,1,0,0.25,\n"


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (",", ";", "must start with level,stage,step,epoch, not level;stage"),
        ("0.5", '"0,5"', "line 2 .* `loss` is '0,5', not a number"),
        ("val,0", 'val,"1,000"', "line 3 .* '1,000' is not the number of a step"),
        ("acc", "é", "not UTF-8"),
        ("acc", "loss", "two columns have one name"),
        ("acc", "", "line 3 .* a column with no name"),
        (",1\n", ",1,2\n", "line 3 .* a column with no name"),
    ],
)
def test_a_csv_file_that_is_ambiguous_is_refused_with_the_cause(tmp_path, old, new, cause):
    saved = CLEAN.replace(old, new).encode("cp1252")
    (tmp_path / "m").write_bytes(saved)
    with pytest.raises(InvalidLogError, match=cause):
        CsvSink(tmp_path / "m")(step(1, {"loss": 0.25}))
    assert (tmp_path / "m").read_bytes() == saved
