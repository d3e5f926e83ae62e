"""The tables of docs/presets.md. `python -m tests.docs.tables` makes them anew."""

import re
from pathlib import Path

from hooklog import Registry
from hooklog._core.rule_files.chain import preset_names
from hooklog._core.rule_files.schema import entry_of

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PRESETS = ROOT / "docs" / "presets.md"
TABLE = re.compile(r"^<!-- table: (\S+) -->\n.*?^<!-- end -->", re.M | re.S)


def table(header, groups):
    """Return a Markdown table with a row for each group, whose last cell lists its hooks."""
    rows = [[*header, "Hooks"], ["---"] * (len(header) + 1)]
    for cells, hooks in groups.items():
        rows.append([*cells, ", ".join(f"`{hook}`" for hook in hooks)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def shape(rule):
    return entry_of(rule) if rule.allowed_on_step else "forbidden"


def preset_table(name):
    registry = Registry.preset(name)
    loop = registry.loop
    groups = {}
    for stage in loop.stages:
        for hook in loop.hooks_of(stage):
            place = f"{stage} {loop.places[hook][stage]}"
            rule = registry.overrides.get(hook) or loop.rule(hook, stage)
            groups.setdefault((f"{place}: {shape(rule)}",), []).append(hook)
    for hook, rule in sorted(registry.items(), key=lambda item: bool(item[1].reason)):
        if hook not in loop.places:
            label = f"forbidden: {rule.reason}" if rule.reason else shape(rule)
            groups.setdefault((label,), []).append(hook)
    return table(["Rule"], groups)


def releases_table():
    names = [name for name in preset_names() if name.startswith("lightning-")]
    names.sort(key=lambda name: (list(map(int, re.findall(r"\d+", name))), "dev" not in name))
    releases = {name.removeprefix("lightning-"): Registry.preset(name) for name in names}
    groups = {}
    for hook in dict.fromkeys(hook for rules in releases.values() for hook in rules):
        having = [release for release, rules in releases.items() if hook in rules]
        (rule,) = {shape(releases[release][hook]) for release in having}
        if len(having) < len(releases):
            groups.setdefault((having[0], having[-1], rule), []).append(hook)
    return table(["From", "To", "Rule"], groups)


def refreshed(text):
    def replacement(match):
        body = releases_table() if match[1] == "releases" else preset_table(match[1])
        return f"<!-- table: {match[1]} -->\n{body}\n<!-- end -->"

    return TABLE.sub(replacement, text)


if __name__ == "__main__":
    PRESETS.write_text(refreshed(PRESETS.read_text(encoding="utf-8")), encoding="utf-8")
