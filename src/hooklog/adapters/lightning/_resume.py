"""Carrying an unfinished epoch through a checkpoint, under `hooklog_exact`."""

import json
from functools import partial
from typing import Any, Literal

from hooklog.adapters.lightning import _private, _restart, _rows
from hooklog.adapters.lightning._call import is_tensor
from hooklog.adapters.lightning._collector import Entry
from hooklog.adapters.lightning._exact import ExactConnector
from hooklog.adapters.lightning._metric_states import MetricStates
from hooklog.adapters.lightning._series import Series
from hooklog.adapters.lightning._state_format import FORMAT, KEY, Saved, parse
from hooklog.integration import printable

START_HOOKS = ("on_train_start", "on_train_epoch_start")


class ResumingConnector(ExactConnector):
    """Follows a fit, saves where it stands, and goes on from there."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._forget_the_run()
        self.trainer.fit_loop.state_dict = partial(_save_loop_state, self.trainer, None)

    def _forget_the_run(self) -> None:
        self._phase: Literal["between epochs", "in epoch", "ending"] = "between epochs"
        self._is_validated = False
        self._metric_states = MetricStates(self.module)
        # Whether the run had logged anything before the checkpoint. If not, it is left as it is.
        self._had_logged = False
        # Each validation loader has a step axis, which Lightning starts anew on resuming. A
        # validation that runs again must start from the steps before it.
        self._val_steps: dict[str, int] = {}
        self._val_steps_before: dict[str, int] = {}
        self._val_offsets: dict[str, int] = {}
        # An epoch that max_steps or should_stop cut short. A resumed run may go on with it.
        self._stopped_epoch: Saved | None = None
        # The checkpoint's epoch, and this rank's values after loading it, until training goes on.
        self._loaded_epoch: Saved | None = None
        self._loaded_values: Saved | None = None
        # What the saved batch had logged, if the rest of its `on_train_batch_end` never ran.
        self._keys_of_cut_batch: set[str] | None = None

    # Following the run

    def on_hook_change(self, previous: str | None, hook: str | None) -> None:
        if hook == "on_train_start" and not self._loaded_values:
            self._metric_states = MetricStates(self.module)
            if self._loaded_epoch:
                self._resume(self._loaded_epoch)
        elif hook == "on_train_epoch_start":
            self._phase = "in epoch"
        elif previous in START_HOOKS and hook is None and self._loaded_values:
            # The checkpoint already holds what these hooks log.
            self._load_values([self._loaded_values], is_own=True)
        super().on_hook_change(previous, hook)

    def on_batch_start(self, *args: Any, **kwargs: Any) -> None:
        if self.stage == "train":
            self._restore_step()
            _restart.allow_validation(self.trainer.fit_loop.epoch_loop)
            self._phase, self._is_validated, self._stopped_epoch = "in epoch", False, None
            self._val_steps_before = self._val_steps
            self._metric_states.start_batch()
        super().on_batch_start(*args, **kwargs)

    def on_batch_end(self) -> None:
        if self.stage == "train":
            self._metric_states.note_updates()
        super().on_batch_end()

    def update_eval_step_metrics(self, step: int) -> None:
        step += self._val_offsets.get(str(self.loader), 0)
        self._val_steps = self._val_steps | {str(self.loader): step + 1}
        super().update_eval_step_metrics(step)

    def on_epoch_end(self) -> None:
        super().on_epoch_end()
        self._is_validated |= self.trainer.validating
        if self.trainer.training and self._had_logged:
            _restart.allow_plateau_step(self.trainer, self._callback_metrics)

    def epoch_end_reached(self) -> None:
        trainer = self.trainer
        if trainer.training:
            if self._loaded_epoch and self._had_logged:
                # Lightning clears this only after a batch, and would skip the next epoch too.
                trainer.fit_loop.epoch_loop.restarting = False
            self._restore_step()
            is_stopping = trainer.should_stop or trainer.global_step == trainer.max_steps
            if is_stopping and not trainer.fit_loop.epoch_loop._num_ready_batches_reached():
                self._stopped_epoch = self._open_epoch() | {"is_written": True}
            self._phase = "ending"
        super().epoch_end_reached()

    def reset_results(self) -> None:
        super().reset_results()
        if self.trainer.training:
            self._phase = "between epochs"

    def teardown(self) -> None:
        """Keep the state for a checkpoint that is saved after the run, or after its exception."""
        trainer, epoch = self.trainer, self._loaded_epoch
        trainer.fit_loop.state_dict = partial(_save_loop_state, trainer, self._as_text())
        super().teardown()
        if epoch and self._had_logged and not epoch["is_written"] and not trainer.interrupted:
            self.reporter.warn(
                "The checkpoint is from the last step that max_steps allows, so Lightning runs "
                "nothing, and that step's remaining rows are not written.\nIf the earlier run did "
                "not write them, resume from an earlier checkpoint."
            )

    # Saving

    def state(self) -> str:
        if self._phase == "ending":
            # Lightning writes this row after its checkpoint, and not when it resumes from it.
            with _private.at_step(self.trainer, _private.logger_step(self.trainer) - 1):
                self.write_epoch()
        return self._as_text()

    def _as_text(self) -> str:
        epoch = self._stopped_epoch
        if self._loaded_epoch and not self.trainer.validating:
            epoch = self._loaded_epoch
        elif self._phase == "in epoch":
            epoch = self._open_epoch()
        state = {
            "format": FORMAT,
            "has_logged": self._had_logged or bool(self.series_by_key),
            "val_steps": [self._val_steps_before, self._val_steps],
            "epoch": epoch,
        }
        return json.dumps(state)

    def _open_epoch(self) -> Saved:
        trainer = self.trainer
        batch = self.batch if trainer.training else None
        is_step_open = batch is not None or trainer.validating
        return {
            "step": _private.logger_step(trainer),
            "batch": batch,
            "ends_step": is_step_open and not _private.is_accumulating(trainer),
            "is_due": batch is not None and self.should_update_logs,
            "is_written": False,
            "held_back": dict(self.held_back),
            # A scheduler or callback may yet read these, from a validation that has ended.
            "monitored": {
                key: (value.item(), value.element_size() == 8)
                for key, value in self._callback_metrics.items()
                if is_tensor(value) and value.numel() == 1
            },
            "in_validation": trainer.validating and not self._is_validated,
            "world_size": trainer.world_size,
            "ranks": self._values_of_all_ranks(),
        }

    def _values_of_all_ranks(self) -> list[Saved]:
        if not self.is_distributed:  # one rank may run a Trainer of its own
            return [self.own_values()]
        is_failed = self.trainer.interrupted
        if not is_failed and not _private.is_called_from("trainer.connectors.signal_connector"):
            return _rows.new_logbook().gather(self.own_values())
        # After an exception or a signal the other ranks may be anywhere, so no collective is safe.
        request = "exception" if is_failed else f"step {self.trainer.global_step}"
        if self.peers and self.trainer.is_global_zero:
            return [self.own_values(), *self.peers.request_values(request)]
        if self.peers and is_failed:  # this process may be gone by the time that rank 0 asks
            self.peers.answer(request)
        return [self.own_values()]

    def own_values(self) -> Saved:
        collector, states = self.collectors["train"], self._metric_states
        batch = self.batch if self.stage == "train" else None
        if batch:
            states.note_updates()
        return {
            "batch": batch,
            "sums": collector.sums(),
            "entries": [entry.to_json() for entry in collector.entries],
            "logged_metrics": list(collector.changed_metrics),
            "metrics": states.save(),
            "metrics_before_batch": states.save(before_batch=True) if batch else {},
        }

    # Loading

    def on_loop_loaded(self, state: Any) -> None:
        super().on_loop_loaded(state)
        self._forget_the_run()
        self.collectors["train"].clear()
        self.held_back = {}
        if KEY not in state:
            return
        saved = parse(state[KEY])
        epoch, fit_loop = saved["epoch"], self.trainer.fit_loop
        before, after = saved["val_steps"]
        steps = before if epoch and epoch["in_validation"] else after
        self._val_steps_before = self._val_steps = self._val_offsets = steps
        if _private.is_tuning():
            return
        self._loaded_epoch, self._had_logged = epoch, saved["has_logged"]
        if epoch:
            self.incomplete = set()
            if _restart.is_before_epoch(fit_loop):  # its first hook runs again, and logs again
                epoch["ranks"] = []
        if self._had_logged:
            _restart.repair_progress(fit_loop, epoch)

    def _resume(self, epoch: Saved) -> None:
        """Take over the saved values, unless Lightning starts a new epoch."""
        loop = self.trainer.fit_loop.epoch_loop
        if not loop.restarting:
            self._loaded_epoch = None
            return
        is_cut = epoch["batch"] is not None and not self._is_repeated(epoch["batch"])
        if self._had_logged:
            _restart.resume_validation(loop, is_unfinished=is_cut or epoch["in_validation"])
            for key, (value, is_double) in epoch.get("monitored", {}).items():
                self._callback_metrics[key] = _private.as_tensor(value, is_double)
        if epoch["ranks"]:
            self._phase = "in epoch"
            self.held_back = {key: (step, it) for key, (step, it) in epoch["held_back"].items()}
            self._take_share(epoch)
            if is_cut:
                self._finish_batch(epoch)
            self._loaded_values = self.own_values()

    def _finish_batch(self, epoch: Saved) -> None:
        """Do what was left of the saved batch after its `on_train_batch_end`."""
        entries = self.collector.entries
        self._keys_of_cut_batch = {it.series.key for it in entries if it.batch == epoch["batch"]}
        if epoch["ends_step"]:
            self.reduce_step()
            self.write_step(epoch["is_due"])
            self.collector.end_step()

    def _take_share(self, epoch: Saved) -> None:
        """Each rank takes its own values. If the number of ranks changed, the first takes all."""
        trainer, ranks = self.trainer, epoch["ranks"]
        if len(ranks) == epoch["world_size"] == trainer.world_size:
            self._load_values([ranks[trainer.global_rank]], is_own=True)
            return
        if len(ranks) < epoch["world_size"] or any(rank["metrics"] for rank in ranks[1:]):
            self.incomplete.add("train")
        if trainer.is_global_zero:
            self._load_values(ranks, is_own=False)

    def _load_values(self, ranks: list[Saved], is_own: bool) -> None:
        """Load what `ranks` have logged, but for a batch that Lightning will run again."""
        collector = self.collectors["train"]
        collector.clear()
        collector.load_sums([rank["sums"] for rank in ranks], is_own=is_own)
        entries = (Entry.from_json(fields) for rank in ranks for fields in rank["entries"])
        collector.entries = [entry for entry in entries if not self._is_repeated(entry.batch)]
        collector.changed_metrics = set(map(Series.from_json, ranks[0]["logged_metrics"]))
        is_repeated = self._is_repeated(ranks[0]["batch"])
        self._metric_states.load(ranks[0]["metrics_before_batch" if is_repeated else "metrics"])

    def _is_repeated(self, batch: int | None) -> bool:
        completed: int = self.trainer.fit_loop.epoch_loop.batch_progress.current.completed
        return (batch or 0) > completed

    def _restore_step(self) -> None:
        """Depending on its version and the hook that saved, Lightning resumes one step off."""
        epoch, self._loaded_epoch, self._loaded_values = self._loaded_epoch, None, None
        if epoch and self._had_logged:
            has_ended = epoch["ends_step"] and not self._is_repeated(epoch["batch"])
            self.trainer.fit_loop.epoch_loop._batches_that_stepped = epoch["step"] + has_ended

    def add_series(self, stage: str, series: Series) -> None:
        super().add_series(stage, series)
        logged = self._keys_of_cut_batch
        if series.hook == "on_train_batch_end" and logged is not None and series.key not in logged:
            self.reporter.warn(
                "The checkpoint was saved before its last batch could log "
                f"`{printable(series.key)}`, and Lightning does not run that batch's "
                "on_train_batch_end again, so one value may be missing.\nLog it in training_step."
            )


def _save_loop_state(trainer: Any, last_state: str | None, *args: Any, **kwargs: Any) -> Any:
    """`fit_loop.state_dict`, with the state of the running fit or else that of the last one."""
    state = type(trainer.fit_loop).state_dict(trainer.fit_loop, *args, **kwargs)
    if isinstance(trainer._logger_connector, ResumingConnector):
        state[KEY] = trainer._logger_connector.state()
    elif last_state:
        state[KEY] = last_state
    return state
