"""Reducing a window or an epoch, on this rank or together with the others."""

import os
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal

from hooklog._core.text import printable
from hooklog._logbook.delivery import Delivery
from hooklog._logbook.epoch import Epoch, Parts, results
from hooklog._logbook.errors import InvalidLogError, LogbookStateError
from hooklog._logbook.exact import part_of
from hooklog._logbook.merging import OnConflict, encode_parts, merge_by_name
from hooklog._logbook.metrics import waits_for_ranks
from hooklog._logbook.ranks import Ranks, out_of_step
from hooklog._logbook.record import Level
from hooklog._logbook.values import as_number

# Why values are reduced: a window is full, flush() was called, or the epoch is over.
Boundary = Literal["window", "flush", "end"]
Due = tuple[Level, dict[str, float]]  # values that are ready for a record
_DOING = {"window": "deliver a window", "flush": "flush", "end": "end the epoch"}


class Reducer:
    """Takes an epoch's values, and sees to it that all ranks stand at the same place."""

    def __init__(self, ranks: Ranks, delivery: Delivery, window: int | None) -> None:
        self.ranks, self.window = ranks, window
        self._delivery = delivery
        # What tells this logbook from the program's others, on every rank alike.
        self._made_at = os.path.basename(delivery.reporter.call_site()[0])
        # Since this process started, so that it does not matter which ranks loaded a state.
        self.epochs_ended: Counter[str] = Counter()
        # Step values and summaries reach the sinks from the first rank alone. These are the
        # names that this rank has not yet sent to the others, and those of the first rank.
        self._unshared: dict[tuple[str, str], None] = {}
        self._of_first_rank: set[tuple[str, str]] = set()

    def note_local(self, kind: Literal["step value", "summary"], name: str) -> None:
        """Note a name that is not reduced over ranks, to warn if the first rank lacks it."""
        if (kind, name) not in self._of_first_rank:
            self._unshared[kind, name] = None

    def take(
        self,
        epoch: Epoch,
        boundary: Boundary,
        on_conflict: OnConflict,
        *,
        sync: bool,
        step: int | None = None,
    ) -> Iterator[Due]:
        """Yield the values that are due, and forget them. `step` is the one that the user gave.

        A rank whose epoch is over stays while others, which have more steps, still deliver windows
        or flush. It then has results for each of those exchanges.
        """
        if not (sync and self.ranks.are_several()):
            yield from self._take_alone(epoch, boundary)
            return
        while True:
            common, messages = self._exchange(epoch, boundary, step)
            for level in self._levels(common):
                parts = merge_by_name(
                    epoch.stage, [message[level] for message in messages], on_conflict
                )
                if level == "epoch" and any(message["metrics"] for message in messages):
                    parts += self._compute_together(epoch, messages, on_conflict)
                epoch.clear(level)
                yield level, results(parts, level)
            if common == boundary:
                return

    def _take_alone(self, epoch: Epoch, boundary: Boundary) -> Iterator[Due]:
        for level in self._levels(boundary):
            parts = epoch.parts(level, self.ranks.is_first())
            epoch.clear(level)
            if level == "epoch":
                parts += self._compute(epoch)
            yield level, results(parts, level)

    def compare_names_at_close(self) -> None:
        """Let the last rank that closes warn of names that the first rank has not logged."""
        if of_each_rank := self.ranks.post_to_store(self._made_at, list(self._unshared)):
            self._compare_local_names(of_each_rank)
            self._delivery.send([], to_sinks=False)

    def _levels(self, boundary: Boundary) -> list[Level]:
        windows: list[Level] = ["step"] if self.window and boundary != "flush" else []
        return windows if boundary == "window" else [*windows, "epoch"]

    def _exchange(
        self, epoch: Epoch, boundary: Boundary, step: int | None
    ) -> tuple[Boundary, list[Any]]:
        """Exchange one message with each rank. Return the boundary to act on, and the messages."""
        first = self.ranks.is_first()
        message: dict[Any, Any] = {
            "boundary": boundary,
            "at": step,
            "local": list(self._unshared),
            "metrics": {
                n: waits_for_ranks(it, self.ranks) for n, (_, it) in epoch.metrics.logged.items()
            },
            **{level: encode_parts(epoch.parts(level, first)) for level in self._levels(boundary)},
        }
        ended = self.epochs_ended[epoch.stage]
        purpose = f"reduce stage `{epoch.stage}`"
        purpose += f" after {ended} of its epochs" if ended else ""
        purpose += f" with window={self.window}" if self.window else ""
        messages = self.ranks.exchange(purpose, message)
        self._unshared = {}
        going_on = {message["boundary"] for message in messages} - {"end"}
        if len(going_on) > 1:
            raise out_of_step([_DOING[message["boundary"]] for message in messages])
        self._compare_local_names([message["local"] for message in messages])
        self._compare_steps(messages)
        return going_on.pop() if going_on else "end", messages

    def _compare_local_names(self, of_each_rank: list[Any]) -> None:
        self._of_first_rank.update(map(tuple, of_each_rank[0]))
        lost = {
            (kind, name): rank
            for rank, names in enumerate(of_each_rank)
            for kind, name in names
            if (kind, name) not in self._of_first_rank
        }
        self._of_first_rank.update(lost)
        for (kind, name), rank in lost.items():
            fix = "pass window=1 to the logbook" if kind == "step value" else "log it with on_epoch"
            self._delivery.postpone_warning(
                f"The {kind} `{printable(name)}` of rank {rank} reaches no sink, since sinks get "
                f"each {kind} from rank 0, which has not logged it.\nLog it on rank 0, or {fix}."
            )

    def _compare_steps(self, messages: list[Any]) -> None:
        steps = [message["at"] for message in messages if message["at"] is not None]
        if len(set(steps)) > 1:
            self._delivery.postpone_warning(
                f"The ranks reduce their values at different steps, {steps}. One may have skipped "
                "a step or a flush, so that the results mix different steps.\n"
                "Make the same calls on every rank, and give end_step() the same number.",
                "different steps",
            )

    def _compute_together(
        self, epoch: Epoch, messages: list[Any], on_conflict: OnConflict
    ) -> Parts:
        waiting = [{name for name, waits in it["metrics"].items() if waits} for it in messages]
        if uneven := set.union(*waiting) - set.intersection(*waiting):
            raise LogbookStateError(
                f"Only some ranks have logged the metric `{printable(min(uneven))}`, and its "
                "compute() would wait for the others forever.\n"
                "Log it on every rank when the epoch begins, since a rank may get no batch."
            )
        computed = encode_parts(self._compute(epoch, together=True))
        of_each_rank = self.ranks.exchange(
            f"compute the metrics of stage `{epoch.stage}`", computed
        )
        return merge_by_name(epoch.stage, of_each_rank, on_conflict)

    def _compute(self, epoch: Epoch, together: bool = False) -> Parts:
        """Compute the metric objects, in the same order on every rank, and reset them."""
        parts: Parts = []
        for name, (spec, metric) in sorted(epoch.metrics.logged.items()):
            if not together and waits_for_ranks(metric, self.ranks):
                self._delivery.postpone_warning(
                    f"`{printable(name)}` is left out: its compute() needs all the ranks."
                )
                continue
            try:
                parts.append((spec, part_of(spec.reduce, [_value_of(name, metric)], [1], 0)))
            except Exception as error:
                self._delivery.postpone_error(error, "The other values are delivered.")
        epoch.metrics.reset()  # not before, since the metrics of a collection share their state
        for name in epoch.metrics.awaited:
            self._delivery.postpone_warning(
                f"The metric `{printable(name)}` has no value for this epoch: it was logged before "
                "the state was saved, and not since.\nLog it once more after a resume."
            )
        epoch.metrics.awaited = {}
        return parts


def _value_of(name: str, metric: Any) -> float:
    computed = metric.compute()
    number = as_number(computed)
    if number is None:
        problem = f"its compute() returned {printable(f'{computed!r:.60}')}, not one number."
        raise InvalidLogError(name, "value", f"{problem}\nLog one metric for each number.")
    return float(number)
