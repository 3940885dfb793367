"""Scripted servers on real sockets, and `mcp-audit http` as a process in front of them."""

import json
import os
import re
import select
import socket
import ssl
import struct
import subprocess
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import httpx
import psutil

from mcp_audit.base.net import free_port
from tests.support.cli import COMMAND, eventually

JSON = "Content-Type: application/json"
SSE = "Content-Type: text/event-stream"
ADMIN_TOKEN = "admin-token-for-tests"


def call(tool, rpc_id=1, **arguments):
    return {"jsonrpc": "2.0", "id": rpc_id, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}


def result(rpc_id=1, text="done"):
    return json.dumps(
        {"jsonrpc": "2.0", "id": rpc_id, "result": {"content": [{"type": "text", "text": text}]}}
    ).encode()


def event(data):
    return b"event: message\ndata: %b\n\n" % (data if isinstance(data, bytes) else json.dumps(data).encode())


@dataclass
class Received:
    """A request as a scripted server got it, with the means to answer."""

    method: str
    target: str
    headers: httpx.Headers
    body: bytes
    sock: socket.socket
    _sending: threading.Lock = field(default_factory=threading.Lock)

    @property
    def json(self):
        return json.loads(self.body)

    def _send_part(self, data):
        """A test may write while the script still does, which a TLS socket does not survive."""
        with self._sending:
            self.sock.sendall(data)

    def head(self, status, *headers):
        self._send_part("\r\n".join((f"HTTP/1.1 {status} Scripted", *headers, "\r\n")).encode())

    def reply(self, body=b"", status=200, *headers):
        lines = (f"HTTP/1.1 {status} Scripted", *(headers or [JSON]), f"Content-Length: {len(body)}", "\r\n")
        self.sock.sendall("\r\n".join(lines).encode() + body)

    def stream(self, *headers):
        self.head(200, *(headers or [SSE]), "Transfer-Encoding: chunked")

    def chunk(self, data):
        """An empty one ends the body."""
        self._send_part(b"%x\r\n%b\r\n" % (len(data), data))

    def wait_for_close(self):
        while self.sock.recv(4096):
            pass

    def close(self):
        self.sock.shutdown(socket.SHUT_RDWR)

    def reset(self):
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        raise ConnectionResetError


def answer(request):
    """The default script: an empty success for whatever was asked."""
    request.reply(result(request.json.get("id") if request.body.startswith(b'{"') else 1))


class Scripted:
    """An HTTP/1.1 server that hands each request to `script`, in a thread for each connection."""

    def __init__(self, script=answer, tls=None):
        self.script = script
        self.requests = []
        self.connections = set()
        self._tls = tls
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.port = self._listener.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sock in (self._listener, *self.connections):
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve(self, sock):
        with suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock = self._tls.wrap_socket(sock, server_side=True) if self._tls else sock
            self.connections.add(sock)
            with sock, sock.makefile("rb") as file:
                while start := file.readline().decode("latin-1").split():
                    headers = httpx.Headers([line.rstrip().split(b": ", 1) for line in iter(file.readline, b"\r\n")])
                    request = Received(*start[:2], headers, file.read(int(headers.get("content-length", 0))), sock)
                    self.requests.append(request)
                    self.script(request)
        self.connections.discard(sock)


