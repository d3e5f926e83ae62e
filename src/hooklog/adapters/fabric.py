"""A logbook for Lightning Fabric, in `lightning.fabric` and in `lightning_fabric`."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

from typing_extensions import Self

from hooklog import InvalidLogError, Logbook, LogbookStateError, Record, Registry, Sink
from hooklog.adapters._patching import Method, wrap
from hooklog.adapters._user_loop import LoopLogbook
from hooklog.integration import Hook, OnViolation, SeriesNames, require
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
    window: int | None = None,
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
        window: Reduce the step values of this many steps into one record.

    Returns:
        The logbook.

    Raises:
        InvalidLogError: `fabric` is not a `Fabric`, or `window` not a count.
        LogbookStateError: It has a logbook already, or an optimizer whose hook would be missed.
    """
    packages = (cls.__module__.partition(".")[0] for cls in type(fabric).__mro__)
    package = next((name for name in packages if name in _PACKAGES), None)
    if package is None or not isinstance(fabric, require(package, "fabric", _OLDEST).Fabric):
        problem = f"attach() takes a Fabric, got {type(fabric).__name__}."
        raise InvalidLogError(None, "fabric", problem)
    if hasattr(fabric, "_hooklog"):
        raise LogbookStateError(
            "This Fabric has a logbook already.\nUse the one that the first attach() returned."
        )
    if fabric._models_setup and any(hasattr(each, _AFTER_STEP) for each in fabric._callbacks):
        raise LogbookStateError(
            f"An optimizer is set up already, so hooklog would miss its `{_AFTER_STEP}`."
            "\nCall attach(fabric) before fabric.setup()."
        )
    rules = Registry.preset("fabric") if registry is None else registry
    book = _FabricLogbook(
        fabric, rules, on_violation=on_violation, sinks=sinks, group=group, window=window
    )
    fabric._hooklog = _Attachment(fabric, book)
    return book


class _FabricLogbook(LoopLogbook):
    """Delivers to the loggers of one Fabric."""

    def __init__(self, fabric: Any, rules: Registry, **options: Any) -> None:
        super().__init__(rules, packages=[*_PACKAGES, "pytorch_lightning", "torch"], **options)
        self._fabric = fabric
        self._names = SeriesNames(reserved=["step"])  # CSVLogger's own column
        self._has_published = False
        self.batches_left: dict[object, int] = {}  # for each open pass over a training loader
        self._epochs_of_passes: dict[object, int] = {}  # as of the latest batch

    def publish(self, record: Record) -> None:
        self._has_published = True
        self._fabric.log_dict(self._names.of(record), self.step_of(record))

    def process_count(self) -> int:
        return int(self._fabric.world_size)

    def loader_is_at_end(self) -> bool | None:
        epoch = self.epoch_number
        if any(self._epochs_of_passes.get(each, epoch) != epoch for each in self.batches_left):
            self._epoch_is_one_pass = False  # a pass has gone on from one epoch into the next
        self._epochs_of_passes = dict.fromkeys(self.batches_left, epoch)
        return not any(self.batches_left.values()) if self.batches_left else None

    def after_close(self) -> None:
        """Fabric's loggers buffer, and nothing of Fabric's has them write their last rows."""
        if self._has_published:
            for logger in self._fabric.loggers:
                logger.save()


class _Attachment:
    """Wraps a few methods of one Fabric. It can be pickled, for a spawned process."""

    def __init__(self, fabric: Any, book: _FabricLogbook) -> None:
        self._fabric = fabric
        self.book = book
        self._adopt_modules()
        wrap(fabric, "call", self._call)
        wrap(fabric, "save", self._save)
        wrap(fabric, "setup_dataloaders", self._set_up_loaders)
        for name in ("setup", "setup_module", "setup_optimizers"):
            wrap(fabric, name, self._set_up)

    def __deepcopy__(self, memo: object) -> Self:
        """A copy of a LightningModule takes its Fabric along, and must not copy the sinks."""
        return self

    def _call(self, method: Method, /, hook_name: Hook, *args: Any, **kwargs: Any) -> Any:
        name = hook_name if type(hook_name) is str else name_of(hook_name)
        if name == "on_after_setup":  # it fires before setup() returns
            self._adopt_modules()
        with self.book.hook(name):
            return method(name, *args, **kwargs)

    def _save(self, method: Method, /, path: Any, state: Any, *args: Any, **kwargs: Any) -> Any:
        """Fabric would save the first rank's sums alone. All ranks are here, so gather theirs."""
        keys = [key for key, part in state.items() if part is self.book]
        if keys:
            state = {**state, **dict.fromkeys(keys, self.book.state_dict(sync=True))}
        return method(path, state, *args, **kwargs)

    def _set_up(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        self._adopt_modules()
        parts = result if isinstance(result, tuple) else [result]
        for part in parts:
            if vars(part).get("_callbacks"):  # an optimizer
                part._callbacks = [_AfterStep(self.book, part._callbacks)]
        return result

    def _set_up_loaders(self, method: Method, /, *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        loaders = result if isinstance(result, list) else [result]
        for loader in loaders:
            _follow(loader, self.book)
        return result

    def _adopt_modules(self) -> None:
        """Send the `self.log` of each LightningModule that is set up to the logbook."""
        for callback in self._fabric._callbacks:
            if hasattr(callback, "_fabric") and hasattr(callback, "log_dict"):
                from hooklog.adapters.lightning._mixin import adopt

                adopt(callback, self.book)


def _follow(loader: Any, book: _FabricLogbook) -> None:
    """Count the batches that `loader` has left, and tell of its repeated samples.

    Python looks `__iter__` up on the class, so the loader needs a subclass of its own.
    """
    from torch.utils.data import BatchSampler

    base = type(loader)
    batches_left = book.batches_left

    def iterate(self: Any) -> Iterator[Any]:
        if not book.is_training():
            book.tell_of_repeats(self)
        this_pass = object()
        length = 0
        # Another batch sampler may shuffle when it is asked for its length, and a stream has none.
        if type(getattr(self, "batch_sampler", None)) is BatchSampler:
            with suppress(TypeError, NotImplementedError):
                length = len(self.batch_sampler)
        try:
            for count, batch in enumerate(base.__iter__(self), 1):
                if this_pass in batches_left or (length and book.depth and book.is_training()):
                    batches_left[this_pass] = length - count
                yield batch
        finally:
            batches_left.pop(this_pass, None)

    def pickle_as_base(self: Any) -> tuple[Any, ...]:
        return object.__new__, (base,), vars(self)

    methods = {"__iter__": iterate, "__reduce__": pickle_as_base}
    loader.__class__ = type(base.__name__, (base,), methods)


class _AfterStep:
    """Opens the one hook that an optimizer fires on the callbacks, without `fabric.call`."""

    def __init__(self, book: Logbook, callbacks: list[Any]) -> None:
        self._book = book
        self._callbacks = callbacks

    def on_after_optimizer_step(self, **arguments: Any) -> None:
        with self._book.hook(_AFTER_STEP):
            for callback in self._callbacks:
                if callable(method := getattr(callback, _AFTER_STEP, None)):
                    method(**arguments)
