"""The flight recorder for Model Context Protocol traffic."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mcp_audit.errors import AuditError as AuditError
    from mcp_audit.errors import NotFoundError as NotFoundError
    from mcp_audit.library.client import connect as connect
    from mcp_audit.library.record import AsyncRecord as AsyncRecord
    from mcp_audit.library.record import Record as Record
    from mcp_audit.library.record import open_record as open_record
    from mcp_audit.library.tracing import Trace as Trace
    from mcp_audit.library.tracing import record_event as record_event
    from mcp_audit.library.tracing import record_event_async as record_event_async
    from mcp_audit.library.tracing import trace as trace
    from mcp_audit.library.wrapping import traced as traced
    from mcp_audit.library.wrapping import wrap_agent as wrap_agent
    from mcp_audit.store.views import Call as Call
    from mcp_audit.store.views import CallDetail as CallDetail
    from mcp_audit.store.views import Frame as Frame
    from mcp_audit.store.views import Session as Session
    from mcp_audit.store.views import SessionDetail as SessionDetail
    from mcp_audit.store.views import Stats as Stats
    from mcp_audit.trails.views import Trail as Trail
    from mcp_audit.trails.views import TrailDetail as TrailDetail
else:
    # Each name is imported on first use: the shim, which starts here too, must load neither the SDK nor the store.
    _EXPORTS = {
        "errors": ("AuditError", "NotFoundError"),
        "library.client": ("connect",),
        "library.record": ("AsyncRecord", "Record", "open_record"),
        "library.tracing": ("Trace", "record_event", "record_event_async", "trace"),
        "library.wrapping": ("traced", "wrap_agent"),
        "store.views": ("Call", "CallDetail", "Frame", "Session", "SessionDetail", "Stats"),
        "trails.views": ("Trail", "TrailDetail"),
    }
    _MODULES = {name: module for module, names in _EXPORTS.items() for name in names}
    __all__ = sorted(_MODULES)

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return __all__
