"""The findings for the hooks of one Lightning run, and which of them are certain to stop it."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from hooklog._check.finding import CheckFinding
from hooklog._check.frameworks import LIGHTNING
from hooklog._core.registry import Registry
from hooklog._core.validator import Validator
from hooklog._preflight.lightning.monitors import Schedule
from hooklog._preflight.run import LiveRun

_IN_EVERY_RUN = r"setup|teardown|configure_model|on_\w+_batch_transfer|transfer_batch_to_device"
_IN_EVERY_FIT = r"on_(fit|train)_\w*(start|end)|training_\w+|configure_optimizers"
_IF_AUTOMATIC = r"\w*(backward|optimizer_step|zero_grad)|configure_gradient_clipping"
_OF_METHODS = ("HL004", "HL009", "HL012")  # the other codes are about calls of `log`


class LightningRun(LiveRun):
    """A run of `trainer` that has been set up.

    `package` is the trainer's own. The `options` are those of `LiveRun`.
    """

    def __init__(self, trainer: Any, package: Any, rules: Registry, **options: Any) -> None:
        self.trainer, self.package = trainer, package
        self.module = trainer.lightning_module
        self.stage: str = trainer.state.fn.value
        super().__init__(LIGHTNING, Validator(rules), self.module, trainer.callbacks, **options)

    @cached_property
    def schedule(self) -> Schedule:
        """The monitors and validations, if the run is a fit."""
        return Schedule(self.trainer, self.package)

    def hook_findings(self) -> list[CheckFinding]:
        """The faults of the run's own hooks. A fit also has those of the runs that may follow."""
        findings = self.findings(distributed=self.trainer.world_size > 1)
        if getattr(self.trainer, "barebones", False):  # which turns logging off
            findings = [it for it in findings if it.code in _OF_METHODS]
        if self.stage != "fit":
            findings = [it for it in findings if not it.hook or self._is_sure_to_run(it.hook)]
        return [replace(it, certain=self._is_certain(it)) for it in findings]

    def _is_certain(self, finding: CheckFinding) -> bool:
        warns = getattr(self.module, "hooklog_on_violation", "raise") != "raise"
        raises = finding.certain and (finding.code in _OF_METHODS or not warns)
        return raises and self._is_sure_to_run(finding.hook or "")

    def _is_sure_to_run(self, hook: str) -> bool:
        if hook not in LIGHTNING.hooks or "dataloader" in hook or "_model_" in hook:
            return False
        if re.fullmatch(_IN_EVERY_RUN, hook):
            return True
        stage = LIGHTNING.stage_of(hook)
        if self.stage != "fit":
            return stage == self.stage
        if stage in ("sanity_check", "validate"):
            return self._is_sure_to_validate(stage)
        if hook == "on_save_checkpoint":
            return self._is_sure_to_save()
        is_automatic = self.module.automatic_optimization and re.fullmatch(_IF_AUTOMATIC, hook)
        return bool(is_automatic or re.fullmatch(_IN_EVERY_FIT, hook))

    def _is_sure_to_validate(self, stage: str) -> bool:
        trainer = self.trainer
        if trainer.enable_validation and trainer.num_sanity_val_steps > 0:
            return True
        return stage == "validate" and self.schedule.validates and trainer.max_steps == -1

    def _is_sure_to_save(self) -> bool:
        return not self.trainer.fast_dev_run and any(
            getattr(it, "save_top_k", 0) and it.monitor is None and it.every_n_epochs == 1
            for it in self.trainer.checkpoint_callbacks
        )
