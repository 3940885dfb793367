"""Prometheus metrics, read from the store's counters for this node."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from mcp_audit.base import times
from mcp_audit.record.findings.rules.registry import KINDS
from mcp_audit.record.store.counters import BUCKETS
from mcp_audit.record.store.health import Health

_CALL = ("server", "method", "tool")
_BOUNDS = [floatToGoString(bound) for bound in (*BUCKETS, float("inf"))]  # type: ignore[no-untyped-call]

Values = Mapping[tuple[str, ...], float]


class Snapshot(Collector):
    """`health` is None while the database cannot be read. Metrics that do not need it are still reported."""

    def __init__(self, health: Health | None, lag: float, uncounted_gap: int, disk_free: int) -> None:
        self._health = health
        self._lag = lag
        self._uncounted_gap = uncounted_gap
        self._disk_free = disk_free
        self.reload_failed = False

    def collect(self) -> Iterator[Metric]:
        yield _gauge(
            "index_lag_seconds", "Age of the oldest frame that is not in the database yet.", (), {(): self._lag}
        )
        yield _gauge("disk_free_bytes", "Free space for the journal and a SQLite database.", (), {(): self._disk_free})
        yield _gauge("store_up", "Whether the database can be read.", (), {(): self._health is not None})
        yield _gauge("reload_failed", "Whether the last reload of the settings failed.", (), {(): self.reload_failed})
        if self._health:
            yield from self._counters(self._health)
            yield from self._gauges(self._health)

    def _counters(self, health: Health) -> Iterator[Metric]:
        def stored(name: str) -> Values:
            return health.counters.get(name, {})

        yield _counter("calls", "Finished calls.", (*_CALL, "status"), stored("calls"))
        yield _durations(stored("duration_sum"), stored("duration_bucket"))
        yield _counter("frames", "Recorded frames.", ("server", "direction", "kind"), stored("frames"))
        yield _counter("bytes", "Payload bytes, as sent.", ("server", "direction"), stored("bytes"))
        unrecorded = stored("unrecorded").get((), 0) + self._uncounted_gap
        yield _counter("unrecorded_frames", "Frames that were forwarded unrecorded.", (), {(): unrecorded})
        set_aside = stored("set_aside").get((), 0)
        yield _counter("set_aside_events", "Journal events that could not be indexed.", (), {(): set_aside})
        yield _counter(
            "notifications", "Notifications sent, and failed tries.", ("receiver", "outcome"), stored("notifications")
        )
        # A series that starts at zero lets an alert see the very first finding.
        zeros: Values = {(server, kind): 0 for server in _servers(health) for kind in KINDS}
        yield _counter("findings", "Findings of every kind.", ("server", "kind"), {**zeros, **stored("findings")})

    def _gauges(self, health: Health) -> Iterator[Metric]:
        for name, text, values in (
            ("calls_in_flight", "Pending calls, other than subscriptions.", health.in_flight),
            ("oldest_pending_seconds", "Age of the oldest request that awaits its answer.", health.oldest_pending),
            ("sessions_active", "Sessions that are connected, or were used in the last 30 minutes.", health.sessions),
        ):
            yield _gauge(name, text, ("server",), {(server,): values.get(server, 0) for server in _servers(health)})
        yield _gauge("set_aside_waiting", "Set-aside events that wait to be indexed.", (), {(): health.set_aside})
        yield _gauge("store_bytes", "Size of the database.", (), {(): health.store_bytes})


def _servers(health: Health) -> list[str]:
    return sorted({labels[0] for labels in health.counters.get("bytes", {})})


def _counter(name: str, text: str, labels: tuple[str, ...], values: Values) -> Metric:
    return _filled(CounterMetricFamily(f"mcp_audit_{name}", text, labels=labels), values)


def _gauge(name: str, text: str, labels: tuple[str, ...], values: Values) -> Metric:
    return _filled(GaugeMetricFamily(f"mcp_audit_{name}", text, labels=labels), values)


def _filled(family: CounterMetricFamily | GaugeMetricFamily, values: Values) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, float(value))
    return family


def _durations(sums: Values, buckets: Values) -> Metric:
    family = HistogramMetricFamily("mcp_audit_call_duration_seconds", "How long calls took.", labels=_CALL)
    for labels, total in sums.items():
        counts = accumulate(buckets.get((*labels, str(index)), 0) for index in range(len(_BOUNDS)))
        family.add_metric(labels, list(zip(_BOUNDS, counts, strict=True)), total / times.SECOND)
    return family
