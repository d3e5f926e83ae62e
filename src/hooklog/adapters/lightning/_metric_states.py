"""The running states of torchmetrics objects, which their own `state_dict` leaves out."""

import json
import sys
from contextlib import suppress
from typing import Any

from hooklog.adapters.lightning._call import is_metric, is_tensor


class MetricStates:
    """Follows the Metrics of a module that its training batches update, logged or not."""

    def __init__(self, module: Any) -> None:
        self._metrics = {path: part for path, part in module.named_modules() if is_metric(part)}
        self._updates = {path: metric._update_count for path, metric in self._metrics.items()}
        self._trained: set[str] = set()
        self._before_batch: dict[str, dict[str, Any]] = {}

    def start_batch(self) -> None:
        """Copy the states, for a checkpoint from which Lightning will run this batch again."""
        self._updates = {path: metric._update_count for path, metric in self._metrics.items()}
        self._before_batch = {
            path: {name: _copy(getattr(metric, name)) for name in metric._defaults}
            for path, metric in self._metrics.items()
            if path in self._trained
        }

    def note_updates(self) -> None:
        """Note which Metrics the running batch has updated."""
        metrics = self._metrics.items()
        self._trained |= {path for path, it in metrics if it._update_count != self._updates[path]}

    def save(self, *, before_batch: bool = False) -> dict[str, str]:
        """Return a JSON text for each Metric, as it is or as it was when the batch began."""
        saved = {}
        for path in self._before_batch if before_batch else sorted(self._trained):
            metric = self._metrics[path]
            updates = self._updates[path] if before_batch else metric._update_count
            tensors = {name: getattr(metric, name) for name in metric._defaults}
            for name, old in self._before_batch[path].items() if before_batch else ():
                tensors[name] = tensors[name][old] if isinstance(old, slice) else old
            with suppress(TypeError):  # a state that JSON cannot hold must not cost the checkpoint
                saved[path] = json.dumps({"updates": updates, "tensors": tensors}, default=_encode)
        return saved

    def load(self, saved: dict[str, str]) -> None:
        for path in saved.keys() & self._metrics.keys():
            metric, state = self._metrics[path], json.loads(saved[path], object_hook=_decode)
            metric._update_count, metric._computed = state["updates"], None
            for name, value in state["tensors"].items():
                setattr(metric, name, value)
            metric.to(metric.device)
            self._trained.add(path)


def _copy(state: Any) -> Any:
    """A list only grows, so its length stands for a copy."""
    if isinstance(state, list):
        return slice(len(state))
    return state.detach().clone() if is_tensor(state) else state


def _encode(tensor: Any) -> dict[str, Any]:
    if not is_tensor(tensor):
        raise TypeError(type(tensor))
    dtype = str(tensor.dtype).removeprefix("torch.")
    return {"dtype": dtype, "shape": list(tensor.shape), "data": tensor.flatten().tolist()}


def _decode(fields: dict[str, Any]) -> Any:
    if fields.keys() != {"dtype", "shape", "data"}:
        return fields
    torch = sys.modules["torch"]
    data = torch.tensor(fields["data"], dtype=getattr(torch, fields["dtype"]))
    return data.reshape(fields["shape"])
