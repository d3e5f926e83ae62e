"""Users' text on its way into a message."""

from collections.abc import Iterable


def printable(text: object) -> str:
    """Return `text` with control characters escaped, so that a terminal only shows them."""
    text = str(text)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def plain(text: str) -> str:
    """Return `text` as an exact `str`, since a string enum's member formats as its name."""
    return text if type(text) is str else str.__str__(text)


def nearest(name: str, known: Iterable[str]) -> tuple[str, ...]:
    """Return up to three of `known` that look like `name`, the closest first."""
    from difflib import get_close_matches  # only errors need it

    by_lower = {other.lower(): other for other in known}
    return tuple(by_lower[match] for match in get_close_matches(name[:200].lower(), by_lower))


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return a sentence to append, with its leading space, or "" if nothing looks like `name`."""
    near = " or ".join(f"`{printable(match)}`" for match in nearest(name, known))
    return f" Did you mean {near}?" if near else ""
