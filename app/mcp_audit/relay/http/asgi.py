"""The proxy as an ASGI application."""

import asyncio
from typing import Any, Final
from urllib.parse import quote

from starlette.types import Message, Receive, Scope, Send

from mcp_audit.protocol.layouts import AnyFields
from mcp_audit.relay.http.client import RequestHead
from mcp_audit.relay.http.proxy import Proxy

_CLIENT_LEFT: Final = "The client disconnected."


class ProxyApp:
    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            raise ValueError(f"mcp-audit relays HTTP, not {scope['type']}.")
        head = RequestHead(
            scope["method"],
            scope.get("raw_path") or quote(scope["path"]).encode(),
            scope["query_string"],
            [(name.lower(), value) for name, value in scope["headers"]],
            scope.get("scheme", "http"),
            (scope.get("client") or ("",))[0],
        )
        task = asyncio.current_task()
        assert task
        client = _AsgiClient(receive, send, task)
        try:
            await self._proxy.handle(head, client)
        except asyncio.CancelledError as error:
            if _CLIENT_LEFT not in error.args:
                raise
        finally:
            client.stop_watching()


class _AsgiClient:
    """Once the body is read, a second task waits for the client to leave, and then cancels the exchange."""

    def __init__(self, receive: Receive, send: Send, task: asyncio.Task[Any]) -> None:
        self.task = task
        self._receive = receive
        self._send = send
        self._head: Message | None = None
        self._watcher: asyncio.Task[None] | None = None

    async def read(self) -> tuple[bytes, bool]:
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise asyncio.CancelledError(_CLIENT_LEFT)
        last = not message.get("more_body")
        if last:
            self._watcher = asyncio.create_task(self._watch())
        return message.get("body", b""), last

    def start(self, status: int, fields: AnyFields) -> None:
        self._head = {"type": "http.response.start", "status": status, "headers": list(fields)}

    async def write(self, chunk: bytes, last: bool) -> None:
        head, self._head = self._head, None
        if head:
            await self._send(head)
        if last:
            self.stop_watching()  # Servers report a finished reply as a disconnect too.
        await self._send({"type": "http.response.body", "body": chunk, "more_body": not last})

    def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.task.cancel(_CLIENT_LEFT)
