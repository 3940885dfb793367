"""Refuses a `match` that is ambiguous or can never match, since nobody would see that such a rule does nothing."""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import Final

from mcp_audit.base.errors import AuditError, suggestion
from mcp_audit.filters import Facts, Filter
from mcp_audit.filters.mistakes import MASK
from mcp_audit.filters.parser import mask_quoted, split
from mcp_audit.filters.terms import NameTerm, Ranges, Tags, Term, Text
from mcp_audit.protocol.constants import METHODS

_CLIENT_METHODS: Final = (METHODS - {"elicitation/create", "roots/list", "sampling/createMessage"}) | {
    f"notifications/{name}" for name in ("initialized", "cancelled", "progress", "roots/list_changed", "tasks/status")
}
_CLEAR_TEXT: Final = re.compile(r"\**\0[\0*]*|[~*]?/[\w.*][\w.*/@\0-]*|[a-z][a-z0-9+]*://[\w.*/:@\0-]*")
"""Quoted text with wildcards around it, a path, or a URL."""
_USUAL_NAME: Final = re.compile(r"(?!mcp__)[\w.*/:@\0-]*[\w*\0]")
"""Some clients show a tool as `mcp__SERVER__TOOL`, but call it by its own name."""


def check_match(match: Filter) -> None:
    for word, term in _typed_terms(match):
        if type(term) is Text:
            _check_text(word)
        elif isinstance(term, NameTerm):
            _check_name(word, term)
    _check_known(match, "method", _CLIENT_METHODS, "Rules see what clients send, and MCP gives them no method")
    names = [term for term in match.terms if isinstance(term, NameTerm)]
    periods = [term for term in match.terms if isinstance(term, Ranges)]
    if _excludes_itself(names) or not _fits_a_message(names) or not _fits_a_time(periods):
        raise AuditError("No message can match all these terms at once. For either of them, write two rules.")


def check_servers(match: Filter, servers: Collection[str]) -> None:
    _check_known(match, "server", servers, "The proxy has no server")


def check_groups(match: Filter, groups: Collection[str]) -> None:
    for term in match.terms:
        for pattern in term.patterns if isinstance(term, Tags) and term.key == "group" else ():
            if not any(pattern.matches(name.casefold()) for name in groups):
                advice = f" {suggestion(str(pattern), groups)}" if groups else ""
                raise AuditError(
                    f"There is no group {str(pattern)!r}.{advice} Define it in [groups], or set jwt.groups_claim."
                )


def _typed_terms(match: Filter) -> Iterator[tuple[str, Term]]:
    return zip(split(match.text), match.terms, strict=True)


def _check_text(word: str) -> None:
    if not all(map(_CLEAR_TEXT.fullmatch, mask_quoted(word).removeprefix("-").split(","))):
        raise AuditError(
            f"{word!r} has no key. If it is a tool, write tool:NAME, or tool:a,b for several. "
            """If it is text to look for, quote it, as in match = 'tool:shell "sudo"'."""
        )


def _check_name(word: str, term: NameTerm) -> None:
    literal = "".join(piece for pattern in term.patterns for piece in pattern.pieces)
    if "*" in literal or ("," in literal and term.key in ("tool", "method", "server")):
        raise AuditError(f'In {word!r}, the quotes turn * and commas into text. Put them outside, as in "a b"*,c.')
    if term.key == "tool" and not all(map(_USUAL_NAME.fullmatch, mask_quoted(word).partition(":")[2].split(","))):
        raise AuditError(f"{word!r} is not how servers name tools. If the name is really spelt so, quote it.")


def _check_known(match: Filter, key: str, known: Collection[str], complaint: str) -> None:
    """Each value of `key` must match a known name, unless its term has quotes."""
    for word, term in _typed_terms(match):
        if not isinstance(term, NameTerm) or term.key != key or MASK in mask_quoted(word):
            continue
        for pattern in term.patterns:
            if not any(pattern.matches(name.casefold()) for name in known):
                raise AuditError(
                    f"{complaint} {str(pattern)!r}. {suggestion(str(pattern), known)} "
                    f'If you do mean that name, quote it, as in {key}:"NAME".'
                )


def _excludes_itself(terms: Sequence[NameTerm]) -> bool:
    """As in `tool:a -tool:*`."""
    for term in terms:
        exclusions = [other for other in terms if other.negated and other.key == term.key]
        remaining = [name for name in map(str, term.patterns) if not any(each.accepts(name) for each in exclusions)]
        if not term.negated and not remaining:
            return True
    return False


def _fits_a_message(terms: Sequence[NameTerm]) -> bool:
    """Whether some kind and method satisfy the terms. Only a `tools/call` request has a tool."""
    if any(term.key == "tool" and not term.negated for term in terms):
        candidates = [Facts(kind="req", method="tools/call")]
    else:
        named = {str(pattern) for term in terms if term.key == "method" for pattern in term.patterns}
        candidates = [Facts(kind="resp")]
        for method in _CLIENT_METHODS | named:
            candidates.append(Facts(kind="notif" if method.startswith("notif") else "req", method=method))
    wanted = Filter(tuple(term for term in terms if term.key in ("kind", "method")))
    return any(map(wanted.matches, candidates))


def _fits_a_time(terms: Sequence[Ranges]) -> bool:
    bounds = [bound for term in terms for span in term.ranges for bound in span if bound is not None]
    return any(Filter(tuple(terms)).matches(Facts(at=moment)) for moment in (0, *bounds))
