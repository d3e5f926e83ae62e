"""Saving and loading a logbook's state.

A state has the counters, each epoch's undelivered values as exact parts, the last delivered values
and the monitors. `combine` merges the states of all ranks into one that loads on any number.
"""

from collections.abc import Mapping
from functools import partial
from itertools import zip_longest
from operator import itemgetter
from typing import Any

from hooklog._core.text import printable
from hooklog._logbook.aggregator import Aggregator
from hooklog._logbook.combine import waits
from hooklog._logbook.deliver.delivery import Delivery
from hooklog._logbook.deliver.monitor import Progress, Target
from hooklog._logbook.deliver.readings import Readings
from hooklog._logbook.errors import LogbookStateError
from hooklog._logbook.hold.epoch import Epoch
from hooklog._logbook.hold.keys import LEVELS, Spec
from hooklog._logbook.hold.parts import (
    combine_ranks,
    decode_parts,
    encode_parts,
    parts_of,
    without_conflicts,
)
from hooklog._logbook.hold.tally import Tally
from hooklog._logbook.hold.timeline import Axis, StageState, Timeline
from hooklog._logbook.record import Record
from hooklog._logbook.save import state_format
from hooklog._logbook.save.state_format import SavedLoop


def save(aggregator: Aggregator, sync: bool, snapshot: "Snapshot | None" = None) -> dict[str, Any]:
    """Return the state as plain data: with all ranks' values if `sync`, and as of `snapshot`."""
    with aggregator.lock:
        aggregator.loops.before_read()
        # A resumed run starts after these steps, so they have to reach the sinks now.
        aggregator.router.wait_for_steps(0 if sync else waits.HELD)
        if sync:
            aggregator.read_steps(aggregator.timeline.active())
        state = _save_this_rank(aggregator)
        if snapshot is not None:
            snapshot.restore(state)
        if sync:
            state = combine(aggregator.gather("save the state", state), aggregator)
            state["undelivered"] = None
        aggregator.delivery.finish()
        return state


def _save_this_rank(aggregator: Aggregator) -> dict[str, Any]:
    timeline, delivery = aggregator.timeline, aggregator.delivery
    merger = aggregator.router.exchange and aggregator.router.exchange.merger
    monitors, details = [], []
    for target, progress in delivery.monitors.progress.items():
        stage, key, mode, min_delta = target
        best, last = _as_text(progress.best), _as_text(progress.last)
        monitors.append([stage, key, mode, best, progress.improved, progress.waited, progress.seen])
        details.append([min_delta, progress.best_at, progress.last_at, last])
    return {
        "format": state_format.FORMAT,
        "rank": list(aggregator.ranks.position()),
        "steps": timeline.steps.save(),
        "step_is_taken_by": sorted(timeline.steps.taken_by),
        "epochs": timeline.epochs.save(),
        "stages": {name: _save_stage(stage, aggregator) for name, stage in timeline.stages.items()},
        "readings": [[key, repr(value), *at] for key, (value, *at) in delivery.readings.all()],
        "monitors": monitors,
        "monitor_details": details,
        "monitors_of_this_rank": sorted(delivery.monitors.of_this_rank),
        "undelivered": merger.first_undelivered_step() if merger else None,
    }


def _save_stage(stage: StageState, aggregator: Aggregator) -> dict[str, Any]:
    driver = aggregator.loops.of(stage.name)
    loop = driver.save() if driver else None
    if loop is None and stage.resumed_batches:  # the resumed loop has not begun yet
        loop = SavedLoop(
            batches=stage.resumed_batches, wait=None, step_is_over=False, epoch_is_over=False
        )
    is_timed = loop is not None and loop["wait"] is not None
    return {
        "steps": stage.steps.save(),
        "training": stage.is_training if stage.is_declared else None,
        "epochs": [_save_epoch(epoch, aggregator.timeline, is_timed) for epoch in stage.epochs],
        "results": None if stage.results is None else _as_texts(stage.results),
        "loop": loop,
    }


def _save_epoch(epoch: Epoch, timeline: Timeline, is_timed: bool) -> dict[str, Any]:
    step_parts, epoch_parts = epoch.parts("step"), epoch.parts("epoch")
    has_rates = any(spec.reduce == "rate" for spec, _ in step_parts + epoch_parts)
    hooks = {
        "opened_it": epoch in timeline.main and not epoch.by_hand,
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
        "step": encode_parts(step_parts),
        "epoch": encode_parts(epoch_parts),
        "weightless": _weightless(epoch),
        "metrics": epoch.metrics.save(),
        "hooks": None if epoch.last_hook is None else hooks,
        "first_keys": None if epoch.first_keys is None else sorted(epoch.first_keys),
        "delivered": _as_texts(epoch.delivered),
        "seconds": epoch.clock.save() if has_rates or is_timed else {},
    }


