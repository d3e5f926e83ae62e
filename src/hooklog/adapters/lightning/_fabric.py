"""A module's `self.log` under Fabric, where a logbook does the work of the Trainer."""

from collections.abc import Callable, Mapping
from typing import Any

from hooklog import Logbook, LogbookStateError
from hooklog.adapters.lightning._call import reduction
from hooklog.adapters.lightning._signatures import DEFAULTS


def logbook_of(module: Any) -> Logbook | None:
    """The logbook attached to the module's Fabric; None for a module that has no Fabric."""
    fabric = vars(module).get("_fabric")
    if fabric is None:
        return None
    if not hasattr(fabric, "_hooklog"):
        raise LogbookStateError(
            "This module runs under Fabric, which ignores on_step and on_epoch and checks no hook."
            "\nCall hooklog.adapters.fabric.attach(fabric) before fabric.setup()."
        )
    book: Logbook = fabric._hooklog.book
    return book


def relay(
    book: Logbook, log: Callable[..., None], what: tuple[Any, ...], options: Mapping[str, Any]
) -> None:
    """Call `book.log` or `book.log_dict` with Lightning's options."""
    options = {**DEFAULTS, **options}
    on_step, on_epoch, size = options["on_step"], options["on_epoch"], options["batch_size"]
    if options["logger"] is False:  # and Fabric has neither monitors nor a progress bar
        book.validator.resolve_current(on_step, on_epoch)
        return
    reduce, weight = reduction(options["reduce_fx"]), 1 if size is None else size
    log(*what, on_step=on_step, on_epoch=on_epoch, reduce=reduce, weight=weight)
