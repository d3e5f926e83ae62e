"""Makes seeded random changes in each folder under the one given, and prints all that it sees."""

import errno
import os
import random
import shutil
import sys
from pathlib import Path


def in_folder(path, function):
    folder = os.open(os.path.dirname(path) or ".", os.O_RDONLY)
    try:
        return function(os.path.basename(path), dir_fd=folder)
    finally:
        os.close(folder)


def put(path, mode):
    with open(path, mode) as file:
        return file.write(mode), os.path.basename(file.name)


def chmod_open_file(path):
    with open(path) as file:
        os.fchmod(file.fileno(), os.fstat(file.fileno()).st_mode)


def visit(path):
    home = os.getcwd()
    os.chdir(path)
    try:
        return put("b", "a"), sorted(os.listdir())
    finally:
        os.chdir(home)


def view(folder):
    for entry in sorted(os.scandir(folder), key=lambda it: it.name):
        if entry.is_symlink():
            yield entry.path, os.path.basename(os.readlink(entry)), os.path.isfile(entry)
        elif entry.is_dir():
            yield entry.path, list(view(entry.path))
        else:
            yield entry.path, Path(entry).read_text(), entry.stat().st_mode


CHANGES = {
    "write": lambda a, b: put(a, "w"),
    "append": lambda a, b: put(os.fsencode(a), "a") and None,
    "update": lambda a, b: put(Path(a), "r+"),
    "create": lambda a, b: put(a, "x"),
    "read": lambda a, b: Path(a).read_text(),
    "touch": lambda a, b: Path(a).touch(),
    "truncate": lambda a, b: os.truncate(a, 2),
    "chmod": lambda a, b: os.path.isfile(a) and os.chmod(a, 0o600),
    "fchmod": lambda a, b: chmod_open_file(a),
    "remove": lambda a, b: os.remove(a),
    "unlinkat": lambda a, b: in_folder(a, os.unlink),
    "mkdirat": lambda a, b: in_folder(a, os.mkdir),
    "makedirs": lambda a, b: Path(a).mkdir(parents=True, exist_ok=True),
    "rmdir": lambda a, b: os.rmdir(a),
    "rmtree": lambda a, b: shutil.rmtree(a),
    "rename": lambda a, b: os.rename(a, b),
    "replace": lambda a, b: Path(a).replace(b) and None,
    "copy": lambda a, b: shutil.copy2(a, b) and None,
    "symlink": lambda a, b: os.symlink(os.path.abspath(a), b),
    "link": lambda a, b: os.path.islink(a) or os.path.isdir(a) or os.link(a, b),
    "glob": lambda a, b: sorted(it.name for it in Path(a).glob("*")),
    "realpath": lambda a, b: os.path.relpath(os.path.realpath(a)),
    "chdir": lambda a, b: visit(a),
}

for folder in sorted(Path(sys.argv[1]).resolve().iterdir()):
    os.chdir(folder)
    chance = random.Random(folder.name)
    for _ in range(40):
        name = chance.choice(list(CHANGES))
        paths = ["/".join(chance.choices("abcl", k=chance.choice([1, 1, 2, 2, 3]))) for _ in "ab"]
        given = [chance.choice(["", "./", f"{folder}/", f"../{folder.name}/"]) + it for it in paths]
        try:
            outcome = CHANGES[name](*given)
        except OSError as error:
            # Where two things are wrong with two paths, either may be named.
            outcome = name in ("rename", "replace", "link") or errno.errorcode.get(error.errno)
        print("seen", folder.name, name, paths, outcome)
    print("seen", list(view(".")))
