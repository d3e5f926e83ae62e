"""What is exported is promised for good, so a change here has to be on purpose."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

import hooklog

PUBLIC = {
    "hooklog": """
        HookLogError HookLogWarning InvalidLogError KeyConflictError LevelNotAllowedError Levels
        Logbook LogbookStateError LoggingForbiddenError NoActiveHookError Reading Record Registry
        Rule RuleError UnknownHookError UnknownKeyError Validator guard""",
    "hooklog.adapters": "",
    "hooklog.adapters.accelerate": "attach",
    "hooklog.adapters.fabric": "attach",
    "hooklog.adapters.ignite": "attach",
    "hooklog.adapters.keras": "HookLog MonitorError",
    "hooklog.adapters.lightning": "HookLogMixin Preflight",
    "hooklog.adapters.transformers": "HookLogMixin MonitorError",
    "hooklog.runs": """
        Comparison Difference Finding OptimizerError OptimizerTable RunError RunRecorder
        audit_optimizers compare_runs describe_optimizers state_shape""",
    "hooklog.sinks": "ConsoleSink TensorBoardSink TrackerSink",
    "hooklog.testing": "assert_covers",
}
MEMBERS = {
    "Logbook": """
        begin_epoch close end_epoch end_step epoch flush hook load_state_dict log log_dict read
        state_dict summary""",
    "Registry": "load preset register",
    "Validator": "can_log current hook resolve resolve_current",
}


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
    assert not {"numpy", "torch", "jax", "tensorboard", "lightning"} & set(loaded)
