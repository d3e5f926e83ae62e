"""The running states of torchmetrics objects, for a checkpoint in the middle of an epoch."""

import json
from typing import Any

from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._call import is_torchmetric
from hooklog.adapters.lightning._installed import torch

# A larger state would slow down every batch, or every checkpoint.
_MOST_NUMBERS = 1_000_000


class MetricStates:
    """Follows the Metrics of a module that its training batches update, logged or not."""

    def __init__(self, module: Any) -> None:
        self._metrics = {
            path: part for path, part in module.named_modules() if is_torchmetric(part)
        }
        self._trained: set[str] = set()
        self.start_batch()

    def start_batch(self) -> None:
        """Copy the states, for a checkpoint from which Lightning will run this batch again."""
        self._updates = {
            path: _private.metric_updates(metric) for path, metric in self._metrics.items()
        }
        self._before_batch = {
            path: {name: _copy(part) for name, part in _private.metric_state(metric).items()}
            for path, metric in self._metrics.items()
            if path in self._trained
        }

    def note_updates(self) -> None:
        """Note which Metrics the running batch has updated."""
        for path, metric in self._metrics.items():
            if _private.metric_updates(metric) != self._updates[path]:
                self._trained.add(path)

    def save(self, *, before_batch: bool) -> dict[str, str | None]:
        """Return a JSON text for each Metric, or None for one whose state cannot be saved."""
        saved = {}
        for path in self._before_batch if before_batch else sorted(self._trained):
            state = _private.metric_state(self._metrics[path])
            updates = _private.metric_updates(self._metrics[path])
            if before_batch:
                updates = self._updates[path]
                for name, copy in self._before_batch[path].items():
                    state[name] = state[name][copy] if isinstance(copy, slice) else copy
            saved[path] = _as_text(state, updates)
        return saved

    def load(self, path: str, text: str | None) -> None:
        """Give the Metric at `path` the state that `save` returned for it."""
        if text and path in self._metrics:
            fields = json.loads(text, object_hook=_decode)
            _private.restore_metric(self._metrics[path], fields["tensors"], fields["updates"])
            self._trained.add(path)


def _copy(state: Any) -> Any:
    """Return a copy of a tensor. A list only grows, so a slice stands for its copy."""
    if isinstance(state, list):
        return slice(len(state))
    is_small = torch.is_tensor(state) and state.numel() <= _MOST_NUMBERS
    return state.detach().clone() if is_small else state


def _as_text(state: dict[str, Any], updates: int) -> str | None:
    parts = []
    for part in state.values():
        parts += part if isinstance(part, list) else [part]
    if sum(part.numel() for part in parts if torch.is_tensor(part)) > _MOST_NUMBERS:
        return None
    try:
        return json.dumps({"updates": updates, "tensors": state}, default=_encode)
    except TypeError:
        return None


def _encode(tensor: Any) -> dict[str, Any]:
    if not torch.is_tensor(tensor):
        raise TypeError(type(tensor))
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": list(tensor.shape), "data": tensor.flatten().tolist()}


def _decode(fields: dict[str, Any]) -> Any:
    if fields.keys() != {"dtype", "shape", "data"}:
        return fields
    data = torch.tensor(fields["data"], dtype=getattr(torch, fields["dtype"]))
    return data.reshape(fields["shape"])
