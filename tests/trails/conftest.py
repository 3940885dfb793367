import pytest

from mcp_audit.library import scribe


@pytest.fixture(autouse=True)
def own_journal(monkeypatch):
    """Each test has the library to itself, as a process would."""
    monkeypatch.setattr(scribe, "_warned", set())
    monkeypatch.setattr(scribe, "_scribes", {})
    monkeypatch.setattr(scribe, "PATIENCE", 60)  # A loaded machine is not a stuck disk.
    yield
    scribe.close_all()
