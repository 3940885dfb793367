"""Remembers erased texts by keyed digests, so that a later search for one does not write it into the access log."""

import hmac

from sqlalchemy import Connection, select

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings, state
from mcp_audit.filters.parser import parse, split
from mcp_audit.filters.terms import NameTerm, Text
from mcp_audit.record.search.secret_values import literals
from mcp_audit.record.store import sql
from mcp_audit.record.store.marks import set_mark
from mcp_audit.record.store.schema import marks


def remember(connection: Connection, settings: Settings, texts: list[str]) -> None:
    for name in _mark_names(settings, texts):
        set_mark(connection, name, 1)


def hide(connection: Connection, settings: Settings, query: str) -> str:
    """The filter with `[erased]` for each term that asks for an erased text."""
    words = [(word, _mark_names(settings, _values(word))) for word in split(query)]
    asked = sql.among(connection, marks.c.name, [name for _, names in words for name in names])
    if not (erased := set(connection.scalars(select(marks.c.name).where(asked)))):
        return query
    return " ".join(word if erased.isdisjoint(names) else "[erased]" for word, names in words)


def _mark_names(settings: Settings, texts: list[str]) -> list[str]:
    """One by this state folder's secret, and one by the key that nodes share. The database holds neither key."""
    digests = []
    for text in texts:
        data = b"erased " + text.casefold().encode(errors="replace")
        digests.append(state.private_digest(settings, data))
        if shared_key := settings.redact.fingerprint_key:
            digests.append(hmac.digest(shared_key.encode(), data, "sha256").hex())
    return [f"erased {digest}" for digest in digests]


def _values(word: str) -> list[str]:
    """The texts or names that one term of a filter asks for."""
    try:
        terms = parse(word).terms
    except AuditError:
        return [word]
    for term in terms:
        if isinstance(term, Text):
            return literals(term)
        if isinstance(term, NameTerm):
            return list(map(str, term.patterns))
    return [word]
