"""The step for `on_drift = "block"`: hides and refuses a tool that is new or changed, until someone accepts it."""

from collections.abc import Callable
from typing import Final, Self

from mcp_audit.base import offload, times
from mcp_audit.base.settings import Settings
from mcp_audit.protocol.pairing.names import digest, tool_key
from mcp_audit.relay.pipeline.refusal import DENIED, Refusal, refuse
from mcp_audit.relay.pipeline.step import Request, Response
from mcp_audit.relay.pipeline.tool_filter import ListStep, ToolList
from mcp_audit.relay.policy.baselines import Baselines, ServerBaseline
from mcp_audit.relay.policy.definitions import define

RULE: Final = "on_drift"
_MOST_PAGES: Final = 256

_Digests = dict[str, str]


class DriftBlock(ListStep):
    name = "on_drift"

    def __init__(self, settings: Settings, previous: Self | None) -> None:
        self._settings = settings
        self._baselines = Baselines(settings)
        self._pages: dict[str, list[_Digests]] = {}
        self._compared: dict[tuple[str, str], ServerBaseline | None] = {}
        """For each server and page, the baseline as it was after the indexer had compared that page."""
        self._uncompared: dict[str, tuple[int, set[str]]] = previous._uncompared if previous else {}
        """For each server, when tools were hidden without the indexer's verdict, and which."""

    async def on_request(self, request: Request) -> Refusal | None:
        server = request.sender.server
        if not self._settings.blocks_drift(server):
            return None
        for message in request.messages():
            if (message.method or "").casefold() == "tools/call" and (
                reason := await self._reason_to_refuse(server, message.params.name or "")
            ):
                request.decided_by(bytes(message.id), RULE)
                return refuse(request.summary, DENIED, reason)
        return None

    async def on_response(self, response: Response) -> bytes | None:
        sender = response.sender
        if not self._settings.blocks_drift(sender.server) or not (page := ToolList.of(response)):
            return None
        key = sender.server, digest(bytes(response.message.result.tools))
        listed = list(zip(page.names, await self._digests(key[1], page, response), strict=True))
        baseline = self._baselines.current().servers.get(sender.server)
        is_compared = _is_as_accepted(baseline, listed) or (key in self._compared and self._compared[key] == baseline)
        if not is_compared and (is_compared := await self._baselines.catch_up()):
            self._compared[key] = baseline = self._baselines.current().servers.get(sender.server)
        hidden = {name for name, digests in listed if not _may_be_shown(baseline, name, digests, is_compared)}
        if not is_compared:
            _, earlier = self._uncompared.get(sender.server, (0, set()))
            accepted = {name for name in hidden if name and baseline and tool_key(name) in baseline.tools}
            self._uncompared[sender.server] = times.now(), earlier | accepted
        return page.without(hidden, private=bool(hidden))

    async def _reason_to_refuse(self, server: str, tool: str) -> str | None:
        if not await self._baselines.load_once():
            return "mcp-audit cannot read the accepted tools from its record, so it refuses tool calls for now."
        published = self._baselines.current()
        since, uncompared = self._uncompared.get(server, (0, set()))
        if since and published.indexed_until > since:
            uncompared = set()
            del self._uncompared[server]
        baseline, key = published.servers.get(server), tool_key(tool)
        if baseline is None or (key in baseline.tools and key not in baseline.changed and tool not in uncompared):
            return None
        return f"The tool {key} is new or has changed, and is blocked until an operator accepts it."

    async def _digests(self, page_digest: str, page: ToolList, response: Response) -> list[_Digests]:
        """The baseline is made from redacted text, so the list is redacted before it is compared."""
        if page_digest not in self._pages:
            if len(self._pages) >= _MOST_PAGES:
                self._pages, self._compared = {}, {}
            entries, redact = list(map(bytes, page.entries)), response.sender.redact or bytes
            self._pages[page_digest] = await offload.run_if_large(len(response.data), _digest_entries, entries, redact)
        return self._pages[page_digest]


def _digest_entries(entries: list[bytes], redact: Callable[[bytes], bytes]) -> list[_Digests]:
    return [define(redact(entry), []).digests for entry in entries]


def _is_as_accepted(baseline: ServerBaseline | None, listed: list[tuple[str | None, _Digests]]) -> bool:
    if baseline is None:
        return False
    for name, digests in listed:
        accepted = baseline.tools.get(key := tool_key(name or ""))
        if accepted is None or accepted.digests != digests or key in baseline.changed:
            return False
    return True


def _may_be_shown(baseline: ServerBaseline | None, name: str | None, digests: _Digests, is_compared: bool) -> bool:
    key = tool_key(name or "")
    if baseline is None or key not in baseline.tools or key in baseline.changed:
        return False
    accepted = baseline.tools[key].digests
    # Protocol revisions differ in their fields, and in how they wrap an output schema. Only the indexer judges that.
    return all(
        accepted.get(field) == value or (is_compared and field == "outputSchema") for field, value in digests.items()
    )
