"""The settings that say who may read the record. After a reload, the admin listener gets them through a file."""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from mcp_audit import filters
from mcp_audit.base import files
from mcp_audit.base.errors import AuditError, suggestion
from mcp_audit.base.settings import Settings, state, values
from mcp_audit.base.settings.partial import PartialSettings
from mcp_audit.base.settings.proxy import Jwt
from mcp_audit.base.settings.readers import ReaderEntry
from mcp_audit.filters.scope import Scope
from mcp_audit.relay.http import keys
from mcp_audit.relay.policy.rule_list import blamed
from mcp_audit.relay.policy.validation import check_groups


class ReaderSettings(Struct, frozen=True):
    """Each key stands as its hash."""

    readers: dict[str, ReaderEntry]
    groups: dict[str, tuple[str, ...]]
    jwt: Jwt | None
    admin_audience: str | None
    caller_header: str | None
    trusted_proxies: tuple[str, ...]
    allow_hosts: tuple[str, ...]

    @classmethod
    def of(cls, settings: Settings) -> "ReaderSettings":
        """Raises AuditError for a reader that cannot work or is unsafe."""
        readers = {name: _checked(settings, name) for name in settings.readers}
        _refuse_shared_keys(settings, readers)
        return replace(cls(*(getattr(settings, name) for name in cls.__struct_fields__)), readers=readers)

    @classmethod
    def read(cls, file: Path) -> "ReaderSettings":
        return msgspec.json.decode(file.read_bytes(), type=cls, dec_hook=values.decode)

    def write(self, file: Path) -> None:
        with files.replacing(file) as output:
            output.write(msgspec.json.encode(self, enc_hook=values.encode))

    def applied_to(self, settings: Settings) -> Settings:
        return replace(settings, **asdict(self))

    def narrowed(self, partial: PartialSettings) -> "ReaderSettings":
        """After a failed reload: only the readers to whom the file still gives the same access."""
        meant, kept = partial.settings, {}
        ways = "jwt", "admin_audience", "caller_header", "trusted_proxies"
        signs_in_alike = all(getattr(self, name) == getattr(meant, name) for name in ways)
        for name, entry in self.readers.items():
            uses_groups = entry.group or "group" in filters.parse(entry.scope or "").keys
            if (uses_groups and self.groups != meant.groups) or not (entry.credential or signs_in_alike):
                continue
            with suppress(AuditError):
                if name in meant.readers and _hashed(name, meant.readers[name]) == entry:
                    kept[name] = entry
        return replace(self, readers=kept)

    def describe_loss(self, before: "ReaderSettings") -> str:
        lost = [name for name in before.readers if name not in self.readers]
        return f" These readers are refused from now on: {', '.join(lost)}." if lost else ""


def known_keys(settings: Settings) -> set[str]:
    """Callers' and readers' keys, for redaction. One that cannot be read is reported where it is used."""
    found = set()
    for entry in filter(None, (*settings.callers.values(), *(each.credential for each in settings.readers.values()))):
        with suppress(AuditError):
            if key := keys.with_key_read("", entry).key:
                found.add(key)
    return found


def _checked(settings: Settings, name: str) -> ReaderEntry:
    entry = settings.readers[name]
    with blamed(settings, f"readers.{name}"):
        Scope.parse(entry.scope)
        if not (entry.credential or (settings.jwt and settings.admin_audience) or settings.caller_header):
            raise AuditError(
                "Nobody can sign in as this reader. Give it a key, or set caller_header, or jwt and admin_audience."
            )
        if not settings.has_token_groups:
            check_groups(filters.parse(entry.scope or ""), settings.groups)
            if entry.group is not None and entry.group.casefold() not in map(str.casefold, settings.groups):
                advice = suggestion(entry.group, settings.groups) if settings.groups else "Add it under [groups]."
                raise AuditError(f"There is no group {entry.group!r}. {advice}")
    return _hashed(name, entry)


def _hashed(name: str, entry: ReaderEntry) -> ReaderEntry:
    if not entry.credential:
        return entry
    digest = keys.digest_of(keys.with_key_read(name, entry.credential, "readers"))
    return replace(entry, key=None, key_file=None, key_sha256=digest)


def _refuse_shared_keys(settings: Settings, readers: dict[str, ReaderEntry]) -> None:
    """An agent holds its caller's key, and must not be able to read the record with it."""
    if not readers:
        return
    holders = {keys.digest(state.admin_token(settings).encode()): "the admin token"}
    for name, caller in settings.callers.items():
        with suppress(AuditError):  # `serve` may run where the callers' key files are not.
            holders[keys.digest_of(keys.with_key_read(name, caller))] = f"callers.{name}"
    for name, entry in readers.items():
        if entry.key_sha256 in holders:
            raise AuditError(f"readers.{name} has the same key as {holders[entry.key_sha256]}. Give it its own.")
        if entry.key_sha256:
            holders[entry.key_sha256] = f"readers.{name}"
