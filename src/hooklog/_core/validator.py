"""The verdict on one call to `log()`."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from hooklog._core.errors import (
    HookLogError,
    LevelNotAllowedError,
    LoggingForbiddenError,
    NoActiveHookError,
    RuleError,
    UnknownHookError,
)
from hooklog._core.levels import NOWHERE, Levels
from hooklog._core.registry import Registry
from hooklog._core.reporter import OnViolation, Reporter
from hooklog._core.rule import Hook, hook_name
from hooklog._core.scope import HookScope, RunningHooks, StageScope, VerdictKey
from hooklog._core.tracker import StageTracker


class Ruling(NamedTuple):
    """The levels to go on with, and the call's first fault if it has one."""

    levels: Levels
    fault: HookLogError | None


class Validator:
    """Fills in and checks `on_step` and `on_epoch`, and knows which hook is running.

    Args:
        registry: The rules. A later registration takes effect at once.
        on_violation: With `"warn"`, a fault is one warning for each call site, not an error.
        stacklevel: 1 points a warning at the validator's caller, 2 at the caller of your `log`.

    Raises:
        RuleError: An argument is not of the kind described.
    """

    def __init__(
        self, registry: Registry, *, on_violation: OnViolation = "raise", stacklevel: int = 1
    ) -> None:
        self._reporter = Reporter(on_violation, stacklevel=stacklevel)
        self._registry = _checked(registry)
        self._start()

    def _start(self) -> None:
        """Create the attributes that a copy or a pickle leaves out."""
        # The logbook uses these four, and adds a tracker of its own.
        self.verdicts = self._registry.verdicts
        self.running = RunningHooks([])
        self.trackers: tuple[StageTracker, ...] = ()
        self.is_guarded: bool = getattr(self, "is_guarded", False)  # @guard enters its hooks
        self.logbooks = 0  # how many open ones share this validator
        self._own_tracker = StageTracker(self._registry.loop, self._reporter)
        self._has_stages = bool(self._registry.loop)

    @property
    def registry(self) -> Registry:
        """The rules. New ones take effect at once.

        Setting it raises a `RuleError` if the new rules have other stages than an open logbook
        follows or, under `@guard`, more hooks than the present ones.
        """
        return self._registry

    @registry.setter
    def registry(self, registry: Registry) -> None:
        has_other_stages = _checked(registry).loop != self._registry.loop
        if has_other_stages and self.logbooks:
            raise RuleError(
                "These rules have other stages, and an open logbook follows the present ones. "
                "Make a new logbook, or change single rules with registry.register()."
            )
        if self.is_guarded and (added := registry.keys() - self._registry.keys()):
            raise RuleError(
                f"These rules add the hook `{min(added)}`, which @guard would not run as one. "
                "Register it in the registry that @guard was given."
            )
        self._registry = registry
        self.verdicts = registry.verdicts
        if has_other_stages:  # or else the open epochs stay open
            self._own_tracker = StageTracker(registry.loop, self._reporter)
            self._has_stages = bool(registry.loop)

    @property
    def reporter(self) -> Reporter:
        """What raises or warns of its faults. An adapter may report its own with it."""
        return self._reporter

    @property
    def on_violation(self) -> OnViolation:
        """`"raise"` or `"warn"`."""
        return self.reporter.on_violation

    @on_violation.setter
    def on_violation(self, mode: OnViolation) -> None:
        self.reporter.on_violation = mode

    def resolve(
        self, hook: Hook, on_step: bool | None = None, on_epoch: bool | None = None
    ) -> Levels:
        """Fill each None with the hook's default, and check both options.

        Returns:
            The levels. In warn mode, a level that is not allowed gives way to the allowed one,
            and a hook that may not log gives `(False, False)`.

        Raises:
            UnknownHookError: The hook has no rule.
            LoggingForbiddenError: The hook may not log.
            LevelNotAllowedError: The hook does not allow that `on_step` or `on_epoch`.
        """
        try:
            return self.verdicts[hook][on_step][on_epoch]
        except (KeyError, TypeError):
            pass
        return self._enforce(self.judge(hook, on_step, on_epoch))

    def resolve_current(self, on_step: bool | None = None, on_epoch: bool | None = None) -> Levels:
        """Return `resolve(hook, on_step, on_epoch)` for the current hook.

        A thread that has entered no hook uses the training thread's.

        Raises:
            NoActiveHookError: No hook is running. Other errors are those of `resolve`.
        """
        try:
            return self.verdicts[self.running.stack[-1].key][on_step][on_epoch]
        except (KeyError, TypeError):
            pass
        return self._enforce(self.judge(self.running.in_force()[0].name, on_step, on_epoch))

    def judge(
        self,
        hook: Hook | None,
        on_step: object = None,
        on_epoch: object = None,
        *,
        stage: str | None = None,
    ) -> Ruling:
        """Give the verdict of `resolve`, but never raise or warn.

        Args:
            hook: The hook, or None for a call outside any hook.
            on_step: The option as the caller gave it.
            on_epoch: Likewise.
            stage: For a hook of several stages, the one to judge by. By default the open one.

        Returns:
            `(levels, fault)`: the levels to go on with, and the error that `resolve` would raise,
            or None. The levels are `(False, False)` if nothing may be logged.
        """
        try:
            return Ruling(self.verdicts[hook][on_step][on_epoch], None)  # type: ignore[index]
        except (KeyError, TypeError):
            pass
        if hook is None:
            return Ruling(NOWHERE, NoActiveHookError())
        name = hook_name(hook)
        if not isinstance(name, str) or name not in self.registry:
            return Ruling(NOWHERE, UnknownHookError(name, self.registry))
        rule = self.registry[name]
        if not rule.allowed_on_step:
            return Ruling(NOWHERE, LoggingForbiddenError(name, rule.reason, rule.instead))
        table = self.verdicts[self._key_of(name, stage)]
        step, step_fault = _check_option(name, "on_step", on_step, table)
        epoch, epoch_fault = _check_option(name, "on_epoch", on_epoch, table[None])
        return Ruling(table[step][epoch], step_fault or epoch_fault)

    def hook(self, name: Hook, *, stage: str | None = None) -> AbstractContextManager[None, None]:
        """Return a context in which `name` is the current hook. Contexts nest.

        Args:
            name: The hook. It needs a rule only if something is logged in it.
            stage: Where a hook stands in several stages, the one that the trainer is in.

        Raises:
            RuleError: `stage` is not a stage of the rules, or not one that shares this hook.
        """
        name = name if type(name) is str else hook_name(name)
        if not (self._has_stages or self.trackers or stage is not None):
            return HookScope(self.running, name)
        trackers = self.trackers or (self._own_tracker,)
        if stage is not None:
            trackers[-1].loop.check_stage(name, stage)
        return StageScope(self.running, name, stage, trackers, self.verdicts)

    @property
    def current(self) -> str | None:
        """The name of the hook that this thread has entered, or None."""
        return self.running.stack[-1].name

    def can_log(self, hook: Hook | None = None) -> bool:
        """Return whether `hook`, or the current hook, may log at all. An unknown one may not."""
        name = self.running.in_force()[0].name if hook is None else hook_name(hook)
        if name is None or name not in self._registry:
            return False
        return bool(self._registry[name].allowed_on_step)

    def _key_of(self, hook: str, stage: str | None) -> VerdictKey:
        """Return the key of `hook` in `verdicts`: with its stage, if its rule depends on that."""
        if hook in self.verdicts:
            return hook
        scope = self.running.in_force()[0]
        if stage is None and scope.name == hook:
            stage = scope.stage
        if stage is None or (hook, stage) not in self.verdicts:
            loop = self.registry.loop
            trackers = [each for each in self.trackers if each.loop == loop] or [self._own_tracker]
            stage = trackers[-1].stage_of(hook, None)
        return hook, stage

    def _enforce(self, verdict: Ruling) -> Levels:
        levels, fault = verdict
        if fault is not None:
            outcome = f"Going on with on_step={levels.on_step}, on_epoch={levels.on_epoch}."
            self._reporter.report(fault, outcome)
        return levels

    def __getstate__(self) -> dict[str, Any]:
        left_out = ("verdicts", "running", "trackers", "logbooks", "_own_tracker", "_has_stages")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_warn" in state:  # pickled by hooklog 0.1.0
            state["_warn"].on_violation = state["on_violation"]
            state = {"_registry": state["registry"], "_reporter": state["_warn"]}
        elif "reporter" in state:  # by 0.2.0
            state["_reporter"] = state.pop("reporter")
        vars(self).update(state)
        self._start()


def _checked(registry: object) -> Registry:
    if not isinstance(registry, Registry):
        raise RuleError(
            f"The rules must be a Registry, got {registry!r:.80}. Pass Registry(rules), "
            "Registry.preset(name) or Registry.load(path)."
        )
    return registry


def _check_option(
    hook: str, option: str, value: object, choices: Collection[bool | None]
) -> tuple[bool | None, HookLogError | None]:
    """Return the one of `choices` that `value` equals. If none does: None, and the fault."""
    if value is None:
        return None, None
    try:
        for choice in (True, False):
            if value == choice:
                value = choice
    except (TypeError, ValueError, RuntimeError):  # an array has no one truth value
        pass
    if isinstance(value, bool) and value in choices:
        return value, None
    allowed = tuple(choice for choice in choices if choice is not None)
    return None, LevelNotAllowedError(hook, option, value, allowed)
