"""The keys that the checker works out are those that Python does."""

import textwrap

import pytest

from tests.check.harness import HEAD, result

# Each sets `key`. The checker knows `stage`, and nothing of `batch`.
KNOWN = [
    'key = "{}/{name}".format(stage, name="loss")',
    'key = "_".join([stage.upper(), "loss"])',
    'key = "loss" if stage.startswith("v") and "al" in stage else "other"',
    'key = ("a", "b")[-1] + str(2)',
    'key = {"val": "a"}.get(stage) or "b"',
    'key = ({"x": "a"} | {**{"x": "b"}}).copy()["x"]',
    'names = {"x": "a"}; names.setdefault("x", "b"); key = names["x"]',
    'names = {"x": "a"}; del names["x"]; key = names.get("x", "b")',
    'names = {"x": "a"}; names |= {"x": "b"}; key = names.pop("x")',
    'key: str = stage; key += "/loss"',
    'if (short := stage.removesuffix("l")) != "x": key = short',
    'for name, _ in {"a": 1}.items(): key = f"{stage}_{name}"',
    'key = "a"\nif batch: key = "a"',
]
UNKNOWN = [
    'key = "%s_%d" % (stage, len(batch))',
    'key = "{:>4}_loss".format(stage)',
    'key = "a" if batch else "b"',
    'key = "a"\nwhile batch: key = str(batch.pop())',
    'key = "a"\nfor item in batch:\n    if not item: continue\n    key = "b"',
    'key = "a"\nwith contextlib.nullcontext("b") as key: pass',
    'names = ["a"]; names[0] = "b"; key = names[0]',
    'names = {"x": "a"}; names.clear(); key = names.get("x", "b")',
    'names = {"x": "a"}\nif batch: names = {"x": "b"}\nkey = names["x"]',
    'first, *rest = "a", "b"; key = rest[0]',
]


@pytest.mark.parametrize("code", KNOWN + UNKNOWN)
def test_a_monitor_on_the_real_key_is_judged_or_skipped_and_never_reported(code, tmp_path):
    names = {"stage": "val", "batch": [1]}
    exec(f"import contextlib\n{code}", names)
    net = f"""{HEAD}import contextlib
class Net(L.LightningModule):
    def training_step(self, batch, stage=None):
        stage = "val"
{textwrap.indent(code, " " * 8)}
        self.log(key, 1, on_epoch=True)
L.pytorch.callbacks.EarlyStopping({names["key"]!r})
"""
    said = result(tmp_path, {"net.py": net})
    assert said.findings == []
    assert [skip.what for skip in said.skips] == ["monitor"] * (code in UNKNOWN)
