"""The docs' tables that are made from the presets. `python -m tests.docs.tables` rewrites them."""

import re
from pathlib import Path

from hooklog import Registry
from hooklog._cli.rules import markdown
from hooklog._core.fileformat import entry_of
from hooklog._core.rulefile import preset_names

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TABLE = re.compile(r"^(<!-- (?:rules: (\S+)|releases) -->\n).*?^<!-- end -->", re.M | re.S)


def releases():
    names = [name for name in preset_names() if name.startswith("lightning-")]
    names.sort(key=lambda name: (list(map(int, re.findall(r"\d+", name))), "dev" not in name))
    tables = {name.removeprefix("lightning-"): Registry.preset(name) for name in names}
    groups = {}
    for hook in dict.fromkeys(hook for table in tables.values() for hook in table):
        having = [release for release, table in tables.items() if hook in table]
        (shape,) = {
            entry_of(rule) if rule.allowed_on_step else "forbidden"
            for rule in (tables[release][hook] for release in having)
        }
        if len(having) < len(tables):
            groups.setdefault((having[0], having[-1], shape), []).append(f"`{hook}`")
    rows = [("From", "To", "Rule", "Hooks"), ("---",) * 4]
    rows += [(*group, ", ".join(hooks)) for group, hooks in groups.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def refreshed(text):
    def table(match):
        body = markdown(Registry.preset(match[2])) if match[2] else releases()
        return f"{match[1]}{body}\n<!-- end -->"

    return TABLE.sub(table, text)


if __name__ == "__main__":
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        if refreshed(text) != text:
            page.write_text(refreshed(text), encoding="utf-8")
