"""Cuts the passes over the data in a loop with a logbook."""

import dis
import sys
from collections import Counter
from typing import Any

from hooklog._dry_run.patching import Function, wrap
from hooklog._dry_run.session import Session

_BETWEEN = {"hooklog", "torch", "accelerate", "lightning", "lightning_fabric", "tqdm"}


def patch_torch(session: Session, module: Any) -> None:
    """End each loop over a DataLoader early. Its length stays, for schedulers."""

    @wrap(module._BaseDataLoaderIter, "__next__")
    def next_batch(original: Function, iterator: Any) -> Any:
        # One iterator may serve many epochs, and with persistent workers many passes.
        session.draws[id(iterator)] += 1
        given = min(iterator._num_yielded, session.draws[id(iterator)] - 1)
        if given >= session.batches and session.is_in_own_loop() and not _is_asked_by_call():
            raise StopIteration
        return original(iterator)


def _is_asked_by_call() -> bool:
    """A `for` can take an early end. The script's `next(batches)` or `list(loader)` cannot."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _BETWEEN:
        frame = frame.f_back
    return "CALL" in dis.opname[frame.f_code.co_code[frame.f_lasti]]


def patch_ignite(session: Session, module: Any) -> None:
    """Ignite starts a loader anew until an epoch has its length, so the engine is told too."""
    events = module.Events

    @wrap(module.Engine, "run")
    def run(original: Function, engine: Any, *args: Any, **kwargs: Any) -> Any:
        done = Counter[str]()

        def end_iteration() -> None:
            done["batches"] += 1
            if done["batches"] >= session.batches and session.is_in_own_loop():
                engine.terminate_epoch()

        def end_epoch() -> None:
            done["batches"], done["epochs"] = 0, done["epochs"] + 1
            has_more = engine.state.epoch < engine.state.max_epochs
            if done["epochs"] >= session.epochs and has_more and session.is_in_own_loop():
                engine.terminate()

        with (
            engine.add_event_handler(events.ITERATION_COMPLETED, end_iteration),
            engine.add_event_handler(events.EPOCH_COMPLETED, end_epoch),
        ):
            return original(engine, *args, **kwargs)