def _weightless(epoch: Epoch) -> dict[str, str]:
    """Return the step's single values of weight 0. They are delivered, but a part lacks them."""
    weightless = {}
    for tally in epoch.tallies_at("step"):
        values, weights = tally.as_doubles() or ([], [])
        if weights == [0]:
            weightless[tally.spec.name] = repr(values[0])
    return weightless


def _as_text(value: float | None) -> str | None:
    return None if value is None else repr(value)  # JSON has no NaN and no infinity


def _as_texts(values: Mapping[str, float]) -> dict[str, str]:
    return {key: repr(value) for key, value in values.items()}


def combine(states: list[Any], aggregator: Aggregator) -> dict[str, Any]:
    """Return the first rank's state, with the values of all ranks."""
    whole: dict[str, Any] = {**states[0], "rank": None, "stages": {}}
    whole["steps"] = max(state["steps"] for state in states)
    for name in dict.fromkeys(name for state in states for name in state["stages"]):
        theirs = [state["stages"].get(name, {"epochs": []}) for state in states]
        first = next(stage for stage in theirs if stage["epochs"])
        epochs_by_rank = [stage["epochs"] for stage in theirs]
        rows = zip_longest(*epochs_by_rank, fillvalue=state_format.EMPTY_EPOCH)
        epochs = [_combine_epoch(name, row, aggregator) for row in rows]
        # A batch has run if it has logged on any rank.
        loops = [stage["loop"] for stage in theirs if stage.get("loop")]
        loop = max(loops, key=itemgetter("step_is_over", "batches"), default=None)
        whole["stages"][name] = {**first, "epochs": epochs, "loop": loop}
    return whole


def _combine_epoch(stage: str, epochs: tuple[Any, ...], aggregator: Aggregator) -> dict[str, Any]:
    whole = dict(epochs[0])
    for level in ("epoch", "step"):
        combined = combine_ranks([epoch[level] for epoch in epochs])
        whole[level] = encode_parts(without_conflicts(stage, combined, aggregator.on_rank_conflict))
    if any(epoch["step"] for epoch in epochs[1:]):
        whole["weightless"] = {}
    clocks = [epoch.get("seconds", {}) for epoch in epochs]
    spans = sorted({span for clock in clocks for span in clock})
    whole["seconds"] = {span: max(clock.get(span, 0) for clock in clocks) for span in spans}
    return whole


def load(saved: object, aggregator: Aggregator, discard: bool) -> dict[str, SavedLoop]:
    """Replace the aggregator's state. A state that is refused changes nothing.

    Returns:
        For each stage that was saved in a loop over `steps`, where that stood.
    """
    state = state_format.validate(state_format.unpack(saved))
    old = aggregator.timeline
    timeline = _load_timeline(state, aggregator)
    if (waiting := old.waiting_names()) and not discard:
        raise LogbookStateError(
            f"Loading a state would drop undelivered values of `{printable(waiting[0])}`.\n"
            "Load it before logging. To roll back and drop them, pass discard=True."
        )
    aggregator.router.release()
    _keep_open_epochs(old, timeline)
    aggregator.stop_quick_path()
    aggregator.timeline = timeline
    aggregator.was_given_values = True
    _load_results(state, timeline, aggregator.delivery)
    is_own = state["rank"] == aggregator.ranks.position() and aggregator.ranks.are_several()
    targets = state["monitors_of_this_rank"] if is_own else []
    aggregator.delivery.monitors.of_this_rank = {Target(*fields) for fields in targets}
    aggregator.delivery.announce_resume()
    _tell_what_it_lacks(state, aggregator)
    return {name: stage["loop"] for name, stage in state["stages"].items() if stage["loop"]}


def _load_timeline(state: Any, aggregator: Aggregator) -> Timeline:
    timeline = Timeline(aggregator.timeline.loop, aggregator.timeline.has_window)
    timeline.steps = Axis(*state["steps"])
    timeline.steps.taken_by = frozenset(state["step_is_taken_by"])
    timeline.epochs = Axis(*state["epochs"])
    owner, ranks = state["rank"] or (0, 1)
    for name, saved_stage in state["stages"].items():
        stage = timeline.stage(name)
        stage.steps = Axis(*saved_stage["steps"])
        stage.results = saved_stage["results"]
        if saved_stage["training"] is not None and not stage.is_declared:
            stage.declare(saved_stage["training"])
        for number, saved in enumerate(saved_stage["epochs"]):
            epoch = stage.epoch(number)
            epoch.counts_restored = partial(aggregator.ranks.stands_for, owner)
            _load_values(epoch, saved, is_whole=ranks == 1, has_window=timeline.has_window)
            _load_position(epoch, saved, timeline)
            epoch.clock.load(saved["seconds"])
            if epoch.resumed and epoch not in timeline.main:
                epoch.clock.pause()
    timeline.main.sort(key=lambda epoch: epoch.depth)
    return timeline


