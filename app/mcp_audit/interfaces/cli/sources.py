"""Where a command's sessions come from: the record, or files that are read into a temporary record."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

from mcp_audit.base.errors import AuditError
from mcp_audit.interfaces.cli.options import joined_filter
from mcp_audit.interfaces.cli.output import on_record

if TYPE_CHECKING:
    from mcp_audit.base.settings import Settings
    from mcp_audit.features.session_files.capture import Capture
    from mcp_audit.record.opening import OpenRecord

_ID = re.compile(r"\s*[sS]?[0-9]+\s*")
_FILE_NAME = re.compile(r'(?![a-z][\w.-]+:|["-]).*\.(jsonl|ndjson|har)', re.IGNORECASE)
"""Such a word is a file even if there is none, so that a mistyped name does not search the record."""


def is_id(word: str) -> bool:
    """For a command that takes either. A word that is neither counts as an id that the record lacks."""
    return bool(_ID.fullmatch(word)) or not (_is_file(word) or os.path.splitext(word)[1] or os.sep in word)


def _is_file(word: str) -> bool:
    return word == "-" or bool(_FILE_NAME.fullmatch(word)) or (os.path.exists(word) and not os.path.isdir(word))


def _split(context: click.Context, parameter: click.Parameter, words: tuple[str, ...]) -> str:
    context.params["files"] = files = [word for word in words if _is_file(word)]
    return joined_filter(context, parameter, tuple(word for word in words if word not in files))


files_and_filter_argument = click.argument("query", metavar="[FILE]... [FILTER]...", nargs=-1, callback=_split)
"""Passes `files` and `query`."""


@contextmanager
def record_of(settings: "Settings", files: Sequence[str]) -> Iterator["Settings"]:
    """The settings of a record that holds just these files. Without files, the user's own."""
    if not files:
        yield settings
        return
    from mcp_audit.features.session_files import reading, temporary

    with temporary.temporary_record(settings) as own:
        temporary.add(own, [capture for file in dict.fromkeys(files) for capture in reading.read(file)])
        on_record(own, _session_ids, gate=True)
        yield own


@contextmanager
def sessions(settings: "Settings", *words: str) -> Iterator[tuple["Settings", list[str]]]:
    """The settings of a record that holds what each word names, an id or a file of one session, and the ids there."""
    if all(map(is_id, words)):
        yield settings, list(words)
        return
    from mcp_audit.features.session_files import temporary

    with temporary.temporary_record(settings) as own:
        ids = dict[str, str]()
        seen = set[str]()
        for word in dict.fromkeys(words):
            temporary.add(own, _captures(settings, word))
            found = {name: count for name, count in on_record(own, _session_ids, gate=True).items() if name not in seen}
            seen.update(found)
            ids[word] = _only_session(word, found)
        yield own, [ids[word] for word in words]


@contextmanager
def one_session(settings: "Settings", word: str) -> Iterator[tuple["Settings", str]]:
    with sessions(settings, word) as (own, [some_id]):
        yield own, some_id


def _captures(settings: "Settings", word: str) -> list["Capture"]:
    from mcp_audit.features import exports
    from mcp_audit.features.session_files import reading

    async def exported(record: "OpenRecord") -> bytes:
        session = await record.session(word.strip())
        return b"".join([piece async for piece in exports.write(record, f"session:{session.id}", "jsonl")])

    return reading.parse(word, on_record(settings, exported)) if is_id(word) else reading.read(word)


async def _session_ids(record: "OpenRecord") -> dict[str, int]:
    """Each session, with the number of its calls other than handshakes."""
    counts = dict[str, int]()
    async for calls in record.all_calls():
        for call in calls:
            is_work = call.method not in ("initialize", "server/discover") and not call.method.startswith("HTTP ")
            counts[call.session_id] = counts.get(call.session_id, 0) + is_work
    return counts


def _only_session(word: str, found: dict[str, int]) -> str:
    """A client's refused first attempts are sessions of their own, and do not count."""
    if not found:
        raise AuditError(f"{word} holds no call.")
    if (count := sum(map(bool, found.values()))) > 1:
        raise AuditError(
            f"{word} holds {count} sessions, and this takes one. Pick one by its id after: mcp-audit import {word}"
        )
    return max(reversed(found), key=found.__getitem__)
