"""The state folder: what lives where, and the secrets that are made on first use."""

import hashlib
import hmac
import os
import re
from contextlib import suppress
from pathlib import Path

from mcp_audit.base.errors import AuditError
from mcp_audit.base.files import private, sync
from mcp_audit.base.settings.schema import Settings
from mcp_audit.base.settings.values import CONNECTION_STRING

RECORDED = "recorded"


def folder(path: Path) -> Path:
    """Make a private folder if it is missing."""
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise unwritable(path, error) from None
    return path


def unwritable(path: Path, error: OSError) -> AuditError:
    return AuditError(
        f"Could not write to {path}: {error.strerror}. Fix that, or set MCP_AUDIT_HOME to another folder."
    )


def secret(settings: Settings, name: str) -> str:
    """The 256 random bits kept under `name`, in hex. Processes that start together agree on one value."""
    path = folder(settings.home) / name
    try:
        if not path.exists():
            draft = path.with_name(f".{name}.{os.urandom(4).hex()}")
            try:
                with open(draft, "w", opener=private) as file:
                    print(os.urandom(32).hex(), file=file, flush=True)
                    sync(file.fileno())
                with suppress(FileExistsError):
                    os.link(draft, path)
            finally:
                draft.unlink(missing_ok=True)
        value = path.read_text("utf-8-sig").strip()
    except OSError as error:
        raise unwritable(settings.home, error) from None
    if not value:
        raise AuditError(f"{path} is empty. Delete it, and a new one will be made.")
    return value


def admin_token(settings: Settings) -> str:
    return settings.admin_token or secret(settings, "admin.token")


def node_name(settings: Settings) -> str:
    """Tells this state folder from the others that write to the same database."""
    return secret(settings, "node.id")[:16]


def default_database(settings: Settings) -> Path:
    return (settings.home / "audit.db").resolve()


def database(settings: Settings) -> Path | str:
    """The SQLite file, or the URL of a database server."""
    if settings.db is None:
        return default_database(settings)
    if CONNECTION_STRING.match(settings.db):
        raise AuditError(
            "--db is neither a path nor a URL. For PostgreSQL, write postgresql://USER:PASSWORD@HOST:PORT/NAME. "
            "If a SQLite file really has that name, put ./ before it."
        )
    return settings.db if "://" in settings.db else Path(settings.db).expanduser().resolve()


def journal_folder(settings: Settings) -> Path:
    """Each database has journals of its own, so that none indexes another's traffic."""
    place = database(settings)
    if isinstance(place, Path) and place.parent == settings.home.resolve():
        name = place.name  # So that the state folder can be moved.
    else:
        address = re.sub(r"^\w[\w+]*://(.*@)?|password=[^&]*", "", str(place))
        name = hashlib.sha256(os.fsencode(address)).hexdigest()[:16]
    return folder(folder(folder(settings.home) / "journal") / name)


def journal_note(settings: Settings, name: str) -> Path:
    """A small file about this database, beside its journals."""
    journals = journal_folder(settings)
    return journals.with_name(f"{journals.name}.{name}")


def private_digest(settings: Settings, data: bytes) -> str:
    """Keyed by this state folder, so that it does not help others to guess the data."""
    return hmac.digest(secret(settings, "node.id").encode(), data, "sha256").hex()


def is_recorded_into(settings: Settings) -> bool:
    """Whether the database is this state folder's record, and not a backup or a copy."""
    return database(settings) == default_database(settings) or journal_note(settings, RECORDED).exists()
