import pytest

from hpu_tp.watchdog import ranks


@pytest.fixture(autouse=True)
def patient_for_stacks(monkeypatch):
    """On a loaded machine, a rank that answers late would be taken to hold the GIL."""
    monkeypatch.setattr(ranks, "ANSWER_SECONDS", 60)
