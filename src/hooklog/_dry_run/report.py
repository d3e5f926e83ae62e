"""The outcome of a dry run, as text and as JSON."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, astuple

from hooklog._check.report import count, inert
from hooklog._dry_run.results import Run, SeenKey

FORMAT = 1


class Outcome:
    """The runs of a command that ended with `script_status`, and the verdict on them."""

    def __init__(self, script_status: int, runs: Sequence[Run]) -> None:
        # Several ranks, or the trials of a search, give the same result.
        self.runs = list({repr(run): run for run in runs}.values())
        faults = {fault for run in runs for fault in run.faults}
        self.errors = sum(fault.severity == "error" for fault in faults)
        self.warnings = len(faults) - self.errors
        self.failure = _failure(script_status, runs, self.errors)
        self.status = 2 if self.failure else 1 if self.errors else 0

    def summary(self) -> str:
        """The last line: the counts of the faults, or why there is no verdict."""
        counts = f"{count(self.errors, 'error')}, {count(self.warnings, 'warning')}"
        if self.failure and (self.errors or self.warnings):
            return f"{self.failure} Until then: {counts}."
        return self.failure or counts

    def as_json(self) -> str:
        """The report as one JSON document."""
        document = {
            "format": FORMAT,
            "status": self.status,
            "failure": self.failure,
            "runs": [asdict(run) for run in self.runs],
        }
        return json.dumps(document, indent=2).replace("##[", "##\\u005b")  # see `inert`

    def as_text(self) -> str:
        """The tables and faults of each run, for a terminal."""
        return "\n\n".join("\n".join(map(inert, _lines(run))) for run in self.runs)


def _failure(script_status: int, runs: Sequence[Run], errors: int) -> str | None:
    if script_status != 0:
        hint = (
            "Code that needs a whole loop, or a program or library whose writes cannot be "
            "redirected, may fail only in a dry run."
        )
        return f"The script failed with exit status {script_status}. {hint}"
    if not all(run.finished for run in runs):
        return "A run did not finish: it was killed, or the script caught its exception."
    if not errors and not any(run.steps or run.epochs for run in runs):
        return "The script trained nothing with Lightning, Transformers, Keras or a Logbook."
    return None


def _lines(run: Run) -> Iterator[str]:
    length = f", {count(run.steps, 'step')} in {count(run.epochs, 'epoch')}" if run.steps else ""
    ending = "" if run.finished else ", not finished"
    yield f"{run.framework} {run.call} of {run.model}{length}{ending}"
    yield from _table(("Key", "Hook", "Stage", "Level"), map(astuple, run.keys))
    monitors = [(it.watcher, it.key, _source(it.fed_by)) for it in run.monitors]
    yield from _table(("Monitor", "Key", "Fed by"), monitors)
    if run.stopped_at:
        yield ""
        yield f"The dry run ended the script at {run.stopped_at}."
    if run.unreached:
        yield ""
        yield f"Never reached, and so not checked: {', '.join(run.unreached)}."
    for fault in run.faults:
        place = f"{fault.place}: " if fault.place else ""
        yield ""
        yield f"{place}{fault.severity} {fault.code} {fault.message}"
        yield f"  fix: {fault.fix}"


def _source(key: SeenKey | None) -> str:
    return f"{key.key} from {key.hook}" if key else "not seen"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    cells = [[inert(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    if len(cells) > 1:
        yield ""
        for row in cells:
            yield "  ".join(map(str.ljust, row, widths)).rstrip()
