"""The errors of this layer."""

from hooklog._core.errors import HookLogError
from hooklog._core.text import printable


class RunError(HookLogError):
    """A run cannot be written, read or compared as asked.

    Attributes:
        path: The file or folder at fault, or None.
        line: The line of the log at fault, or None.
    """

    def __init__(self, problem: str, path: object = None, line: int | None = None) -> None:
        self.path = None if path is None else str(path)
        self.line = line
        places = filter(None, [path, line and f"line {line}"])
        super().__init__(": ".join(map(printable, [*places, problem])))


class OptimizerError(HookLogError, ValueError):
    """An optimizer, slot or kind of finding is unknown, or an argument has the wrong type.

    Attributes:
        name: The unknown name, or None.
    """

    def __init__(self, problem: str, name: str | None = None) -> None:
        self.name = name
        super().__init__(printable(problem))


def reason(error: BaseException) -> str:
    """Return what the system or a library said, short enough to stand in brackets."""
    return f"{getattr(error, 'strerror', None) or error}"[:200]
