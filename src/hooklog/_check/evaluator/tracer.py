"""The state while one method is followed: where the code stands, and what it has looked at."""

import ast
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from functools import cache

from hooklog._check.evaluator import builtin
from hooklog._check.evaluator.summary import Summaries
from hooklog._check.evaluator.values import (
    HOLE,
    TRAINER,
    UNKNOWN,
    Class,
    DictValue,
    Function,
    Hook,
    Instance,
    Value,
    is_alike,
)
from hooklog._check.facts import Branch, Trace
from hooklog._check.frameworks import LIGHTNING, ClassKind, Framework
from hooklog._check.place import Link
from hooklog._core.registry import Registry
from hooklog._core.validator import Validator


@dataclass(frozen=True, eq=False)
class Context:
    """The rules and the surroundings in which the methods of a class run."""

    framework: Framework
    validator: Validator | None
    summaries: Summaries
    module: Class | None = None  # the class that a callback is given, if that is known
    known: Mapping[str, Value] = field(default_factory=dict)  # attributes, from a live run
    logbook_rules: Registry | None = None  # for a logbook whose own registry cannot be read

    def has_rule(self, hook: str | None) -> bool:
        """Whether the rules have this hook."""
        return self.validator is not None and str(hook) in self.validator.registry


class Tracer:
    """Fills the `trace` of one method of `cls`, which is called as `hook`."""

    def __init__(self, context: Context, cls: Class | None, hook: str | None) -> None:
        self.context, self.framework, self.cls = context, context.framework, cls
        self.trace = Trace(hook)
        is_module = cls is not None and cls.kind is ClassKind.MODULE
        self.module = Instance(ClassKind.MODULE, cls if is_module else context.module)
        self.state = dict(_lightning_state(hook) if self.framework is LIGHTNING else {})
        self.state.update(context.known)

        # Where the code stands.
        self.stack: list[tuple[ast.AST, Link]] = []  # each running function, with its call
        self.branches: list[Branch] = []
        self.hook = Hook(hook)
        self.stage: str | None = None  # of a logbook's innermost `epoch` or `steps`
        self.outer_branches = 0  # how many were open when the innermost hook or epoch began
        self.loose_epochs = 0  # those that no `with` or `for` holds, so that their end is unknown
        self.has_begun_epoch = False  # by `begin_epoch`

        # What it has done so far.
        self.work = 0  # statements and logged items
        self.visited: set[ast.AST] = set()
        self.results: dict[Hashable, list[Value]] = defaultdict(list)  # of the calls of helpers
        self.taken: set[str] = set()  # patterns of the methods that were used as values
        self.dict_attributes: list[tuple[DictValue, int]] = []  # each with its first size
        self._asked: set[tuple[str, Class | None]] = set()

    def note_lookup(self, owner: Value, name: str) -> None:
        """Note that the trace depends on `owner.name`, if the owner is of the traced class."""
        if type(owner) is Instance and owner.cls is self.cls:
            self._asked.add((name, owner.after))
        elif owner is self.cls:
            self._asked.add((name, None))

    def holds_for(self, other: Class) -> bool:
        """Whether the method would give the same trace in another class that inherits it."""
        assert self.cls is not None
        for name, after in self._asked:
            mine = self.cls.lookup_on_instance(name, after)
            theirs = other.lookup_on_instance(name, after)
            if not is_alike(mine, theirs) and not self._would_pass_over(mine, theirs):
                return False
        return True

    def _would_pass_over(self, mine: Value, theirs: Value) -> bool:
        """Whether one method was not worth following, and another in its place is not either."""
        if type(mine) is not Function or type(theirs) is not Function:
            return False
        if mine.node in self.visited or mine.decorators != theirs.decorators:
            return False
        return not self.context.summaries.is_worth_following(theirs)

    def allow_any_key(self) -> Value:
        """Note that code which is not followed may log anything. Returns UNKNOWN."""
        self.trace.other_keys.add(HOLE)
        return UNKNOWN

    def give_up(self) -> Value:
        """Note that a limit was reached. Returns UNKNOWN."""
        self.trace.cut_short = True
        return self.allow_any_key()

    def path_to(self, link: Link) -> tuple[Link, ...]:
        """The links from the hook to `link`, which is in the running function."""
        return *(call for _, call in self.stack), link


@cache
def _lightning_state(hook: str | None) -> dict[str, Value]:
    """The attributes of the module and of the trainer that are known while `hook` runs."""
    known: dict[str, Value] = {"trainer": TRAINER, "_trainer": TRAINER}
    known["_current_fx_name"] = hook or UNKNOWN
    for name, value in LIGHTNING.state["always"].items():
        for owner in ("", f"{TRAINER.name}.", f"{TRAINER.name}.strategy."):
            known[owner + name] = builtin.from_data(value, LIGHTNING)
    if hook and (stage := LIGHTNING.stage_of(hook)):
        state = {**LIGHTNING.state["default"], **LIGHTNING.state[stage]}
        known |= {f"{TRAINER.name}.{name}": value for name, value in state.items()}
        if not re.search("dataloader|_model_|sanity", hook):  # these run in either mode
            known["training"] = state["training"]
    return known
