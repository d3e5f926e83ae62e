"""The checker's work grows with the source, counted in the functions that it enters."""

import pytest

from hooklog._check.evaluator.tracer import Tracer
from tests.check.harness import HEAD, found, result

BASE = HEAD + "class Base(L.LightningModule):\n    def training_step(self, batch):\n        "
MODELS = "".join(
    f"class Net{n}(Base):\n    def forward(self, x): return x * {n}\n" for n in range(20)
)


@pytest.fixture
def entered(monkeypatch):
    names, run = [], Tracer._start

    def counting(tracer, function, *args):
        names.append(function.name)
        return run(tracer, function, *args)

    monkeypatch.setattr(Tracer, "_start", counting)
    return names


def helpers(depth, last):
    """Each calls the next one twice."""
    lines = [
        f"def f{n}(self, x): return self.f{n + 1}(x) + self.f{n + 1}(-x)" for n in range(depth)
    ]
    return "".join(f"\n    {line}" for line in [*lines, f"def f{depth}(self, x): {last}"]) + "\n"


def test_helpers_that_lead_to_no_key_are_not_entered(entered, tmp_path):
    code = BASE + "loss = self.f0(batch); self.log('loss', loss.mean())"
    said = result(tmp_path, {"net.py": code + helpers(25, "return self(x)") + MODELS})
    assert (said.findings, said.skips, entered) == ([], [], ["training_step"])


@pytest.mark.parametrize("last", ["return self(x) or 'key'", "self.log('x', x, on_step=False)"])
def test_a_helper_that_matters_is_entered_twice_at_most(last, entered, tmp_path):
    code = BASE + "self.log('loss', self.f0(batch))" + helpers(25, last)
    said = result(tmp_path, {"net.py": code})
    assert ([it.code for it in said.findings], said.skips) == (["HL003"] * ("log" in last), [])
    assert max(map(entered.count, entered)) <= 2


@pytest.mark.parametrize(
    "last",
    [
        "return {'a': x}",
        "return dict(a=x)",
        "return {self.key('a'): x}\n    def key(self, name): return name",
        "scores = {}; scores['a'] = x.sum(); return scores",
    ],
)
def test_keys_come_through_helpers_that_only_pass_them_on(last, tmp_path):
    code = (
        BASE
        + f"""self.log_dict(self.outer(batch), on_epoch=True)
    def outer(self, x): found = self.inner(x); return found
    def inner(self, x): {last}
L.callbacks.EarlyStopping("a")
"""
    )
    said = result(tmp_path, {"net.py": code})
    assert (said.findings, said.skips) == ([], [])


def test_subclasses_share_the_traces_that_they_do_not_change(entered, tmp_path):
    code = BASE + "self(batch); self.log('x', self.width, on_step=self.EACH_STEP, on_epoch=False)"
    code += "\n    EACH_STEP = True\n" + MODELS
    code += "".join(f"class Off{n}(Base): EACH_STEP, width = False, {n}\n" for n in range(20))
    assert found(tmp_path, {"net.py": code}) == [("net.py", 4, "HL003")]
    assert entered == ["training_step"] * 3  # for Base, for each Net and for each Off


@pytest.mark.parametrize("line", ["x = x + batch", "x{m} = x{n} + batch", "x['k{n}'] = x['k']"])
def test_a_value_that_takes_a_thousand_statements_is_unknown_and_hides_no_fault(line, tmp_path):
    lines = ["x = x0 = x1000 = {}", *(line.format(n=n, m=n + 1) for n in range(1000))]
    code = BASE + "; ".join([*lines, "self.log('a', x + x1000, on_step=False)"])
    said = result(tmp_path, {"net.py": code})
    assert ([it.code for it in said.findings], said.skips) == (["HL003"], [])


def test_a_function_that_calls_itself_with_ever_new_keys_has_an_end(tmp_path):
    code = BASE + "self.log('a', self.tree('root'), on_step=False)\n"
    code += "    def tree(self, name): return self.tree(name + 'l') + self.tree(name + 'r')\n"
    assert found(tmp_path, {"net.py": code}) == [("net.py", 4, "HL003")]
