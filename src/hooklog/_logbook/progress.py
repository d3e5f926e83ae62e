"""The progress bar of `Logbook.steps`."""

import sys
from typing import Any

from tqdm import tqdm

from hooklog._core.text import printable
from hooklog._logbook.aggregator import Aggregator
from hooklog._logbook.delivery import Delivery

_MOST_KEYS = 8


class _Bar(tqdm):  # type: ignore[type-arg]
    """Shows the latest delivered values. It looks at them only when it is drawn."""

    def __init__(self, delivery: Delivery, stage: str, **options: Any) -> None:
        self._delivery, self._stage = delivery, stage
        self._earlier = delivery.last_step
        self._shown: dict[str, float] = {}
        super().__init__(**options)

    @property
    def format_dict(self) -> Any:
        record = self._delivery.last_step
        if record is not None and record is not self._earlier and record.stage == self._stage:
            for key, value in list(record.values.items()):
                has_room = key in self._shown or len(self._shown) < _MOST_KEYS
                if has_room and not key.startswith("time/"):  # the bar has its own rate
                    self._shown[key] = value
        values = ", ".join(f"{key}={value:.4g}" for key, value in self._shown.items())
        return {**super().format_dict, "postfix": printable(values) or None}


def open_bar(aggregator: Aggregator, stage: str, length: int | None, *, always: bool) -> Any:
    """Return a bar. Unless `always`, only the rank that writes has one, and only on a terminal."""
    timeline = aggregator.timeline
    is_terminal = sys.stderr is not None and sys.stderr.isatty()
    if not always and not (is_terminal and aggregator.ranks.writes(timeline.current.sync)):
        return None
    is_open = timeline.open or not timeline.stage(stage).is_training
    return _Bar(
        aggregator.delivery,
        stage,
        desc=printable(f"{stage} {timeline.epochs.now if is_open else timeline.epochs.following}"),
        total=length,
        unit="batch",
        leave=None,  # a nested bar goes
        dynamic_ncols=True,
    )
