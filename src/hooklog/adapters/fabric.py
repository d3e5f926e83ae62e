"""A logbook for Lightning Fabric, in `lightning.fabric` and in `lightning_fabric`."""

from collections.abc import Iterable
from functools import partial
from importlib.util import find_spec
from typing import Any

from typing_extensions import Self

from hooklog import InvalidLogError, Logbook, LogbookStateError, Record, Registry, Sink
from hooklog.integration import AdapterLogbook, Hook, OnViolation, SeriesNames, require
from hooklog.integration import hook_name as name_of

__all__ = ["attach"]

_OLDEST = "2.1.4"
_PACKAGES = ("lightning", "lightning_fabric")
_AFTER_STEP = "on_after_optimizer_step"

if not find_spec("lightning_fabric"):
    require("lightning", "fabric", _OLDEST)


def attach(
    fabric: Any,
    *,
    registry: Registry | None = None,
    on_violation: OnViolation = "raise",
    sinks: Iterable[Sink] = (),
    group: Any = None,
) -> Logbook:
    """Make a logbook that delivers to a Fabric's loggers, and whose hooks `fabric.call` opens.

    The `self.log` of each LightningModule that `fabric` sets up goes to it as well. Your loop
    marks the steps and the epochs with `end_step()` and `epoch()`, unless the rules have stages.

    Args:
        fabric: The `Fabric`, best before its `setup`.
        registry: The rules, by default the preset `fabric`.
        on_violation: `"raise"`, or `"warn"` to go on after a fault.
        sinks: Callables that get each record, besides the loggers.
        group: The torch.distributed process group to reduce over, by default all ranks.

    Returns:
        The logbook.

    Raises:
        InvalidLogError: `fabric` is not a `Fabric`.
        LogbookStateError: It has a logbook already, or an optimizer whose hook would be missed.
    """
    homes = (cls.__module__.partition(".")[0] for cls in type(fabric).__mro__)
    package = next((home for home in homes if home in _PACKAGES), None)
    if package is None or not isinstance(fabric, require(package, "fabric", _OLDEST).Fabric):
        problem = f"attach() takes a Fabric, got {type(fabric).__name__}."
        raise InvalidLogError(None, "fabric", problem)
    if hasattr(fabric, "_hooklog"):
        raise LogbookStateError(
            "This Fabric has a logbook already.\nUse the one that the first attach() returned."
        )
    if fabric._models_setup and any(hasattr(it, _AFTER_STEP) for it in fabric._callbacks):
        raise LogbookStateError(
            f"An optimizer is set up already, so hooklog would miss its `{_AFTER_STEP}`."
            "\nCall attach(fabric) before fabric.setup()."
        )
    attachment = _Attachment(fabric, registry, on_violation=on_violation, sinks=sinks, group=group)
    fabric._hooklog = attachment
    return attachment.book


class _Attachment:
    """Stands in for a few methods of one Fabric. It holds no closure, so that it can be spawned."""

    def __init__(self, fabric: Any, registry: Registry | None, **options: Any) -> None:
        self._fabric = fabric
        self._names = SeriesNames(reserved=["step"])  # CSVLogger's own column
        rules = Registry.preset("fabric") if registry is None else registry
        packages = (*_PACKAGES, "pytorch_lightning", "torch")
        self.book = AdapterLogbook(rules, publish=self._publish, packages=packages, **options)
        self._adopt_modules()
        fabric.call, fabric.save = self._call, self._save
        for method in ("setup", "setup_module", "setup_optimizers"):
            setattr(fabric, method, partial(self._set_up, method))

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a LightningModule takes its Fabric along, and must not copy the sinks."""
        return self

    def _publish(self, record: Record) -> None:
        # As under a Trainer, an evaluation's batches are plotted over their own count.
        is_evaluation_step = record.level == "step" and not self.book.is_training(record.stage)
        step = record.stage_step if is_evaluation_step else record.step
        self._fabric.log_dict(self._names.of(record), step)

    def _call(self, /, hook_name: Hook, *args: Any, **kwargs: Any) -> Any:
        name = hook_name if type(hook_name) is str else name_of(hook_name)
        if name == "on_after_setup":  # it fires before setup() returns
            self._adopt_modules()
        with self.book.hook(name):
            return type(self._fabric).call(self._fabric, name, *args, **kwargs)

    def _save(self, path: Any, state: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Fabric would save the first rank's sums alone. All ranks are here, so gather theirs."""
        ours = {key: it.state_dict(sync=True) for key, it in state.items() if it is self.book}
        whole = {**state, **ours} if ours else state
        return type(self._fabric).save(self._fabric, path, whole, *args, **kwargs)

    def _set_up(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        made = getattr(type(self._fabric), method)(self._fabric, *args, **kwargs)
        self._adopt_modules()
        if method != "setup_module":
            for part in made if isinstance(made, tuple) else (made,):
                if vars(part).get("_callbacks"):
                    part._callbacks = [_AfterStep(self.book, part._callbacks)]
        return made

    def _adopt_modules(self) -> None:
        for callback in self._fabric._callbacks:
            if hasattr(callback, "_fabric") and hasattr(callback, "log_dict"):
                from hooklog.adapters.lightning._mixin import adopt

                adopt(callback, self.book)


class _AfterStep:
    """Opens the one hook that an optimizer fires on the callbacks, without `fabric.call`."""

    def __init__(self, book: Logbook, callbacks: list[Any]) -> None:
        self._book, self._callbacks = book, callbacks

    def on_after_optimizer_step(self, **arguments: Any) -> None:
        with self._book.hook(_AFTER_STEP):
            for callback in self._callbacks:
                if callable(method := getattr(callback, _AFTER_STEP, None)):
                    method(**arguments)
