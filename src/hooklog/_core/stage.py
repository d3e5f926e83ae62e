"""Where each hook stands in a trainer's loop, and the rules that follow from that."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from hooklog._core.errors import RuleError
from hooklog._core.rule import Hook, Rule, hook_name
from hooklog._core.text import did_you_mean, plain

TRAIN = "train"
Hooks = Hook | Sequence[Hook]
Place = Literal["begin", "step", "end"]


@dataclass(frozen=True, init=False)
class Stage:
    """The hooks of one stage of a loop, such as training or validation.

    Each of the three places takes a hook, or a list of hooks in the order in which they fire.

    Args:
        begin: The hooks that fire once, when an epoch of this stage begins.
        step: The hooks that fire for each batch.
        end: The hooks that fire once, when the epoch ends.
        training: Whether the stage's steps advance the step axis. By default only those of the
            stage named `"train"` do.
        ends_step: The `step` hook that ends a step, if it is not the last one: the optimizer's,
            under gradient accumulation. False leaves that to `Logbook.end_step()`.

    Raises:
        RuleError: An argument has the wrong type, a hook stands twice, or `ends_step` is not one
            of the `step` hooks.
    """

    begin: tuple[str, ...]
    step: tuple[str, ...]
    end: tuple[str, ...]
    training: bool | None
    ends_step: str | Literal[False] | None

    def __init__(
        self,
        begin: Hooks = (),
        step: Hooks = (),
        end: Hooks = (),
        *,
        training: bool | None = None,
        ends_step: Hook | Literal[False] | None = None,
    ) -> None:
        if not isinstance(training, bool | None):
            raise RuleError(
                f"it must be true or false, without quotes, got {training!r:.60}.", key="training"
            )
        places = _hook_lists(begin=begin, step=step, end=end)
        if ends_step is not None and ends_step is not False:
            ends_step = _step_hook(ends_step, places["step"])
        vars(self).update(places, training=training, ends_step=ends_step)  # the class is frozen


class Loop:
    """A trainer's stages, and the hooks that fire before and after all of them.

    Attributes:
        places: For each hook of a stage, its place in each stage that has it.
        step_ends: For each stage, the hook that ends its steps, or None.
    """

    def __init__(
        self, stages: Mapping[str, Stage] | None = None, before: Hooks = (), after: Hooks = ()
    ) -> None:
        self.stages = _checked_stages({} if stages is None else stages)
        self.before, self.after = _hook_lists(before=before, after=after).values()
        self.places: dict[str, dict[str, Place]] = {}
        self.step_ends: dict[str, str | None] = {}
        for name, stage in self.stages.items():
            for place in get_args(Place):
                for hook in getattr(stage, place):
                    self.places.setdefault(hook, {})[name] = place
            if stage.ends_step is None and stage.step:
                self.step_ends[name] = stage.step[-1]
            else:
                self.step_ends[name] = stage.ends_step or None
        for hook in (*self.before, *self.after):
            if hook in self.places:
                raise RuleError(
                    f"`{hook}` also stands in stage `{next(iter(self.places[hook]))}`, but a hook "
                    "is either inside the loop or outside it. Remove one of the two.",
                    key="before" if hook in self.before else "after",
                )

    def __bool__(self) -> bool:
        return bool(self.stages or self.before or self.after)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Loop) and vars(self) == vars(other))

    def is_training(self, stage: str) -> bool:
        declared = self.stages[stage].training if stage in self.stages else None
        return stage == TRAIN if declared is None else declared

    def training_stages(self) -> list[str]:
        return [name for name in self.stages if self.is_training(name)]

    def hooks_of(self, stage: str) -> tuple[str, ...]:
        """Return the hooks of `stage` in the order in which they fire."""
        found = self.stages[stage]
        return (*found.begin, *found.step, *found.end)

    def ends_step(self, hook: str, stage: str) -> bool:
        return hook == self.step_ends[stage]

    def check_stage(self, hook: str, stage: object) -> None:
        """Raise a RuleError if `hook` cannot fire in `stage`."""
        if not self.stages:
            problem = "these rules have no stages. Declare them with Registry.from_stages()."
            raise RuleError(f"hook() got stage={stage!r:.60}, but {problem}", key=hook)
        # A dispatcher may pass its stage with every hook, and switch it only after a `begin` hook
        # or before an `end` hook. But a batch of one stage must not pass for another's.
        places = self.places.get(hook, {})
        stage_matters = len(places) > 1 or "step" in places.values()
        known = list(places if stage_matters else self.stages)
        if stage not in known:
            fix = did_you_mean(str(stage), known) or f" Pass {' or '.join(known)}, or add it there."
            raise RuleError(f"this hook does not stand in a stage {stage!r:.60}.{fix}", key=hook)

    def rules(self) -> dict[str, Rule]:
        """Return each hook's rule. A hook of several stages gets that of the first."""
        training = self.training_stages()
        suggested = self.hooks_of(training[0]) if training else ()
        suggested = suggested or tuple(self.places)
        first, last = (suggested[0], suggested[-1]) if suggested else (None, None)
        rules = {}
        for hook in self.before:
            rules[hook] = Rule.forbidden("no epoch has begun yet", first)
        for hook, stages in self.places.items():
            rules[hook] = self.rule(hook, next(iter(stages)))
        for hook in self.after:
            rules[hook] = Rule.forbidden("the last epoch has already been written", last)
        return rules

    def rule(self, hook: str, stage: str) -> Rule:
        if self.places[hook][stage] != "step":
            return Rule.epoch_only()
        return Rule.step_default() if self.is_training(stage) else Rule.epoch_default()

    def without(self, removed: set[str]) -> "Loop":
        """Return this loop with the `removed` hooks taken out of their places."""

        def keep(hooks: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(hook for hook in hooks if hook not in removed)

        stages = {
            name: replace(
                stage,
                begin=keep(stage.begin),
                step=keep(stage.step),
                end=keep(stage.end),
                ends_step=None if stage.ends_step in removed else stage.ends_step,
            )
            for name, stage in self.stages.items()
        }
        return Loop(stages, keep(self.before), keep(self.after))


def _hook_lists(**places: Any) -> dict[str, tuple[str, ...]]:
    """Return the names of the hooks of each place. No hook may stand twice."""
    lists = {}
    place_of: dict[str, str] = {}
    for place, given in places.items():
        names = []
        for hook in given if isinstance(given, list | tuple) else [given]:
            name = hook_name(hook)
            if not isinstance(name, str) or not name.strip():
                wanted = "a hook's name, or a list of names in the order in which they fire"
                raise RuleError(f"it must be {wanted}, got {given!r:.80}.", key=place)
            if "," in name:
                problem = f'write several hooks as a list, ["a", "b"], not {given!r:.80}.'
                raise RuleError(problem, key=place)
            if name in place_of:
                problem = f"`{name}` stands in `{place_of[name]}` already. Remove one."
                raise RuleError(problem, key=place)
            place_of[name] = place
            names.append(plain(name))
        lists[place] = tuple(names)
    return lists


def _step_hook(hook: Hook, step: tuple[str, ...]) -> str:
    name = hook_name(hook)
    if not isinstance(name, str):
        raise RuleError(f"it must be a hook's name or False, got {hook!r:.60}.", key="ends_step")
    if name not in step:
        hint = did_you_mean(name, step) or " Add it to `step`."
        raise RuleError(f"`{name}` is not one of the stage's step hooks.{hint}", key="ends_step")
    return plain(name)


def _checked_stages(stages: Mapping[str, Stage]) -> dict[str, Stage]:
    if not isinstance(stages, Mapping):
        problem = f'it must be a mapping such as {{"train": Stage(...)}}, got {stages!r:.80}.'
        raise RuleError(problem, key="stages")
    for name, stage in stages.items():
        if not isinstance(name, str) or not name.strip():
            problem = f"a stage's name must be a non-empty string, got {name!r:.60}."
            raise RuleError(problem, key="stages")
        if not isinstance(stage, Stage):
            problem = f"it must be a Stage(begin=..., step=..., end=...), got {stage!r:.80}."
            raise RuleError(problem, key=f"stages.{plain(name)}")
    return {plain(name): stage for name, stage in stages.items()}
