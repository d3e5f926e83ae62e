"""Kills, full disks, inputs past the limits and missing packages, each in a process of its own."""

import json
import subprocess
import sys

import pytest

from hooklog.runs import compare_runs
from tests.runs.helpers import step, write

PRELUDE = """
import itertools, os, resource, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"
import numpy as np
from hooklog import Record
from hooklog.runs import RunError, RunRecorder, compare_runs
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
resource.setrlimit(resource.RLIMIT_DATA, (300 * 2**20,) * 2)
"""


def python(code, folder):
    command = [sys.executable, "-c", PRELUDE + code]
    return subprocess.Popen(command, cwd=folder, text=True, stdout=subprocess.PIPE)


def output(code, folder):
    with python(code, folder) as process:
        text = process.stdout.read()
    assert process.returncode == 0
    return text


def test_a_killed_recorder_keeps_all_that_it_had_accepted(tmp_path):
    code = """
with RunRecorder("run") as recorder:
    for i in itertools.count():
        recorder(Record("step", "train", i, i, 0, {"loss": i}))
        recorder.dump(i, {"w": np.full(20_000, i)})
        print(i, flush=True)
"""
    with python(code, tmp_path) as process:
        for _ in range(30):
            process.stdout.readline()
        process.kill()
        accepted = 30 + len(process.stdout.readlines())
    result = compare_runs(tmp_path / "run", tmp_path / "run")
    assert not result.ok and "unfinished" in result.problems[0]
    assert result.matched == ["loss", "w"] and result.compared >= 2 * accepted


@pytest.mark.parametrize(
    "call",
    [
        'recorder(Record("step", "train", i, i, 0, {"loss": i}))',
        'recorder.dump(i, {"w": np.zeros(i * 100)})',
    ],
)
def test_a_full_disk_is_an_error_and_leaves_an_unfinished_run(tmp_path, call):
    code = f"""
resource.setrlimit(resource.RLIMIT_FSIZE, (3000, resource.RLIM_INFINITY))
with RunRecorder("run") as recorder:
    try:
        for i in range(1000):
            {call}
    except RunError as error:
        print(i, error)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
"""
    accepted, message = output(code, tmp_path).split(" ", 1)
    assert "too large" in message and "unfinished" in message
    result = compare_runs(tmp_path / "run", tmp_path / "run")
    assert not result.ok and result.compared == int(accepted) > 0


def test_inputs_past_the_limits_end_in_an_error_within_the_caps(tmp_path):
    header = b'{"hooklog_run":1,"rank":0,"ranks":999999999}\n'
    entry = [["w"], {"array": "0", "crc32": 0}]
    name = "rank-0.0.safetensors"
    dump = json.dumps({"section": "dump", "step": 0, "values": [entry], "arrays": name})
    claim = json.dumps({"0": {"dtype": "F64", "shape": [2**40], "data_offsets": [0, 2**43]}})
    logs = {"long": b"", "deep": b"[" * 2**23 + b"\n", "huge": dump.encode() + b"\n"}
    for run, lines in logs.items():
        (tmp_path / run).mkdir()
        (tmp_path / run / "rank-0.jsonl").write_bytes(header + lines)
    with (tmp_path / "long" / "rank-0.jsonl").open("r+b") as log:
        log.truncate(2**30)  # one line, with a hole that takes no room
    (tmp_path / "huge" / name).write_bytes(len(claim).to_bytes(8, "little") + claim.encode())
    code = """
for run in ("long", "deep", "huge"):
    try:
        compare_runs(run, run)
    except RunError as error:
        print(error)
loop = []
loop += [loop, loop]
for value in (loop, np.broadcast_to(0.0, (2**20, 2**20))):
    try:
        RunRecorder("new", overwrite=True).dump(0, {"x": value})
    except RunError as error:
        print(error)
"""
    long, deep, huge, loop, wide = output(code, tmp_path).splitlines()
    assert "line 2: damaged (it is longer than 16 MiB)" in long
    assert "line 2: damaged" in deep and f"{name}: damaged" in huge
    assert "contains itself" in loop and "`x` cannot be stored" in wide


def test_runs_with_more_values_than_fit_in_memory_are_compared(tmp_path):
    values = {f"k{i}": 1 for i in range(100)}
    line = (write(tmp_path, step(0, **values)) / "rank-0.jsonl").read_text().splitlines(True)
    # 2 runs of 2.5 million values: 160 MB as columns, more than the cap below leaves.
    steps = (line[1].replace('"step":0', f'"step":{i}') for i in range(25_000))
    (tmp_path / "rank-0.jsonl").write_text("".join([line[0], *steps]))
    code = """
resource.setrlimit(resource.RLIMIT_DATA, (160 * 2**20,) * 2)
print(compare_runs(".", ".").compared)
"""
    assert output(code, tmp_path) == "2500000\n"


def test_no_framework_is_imported(tmp_path):
    code = """
with RunRecorder("run") as recorder:
    recorder.snapshot("s", config={"lr": 1})
compare_runs("run", "run").html()
print({"torch", "keras", "jax"} & set(sys.modules))
"""
    assert output(code, tmp_path) == "set()\n"


def test_without_the_extra_hooklog_diff_names_it():
    code = "import sys; sys.modules['numpy'] = None; import runpy"
    code += "; runpy.run_module('hooklog', run_name='__main__')"
    done = subprocess.run([sys.executable, "-c", code, "diff", "a", "b"], capture_output=True)
    assert done.returncode == 2 and b'pip install ".[runs]"' in done.stderr
