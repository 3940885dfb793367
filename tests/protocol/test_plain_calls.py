import json
import random

import pytest
from msgspec.structs import replace

from mcp_audit.base import times
from mcp_audit.protocol.events import Body, Closed, Opened, Passed, Peer, Replied
from mcp_audit.protocol.pairing.batch import Batch, Ids
from mcp_audit.protocol.pairing.pairer import Pairer
from mcp_audit.protocol.pairing.parsing import parse_event
from mcp_audit.protocol.pairing.state import State
from tests.support.traffic import PREFIX, error, notification, request, result, stateless

PEERS = [Peer("shop", "http", "alice", "key", groups=("staff",)), Peer("shop", "http", "bob", "key")]
TEXT = [{"type": "text", "text": "done"}]
SECRETS = (("0123456789ab", "token"),)
CHUNKED_JSON = b"200\ncontent-type: application/json"
TRACE = f"00-{'1' * 32}-{'2' * 16}-01"


class RandomTraffic:
    """Mostly plain calls that overlap. With the chance `odd`, each choice is one that may need the general code."""

    def __init__(self, seed, odd):
        self.rng, self.odd, self.at, self.number, self.under_way = random.Random(seed), odd, times.DAY, 0, []

    def pick(self, usual, *odd):
        return self.rng.choice(odd if self.rng.random() < self.odd else usual)

    def body(self, message):
        data = message if isinstance(message, bytes) else json.dumps(message).encode()
        odd = {"redacted": True, "secrets": SECRETS}, {"truncated": True, "outline": data}, {"event_id": "7"}
        return Body(data, len(data), **self.pick([{}], *odd, {"kind": "http"}))

    def next_event(self):
        self.at += self.pick([1000], 0, -5000, times.HOUR)
        if len(self.under_way) < self.rng.randrange(1, 5):
            self.number += self.pick([1], 0, 1, 1, 1)
            self.under_way.append(self.exchange(self.number))
        exchange = self.rng.choice(self.under_way)
        if not (event := next(exchange, None)):
            self.under_way.remove(exchange)
        return event or self.next_event()

    def exchange(self, number):
        rpc_id, session = self.rng.choice([1, 2, "x"]), self.rng.choice([None, "one", "two"])
        meta = {"progressToken": 1} | ({} if session else stateless()) | self.pick([{}], {"traceparent": TRACE})
        more = self.pick([{}], {"requestState": "s"}, {"taskId": "t"}, {"inputResponses": {}}, {"_meta": stateless()})
        sent = request("tools/call", rpc_id, **{"name": "search", "_meta": meta, **more})
        others = notification("notifications/cancelled", requestId=rpc_id), request("tasks/get", 1, taskId="t")
        sent = self.pick([sent], [sent], [sent, sent], request("initialize"), result(rpc_id), b"junk", *others)
        version = self.pick([b"\nmcp-protocol-version: 2025-11-25"], b"", b"\ntraceparent: " + TRACE.encode())
        head = self.pick([b"POST /"], b"DELETE /", b"GET /") + version
        yield Opened(self.at, number, self.rng.choice(PEERS), head, self.body(sent), session, self.pick([()], SECRETS))
        bodies = list(map(self.body, self.answers(rpc_id)))
        parts = self.rng.choice([[bodies], [[], bodies], [bodies[:1], bodies[1:], []]])
        for place, part in enumerate(parts):
            end, verdict = place == len(parts) - 1, self.pick([None], None, "denied")
            if self.pick([False], False, True):
                yield Closed(self.at, number, self.rng.choice(["client_left", "broken", "complete"]))
                return
            if self.pick([not place], False, True):
                status, head = self.pick([200], 202, 404), self.rng.choice([b"200", CHUNKED_JSON])
                yield Replied(self.at, number, status, head, part, session, end, verdict, self.pick([()], SECRETS))
            else:
                yield Passed(self.at, number, self.pick(["s2c"], "c2s"), part, end, verdict)

    def answers(self, rpc_id):
        progress = notification("notifications/progress", progressToken=1, progress=1)
        named = result(rpc_id, content=TEXT, _meta={PREFIX + "serverInfo": {"name": "shop"}})
        odd = (
            *(error(rpc_id), error(None), result(9), result(str(rpc_id)), [result(rpc_id)], b"", b"junk"),
            *(request("roots/list", 5), notification("notifications/cancelled", requestId=rpc_id)),
            *(result(rpc_id, resultType="input_required", requestState="s"), {**result(rpc_id), **error(rpc_id)}),
            *(result(rpc_id, task={"taskId": "t", "status": "working"}), result(rpc_id, content=TEXT * 2)),
            *(notification("notifications/message", taskId="t", status="completed"), {**progress, "id": 3}, progress),
        )
        final = [result(rpc_id, content=TEXT), result(rpc_id, content=TEXT, isError=True), named]
        before = [self.pick([progress], *odd, *final) for _ in range(self.rng.randrange(3))]
        return [*before, self.pick(final, *odd)]


def paired(batches, feed):
    """All that pairing gives to the stages and to the database, and how many events the general code was given."""
    pairer, ids, found, general = Pairer(State([], [])), Ids(), [], []
    pairer.feed = lambda parsed, feed=pairer.feed: (general.append(parsed), feed(parsed))
    for number, events in enumerate(batches, 1):
        pairer.begin(batch := Batch(1, ids))
        feed(pairer, [parse_event(1, event) for event in events])
        pairer.expire(events[-1].at)
        pairer.end()
        rows = *batch.frames, *batch.calls.values(), *batch.sessions.values(), *batch.finished, *batch.secrets
        changes = pairer.take_changes() if number % 2 == 0 else {}  # A transaction has several batches.
        found += map(repr, (*rows, batch.group_sets, *sorted(changes.items())))
        found += [repr(replace(seen, message=seen.message and seen.message.kind)) for seen in batch.parsed]
    return found, len(general)


@pytest.mark.parametrize(("odd", "most_general"), [(0, 0.1), (0.01, 0.25), (0.04, 0.6), (0.15, 1)])
def test_the_shortcut_gives_the_rows_and_the_state_of_the_general_code(odd, most_general):
    events = general = 0
    for seed in range(25):
        traffic = RandomTraffic(seed, odd)
        batches = [[traffic.next_event() for _ in range(size)] for size in (120, 7, 60, 60)]
        expected, count = paired(batches, lambda pairer, parsed: list(map(pairer.feed, parsed)))
        found, rest = paired(batches, lambda pairer, parsed: pairer.feed_until_full(parsed, None))
        assert found == expected
        events, general = events + count, general + rest
    assert general < events * most_general
