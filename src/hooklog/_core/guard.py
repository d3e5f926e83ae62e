"""The class decorator for trainers that have one method for each hook."""

import functools
import inspect
import types
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any, TypeVar

from hooklog._core import suspend
from hooklog._core.errors import RuleError
from hooklog._core.registry import Registry
from hooklog._core.reporter import OnViolation
from hooklog._core.validator import Validator

Class = TypeVar("Class", bound=type)
Method = Callable[..., Any]
_OPTIONS = ("on_step", "on_epoch")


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
    new_validator = functools.partial(Validator, registry, on_violation=on_violation)
    new_validator()  # refuses bad arguments now, and not in the first hook

    def get_validator(self: Any) -> Any:
        # setdefault, so that threads which race to make it end up with the same one
        return self.__dict__.get("validator") or vars(self).setdefault("validator", new_validator())

    def set_validator(self: Any, validator: object) -> None:
        if not isinstance(validator, Validator):
            raise RuleError("@guard needs the attribute `validator` for itself. Rename yours.")
        vars(self)["validator"] = validator

    def wrap(cls: type, names: Iterable[str]) -> None:
        for name in names:
            _wrap(cls, name, _with_levels if name == log else _as_hook)
        subclass: type
        for subclass in type.__subclasses__(cls):
            wrap(subclass, names)

    def decorate(cls: Class) -> Class:
        _check_class(cls, log)
        inherited = vars(cls).get("__init_subclass__")

        def init_subclass(subclass: type, /, **options: Any) -> None:
            if inherited is None:
                super(cls, subclass).__init_subclass__(**options)  # type: ignore[arg-type]
            else:
                inherited.__func__(subclass, **options)
            wrap(subclass, [log, *registry])

        wrap(cls, [log, *registry])
        _wrap(cls, "__init__", _with_validator)
        cls.validator = property(get_validator, set_validator)  # type: ignore[attr-defined]
        cls.__init_subclass__ = classmethod(init_subclass)  # type: ignore[assignment]
        registry.listeners.append(lambda name: wrap(cls, [name]))
        return cls

    return decorate


def _check_class(cls: type, log: str) -> None:
    method = inspect.getattr_static(cls, log, None)
    if not inspect.isfunction(method):
        problem = f"it has no method `{log}`. Name your logging method: @guard(registry, log=...)."
    elif _positions(method) is None:
        problem = f"`{log}` cannot receive the levels. Add `on_step=None, on_epoch=None` to it."
    elif not cls.__dictoffset__:
        problem = 'its instances cannot hold a validator. Add "__dict__" to its __slots__.'
    elif "validator" in vars(cls):
        problem = "@guard needs the attribute `validator` for itself. Rename yours."
    else:
        return
    raise RuleError(problem, key=cls.__name__)


def _wrap(cls: type, name: str, wrapper_of: Callable[[str, Method, Method], Method | None]) -> None:
    method = inspect.getattr_static(cls, name, None)
    # functools.wraps copies attributes, so a mere flag would also mark a user's override.
    if not inspect.isfunction(method) or getattr(method, "_guarded", None) is method:
        return

    def inherited(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(super(cls, self), name)(*args, **kwargs)

    wrapper = wrapper_of(name, method, method if name in vars(cls) else inherited)
    if wrapper is not None:
        functools.update_wrapper(wrapper, method)
        # getfullargspec ignores __wrapped__, and torch.compile counts compilations by code object.
        vars(wrapper).update(_guarded=wrapper, __signature__=inspect.signature(method))
        wrapper.__code__ = wrapper.__code__.replace()
        setattr(cls, name, wrapper)


def _with_validator(name: str, method: Method, call: Method) -> Method:
    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        _ = self.validator  # now, since torch.compile could not make it on first use
        call(self, *args, **kwargs)

    return init


def _as_hook(name: str, method: Method, call: Method) -> Method:
    def hook(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        scope = self.validator.hook(name)
        with scope:
            result = call(self, *args, **kwargs)
        # A decorator without functools.wraps hides that the method is a coroutine.
        is_async = isinstance(result, (types.CoroutineType, types.AsyncGeneratorType))
        return suspend.drive(scope, ExitStack(), result) if is_async else result

    def start(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return suspend.start_in(self.validator.hook(name), lambda: call(self, *args, **kwargs))

    def decorated(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return suspend.drive(*start(self, *args, **kwargs))

    if suspend.runs_later(method):
        return suspend.same_kind_as(method, start)
    return (
        decorated if suspend.runs_later(inspect.unwrap(method, stop=suspend.runs_later)) else hook
    )


def _positions(method: Method) -> list[float] | None:
    """Return where each option stands among the arguments after `self`, or None if unknown."""
    spec = inspect.getfullargspec(inspect.unwrap(method))
    places: list[float] = []
    for option in _OPTIONS:
        if option in spec.args:
            places.append(spec.args.index(option) - 1)
        elif option in spec.kwonlyargs or (spec.varkw and not spec.varargs):
            places.append(float("inf"))
        else:
            return None
    return places


def _with_levels(name: str, method: Method, call: Method) -> Method | None:
    positions = _positions(method)
    if positions is None:  # an override that passes its arguments on to the guarded method
        return None

    def guarded_log(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        values = dict(enumerate(args))
        slots: list[tuple[dict[Any, Any], Any]] = [
            (values, at) if at < len(args) else (kwargs, option)
            for at, option in zip(positions, _OPTIONS, strict=True)
        ]
        levels = self.validator.resolve_current(*[holder.get(key) for holder, key in slots])
        for (holder, key), level in zip(slots, levels, strict=True):
            holder[key] = level
        return call(self, *values.values(), **kwargs)

    return guarded_log
