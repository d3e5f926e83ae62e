import pytest

from tests.check.harness import assert_as_marked
from tests.check.snippets import SNIPPETS


@pytest.mark.parametrize("title", SNIPPETS)
def test_the_marked_lines_are_reported_and_no_others(title, tmp_path):
    assert_as_marked(tmp_path, {"net.py": SNIPPETS[title]}, ignore=[])
