import pytest

from hooklog import HookLogError
from hooklog._core.extras import require


def test_a_missing_dependency_names_its_extra():
    with pytest.raises(ImportError, match=r'pip install "\.\[plots\]"') as caught:
        require("no_such_module", "plots")
    assert isinstance(caught.value, HookLogError)


def test_an_old_dependency_names_both_versions():
    found = require("pydantic", "x", "2.0").__version__
    with pytest.raises(ImportError, match=f"10.0 or newer, and found {found}"):
        require("pydantic", "x", "10.0")
