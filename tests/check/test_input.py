"""Files as people save them, and files that are broken."""

import contextlib
import json
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hooklog import HookLogError
from hooklog._check.report import FORMATS
from hooklog._check.source import MAX_CODE_BYTES
from tests.check.harness import FAULT, HEAD, found, reports
from tests.check.snippets import SNIPPETS


def notebook(*cells):
    cells = [{"cell_type": "code", "source": text.splitlines(True)} for text in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "# Hi"}, *cells]})


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf#\n" + FAULT.encode(),
        b"# coding: latin-1\n" + FAULT.replace("x", "é").encode("latin-1"),
        f"#\n{FAULT}".replace("\n", "\r\n").encode(),
        f"#\n{FAULT}".replace("\n", "\r").encode(),
        f"#\n{FAULT}".replace("    ", "\t").encode(),
        f"'\\d \x0c \u2028'\n{FAULT}".encode(),
    ],
    ids=["mark", "coding", "crlf", "cr", "tabs", "odd characters"],
)
@pytest.mark.filterwarnings("error")
def test_source_is_read_as_python_reads_it(data, tmp_path):
    (report,) = reports(tmp_path, {"net.py": data})
    assert (report.code, report.place.line) == ("HL001", 5)
    assert report.place.text.strip().startswith("self.log(")


def test_the_column_counts_characters(tmp_path):
    (report,) = reports(tmp_path, {"net.py": FAULT.replace("self.log", "é = self.log")})
    assert report.place.column == 13


def test_a_notebook_is_checked_past_its_magics(tmp_path):
    book = notebook(
        "%%bash\nif [ x ]; then (",
        "!echo it's \\\n  fine\n%load_ext x\n% cd y\npip install y\nz = !ls\nlen?\n" + HEAD,
        "x = (7\n  % 2)\nif x:\n    !ls\nawait x",
        "%%time\n" + FAULT.removeprefix(HEAD),
    )
    (report,) = reports(tmp_path, {"a.ipynb": book})
    assert (report.code, report.place.cell, report.place.line) == ("HL001", 5, 4)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("bad.py", FAULT + "def ("),
        ("bad.py", FAULT.encode() + b"\0"),
        ("bad.py", FAULT.encode() + b"# \xff"),
        ("bad.py", "# coding: rot13\n" + FAULT),
        ("bad.py", FAULT.encode("utf-16")),
        ("bad.py", FAULT + "#" * MAX_CODE_BYTES),
        ("bad.py", FAULT + "x = " + "(" * 500 + ")" * 500),
        ("bad.py", "x = " + "1 + " * 2000 + "1\n" + FAULT.replace("L.L", "x.L")),
        ("bad.py", FAULT + "        x = " + "1 + " * 100_000 + "1"),
        ("bad.ipynb", notebook(FAULT)[:-9]),
        ("bad.ipynb", notebook(FAULT, "def (")),
        ("bad.ipynb", "[" * 100_000),
        ("bad.ipynb", '{"cells": [{"cell_type": "code", "source": 1}]}'),
    ],
    ids=lambda value: value if len(value) < 10 else "",
)
def test_a_broken_file_is_reported_and_the_others_are_checked(name, data, tmp_path):
    said = found(tmp_path, {name: data, "good.py": FAULT})
    assert [(path, code) for path, _, code in said] == [(name, "HL000"), ("good.py", "HL001")]


def test_a_broken_file_counts_only_if_it_is_needed_or_named(tmp_path):
    files = {"old.py": "print 'hi'", "base.py": "class Base(:"}
    files["net.py"] = FAULT.replace(HEAD, "from base import L\n")
    assert found(tmp_path, files) == [("base.py", 1, "HL000")]
    assert found(tmp_path, files, "old.py") == [("old.py", 1, "HL000")]


def test_circles_and_explosions_of_code_end(tmp_path):
    fan = "".join(f"    def f{n}(self): self.f{n + 1}(); self.f{n + 1}()\n" for n in range(30))
    loops = "".join(f" for x{n} in range_" for n in range(8))
    files = {
        "a.py": "from b import B, C\nclass A(B, C):\n    def f(self): self.log('x', 1)",
        "b.py": "from a import A, C\nfrom b import *\nclass B(A): ...",
        "net.py": FAULT
        + "        self.on_train_end(); self.f0()\n"
        + "        range_ = (0, 1, 2, 3, 4, 5, 6, 7, 8, 9)\n"
        + f"        {'[' * 8}0{loops.replace('range_', 'range_]')}\n"
        + fan
        + "    def f30(self): self.f0(); self.on_train_end()",
    }
    assert found(tmp_path, files) == [("net.py", 4, "HL001")]


def test_links_that_loop_and_pipes_are_passed_over(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "self.py").symlink_to("self.py")
    (tmp_path / "again.py").symlink_to("net.py")
    os.mkfifo(tmp_path / "pipe.py")
    assert found(tmp_path, {"net.py": FAULT}) == [("net.py", 4, "HL001")]
    assert found(tmp_path, {"setup.cfg": ""}, "again.py") == [("again.py", 4, "HL001")]


def test_environments_and_what_git_ignores_are_skipped(tmp_path):
    skipped = ["env/lib/a.py", "conda/a.py", "pkg/out/a.py", "pkg/gen_a.py", "pkg/local.py"]
    files = dict.fromkeys([*skipped, "pkg/gen_kept.py"], FAULT)
    files |= {"env/pyvenv.cfg": "", "conda/conda-meta/history": "", ".git/info/exclude": "local.py"}
    files |= {".gitignore": "out/\ngen_*\n!\n", "pkg/.gitignore": "!gen_kept.py\r\n"}
    assert found(tmp_path, files) == found(tmp_path, {}, "pkg") == [("pkg/gen_kept.py", 4, "HL001")]
    assert found(tmp_path, {}, "pkg/out") == [("pkg/out/a.py", 4, "HL001")]


LINES = sorted({line for code in SNIPPETS.values() for line in code.split("\n")})


@st.composite
def damaged(draw):
    lines = draw(st.sampled_from(list(SNIPPETS.values()))).split("\n")
    for _ in range(draw(st.integers(1, 3))):
        at = draw(st.integers(17, len(lines) - 1))
        indent = lines[at][: len(lines[at]) - len(lines[at].lstrip())]
        lines[at:at] = [indent + draw(st.sampled_from(LINES)).strip()]
    return "\n".join(lines)


@settings(max_examples=40)
@given(
    st.sampled_from(
        ["a.py", "a.ipynb", "a.yaml", "requirements.txt", ".gitignore", "hooklog.toml"]
    ),
    st.binary() | st.text().map(notebook) | damaged(),
    damaged(),
)
def test_any_bytes_give_a_result_or_a_typed_error(name, content, code):
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(HookLogError):
        said = reports(Path(folder), {name: content, "b.py": code}, ".", name)
        assert len(json.loads(FORMATS["json"](said))) == len(said)
        assert all(form(said).replace("\n", "").isprintable() for form in FORMATS.values())
