"""A test is some files, with a comment such as `# HL001` on each line that must be reported."""

import re
import textwrap

from hooklog._check.policy import Options
from hooklog._check.run import check
from hooklog._cli.config import find_config

HEAD = "import lightning as L\n"
FAULT = f"""{HEAD}class Net(L.LightningModule):
    def on_train_end(self):
        self.log('x', 1)
"""


def write(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        data = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        path.write_bytes(data)


def result(folder, files, *paths, **options):
    # Many examples leave out the hooks' arguments, which only the tests of HL009 are about.
    options.setdefault("ignore", ["HL009"])
    write(folder, files)
    given = [str(folder / path) for path in paths or ["."]]
    return check(given, find_config, Options(**options))


def reports(folder, files, *paths, **options):
    return result(folder, files, *paths, **options).findings


def found(folder, files, *paths, **options):
    return [
        (report.place.path.removeprefix(f"{folder}/"), report.place.line, report.code)
        for report in reports(folder, files, *paths, **options)
    ]


def skipped(folder, files, *paths, **options):
    """What was skipped on each line, with the reason."""
    skips = result(folder, files, *paths, **options).skips
    return [(skip.what, skip.place.line, skip.reason) for skip in skips]


def marked(files):
    return [
        (name, number, code)
        for name, text in sorted(files.items())
        for number, line in enumerate(text.split("\n"), 1)
        for code in re.findall(r"# (HL\d+)", line)
    ]


def assert_as_marked(folder, files, *paths, **options):
    if isinstance(files, str):
        files = {"net.py": HEAD + textwrap.dedent(files)}
    said = found(folder, files, *paths, **options)
    assert said == marked(files), said
