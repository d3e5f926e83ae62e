"""A module's `self.log` under Fabric, where a logbook does the work of the Trainer."""

from typing import Any

from hooklog import InvalidLogError, Logbook, LogbookStateError
from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._call import Call, is_torchmetric


def logbook_of(module: Any) -> Logbook:
    """The logbook attached to the module's Fabric."""
    fabric = _private.fabric_of(module)
    if not hasattr(fabric, "_hooklog"):
        raise LogbookStateError(
            "This module runs under Fabric, which ignores on_step and on_epoch and checks no hook."
            "\nCall hooklog.adapters.fabric.attach(fabric) before fabric.setup()."
        )
    book: Logbook = fabric._hooklog.book
    return book


def relay(module: Any, values: dict[str, Any], given: dict[str, Any]) -> None:
    """Log `values` with the options of Lightning's that were `given`."""
    book = logbook_of(module)
    call = Call(next(iter(values), ""), None, given)
    on_step = call.option("on_step")
    on_epoch = call.option("on_epoch")
    # Fabric has neither monitors nor a progress bar.
    if call.option("logger") is False or not values:
        book.validator.resolve_current(on_step, on_epoch)
        return
    validator = book.validator
    numbers = [name for name, value in values.items() if not is_torchmetric(value)]
    if numbers and call.batch_size() is None and call.reduction == "mean":
        is_for_epoch = validator.judge(validator.current, on_step, on_epoch).levels.on_epoch
        is_in_batch = validator.judge(validator.current, on_step=True, on_epoch=None).fault is None
        if is_for_epoch and is_in_batch:
            problem = (
                "its mean over the epoch needs the batch's size, which Fabric does not know.\n"
                "Pass batch_size= to self.log()."
            )
            error = InvalidLogError(numbers[0], "batch_size", problem)
            validator.reporter.report(error, "All batches get the same weight.")
    book.log_dict(
        values,
        on_step=on_step,
        on_epoch=on_epoch,
        reduce=call.reduction,
        weight=call.weight(),
        sync=call.sync_dist is not False,
    )
