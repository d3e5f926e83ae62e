"""Runs a test on real gloo ranks. They are forks of one server, which imports torch once."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from pathlib import Path

from hooklog import HookLogWarning
from hooklog._logbook.combine import waits

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["torch._dynamo", "torchmetrics", "pytest", "hooklog._logbook.book"])


def on_ranks(size=2, *, tcp=False, timeout=60, exits=None):
    """Make a test of `function(rank)`. `exits` has the ranks' statuses, if some are to die."""

    def decorate(function):
        def test():
            assert launch(function, size=size, tcp=tcp, timeout=timeout) == (exits or [0] * size)

        test.__name__, test.body = function.__name__, function
        return test

    return decorate


def launch(function, *arguments, size, tcp=False, timeout=60):
    """Return each rank's exit status. A rank's error is raised here."""
    with tempfile.TemporaryDirectory() as folder:
        target = functools.partial(_run, function.__module__, function.__name__, arguments)
        options = size, Path(folder), tcp, timeout
        ranks = [FORKS.Process(target=target, args=(rank, *options)) for rank in range(size)]
        try:
            for process in ranks:
                process.start()
            deadline = time.monotonic() + 200
            while any(it.is_alive() for it in ranks) and time.monotonic() < deadline:
                errors = sorted(Path(folder).glob("error-*"))
                assert not errors, "\n".join(path.read_text() for path in errors)
                time.sleep(0.01)
            for path in Path(folder).glob("error-*"):
                raise AssertionError(path.read_text())
            return [process.exitcode for process in ranks]
        finally:
            for process in ranks:
                process.kill()
                process.join()


def _run(module, name, arguments, rank, size, folder, tcp, timeout):
    import torch.distributed as dist

    function = getattr(importlib.import_module(module), name)
    os.chdir(folder)
    warnings.simplefilter("error", HookLogWarning)
    warnings.filterwarnings("ignore", "A logbook was never closed")
    store = dist.FileStore("store", size)
    if tcp:
        server = rank == 0 and dist.TCPStore("127.0.0.1", 0, size, True, wait_for_workers=False)
        if server:
            store.set("port", str(server.port))
        store = server or dist.TCPStore("127.0.0.1", int(store.get("port")), size)
    limit = timedelta(seconds=60)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout))
    try:
        getattr(function, "body", function)(rank, *arguments)
    except BaseException:
        Path(f"draft-{rank}").write_text(f"Rank {rank}: {traceback.format_exc()}")
        Path(f"draft-{rank}").rename(f"error-{rank}")
    sys.stdout.flush()
    os._exit(0)


def hurry(**seconds):
    """Shorten this rank's waits, as in `hurry(SILENCE=1)`."""
    assert seconds.keys() <= vars(waits).keys()
    vars(waits).update(seconds)


def signal(name):
    Path(name).touch()


def wait_for(name):
    """Wait for another rank's `signal`, outside torch's store and its collectives."""
    while not Path(name).exists():
        time.sleep(0.01)


@contextlib.contextmanager
def told():
    """Collect hooklog's warnings, as texts."""
    messages = []
    with warnings.catch_warnings():
        warnings.simplefilter("always", HookLogWarning)
        warnings.filterwarnings("ignore", "A logbook was never closed")
        warnings.showwarning = lambda message, kind, *_: (
            kind is HookLogWarning and messages.append(str(message))
        )
        yield messages


def curve(records, level="step"):
    return [(record.step, record.values) for record in records if record.level == level]
