"""The findings for the hooks of one Lightning run, and which of them are certain to stop it."""

import re
from dataclasses import replace
from functools import cached_property
from typing import Any

from hooklog import Registry, Validator
from hooklog._check.finding import Finding
from hooklog._check.frameworks import LIGHTNING
from hooklog._check.readers.live import Live
from hooklog._check.readers.live_run import LiveRun
from hooklog.adapters.lightning._installed import package_of, preset_of
from hooklog.adapters.lightning._schedule import Schedule

_IN_EVERY_RUN = r"setup|teardown|configure_model|on_\w+_batch_transfer|transfer_batch_to_device"
_IN_EVERY_FIT = r"on_(fit|train)_\w*(start|end)|training_\w+|configure_optimizers"
_IF_AUTOMATIC = r"\w*(backward|optimizer_step|zero_grad)|configure_gradient_clipping"
_BEFORE_ALL = r"setup|configure_\w*(model|optimizers)|on_(fit|train|validation|sanity_check)_start"
_OF_METHODS = ("HL004", "HL009", "HL012")  # the other codes are about calls of `log`


class Run(LiveRun):
    """A run of `trainer` on `module` that has been set up."""

    def __init__(
        self, trainer: Any, module: Any, live: Live | None = None, is_training: bool = True
    ) -> None:
        self.trainer, self.module = trainer, module
        package: Any = package_of(type(trainer))
        self.package = package
        self.stage: str = trainer.state.fn.value
        rules = getattr(module, "hooklog_registry", None)
        if rules is None:
            rules = Registry.preset(preset_of(package.__version__))
        validator, callbacks = Validator(rules), trainer.callbacks
        super().__init__(
            LIGHTNING, validator, module, callbacks, live=live, is_training=is_training
        )

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule(self.trainer, self.package)

    def hook_findings(self) -> list[Finding]:
        """A fit speaks of the runs that may follow it too. Those speak of their own hooks."""
        findings = self.findings(distributed=self.trainer.world_size > 1)
        if getattr(self.trainer, "barebones", False):  # which turns logging off
            findings = [it for it in findings if it.code in _OF_METHODS]
        if self.stage != "fit":
            findings = [it for it in findings if self._is_sure_to_run(it.hook or "")]
        return [replace(it, certain=self._is_certain(it)) for it in findings]

    def fails_before_start(self, finding: Finding, moment: str) -> bool:
        """Whether the run would hit `finding` before the next check after `moment`."""
        is_early = moment != "setup" or re.fullmatch(_BEFORE_ALL, finding.hook or "")
        return finding.certain and bool(is_early)

    def _is_certain(self, finding: Finding) -> bool:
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
