"""The class decorator for trainers that have one method for each hook."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from hooklog._core import suspend
from hooklog._core.errors import RuleError
from hooklog._core.registry import Registry
from hooklog._core.reporter import OnViolation
from hooklog._core.suspend import Method
from hooklog._core.validator import Validator

Class = TypeVar("Class", bound=type)
_KEYWORD_ONLY = sys.maxsize  # a position that no argument reaches
_NAME_IS_TAKEN = "@guard needs the attribute `validator` for itself. Rename yours."


def guard(
    registry: Registry, *, log: str = "log", on_violation: OnViolation = "raise"
) -> Callable[[Class], Class]:
    """Return a class decorator that runs each method that `registry` names as that hook.

    It covers the class and its subclasses. Each instance gets a `validator` of its own.

    Args:
        registry: The rules.
        log: The name of the logging method, which then receives resolved `on_step` and `on_epoch`.
        on_violation: As for `Validator`.

    Raises:
        RuleError: The class has no such method, or cannot hold the attribute `validator`.
    """
    Validator(registry, on_violation=on_violation)  # refuses bad arguments now, not in a hook

    def get_validator(self: Any) -> Any:
        validator = self.__dict__.get("validator")
        if validator is None:
            validator = Validator(registry, on_violation=on_violation)
            validator.is_guarded = True
            validator = vars(self).setdefault("validator", validator)  # threads may race
        return validator

    def set_validator(self: Any, validator: object) -> None:
        if not isinstance(validator, Validator):
            raise RuleError(_NAME_IS_TAKEN)
        present = vars(self).get("validator", validator)
        if present is not validator and present.logbooks:
            raise RuleError(
                "An open logbook shares the present validator, and would see no hook of the new "
                "one. Set the validator before you make the logbook."
            )
        for name in validator.registry:
            if name not in registry and inspect.isfunction(getattr(type(self), name, None)):
                raise RuleError(
                    f"This validator has a rule for the method `{name}`, which @guard would not "
                    "run as a hook. Register it in the registry that @guard was given."
                )
        validator.is_guarded = True
        vars(self)["validator"] = validator

    def guard_methods(cls: type, names: list[str]) -> None:
        for name in names:
            _replace_method(cls, name, _log_wrapper if name == log else _hook_wrapper)
        subclass: type
        for subclass in type.__subclasses__(cls):
            guard_methods(subclass, names)

    def decorate(cls: Class) -> Class:
        _check_class(cls, log)
        own_init_subclass = vars(cls).get("__init_subclass__")

        def init_subclass(subclass: type, /, **options: Any) -> None:
            if own_init_subclass is None:
                super(cls, subclass).__init_subclass__(**options)  # type: ignore[arg-type]
            else:
                own_init_subclass.__func__(subclass, **options)
            guard_methods(subclass, [log, *registry])

        guard_methods(cls, [log, *registry])
        _replace_method(cls, "__init__", _init_wrapper)
        cls.validator = property(get_validator, set_validator)  # type: ignore[attr-defined]
        cls.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment]
        registry.listeners.append(lambda name: guard_methods(cls, [name]))
        return cls

    return decorate


def _check_class(cls: type, log: str) -> None:
    method = inspect.getattr_static(cls, log, None)
    if not inspect.isfunction(method):
        problem = f"it has no method `{log}`. Name your logging method: @guard(registry, log=...)."
    elif _option_positions(method) is None:
        problem = f"`{log}` cannot receive the levels. Add `on_step=None, on_epoch=None` to it."
    elif not cls.__dictoffset__:
        problem = 'its instances cannot hold a validator. Add "__dict__" to its __slots__.'
    elif "validator" in vars(cls):
        problem = _NAME_IS_TAKEN
    else:
        return
    raise RuleError(problem, key=cls.__name__)


def _replace_method(
    cls: type, name: str, make_wrapper: Callable[[str, Method, Method], Method | None]
) -> None:
    """Put a wrapper in place of the plain method `name`, if `cls` has one that is not wrapped yet.

    `make_wrapper` gets the name, the method to inspect, and the function to call for it.
    """
    method = inspect.getattr_static(cls, name, None)
    # functools.wraps copies attributes, so a mere flag would also mark a user's override.
    if not inspect.isfunction(method) or getattr(method, "_guarded", None) is method:
        return

    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(cls, self), name)(*args, **kwargs)

    wrapper = make_wrapper(name, method, method if name in vars(cls) else inherited)
    if wrapper is None:
        return
    functools.update_wrapper(wrapper, method)
    vars(wrapper)["_guarded"] = wrapper
    vars(wrapper)["__signature__"] = inspect.signature(method)  # getfullargspec ignores __wrapped__
    # torch.compile limits the compilations of each code object, so each wrapper gets its own.
    wrapper.__code__ = wrapper.__code__.replace()
    setattr(cls, name, wrapper)


def _init_wrapper(name: str, method: Method, call: Method) -> Method:
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        _ = self.validator  # now, since torch.compile could not make it on first use
        call(self, *args, **kwargs)

    return init


def _hook_wrapper(name: str, method: Method, call: Method) -> Method:
    def start(self: Any, /, *args: Any, **kwargs: Any) -> suspend.Suspended:
        return suspend.start_in(self.validator.hook(name), lambda: call(self, *args, **kwargs))

    if suspend.runs_later(method):
        return suspend.same_kind_as(method, start)

    def decorated(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return suspend.drive(start(self, *args, **kwargs))

    # A generator or a coroutine under a decorator, such as @contextmanager.
    if suspend.runs_later(inspect.unwrap(method, stop=suspend.runs_later)):
        return decorated

    def hook(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope = self.validator.hook(name)
        with scope:
            result = call(self, *args, **kwargs)
        # A decorator without functools.wraps hides that the method is a coroutine.
        if isinstance(result, (types.CoroutineType, types.AsyncGeneratorType)):
            return suspend.drive(suspend.Suspended(scope, ExitStack(), result))
        return result

    return hook


def _log_wrapper(name: str, method: Method, call: Method) -> Method | None:
    positions = _option_positions(method)
    if positions is None:  # an override that passes its arguments on to the guarded method
        return None

    def guarded_log(self: Any, /, *args: Any, **kwargs: Any) -> Any:  # Reporter knows this name
        given = [
            args[position] if position < len(args) else kwargs.get(option)
            for option, position in positions
        ]
        levels = self.validator.resolve_current(*given)
        arguments = list(args)
        for (option, position), level in zip(positions, levels, strict=True):
            if position < len(args):
                arguments[position] = level
            else:
                kwargs[option] = level
        return call(self, *arguments, **kwargs)

    return guarded_log


def _option_positions(method: Method) -> list[tuple[str, int]] | None:
    """Return both options with their index in the arguments after `self`, or None if unknown."""
    spec = inspect.getfullargspec(inspect.unwrap(method))
    positions: list[tuple[str, int]] = []
    for option in ("on_step", "on_epoch"):
        if option in spec.args:
            positions.append((option, spec.args.index(option) - 1))
        elif option in spec.kwonlyargs or (spec.varkw and not spec.varargs):
            positions.append((option, _KEYWORD_ONLY))
        else:
            return None
    return positions
