"""The file sinks beside csv.DictWriter, and their memory over a million rows."""

import argparse
import csv
import random
import resource
import tempfile
import time
from pathlib import Path

from hooklog import Record
from hooklog.sinks import CsvSink, JsonlSink


def records(count, keys):
    values = {f"metric_{number}": random.random() for number in range(keys)}
    return (Record("step", "train", step, step, 0, values) for step in range(count))


def with_sink(sink_type):
    def write(path, rows):
        sink = sink_type(path)
        for record in rows:
            sink(record)

    return write


def with_dict_writer(flush):
    def write(path, rows):
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, ["level", "stage", "step", "epoch", *rows[0].values])
            writer.writeheader()
            for level, stage, step, _, epoch, values in rows:
                writer.writerow(
                    {"level": level, "stage": stage, "step": step, "epoch": epoch, **values}
                )
                if flush:
                    file.flush()

    return write


def speed(path, keys):
    cases = {
        "DictWriter": with_dict_writer(flush=False),
        "DictWriter, flushed": with_dict_writer(flush=True),
        "CsvSink": with_sink(CsvSink),
        "JsonlSink": with_sink(JsonlSink),
    }
    rows, best = list(records(5000, keys)), dict.fromkeys(cases, float("inf"))
    for _ in range(7):
        for name, write in cases.items():
            start = time.perf_counter()
            write(path, rows)
            best[name] = min(best[name], (time.perf_counter() - start) / len(rows))
            path.unlink()
    for name, seconds in best.items():
        ratio = seconds / best["DictWriter"]
        print(f"{keys:>2} keys, {name}: {seconds * 1e6:.1f} us a row, {ratio:.2f} of DictWriter")


def memory(path, sink_type, count):
    """Print the peak memory of the process around the rows and a resume with a new key."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with_sink(sink_type)(path, records(count, keys=3))
    start = time.perf_counter()
    sink_type(path)(Record("step", "train", count - 9, count - 9, 0, {"late": 1.0}))
    seconds = time.perf_counter() - start
    after = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak = f"peak {before / 1024:.1f} MiB before and {after / 1024:.1f} after"
    print(f"{sink_type.__name__}, {count:,} rows: {peak}; a resume takes {seconds:.1f} s")
    path.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    count = parser.parse_args().rows
    with tempfile.TemporaryDirectory() as folder:
        for sink_type in (CsvSink, JsonlSink):
            memory(Path(folder, "metrics"), sink_type, count)
        for keys in (1, 3, 10):
            speed(Path(folder, "metrics"), keys)
