import os
import sys
from unittest import mock

import pytest


@pytest.fixture
def own_process_state(tmp_path, monkeypatch):
    """Lets a whole program run in this process, which has the frameworks imported already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    reset_accelerate()
    with mock.patch.dict(os.environ):
        yield
    reset_accelerate()
    for name in ("page", "train"):
        sys.modules.pop(name, None)


def reset_accelerate():
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
