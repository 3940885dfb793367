"""`erase --caller`: erases a caller's payloads and mentions of them, and replaces their name by a pseudonym."""

import asyncio
import re
import secrets
from functools import partial
from typing import TYPE_CHECKING, Final

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, bindparam, delete, or_, select, update

from mcp_audit import filters
from mcp_audit.base import times
from mcp_audit.base.errors import AuditError, NotFoundError, suggestion
from mcp_audit.base.users import local_user
from mcp_audit.filters import Filter
from mcp_audit.filters.pattern import Pattern
from mcp_audit.filters.terms import Text
from mcp_audit.filters.text import MentionNeedle, ValueNeedle, WordNeedle
from mcp_audit.protocol.events import Opened, Peer
from mcp_audit.protocol.pairing.batch import Batch
from mcp_audit.protocol.pairing.names import digest
from mcp_audit.protocol.pairing.state import Channel, Item
from mcp_audit.protocol.rows import IMPORTED, CallRow
from mcp_audit.record.evidence import entries, mutable_rows, resealing, seal
from mcp_audit.record.evidence.entries import Amendment
from mcp_audit.record.evidence.links import Rows
from mcp_audit.record.findings.callers import rename_caller
from mcp_audit.record.retention import erasure, removal, text_copies
from mcp_audit.record.retention.erasure import Erased, Erasure
from mcp_audit.record.retention.pruning import PAUSE, count
from mcp_audit.record.search import sightings
from mcp_audit.record.store import sql
from mcp_audit.record.store.marks import mark, set_mark
from mcp_audit.record.store.schema import calls, frames, marks, names, open_items, sessions
from mcp_audit.relay.http.claims import Claims

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

_STEP: Final = 500


class PersonErased(Struct):
    calls: int
    """Those that the caller made."""
    own: Erased
    mentions: Erased
    pseudonym: str = ""
    kept_in: list[str] = []
    as_structure: int = 0
    """The calls of others that were kept, although a key or a type in them is spelt like the name."""

    def __str__(self) -> str:
        made, mentioning = removal.counted(self.calls, "call"), removal.counted(self.mentions.calls, "call")
        return f"the caller's name and addresses, and the payloads of their {made} and of {mentioning} that name them"


