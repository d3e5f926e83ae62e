"""Runs the checker on released packages: as they are, with faulty calls planted in them, and with
their monitors misspelt.

    python benchmarks/check_corpus.py FOLDER [--held-out] [REQUIREMENT...]

The packages are downloaded to FOLDER, which belongs outside the repository, and only parsed.
--held-out takes packages that the checker was not developed against, and plants no calls.
"""

import ast
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import textwrap
import zipfile
from collections import Counter
from pathlib import Path

CORPUS = """
anomalib==2.7.0 boltz==2.2.1 deepforest==2.1.0 kraken==7.1.1 lightly==1.6.0 lightning-bolts==0.7.0
lightning-pose==2.4.3 matgl==4.1.2 pyannote-audio==4.0.7 pytorch-forecasting==1.8.0
rectools==0.19.0 replay-rec==0.22.0 rl4co==0.7.0 scvi-tools==1.5.1 terratorch==1.2.13
torchgeo==0.10.1 unbabel-comet==2.2.7
"""
HELD_OUT = """
chebai==1.4.0 chemprop==2.3.1 deeptab==2.1.0 kaiko-eva==0.4.5 lightning-uq-box==0.4.0
mattergen==1.0.3 mfai==9.0.1 mmlearn==0.1.0 nequip==0.19.1 neuralforecast==3.3.0 pytorch-ie==0.33.0
pytorch-tabular==1.2.0 scprint==2.3.8 sleap-nn==0.3.5 solo-learn==1.0.2 torch-uncertainty==0.13.0
viscy==0.4.1 yoyodyne==0.5.27
"""

# Methods to add to a class. The line that is marked must be reported, with that code.
DIRECT = """
def on_train_end(self{args}):
    self.log("planted", 1.0)  # PLANTED HL001

def on_test_end(self{args}):
    {module}.log_dict({{"planted": 1.0}})  # PLANTED HL001

def on_validation_epoch_end(self{args}):
    {module}.log("planted", 1.0, on_step=True)  # PLANTED HL002

def on_after_backward(self{args}):
    self.log("planted", 1.0, on_step=False)  # PLANTED HL003

def on_val_epoch_start(self{args}):  # PLANTED HL004
    pass

def on_train_epoch_start(self{args}):
    self.log("planted", 1.0, prog_bar=True)
    self.log("planted", 2.0)  # PLANTED HL005

def on_test_epoch_start(self{args}):
    if {module}.trainer.is_global_zero:
        self.log("planted", 1.0, sync_dist=True)  # PLANTED HL008
"""
THROUGH_HELPERS = """
def on_validation_end(self{args}):
    self.planted_outer_{n}({module}, "val")

def planted_outer_{n}(self, module, stage):
    self.planted_inner_{n}(module, f"{{stage}}/score")

def planted_inner_{n}(self, module, key):
    module.log(key, 1.0)  # PLANTED HL001

def on_train_epoch_end(self{args}):
    self.planted_levels_{n}(on_step=True)

def planted_levels_{n}(self, **options):
    self.log("planted", 1.0, **options)  # PLANTED HL002

def on_predict_start(self{args}):
    def report(module):
        module.log("planted", 1.0)  # PLANTED HL001
    report({module})

def on_fit_end(self{args}):
    for key in self.planted_keys:
        if self.planted_flag:
            self.planted_report_{n}(self.log, key)

@staticmethod
def planted_report_{n}(write, key):
    write(key, 1.0)  # PLANTED HL001
"""

# A monitor's key as a literal, in Python or YAML. Found by text, so as not to rely on the checker.
MONITOR = re.compile(
    r"""^[^#\n]*?(?:\bmonitor["']?(?:: *str)? *[=:] *|EarlyStopping\()["']([^"'{}\n]+)["']""",
    re.MULTILINE,
)
YAML_MONITOR = re.compile(
    r"""^[ -]*monitor: *["']?(?!null|None|[Tt]rue|[Ff]alse)(\w[\w/@.-]*)""", re.M
)


def fetch(folder, requirements=()):
    """Fills an empty `folder` with one unpacked wheel for each requirement."""
    if not folder.exists() or not any(folder.iterdir()):
        with tempfile.TemporaryDirectory() as wheels:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            only = ["--dest", wheels, "--only-binary", ":all:", "--ignore-requires-python"]
            subprocess.run([*pip, *only, *(requirements or CORPUS.split())], check=True)
            for wheel in Path(wheels).iterdir():
                zipfile.ZipFile(wheel).extractall(folder / wheel.name.partition("-")[0])
    return folder


def findings(folder):
    command = [sys.executable, "-m", "hooklog", "check", "--format", "json"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return json.loads(done.stdout or sys.exit(done.stderr))


def lightning_classes(package):
    """Each (file, class, kind). Found by names alone, so as not to rely on the checker."""
    classes = []
    for path in sorted(package.rglob("*.py")):
        text = path.read_text(encoding="utf-8")
        try:
            nodes = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ClassDef)]
        except SyntaxError:
            continue
        for node in nodes:
            bases = {ast.unparse(base).partition("[")[0].rpartition(".")[2] for base in node.bases}
            classes.append((path, node, bases - (set() if "lightning" in text else {"Callback"})))
    defined = Counter(node.name for _, node, _ in classes)
    kinds = {"LightningModule": "module", "Callback": "callback", "ModelCheckpoint": "callback"}
    found = {}
    while new := [item for item in classes if item[1] not in found and item[2] & kinds.keys()]:
        for path, node, bases in new:
            kind = kinds[min(bases & kinds.keys())]
            found[node] = path, node, kind
            if defined[node.name] == 1:
                kinds.setdefault(node.name, kind)
    return list(found.values())