def _tell_what_it_lacks(state: Any, aggregator: Aggregator) -> None:
    """Warn if one rank saved `state` alone, and that loses something."""
    owner, owners = state["rank"] or (0, 1)
    rank, ranks = aggregator.ranks.position()
    lacks = []
    # A rank that loads its own state cannot see what the others load. They can.
    if owners > 1 and (owner, owners) != (rank, ranks) and _has_shared_sums(state):
        lacks.append("the other ranks' sums, so the values under way will be too few")
    if rank == 0 and (step := state["undelivered"]) is not None:
        lacks.append(f"their last steps, so the sinks may lack those from step {step} on")
    if lacks:
        aggregator.delivery.postpone_warning(
            f"Rank {owner} of {owners} saved this state alone. It lacks "
            f"{', and '.join(lacks)}.\nSave with state_dict(sync=True), on every rank."
        )


def _has_shared_sums(state: Any) -> bool:
    epochs = [epoch for stage in state["stages"].values() for epoch in stage["epochs"]]
    return any(Spec(*spec).sync for epoch in epochs for spec, _ in epoch["step"] + epoch["epoch"])


def _load_values(epoch: Epoch, saved: Any, *, is_whole: bool, has_window: bool) -> None:
    """Fill `epoch` with the saved values. A state `is_whole` if it has those of all ranks."""
    epoch.steps = saved["steps"]
    epoch.window_steps = saved["window_steps"] if has_window else 0
    epoch.first_keys = None if saved["first_keys"] is None else frozenset(saved["first_keys"])
    epoch.metrics.awaited = dict(saved["metrics"])
    epoch.delivered = dict(saved["delivered"])
    epoch.just_delivered = dict(saved["delivered"])
    for level in LEVELS:
        for spec, part in decode_parts(saved[level]):
            if spec.key(level) is None:
                raise state_format.damaged(f"`{spec.name}` has {level} values, but not on_{level}")
            tally = epoch.tally(epoch.declare(spec, "the saved state"), level)
            epoch.restored_names.add(spec.name)
            if level == "step" and spec.name in saved["weightless"] and not has_window:
                tally.add([(saved["weightless"][spec.name], 0)], at=0)
            else:  # the ranks of a whole state may have stood at different steps
                tally.restored = part._replace(at=-1) if is_whole else part


def _load_position(epoch: Epoch, saved: Any, timeline: Timeline) -> None:
    """Restore whether `epoch` is open, and how far its hooks have come."""
    epoch.resumed = saved["open"]
    epoch.depth = saved["depth"]
    epoch.counts = saved["counts"]
    hooks = saved["hooks"]
    loop = timeline.loop
    known = loop.hooks_of(epoch.stage) if epoch.stage in loop.stages else ()
    # Under other stages than those that saved it, the epoch goes on when it is next opened.
    if hooks is None or not epoch.resumed or not {hooks["last"], *hooks["interrupted"]} <= {*known}:
        return
    epoch.last_hook = hooks["last"]
    epoch.interrupted = list(hooks["interrupted"])
    epoch.steps_have_a_start = hooks["steps_have_a_start"]
    if hooks["opened_it"]:
        timeline.main.append(epoch)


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
    details = state["monitor_details"] or [(0.0, None, None, None)] * len(state["monitors"])
    progress = {}
    for basics, more in zip(state["monitors"], details, strict=False):
        stage, key, mode, best, improved, waited, seen = basics
        min_delta, best_at, last_at, last = more
        target = Target(stage, key, mode, min_delta)
        progress[target] = Progress(best, improved, waited, seen, best_at, last_at, last)
    delivery.monitors.load(progress)


class Snapshot:
    """What the open epoch held at one moment. One is made for each batch, so it reads no device."""

    def __init__(self, timeline: Timeline) -> None:
        self._epoch = epoch = timeline.current
        self._stage = timeline.stages[epoch.stage]
        self._steps = epoch.steps
        self._window_steps = epoch.window_steps
        self._training_axis = timeline.steps.save()
        self._stage_axis = self._stage.steps.save()
        self._tallies: dict[str, list[Tally]] = {}
        epoch.drain()
        for level, tallies in epoch.tallies.items():
            if tallies:
                self._tallies[level] = [tally.copy() for tally in tallies.values()]

    def restore(self, state: dict[str, Any]) -> None:
        """Turn a plain `state` of this rank back to that moment."""
        state["steps"] = self._training_axis
        stage = state["stages"][self._epoch.stage]
        stage["steps"] = self._stage_axis
        epoch = stage["epochs"][self._stage.epochs.index(self._epoch)]
        epoch.update(steps=self._steps, window_steps=self._window_steps, weightless={})
        if epoch["hooks"]:
            epoch["hooks"]["interrupted"] = []
        for level in LEVELS:
            tallies = self._epoch.counted(self._tallies.get(level, []))
            epoch[level] = encode_parts(parts_of(tallies))
