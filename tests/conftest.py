import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import pytest

import engine


@pytest.fixture
def make_session():
    """Opens sessions, and closes them after the test."""
    sessions = []

    def make(*arguments, **options):
        sessions.append(engine.Session(*arguments, **options))
        return sessions[-1]

    yield make
    for session in sessions:
        session.close(drain=False, timeout=10)


@pytest.fixture
def session(make_session):
    return make_session()


@pytest.fixture
def one_worker(make_session):
    return make_session(workers=1)
