"""Saving and loading a logbook's state."""

from itertools import zip_longest
from typing import Any

from hooklog._core.text import printable
from hooklog._logbook import state_format
from hooklog._logbook.aggregator import Aggregator
from hooklog._logbook.delivery import Delivery
from hooklog._logbook.epoch import Epoch
from hooklog._logbook.errors import LogbookStateError
from hooklog._logbook.merging import decode_parts, encode_parts, merge_by_name
from hooklog._logbook.monitor import Progress
from hooklog._logbook.readings import Readings
from hooklog._logbook.record import Record
from hooklog._logbook.timeline import Axis, Timeline


def save(aggregator: Aggregator) -> dict[str, Any]:
    """Return this rank's state as plain data."""
    timeline, delivery = aggregator.timeline, aggregator.delivery
    position = aggregator.ranks.position()
    return {
        "format": state_format.FORMAT,
        "rank": list(position),
        "steps": [timeline.steps.now, timeline.steps.following],
        "epochs": [timeline.epochs.now, timeline.epochs.following],
        "stages": {
            name: {
                "steps": [stage.steps.now, stage.steps.following],
                "training": stage.is_training if stage.is_declared else None,
                "epochs": [_save_epoch(it, timeline, position[0] == 0) for it in stage.epochs],
            }
            for name, stage in timeline.stages.items()
        },
        "readings": [[key, repr(value), *at] for key, (value, *at) in delivery.readings.all()],
        "monitors": [
            [*target, None if it.best is None else repr(it.best), it.improved, it.waited, it.seen]
            for target, it in delivery.monitors.progress.items()
        ],
    }


def _save_epoch(epoch: Epoch, timeline: Timeline, first_rank: bool) -> dict[str, Any]:
    alone = {it.name: entry for it in epoch.holding("step") if (entry := it.step.only_entry())}
    hooks = {
        "opened_it": epoch in timeline.shared and not epoch.by_hand,
        "last": epoch.last_hook,
        "interrupted": [*epoch.interrupted, *dict.fromkeys(reversed(epoch.running))],
        "steps_have_a_start": epoch.steps_have_a_start,
    }
    return {
        "open": epoch.resumed or epoch in timeline.all_open(),
        "depth": epoch.depth,
        "counts": epoch.counts,
        "steps": epoch.steps,
        "window_steps": epoch.window_steps,
        "step": encode_parts(epoch.parts("step", first_rank)),
        "epoch": encode_parts(epoch.parts("epoch", first_rank)),
        # A part leaves these out, but a step's only value is delivered whatever its weight.
        "weightless": {name: repr(float(it[0])) for name, it in alone.items() if not float(it[1])},
        "metrics": epoch.metrics.save(),
        "hooks": None if epoch.last_hook is None else hooks,
    }


def combine(states: list[Any], aggregator: Aggregator) -> dict[str, Any]:
    """Return the first rank's state, with the values of all ranks that are reduced over them."""
    whole: dict[str, Any] = {**states[0], "rank": None, "stages": {}}
    for name in dict.fromkeys(name for state in states for name in state["stages"]):
        theirs = [state["stages"].get(name, {"epochs": []}) for state in states]
        first = next(stage for stage in theirs if stage["epochs"])
        rows = zip_longest(*(it["epochs"] for it in theirs), fillvalue=state_format.EMPTY_EPOCH)
        epochs = [_combine_epoch(name, row, aggregator) for row in rows]
        whole["stages"][name] = {**first, "epochs": epochs}
    return whole


def _combine_epoch(stage: str, epochs: tuple[Any, ...], aggregator: Aggregator) -> dict[str, Any]:
    whole = dict(epochs[0])
    for level in ("epoch", "step") if aggregator.reducer.window else ("epoch",):
        parts = merge_by_name(
            stage, [epoch[level] for epoch in epochs], aggregator.on_rank_conflict
        )
        whole[level] = encode_parts(parts)
    return whole


def drop_step_values(state: dict[str, Any]) -> None:
    for stage in state["stages"].values():
        for epoch in stage["epochs"]:
            epoch["step"] = []


def load(saved: object, aggregator: Aggregator, discard: bool) -> None:
    """Replace the aggregator's state. A state that is refused changes nothing."""
    state, old = state_format.validate(state_format.unpack(saved)), aggregator.timeline
    timeline = _load_timeline(state, aggregator)
    waiting = [name for epoch in old.all_epochs() for name in epoch.waiting_names()]
    if waiting and not discard:
        raise LogbookStateError(
            f"Loading a state would drop undelivered values of `{printable(waiting[0])}`.\n"
            "Load it before logging. To roll back and drop them, pass discard=True."
        )
    _keep_open_epochs(old, timeline)
    aggregator.stop_quick_path()
    aggregator.timeline, aggregator.has_own_values = timeline, True
    _load_results(state, timeline, aggregator.delivery)


