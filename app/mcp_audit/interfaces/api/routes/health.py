"""`/healthz` and `/metrics`. They hold no payloads, and need no token."""

import shutil
from contextlib import suppress

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from mcp_audit.base.settings import running, state
from mcp_audit.interfaces.api.metrics import Snapshot
from mcp_audit.record.indexer.backlog import Backlog
from mcp_audit.record.opening import OpenRecord
from mcp_audit.record.store import health
from mcp_audit.record.store.database import StoreError

DEGRADED_LAG = 5.0
"""Seconds. An indexer that keeps up is less than one behind."""


async def _backlog(request: Request) -> Backlog:
    record: OpenRecord | None = request.app.state.record
    if record is None:
        return Backlog(state.journal_folder(request.app.state.settings), {})
    with suppress(StoreError):
        await record.refresh()
    return record.indexer.backlog


async def healthz(request: Request) -> Response:
    """Always 200: traffic goes on without the database, so its absence is no reason to restart the recorder."""
    record: OpenRecord | None = request.app.state.record
    reload_failed = running.reload_failed(request.app.state.settings.home)
    lag, set_aside = (await _backlog(request)).lag(), None
    with suppress(StoreError):
        set_aside = await record.database.read(health.count_set_aside) if record else None
    is_ok = record and not (record.indexer.problem or reload_failed) and lag < DEGRADED_LAG and set_aside == 0
    report = {"status": "ok" if is_ok else "degraded", "index_lag_seconds": lag, "set_aside": set_aside}
    if reload_failed:
        report["reload_failed"] = True
    return JSONResponse(report)


async def metrics(request: Request) -> Response:
    await request.app.state.readers.guard_metrics(request)
    record: OpenRecord | None = request.app.state.record
    backlog, figures = await _backlog(request), None
    folders = [backlog.folder]
    if record:
        if record.database.path:
            folders.append(record.database.path.parent)
        with suppress(StoreError):
            figures = await record.database.read(health.read, record.indexer.node_id, record.database.path)
    snapshot = Snapshot(
        figures, backlog.lag(), backlog.uncounted_gap(), min(shutil.disk_usage(folder).free for folder in folders)
    )
    snapshot.reload_failed = running.reload_failed(request.app.state.settings.home)
    return Response(generate_latest(snapshot), media_type=CONTENT_TYPE_PLAIN_0_0_4)


ROUTES = [Route("/healthz", healthz), Route("/metrics", metrics)]
