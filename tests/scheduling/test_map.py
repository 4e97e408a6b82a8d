"""``map`` and ``amap``: order, bounded reading ahead, errors, and abandonment."""

import asyncio
import contextlib
import itertools
import threading
import time

import anyio
import numpy as np
import pytest

import engine
from tests.graphs.models import plus
from tests.scheduling.helpers import get_graph_stats, wait_until_async
from tests.support import DOUBLE, ENDLESS, RUNNING_SUM, f32, occupy_workers, parse_model, wait_until


class CountingSource:
    """An endless source that knows how far it has been read."""

    read_index = 0

    def __iter__(self):
        for self.read_index in itertools.count():
            yield {"x": f32(self.read_index)}

    async def iterate_async(self):
        for item in self:
            yield item


def create_short_then_endless_inputs():
    return itertools.chain([{"n": 1}], itertools.repeat({"n": ENDLESS}))


def iterate_then_raise():
    yield {"index": [0]}
    raise OSError("the disk is gone")


MIXED = [{"index": [0]}, {"index": [9]}, {"wrong": [0]}, {"index": [3]}]
MIXED_TYPES = [dict, engine.ExecutionError, engine.InvalidArgumentError, dict]


@pytest.mark.parametrize(("limit", "read_ahead"), [(100_000, 1024), (4, 4)])
def test_map_keeps_order_with_bounded_read_ahead(make_loaded_session, limit, read_ahead):
    session, source = make_loaded_session(workers=2, max_queued_jobs=limit), CountingSource()
    for i, result in enumerate(itertools.islice(session.map("double", source), 3000)):
        assert result["y"] == 2 * i
        assert source.read_index <= i + read_ahead


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(("limit", "read_ahead"), [(100_000, 1024), (4, 4)])
def test_amap_keeps_order_with_bounded_read_ahead(
    make_loaded_session, run_async, limit, read_ahead, is_async
):
    session, source = make_loaded_session(workers=2, max_queued_jobs=limit), CountingSource()

    async def main():
        inputs = source.iterate_async() if is_async else source
        async with contextlib.aclosing(session.amap("double", inputs)) as results:
            for i in range(1500):
                assert (await anext(results))["y"] == 2 * i
                assert source.read_index <= i + read_ahead + 1

    run_async(main)


def test_maps_that_share_a_small_queue_are_not_counted_as_rejected(make_loaded_session):
    session = make_loaded_session(max_queued_jobs=1)
    pairs = zip(
        session.map("double", CountingSource()),
        session.map("double", CountingSource()),
        strict=True,
    )
    assert all(a["y"] == b["y"] for a, b in itertools.islice(pairs, 200))

    async def main():
        async def total():
            inputs = itertools.islice(CountingSource(), 100)
            return sum([result["y"].item() async for result in session.amap("double", inputs)])

        assert await asyncio.gather(total(), total()) == [9900, 9900]

    asyncio.run(main())
    assert get_graph_stats(session, "double")["rejected"] == 0


def test_dropping_a_map_cancels_the_rest(session):
    for result in session.map("count", create_short_then_endless_inputs()):
        assert result["y"] == 1
        break
    assert session.stats()["pending_jobs"] == 0


@pytest.mark.filterwarnings("ignore:Async generator:ResourceWarning")
@pytest.mark.parametrize("how", ["break", "cancel"])
def test_abandoning_an_amap_cancels_the_rest(session, run_async, how):
    async def main():
        with anyio.CancelScope() as scope:
            async for _ in session.amap("count", create_short_then_endless_inputs()):
                await wait_until_async(lambda: session.stats()["pending_jobs"])
                if how == "break":
                    break
                scope.cancel()
        await wait_until_async(lambda: not session.stats()["pending_jobs"])
        await anyio.wait_all_tasks_blocked()
        assert session.stats()["pending_jobs"] == 0
        assert get_graph_stats(session, "count")["cancelled"]

    run_async(main)


