import json
import math
import os
import random
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from hooklog.runs import RunError, compare_runs
from tests.runs.helpers import step, write

STORED = Path(__file__).with_name("format-1")
LOG, ARRAYS = "rank-0.jsonl", "rank-0.000000.safetensors"
LINES = (STORED / LOG).read_bytes().splitlines(keepends=True)


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED, tmp_path / "run")


def refused(run, file, words):
    with pytest.raises(RunError, match=words) as caught:
        compare_runs(STORED, run)
    assert caught.value.path == str(run / file)
    return caught.value


def test_a_run_stored_in_the_first_format_opens_with_its_values():
    """Never record this run again: it is what users have on their disks."""
    seen = {}

    def note(section, key, a, b):
        seen.setdefault(f"{section}:{key}", []).append(a.tolist() if np.ndim(a) else a)

    assert compare_runs(STORED, STORED, compare=note).ok
    assert math.isnan(seen["step:loss"].pop())
    assert len(seen.pop("random:python")) == len(seen.pop("random:numpy")) == 1
    assert seen == {
        "step:loss": [0.5, math.inf],
        "epoch:val/acc": [0.75],
        "summary:best": [0.25],
        "dump:w": [[[1.0, 2.0], [3.0, 4.0]], [5, 6]],
        "dump:z": [[1 + 2j]],
        "dump:note": ["é"],
        "dump:n": [2**70],
        "snapshot:end": ["end"],
        "config:betas[0]": [0.9],
        "config:betas[1]": [None],
        "config:extra": [{}],
        "parameters:bias": [[0.5]],
    }


def test_windows_line_ends_from_git_are_no_damage(run):
    (run / LOG).write_bytes(b"".join(LINES).replace(b"\n", b"\r\n"))
    assert compare_runs(STORED, run).ok


def test_a_log_cut_at_any_byte_opens_up_to_its_last_whole_record(tmp_path):
    whole = write(tmp_path / "whole", step(0, x=1.0), step(1, x=2.0))
    cut, data = write(tmp_path / "cut"), (whole / LOG).read_bytes()
    for length in range(len(data)):
        (cut / LOG).write_bytes(data[:length])
        result = compare_runs(whole, cut)
        assert not result.ok and not result.mismatched
        assert result.problems[0].startswith("B is unfinished: rank-0.jsonl has no end marker")
        assert result.compared == max(data[:length].count(b"\n") - 1, 0)


@pytest.mark.parametrize(
    ("lines", "words", "line"),
    [
        ([b'{"loss": 1}\n'], "header", 1),
        ([b'{"hooklog_run":2,"all":"new"}\n'], "reads format 1, not 2. Upgrade", None),
        ([*LINES[:2], LINES[2][:20] + b"\n", *LINES[3:]], "damaged", 3),
        ([LINES[0], LINES[1].rstrip(), *LINES[2:]], "Extra data", 2),
        ([LINES[0], b"[" * 100_000 + b"\n"], "damaged", 2),
        ([LINES[0], *LINES[2:]], "checksum", None),
        ([LINES[0], LINES[1].replace(b"0.5", b"0.6"), *LINES[2:]], "checksum", None),
        ([*LINES, LINES[1]], "follows the end", len(LINES)),
    ],
)
def test_a_damaged_or_newer_log_is_named(run, lines, words, line):
    (run / LOG).write_bytes(b"".join(lines))
    assert refused(run, LOG, words).line == line


def test_damaged_or_missing_arrays_are_named(run):
    data = (run / ARRAYS).read_bytes()
    for damaged in (b"", data[:-1], data[:-1] + b"\x01", b"\xff" * 8 + data[8:]):
        (run / ARRAYS).write_bytes(damaged)
        refused(run, ARRAYS, "damaged")
    (run / ARRAYS).unlink()
    refused(run, ARRAYS, "missing")


def test_a_wrong_folder_is_named(run):
    for path, words in ((run.parent, "not a run"), (run / "no", "No such"), (run / LOG, "Not a")):
        refused(path, "", words)


@pytest.mark.parametrize("name", ["../{}", "{outside}/{}", "sub/../../{}"])
def test_a_line_cannot_point_outside_the_run(run, name):
    shutil.copy(run / ARRAYS, run.parent)
    name = json.dumps(name.format(ARRAYS, outside=run.parent))[1:-1]
    (run / LOG).write_bytes(b"".join(LINES[:-1]).replace(ARRAYS.encode(), name.encode()))
    refused(run, LOG, "own folder")


@pytest.mark.parametrize("name", [LOG, ARRAYS])
def test_a_link_or_a_pipe_is_not_followed(run, name):
    (run / name).rename(run.parent / name)
    (run / name).symlink_to(run.parent / name)
    refused(run, name, "a link")
    (run / name).unlink()
    os.mkfifo(run / name)
    refused(run, name, "not a plain file")


def test_the_folder_itself_may_be_a_link(tmp_path):
    (tmp_path / "latest").symlink_to(STORED)
    assert compare_runs(STORED, tmp_path / "latest").ok


def result_or_typed_error(folder, name, data):
    run = shutil.copytree(STORED, folder / "run", dirs_exist_ok=True)
    (run / name).write_bytes(data)
    try:
        result = compare_runs(STORED, run)
    except RunError as error:
        assert error.path.startswith(str(run))
        return None
    assert all(line.isprintable() for line in str(result).split("\n"))
    assert "nan" not in "".join(re.findall("<svg.*?</svg>", result.html()))
    return result


def test_any_bytes_give_a_result_or_a_typed_error(tmp_path):
    rng = random.Random(0)
    for name in 40 * [LOG, ARRAYS]:
        data = (STORED / name).read_bytes()
        start = rng.randrange(len(data))
        changed = data[:start] + rng.randbytes(rng.randrange(4)) + data[start + rng.randrange(4) :]
        result = result_or_typed_error(tmp_path, name, changed)
        assert result is None or not result.mismatched


ODD_VALUES = [None, True, -1, 2**63 - 1, -(2**63), 2**64, 10**400, 1e308, math.nan, math.inf]
ODD_VALUES += ["", "dump", "config", "0", "\x1b", [], [0], [[]], [None, "a"], {}, {"a": 1}]


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


def test_any_value_in_any_field_gives_a_result_or_a_typed_error(tmp_path):
    rng = random.Random(0)
    lines = [json.loads(line) for line in LINES[:-1]]  # without its checksum, it is read as it is
    for node, key in list(places(lines)):
        right = node[key]
        node[key] = rng.choice(ODD_VALUES)
        data = "".join(json.dumps(line) + "\n" for line in lines).encode()
        assert not result_or_typed_error(tmp_path, LOG, data)
        node[key] = right
