"""Short ways to write runs."""

from hooklog import Record
from hooklog.runs import RunRecorder, compare_runs


def step(number, *, level="step", stage="train", stage_step=0, **values):
    return Record(level, stage, number, stage_step, 0, values)


def write(path, *events):
    """An event is a record, a (step, values) pair to dump, or a function of the recorder."""
    with RunRecorder(path, overwrite=True) as recorder:
        for event in events:
            if isinstance(event, Record):
                recorder(event)
            elif callable(event):
                event(recorder)
            else:
                recorder.dump(*event)
    return path


def snap(label="s", **parts):
    return lambda recorder: recorder.snapshot(label, **parts)


def diff(folder, a, b, **options):
    return compare_runs(write(folder / "a", *a), write(folder / "b", *b), **options)


def diff_values(folder, a, b, **options):
    return diff(folder, [(0, {"x": a})], [(0, {"x": b})], **options)


def stored(folder, value):
    """`value` as it is read back."""
    seen = []
    diff_values(folder, value, value, compare=lambda section, key, a, b: seen.append(a))
    [found] = seen
    return found


def keys(differences):
    return [difference.key for difference in differences]
