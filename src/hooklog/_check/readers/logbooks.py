"""The monitors of a project's logbooks. Each is held against the keys of all its logbooks."""

from collections import defaultdict
from collections.abc import Iterator

from hooklog._check.evaluator.values import matches
from hooklog._check.facts import Facts, MonitorCall, run_together
from hooklog._check.finding import Place, Skip, display_path
from hooklog._check.frameworks import LOGBOOK
from hooklog._check.keys import LoggedKeys, SourceMonitor
from hooklog._check.readers.python import PythonReader
from hooklog._check.readers.typos import Typos
from hooklog._core.monitors import Watch


def logbook_monitors(
    python: PythonReader, facts: Facts, typos: Typos
) -> Iterator[SourceMonitor | Skip]:
    """Each call of a logbook's `monitor`, and each other call that looks like one."""
    reached = {call.link.place for trace in facts.traces for call in trace.monitors}
    for place in set(_lookalikes(python)) - reached:
        yield Skip("monitor", place, "the logbook that it belongs to is not known")
    keys = LoggedKeys(LOGBOOK, facts.traces if reached else ())
    for trace in facts.traces:
        earlier: dict[object, list[tuple[MonitorCall, Watch]]] = defaultdict(list)
        for call in trace.monitors:
            if type(call.key) is not str or type(call.stage) is not str:
                yield Skip("monitor", call.link.place, "its key or stage is only known at run time")
                continue
            watch = logbook_watch(call.key, call.stage, call.mode)
            others = earlier[call.book, call.key]
            rivals = [it for other, it in others if run_together(call.branches, other.branches)]
            others.append((call, watch))
            monitor = SourceMonitor(watch, call.link, rivals=rivals, keys=keys)
            monitor.unseen_code = _unseen(call, keys, python)
            monitor.meant = typos.meant_by(monitor)
            yield monitor


def _lookalikes(python: PythonReader) -> Iterator[Place]:
    for file in python.files:
        for node in file.source.calls("monitor"):
            options = {word.arg for word in node.keywords}
            if "stage" in options or (None in options and python.imports("hooklog")):
                yield file.source.place(node.lineno, node.col_offset)


def logbook_watch(key: str, stage: str, mode: object) -> Watch:
    """The fact of `Logbook.monitor(key, stage=stage, mode=mode)`."""
    return Watch(f"Stage `{stage}`", key, mode, stage, level="epoch")


def _unseen(call: MonitorCall, keys: LoggedKeys, python: PythonReader) -> str:
    """What may log keys that were not read, as the subject of a sentence; else nothing."""
    if any(matches(pattern, call.key) for pattern in python.unreached_keys):
        return "a call on an unknown logbook"
    if not call.book.is_made_here or not any(key.call for key in keys):
        return "code outside the project"
    if python.program.failures:
        return f"{display_path(min(python.program.failures))}, which cannot be read,"
    for cls in python.classes:
        if cls.has_library_base and (cls.kind or cls.source.path == call.link.place.path):
            return f"a base of `{cls.name}` that cannot be read"
    return ""
