"""Ignite's loggers write in their place, and again for the values that come after it."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ignite.engine import Engine
from ignite.handlers import ProgressBar
from ignite.handlers.base_logger import BaseOutputHandler

from hooklog.adapters._event import changed
from hooklog.adapters.ignite._handlers import Handler, call, target_of


class Loggers:
    """The output handlers of one engine."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        # The metrics that each has found in the event under way. None: its filter kept it out.
        self._seen: dict[int, dict[str, Any] | None] = {}

    def call(self, handler: Handler, output: BaseOutputHandler) -> None:
        """Call a logger. A name that it lists may yet come, so it does not warn of it here."""
        metrics, transform = self._engine.state.metrics, output.global_step_transform

        def note_the_call(*args: Any, **kwargs: Any) -> Any:
            self._seen[id(handler)] = dict(metrics)
            return transform(*args, **kwargs)

        self._seen[id(handler)] = dict(metrics) if _is_progress_bar(handler) else None
        names = output.metric_names
        present = [name for name in names if name in metrics] if isinstance(names, list) else names
        with _set(output, metric_names=present, global_step_transform=note_the_call):
            call(handler)

    def complete(self, handlers: Iterable[Handler], values: Mapping[str, float]) -> None:
        """Have the loggers among `handlers` write those of `values` that they have not seen."""
        for handler, output in _outputs(handlers):
            was_called = id(handler) in self._seen
            seen = self._seen.pop(id(handler), {})
            if seen is None:
                continue
            late = _selected(output, changed(values, seen))
            if was_called:
                _warn_of_absent_names(output, seen.keys() | late.keys())
            if late and not _is_progress_bar(handler):
                self._write_alone(handler, output, late)
            elif late and was_called:
                call(handler)  # a bar draws itself anew

    def _write_alone(self, handler: Handler, output: Any, values: dict[str, float]) -> None:
        only = {"metric_names": list(values), "output_transform": None, "state_attributes": None}
        with _set(output, **only), _set(self._engine.state, metrics=values):
            call((output, *handler[1:]))


def keys_written(handlers: Iterable[Handler], values: Mapping[str, float]) -> set[str]:
    """Return the keys of `values` that a logger among `handlers` writes."""
    loggers = [output for handler, output in _outputs(handlers) if not _is_progress_bar(handler)]
    return {key for output in loggers for key in _selected(output, values)}


def _outputs(handlers: Iterable[Handler]) -> Iterator[tuple[Handler, BaseOutputHandler]]:
    for handler in handlers:
        if isinstance(output := target_of(handler), BaseOutputHandler):
            yield handler, output


def _is_progress_bar(handler: Handler) -> bool:
    return any(isinstance(argument, ProgressBar) for argument in handler[1])


def _selected(output: BaseOutputHandler, values: Mapping[str, float]) -> dict[str, float]:
    wanted = output.metric_names or ()
    return {key: value for key, value in values.items() if wanted == "all" or key in wanted}


def _warn_of_absent_names(output: BaseOutputHandler, keys: set[str]) -> None:
    for name in output.metric_names if isinstance(output.metric_names, list) else ():
        if name not in keys:
            # Ignite's own words, since users filter the warning by them.
            warnings.warn(
                f"Provided metric name '{name}' is missing in engine's state metrics: "
                f"{sorted(keys)}",
                stacklevel=1,
            )


@contextmanager
def _set(owner: object, **attributes: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)
