"""Ignite's loggers write in their place, and then the values that came after it."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from ignite.engine import Engine
from ignite.handlers import ProgressBar
from ignite.handlers.base_logger import BaseOutputHandler

from hooklog.adapters._event import changed, replaced
from hooklog.adapters.ignite._handlers import Handler, call, target_of


class Loggers:
    """The output handlers of one engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # The metrics that each has found in the event under way, or None if its filter kept it out.
        self._seen: dict[int, dict[str, Any] | None] = {}

    def call(self, handler: Handler, output: BaseOutputHandler) -> None:
        """Call a logger. A name that it lists may yet come, so it does not warn of it here."""
        metrics, names = self._engine.state.metrics, output.metric_names
        if handler[0] is output and not isinstance(names, list):
            self._seen[id(handler)] = dict(metrics)
            call(handler)
            return
        set_up = output._setup_output_metrics_state_attrs

        def note_the_call(*args: Any, **kwargs: Any) -> Any:
            self._seen[id(handler)] = dict(metrics)
            return set_up(*args, **kwargs)

        self._seen[id(handler)] = None
        present = [name for name in names if name in metrics] if isinstance(names, list) else names
        changes = {"metric_names": present, "_setup_output_metrics_state_attrs": note_the_call}
        with replaced(output, **changes):
            call(handler)

    def complete(self, handlers: Iterable[Handler], values: Mapping[str, float]) -> set[str]:
        """Have the loggers among `handlers` write those of `values` that they have not seen.

        Returns:
            The keys of `values` that one of them, other than a progress bar, is set to write.
        """
        written: set[str] = set()
        for handler in handlers:
            if isinstance(output := target_of(handler), BaseOutputHandler):
                names = output.metric_names or ()
                wanted = {key: it for key, it in values.items() if names == "all" or key in names}
                written |= self._complete(handler, output, wanted)
        return written

    def _complete(self, handler: Handler, output: Any, wanted: dict[str, float]) -> set[str]:
        has_run, seen = id(handler) in self._seen, self._seen.pop(id(handler), {})
        if seen is None:
            return set()
        late = changed(wanted, seen)
        if has_run and isinstance(output.metric_names, list):
            _warn_of_absent_names(output.metric_names, seen.keys() | late.keys())
        if any(isinstance(argument, ProgressBar) for argument in handler[1]):
            if late and has_run:
                call((output, *handler[1:]))  # a bar draws itself anew
            return set()
        if late:
            only = {"metric_names": list(late), "output_transform": None, "state_attributes": None}
            with replaced(output, **only), replaced(self._engine.state, metrics=late):
                call((output, *handler[1:]))
        return set(wanted)


def _warn_of_absent_names(names: list[str], keys: set[str]) -> None:
    for name in names:
        if name not in keys:
            # These are Ignite's own words, since users filter the warning by them.
            problem = f"Provided metric name '{name}' is missing in engine's state metrics"
            warnings.warn(f"{problem}: {sorted(keys)}", stacklevel=1)
