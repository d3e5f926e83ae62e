"""Hooks whose body runs later, piece by piece: generators, coroutines and context managers.

Such a hook is entered once and left once. It is the current hook while its body runs, and not
while it waits.
"""

import inspect
import types
from collections.abc import Callable, Generator
from contextlib import ExitStack
from typing import Any

from hooklog._core.scope import HookScope

Method = Callable[..., Any]
# Calls the method. It returns the scope, what leaves that scope for good, and the body.
Start = Callable[..., tuple[HookScope, ExitStack, Any]]


def runs_later(method: Method) -> bool:
    """Return whether calling `method` only makes a generator or a coroutine."""
    return (
        inspect.iscoroutinefunction(method)
        or inspect.isgeneratorfunction(method)
        or inspect.isasyncgenfunction(method)
    )


def start_in(scope: HookScope, call: Callable[[], Any]) -> tuple[HookScope, ExitStack, Any]:
    """Enter `scope` for `call`. It stays entered, but suspended, until the stack is closed."""
    with ExitStack() as leave:
        leave.enter_context(scope)
        body = call()
        scope.suspend()
        leave.callback(scope.resume)
        return scope, leave.pop_all(), body


def same_kind_as(method: Method, start: Start) -> Method:
    """Return a function of the kind of `method`, which drives the body that `start` returns."""
    if inspect.iscoroutinefunction(method):
        return _coroutine(start)
    return _generator(start) if inspect.isgeneratorfunction(method) else _async_generator(start)


def drive(scope: HookScope, leave: ExitStack, result: Any) -> Any:
    """Return what a decorated method returned, made to run in `scope` if it runs later."""
    inner = getattr(result, "gen", None)  # where contextlib's context managers keep theirs
    if inspect.isgenerator(inner) or inspect.isasyncgen(inner):
        result.gen = drive(scope, leave, inner)
        return result
    for is_kind, driver in (
        (inspect.iscoroutine, _coroutine),
        (inspect.isgenerator, _generator),
        (inspect.isasyncgen, _async_generator),
    ):
        if is_kind(result):
            return driver(lambda: (scope, leave, result))()
    leave.close()
    return result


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
