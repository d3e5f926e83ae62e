"""Carrying an unfinished epoch through a checkpoint, under `hooklog_exact`.

The state is one JSON string beside the fit loop's own counters, so the checkpoint loads with
`weights_only=True` and without hooklog, and the Tuner restores it after its trials.
"""

import json
from functools import partial
from typing import Any

from hooklog import LogbookStateError
from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._collector import Entry, load_metric_state, metric_state
from hooklog.adapters.lightning._connector import Connector
from hooklog.adapters.lightning._exact import ExactConnector
from hooklog.adapters.lightning._ranks import Ranks
from hooklog.adapters.lightning._series import Series

FORMAT = 1
_KEY = "hooklog"


class ResumingConnector(ExactConnector):
    """Saves where the run stands. On resuming, it watches where Lightning picks the run up."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._all_ranks = Ranks(self.trainer, None)
        self._forget_the_run()
        self.trainer.fit_loop.state_dict = partial(_save_loop_state, self.trainer)

    def _forget_the_run(self) -> None:
        self._phase = "between epochs"
        self._is_validated = False
        self._saved_stages: set[str] = set()
        # Each validation loader has a step axis, which Lightning starts anew on resuming. A
        # validation that runs again must start from the steps before it.
        self._val_steps: dict[str, int] = {}
        self._val_steps_before: dict[str, int] = {}
        self._val_offsets: dict[str, int] | None = None
        # Training values stand still during a validation, so these serve a checkpoint that is
        # saved there on an exception, when the other ranks cannot be asked.
        self._values_at_validation: list[dict[str, Any]] = []
        self._stopped_epoch: dict[str, Any] | None = None
        self._resumed_epoch: dict[str, Any] | None = None

    # Following the run

    def on_hook_change(self, previous: str | None, hook: str | None) -> None:
        if hook == "on_train_start" and self._resumed_epoch:
            self._resume(self._resumed_epoch)
        is_validating = hook == "on_validation_start" and self._phase == "in epoch"
        if is_validating and self.ranks.are_several and not self._values_at_validation:
            self._values_at_validation = self._values_of_all_ranks()
        super().on_hook_change(previous, hook)

    def on_batch_start(self, *args: Any, **kwargs: Any) -> None:
        if self.trainer.training:
            self._pick_up(next_batch=_private.batch_number(self.trainer))
            self._phase, self._is_validated, self._stopped_epoch = "in epoch", False, None
            self._val_steps_before, self._values_at_validation = self._val_steps, []
        super().on_batch_start(*args, **kwargs)

    def update_eval_step_metrics(self, step: int) -> None:
        if self.trainer.validating:
            if self._val_offsets is None:
                self._val_offsets = self._val_steps_before
            step += self._val_offsets.get(str(self.loader), 0)
            self._val_steps = self._val_steps | {str(self.loader): step + 1}
        super().update_eval_step_metrics(step)

    def on_epoch_end(self) -> None:
        super().on_epoch_end()
        self._is_validated |= self.trainer.validating

    def epoch_end_reached(self) -> None:
        trainer = self.trainer
        if trainer.training:
            self._pick_up(next_batch=None)
            if trainer.should_stop or trainer.global_step == trainer.max_steps:
                # Lightning ends the epoch here, yet a resumed run may go on with its other batches.
                epoch = self._open_epoch() | {"is_written": True}
                is_whole = trainer.fit_loop.epoch_loop._num_ready_batches_reached()
                self._stopped_epoch = None if is_whole else epoch
            self._phase = "ending"
        super().epoch_end_reached()

    def reset_results(self) -> None:
        super().reset_results()
        if self.trainer.training:
            self._phase = "between epochs"

    def teardown(self) -> None:
        if self.trainer.state.fn == "fit":
            self.trainer.fit_loop.hooklog_state = self._as_text(self._stopped_epoch)
        super().teardown()

    # Saving

    def state(self) -> str:
        trainer = self.trainer
        if self._phase == "in epoch":
            return self._as_text(self._open_epoch())
        if self._phase == "ending":
            # Lightning writes this row after its checkpoint, and not when it resumes from it.
            last_step = _private.logger_step(trainer) - 1
            with _private.moved_to(trainer, last_step, trainer.current_epoch):
                self.write_epoch()
        return self._as_text(self._stopped_epoch)

    def _as_text(self, epoch: dict[str, Any] | None) -> str:
        val_steps = [self._val_steps_before, self._val_steps]
        return json.dumps({"format": FORMAT, "val_steps": val_steps, "epoch": epoch})

    def _open_epoch(self) -> dict[str, Any]:
        trainer = self.trainer
        is_in_batch = self.batch is not None and trainer.training
        return {
            "number": trainer.current_epoch,
            "step": _private.logger_step(trainer),
            "batch": self.batch if is_in_batch else None,
            "ends_step": (is_in_batch or trainer.validating)
            and not _private.is_accumulating(trainer),
            "is_due": is_in_batch and self.should_update_logs,
            "is_written": False,
            "held_back": dict(self.held_back),
            "stages": sorted(self.table.stages | self._saved_stages),
            "in_validation": trainer.validating and not self._is_validated,
            "world_size": trainer.world_size,
            "ranks": self._values_of_all_ranks(),
        }

    def _values_of_all_ranks(self) -> list[dict[str, Any]]:
        collector = self.collectors["train"]
        mine = {
            "sums": collector.sums(),
            "entries": [entry.to_json() for entry in collector.entries],
            "metrics": [
                [series, metric_state(collector.metrics[series])]
                for series in collector.changed_metrics
            ],
        }
        if _private.is_aborting(self.trainer):
            return self._values_at_validation or [mine]
        return self._all_ranks.exchange(mine)

    # Loading

    def on_loop_loaded(self, state: Any) -> None:
        super().on_loop_loaded(state)
        self._forget_the_run()
        self.collectors["train"].clear()
        self.held_back = {}
        if _KEY not in state:
            return
        try:
            self._load(json.loads(state[_KEY]))
        except (KeyError, TypeError, ValueError) as error:
            raise LogbookStateError(
                f"The checkpoint's hooklog state is damaged ({error!r}).\nTo resume without it, "
                f'delete checkpoint["loops"]["fit_loop"]["{_KEY}"].'
            ) from error

    def _load(self, state: dict[str, Any]) -> None:
        if state["format"] > FORMAT:
            raise LogbookStateError(
                f"The checkpoint's hooklog state has format {state['format']}, and this version "
                f"reads {FORMAT}.\nUpgrade hooklog."
            )
        self._val_steps_before, self._val_steps = state["val_steps"]
        self._resumed_epoch = epoch = state["epoch"]
        self.incomplete, self._started = set(), {"train"}
        if epoch is None:
            return
        self._phase, self._saved_stages = "in epoch", set(epoch["stages"])
        self.held_back = {key: (step, value) for key, (step, value) in epoch["held_back"].items()}
        self._load_values(epoch["ranks"], epoch["world_size"])

    def _load_values(self, ranks: list[dict[str, Any]], world_size: int) -> None:
        """Each rank takes its own values. If the number of ranks changed, the first takes all."""
        trainer, collector = self.trainer, self.collectors["train"]
        is_own = len(ranks) == world_size == trainer.world_size
        if len(ranks) < world_size or (not is_own and len(ranks) > 1 and ranks[0]["metrics"]):
            self.incomplete.add("train")
        mine = [ranks[trainer.global_rank]] if is_own else ranks * trainer.is_global_zero
        if not mine:
            return
        collector.load_sums([rank["sums"] for rank in mine], is_own=is_own)
        collector.entries = [Entry.from_json(it) for rank in mine for it in rank["entries"]]
        self._load_metrics(mine[0]["metrics"])

    def _load_metrics(self, metrics: list[Any]) -> None:
        collector = self.collectors["train"]
        for fields, saved in metrics:
            series = Series.from_json(fields)
            metric = self.module.get_submodule(series.settings.metric_attribute)
            load_metric_state(metric, saved, self.trainer.strategy.root_device)
            collector.metrics[series] = metric
            collector.changed_metrics.add(series)

    def _resume(self, epoch: dict[str, Any]) -> None:
        """Finish the saved epoch if Lightning is going to start a new one in its place."""
        trainer = self.trainer
        is_skipped = trainer.current_epoch != epoch["number"] and not epoch["is_written"]
        if trainer.fit_loop.epoch_loop.restarting and not is_skipped:
            if "val" in epoch["stages"]:
                _private.rewind_validation(trainer, is_unfinished=epoch["in_validation"])
            return
        self._resumed_epoch = None
        self._end_saved_step(epoch)
        if not epoch["is_written"]:
            self.epoch_end_reached()
            with _private.moved_to(trainer, epoch["step"], epoch["number"]):
                self.write_epoch()
        self.reset_results()

    def _pick_up(self, next_batch: int | None) -> None:
        """Go on with the saved epoch, now that it is plain which batch comes next, if any."""
        epoch, self._resumed_epoch = self._resumed_epoch, None
        if epoch is None or not epoch["stages"]:  # a run that logs nothing is left as it is
            return
        step = epoch["step"]
        if next_batch is not None and next_batch == epoch["batch"]:
            collector = self.collectors["train"]
            collector.entries = [it for it in collector.entries if it.batch != next_batch]
        else:
            self._end_saved_step(epoch)
            step += epoch["ends_step"]
        # Depending on its version and the hook that saved, Lightning is one step off here.
        self.trainer.fit_loop.epoch_loop._batches_that_stepped = step

    def _end_saved_step(self, epoch: dict[str, Any]) -> None:
        if epoch["batch"] is not None and epoch["ends_step"]:
            self._is_in_epoch = True
            with _private.moved_to(self.trainer, epoch["step"], epoch["number"]):
                self.reduce_step()
                self.write_step(epoch["is_due"])
            self.collectors["train"].end_step()


def _save_loop_state(trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """`fit_loop.state_dict`. It outlasts the run, for a checkpoint that is saved afterwards."""
    loop, connector = trainer.fit_loop, trainer._logger_connector
    state = type(loop).state_dict(loop, *args, **kwargs)
    if isinstance(connector, ResumingConnector):
        state[_KEY] = connector.state()
    elif hasattr(loop, "hooklog_state") and not isinstance(connector, Connector):
        state[_KEY] = loop.hooklog_state
    return state
