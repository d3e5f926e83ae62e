"""The checker's findings for one live run, and which of them are certain to stop it."""

import re
from collections.abc import Iterator
from inspect import ismethod
from types import CodeType
from typing import Any, NamedTuple

from hooklog._check import codes
from hooklog._check.codes.hl004_dead_hook import diagnose
from hooklog._check.evaluator.trace import Context
from hooklog._check.evaluator.values import HOLE, UNKNOWN
from hooklog._check.facts import Facts
from hooklog._check.finding import Finding
from hooklog._check.frameworks import LIGHTNING, ClassKind
from hooklog._check.ignores import Ignores
from hooklog._check.keys import Key, LoggedKeys
from hooklog._check.readers.hooks import ClassReader
from hooklog._check.readers.live import Live, LiveClass, is_library, strings
from hooklog._check.readers.usage import is_called_from_inside
from hooklog._check.report import finding_text
from hooklog._core.errors import LoggingForbiddenError
from hooklog._core.registry import Registry
from hooklog._core.text import printable
from hooklog._core.validator import Validator
from hooklog.adapters.lightning import _private
from hooklog.adapters.lightning._installed import package_of, preset_of
from hooklog.adapters.lightning._mixin import HookLogMixin
from hooklog.adapters.lightning._preflight_monitors import Supply, first_validation, monitors_of

_IN_EVERY_RUN = r"setup|teardown|configure_model|on_\w+_batch_transfer|transfer_batch_to_device"
_IN_EVERY_FIT = r"on_(fit|train)_\w*(start|end)|training_\w+|configure_optimizers"
_IF_AUTOMATIC = r"\w*(backward|optimizer_step|zero_grad)|configure_gradient_clipping"
_BEFORE_ALL = r"setup|configure_\w*(model|optimizers)|on_(fit|train|validation|sanity_check)_start"
_SETTINGS = ("monitor", "limit_val_batches", "check_val_every_n_epoch", "val_check_batch")


class Problem(NamedTuple):
    code: str
    text: str
    certain: bool
    place: tuple[str, int] = ("Preflight", 0)
    hook: str | None = None


