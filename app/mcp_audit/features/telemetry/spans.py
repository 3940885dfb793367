"""Sends a span for each call that one launch finishes. The record is the queue, so an outage costs no memory."""

import asyncio
import logging
import random
import re
from urllib.parse import urlsplit

from mcp_audit.base.errors import AuditError
from mcp_audit.base.settings import Settings
from mcp_audit.base.tasks import wait
from mcp_audit.base.text import printable
from mcp_audit.features.telemetry.conventions import CallSpan
from mcp_audit.features.telemetry.reading import spans_of
from mcp_audit.record.store import cursor
from mcp_audit.record.store.queries import Queries

log = logging.getLogger("mcp_audit")

_BATCH = 512
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0
_LONGEST_ASKED_PAUSE = 3600.0
_TRIES: dict[int | None, int] = {400: 1, 413: 1, 422: 1, 500: 4}
"""The statuses that the spans may have caused, and how often a single span is sent. After any other, spans wait."""


class Spans:
    def __init__(self, settings: Settings, launch: str) -> None:
        url = _traces_url(settings.otel.endpoint or "")
        _check_headers(settings.otel.headers)
        try:
            from mcp_audit.features.telemetry.collector import Collector
        except ImportError:
            raise AuditError("otel.endpoint needs the OpenTelemetry SDK. Install with the extra 'otel'.") from None
        self._collector = Collector(url, settings.otel.headers)
        self._host = urlsplit(url).netloc
        self._cursor = cursor.Cursor(settings, launch, "spans")
        self._failing = False

    async def follow(self, record: Queries, stopping: asyncio.Event) -> None:
        async for after, newest in self._cursor.new_ranges(record, stopping):
            while after < newest:
                finished, after = await record.database.read(self._cursor.finished_calls, after, newest, _BATCH)
                if not finished:
                    break
                if not await self._deliver(await spans_of(record, finished), stopping):
                    log.warning("Some spans were not sent. Write them with: mcp-audit export --format otlp")
                    return
                await asyncio.to_thread(cursor.save, self._cursor.path, after)

    async def _deliver(self, spans: list[CallSpan], stopping: asyncio.Event) -> bool:
        """Retry until each span is accepted, or refused on its own. False if a stop came first."""
        pause, refusals = _FIRST_PAUSE, 0
        while not (outcome := await asyncio.to_thread(self._collector.send, spans)).accepted:
            reason, tries = printable(outcome.reason), _TRIES.get(outcome.status)
            # A collector that refuses an empty request too is at fault itself.
            if tries and (await asyncio.to_thread(self._collector.send, [])).accepted:
                if half := len(spans) // 2:
                    return await self._deliver(spans[:half], stopping) and await self._deliver(spans[half:], stopping)
                if (refusals := refusals + 1) >= tries:
                    call = spans[0].attributes["mcp_audit.call.id"]
                    log.warning("The span of call %s is skipped, as %s refuses it. %s", call, self._host, reason)
                    return True
            if not self._failing:
                log.warning("The collector at %s takes no spans; they wait. %s", self._host, reason)
            self._failing = True
            if stopping.is_set():
                return False
            await wait(stopping, max(pause * random.uniform(0.8, 1), min(outcome.retry_after, _LONGEST_ASKED_PAUSE)))
            pause = min(2 * pause, _LONGEST_PAUSE)
        if outcome.rejected:
            reason = printable(outcome.reason)
            log.warning(
                "The collector at %s dropped %d of %d spans. %s", self._host, outcome.rejected, len(spans), reason
            )
        if self._failing:
            log.warning("The collector at %s takes spans again.", self._host)
        self._failing = False
        return True


def _traces_url(endpoint: str) -> str:
    """`endpoint` may be a collector's base URL or its traces URL."""
    try:
        url = urlsplit(endpoint.strip())
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise AuditError("otel.endpoint is not an HTTP URL. Give a collector's, such as http://localhost:4318.")
    if "@" in url.netloc:
        raise AuditError("otel.endpoint holds a user name. Put credentials in otel.headers.")
    return url._replace(path=url.path.rstrip("/").removesuffix("/v1/traces") + "/v1/traces").geturl()


def _check_headers(headers: dict[str, str]) -> None:
    """The HTTP client would refuse these on every try, and quote the secret in its reason."""
    for name, value in headers.items():
        if not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) and re.fullmatch(r"([!-~][ -~]*)?", value)):
            raise AuditError(f"otel.headers cannot send {name!r}. Use plain ASCII on one line, with no space first.")
