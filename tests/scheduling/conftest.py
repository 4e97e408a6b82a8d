import functools

import anyio
import pytest

from tests.support import COUNT, DOUBLE, LOOKUP, TIMEOUT_SECONDS


@pytest.fixture(params=["asyncio", "uvloop", "trio"])
def run_async(request):
    """Runs an async function on each kind of event loop."""
    backend = "trio" if request.param == "trio" else "asyncio"
    options = {"use_uvloop": True} if request.param == "uvloop" else {}

    async def run_with_timeout(main):
        with anyio.fail_after(TIMEOUT_SECONDS):
            return await main()

    return functools.partial(anyio.run, run_with_timeout, backend=backend, backend_options=options)


@pytest.fixture
def make_loaded_session(make_session):
    """Opens a session with one worker and the graphs "double", "count" and "lookup"."""

    def make(workers=1, **options):
        session = make_session(workers, **options)
        for name, model in {"double": DOUBLE, "count": COUNT, "lookup": LOOKUP}.items():
            session.add_graph(name, model)
        return session

    return make


@pytest.fixture
def session(make_loaded_session):
    return make_loaded_session()
