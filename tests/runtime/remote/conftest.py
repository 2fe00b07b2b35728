import pytest

from clmlc.runtime.remote import session as sessions


@pytest.fixture
def own_runner(monkeypatch):
    """Gives `native` a session that no other test has, and ends it."""
    monkeypatch.setattr(sessions, "_sessions", known := {})
    yield
    for _, session in known.values():
        session.close()