def _load_timeline(state: Any, aggregator: Aggregator) -> Timeline:
    timeline = Timeline(aggregator.timeline.loop)
    timeline.steps, timeline.epochs = Axis(*state["steps"]), Axis(*state["epochs"])
    is_whole = state["rank"] in (None, (0, 1))  # one process's sums are whole too
    for name, saved_stage in state["stages"].items():
        stage = timeline.stage(name)
        stage.steps = Axis(*saved_stage["steps"])
        if saved_stage["training"] is not None and not stage.is_declared:
            stage.declare(saved_stage["training"])
        for number, saved in enumerate(saved_stage["epochs"]):
            _load_values(stage.epoch(number), saved, is_whole, bool(aggregator.reducer.window))
            _load_position(stage.epoch(number), saved, timeline)
    timeline.shared.sort(key=lambda epoch: epoch.depth)
    _check_owner(state["rank"], aggregator.ranks.position(), timeline)
    return timeline


def _check_owner(owner: Any, position: tuple[int, int], timeline: Timeline) -> None:
    if owner not in (None, position) and any(it.waiting_names() for it in timeline.all_epochs()):
        raise LogbookStateError(
            f"This state holds the partial sums of rank {owner[0]} of {owner[1]}, "
            f"and this is rank {position[0]} of {position[1]}.\n"
            "Give each rank its own state, once the process group has started. Or save with "
            "state_dict(sync=True), whose result loads on any number of ranks."
        )


def _load_values(epoch: Epoch, saved: Any, is_whole: bool, has_window: bool) -> None:
    epoch.steps, epoch.window_steps = saved["steps"], saved["window_steps"] if has_window else 0
    epoch.metrics.awaited = dict(saved["metrics"])
    for level in ("step", "epoch"):
        for spec, part in decode_parts(saved[level]):
            if spec.key(level) is None:
                raise state_format.damaged(f"`{spec.name}` has {level} values, but not on_{level}")
            epoch.keys.check(spec, "the saved state")
            series = epoch.waiting[level][spec.name] = epoch.declare(spec, "the saved state")
            epoch.restored_names.add(spec.name)
            if level == "step" and spec.name in saved["weightless"] and not has_window:
                series.step.add([(saved["weightless"][spec.name], 0)], 0)
            elif is_whole:
                series.accumulator(level).shared = part._replace(at=-1)  # older than any new value
            else:
                series.accumulator(level).folded = part


def _load_position(epoch: Epoch, saved: Any, timeline: Timeline) -> None:
    epoch.resumed, epoch.depth, epoch.counts = saved["open"], saved["depth"], saved["counts"]
    hooks, loop = saved["hooks"], timeline.loop
    known = loop.hooks_of(epoch.stage) if epoch.stage in loop.stages else ()
    # Under other stages than those that saved it, the epoch goes on when it is next opened.
    if hooks is None or not epoch.resumed or not {hooks["last"], *hooks["interrupted"]} <= {*known}:
        return
    epoch.last_hook, epoch.interrupted = hooks["last"], list(hooks["interrupted"])
    epoch.steps_have_a_start = hooks["steps_have_a_start"]
    if hooks["opened_it"]:
        timeline.shared.append(epoch)


def _keep_open_epochs(old: Timeline, new: Timeline) -> None:
    """Carry over the epochs that the caller opened by hand, and will end."""
    for name, stage in old.stages.items():
        if stage.is_declared:
            new.stage(name).declare(stage.is_training)
    for epoch in old.open:
        if epoch.by_hand:
            new.begin(epoch.stage, sync=epoch.sync).by_hand = True
    for name, stage in old.stages.items():
        for number, epoch in enumerate(stage.epochs):
            epoch.forget_hooks()
            epoch.metrics.hand_over(new.stage(name).epoch(number).metrics)


def _load_results(state: Any, timeline: Timeline, delivery: Delivery) -> None:
    delivery.readings = Readings()
    for key, value, level, stage, step, epoch in state["readings"]:
        timeline.stage(stage)
        delivery.readings.note(Record(level, stage, step, 0, epoch, {key: value}))
    delivery.monitors.load({tuple(it[:3]): Progress(*it[3:]) for it in state["monitors"]})
