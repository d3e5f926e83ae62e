"""The report of a dry run. It is the JSON document, and its text is made from that."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hooklog._check.report import count, inert

Report = dict[str, Any]


def make_report(script_status: int, runs: Sequence[Any]) -> Report:
    """The verdict on a command that ended with `script_status`. Each run comes as a dict."""
    # Several ranks, or the trials of a search, give the same result.
    runs = list({repr(run): run for run in runs}.values())
    has_errors = _count_faults(runs, "error") > 0
    failure = None
    if script_status != 0:
        failure = (
            f"The script failed with exit status {script_status}. Code that needs a whole loop, or "
            "a program or library whose writes cannot be redirected, may fail only in a dry run."
        )
    elif not all(run["finished"] for run in runs):
        failure = "A run did not finish: it was killed, or the script caught its exception."
    elif not has_errors and not any(run["steps"] or run["epochs"] for run in runs):
        failure = "The script trained nothing with Lightning, Transformers, Keras or a Logbook."
    status = 2 if failure else int(has_errors)
    return {"format": 1, "status": status, "failure": failure, "runs": runs}


def summary(report: Report) -> str:
    """The last line: the counts of the faults, or why there is no verdict."""
    errors = _count_faults(report["runs"], "error")
    warnings = _count_faults(report["runs"], "warning")
    counts = f"{count(errors, 'error')}, {count(warnings, 'warning')}"
    if report["failure"] and (errors or warnings):
        return f"{report['failure']} Until then: {counts}."
    return report["failure"] or counts


def as_json(report: Report) -> str:
    """The report as one JSON document."""
    return json.dumps(report, indent=2).replace("##[", "##\\u005b")  # see `inert`


def as_text(report: Report) -> str:
    """The tables and faults of each run, for a terminal."""
    paragraphs = [lines for run in report["runs"] for lines in _paragraphs(run) if lines]
    return "\n\n".join("\n".join(map(inert, lines)) for lines in paragraphs)


def _count_faults(runs: Sequence[Any], severity: str) -> int:
    faults = [fault for run in runs for fault in run["faults"]]
    return len({repr(fault) for fault in faults if fault["severity"] == severity})


def _paragraphs(run: Any) -> Iterator[list[str]]:
    title = "{framework} {call} of {model}".format_map(run)
    if run["steps"]:
        title += f", {count(run['steps'], 'step')} in {count(run['epochs'], 'epoch')}"
    yield [title if run["finished"] else f"{title}, not finished"]
    yield _table(("Key", "Hook", "Stage", "Level"), (key.values() for key in run["keys"]))
    yield _table(("Monitor", "Key", "Fed by"), map(_monitor_row, run["monitors"]))
    if run["stopped_at"]:
        yield [f"The dry run ended the script at {run['stopped_at']}."]
    if run["unreached"]:
        yield [f"Never reached, and so not checked: {', '.join(run['unreached'])}."]
    for fault in run["faults"]:
        place = f"{fault['place']}: " if fault["place"] else ""
        yield [place + "{severity} {code} {message}".format_map(fault), f"  fix: {fault['fix']}"]


def _monitor_row(monitor: Any) -> tuple[str, str, str]:
    source = "{key} from {hook}".format_map(monitor["fed_by"]) if monitor["fed_by"] else "not seen"
    return monitor["watcher"], monitor["key"], source


def _table(header: Sequence[str], rows: Iterable[Iterable[str]]) -> list[str]:
    cells = [[inert(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return lines if len(lines) > 1 else []