def test_map_reports_errors_at_their_index(session):
    assert list(map(type, session.map("lookup", MIXED, return_exceptions=True))) == MIXED_TYPES
    for inputs, error in (MIXED, engine.ExecutionError), (iterate_then_raise(), OSError):
        results = session.map("lookup", inputs)
        assert next(results)["y"] == 10
        with pytest.raises(error):
            next(results)
    with pytest.raises(engine.NotFoundError):
        session.map("missing", [])


def test_amap_reports_errors_at_their_index(session, run_async):
    async def main():
        results = session.amap("lookup", MIXED, return_exceptions=True)
        assert [type(result) async for result in results] == MIXED_TYPES
        for inputs, error in (MIXED, engine.ExecutionError), (iterate_then_raise(), OSError):
            results = session.amap("lookup", inputs)
            assert (await anext(results))["y"] == 10
            with pytest.raises(error):
                await anext(results)

    run_async(main)


def test_amap_does_not_hold_a_result_back_for_a_slow_source(session, run_async):
    async def main():
        has_result = anyio.Event()

        async def source():
            yield {"x": f32(1)}
            await has_result.wait()
            yield {"x": f32(2)}

        values = []
        async for result in session.amap("double", source()):
            values.append(result["y"].item())
            has_result.set()
        assert values == [2, 4]

    run_async(main)


def test_cancelled_source_raises_job_cancelled_error(session):
    async def source():
        yield {"x": f32(1)}
        raise asyncio.CancelledError

    async def main():
        return [result async for result in session.amap("double", source())]

    with pytest.raises(engine.JobCancelledError):
        asyncio.run(main())


@pytest.fixture(params=["map", "amap"])
def consume_map(request):
    """Calls ``consume`` with each result of ``map`` or ``amap``."""

    def consume_blocking(scope, name, inputs, consume, **options):
        for result in scope.map(name, inputs, **options):
            consume(result)

    async def consume_awaiting(scope, name, inputs, consume, **options):
        async for result in scope.amap(name, inputs, **options):
            consume(result)

    if request.param == "map":
        return consume_blocking
    return lambda *arguments, **options: asyncio.run(consume_awaiting(*arguments, **options))


OUTER_PRODUCT = parse_model("g (float[N, 1] a, float[1, M] b) => (float[N, M] y) { y = Mul(a, b) }")
FILL = parse_model("g (int64[2] shape) => (float[N, M] y) { y = ConstantOfShape(shape) }")


def create_vectors(row_count, column_count):
    return {"a": np.ones((row_count, 1), np.float32), "b": np.ones((1, column_count), np.float32)}


@pytest.mark.parametrize(
    ("model", "first", "later"),
    [
        (OUTER_PRODUCT, create_vectors(1, 1), create_vectors(1024, 1024)),
        (OUTER_PRODUCT, create_vectors(1, 4096), create_vectors(1024, 1024)),
        (FILL, {"shape": [1, 1]}, {"shape": [1024, 1024]}),
    ],
    ids=["smaller input", "larger input", "same shape"],
)
def test_map_holds_at_most_128_mib_of_results(
    make_loaded_session, consume_map, model, first, later
):
    session, indices = make_loaded_session(workers=2), itertools.count(1)
    session.add_graph("g", model)

    def check_pending_results(result):
        index = next(indices)
        wait_until(lambda: not session.stats()["pending_jobs"])
        assert get_graph_stats(session, "g")["succeeded"] - index <= 32  # of 4 MiB each

    consume_map(session, "g", [first] * 10 + [later] * 60, check_pending_results)
    assert next(indices) == 71


