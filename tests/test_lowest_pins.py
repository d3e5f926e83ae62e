"""`make test-lowest` must run the very versions that pyproject.toml promises."""

from pathlib import Path

import tomli
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parents[1]


def bounds(lines, operator):
    return {
        (requirement.name, Version(bound.version))
        for requirement in map(Requirement, lines)
        for bound in requirement.specifier
        if bound.operator == operator
    }


def test_the_lowest_pins_are_the_floors_of_the_extras():
    project = tomli.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for lines in project["optional-dependencies"].values() for line in lines]
    text = "".join(path.read_text() for path in ROOT.glob(".ci/lowest-*.txt"))
    pins = [line for line in text.splitlines() if line and not line.startswith("#")]

    floors = bounds(extras, ">=")
    assert {name for name, _ in floors} == {Requirement(line).name for line in extras}
    assert bounds(pins, "==") == floors
