"""Runs the code blocks of one Markdown page, in order, in the current folder.

python            runs, in a name space that the page's blocks share
python raises     must raise; the error counts as its output
text              the output of the block before it, in which `...` matches anything
LANG file=NAME    is written to NAME, for later blocks to use
console           each `$ command` runs, and must print what follows it
sh                `make` and `pip install` lines, which test_commands_slow.py covers
"""

import contextlib
import doctest
import io
import re
import subprocess
import sys
import types
from pathlib import Path

FENCE = re.compile(r"^```(\w*) ?(.*)\n((?:.*\n)*?)```$", re.MULTILINE)


def expect(wanted, got):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    if not doctest.OutputChecker().check_output(wanted, got, flags):
        raise AssertionError(f"The page shows:\n{wanted}\nThe code printed:\n{got}")


def run_python(code, module, raises):
    # From a real file, since the checker and warnings look for the source.
    path = Path(f"block_{len(list(Path().glob('block_*.py')))}.py").absolute()
    path.write_text(code, encoding="utf-8")
    module.__file__ = str(path)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            exec(compile(code, path, "exec"), vars(module))
        except Exception as error:
            if not raises:
                raise
            print(f"{type(error).__name__}: {error}")
        else:
            assert not raises, f"This block should raise:\n{code}"
    return output.getvalue()


def run_console(session):
    for command, wanted in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE):
        done = subprocess.run(
            command, shell=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        assert "Traceback" not in done.stdout, done.stdout
        assert done.returncode in (0, 1, 2), done.stdout
        expect(wanted, done.stdout)


def run_page(page):
    module = sys.modules["page"] = types.ModuleType("page")
    sys.path.insert(0, str(Path.cwd()))
    output = None
    for language, note, body in FENCE.findall(page.read_text(encoding="utf-8")):
        if note.startswith("file="):
            path = Path(note.removeprefix("file="))
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(body, encoding="utf-8")
        elif language == "python":
            output = run_python(body, module, raises=note == "raises")
        elif language == "text" and output is not None:
            expect(body, output)
            output = None
        elif language == "console":
            run_console(body)
        elif language != "sh":
            raise AssertionError(f"Nothing runs this `{language}` block:\n{body}")


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
