"""The proxy for one server and one caller in this process, with no port. The library and replay send through it."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any, Final

import anyio
import httpx
from msgspec.structs import asdict, replace

from mcp_audit.base.settings import Settings
from mcp_audit.base.settings.proxy import ProxySettings
from mcp_audit.protocol.layouts import AnyFields
from mcp_audit.relay.http.client import RequestHead
from mcp_audit.relay.http.config import ProxyConfig
from mcp_audit.relay.http.headers import Fields
from mcp_audit.relay.http.proxy import Proxy
from mcp_audit.relay.journal.recorder import Recorder
from mcp_audit.relay.policy.rule_list import check_group_names

_INHERITED: Final = ("ca_file", "connect_timeout", "read_timeout", "egress_proxy", "http2", "max_body")
"""Of the proxy's settings. Its servers, credentials and callers do not apply here; rules do."""


def config_for(settings: Settings, caller: str | None, **own: Any) -> ProxyConfig:
    """`own` are the proxy settings of the one server."""
    check_group_names(settings)
    defaults = {name: value for name, value in asdict(ProxySettings()).items() if name not in _INHERITED}
    return ProxyConfig(replace(settings, **defaults | own), local_caller=caller)


class LocalReply:
    """Iterate over it for the body, and close it to hang up."""

    def __init__(self, proxy: Proxy, head: RequestHead, body: bytes) -> None:
        self.status, self.fields = 0, Fields()
        self.connect_error: str | None = None
        """Set if the server could not be reached. The reply is then the proxy's own 502."""
        self._body = body
        self._started = asyncio.Event()
        self._sending, self._chunks = anyio.create_memory_object_stream[tuple[bytes, bool]](2)
        self.task = asyncio.create_task(self._run(proxy, head))

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Raises httpx.ReadError if the reply breaks off."""
        async for chunk, last in self._chunks:
            yield chunk
            if last:
                return
        raise httpx.ReadError("The server did not finish its reply.")

    def close(self) -> None:
        if not self.task.cancelling():
            self.task.cancel()
        self.task.add_done_callback(lambda _: self._chunks.close())

    async def wait_for_head(self) -> None:
        self.task.add_done_callback(lambda _: self._sending.close())
        self.task.add_done_callback(lambda _: self._started.set())
        await self._started.wait()
        if not self.status:
            await self.task

    async def read(self) -> tuple[bytes, bool]:
        return self._body, True

    def start(self, status: int, fields: AnyFields) -> None:
        self.status, self.fields = status, list(fields)
        self._started.set()

    async def write(self, chunk: bytes, last: bool) -> None:
        await self._sending.send((chunk, last))

    async def _run(self, proxy: Proxy, head: RequestHead) -> None:
        failure = await proxy.handle(head, self)
        if isinstance(failure, httpx.ConnectError | httpx.ConnectTimeout | httpx.ProxyError):
            self.connect_error = proxy.config.routes.all[b""].upstream.explain(failure)


class LocalProxy:
    def __init__(self, config: ProxyConfig, recorder: Recorder) -> None:
        self._proxy = Proxy(config, recorder)
        self._open: set[LocalReply] = set()

    async def request(
        self, method: str, target: bytes, fields: Iterable[tuple[bytes, bytes]], body: bytes, scheme: str = "http"
    ) -> LocalReply:
        """`target` is a path with its query."""
        path, _, query = target.partition(b"?")
        head = RequestHead(method, path, query, [(name.lower(), value) for name, value in fields], scheme, "")
        self._open.add(reply := LocalReply(self._proxy, head, body))
        reply.task.add_done_callback(lambda _: self._open.discard(reply))
        try:
            await reply.wait_for_head()
        except BaseException:
            reply.close()
            raise
        return reply

    async def aclose(self) -> None:
        """Let each exchange record its end, so that the journal may be closed."""
        tasks = [reply.task for reply in self._open]
        for reply in self._open:
            reply.close()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*tasks, return_exceptions=True)
            for route in self._proxy.config.routes.all.values():
                await route.upstream.transport.aclose()
