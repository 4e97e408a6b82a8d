"""The spinner relies on numpy rereading a byte without the GIL."""

import threading

from engine.scheduling import spin
from tests.support import TIMEOUT_SECONDS


def test_notify_ends_a_spin(monkeypatch):
    monkeypatch.setattr(spin, "_ROW_LENGTH", 10**11)  # hours, if the flag were not seen
    spinner, has_polled, ready, results = spin.Spinner(), threading.Event(), [], []
    spinner._delay_rows = 0
    wait = threading.Thread(
        target=lambda: results.append(spinner.wait(lambda: has_polled.set() or ready)), daemon=True
    )
    wait.start()
    assert has_polled.wait(TIMEOUT_SECONDS)
    wait.join(0.05)
    assert wait.is_alive()
    ready.append(True)
    spinner.notify()
    wait.join(TIMEOUT_SECONDS)
    assert results == [True]


def test_missed_spins_back_off():
    spinner, polls = spin.Spinner(), []
    assert not any(spinner.wait(lambda: polls.append(1)) for _ in range(2000))
    assert len(polls) < 40
