"""The current hook, however the code is run."""

import asyncio
import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from hooklog import NoActiveHookError, Registry, Validator, guard


@pytest.fixture
def validator():
    return Validator(Registry.preset("lightning"))


def suspended_in(validator, hook):
    with validator.hook(hook):
        yield


def test_leaving_a_hook_late_removes_that_hook_and_no_other(validator):
    batches = suspended_in(validator, "training_step")
    next(batches)
    with validator.hook("on_train_end"):
        batches.close()
        assert validator.current == "on_train_end"
    assert validator.current is None


def test_a_hook_may_be_left_on_another_thread(validator):
    batches = suspended_in(validator, "training_step")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, batches).result()
        list(batches)
        assert pool.submit(lambda: validator.current).result() is None
    with pytest.raises(NoActiveHookError):
        validator.resolve_current()


def test_a_thread_without_a_hook_uses_that_of_the_training_thread(validator):
    with ThreadPoolExecutor(1) as pool:
        with validator.hook("validation_step"):
            assert pool.submit(validator.resolve_current).result() == (False, True)
            assert pool.submit(validator.can_log).result()
        with pytest.raises(NoActiveHookError):
            pool.submit(validator.resolve_current).result()


def test_the_training_thread_does_not_use_the_hook_of_a_background_thread(validator):
    evaluation = suspended_in(validator, "validation_step")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(next, evaluation).result()
        assert not validator.can_log()


def wrapped(method):
    return functools.wraps(method)(lambda self: method(self))


def hidden(method):
    return lambda self: method(self)


def test_guard_covers_hooks_that_run_later():
    hooks = ["outer", "stream", "context", "async_context", "timed", "opaque", "batches", "run"]
    seen = []

    @guard(Registry(dict.fromkeys(hooks, "epoch-only")))
    class Loop:
        def log(self, on_step=None, on_epoch=None):
            seen.append(self.validator.current)

        async def stream(self):
            try:
                self.log()
                await asyncio.sleep(0)
                yield
            finally:
                self.log()

        @contextlib.contextmanager
        def context(self):
            self.log()
            with contextlib.suppress(KeyError):
                yield 7
            self.log()

        @contextlib.asynccontextmanager
        async def async_context(self):
            self.log()
            yield
            self.log()

        @wrapped
        async def timed(self):
            self.log()

        @hidden
        async def opaque(self):
            self.log()

        @wrapped
        def batches(self):
            yield self.log()

        async def outer(self):
            async with contextlib.aclosing(self.stream()) as stream:
                async for _ in stream:
                    self.log()
                    break
            with self.context() as value:
                assert value == 7
                self.log()
                raise KeyError
            async with self.async_context():
                self.log()
            await self.timed()
            await self.opaque()
            list(self.batches())
            self.log()

    loop = Loop()
    asyncio.run(loop.outer())
    assert seen == [
        *(it for hook in ("stream", "context", "async_context") for it in (hook, "outer", hook)),
        *("timed", "opaque", "batches", "outer"),
    ]
    assert loop.validator.current is None