class PersonErasure:
    def __init__(self, record: "OpenRecord", name: str, spellings: list[str], reason: str | None) -> None:
        self._record = record
        self._spellings = spellings
        self._needle = WordNeedle(Pattern((name,)))
        if reason and self._needle.in_name(reason):
            raise AuditError("The reason is kept, and it repeats the name. Give a ticket's number instead.")
        own = filters.parse("caller:" + ",".join(map(filters.quote, spellings)))
        mention = Text((MentionNeedle(Pattern((name,))),), key="word")
        self._own = Erasure(record, own, reason=reason)
        self._mentions = Erasure(record, Filter((mention,)), reason=reason)
        self._own_mentions = Erasure(record, Filter((*own.terms, mention)))
        self._word = Filter((Text((ValueNeedle(Pattern((name,))),), key="word"),))
        self._entry = Amendment(local_user(), reason and record.secret_search.keys.redact(reason), ["caller"])
        self._mark = f"pseudonym {digest(name.casefold())}"
        """Holds the pseudonym while the erasure is under way, so that a second run goes on with the same one."""

    @classmethod
    async def of(cls, record: "OpenRecord", name: str, reason: str | None = None) -> "PersonErasure":
        """Letter case counts, except in an e-mail address."""
        known = await record.names("caller")
        exact = {name, f"{IMPORTED}:{name}"}
        folded = {each.casefold() for each in exact if "@" in name}
        spellings = [each for each in known if each in exact or each.casefold() in folded]
        if not spellings:
            advice = suggestion(name, known) if len(known) < 10_000 else ""
            raise NotFoundError(
                f"No caller is named {name!r}. {advice} To erase a reader or mentions alone, run: erase word:NAME"
            )
        return cls(record, name, spellings, reason)

    async def count(self) -> PersonErased:
        total = PersonErased(await self._calls_made(), await self._own.count(), await self._mentions.count())
        total.mentions.calls -= (await self._own_mentions.count()).calls
        return total

    async def _calls_made(self) -> int:
        return await self._record.database.read(
            lambda connection: count(connection, calls, sql.among(connection, calls.c.caller, self._spellings))
        )

    async def run(self) -> PersonErased:
        record, made = self._record, await self._calls_made()
        total = PersonErased(made, await self._own.run(scrubs=False), await self._mentions.run(scrubs=False))
        total.as_structure = await record.count_calls(self._word)
        total.pseudonym = pseudonym = await record.database.write(self._pseudonym)
        ids = await record.database.read(self._calls_to_rename)
        for start in range(0, len(ids), _STEP):
            await record.indexer.amend(partial(self._rename_calls, ids[start : start + _STEP], pseudonym))
            await asyncio.sleep(PAUSE)
        await record.indexer.amend(partial(self._rename_the_rest, pseudonym))
        for flag in (seal.SESSION, seal.PENDING):
            ids = await record.database.read(self._frames_with_old_digests, flag, pseudonym)
            for start in range(0, len(ids), _STEP):
                await record.indexer.amend(partial(self._drop_row_digests, ids[start : start + _STEP], flag))
                await asyncio.sleep(PAUSE)
        await record.database.write(self._forget_name)
        Claims(record.settings.home / "claims").rename_owner(self._spellings, pseudonym)
        await erasure.scrub(record)
        total.kept_in = await record.database.read(text_copies.names_holding, self._needle.in_name)
        return total

    def _pseudonym(self, connection: Connection) -> str:
        set_mark(connection, self._mark, number := mark(connection, self._mark) or secrets.randbits(40))
        return f"erased-{number:010x}"

    def _calls_to_rename(self, connection: Connection) -> list[int]:
        """A rule's name may quote a caller, also in the calls of others."""
        rules = connection.scalars(select(calls.c.rule).where(calls.c.rule.is_not(None)).distinct())
        quoting = sql.among(connection, calls.c.rule, [rule for rule in rules if self._needle.in_name(rule)])
        own = sql.among(connection, calls.c.caller, self._spellings)
        return sorted(connection.scalars(select(calls.c.id).where(or_(own, quoting))))

    def _rename_calls(self, ids: list[int], pseudonym: str, connection: Connection, batch: Batch) -> None:
        stored = [
            CallRow(*row) for row in connection.execute(select(calls).where(sql.among(connection, calls.c.id, ids)))
        ]
        renamed = {call.id: self._renamed(call, pseudonym) for call in stored}
        before = Rows.load(connection, [call.end_frame_id for call in stored if call.end_frame_id])
        after = Rows(
            {number: replace(frame) for number, frame in before.frames.items()}, dict(renamed.items()), before.blobs
        )
        resealing.store(connection, batch, entries.ERASE, self._entry, before, after, after.frames)
        pending = [call.id for call in stored if not call.end_frame_id]
        faults = mutable_rows.pending_faults(connection, sql.among(connection, calls.c.id, pending))
        entries.report_altered(
            batch, [fault.problem for fault in faults.values() if self._record.settings.chain.enabled]
        )
        batch.calls |= {number: renamed[number] for number in pending}
        changes = [{"number": call.id, "caller": call.caller, "rule": call.rule} for call in renamed.values()]
        if changes:
            connection.execute(update(calls).where(calls.c.id == bindparam("number")), changes)
        of_calls = select(frames.c.id).where(sql.among(connection, frames.c.call_id, ids))
        sightings.forget(connection, connection.scalars(of_calls).all(), keep_kinds=True)

    def _renamed(self, call: CallRow, pseudonym: str) -> CallRow:
        caller = pseudonym if call.caller in self._spellings else call.caller
        return replace(call, caller=caller, rule=call.rule and re.sub(self._needle.regex, pseudonym, call.rule))

    def _rename_the_rest(self, pseudonym: str, connection: Connection, batch: Batch) -> None:
        if late := self._calls_to_rename(connection):  # They were made meanwhile.
            self._rename_calls(late, pseudonym, connection, batch)
        entry_frame = batch.add_event(times.now(), entries.ERASE, self._entry)
        own = sql.among(connection, sessions.c.caller, self._spellings)
        ids = connection.scalars(select(sessions.c.id).where(own)).all()
        entries.report_altered(batch, mutable_rows.altered_sessions(connection, ids, sealed_only=True))
        for session in removal.load_sessions(connection, ids):
            # Without its key, the session is not joined by the caller's later calls, which have the real name.
            renamed = replace(session, caller=pseudonym, address=session.address and pseudonym, key=None, cwd=None)
            removal.reseal(batch, renamed, session.last_at)
        self._rename_in_open_items(connection, pseudonym)
        rename_caller(connection, self._spellings, pseudonym)
        sql.upsert(connection, names, [("caller", pseudonym)], "keep")
        for name in ("last_amendment", "last_erasure"):
            set_mark(connection, name, entry_frame.id)

    def _frames_with_old_digests(self, connection: Connection, flag: int, pseudonym: str) -> list[int]:
        """Digests of rows have no salt, so a guessed name could be tried against those from before the renaming."""
        renamed_calls = or_(calls.c.caller == pseudonym, calls.c.rule.contains(pseudonym))
        return mutable_rows.outdated(
            connection, flag, sessions.c.caller == pseudonym if flag == seal.SESSION else renamed_calls
        )

    def _drop_row_digests(self, ids: list[int], flag: int, connection: Connection, batch: Batch) -> None:
        before = Rows.load(connection, ids)
        bare = {number: seal.without_row_digest(frame, flag) for number, frame in before.frames.items()}
        resealing.store(connection, batch, entries.ERASE, self._entry, before, replace(before, frames=bare), bare)

    def _forget_name(self, connection: Connection) -> None:
        """It comes last, so that the command still knows the caller after an interruption."""
        connection.execute(delete(names).where(names.c.field == "caller", names.c.name.in_(self._spellings)))
        connection.execute(delete(marks).where(marks.c.name == self._mark))

    def _rename_in_open_items(self, connection: Connection, pseudonym: str) -> None:
        def renamed(peer: Peer) -> Peer:
            return replace(peer, caller=pseudonym, address=peer.address and pseudonym, cwd=None)

        for key, value in connection.execute(select(open_items)).all():
            item = msgspec.msgpack.decode(value, type=Item)
            if isinstance(item, Channel) and item.peer.caller in self._spellings:
                item.peer = renamed(item.peer)
                item.held = [
                    replace(event, peer=item.peer, head=event.head.partition(b"\n")[0], body=None)
                    if isinstance(event, Opened)
                    else event
                    for event in item.held
                ]
                sql.upsert(connection, open_items, [(key, msgspec.msgpack.encode(item))])
