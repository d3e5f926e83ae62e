"""Checks for slips in a loop that would give a wrong or a missing value in silence."""

from hooklog._core.text import printable
from hooklog._logbook.deliver.delivery import Delivery
from hooklog._logbook.errors import listed
from hooklog._logbook.hold.epoch import Epoch
from hooklog._logbook.hold.timeline import Timeline

# Stages whose names say that they are not meant to train. It only spares them a warning.
_EVALUATIONS = ("val", "eval", "test", "dev", "sanity", "predict")


def check_step_axis(timeline: Timeline, epoch: Epoch, delivery: Delivery) -> None:
    """Warn if the stage of `epoch` seems to train, and no stage advances the step axis."""
    stage = timeline.stages[epoch.stage]
    name = epoch.stage.lower()
    if timeline.steps.following or stage.is_training or stage.is_declared:
        return
    seems_to_train = not name.startswith(_EVALUATIONS) and (stage.steps.now or "train" in name)
    if seems_to_train and not timeline.loop.training_stages():
        delivery.postpone_warning(
            f"The values of stage `{printable(stage.name)}` all carry step 0, since only a "
            "training stage advances the step.\nIf it trains, name it `train`, or pass "
            "training=True to its Stage or its epoch. If not, pass training=False."
        )


def check_steps_end(timeline: Timeline, epoch: Epoch, delivery: Delivery) -> None:
    """A step of `epoch` has many values of one key. Warn if its stage has never ended one."""
    if timeline.stages[epoch.stage].steps.following:
        return
    fix = "Call end_step() after each step, or loop over steps(batches)."
    if hook := timeline.loop.step_ends.get(epoch.stage):
        fix = f"Its steps end with `{printable(hook)}`. Fire that hook, or check its spelling."
    delivery.postpone_warning(
        f"No step of stage `{printable(epoch.stage)}` has ended, so its step values pile up into "
        f"one.\n{fix}"
    )


def check_step_number(timeline: Timeline, number: int, delivery: Delivery) -> None:
    """Warn if the step under way gets the `number` of the last one, and a key two values."""
    epoch = timeline.current
    last = delivery.last_local_step
    if last is None or last.step != number or last.stage != epoch.stage:
        return
    names = [tally.spec.name for tally in epoch.tallies_at("step") if tally.key in last.values]
    if names and timeline.is_training(epoch):
        delivery.postpone_warning(
            f"end_step({number}) repeats the last step's number, so {listed(names)} has two values "
            "at it.\nUnder gradient accumulation, call end_step() only after the optimizer's step: "
            "the batches before it are reduced.",
            "same number",
        )


def check_all_used(timeline: Timeline, delivery: Delivery) -> None:
    """Warn of each derived value and each monitor that never had a value."""
    for message in delivery.derived.never_given([key for key, _ in delivery.readings.all()]):
        delivery.reporter.warn(message)
    ran = [name for name, stage in timeline.stages.items() if not stage.is_training]
    for monitor in delivery.monitors.all:
        if ran and monitor.stage not in {*timeline.stages, *timeline.loop.stages}:
            delivery.reporter.warn(
                printable(
                    f"The monitor of `{monitor.key}` never had a value: no stage `{monitor.stage}` "
                    f"ran. Pass the stage that logs the key, such as `{ran[0]}`."
                )
            )
