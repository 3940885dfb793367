"""What the access log says of a command."""

import re
from typing import Final

import click

from mcp_audit.record.access_log import Topic, Visitor
from mcp_audit.record.opening import OpenRecord

_READING: Final = (
    "sessions calls show tail stats trails secrets follow diff mock replay approvals rules check baseline risks"
)
TOPICS: Final[dict[str, Topic]] = {
    **dict.fromkeys(_READING.split(), "access/read"),
    **dict.fromkeys(("export", "backup", "copy"), "access/export"),
}
"""`verify` and `checkpoint` have no entry: they show no traffic, and must not change the chain that they report on."""

_IDS: Final = ("some_id", "session_id", "session", "trace_id", "before", "after", "call_id", "server")
_NUMBER: Final = re.compile(r"s?[0-9]{1,9}")


async def log_command(record: OpenRecord, context: click.Context, topic: Topic | None) -> None:
    """Only ids and the filter are logged. Other arguments may be credentials."""
    words, given = context.command_path.removeprefix(context.find_root().command_path).split(), context.params
    name = words[0] if words else ""
    is_proof = name == "checkpoint" and given.get("session")
    topic = topic or ("access/export" if is_proof else TOPICS.get(name))
    if topic and await record.last_frame_id():
        ids = [str(given[each]) for each in _IDS if given.get(each)]
        what = " ".join([*words, *ids])
        if given.get("find"):
            what += " --find"
        details = {"what": what, "q": given.get("query"), "format": given.get("format_name")}
        has_free_text = bool(details["q"] or details["format"]) or not all(map(_NUMBER.fullmatch, ids))
        await record.access_log.add(topic, Visitor.local("command"), details, has_free_text=has_free_text)
        record.access_log.close()
        await record.index_access_log()
