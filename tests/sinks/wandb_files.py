"""Reads what an offline W&B run has written."""

import json
from collections import defaultdict
from fnmatch import fnmatchcase

from wandb.proto.wandb_internal_pb2 import Record


def charts(folder):
    """Each key's points, over the axis that W&B was last told to plot it on."""
    axes, patterns, rows = {}, {}, []
    for payload in _leveldb_records(next(folder.rglob("*.wandb")).read_bytes()):
        record = Record.FromString(payload)
        if record.HasField("metric"):
            axes[record.metric.name] = record.metric.step_metric
            patterns[record.metric.glob_name] = record.metric.step_metric
        items = record.history.item
        rows.append({it.key or it.nested_key[0]: json.loads(it.value_json) for it in items})
    points = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            if not key.startswith(("_", "hooklog/step")):
                matches = [axis for glob, axis in patterns.items() if fnmatchcase(key, glob)]
                axis = axes.get(key) or next(filter(None, matches), "_step")
                points[key].append((row[axis], value))
    return points


def _leveldb_records(data, block=32768, header=7):
    """An offline run is a header and a LevelDB log: pieces with a checksum, a size and a kind."""
    at, record = header, b""
    while at + header <= len(data):
        if block - at % block < header:
            at += block - at % block
            continue
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        record += data[at + header : at + header + size]
        at += header + size
        if kind in (1, 4):  # whole, or the last piece
            yield record
            record = b""
