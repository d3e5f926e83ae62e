"""Warnings about slips that would give a wrong or a missing value in silence."""

from collections.abc import Iterator

from hooklog._core.stage import Loop
from hooklog._core.text import printable
from hooklog._logbook.deliver.delivery import Delivery
from hooklog._logbook.hold.timeline import StageState, Timeline

SAME_EPOCHS = (
    "Run the same epochs and flushes on every rank. For an epoch that only some ranks run, pass "
    "sync=False."
)
SAME_FUNCTION = (
    "Make the logbook in the same function on every rank, or pass the `group` of the ranks that "
    "have one."
)
# Stages whose names say that they are not meant to train. It only spares them a warning.
_EVALUATIONS = ("val", "eval", "test", "dev", "sanity", "predict")


def stuck_at_step_zero(timeline: Timeline, stage: StageState) -> str | None:
    """Return a warning if `stage` seems to train, and no stage advances the step axis."""
    name = stage.name.lower()
    is_meant = stage.is_training or stage.is_declared or name.startswith(_EVALUATIONS)
    if is_meant or timeline.loop.training_stages() or not (stage.steps.now or "train" in name):
        return None
    return (
        f"The values of stage `{printable(stage.name)}` all carry step 0, since only a training "
        "stage advances the step.\nIf it trains, name it `train`, or pass training=True to its "
        "Stage or its epoch. If not, pass training=False."
    )


def steps_never_end(loop: Loop, stage: str) -> str:
    fix = "Call end_step() after each step, or loop over steps(batches)."
    if hook := loop.step_ends.get(stage):
        fix = f"Its steps end with `{printable(hook)}`. Fire that hook, or check its spelling."
    return (
        f"No step of stage `{printable(stage)}` has ended, so its step values pile up into one."
        f"\n{fix}"
    )


def same_number(names: list[str], step: int) -> str:
    return (
        f"end_step({step}) repeats the last step's number, so {_listed(names)} has two values at "
        "it.\nUnder gradient accumulation, call end_step() only after the optimizer's step: the "
        "batches before it are reduced."
    )


def training_inside(stage: str, outer: str) -> str:
    return (
        f"This loop is of stage `{printable(stage)}`, inside an epoch of `{printable(outer)}`.\n"
        f"If it belongs to that epoch, pass its stage: steps(batches, {outer!r})."
    )


def loop_ended_late(stage: str) -> str:
    return (
        f"A loop over stage `{printable(stage)}` was left, but ends only now, so its results and "
        "monitors were out of date until here.\nKeep no variable that holds its iterator, such as "
        "an enumerate() or a tqdm(), or put `with book.epoch(...):` around the loop."
    )


def never_closed(names: list[str]) -> str:
    return (
        f"A logbook was never closed, so its last values of {_listed(names)} were not delivered.\n"
        "Use it in a `with` block, or call close()."
    )


def unreduced_at_close(timeline: Timeline, rank: int) -> Iterator[str]:
    """Yield a warning if values are left that should have been reduced over the ranks."""
    names: list[str] = []
    for epoch in timeline.all_epochs():
        if epoch.sync:
            names += [spec.name for spec, _ in epoch.parts("epoch") if spec.sync]
            names += epoch.metrics.logged
    if names:
        yield (
            f"close() delivers only the share of rank {rank} of {_listed(names)}, since it cannot "
            "wait for the other ranks.\nBefore it, end the epoch or call flush() on every rank."
        )


def ranks(numbers: list[int]) -> str:
    more = f" and {len(numbers) - 10} more" if len(numbers) > 10 else ""
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:10]))}{more}"


def came_late(names: list[str], rank: int, step: int) -> str:
    return (
        f"The values of {_listed(names)} from rank {rank} came after step {step} had been "
        "delivered without them, and are left out.\nThe first rank waits about ten seconds for a "
        "rank that sends nothing. Keep the ranks in step, and give them the same step numbers."
    )


def last_steps_lack(missing: list[int]) -> str:
    return f"The last steps are delivered without the values of {ranks(missing)}, which never came."


def read_without(missing: list[int]) -> str:
    return (
        f"A reduced step value is read without {ranks(missing)}, after ten seconds of waiting.\n"
        "Read it only at steps that every rank takes."
    )


def closed_without(rank: int) -> str:
    return (
        f"close() has stopped waiting for rank {rank}, so its last values may be missing.\n"
        "Close the logbook on every rank, at the same point of the program."
    )


def no_first_rank(rank: int) -> str:
    problem = (
        f"The last values of rank {rank} reach no sink: the first rank has no such logbook open."
    )
    return f"{problem}\n{SAME_FUNCTION}"


def numbered_differently(stage: str) -> str:
    return (
        f"The ranks log the same keys of stage `{printable(stage)}` at different steps, so each "
        "record has the values of only some.\nGive end_step() the same number on every rank, such "
        "as the tokens of all ranks, and load a saved state on every rank."
    )


def flushed_at_different_steps(steps: list[int]) -> str:
    return (
        f"The ranks reduce their values at different steps, {steps}. One may have skipped a step "
        "or a flush, so that the results mix different steps.\nMake the same calls on every rank."
    )


def lacks_other_ranks(owner: tuple[int, int], has_sums: bool, step: int | None) -> str:
    lacks = ["the other ranks' sums, so the values under way will be too few"] if has_sums else []
    if step is not None:
        lacks.append(f"their last steps, so the sinks may lack those from step {step} on")
    return (
        f"Rank {owner[0]} of {owner[1]} saved this state alone. It lacks {', and '.join(lacks)}.\n"
        "Save with state_dict(sync=True), on every rank."
    )


def never_used(timeline: Timeline, delivery: Delivery) -> Iterator[str]:
    """Yield a warning for each derived value and each monitor that never had a value."""
    if delivery.derived.by_name:
        yield from delivery.derived.never_given([key for key, _ in delivery.readings.all()])
    ran = [name for name, stage in timeline.stages.items() if not stage.is_training]
    for monitor in delivery.monitors.all:
        if ran and monitor.stage not in {*timeline.stages, *timeline.loop.stages}:
            yield printable(
                f"The monitor of `{monitor.key}` never had a value: no stage `{monitor.stage}` "
                f"ran. Pass the stage that logs the key, such as `{ran[0]}`."
            )


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - 10} more" if len(names) > 10 else ""
    return ", ".join(f"`{printable(name)}`" for name in names[:10]) + more
