"""Checks each result against the type that its revision gives it."""

import re
from collections.abc import Callable, Iterable
from functools import cache

import msgspec
from msgspec import Raw

from mcp_audit.protocol.events import Kinds
from mcp_audit.protocol.jsontext import UNREADABLE, readable
from mcp_audit.protocol.messages import NO_ERROR, Message, Result, SalvagedMessage, elements, pick
from mcp_audit.protocol.pairing.batch import ParsedFrame
from mcp_audit.record.findings.rules.base import Fault, Rule, UncheckedError
from mcp_audit.record.findings.rules.result_types import RESULTS, STATELESS_RESULTS, Content
from mcp_audit.record.findings.session_state import SessionState

RULES = [Rule("result-shape", "protocol", "A result has the fields and types that its revision defines.")]

Decode = Callable[[bytes], object]

_decode_content = msgspec.json.Decoder(list[Content]).decode
_MISSING = re.compile(r"Object missing required field `([^`]*)`")
_EXPECTED = re.compile(r"Expected `([^`]*)`, got `(\w+)`")
_FORMAT = re.compile(r"Field `(\w+)` (is not [\w ]+?)(?: - |\Z)")
_MARKER = re.compile(rb'"\[redacted:(\w+)\](?:\[redacted:\w+\])*"')
_OF_ANY_TYPE = ("omitted", "custom")
"""The kinds of secret that settings pick by their place. In MCP's own fields, all others are found in strings."""
_PATH = re.compile(r" - at `\$([^`]*)`\Z")
_STEP = re.compile(r"\.([^.\[]+)|\[(\d+)\]|\[\.\.\.\]")


def check(seen: ParsedFrame, state: SessionState) -> Iterable[Fault]:
    if seen.message is None or seen.frame.truncated:
        return ()
    return faults(seen.frame.method, seen.message, seen.data, state.version, seen.secrets)


def faults(
    method: str | None, message: Message, data: bytes, handshake_version: str, secrets: Kinds = ()
) -> Iterable[Fault]:
    if message.error is not NO_ERROR or method not in RESULTS:
        return ()
    result = message.result
    if not isinstance(message, SalvagedMessage) and _is_plain(method, result):
        return ()
    if result.task or result.task_id or result.result_type == "input_required":
        return ()
    decode = _response_decoder(method, bool(result.result_type and not handshake_version))
    if fault := type_fault(decode, data, secrets):
        return [("result-shape", f"In the answer to {method}, {fault}.")]
    return ()


def _is_plain(method: str, result: Result) -> bool:
    """Spares the commonest results a second pass over all their bytes. Parsing has checked their other fields."""
    if method != "tools/call":
        return False
    if result.structured_content and memoryview(result.structured_content)[0] != ord("{"):
        return False
    if text := result.only_text:
        return memoryview(text)[0] == ord('"')
    try:
        _decode_content(result.content)
    except UNREADABLE:
        return False
    return True


@cache
def _response_decoder(method: str, stateless: bool) -> Decode:
    result_type = (STATELESS_RESULTS if stateless else RESULTS)[method]
    return msgspec.json.Decoder(msgspec.defstruct("Response", [("result", result_type)], gc=False)).decode


def type_fault(decode: Decode, document: bytes, secrets: Kinds = ()) -> str | None:
    """The first place at which the document is not of the decoder's type. The text quotes nothing of the document."""
    try:
        try:
            decode(document)
        except msgspec.DecodeError:
            decode(document := readable(document))
    except msgspec.ValidationError as error:
        return _described(str(error), document, secrets)
    except RecursionError:
        raise UncheckedError("A message is nested too deeply to be checked.") from None
    except UNREADABLE:
        pass  # Other rules report text that is not JSON.
    return None


def _described(error: str, document: bytes, secrets: Kinds) -> str | None:
    path = found[1] if (found := _PATH.search(error)) else ""
    place = re.sub(r"\[\d+\]", "[]", path).removeprefix(".")
    if missing := _MISSING.match(error):
        return f"{place}.{missing[1]} is missing".removeprefix(".")
    if wrong_format := _FORMAT.match(error):
        return f"{place}.{wrong_format[1]} {wrong_format[2]}"
    if b'"[redacted' in document and _may_hide_type(document, path, secrets):
        return None
    if expected := _EXPECTED.match(error):
        return f"{place} is of type {expected[2]}, not {expected[1].removesuffix(' | null')}"
    return f"{place} has a value that is not allowed"


def _may_hide_type(document: bytes, path: str, secrets: Kinds) -> bool:
    """Whether a marker at the path may have replaced something other than a string."""
    value: Raw | bytes = document
    for name, index in _STEP.findall(path):
        if index:
            value = elements(value, int(index) + 1)[-1]
        elif name:
            (value,) = pick(value, name)
        else:  # The error does not say which member of this object is meant.
            return re.search(rb':\s*"\[redacted', bytes(value)) is not None
    if not (marker := _MARKER.fullmatch(bytes(value))):
        return False
    kind = dict(secrets).get(marker[1].decode())
    return kind is None or kind in _OF_ANY_TYPE
