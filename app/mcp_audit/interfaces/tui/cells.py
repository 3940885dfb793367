"""Formats times, statuses and payloads for table cells."""

import re
from contextlib import suppress
from datetime import UTC, datetime

import msgspec

from mcp_audit.base import text
from mcp_audit.interfaces.tui.paint import Spans, Tone
from mcp_audit.protocol.constants import FAILURES, MESSAGE_KINDS
from mcp_audit.protocol.jsontext import UNREADABLE
from mcp_audit.record.store.views import Call, Frame

SUBSCRIPTION = "subscriptions/listen"
ARROWS = {"c2s": "→", "s2c": "←", None: " "}
WAITING = {
    "input": "waits for input from the client",
    "task": "runs as a task",
    "resume": "waits for the client to resume its stream",
    "subscription": "an open subscription",
}

_STATUS_TONES: dict[str | None, Tone] = {"ok": "good", "pending": "warn"}
_ENVELOPE = re.compile(r'\{.{0,200}?"(?:params|result|error)": ?')
_META = re.compile(r',?"_meta": ?\{(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})*\}')


class Clock:
    """The current time for running timers. It stops while the viewer is paused."""

    def __init__(self, slow_seconds: float) -> None:
        self.slow_ms = slow_seconds * 1000
        self.tick()

    def tick(self) -> None:
        self.now = datetime.now(UTC)

    def since(self, start: datetime) -> float:
        return max(0.0, (self.now - start).total_seconds() * 1000)

    def when(self, at: datetime, precise: bool = False) -> Spans:
        if at.date() != self.now.date():
            return [(f"{at:%Y-%m-%d %H:%M:%S}", "muted")]
        return [(f"{at:%H:%M:%S.%f}"[:-3] if precise else f"{at:%H:%M:%S}", "muted")]

    def took(self, call: Call | Frame, start: datetime) -> Spans:
        """A call's latency or, while it is pending, a running timer."""
        running = call.status == "pending"
        ms = self.since(start) if running else call.duration_ms
        shown = timer(ms or 0) if running else text.duration(ms)
        if ms is None or call.method == SUBSCRIPTION:
            return [(shown, "muted")]
        return [("slow ", "warn"), (shown, "warn")] if ms >= self.slow_ms else [(shown, "plain")]


def timer(ms: float) -> str:
    """Always shows seconds, so that the timer visibly runs."""
    if ms < 60_000:
        return f"{ms / 1000:.1f} s"
    minutes, seconds = divmod(int(ms / 1000), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"


def status_tone(status: str | None) -> Tone:
    return "bad" if status in FAILURES else _STATUS_TONES.get(status, "muted")


def status(call: Call | Frame) -> Spans:
    if call.status == "pending" and call.method == SUBSCRIPTION:
        return [("open", "muted")]
    return [(call.status or "", status_tone(call.status))]


def name(method: str | None, tool: str | None) -> Spans:
    if method == "tools/call" and tool:
        return [(tool, "strong")]
    label = (method or "").removeprefix("notifications/")
    return [(f"{label} " if method and tool else label, "plain"), (tool or "", "muted")]


def count(number: int, tone: Tone = "plain") -> Spans:
    return [(f"{number:,}", tone if number else "muted")]


def plain(value: object, tone: Tone = "plain") -> Spans:
    return [("" if value is None else str(value), tone)]


def matched_text(row: Call | Frame) -> Spans:
    """Empty unless a search found text in the row."""
    match = getattr(row, "match", None)
    return [(match.before, "muted"), (match.text, "match"), (match.after, "muted")] if match else []


def gist(frame: Frame) -> str:
    """A one-line summary: the frame's text if it has any, or else its JSON without the JSON-RPC envelope."""
    words = frame.gist()
    if frame.kind not in MESSAGE_KINDS:
        return words
    if frame.truncated and (envelope := _ENVELOPE.match(words)):
        return words[envelope.end() :]
    if frame.kind == "req":
        return _META.sub("", words[:2000], 1).replace("{,", "{", 1)
    with suppress(*UNREADABLE):
        match msgspec.json.decode(words):
            case [{"type": "text", "text": str(said)}] | {"code": int(), "message": str(said)}:
                return " ".join(said[:500].split())
            case {"progressToken": _, "progress": done, **rest}:
                amount = f"{done}/{rest['total']}" if rest.get("total") else done
                return f"{amount} {rest.get('message') or ''}"
    return words


def plural(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"
