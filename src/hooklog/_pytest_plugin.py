"""The `hooklog_baseline` fixture.

pytest loads this module in every suite, so the runs layer is imported only when a test uses it.
"""

import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from hooklog.runs import RunRecorder

_FLAG = "--hooklog-update"
_REPORT_LINES = 40
_fail = partial(pytest.fail, pytrace=False)


def pytest_addoption(parser: "pytest.Parser") -> None:
    parser.getgroup("hooklog").addoption(
        _FLAG, action="store_true", help="rewrite the baselines of `hooklog_baseline`"
    )


@pytest.fixture
def hooklog_baseline(
    request: "pytest.FixtureRequest", tmp_path_factory: "pytest.TempPathFactory"
) -> Callable[..., AbstractContextManager["RunRecorder"]]:
    """Record a run, and fail the test unless it matches a stored one.

    Use it as `with hooklog_baseline(path=None, **options) as recorder:`. `path` is the baseline's
    folder, relative to the test's file, and the options are those of `compare_runs`.
    `pytest --hooklog-update` writes the baselines.
    """
    from hooklog.runs import RunRecorder, compare_runs

    used: set[Path] = set()

    @contextmanager
    def record(path: str | Path | None = None, **options: Any) -> Iterator[RunRecorder]:
        __tracebackhide__ = True
        baseline = request.path.parent / (path or _default_path(request))
        if baseline in used:
            _fail(f"This test has used {baseline} already. Give each of its runs a `path`.")
        used.add(baseline)
        update = request.config.getoption(_FLAG)
        if not update and not baseline.exists():
            _fail(f"The baseline {baseline} is missing. Write it with `pytest {_FLAG}`.")
        run = tmp_path_factory.mktemp("hooklog") / "run"
        with RunRecorder(run, ranks=1) as recorder:
            yield recorder
        # A new baseline must at least pass against itself, which an empty run does not.
        reference = run if update else baseline
        result = compare_runs(reference, run, **options)
        if not result.ok:
            page = run.with_name("diff.html")
            page.write_text(result.html(), encoding="utf-8")
            lines = str(result).splitlines()
            if len(lines) > _REPORT_LINES:
                lines[_REPORT_LINES:] = ["  ..."]
            fix = f"If the change is intended, run `pytest {_FLAG}`."
            last = "The baseline was not written." if update else f"A is the baseline. {fix}"
            _fail("\n".join([*lines, "", f"Curves: {page}", last]))
        if update:
            # The recorder removes an old run's files, and nothing else that is in the folder.
            RunRecorder(baseline, overwrite=True, ranks=1).close()
            shutil.copytree(run, baseline, dirs_exist_ok=True)

    return record


def _default_path(request: "pytest.FixtureRequest") -> Path:
    """baselines/FILE/TEST. A name that is not safe on every file system gets a checksum."""
    chain = request.node.listchain()
    name = ".".join(node.name for node in chain if isinstance(node, pytest.Class | pytest.Function))
    safe = re.sub(r"[^a-z0-9_.-]+", "-", name.lower())[:80].strip(".-")
    if safe != name:
        safe += f"-{zlib.crc32(name.encode(errors='replace')):08x}"
    return Path("baselines", request.path.stem, safe)
