import pytest

from router.fleet import health


@pytest.fixture
def quick_checks(monkeypatch):
    monkeypatch.setattr(health, "INTERVAL_S", 0.005)
    monkeypatch.setattr(health, "UNREADY_INTERVAL_S", 0.005)
    monkeypatch.setattr(health, "FIRST_INDEX_WAIT_S", 0.0)
