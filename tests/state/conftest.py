import pytest

from gradwire._held import snapshots


@pytest.fixture
def frequent_snapshots(monkeypatch):
    monkeypatch.setattr(snapshots, "_TIME_FACTOR", 0)
    monkeypatch.setattr(snapshots, "_BYTES_FACTOR", 8)
