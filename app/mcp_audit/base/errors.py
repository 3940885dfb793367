"""The one kind of error that users see."""

from collections.abc import Iterable


class AuditError(Exception):
    """An error that the user can fix. Its text is one line that names the cause and the remedy."""


class NotFoundError(AuditError):
    """The record holds nothing under the given id."""


class ForbiddenError(AuditError):
    """The reader's role or scope does not allow this."""


class CredentialsNeededError(AuditError):
    """A server answered our own request with HTTP 401 or 403."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to a misspelt one, or else all of them."""
    import difflib

    choices = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), choices, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Use one of: {', '.join(choices)}."
