"""Metric objects, which keep their own state and are computed when their value is due."""

from typing import Any, Protocol

from hooklog._logbook.hold.keys import Spec


class Metric(Protocol):
    """An object that accumulates by itself, as those of torchmetrics do."""

    def compute(self) -> Any: ...

    def reset(self) -> object: ...


def is_metric(value: object) -> bool:
    if isinstance(value, int | float):  # compiled code cannot ask a changing number for more
        return False
    return hasattr(value, "compute") and hasattr(value, "reset")


class Metrics:
    """The metric objects that one epoch has been given."""

    def __init__(self) -> None:
        self.logged: dict[str, tuple[Spec, Metric]] = {}
        # Those that a loaded state names and that have not been logged again, each with the
        # number of its updates that no checkpoint of the model can have kept.
        self.awaited: dict[str, int] = {}

    def holds(self, metric: Metric) -> bool:
        return any(other is metric for _, other in self.logged.values())

    def add(self, spec: Spec, metric: Metric) -> bool:
        """Add `metric`. Return whether it has evidently lost its updates in a restart."""
        self.logged[spec.name] = spec, metric
        unsaved = self.awaited.pop(spec.name, 0)
        return unsaved > 0 and getattr(metric, "update_count", 0) <= unsaved

    def save(self) -> dict[str, int]:
        unsaved = {name: _unsaved_updates(metric) for name, (_, metric) in self.logged.items()}
        return self.awaited | unsaved

    def reset(self) -> None:
        logged, self.logged = self.logged, {}
        for _, metric in logged.values():
            metric.reset()

    def hand_over(self, loaded: "Metrics") -> None:
        """In a rollback, reset the metrics that had no update when the state was saved."""
        for name, (spec, metric) in self.logged.items():
            if name in loaded.awaited:
                loaded.logged[name] = spec, metric
                del loaded.awaited[name]
            else:
                metric.reset()


def _unsaved_updates(metric: Any) -> int:
    """Return how many updates no checkpoint has: all, unless torchmetrics made it persistent."""
    updates = getattr(metric, "update_count", 0)
    return updates if updates and hasattr(metric, "state_dict") and not metric.state_dict() else 0
