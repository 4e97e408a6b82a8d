"""The contract holds for ``Session`` and, with ENGINE_TEST_CLUSTER set, for ``ClusterSession``.

Replicas take seconds to start, so the tests share one session and name their own graphs.
"""

import functools
import io
import os

import pytest

import engine
from tests.contract.interfaces import INTERFACES

IS_CLUSTER = bool(os.environ.get("ENGINE_TEST_CLUSTER"))
MAX_QUEUED_JOBS = 1000


@pytest.fixture(scope="package")
def print_output():
    return io.StringIO()


@pytest.fixture(scope="package")
def shared_session(print_output):
    session_class = engine.ray.ClusterSession if IS_CLUSTER else engine.Session
    with session_class(max_queued_jobs=MAX_QUEUED_JOBS, print_to=print_output) as session:
        yield session


@pytest.fixture
def session(shared_session):
    yield shared_session
    for name in shared_session.stats()["graphs"]:
        shared_session.remove_graph(name)
    shared_session.flush()
    assert shared_session.stats()["pending_jobs"] == 0


@pytest.fixture
def open_session(shared_session):
    """Opens a further session of the class under test, for a test that closes it."""
    session_class = type(shared_session)
    return functools.partial(session_class, replicas=1) if IS_CLUSTER else session_class


@pytest.fixture(params=INTERFACES)
def run_jobs(request):
    """Each of the ways to run jobs, in turn."""
    return INTERFACES[request.param]


@pytest.fixture
def total(request):
    """A variable of the running sum that no other test uses."""
    return engine.Variable("next", [0.0], name=request.node.name)
