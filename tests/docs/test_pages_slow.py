import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.docs.run_page import FENCE
from tests.docs.tables import PAGES, ROOT

HERE = Path(__file__).parent
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
NEEDS_TORCH = re.compile(
    r"^(from|import) (torch|lightning|keras|ignite|transformers|accelerate|mmengine)\b", re.M
)


@pytest.fixture(scope="module")
def fork_server():
    with subprocess.Popen(
        [sys.executable, HERE / "fork_server.py"],
        env={**os.environ, "PATH": PATH},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        yield server


def blocks(page):
    return FENCE.findall(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "page", list(filter(blocks, PAGES)), ids=lambda page: str(page.relative_to(ROOT))
)
def test_every_code_block_runs(page, tmp_path, request):
    folder, log = tmp_path / "work", tmp_path / "log"
    folder.mkdir()
    runs_here = [body for kind, note, body in blocks(page) if kind == "python" and "=" not in note]
    if any(NEEDS_TORCH.search(body) for body in runs_here):
        server = request.getfixturevalue("fork_server")
        print(json.dumps([str(page), str(folder), str(log)]), file=server.stdin, flush=True)
        status = int(server.stdout.readline())
    else:  # these have to work in a program that has not imported torch
        with log.open("w") as output:
            status = subprocess.call(
                [sys.executable, HERE / "run_page.py", page],
                cwd=folder,
                env={**os.environ, "PATH": PATH},
                stdout=output,
                stderr=output,
            )
    assert status == 0, log.read_text(errors="replace")
