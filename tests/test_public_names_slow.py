"""Users rely on what is exported, so a change here has to be on purpose."""

import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hooklog

PUBLIC = {
    "hooklog": """
        HookLogError HookLogWarning InvalidLogError KeyConflictError LevelNotAllowedError Levels
        Logbook LogbookStateError LoggingForbiddenError MissingExtraError Monitor NoActiveHookError
        PreflightError Reading Record Reduce Registry Rule RuleError Sink Stage UnknownHookError
        UnknownKeyError Validator guard preflight""",
    "hooklog.adapters": "",
    "hooklog.adapters.accelerate": "attach",
    "hooklog.adapters.fabric": "attach",
    "hooklog.adapters.ignite": "attach",
    "hooklog.adapters.keras": "HookLog MonitorError",
    "hooklog.adapters.lightning": "HookLogMixin MixinError Preflight",
    "hooklog.adapters.transformers": "HookLogMixin MonitorError",
    "hooklog.integration": """
        AdapterLogbook Carrier Hook Logged Moment MonitorError Obstacle OnViolation Reporter
        SeriesNames Verdict Watch check_value hook_name judge_monitor key_names printable
        require""",
    "hooklog.runs": """
        Comparison Difference Finding OptimizerError OptimizerTable RunError RunRecorder
        audit_optimizers compare_runs describe_optimizers state_shape""",
    "hooklog.sinks": """
        ConsoleSink CsvSink JsonlSink MlflowSink TensorBoardSink TrackerSink WandbSink""",
    "hooklog.testing": "Probe Trial assert_conforms assert_covers",
}
MEMBERS = {
    "Logbook": """
        begin_epoch close derive derived end_epoch end_step epoch flush hook load_state_dict log
        log_dict monitor monitors move_to peek read results state_dict step steps summary timer
        validator""",
    "Registry": "from_stages load preset register stages",
    "Validator": """
        can_log current hook judge on_violation registry reporter resolve resolve_current""",
}


def test_the_api_page_lists_every_public_name():
    page = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    names = " ".join([*PUBLIC.values(), *MEMBERS.values()]).split()
    assert [name for name in names if not re.search(rf"`{name}\b", page)] == []


def test_these_are_the_public_modules():
    found = [module.name for module in pkgutil.walk_packages(hooklog.__path__, "hooklog.")]
    assert {"hooklog", *(name for name in found if "._" not in name)} == set(PUBLIC)


@pytest.mark.parametrize("name", PUBLIC)
def test_these_are_the_public_names(name):
    module = importlib.import_module(name)
    assert sorted(getattr(module, "__all__", [])) == PUBLIC[name].split()
    assert all(hasattr(module, public) for public in PUBLIC[name].split())


@pytest.mark.parametrize("name", MEMBERS)
def test_these_are_the_public_methods(name):
    own = [member for member in vars(getattr(hooklog, name)) if not member.startswith("_")]
    assert sorted(own) == MEMBERS[name].split()


def test_the_core_the_logbook_and_the_sinks_load_no_framework_and_no_numpy():
    code = "from hooklog import *; import hooklog.sinks, sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "hooklog._logbook.book" in loaded
    assert not {"numpy", "tqdm", "torch", "jax", "tensorboard", "lightning"} & set(loaded)
