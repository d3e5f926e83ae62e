import re

import pytest

from hooklog._core.rule_files.chain import preset_names
from tests.docs.run_page import FENCE
from tests.docs.tables import PAGES, PRESETS, ROOT, TABLE, refreshed

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def test_the_tables_are_those_of_the_presets():
    text = PRESETS.read_text(encoding="utf-8")
    assert text == refreshed(text), "Run: python -m tests.docs.tables"


def test_each_frameworks_preset_has_a_heading_and_a_table():
    sections = PRESETS.read_text(encoding="utf-8").split("\n## ")[1:]
    shown = {section.partition("\n")[0]: TABLE.search(section)[1] for section in sections}
    assert shown == {name: name for name in preset_names() if "-" not in name}


@each_page
def test_links_lead_to_a_page_and_a_heading(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        other = page.parent / target if target else page
        assert other.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(other), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_the_readme_lists_every_page():
    readme, *others = PAGES
    assert [p for p in others if f"({p.relative_to(ROOT).as_posix()})" not in prose(readme)] == []


def prose(page):
    return FENCE.sub("", page.read_text(encoding="utf-8"))
