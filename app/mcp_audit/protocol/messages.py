"""JSON-RPC messages, read only as deep as the recorder needs. Bulky parts stay `Raw`."""

import re
from codecs import BOM_UTF8
from contextlib import suppress
from functools import cache
from itertools import islice
from typing import Any, Final, Literal, TypeVar

import msgspec
from msgspec import Raw, Struct, field

from mcp_audit.protocol.constants import Kind
from mcp_audit.protocol.jsontext import UNREADABLE, is_json, readable, values

MOST_MESSAGES: Final = 30_000
"""How many messages of one body are taken apart. A body with more is treated as one unreadable payload."""

_PREFIX: Final = "io.modelcontextprotocol/"
_ABSENT: Final = Raw()
_BATCH_START: Final = re.compile(rb"(?:\xef\xbb\xbf)?\s*+\[")


class Part(Struct, frozen=True, gc=False, rename="camel"):
    """A part of a message. A field that is absent or of the wrong type has its default."""


class Task(Part, frozen=True):
    task_id: str | None = None
    status: str | None = None
    status_message: str | None = None


class Meta(Part, frozen=True):
    progress_token: Raw = _ABSENT
    traceparent: str | None = None
    protocol_version: str | None = field(default=None, name=_PREFIX + "protocolVersion")
    client_info: Raw = field(default=_ABSENT, name=_PREFIX + "clientInfo")
    client_capabilities: Raw = field(default=_ABSENT, name=_PREFIX + "clientCapabilities")
    server_info: Raw = field(default=_ABSENT, name=_PREFIX + "serverInfo")
    subscription_id: Raw = field(default=_ABSENT, name=_PREFIX + "subscriptionId")
    log_level: str | None = field(default=None, name=_PREFIX + "logLevel")
    related_task: Task | None = field(default=None, name=_PREFIX + "related-task")


NO_META: Final = Meta()


class Params(Task, frozen=True):
    name: str | None = None
    uri: str | None = None
    arguments: Raw = _ABSENT
    meta: Meta = field(default=NO_META, name="_meta")
    cursor: str | None = None
    request_id: Raw = _ABSENT
    reason: str | None = None
    progress_token: Raw = _ABSENT
    progress: float | None = None
    request_state: str | None = None
    raw_input_responses: Raw = field(default=_ABSENT, name="inputResponses")
    protocol_version: str | None = None
    client_info: Raw = _ABSENT
    capabilities: Raw = _ABSENT
    result: Raw = _ABSENT
    error: Raw = _ABSENT

    @property
    def input_responses(self) -> dict[str, Raw] | None:
        return _inputs(self.raw_input_responses) if self.raw_input_responses else None


class Result(Task, frozen=True):
    is_error: bool = False
    result_type: str | None = None
    content: Raw = _ABSENT
    structured_content: Raw = _ABSENT
    meta: Meta = field(default=NO_META, name="_meta")
    request_state: str | None = None
    raw_input_requests: Raw = field(default=_ABSENT, name="inputRequests")
    task: Task | None = None
    result: Raw = _ABSENT
    error: Raw = _ABSENT
    tools: Raw = _ABSENT
    next_cursor: str | None = None
    ttl_ms: float | None = None
    cache_scope: str | None = None
    protocol_version: str | None = None
    server_info: Raw = _ABSENT
    capabilities: Raw = _ABSENT
    instructions: str | None = None

    @property
    def input_requests(self) -> dict[str, Raw] | None:
        return _inputs(self.raw_input_requests) if self.raw_input_requests else None

    @property
    def only_text(self) -> Raw:
        """The `text` of the content, if that is one plain text block. Ask for this first: `content` is then not raw."""
        return _ABSENT


class _TextBlock(Part, frozen=True, forbid_unknown_fields=True):
    type: Literal["text"]
    text: Raw


class _TextResult(Result, frozen=True):
    """Most results are one block of text. Reading that with the message spares the checks further passes over it."""

    content: tuple[_TextBlock] = _ABSENT  # type: ignore[assignment]

    @property
    def only_text(self) -> Raw:
        return self.content[0].text if self.content else _ABSENT


class Failure(Part, frozen=True):
    code: int | None = None
    message: str | None = None


class Implementation(Part, frozen=True):
    name: str | None = None
    version: str | None = None


NO_PARAMS: Final = Params()
NO_RESULT: Final = Result()
NO_ERROR: Final = Failure()


class Message(Part, frozen=True):
    """Tell an absent `params`, `result` or `error` by identity: `message.error is NO_ERROR`."""

    jsonrpc: str | None = None
    id: Raw = _ABSENT
    method: str | None = None
    params: Params = NO_PARAMS
    result: Result = NO_RESULT
    error: Failure = NO_ERROR

    @property
    def kind(self) -> Kind:
        if self.method is not None:
            return "req" if self.id else "notif"
        return "invalid" if self.result is NO_RESULT and self.error is NO_ERROR else "resp"


class SalvagedMessage(Message, frozen=True):
    """One that was not strict JSON, or had a field of the wrong type. Checks for either can pass over all others."""


class _UsualMessage(Message, frozen=True):
    jsonrpc: Literal["2.0"] | None = None
    result: _TextResult = NO_RESULT  # type: ignore[assignment]