@pytest.mark.parametrize("max_queued_jobs", [1, 3, 100_000])
def test_map_loses_no_item_among_errors_and_competing_jobs(
    make_loaded_session, consume_map, max_queued_jobs
):
    session = make_loaded_session(workers=2, max_queued_jobs=max_queued_jobs)
    results, is_stopped = [], threading.Event()

    def submit_until_stopped():
        while not is_stopped.is_set():
            session.submit("double", {"x": f32(1)}).result()

    def iterate_items():
        yield from MIXED * 50
        raise OSError("the source failed")

    thread = threading.Thread(target=submit_until_stopped)
    thread.start()
    try:
        with pytest.raises(OSError, match="the source failed"):
            consume_map(session, "lookup", iterate_items(), results.append, return_exceptions=True)
    finally:
        is_stopped.set()
        thread.join()
    assert list(map(type, results)) == MIXED_TYPES * 50
    assert [result["y"] for result in results if type(result) is dict] == [10, 13] * 50
    assert session.stats()["pending_jobs"] == 0


def test_map_times_out_on_a_full_queue(make_loaded_session, consume_map):
    session, results = make_loaded_session(max_queued_jobs=1), []
    inputs = [{"x": f32(1)}] * 3
    with occupy_workers(session):
        consume_map(session, "double", inputs, results.append, timeout=0.01, return_exceptions=True)
        with pytest.raises(engine.DeadlineExceededError):
            consume_map(session, "double", inputs, results.append, timeout=0.01)
    assert list(map(type, results)) == [engine.DeadlineExceededError] * 3


@pytest.mark.parametrize("batching", [True, False])
def test_map_captures_each_item_before_it_reads_the_next(session, consume_map, batching):
    def refill_buffer():
        buffer = f32(0)
        for buffer[0] in range(3000):
            yield {"x": buffer}

    results = []
    session.add_graph("g", DOUBLE, batching=batching)
    consume_map(session, "g", refill_buffer(), results.append)
    assert [result["y"] for result in results] == [*range(0, 6000, 2)]
    stats = get_graph_stats(session, "g")
    assert sum(size * count for size, count in stats["batch_sizes"].items()) == 3000


def test_map_uses_a_reloaded_graph_from_the_next_item(session):
    def iterate_items():
        for index in range(20):
            if index == 10:
                session.add_graph("g", plus(2), replace=True)
            yield {"x": f32(0)}

    session.add_graph("g", plus(1))
    assert [result["y"] for result in session.map("g", iterate_items())] == [1] * 10 + [2] * 10


@pytest.mark.parametrize("use_stream", [False, True])
def test_map_keeps_steps_in_order_with_writes_by_its_source(make_loaded_session, use_stream):
    session = make_loaded_session(workers=4)
    session.add_graph("sum", RUNNING_SUM, variables={"total": engine.Variable("next", f32(0))})
    scope = session.open_stream() if use_stream else session

    def iterate_items():
        for _ in range(20):
            yield from [{"x": f32(1)}] * 5
            scope.set_variable_async("total", f32(0))

    assert [result["y"] for result in scope.map("sum", iterate_items())] == [1, 2, 3, 4, 5] * 20


def test_map_submits_an_item_with_a_timeout_before_its_source_blocks(session):
    def iterate_items():
        for count in range(1, 50):
            yield {"x": f32(1)}
            stats = get_graph_stats(session, "double")
            assert stats["queued"] + stats["running"] + stats["succeeded"] == count

    assert len(list(session.map("double", iterate_items(), timeout=60))) == 49


def test_map_does_not_read_ahead_of_a_slow_source(session):
    source = CountingSource()
    items = (time.sleep(0.005) or item for item in source)
    assert next(session.map("double", items))["y"] == 0
    assert source.read_index <= 16


def test_map_of_a_closed_session_raises_after_the_accepted_items(session, consume_map):
    def iterate_items():
        yield from ({"x": f32(i)} for i in range(20))
        session.close()
        yield {"x": f32(0)}

    results = []
    with pytest.raises(engine.SessionClosedError):
        consume_map(session, "double", iterate_items(), results.append, return_exceptions=True)
    accepted_count = len(results)
    assert accepted_count > 0
    assert [result["y"] for result in results] == [*range(0, 2 * accepted_count, 2)]
