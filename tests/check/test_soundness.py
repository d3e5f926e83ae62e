"""Random methods, run by Python and read by the checker: it foresees each key that they log."""

import contextlib
import itertools
import random

from tests.check.harness import reports

NET = """class Net(Base):
    def pick(self, key, flag):
        if flag: return key + "p"
        if key == "a": return "q"
        return key
    def fill(self, found): found["filled"] = 1
    def write(self, key="w", **more): self.log(key, 1); self.log_dict(more)
    def training_step(self, x, y):
        a, b, d, e, add, names = "a", "b", {"k": 1}, {}, dict, ["n"]
"""
SIMPLE = [
    *("a = b", 'a = "c"', 'b = a + "s"', 'b += "t"', "a, b = b, a", 'a = f"{a}/{b}"'),
    *("a = self.pick(b, x)", "b = self.pick(a, False)", "a = a if y else b", 'a = x and "z" or b'),
    *("d[a] = 1", "e[b] = 2", "d.update(e)", "d.update(u=1)", "d.pop('k', 0)", "d = {**e, b: 1}"),
    *("e = d", "e = dict(d)", "d |= {a: 1}", "self.fill(d)", "d.setdefault(b, 1)", "d.clear()"),
    *("d = {b + k: v for k, v in e.items()}", "e = {k: 1 for k in names if y}"),
    *("names.append(a)", "names = [a, b]", "names += [b]", "a = names[-1]", "names[0] = b"),
    *("self.log(a, 1)", "self.log(b, 1)", "self.log_dict(d)", "self.log_dict(e)"),
    *("self.write()", "self.write(b, **e)", "[self.log(a, 1) for a in names]"),
    *("for it in (d, e): it[a] = 1", "add = lambda: d.update(v=1)", "add()", "(a := b + 'w')"),
    *("if x: return", "if a == 'a': return", "if y: raise KeyError"),
]
IN_LOOPS = ["if x: break", "if y: continue", "if a == 'a': continue"]
BLOCKS = [
    *(["if x:"], ["if y:", "else:"], ["if a == 'a':", "elif x:", "else:"], ["if 'k' in d:"]),
    *(["try:", "except KeyError:"], ["try:", "finally:"], ["if d:", "else:"]),
    *(["for a in tuple(names):"], ["for b in ('f', 'g'):"], ["for b in list(d):", "else:"]),
    ["for _ in range(x + 1):"],
]


def block(chance, depth=0, in_loop=False):
    lines = []
    for _ in range(chance.randint(1, 3 if depth else 7)):
        if depth == 2 or chance.random() < 0.7:
            lines.append(chance.choice(SIMPLE + IN_LOOPS * in_loop))
            continue
        for head in chance.choice(BLOCKS):
            inner = block(chance, depth + 1, in_loop or head.startswith("for"))
            lines += [head, *(f"    {line}" for line in inner)]
    return lines


class Base:
    def log(self, name, value):
        self.seen.add(name)

    def log_dict(self, values):
        self.seen.update(values)


def program(seed):
    """A random model, with a monitor of each key that it really logs."""
    chance = random.Random(seed)
    lines = [*block(chance), chance.choice([it for it in SIMPLE if it.startswith("self.log")])]
    code = NET + "".join(f"        {line}\n" for line in lines)
    names = {"Base": Base}
    exec(code, names)
    net = names["Net"]()
    net.seen = set()
    for x, y in itertools.product((0, 1), repeat=2):
        with contextlib.suppress(KeyError):
            net.training_step(x, y)
    head = "from lightning import LightningModule as Base, callbacks\n"
    # With the keys among the project's words, none is taken for a slip of the pen.
    words = f"WORDS = {sorted(net.seen)}\n"
    return head + code + words + "".join(f"callbacks.EarlyStopping({it!r})\n" for it in net.seen)


def test_no_key_that_a_method_logs_is_called_missing(tmp_path):
    files = {f"net{seed}.py": program(seed) for seed in range(100)}
    assert reports(tmp_path, files, select=["HL006"]) == []
