"""Hands spans to a collector through the OpenTelemetry SDK."""

import base64
import logging
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from importlib.metadata import version
from typing import Any, NamedTuple

import requests
from opentelemetry.exporter.otlp.proto.http import trace_exporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.export import SpanExportResult
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanContext, SpanKind, Status, StatusCode, TraceFlags
from opentelemetry.util.re import parse_env_headers

from mcp_audit.features.telemetry.conventions import SERVICE, CallSpan

_TIMEOUT = 3
"""Seconds. This is also how long a silent collector can hold up a stop."""


class Outcome(NamedTuple):
    accepted: bool
    reason: str
    status: int | None = None
    """The HTTP status of a refusal."""
    retry_after: float = 0
    rejected: int = 0
    """How many spans of an accepted request the collector dropped."""


class Collector:
    def __init__(self, url: str, headers: dict[str, str]) -> None:
        session = requests.Session()
        session.hooks["response"].append(self._keep)  # The SDK itself says only whether an export succeeded.
        self._exporter = trace_exporter.OTLPSpanExporter(
            url, headers=headers or None, timeout=_TIMEOUT, session=session
        )
        self._response: requests.Response | None = None
        self._resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME") or SERVICE})
        self._scope = InstrumentationScope(SERVICE, version("mcp-audit"))
        self._errors: list[str] = []
        self._secrets = sorted(set(_credentials(headers)), key=len, reverse=True)

    def send(self, spans: Sequence[CallSpan]) -> Outcome:
        """Blocks."""
        # The SDK logs every failed try. We collect those messages instead, and log one for a whole outage.
        logger, self._errors = logging.getLogger(trace_exporter.__name__), []
        logger.addFilter(self._collect)
        self._response = None
        try:
            result = self._exporter.export([self._readable(span) for span in spans])
        finally:
            logger.removeFilter(self._collect)
        outcome = self._outcome(result)
        return outcome._replace(reason=self._without_secrets(outcome.reason))

    def _without_secrets(self, reason: str) -> str:
        """A collector may quote the credentials that it was sent. A short one counts only as a whole word."""
        for secret in self._secrets:
            reason = re.sub(re.escape(secret) if len(secret) >= 8 else rf"\b{re.escape(secret)}\b", "[hidden]", reason)
        return reason

    def _outcome(self, result: SpanExportResult) -> Outcome:
        reason = next(iter(self._errors), "No reason was given.")
        if (response := self._response) is None:
            return Outcome(False, reason)
        if response.status_code >= 300:  # The SDK takes a redirect for a success, and does not follow it.
            return Outcome(False, f"It answered HTTP {response.status_code}.", response.status_code, _delay(response))
        if result is SpanExportResult.FAILURE:
            return Outcome(False, reason)
        answer = ExportTraceServiceResponse()
        with suppress(Exception):  # Some collectors answer with JSON or text.
            answer.ParseFromString(response.content)
        return Outcome(True, answer.partial_success.error_message, rejected=answer.partial_success.rejected_spans)

    def _keep(self, response: requests.Response, **_: Any) -> None:
        self._response = response

    def _collect(self, entry: logging.LogRecord) -> bool:
        self._errors.append(entry.getMessage())
        return False

    def _readable(self, span: CallSpan) -> ReadableSpan:
        """A tracer would generate new ids, and a span that is sent again must keep them."""

        def context(span_id: str, *, remote: bool) -> SpanContext:
            return SpanContext(int(span.ids.trace_id, 16), int(span_id, 16), remote, TraceFlags(TraceFlags.SAMPLED))

        return ReadableSpan(
            span.name,
            context(span.ids.span_id, remote=False),
            context(span.parent_id, remote=span.kind == "SERVER") if span.parent_id else None,
            self._resource,
            span.attributes,
            kind=SpanKind[span.kind],
            status=Status(StatusCode.ERROR if span.failed else StatusCode.UNSET),
            start_time=span.start_ns,
            end_time=span.end_ns,
            instrumentation_scope=self._scope,
        )


def _credentials(headers: dict[str, str]) -> Iterator[str]:
    """The value of each header that the user set, without its scheme. Also the password in Basic credentials."""
    values = list(headers.values())
    for variable in ("OTEL_EXPORTER_OTLP_HEADERS", "OTEL_EXPORTER_OTLP_TRACES_HEADERS"):
        values += parse_env_headers(os.environ.get(variable, ""), liberal=True).values()
    for words in filter(None, map(str.split, values)):
        yield from words[1:] or words
        if words[0].lower() == "basic":
            with suppress(ValueError):
                yield from filter(None, base64.b64decode(words[-1]).decode().split(":", 1))


def _delay(response: requests.Response) -> float:
    """The seconds that `Retry-After` asks for, as a number or a date."""
    value = response.headers.get("retry-after", "").strip()
    if value.isdecimal():
        return float(value)
    date = parsedate_tz(value)
    return mktime_tz(date) - time.time() if date else 0
