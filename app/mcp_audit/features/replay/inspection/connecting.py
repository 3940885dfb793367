"""Connects to the server that the command line names, and reads back what was recorded of it."""

import os
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing
from typing import TYPE_CHECKING, Final
from urllib.parse import urlsplit

from msgspec import Struct
from msgspec.structs import replace

from mcp_audit.base.errors import AuditError, suggestion
from mcp_audit.base.settings import Settings
from mcp_audit.base.settings.proxy import ServerSettings
from mcp_audit.base.users import local_user
from mcp_audit.features.replay import destinations
from mcp_audit.features.replay.conversation import NoAnswerError
from mcp_audit.features.replay.destinations import HttpDestination, Process
from mcp_audit.features.replay.inspection.client import Client, Destination
from mcp_audit.features.replay.inspection.questions import Answers
from mcp_audit.features.replay.link import ServerLink
from mcp_audit.features.replay.over_http import HttpLink
from mcp_audit.features.replay.over_stdio import StdioLink, environment
from mcp_audit.features.replay.views import Options
from mcp_audit.record.approvals.answers import ANSWERS
from mcp_audit.record.findings.tools.publishing import BASELINES
from mcp_audit.record.store.lookups import frames_of_run
from mcp_audit.record.store.views import Frame
from mcp_audit.relay.http.upstream import Upstream, web_url
from mcp_audit.relay.journal.recorder import Recorder
from mcp_audit.relay.journal.writer import new_launch
from mcp_audit.relay.redaction.known import known_secrets

if TYPE_CHECKING:
    from mcp_audit.record.opening import OpenRecord

_STDERR_LINES: Final = 5


class Target(Struct):
    address: str | None
    """A URL, or the name of a configured server."""
    command: Sequence[str]
    headers: Mapping[str, str]
    name: str | None
    protocol: str | None
    timeout: float
    """Seconds, for each request."""


class Connection:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.requests: list[Frame] = []
        """The client's own, as the record has them. They are filled in once the connection has ended."""


@asynccontextmanager
async def connect(record: "OpenRecord", target: Target, answers: Answers) -> AsyncIterator[Connection]:
    """A NoAnswerError, also from the body, becomes an AuditError that says what the server last wrote."""
    destination = _destination(record.settings, target)
    settings = replace(record.settings, name=destination.name or None, filter=None)
    since, failure = await record.last_frame_id(), None
    with closing(_recorder(settings, destination)) as recorder:

        def open_link(to: Destination) -> ServerLink:
            if isinstance(to, Process):
                return StdioLink(settings, recorder, to)
            return HttpLink(settings, recorder, to, local_user())

        connection = Connection(Client(destination, open_link, answers, target.timeout))
        async with BASELINES.while_running(record), ANSWERS.while_running(record):
            try:
                await connection.client.connect(target.protocol)
                yield connection
            except NoAnswerError as error:
                failure = error
            finally:
                await connection.client.close()
    await record.indexer.catch_up()
    stderr = deque[Frame](maxlen=_STDERR_LINES)
    async for frames in frames_of_run(record, "kind:req,stderr", recorder.run, after=since, preview=300):
        connection.requests += [each for each in frames if each.kind == "req" and each.direction == "c2s"]
        stderr += (each for each in frames if each.kind == "stderr")
    if failure:
        said = [*answers.unanswered, await _reason(record, connection, failure)]
        if stderr:  # Of the last process only, if there were two.
            lines = (each.pretty() for each in stderr if each.session_id == stderr[-1].session_id)
            said.append(f"Its stderr ends: {' | '.join(lines)}")
        raise AuditError(f"{destination.shown(recorder.redactor)}: {recorder.redactor.text(' '.join(said))}")


async def _reason(record: "OpenRecord", connection: Connection, failure: NoAnswerError) -> str:
    if failure.server_gone and isinstance(connection.client.destination, Process) and connection.requests:
        call = await record.call(connection.requests[-1].call_id or 0, preview=1)
        if call.status == "unanswered" and call.error:
            return f"The server ended before it answered {call.method}: {call.error.rstrip('.')}."
    return str(failure) if str(failure).endswith((".", "?")) else f"{failure}."


def _destination(settings: Settings, target: Target) -> Destination:
    if not target.address:
        if target.headers:
            raise AuditError("A command takes no --header. It gets this shell's environment.")
        return Process(target.name or "", target.command, None)
    if server := settings.servers.get(target.address):
        name = target.name or target.address
    elif "://" in target.address:
        server = ServerSettings(target.address)
        name = target.name or web_url(server.target, "target").netloc.decode()
    else:
        known = f" {suggestion(target.address, settings.servers)}" if settings.servers else ""
        raise AuditError(
            f"The target is neither a URL, such as http://localhost:3000/mcp, nor a configured server.{known} "
            "To run a command, put -- before it."
        )
    if server.command:
        endpoint = destinations.bridged(name, server)
    else:
        path = urlsplit(str(web_url(server.target, "target"))).path or "/"
        endpoint = HttpDestination(name, server, path, legacy=path.rstrip("/").endswith("/sse"))
    return destinations.with_headers(endpoint, Options(headers=dict(target.headers)), local=True)


def _recorder(settings: Settings, destination: Destination) -> Recorder:
    if isinstance(destination, Process):
        secrets = list(known_secrets(destination.command, environment(), settings))
    else:
        secrets = list(Upstream(destination.name, destination.server, settings).secrets)
    launch = new_launch()
    origin = {"caller": local_user(), "identity": "user", "instance": launch, "host_pid": os.getpid()}
    return Recorder(settings, secrets, launch, origin)