P = TypeVar("P", bound=Part)

_message = msgspec.json.Decoder(Message).decode
_usual_message = msgspec.json.Decoder(_UsualMessage).decode
_members = msgspec.json.Decoder(dict[str, Raw]).decode
_fields = cache(msgspec.structs.fields)


def parse(text: bytes) -> Message | None:
    """The one message in `text`, or None if it is not a JSON object. UTF-8 is not checked in the unread parts."""
    try:
        return _message(text)
    except UNREADABLE:
        try:
            return _salvage(readable(text), SalvagedMessage)
        except UNREADABLE:
            return None


def parse_usual(text: bytes) -> Message | None:
    """The one message in `text`, if it is well formed and any `content` of its result is a single block of text."""
    try:
        return _usual_message(text)
    except UNREADABLE:
        return None


def split(body: bytes, most: int = MOST_MESSAGES) -> list[tuple[bytes, Message | None]]:
    """Each member of a batch or line of JSON Lines, or else the whole body, with the message that it holds."""
    try:
        return [(body, _message(body))]
    except UNREADABLE:
        pass
    text = body.removeprefix(BOM_UTF8)
    mended = readable(text)
    with suppress(*UNREADABLE):
        return [(text, _salvage(mended, SalvagedMessage))]
    if 0 < len(spans := _member_spans(mended, most + 1)) <= most:
        return [(text[start:end].strip(), parse(text[start:end])) for start, end in spans]
    return [(body, None)]


def is_batch(body: bytes) -> bool:
    return _BATCH_START.match(body) is not None


def is_rpc(body: bytes) -> bool:
    """Whether the body of an HTTP error is JSON-RPC, and not a gateway's or an OAuth check's own JSON."""
    if is_batch(body) and b'"jsonrpc"' in body:
        return True
    return any(message and (message.jsonrpc or message.method) for _, message in split(body, most=100))


def _member_spans(text: bytes, most: int) -> list[tuple[int, int]]:
    if opening := _BATCH_START.match(text):
        return list(islice(values(text, opening.end(), b","), most)) if is_json(text) else []
    spans = list(islice(values(text), most))
    is_lines = spans and spans[-1][1] == len(text) and text.lstrip().startswith(b"{")
    return spans if is_lines else []


def part(text: Raw | bytes, shape: type[P]) -> P:
    """Read a raw part of a message as far as it has the given shape."""
    try:
        return _salvage(text, shape)
    except UNREADABLE:
        return shape()


def members(text: Raw | bytes) -> dict[str, Raw]:
    """The members of a JSON object, unread; none for anything else."""
    try:
        return _members(text)
    except UNREADABLE:
        with suppress(*UNREADABLE):
            return _members(readable(bytes(text)))
    return {}


def pick(text: Raw | bytes, *names: str) -> tuple[Raw, ...]:
    """The named members of a JSON object, unread; an absent one is empty. Its other members take no memory."""
    try:
        return _pick(text, names)
    except UNREADABLE:
        with suppress(*UNREADABLE):
            return _pick(readable(bytes(text)), names)
    return (_ABSENT,) * len(names)


def elements(array: Raw | bytes, most: int) -> list[bytes]:
    """The first elements of a JSON array; none for anything else."""
    text = bytes(array)
    spans = values(text, 1, b",") if text.startswith(b"[") else ()
    return [text[start:end].strip() for start, end in islice(spans, most)]


def _inputs(raw: Raw) -> dict[str, Raw] | None:
    """None unless it is an object. One with very many members counts as empty: each would take a hundred bytes."""
    text = bytes(raw)
    if not text.startswith(b"{"):
        return None
    return members(text) if text.count(b":") <= 10 * MOST_MESSAGES else {}


def _pick(text: Raw | bytes, names: tuple[str, ...]) -> tuple[Raw, ...]:
    return msgspec.structs.astuple(_picker(names).decode(text))


@cache
def _picker(names: tuple[str, ...]) -> "msgspec.json.Decoder[Struct]":
    fields = [(f"member_{number}", Raw, field(default=_ABSENT, name=name)) for number, name in enumerate(names)]
    return msgspec.json.Decoder(msgspec.defstruct("Members", fields))


def _salvage(text: Raw | bytes, shape: type[P]) -> P:
    """Read the fields that have the right type, and leave the others at their defaults."""
    specs, fields = _fields(shape), dict[str, Any]()
    for spec, raw in zip(specs, _pick(text, tuple(spec.encode_name for spec in specs)), strict=True):
        if not raw:
            continue
        if isinstance(spec.default, Part):
            if spec.name == "result" or bytes(raw) != b"null":
                fields[spec.name] = part(raw, type(spec.default))
        else:
            with suppress(msgspec.ValidationError):
                fields[spec.name] = msgspec.json.decode(raw, type=spec.type)
    return shape(**fields)


def id_text(raw: Raw) -> str:
    """An id or token as JSON text in one spelling, so that `1` and `"1"` differ."""
    text = str(raw, "utf-8", "replace")
    if "\\" in text:
        with suppress(*UNREADABLE):
            text = msgspec.json.encode(msgspec.json.decode(text)).decode()
    return text
