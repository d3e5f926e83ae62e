"""The form in which a rank's steps travel to the first rank, and how they are merged there.

A post has a header in JSON, which names the steps and their keys, and the numbers as doubles.
Ranks that do the same send the same header. Their posts make one table, so the first rank spends
no Python on a single rank's value.
"""

import json
import struct
import zlib
from array import array
from collections.abc import Callable
from itertools import repeat
from typing import Any, NamedTuple

from hooklog._logbook.hold.exact import Part, merge, part_of, result, result_of
from hooklog._logbook.hold.keys import Spec
from hooklog._logbook.hold.parts import Parts, decode_parts, encode_parts
from hooklog._logbook.hold.tally import Step
from hooklog._logbook.record import Record

_SIZES = struct.Struct("<4I")  # the rank, and the lengths of all sections but the last


class StepId(NamedTuple):
    """Pairs the ranks' steps of one stage, and orders them. A rank's ids only grow.

    The step's number alone would not do: it goes back in a rollback, and may be given twice.
    With the defaults, an id comes before all steps of its epoch.
    """

    epochs: int  # of the stage that have ended
    meetings: int = -1  # `Meetings.count`
    rollbacks: int = 0  # since the last meeting
    number: int = -1
    repeats: int = 0  # of that number


BEFORE_ALL = StepId(epochs=-1)


def encode_post(rank: int, steps: list[tuple[str, StepId, Step | None]], arrival: object) -> bytes:
    """Return a post.

    Args:
        rank: The sender.
        steps: Each stage and id that it has reached, with the step if there is one. Their values
            have been read from their devices.
        arrival: What it brings to a meeting, or None.
    """
    reached: list[tuple[str, StepId]] = []  # the last of each run of steps in one stage
    layouts: dict[tuple[str, ...], int] = {}  # a number for each stage and list of keys
    specs: list[list[Spec]] = []  # of each layout
    rows = []
    all_values, all_weights = array("d"), array("d")
    for stage, step_id, step in steps:
        if reached and reached[-1][0] == stage:
            reached.pop()
        reached.append((stage, step_id))
        if step is None or not (step.record.values or step.tallies):
            continue
        keys, values, weights, parts = _columns_of(step)
        all_values.fromlist([step.seconds, *values])
        all_weights.fromlist([0, *weights])
        layout = layouts.setdefault((stage, *keys), len(specs))
        if layout == len(specs):
            specs.append([step.keys.by_key[key] for key in keys])
        counters = step.record.step, step.record.stage_step, step.record.epoch
        rows.append((stage, step_id, counters, layout, encode_parts(parts)))
    note = b"" if arrival is None else json.dumps(arrival).encode()
    # The header and the weights repeat themselves, and are mostly unpacked once for all ranks.
    header = zlib.compress(json.dumps([reached, specs, rows]).encode(), 1)
    doubles = all_values.tobytes()
    sizes = _SIZES.pack(rank, len(note), len(header), len(doubles))
    return b"".join([sizes, note, header, doubles, zlib.compress(all_weights, 1)])


def _columns_of(step: Step) -> tuple[list[str], list[float], list[float], Parts]:
    """Return a key, a value and a weight for each number, and what has to travel as parts."""
    singles = step.record.values
    if not step.tallies:
        return list(singles), list(singles.values()), step.weights, []
    columns = list(zip(singles, singles.values(), step.weights, strict=True))
    parts = []
    for tally in step.tallies:
        is_last = tally.spec.reduce == "last"
        if not is_last and (numbers := tally.as_doubles()):
            columns += zip(repeat(tally.key), *numbers, strict=False)
        elif part := tally.part():
            if is_last and not step.is_window:  # in a window, its step decides between the ranks
                columns.append((tally.key, part.other, 1))
            else:
                parts.append((tally.spec, part))
    columns.sort(key=lambda column: step.keys.order[column[0]])
    keys = [key for key, _, _ in columns]
    values = [value for _, value, _ in columns]
    weights = [weight for _, _, weight in columns]
    return keys, values, weights, parts


class Received(NamedTuple):
    """A post, split into its sections."""

    rank: int
    arrival: Any
    header: bytes
    values: memoryview
    weights: bytes


def open_post(post: bytes) -> Received:
    rank, note_size, header_size, values_size = _SIZES.unpack_from(post)
    header_at = _SIZES.size + note_size
    values_at = header_at + header_size
    weights_at = values_at + values_size
    arrival = json.loads(post[_SIZES.size : header_at]) if note_size else None
    values = memoryview(post)[values_at:weights_at]
    return Received(rank, arrival, post[header_at:values_at], values, post[weights_at:])


class PostedStep(NamedTuple):
    """One step of a table. A spec that conflicts with another rank's is None."""

    table: "Table"
    stage: str
    id: StepId
    counters: tuple[int, int, int]  # the record's `step`, `stage_step` and `epoch`
    specs: list[Spec | None]
    parts: Parts
    start: int  # of its numbers, in each rank's post