@contextmanager
def serving(app, port=0):
    """Run an ASGI application in a thread, and give its URL."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, log_level="critical", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", port)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        eventually(lambda: server.started)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def splice(one, other):
    """Copy bytes both ways until either side closes."""
    while True:
        for source in select.select([one, other], [], [])[0]:
            if not (data := source.recv(2**16)):
                return
            (other if source is one else one).sendall(data)


def serving_as(certificate):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    certificate.configure_cert(context)
    return context


def egress_script(request):
    if request.method != "CONNECT":
        return answer(request)
    with socket.create_connection(("127.0.0.1", int(request.target.rpartition(":")[2]))) as onward:
        request.head(200)
        splice(request.sock, onward)
    return request.close()


class Proxy:
    """`mcp-audit http` with its state in `home`. `config` is the text of its settings file."""

    def __init__(self, home, *flags, config=None, env=None, port=0, wait=True, command=COMMAND, **popen):
        self.home = Path(home)
        self.home.mkdir(parents=True, exist_ok=True)
        if config is not None:
            self.configure(config)
        self._log = self.home.with_name(f"{self.home.name}.log")
        self._env = {**os.environ, "MCP_AUDIT_HOME": str(home), "MCP_AUDIT_ADMIN_TOKEN": ADMIN_TOKEN, **(env or {})}
        self.admin_url = f"http://127.0.0.1:{free_port()}"
        addresses = ("--listen", f"127.0.0.1:{port}", "--admin-listen", self.admin_url.removeprefix("http://"))
        with self._log.open("wb") as log:
            command = [*command, "http", *addresses, *map(str, flags)]
            self.process = subprocess.Popen(command, env=self._env, stdin=subprocess.DEVNULL, stderr=log, **popen)
        self._admin = httpx.Client(headers={"authorization": f"Bearer {ADMIN_TOKEN}"}, verify=False, timeout=30)
        self.client = httpx.Client(verify=False, trust_env=False, timeout=30)
        if wait:
            self.wait_until_ready()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def wait_until_ready(self):
        eventually(lambda: "Point clients at" in self.log or self.process.poll() is not None, 90)
        assert self.process.poll() is None, self.log
        listeners = psutil.Process(self.process.pid).net_connections()
        self.port = min((found.fd, found.laddr.port) for found in listeners if found.status == "LISTEN")[1]
        self.url = self.client.base_url = f"http://127.0.0.1:{self.port}"

    @property
    def log(self):
        return self._log.read_text()

    def configure(self, text):
        (self.home / "config.toml").write_text(text)

    def family(self):
        process = psutil.Process(self.process.pid)
        return [process, *process.children(recursive=True)]

    def stop(self):
        """Stop it gracefully, and return its exit status."""
        self.client.close()
        self._admin.close()
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        family = self.family()
        for process in family:
            process.kill()
        self.process.wait()

    def api(self, path, **params):
        return self._admin.get(f"{self.admin_url}/api/v1/{path}", params=params).raise_for_status().json()

    def items(self, kind, query=""):
        page = self.api(kind, q=query, limit=500)
        found = page["items"]
        while page["next_cursor"] and page["items"]:
            page = self.api(kind, q=query, limit=500, cursor=page["next_cursor"])
            found += page["items"]
        return found

    def calls(self, query="", count=1):
        """The finished calls that match, oldest first, once there are `count` of them."""
        return eventually(
            lambda: len(found := self.items("calls", f"{query} -status:pending")) >= count and found[::-1]
        )

    def recorded(self, query):
        """The one finished call that matches, with its frames."""
        [found] = self.calls(query)
        return self.api(f"calls/{found['id']}")

    def holds(self, secret):
        """Whether the log or any file of the state folder, its settings aside, has these bytes."""
        for path in (self._log, *self.home.rglob("*")):
            with suppress(OSError):
                if path.name != "config.toml" and secret.encode() in path.read_bytes():
                    return True
        return False

    def raw(self, request):
        """Send bytes on a new connection, and return the socket."""
        sock = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        sock.sendall(request)
        return sock


def http_request(target, body=b"", *headers, method="POST"):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = (f"{method} {target} HTTP/1.1", "Host: localhost", f"Content-Length: {len(body)}", *headers, "\r\n")
    return "\r\n".join(lines).encode() + body


def read_until(sock, pattern):
    received = b""
    while not re.search(pattern, received):
        data = sock.recv(2**16)
        assert data, f"closed after {received!r}"
        received += data
    return received
