"""Hooks whose body runs later, piece by piece: generators, coroutines and context managers.

Such a hook is entered once and left once. It is the current hook while its body runs, and not
while it waits.
"""

import inspect
import types
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Any, NamedTuple

from hooklog._core.scope import HookScope

Method = Callable[..., Any]


class Suspended(NamedTuple):
    """A call of a hook that has been entered, and is not the current one for now."""

    scope: HookScope
    leave: ExitStack  # closing it leaves the hook for good
    body: Any  # what the method returned


Start = Callable[..., Suspended]


def runs_later(method: Method) -> bool:
    """Return whether calling `method` only makes a generator or a coroutine."""
    return (
        inspect.iscoroutinefunction(method)
        or inspect.isgeneratorfunction(method)
        or inspect.isasyncgenfunction(method)
    )


def start_in(scope: HookScope, call: Callable[[], Any]) -> Suspended:
    """Enter `scope`, make `call`, and suspend the scope."""
    with ExitStack() as leave:
        leave.enter_context(scope)
        body = call()
        scope.suspend()
        leave.callback(scope.resume)
        return Suspended(scope, leave.pop_all(), body)


def same_kind_as(method: Method, start: Start) -> Method:
    """Return a function of the kind of `method`, which drives the body that `start` returns."""
    if inspect.iscoroutinefunction(method):
        return _coroutine(start)
    if inspect.isgeneratorfunction(method):
        return _generator(start)
    return _async_generator(start)


def drive(call: Suspended) -> Any:
    """Return what a decorated method returned, made to run in its hook if it runs later."""
    body = call.body
    inner = getattr(body, "gen", None)  # where contextlib's context managers keep theirs
    if inspect.isgenerator(inner) or inspect.isasyncgen(inner):
        body.gen = drive(call._replace(body=inner))
        return body
    if inspect.iscoroutine(body):
        return _coroutine(lambda: call)()
    if inspect.isgenerator(body):
        return _generator(lambda: call)()
    if inspect.isasyncgen(body):
        return _async_generator(lambda: call)()
    call.leave.close()
    return body


def _generator(start: Start) -> Method:
    def generator(*args: Any, **kwargs: Any) -> Any:
        scope, leave, body = start(*args, **kwargs)
        with leave:
            return (yield from _resume_in(scope, body))

    return generator


def _coroutine(start: Start) -> Method:
    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        scope, leave, body = start(*args, **kwargs)
        with leave:
            return await _resume_in(scope, body)

    return coroutine


def _async_generator(start: Start) -> Method:
    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        scope, leave, body = start(*args, **kwargs)
        with leave:
            resume, sent = body.asend, None
            while True:
                try:
                    item = await _resume_in(scope, resume(sent))
                except StopAsyncIteration:
                    return
                try:
                    resume, sent = body.asend, (yield item)
                except BaseException as error:
                    resume, sent = body.athrow, error

    return async_generator


@types.coroutine
def _resume_in(scope: HookScope, body: Any) -> Generator[Any, Any, Any]:
    """Do what `yield from body` does, with `scope` as the current hook while `body` runs."""
    resume, sent = body.send, None
    while True:
        scope.resume()
        try:
            item = resume(sent)
        except StopIteration as stop:
            return stop.value
        finally:
            scope.suspend()
        try:
            resume, sent = body.send, (yield item)
        except BaseException as error:
            resume, sent = body.throw, error
