"""The codes that mean "Lightning raises", against real Lightning."""

import inspect
import itertools
import re
import runpy
import sys
import warnings

import lightning.pytorch as L
import pytest
import torch

from hooklog import HookLogError, HookLogWarning, Registry
from hooklog._check.frameworks import LIGHTNING
from hooklog.adapters.lightning import Preflight
from tests.check.harness import found
from tests.check.snippets import PRELUDE, SNIPPETS

pytestmark = pytest.mark.filterwarnings("ignore")
REFUSALS = r"self\.log|log\(\)|monitor|conditioned on metric|has been removed|argument"


def load(code, folder):
    path = folder / "net.py"
    path.write_text(code, encoding="utf-8")
    names = {"__name__": "net"}
    exec(compile(code, path, "exec"), names)
    return names.get("Net", names["Base"])(), names.get("callbacks", [])


def run_all_stages(model, callbacks, folder):
    data = torch.utils.data.DataLoader(torch.arange(2.0))
    trainer = L.Trainer(
        accelerator="cpu",
        callbacks=callbacks,
        default_root_dir=folder,
        enable_checkpointing=any(isinstance(it, L.callbacks.Checkpoint) for it in callbacks),
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
        max_epochs=2,
    )
    trainer.fit(model, data, data)
    trainer.test(model, data, verbose=False)
    trainer.predict(model, data)


def said_by_preflight(code, folder):
    """Its warnings and its error, in a run of all stages."""
    model, callbacks = load(code, folder)
    said = []
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        try:
            run_all_stages(model, [Preflight(), *callbacks], folder)
        except HookLogError as error:
            said = [str(error)]
        except Exception:
            assert "# HL" in code
    return said + [str(it.message) for it in heard if it.category is HookLogWarning]


@pytest.mark.parametrize("title", SNIPPETS)
def test_lightning_raises_and_preflight_speaks_just_where_a_snippet_is_marked(title, tmp_path):
    code = SNIPPETS[title]
    mark = code.partition("# HL")[2][:3]
    said = said_by_preflight(code, tmp_path)
    is_refused_first = mark == "004" or "optimizer_idx" in code  # by Lightning, as the run starts
    if mark and not is_refused_first:
        assert f"HL{mark}" in "".join(said)
    else:
        assert not said
    if mark:
        with pytest.raises(Exception, match=REFUSALS):
            run_all_stages(*load(code, tmp_path), tmp_path)


@pytest.mark.parametrize("kind", ["LightningModule", "Callback"])
def test_every_hook_with_every_pair_of_levels_gets_lightnings_verdict(kind, tmp_path):
    hooks = [hook for hook in Registry.preset("lightning") if hasattr(getattr(L, kind), hook)]
    hooks = [
        hook for hook in hooks if "dataloader" not in hook and hook != "configure_sharded_model"
    ]
    lines = ["class Net(Base):" if kind == "LightningModule" else "class Watch(L.Callback):"]
    for hook in hooks:
        lines.append(f"    def {hook}(self, *args, **options):")
        for step, epoch in itertools.product((None, False, True), repeat=2):
            lines.append(f"        self.log('{len(lines)}', 1.0, on_step={step}, on_epoch={epoch})")
        lines.append(f"        return super().{hook}(*args, **options)")
    code = PRELUDE + "\n".join(lines)
    reported = {line for _, line, _ in found(tmp_path, {"net.py": code})}

    names = runpy.run_path(str(tmp_path / "net.py"))
    raised = {}

    class Recording(names.get("Net", names["Base"])):
        def log(self, *args, **options):
            line = sys._getframe(1).f_lineno
            caller = sys._getframe(1).f_code.co_name
            try:
                super().log(*args, batch_size=1, **options)
            except Exception:
                if caller not in ("state_dict", "load_state_dict", "clip_gradients"):
                    raised[line] = True
            else:
                raised.setdefault(line, False)

    run_all_stages(Recording(), [names["Watch"]()] if "Watch" in names else [], tmp_path)
    assert len(raised) > 250
    assert raised == {line: line in reported for line in raised}


def test_the_data_has_the_parameters_of_lightnings_logging_methods():
    for name, method in LIGHTNING.log.items():
        assert ["self", *method.positional] == list(
            inspect.signature(getattr(L.LightningModule, name)).parameters
        )


@pytest.mark.parametrize("kind", ["LightningModule", "Callback"])
def test_each_hook_takes_just_the_arguments_that_lightning_passes(kind, tmp_path):
    """Records the real calls, then writes each hook to fit them, and with two more."""
    passed = {}

    def recording(name):
        def hook(self, *args, **options):
            passed[name] = [*(f"arg{n}" for n in range(len(args))), *options]
            return getattr(base, name)(self, *args, **options)

        return hook

    model, _ = load(PRELUDE, tmp_path)
    base = type(model) if kind == "LightningModule" else L.Callback
    names = [it for it in dir(base) if any(re.fullmatch(p, it) for p in LIGHTNING.signatures)]
    names = [it for it in names if it in LIGHTNING.hooks and "dataloader" not in it]
    made = type("Recording", (base,), {name: recording(name) for name in names})()
    run_all_stages(*((made, []) if kind == "LightningModule" else (model, [made])), tmp_path)
    assert len(passed) > 30

    def faults(more):
        hooks = [f"  def {k}({', '.join(['self', *v, *more])}): ..." for k, v in passed.items()]
        code = "\n".join([f"import lightning as L\nclass Net(L.{kind}):", *hooks])
        return [code for _, _, code in found(tmp_path, {"net.py": code}, ignore=[])]

    assert faults([]) == []
    assert faults(["one", "two"]) == ["HL009"] * len(passed)
