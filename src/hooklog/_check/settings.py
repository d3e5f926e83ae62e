"""The [check] table of a configuration."""

import re
from pathlib import Path

from pydantic import BaseModel, ConfigDict, field_validator

from hooklog._check.finding import CODES
from hooklog._check.frameworks import ClassKind
from hooklog._core.fileformat import key_prefix, validate
from hooklog._core.rulefile import read_rule_file


class Settings(BaseModel):
    """The keys of the table, as docs/check.md describes them."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    select: tuple[str, ...] = CODES
    ignore: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    bases: tuple[str, ...] = ()
    callbacks: tuple[str, ...] = ()
    log: str = "log"

    @field_validator("select", "ignore")
    @classmethod
    def _known_codes(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(code for prefix in given for code in codes(prefix))

    @classmethod
    def read(cls, path: Path | None) -> "Settings":
        """The settings in a rule file, or the defaults. Raises RuleError."""
        if path is None:
            return cls()
        prefix = f"{key_prefix(path)}check."
        return validate(cls, read_rule_file(path).check, path, prefix)

    def kind_of(self, name: str) -> ClassKind | None:
        """The kind that the settings give a class, by its dotted name or its file and name."""
        for kind, names in ((ClassKind.MODULE, self.bases), (ClassKind.CALLBACK, self.callbacks)):
            for *parts, last in (re.split("[.:]", named) for named in names):
                # A class is often named by the package that exports it, not by its own module.
                *module, own = re.split(r"[./\\]", name)
                if last == own and set(parts) <= set(module):
                    return kind
        return None


def codes(prefix: str) -> list[str]:
    """The codes that start with `prefix`. Raises ValueError if there are none."""
    found = [code for code in CODES if code.startswith(prefix.strip().upper())]
    if not found:
        raise ValueError(f"there is no code {prefix!r:.40}. They run from HL000 to {CODES[-1]}.")
    return found
