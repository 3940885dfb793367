"""A record that holds only the given files, for the commands that read a file and leave the user's record alone."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec.structs import replace

from mcp_audit.base.files import temporary_folder
from mcp_audit.base.settings import Settings, state
from mcp_audit.base.settings.schema import Chain, Log, Omit, Otel, Retention
from mcp_audit.features.session_files import journal
from mcp_audit.features.session_files.capture import Capture
from mcp_audit.features.session_files.redaction import redacted
from mcp_audit.protocol.rows import FROM_FILE


@contextmanager
def temporary_record(settings: Settings) -> Iterator[Settings]:
    """The settings of an empty record that is deleted when the block ends. It sends and logs nothing."""
    key = settings.redact.fingerprint_key
    if not key and (settings.home / "redaction.key").is_file():  # So that the user's own secrets match their markers.
        key = state.secret(settings, "redaction.key")
    with temporary_folder(Path(tempfile.gettempdir()), "mcp-audit-") as folder:
        yield replace(
            settings,
            home=folder,
            db=None,
            redact=replace(settings.redact, fingerprint_key=key),
            omit=Omit(),
            chain=Chain(enabled=False),
            retention=Retention(),
            log=Log(),
            otel=Otel(),
            notify=(),
        )


def add(temporary: Settings, captures: list[Capture]) -> None:
    """Frames that a file's recorder lost are noted as our own would be, so that `check` fails for them."""
    gaps = [journal.note("recorder/gap", {})] if any(each.incomplete for each in captures) else []
    journal.append(temporary, redacted(temporary, captures), FROM_FILE, gaps)
