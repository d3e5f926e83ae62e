"""Whoever writes, the files stay as they were, and the script sees what it would really see."""

import subprocess
import sys

import pytest

from hooklog._dry_run.warden import CAN_FORBID_WRITES
from tests.dry_run.kit import HERE, dry_run, files, give_up_privileges, lose_landlock, write


def run(folder, code, **options):
    """Dry-run `code`, which has to succeed and to change nothing."""
    (folder / "script.py").write_text(f"{code}\nprint('came to the end')")
    result = dry_run(folder, "script.py", **options)
    assert "came to the end" in result.errors, result.errors
    assert result.changed == []
    return result


def test_random_changes_look_as_they_really_would_and_change_nothing(tmp_path):
    for side in ("real", "dry"):
        for seed in range(100):
            folder = tmp_path / side / str(seed)
            write(folder, {name: name for name in ("a/a/a", "a/a/b", "a/b", "b", "c/c")})
            (folder / "c" / "a").mkdir()
            (folder / "l").symlink_to("a/a")
            (folder / "a" / "l").symlink_to(folder / "b")
    script = HERE / "scripts" / "random_changes.py"
    real = subprocess.check_output(
        [sys.executable, script, tmp_path / "real"], text=True, preexec_fn=give_up_privileges
    )
    result = dry_run(tmp_path, str(script), "dry")
    assert [it for it in result.errors.splitlines() if it.startswith("seen")] == real.splitlines()
    assert result.changed == []


def test_a_folder_outside_the_project_is_kept_too(tmp_path):
    write(tmp_path, {"scratch/run/best.pt": "a week's work", "project/data.txt": ""})
    (tmp_path / "project" / "out").symlink_to(tmp_path / "scratch")
    before = files(tmp_path / "scratch")
    code = f"""
import os, pathlib
scratch = pathlib.Path({str(tmp_path / "scratch")!r})
os.rename("out/run", "out/old")
(scratch / "old/best.pt").write_text("new")
assert open("out/old/best.pt").read() == "new" and os.listdir(scratch) == ["old"]
os.makedirs("out/run/deep")
os.chdir("out/run/deep")
assert pathlib.Path.cwd() == scratch / "run/deep" and os.path.exists("../../old/best.pt")
"""
    run(tmp_path / "project", code)
    assert files(tmp_path / "scratch") == before


def test_processes_share_what_they_write(tmp_path):
    write(tmp_path, {"log.txt": "old\n"})
    code = """
import os, subprocess, sys
os.mkdir("new")
append = "open('../log.txt', 'a').write('new\\\\n')"
ranks = [subprocess.Popen([sys.executable, "-c", append], cwd="new") for _ in range(3)]
assert [rank.wait() for rank in ranks] == [0, 0, 0]
assert open("log.txt").read().split() == ["old", "new", "new", "new"]
"""
    run(tmp_path, code)


@pytest.mark.parametrize("name", ['"runs.db"', '"file:runs.db?mode=rw", uri=True'])
def test_sqlite_sees_its_last_changes_and_keeps_the_new_ones_apart(name, tmp_path):
    killed = (
        "import os, sqlite3; db = sqlite3.connect('runs.db', isolation_level=None);"
        "db.executescript('pragma journal_mode=wal; create table t(x); insert into t values (1)');"
        "os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", killed], cwd=tmp_path, check=True)
    code = f"""
import sqlite3
with sqlite3.connect({name}) as db:
    db.execute("insert into t values (2)")
assert sqlite3.connect("runs.db").execute("select sum(x) from t").fetchone() == (3,)
sqlite3.connect(":memory:").execute("create table t(x)")
"""
    run(tmp_path, code)


def test_a_write_that_would_really_fail_is_refused(tmp_path):
    write(tmp_path, {"locked/old.txt": ""})
    (tmp_path / "locked" / "old.txt").chmod(0o444)
    (tmp_path / "locked").chmod(0o555)
    code = """
import unittest
for path in ("locked/new.txt", "locked/old.txt"):
    with unittest.TestCase().assertRaisesRegex(PermissionError, f": '{path}'"):
        open(path, "w")
"""
    run(tmp_path, code, prepare=lose_landlock)