class Table:
    """The posts that have one header. It takes no more once a row has been merged.

    Attributes:
        reached: The stages and ids that their ranks have reached. An empty post has none.
        ranks: Those of the posts, once it is closed.
    """

    def __init__(self, header: bytes) -> None:
        self.header = header
        reached, self._layouts, self._rows = json.loads(zlib.decompress(header))
        self.reached = [(stage, StepId(*step_id)) for stage, step_id in reached]
        self.ranks: list[int] = []
        self.posts: list[Received] = []
        self._values = self._weights = array("d")
        self._width = 0

    def rows(self, is_sound: Callable[[str, Spec], bool]) -> list[PostedStep]:
        """Return its steps, with the specs that `is_sound` accepts for their stage."""
        layouts: dict[int, list[Spec | None]] = {}
        rows = []
        start = 0
        for stage, step_id, counters, layout, encoded in self._rows:
            if layout not in layouts:
                specs = [Spec(*fields) for fields in self._layouts[layout]]
                layouts[layout] = [spec if is_sound(stage, spec) else None for spec in specs]
            parts = [(spec, part) for spec, part in decode_parts(encoded) if is_sound(stage, spec)]
            sound = layouts[layout]
            row = PostedStep(self, stage, StepId(*step_id), tuple(counters), sound, parts, start)
            rows.append(row)
            start += 1 + len(sound)  # its seconds come first
        self._layouts = self._rows = None
        return rows

    def close(self) -> list[int]:
        """Join the posts, and return their ranks in order."""
        if self.ranks:
            return self.ranks
        posts = sorted(self.posts, key=lambda post: post.rank)
        self.posts = []
        self.ranks = [post.rank for post in posts]
        self._values = array("d")
        for post in posts:  # joining them first would copy megabytes twice
            self._values.frombytes(post.values)
        self._width = len(self._values) // len(posts)
        weights = [post.weights for post in posts]
        if weights.count(weights[0]) == len(weights):  # one rank's stand for all
            del weights[1:]
        self._weights = array("d", b"".join(map(zlib.decompress, weights)))
        return self.ranks

    def values(self, column: int) -> list[float]:
        """Return the number at one place of the posts, for each rank."""
        return self._values[column :: self._width].tolist()

    def weights(self, column: int) -> list[float]:
        """Return the weights of `values(column)`."""
        if len(self._weights) == self._width:
            return [self._weights[column]] * len(self.ranks)
        return self._weights[column :: self._width].tolist()


def merge_rows(rows: list[PostedStep], is_window: bool) -> Record:
    """Return the one record of the ranks' rows for a step."""
    rows.sort(key=lambda row: row.table.close()[0])
    numbers, parts = _by_key(rows)
    merged = {}
    seconds = 0.0
    if any(spec.reduce == "rate" for spec in (*numbers, *parts)):
        seconds = max(max(row.table.values(row.start)) for row in rows)
    for spec, (values, weights) in numbers.items():
        if spec in parts:
            parts[spec].append(part_of(spec.reduce, values, weights, 0))
        else:
            key = f"{spec.name}_step" if spec.on_epoch else spec.name  # quicker than spec.key
            merged[key] = result_of(spec.reduce, values, weights, seconds, is_window)
    for spec, of_ranks in parts.items():
        whole = merge(spec.reduce, of_ranks) or Part()
        merged[str(spec.key("step"))] = result(spec.reduce, whole, seconds)
    return Record("step", rows[0].stage, *max(row.counters for row in rows), merged)


def _by_key(
    rows: list[PostedStep],
) -> tuple[dict[Spec, tuple[list[float], list[float]]], dict[Spec, list[Part]]]:
    """Return each key's values with their weights, and its parts. `rows` are in rank order."""
    numbers: dict[Spec, tuple[list[float], list[float]]] = {}
    parts: dict[Spec, list[Part]] = {}
    lowest: dict[Spec, PostedStep] = {}  # for the keys of which one rank's value stands
    for row in rows:
        table = row.table
        for column, spec in enumerate(row.specs, row.start + 1):
            if spec is None:
                continue
            values, weights = table.values(column), table.weights(column)
            if not spec.sync or spec.reduce == "last":
                if lowest.setdefault(spec, row) is not row:
                    continue
                values, weights = values[:1], weights[:1]
            if spec in numbers:
                numbers[spec][0].extend(values)
                numbers[spec][1].extend(weights)
            else:
                numbers[spec] = values, weights
        for spec, part in row.parts:
            if spec.sync:
                parts.setdefault(spec, []).extend([part] * len(table.ranks))
            elif lowest.setdefault(spec, row) is row:
                parts[spec] = [part]
    return numbers, parts
