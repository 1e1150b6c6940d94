"""The errors that Rivloom raises on purpose. Each message names the cause and the way out."""

from collections.abc import Iterable
from difflib import get_close_matches


class Error(Exception):
    """Base of every refusal: the input cannot be used as it stands."""


class CheckError(Error):
    """A program exists but failed a check: it broke a validation rule, trapped, or returned an
    error code."""


class HostError(Error):
    """The fault lies with this machine or a board, so the same work may succeed later."""


class MalformedError(Exception):
    """An IR broke one of its own invariants. That is a fault in Rivloom, not in the input."""


def excerpt(message: object, width: int = 400) -> str:
    """Another program's message, on one line. A long one is cut between words."""
    text = " ".join(str(message).split())
    return text if len(text) <= width else text[:width].rsplit(" ", 1)[0] + " [...]"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name nearest to a misspelt one, or else all of them."""
    names = sorted(known)
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    nearest = get_close_matches(name.lower(), by_lower_case, n=1)
    if nearest:
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    if not names or len(names) > 12:
        return ""
    return f"Choose from: {', '.join(names)}."
