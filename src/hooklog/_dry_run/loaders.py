"""Cuts the script's own loops over torch's loaders and Ignite's engines."""

import dis
import itertools
import sys
from typing import Any

from hooklog._dry_run.patching import Function, intercept
from hooklog._dry_run.session import MAX_UNCUT_STEPS, Session

# The packages that may pass a batch on from a loader to the script.
_BETWEEN = {"hooklog", "torch", "accelerate", "lightning", "lightning_fabric", "tqdm"}


def patch_torch(session: Session, module: Any) -> None:
    """End each loop over a DataLoader early. Its length stays, for schedulers."""

    @intercept(module._BaseDataLoaderIter, "__next__")
    def next_batch(original: Function, iterator: Any) -> Any:
        # One iterator may serve many epochs, and with persistent workers many passes.
        given = min(iterator._num_yielded, session.draws[id(iterator)])
        session.draws[id(iterator)] += 1
        if given >= session.batches and session.is_in_own_loop() and not _is_asked_by_call():
            raise StopIteration
        return original(iterator)


def _is_asked_by_call() -> bool:
    """Whether the script asks by `next()` or `list()`. Only a `for` can take an early end."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _BETWEEN:
        frame = frame.f_back
    return "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]


def stop_unknown_loops(session: Session, optimizers: Any) -> None:
    """A torch loop with no logbook cannot be cut short, and must not train in full."""
    steps = itertools.count(1)

    def count(*_: object) -> None:
        if session.is_in_own_loop():
            session.current().count_optimizer_step()
        elif not session.has_run and next(steps) > MAX_UNCUT_STEPS:
            raise SystemExit(
                f"hooklog: stopped the script after {MAX_UNCUT_STEPS} optimizer steps in a loop "
                "that the dry run cannot follow. Give the loop a hooklog.Logbook."
            )

    optimizers.register_optimizer_step_post_hook(count)


def patch_ignite(session: Session, module: Any) -> None:
    """Ignite starts a loader anew until an epoch has its length, so the engine is told too."""

    @intercept(module.Engine, "run")
    def run(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        batches = epochs = 0

        def end_iteration() -> None:
            nonlocal batches
            batches += 1
            if batches >= session.batches and session.is_in_own_loop():
                engine.terminate_epoch()

        def end_epoch() -> None:
            nonlocal batches, epochs
            batches = 0
            epochs += 1
            has_more = engine.state.epoch < engine.state.max_epochs
            if epochs >= session.epochs and has_more and session.is_in_own_loop():
                engine.terminate()

        with (
            engine.add_event_handler(module.Events.ITERATION_COMPLETED, end_iteration),
            engine.add_event_handler(module.Events.EPOCH_COMPLETED, end_epoch),
        ):
            return original(engine, *args, **kwargs)
