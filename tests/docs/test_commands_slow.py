"""The docs' shell blocks, and hooklog as a user installs it: alone, outside the checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from hooklog._core.rule_files.document import read_document
from tests.docs.run_page import FENCE
from tests.docs.tables import PAGES, ROOT

EXTRAS = read_document(ROOT / "pyproject.toml")["project"]["optional-dependencies"]
FEATURES = {
    **{name: f"import hooklog.adapters.{name}" for name in EXTRAS},
    "runs": "import hooklog.runs",
    "tensorboard": "from hooklog.sinks import TensorBoardSink; TensorBoardSink('logs')",
}
FAULTY = """\
import lightning as L

class Net(L.LightningModule):
    def on_train_end(self):
        self.log("best", 1.0)
"""


def run(*command, cwd, status=0):
    dropped = ("PYTHONPATH", "PYTHONDONTWRITEBYTECODE")  # compile each module once, when it is used
    env = {name: value for name, value in os.environ.items() if name not in dropped}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_each_shell_line_is_a_make_target_or_installs_extras_that_exist():
    blocks = [block for page in PAGES for block in FENCE.findall(page.read_text("utf-8"))]
    lines = [line for kind, _, body in blocks if kind == "sh" for line in body.splitlines()]
    assert lines
    for line in lines:
        program, *words = shlex.split(line, comments=True)
        if program == "make":  # a dry run: `make test` is what is running now
            run("make", "--dry-run", *words, cwd=ROOT)
        else:
            install = re.fullmatch(r"pip install \.(?:\[(.*)\])?", " ".join([program, *words]))
            assert install, line
            assert set((install[1] or "runs").split(",")) <= set(EXTRAS), line


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The bin folder of a new environment that holds hooklog with no extras.

    It comes from a git URL by way of a wheel, which tries both ways to install with one build.
    """
    folder = tmp_path_factory.mktemp("installed")
    source = folder / "source"
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        run(*git, *words, cwd=source)
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    run(*pip, "wheel", "--no-deps", f"git+{source.as_uri()}", cwd=folder)
    (wheel,) = folder.glob("*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", "env", cwd=folder)
    run(*pip, "--python", "env", "install", "--no-compile", wheel, cwd=folder)
    shutil.rmtree(source)
    return folder / "env" / "bin"


@pytest.mark.parametrize("page", ["README.md", "docs/trainer.md", "docs/logbook.md"])
def test_the_core_and_the_logbook_need_no_extra(installed, page, tmp_path):
    run(installed / "python", ROOT / "tests/docs/run_page.py", ROOT / page, cwd=tmp_path)
    assert list(tmp_path.glob("block_*.py"))


def test_the_commands_need_no_extra(installed, tmp_path):
    (tmp_path / "net.py").write_text(FAULTY)
    assert "on_train_epoch_end" in run(installed / "hooklog", "rules", cwd=tmp_path)
    assert "HL001" in run(installed / "python", "-m", "hooklog", "check", cwd=tmp_path, status=1)
    assert list(installed.parent.glob("lib/*/site-packages/hooklog/py.typed"))


def test_every_other_feature_names_its_extra(installed, tmp_path):
    for extra, code in FEATURES.items():
        assert f'".[{extra}]"' in run(installed / "python", "-c", code, cwd=tmp_path, status=1)
    assert '".[runs]"' in run(installed / "hooklog", "diff", "a", "b", cwd=tmp_path, status=2)