class Run:
    def __init__(self, trainer: Any, module: Any, live: Live, in_training_mode: bool) -> None:
        self.trainer, self.module = trainer, module
        package: Any = package_of(type(trainer))
        self.package = package
        self.stage: str = trainer.state.fn.value
        mixin: Any = module if isinstance(module, HookLogMixin) else HookLogMixin
        self.raises = mixin.hooklog_on_violation == "raise"
        self.rules = mixin.hooklog_registry
        if self.rules is None:
            self.rules = Registry.preset(preset_of(package.__version__))

        self.live = live
        model = LiveClass(self.live, type(module), module, ClassKind.MODULE, LIGHTNING)
        callbacks = [
            LiveClass(self.live, type(it), it, ClassKind.CALLBACK, LIGHTNING)
            for it in trainer.callbacks
        ]
        self.classes = [model, *callbacks]
        # All source is read first, since any of it may change an attribute of the model.
        self.unread = {cls: cls.unread() for cls in self.classes}
        switches = any(re.search(r"(self|module)\.\w+$", it) for it in live.calls("eval", "train"))
        known = {"training": UNKNOWN} if switches or not in_training_mode else {}
        context = Context(LIGHTNING, Validator(self.rules), model, known)
        self.readers = [ClassReader(cls, context) for cls in self.classes]

    def hook_problems(self) -> list[Problem]:
        classes = [it.facts(cls.place) for it, cls in zip(self.readers, self.classes, strict=True)]
        for facts in classes:
            facts.is_called = self._may_be_called
            if getattr(self.trainer, "barebones", False):  # which turns logging off
                facts.traces = []
        found = list(codes.judge(Facts(classes, distributed=self.trainer.world_size > 1)))
        ignores = Ignores(self.live.files)
        findings = [it for it in found if isinstance(it, Finding) and not ignores.silences(it)]
        problems = [self._problem(finding) for finding in findings]
        problems += self._without_source()
        if self.stage != "fit":  # a fit speaks of the runs that may follow it; those do not
            problems = [p for p in problems if self._is_sure_to_run(p.hook or "")]
        return list(dict.fromkeys(problems))

    def fails_before_start(self, problem: Problem, moment: str) -> bool:
        early = moment != "setup" or re.fullmatch(_BEFORE_ALL, problem.hook or "")
        return problem.certain and bool(early)

    def monitor_problems(
        self, observed: frozenset[str] | None, loaders_are_ready: bool
    ) -> list[Problem]:
        monitors = monitors_of(self.trainer, self.package) if self.stage == "fit" else []
        if not monitors:
            return []
        keys = LoggedKeys(LIGHTNING, [trace for it in self.readers for trace in it.all_traces])
        unread = [item for methods in self.unread.values() for item in methods.items()]
        parts = (self.trainer, self.trainer.strategy, self.trainer.fit_loop)
        if unread or not all(is_library(type(it)) for it in parts) or self._others_can_log():
            keys.add(Key(HOLE))
        keys.add(*map(Key, _private.monitored_keys(self.trainer)))
        validates = self.trainer.enable_validation
        written = [
            text
            for name, code in unread
            if re.fullmatch(r"\w+_step|on_\w+|\w*log\w*", name)
            and (validates or LIGHTNING.stage_of(name) != "validate")
            for text in strings(code)
        ]
        loaders = _private.validation_loaders(self.trainer) if loaders_are_ready else None
        blind = any(_says_log(code) for _, code in unread)
        tests = any(source.mentions("sanity_checking") for source in self.live.files)
        supply = Supply(self.trainer, keys, observed, loaders, written if blind else None, tests)
        stays = not any(map(self.live.may_change, _SETTINGS))
        return [
            Problem(code, f"{code} {printable(message)}\n  fix: {printable(fix)}", sure and stays)
            for code, message, fix, sure in filter(None, map(supply.fault, monitors))
        ]

    def _others_can_log(self) -> bool:
        """Whether a part of the model or of a callback holds the model, its `log` or a trainer."""
        model, callbacks = self.module, self.trainer.callbacks
        parts = [it for owner in (model, *callbacks) for it in vars(owner).values()]
        parts = [it for it in (*model.modules(), *parts) if not is_library(type(it))]
        return any(
            held is model or held is self.trainer or (ismethod(held) and held.__self__ is model)
            for part in parts
            if part is not model and not any(part is callback for callback in callbacks)
            for held in getattr(part, "__dict__", {}).values()
        )

    def _problem(self, finding: Finding) -> Problem:
        raises = finding.certain and (self.raises or finding.code in ("HL004", "HL009"))
        certain = raises and self._is_sure_to_run(finding.hook or "")
        return Problem(
            finding.code, finding_text(finding), certain, finding.place[:2], finding.hook
        )

    def _is_sure_to_run(self, hook: str) -> bool:
        if hook not in LIGHTNING.hooks:
            return False
        if re.fullmatch(_IN_EVERY_RUN, hook):
            return True
        trainer, stage = self.trainer, LIGHTNING.stage_of(hook)
        if "dataloader" in hook or "_model_" in hook:
            return False
        if self.stage != "fit":
            return stage == self.stage
        sanity_check = trainer.enable_validation and trainer.num_sanity_val_steps > 0
        if stage == "sanity_check":
            return bool(sanity_check)
        if stage == "validate":
            ends = trainer.max_steps != -1 or 0 <= trainer.max_epochs < first_validation(trainer)
            return bool(sanity_check or (trainer.enable_validation and not ends))
        if hook == "on_save_checkpoint":
            saves = [it for it in trainer.checkpoint_callbacks if getattr(it, "save_top_k", 0)]
            return (
                any(it.monitor is None and it.every_n_epochs == 1 for it in saves)
                and not trainer.fast_dev_run
            )
        automatic = self.module.automatic_optimization and re.fullmatch(_IF_AUTOMATIC, hook)
        return bool(automatic or re.fullmatch(_IN_EVERY_FIT, hook))

    def _may_be_called(self, name: str) -> bool:
        called = any(is_called_from_inside(name, source) for source in self.live.files)
        compiled = [code for cls in self.classes for code in cls.code.values() if code]
        unread = any(self.unread.values())
        return called or (unread and any(name in c.co_names for c in compiled))

    def _without_source(self) -> Iterator[Problem]:
        """Compiled code still tells a method's name, and the names that it uses."""
        for cls, methods in self.unread.items():
            kind = cls.kind or ClassKind.MODULE
            for name, code in methods.items():
                where = f"{cls.name}.{name}"
                rule = self.rules.get(name) if LIGHTNING.has_hook(kind, name) else None
                if rule and not rule.allowed_on_step and _says_log(code):
                    error = LoggingForbiddenError(name, rule.reason, rule.instead)
                    text = f"{printable(where)} has no source, and seems to log. HL001 {error}"
                    yield Problem("HL001", text, False, hook=name)
                dead = diagnose(name, kind, LIGHTNING, self.rules)
                if dead and not self._may_be_called(name):
                    text = printable(f"{where}: HL004 {dead[0]} {dead[1]}")
                    yield Problem("HL004", text, False, hook=name)


def _says_log(code: CodeType | None) -> bool:
    return code is not None and not LIGHTNING.log.keys().isdisjoint(code.co_names)
