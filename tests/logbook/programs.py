"""Random programs for a logbook, and what exact arithmetic says that they deliver."""

import json
import random
import warnings
from fractions import Fraction

from hooklog import HookLogWarning, Logbook, Registry

RULES = Registry.preset("lightning")
KINDS = ["log", "step", "begin", "end", "flush", "resume"]
REDUCTIONS = ["mean", "sum", "min", "max", "last"]


def make_program(seed, ranks):
    """A key is named after its reduction. Only one rank logs `last`, so that it is defined."""
    rng = random.Random(seed)
    program, depth = [], 0
    for _ in range(rng.randrange(10, 60)):
        (kind,) = rng.choices(KINDS, [9, 3, 2, 2, 1, 1])
        if kind == "log":
            key = rng.choice(REDUCTIONS)
            rank = ranks - 1 if key == "last" else rng.randrange(ranks)
            for _ in range(rng.choice([1, 1, 1, 40])):
                value = rng.uniform(-1, 1) * 10.0 ** rng.randrange(-18, 18)
                program.append(("log", rank, key, value, rng.choice([1, 7, rng.random()])))
        elif kind == "step":
            program.append(("step", rng.randrange(ranks)))
        elif kind == "begin":
            program.append(("begin", rng.choice(["train", "val", "test"])))
            depth += 1
        elif kind != "end" or depth:
            program.append((kind, rng.random() < 0.5))
            depth -= kind == "end"
    return [*program, *[("end", None)] * depth, ("flush", None)]


def run(program, rank=0):
    """The (stage, values) of each epoch record that this rank's sink receives."""
    with warnings.catch_warnings():  # the programs nest, skip steps and drop logbooks on purpose
        warnings.simplefilter("ignore", HookLogWarning)
        return _run(program, rank)


def _run(program, rank):
    records, stages = [], []
    book = Logbook(RULES, sinks=[records.append])
    for kind, first, *rest in program:
        if kind == "log" and first == rank:
            key, value, weight = rest
            book.log(key, value, on_step=True, reduce=key, weight=weight, hook="test_step")
        elif kind == "step" and first == rank:
            book.end_step()
        elif kind == "begin":
            stages.append(first)
            book.begin_epoch(first)
        elif kind == "end":
            stages.pop()
            book.end_epoch()
        elif kind == "flush":
            book.flush()
        elif kind == "resume":
            saved = json.dumps(book.state_dict(sync=first))
            book = Logbook(RULES, sinks=[records.append])
            book.load_state_dict(json.loads(saved))
            for stage in stages:
                book.begin_epoch(stage)
    return [[record.stage, record.values] for record in records if record.level == "epoch"]


def expected(program):
    implicit = ("train", {})
    stack, results = [], []
    for kind, first, *rest in program:
        stage, pending = stack[-1] if stack else implicit
        if kind == "log":
            pending.setdefault(rest[0], []).append([Fraction(number) for number in rest[1:]])
        elif kind == "begin":
            adopts = first == "train" and all(name != "train" for name, _ in stack)
            stack.append(implicit if adopts else (first, {}))
        elif kind in ("end", "flush"):
            if pending:
                values = {f"{key}_epoch": float(exactly(key, pending[key])) for key in pending}
                results.append([stage, values])
            pending.clear()
            if kind == "end":
                stack.pop()
    return results


def exactly(reduce, entries):
    values = [value for value, _ in entries]
    if reduce == "mean":
        return sum(value * weight for value, weight in entries) / sum(w for _, w in entries)
    return values[-1] if reduce == "last" else {"sum": sum, "min": min, "max": max}[reduce](values)
