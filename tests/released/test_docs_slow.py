"""The examples in the release's docs give the same values, errors, codes and exit statuses."""

import warnings
from pathlib import Path

import pytest

from hooklog import HookLogWarning
from tests.docs.run_page import run_page

PAGES = sorted(Path(__file__).with_name("docs").iterdir())
WARNINGS = {"trainer": 1}  # its example of warn mode


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run_as_they_did(page, own_process_state):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", HookLogWarning)
        run_page(page)
    ours = [str(each.message) for each in caught if issubclass(each.category, HookLogWarning)]
    assert len(ours) == WARNINGS.get(page.stem, 0), ours