def copy_with(folder, texts, copy):
    """Writes what the checker reads of `folder` to `copy`, with `texts` in place of some files."""
    for path in folder.rglob("*"):
        if path.suffix in (".py", ".yaml", ".yml") or path.name == "METADATA":
            target = copy / path.relative_to(folder)
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(texts[path].encode() if path in texts else path.read_bytes())


def plant(folder, classes, methods, copy):
    """Writes `folder` to `copy`, with `methods` added to each class. Returns the faults."""
    texts = {}
    for n, (path, node, kind) in enumerate(sorted(classes, key=lambda c: -c[1].end_lineno)):
        lines = texts.setdefault(path, path.read_text(encoding="utf-8").split("\n"))
        indent = lines[node.body[0].lineno - 1][: node.body[0].col_offset]
        args, module = (", trainer, pl_module", "pl_module") if kind == "callback" else ("", "self")
        if not indent.strip():
            added = textwrap.indent(methods.format(args=args, module=module, n=n), indent)
            lines[node.end_lineno - 1] += "\n" + added
    copy_with(folder, {path: "\n".join(lines) for path, lines in texts.items()}, copy)
    return {
        (str(path.relative_to(folder)), number, line[-5:])
        for path, lines in texts.items()
        for number, line in enumerate("\n".join(lines).split("\n"), 1)
        if "# PLANTED" in line
    }


def one_letter(key, chance):
    """Drops, doubles, swaps or replaces one letter of one word."""
    word = chance.choice(list(re.finditer("[A-Za-z]{2,}", key)) or [re.match(".+", key)])
    at = chance.randrange(word.start(), word.end() - 1)
    a, b = key[at : at + 2]
    wrong = chance.choice([a, a + b + b, b + a, a + "x"])
    return key[:at] + (wrong if wrong != a + b else a) + key[at + 2 :]


def other_separator(key, chance):
    """`val/loss` for `val_loss`, and the other way round."""
    return re.sub("[_/]", lambda it: "_/"[it[0] == "_"], key, count=1)


def monitors(folder):
    """The text of each file that has monitors, with their matches outside docstrings."""
    for path in sorted(folder.rglob("*")):
        if path.suffix not in (".py", ".yaml", ".yml"):
            continue
        text = path.read_text(encoding="utf-8", errors="replace")
        found = list((MONITOR if path.suffix == ".py" else YAML_MONITOR).finditer(text))
        if found and path.suffix == ".py":
            nodes = [it for it in ast.walk(ast.parse(text)) if isinstance(it, ast.Expr)]
            prose = [it for it in nodes if isinstance(it.value, ast.Constant)]
            rows = {row for it in prose for row in range(it.lineno, it.end_lineno + 1)}
            found = [it for it in found if line_of(it) not in rows]
        yield path, text, found


def line_of(match):
    return match.string.count("\n", 0, match.start(1)) + 1


def misspell(folder, slip, copy):
    """Writes `folder` to `copy`, with each monitor misspelt. Returns (file, line, key) of each."""
    texts, planted = {}, []
    for path, text, found in monitors(folder):
        name = str(path.relative_to(folder))
        for match in reversed(found):
            key = slip(match[1], random.Random(f"{name}{match.start()}"))
            if key != match[1]:
                text = texts[path] = text[: match.start(1)] + key + text[match.end(1) :]
                planted.append((name, line_of(match), key))
    copy_with(folder, texts, copy)
    return planted


def report_monitors(folder, slip):
    with tempfile.TemporaryDirectory() as copy:
        planted = misspell(folder, slip, Path(copy))
        said = [it for it in findings(copy) if it["code"] == "HL006"]
    total, found = Counter(), Counter()
    for path, line, key in planted:
        package = path.partition("/")[0]
        total[package] += 1
        # A call is reported at its first line.
        near = [it for it in said if it["path"] == path and 0 <= line - it["line"] < 20]
        found[package] += any(f"`{key}`" in it["message"] for it in near)
    print(*(f"{name} {found[name]}/{count}" for name, count in total.items()), sep=", ")
    mean = statistics.mean(found[name] / count for name, count in total.items())
    print(
        f"Found {found.total()} of {total.total()} misspelt monitors ({slip.__name__}); "
        f"mean over {len(total)} packages {mean:.0%}"
    )


def report_calls(folder):
    classes = [found for package in folder.iterdir() for found in lightning_classes(package)]
    total, missed = 0, []
    for methods in (DIRECT, THROUGH_HELPERS):
        with tempfile.TemporaryDirectory() as copy:
            planted = plant(folder, classes, methods, Path(copy))
            missed += planted - {(f["path"], f["line"], f["code"]) for f in findings(copy)}
            total += len(planted)
    for path, count in sorted(Counter(path for path, _, _ in missed).items()):
        print(f"Missed {count} in {path}:", *sorted({c for p, _, c in missed if p == path}))
    print(f"Found {total - len(missed)} of {total} faults planted in {len(classes)} classes")


def main(folder, *arguments):
    held_out = "--held-out" in arguments
    requirements = [it for it in arguments if it != "--held-out"] or HELD_OUT.split() * held_out
    folder = fetch(Path(folder).absolute(), requirements)
    reports = findings(folder)
    for report in reports:
        print("{path}:{line}: {code} {message}".format(**report))
    print(f"Reports on the packages as released: {len(reports)}")
    if not held_out:
        report_calls(folder)
    for slip in (one_letter, other_separator):
        report_monitors(folder, slip)


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 1 else sys.exit(__doc__)