def test_without_landlock_the_script_does_not_start_unless_that_is_allowed(tmp_path):
    write(tmp_path, {"best.pt": "a week's work", "script.py": "import os; os.system('rm best.pt')"})
    command = [sys.executable, "-m", "hooklog", "dry-run", "script.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, preexec_fn=lose_landlock)
    assert done.returncode == 2 and b"--allow-unguarded" in done.stderr
    assert (tmp_path / "best.pt").exists()


def test_a_folder_that_another_process_replaces_is_looked_up_anew(tmp_path):
    write(tmp_path, {"runs/1/log.txt": "one", "runs/2/log.txt": "two"})
    (tmp_path / "latest").symlink_to("runs/1")
    code = """
import os
assert open("latest/log.txt").read() == "one"
if os.fork() == 0:
    os.symlink("runs/2", "next")
    os.replace("next", "latest")
    os._exit(0)
os.wait()
assert open("latest/log.txt").read() == "two"
"""
    run(tmp_path, code)


def test_children_stay_in_the_dry_run_when_the_script_sets_their_python_path(tmp_path):
    write(tmp_path, {"log.txt": "old", "lib/rank.py": "open('log.txt', 'a').write(' new')"})
    code = """
import os, subprocess, sys
subprocess.run([sys.executable, "-m", "rank"], env={**os.environ, "PYTHONPATH": "lib"})
os.environ["PYTHONPATH"] = "lib"
os.spawnv(os.P_WAIT, sys.executable, [sys.executable, "-m", "rank"])
del os.environ["PYTHONPATH"]
subprocess.run([sys.executable, "lib/rank.py"])
assert open("log.txt").read() == "old new new new"
"""
    run(tmp_path, code, prepare=lose_landlock)


def test_git_finds_its_repository_from_a_new_folder(tmp_path):
    write(tmp_path, {"outputs/old/log.txt": ""})
    subprocess.run(["git", "init", "--quiet"], cwd=tmp_path, check=True)
    code = """
import os, subprocess
project = os.getcwd()
os.makedirs("outputs/new/job")
os.chdir("outputs/new/job")
assert subprocess.getoutput("git rev-parse --show-toplevel") == project
assert b"script.py" in subprocess.check_output(["git", "status"])
subprocess.run(["git", "clean", "-fd"])
subprocess.run("git status; git clean -fd", shell=True)
"""
    run(tmp_path, code, prepare=lose_landlock)


@pytest.mark.skipif(not CAN_FORBID_WRITES, reason="this kernel has no Landlock")
def test_the_kernel_refuses_the_writes_that_are_not_redirected(tmp_path):
    write(tmp_path, {"out/best.pt": "a week's work"})
    code = """
import io, os, posix, unittest
for command in ("rm -r out", "echo > out/best.pt", "mv out old", "touch new"):
    assert os.system(command) != 0
assert os.system("cat out/best.pt > /dev/null && echo > $TMPDIR/scratch") == 0
unittest.TestCase().assertRaises(PermissionError, io.FileIO, "out/best.pt", "w")
unittest.TestCase().assertRaises(PermissionError, posix.unlink, "out/best.pt")
unittest.TestCase().assertRaises(PermissionError, posix.truncate, "out/best.pt", 0)
"""
    run(tmp_path, code)


def test_code_that_the_script_has_fetched_can_be_imported(tmp_path):
    write(tmp_path, {"package/__init__.py": "", "package/old.py": ""})
    code = """
import os, pathlib, runpy, sys, importlib.machinery
os.makedirs("hub/models")
pathlib.Path("hub/models/net.py").write_text("WIDTH = 8")
pathlib.Path("hub/hubconf.py").write_text("from models.net import WIDTH")
sys.path.insert(0, "hub")
names = {}
exec(importlib.machinery.SourceFileLoader("hubconf", "hub/hubconf.py").get_code("hubconf"), names)
assert names["WIDTH"] == 8

pathlib.Path("package/new.py").write_text("from package.old import __file__ as OLD")
from package.new import OLD
assert OLD == os.path.abspath("package/old.py") == runpy.run_path("package/new.py")["OLD"]
"""
    run(tmp_path, code)


def test_devices_pipes_and_temporary_files_work(tmp_path):
    code = """
import multiprocessing, os, pickle, tempfile
open(os.devnull, "w").write("x")
open("/dev/stdout", "w").write("x")
with tempfile.TemporaryDirectory(dir=".") as folder, tempfile.TemporaryFile(dir=folder) as file:
    file.write(b"x")
with multiprocessing.get_context("fork").Manager() as manager:
    assert manager.list([1])[0] == 1
assert pickle.loads(pickle.dumps([os.remove, open])) == [os.remove, open]
"""
    run(tmp_path, code)


def test_the_temporary_folder_shows_the_users_and_goes_and_takes_nothing_along(tmp_path_factory):
    project, scratch = tmp_path_factory.mktemp("project"), tmp_path_factory.mktemp("scratch")
    write(project, {"out/best.pt": "a week's work"})
    write(scratch, {"data/rows.txt": "old"})
    before = files(scratch)
    code = """
import os, shutil
os.chmod("out", 0o500)
data = os.path.expandvars("$TMPDIR/data")
open(f"{data}/rows.txt", "a").write(" new")
assert open(f"{data}/rows.txt").read() == "old new"
shutil.rmtree(data)
"""
    run(project, code, TMPDIR=str(scratch))
    assert files(scratch) == before
