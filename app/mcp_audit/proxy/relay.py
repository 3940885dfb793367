"""The ASGI application."""

from starlette.types import Receive, Scope, Send

from mcp_audit.capture.recorder import Recorder
from mcp_audit.proxy.claims import Claims
from mcp_audit.proxy.exchange import Exchange
from mcp_audit.proxy.inbound import Inbound
from mcp_audit.proxy.replicas import SharedRecord
from mcp_audit.proxy.sessions import Sessions
from mcp_audit.proxy.site import Site
from mcp_audit.settings import state


class Relay:
    def __init__(self, site: Site, recorder: Recorder, shared: SharedRecord | None = None) -> None:
        self.recorder = recorder
        self.sessions = Sessions(Claims(state.folder(site.settings.home / "claims")), shared)
        self._under_way: set[Exchange] = set()
        self.use(site)

    def use(self, site: Site) -> None:
        self.site = site
        self.recorder.redactor = site.redactor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self.recorder, self.sessions, Inbound(self.site, scope), receive, send)
        self._under_way.add(exchange)
        try:
            await exchange.run()
        except BaseException as error:
            await exchange.end(error)
        finally:
            self._under_way.remove(exchange)

    def has_calls(self) -> bool:
        return not all(exchange.only_listens() for exchange in self._under_way)
