"""Loads and stores what the pairing works on. Everything here runs under the database's write lock."""

from collections.abc import Sequence
from itertools import accumulate
from operator import sub

import msgspec
from msgspec.structs import asdict, astuple
from sqlalchemy import Connection, delete, select

from mcp_audit.protocol.pairing.batch import Batch, Ids
from mcp_audit.protocol.pairing.pairer import Pairer
from mcp_audit.protocol.pairing.state import Item, State
from mcp_audit.protocol.rows import CallRow
from mcp_audit.record.indexer.frame_writer import FrameWriter
from mcp_audit.record.indexer.prefetch import sessions_by_id
from mcp_audit.record.indexer.secret_kinds import SecretKinds
from mcp_audit.record.indexer.stage import Stage
from mcp_audit.record.indexer.totals import TotalsStage
from mcp_audit.record.store import payloads, sql
from mcp_audit.record.store.conditions import PENDING
from mcp_audit.record.store.schema import calls, group_sets, marks, open_items, sessions, set_aside

_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Item).decode


def stored_ids(connection: Connection) -> Ids:
    return Ids(**dict(connection.execute(select(marks).where(marks.c.name.in_(Ids.__struct_fields__))).all()))


class BatchWriter:
    """Remembers the open state from one batch to the next, for as long as nobody else writes."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self._stages = [*stages, SecretKinds(), TotalsStage()]
        self._frames = FrameWriter()
        self._generation: int | None = None
        self.pairing = Pairer(State([], []))

    def forget(self) -> None:
        self._generation, self.pairing = None, Pairer(State([], []))

    def begin(self, connection: Connection, node_id: int) -> Batch:
        batch = Batch(node_id, stored_ids(connection))
        if batch.ids.generation != self._generation:
            self._load(connection)
        self._first_new_call = batch.ids.call + 1
        return self._start(batch)

    def begin_next(self, stored: Batch) -> Batch:
        """A further batch in the same transaction."""
        return self._start(Batch(stored.node_id, stored.ids, stored.unwritten_calls))

    def inspect(self, connection: Connection, batch: Batch) -> None:
        """Do all that needs the messages that were paired since the last time, and let them go."""

        def new_blob_id() -> int:
            batch.ids.blob += 1
            return batch.ids.blob

        batch.digests |= payloads.move_to_blobs(connection, batch.blob_frames, new_blob_id)
        for stage in self._stages:
            stage.inspect(connection, batch)
        batch.parsed, batch.blob_frames, batch.inspected_events = [], [], len(batch.events)

    def store_rows(self, connection: Connection, batch: Batch) -> None:
        self.inspect(connection, batch)
        for stage in self._stages:
            stage.apply(connection, batch)
        sql.upsert(connection, sessions, list(map(astuple, batch.sessions.values())))
        self._store_calls(connection, batch)
        self._frames.write(connection, batch.frames)
        sql.upsert(connection, group_sets, list(batch.group_sets.items()), "keep")
        sql.insert(connection, set_aside, [(frame_id,) for frame_id in batch.set_aside])
        _note_lateness(batch)
        batch.ids.deadline = self.pairing.next_deadline()

    def store_state(self, connection: Connection, batch: Batch) -> None:
        """Call it after the transaction's last batch."""
        sql.insert(connection, calls, list(map(astuple, batch.unwritten_calls.values())))
        for stage in self._stages:
            stage.store(connection)
        self._frames.store(connection)
        self._store_open_items(connection)
        self._generation = batch.ids.generation = batch.ids.generation + 1
        sql.upsert(connection, marks, list(asdict(batch.ids).items()))

    def _store_calls(self, connection: Connection, batch: Batch) -> None:
        older, ended = [], []
        for call in batch.calls.values():
            if call.id < self._first_new_call:
                older.append(astuple(call))
            elif call.status == "pending":
                batch.unwritten_calls[call.id] = call
            else:
                batch.unwritten_calls.pop(call.id, None)
                ended.append(astuple(call))
        sql.upsert(connection, calls, older)
        sql.insert(connection, calls, sorted(ended))

    def _start(self, batch: Batch) -> Batch:
        self.pairing.begin(batch)
        return batch

    def _load(self, connection: Connection) -> None:
        self.forget()
        items = list(map(_decode, connection.scalars(select(open_items.c.value))))
        state = State(items, [CallRow(*row) for row in connection.execute(select(calls).where(PENDING))])
        self.pairing = Pairer(state, sessions_by_id(connection, state.session_ids()))
        self._frames.reset()
        for stage in self._stages:
            stage.reset()

    def _store_open_items(self, connection: Connection) -> None:
        changes = self.pairing.take_changes()
        if gone := [key for key, item in changes.items() if item is None]:
            connection.execute(delete(open_items).where(sql.among(connection, open_items.c.key, gone)))
        sql.upsert(connection, open_items, [(key, _encode(item)) for key, item in changes.items() if item])


def _note_lateness(batch: Batch) -> None:
    ids, moments = batch.ids, [frame.at for frame in batch.frames]
    if moments and moments[0] >= ids.latest and moments == sorted(moments):
        ids.latest = moments[-1]
    else:
        latest = list(accumulate(moments, max, initial=ids.latest))
        ids.latest, ids.lateness = latest[-1], max([ids.lateness, *map(sub, latest, moments)])
