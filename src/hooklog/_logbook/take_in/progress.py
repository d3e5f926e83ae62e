"""The progress bar of `Logbook.steps`. It is imported only when a bar is shown."""

from typing import Any

from tqdm import tqdm

from hooklog._core.text import printable
from hooklog._logbook.deliver.delivery import Delivery

_MOST_KEYS = 8


class Bar(tqdm):  # type: ignore[type-arg]
    """Shows the latest delivered values. It looks at them only when it is drawn."""

    def __init__(self, delivery: Delivery, stage: str, epoch: int, length: int | None) -> None:
        self._delivery = delivery
        self._stage = stage
        self._earlier = delivery.last_step
        self._shown: dict[str, float] = {}
        title = printable(f"{stage} {epoch}")
        # With leave=None, only a bar that is not nested stays on the screen.
        super().__init__(desc=title, total=length, unit="batch", leave=None, dynamic_ncols=True)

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
