"""Which jobs are batched, and that each gets its own result."""

import asyncio
import gc
import itertools
import tracemalloc

import numpy as np
import pytest

import engine
from engine.execution import executor
from engine.runtime.session_pool import SessionPool
from tests.batching.conftest import GreedyPolicy
from tests.batching.support import (
    assert_batches,
    assert_solo_results,
    count_batched_runs,
    get_batch_sizes,
    run_queued,
    submit_queued,
)
from tests.graphs.models import identity, run_in_subprocess
from tests.support import (
    DOUBLE,
    LOOKUP,
    TIMEOUT_SECONDS,
    Pause,
    f32,
    intercept_runs,
    occupy_workers,
    parse_model,
    wait_until,
)

pytestmark = pytest.mark.usefixtures("greedy_policy", "inline_proofs")

rng = np.random.default_rng(0)


def draw_normal(*shape):
    return rng.normal(size=shape).astype(np.float32)


def make_feeds(count):
    return [{"x": f32(i)} for i in range(count)]


def test_queued_jobs_are_batched_by_default_and_a_lone_job_does_not_wait(session, monkeypatch):
    monkeypatch.undo()  # the default policy
    session.add_graph("g", DOUBLE)
    assert session.run_graph("g", {"x": f32(1)})["y"] == 2
    assert_solo_results(session, DOUBLE, make_feeds(500))
    assert count_batched_runs(session)
    assert sum(size * runs for size, runs in get_batch_sizes(session).items()) == 501


def test_batching_can_be_turned_off(one_worker):
    one_worker.add_graph("g", DOUBLE, batching=False)
    assert_solo_results(one_worker, DOUBLE, make_feeds(20))
    assert get_batch_sizes(one_worker) == {1: 20}
    assert not one_worker.describe("g").batching.enabled


LAYOUTS = {
    "rows on axis 0": (
        "g (float[N, 3] x) => (float[N, 3] y) { y = Softmax(x) }",
        lambda n: {"x": draw_normal(n, 3)},
    ),
    "rows on axis 1": (
        "g (float[2, batch, 3] x) => (float[2, batch, 3] y) { y = Softmax<axis = 0>(x) }",
        lambda n: {"x": draw_normal(2, n, 3)},
    ),
    "rows that move": (
        "g (float[N, 2, 3] x) => (float[3, 2, N] y) { y = Transpose(x) }",
        lambda n: {"x": draw_normal(n, 2, 3)},
    ),
    "rows that multiply": (
        "g (float[N, 6] x) => (float[M, 2] y) <int64[2] s = {-1, 2}> { y = Reshape(x, s) }",
        lambda n: {"x": draw_normal(n, 6)},
    ),
    "three outputs, one without rows": (
        """g (float[N] x) => (float[N] a, bool[N] b, float c) <float k = {1}> {
            a = Neg(x)  b = Less(x, k)  c = Neg(k) }""",
        lambda n: {"x": draw_normal(n)},
    ),
    "strings": (
        "g (string[N, 2] x) => (string[N, 2] y) { y = StringConcat(x, x) }",
        lambda n: {"x": rng.choice(["", "é", "a b", "猫"], (n, 2)).astype(object)},
    ),
    "float16": (
        "g (float16[N, 2] x) => (float16[N, 2] y) { y = Add(x, x) }",
        lambda n: {"x": draw_normal(n, 2).astype(np.float16)},
    ),
    "large rows": (
        "g (float[N, 20000] x) => (float[N, 20000] y) { y = Neg(x) }",
        lambda n: {"x": draw_normal(n, 20000)},
    ),
}


@pytest.mark.parametrize("rows", [[1] * 12, [2] * 12, [1, 3, 2, 7] * 3], ids=["1", "2", "uneven"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_row_axis_and_row_count(one_worker, layout, rows):
    text, make_feed = LAYOUTS[layout]
    one_worker.add_graph("g", parse_model(text))
    assert_batches(one_worker, parse_model(text), list(map(make_feed, rows)))
    assert set(get_batch_sizes(one_worker)) == {12}


def test_dynamic_quantisation_is_refused_by_name(one_worker):
    source = parse_model("""g (float[N] x) => (float[N] y) {
        q, scale, zero = DynamicQuantizeLinear(x)
        y = DequantizeLinear(q, scale, zero) }""")
    one_worker.add_graph("g", source)
    assert_solo_results(one_worker, source, [{"x": f32(0.1, 0.2)}, {"x": f32(1000, -1000)}])
    assert get_batch_sizes(one_worker) == {1: 2}
    assert "DynamicQuantizeLinear" in one_worker.describe("g").batching.reason


def test_a_job_of_zero_rows_runs_alone(one_worker):
    one_worker.add_graph("g", DOUBLE)
    assert_solo_results(one_worker, DOUBLE, [{"x": draw_normal(n)} for n in (0, 1, 0, 2)])
    assert get_batch_sizes(one_worker) == {1: 2, 2: 1}


def test_an_empty_input_beside_a_full_one_is_batched(one_worker):
    source = parse_model("""g (float[batch, P] past, float[batch, 2] x) => (float[batch, ?] y) {
        y = Concat<axis = 1>(past, x) }""")
    one_worker.add_graph("g", source)
    feeds = [{"past": draw_normal(1, 0), "x": draw_normal(1, 2)} for _ in range(9)]
    assert_batches(one_worker, source, feeds)


@pytest.mark.parametrize(("a", "b"), [((1, 2), (3, 2)), ((3, 2), (1, 2)), ((1, 2), (1, 1))])
def test_a_job_whose_same_named_dimensions_differ_runs_alone(one_worker, a, b):
    source = parse_model("g (float[N, K] a, float[N, K] b) => (float[?, ?] y) { y = Add(a, b) }")
    one_worker.add_graph("g", source)
    assert_solo_results(
        one_worker, source, [{"a": draw_normal(*a), "b": draw_normal(*b)} for _ in range(4)]
    )
    assert get_batch_sizes(one_worker) == {1: 4}


@pytest.mark.parametrize("width", [1, 20_000])
def test_jobs_are_batched_only_if_they_agree_on_inputs_without_rows(one_worker, width):
    source = parse_model(
        f"g (float[N, 1] x, float[{width}] k) => (float[N, ?] y) {{ y = Mul(x, k) }}"
    )
    one_worker.add_graph("g", source)
    scales = [np.ones(width, np.float32) for _ in range(2)]
    scales[1][-1] = 2
    feeds = [{"x": draw_normal(1, 1), "k": scales[i % 2]} for i in range(12)]
    assert_solo_results(one_worker, source, feeds, rounds=4)
    assert max(get_batch_sizes(one_worker)) == (6 if width == 1 else 1)


def test_a_job_that_overrides_an_initializer_runs_alone(one_worker):
    source = parse_model(
        "g (float[N] x, float[1] k) => (float[N] y) <float[1] k = {2}> { y = Mul(x, k) }"
    )
    one_worker.add_graph("g", source)
    feeds = [*make_feeds(5), *({"x": f32(1), "k": f32(k)} for k in (3, 4, 4))]
    assert_solo_results(one_worker, source, feeds, rounds=5)
    assert get_batch_sizes(one_worker) == {1: 15, 5: 5}


def test_max_batch_size_counts_rows(one_worker):
    one_worker.add_graph("g", DOUBLE, batching=engine.Batching(max_batch_size=4))
    with Pause(one_worker, "g") as pause:
        pause.resume.set()
        assert_solo_results(
            one_worker, DOUBLE, [{"x": draw_normal(n)} for n in (1, 1, 2, 3, 3, 1, 9, 2, 2)]
        )
    assert {len(feed["x"]) for feed in pause.feeds} == {1, 2, 3, 4, 9}


@pytest.mark.parametrize("invalid_indices", [[0], [3], [7], [2, 3], list(range(8))], ids=str)
@pytest.mark.parametrize("warm", [False, True])
def test_only_the_invalid_jobs_fail(one_worker, invalid_indices, warm):
    one_worker.add_graph("g", LOOKUP)
    if warm:
        assert_batches(one_worker, LOOKUP, [{"index": np.array([i % 4])} for i in range(8)])
    jobs = submit_queued(
        one_worker, [{"index": [900 + i if i in invalid_indices else i % 4]} for i in range(8)]
    )
    for i, job in enumerate(jobs):
        if i in invalid_indices:
            assert isinstance(job.exception(TIMEOUT_SECONDS), engine.ExecutionError)
            assert str(900 + i) in str(job.exception())
        else:
            assert job.result(TIMEOUT_SECONDS)["y"] == 10 + i % 4
    assert one_worker.describe("g").batching.enabled


@pytest.mark.parametrize("cancelled", [[1], [0, 1, 2]])
def test_cancelling_in_a_batched_run_affects_no_other_job(one_worker, cancelled):
    one_worker.add_graph("g", DOUBLE)
    with Pause(one_worker, "g") as pause:
        jobs = submit_queued(one_worker, make_feeds(3))
        assert pause.reached.wait(TIMEOUT_SECONDS)
        assert len(pause.feeds[0]["x"]) == 3
        assert all(jobs[i].cancel() for i in cancelled)
    for i, job in enumerate(jobs):
        assert job.cancelled() if i in cancelled else job.result(TIMEOUT_SECONDS)["y"] == 2 * i
    assert_batches(one_worker, DOUBLE, make_feeds(20))


def test_cancelling_every_job_during_verification_does_not_stop_batching(one_worker):
    one_worker.add_graph("g", DOUBLE)
    jobs = []

    def run_then_cancel(run, *arguments):
        values = run(*arguments)
        for job in jobs:
            job.cancel()
        return values

    with intercept_runs(one_worker, "g", run_then_cancel):
        with occupy_workers(one_worker):
            jobs += [one_worker.run_graph_async("g", feed) for feed in make_feeds(3)]
        errors = [job.exception(TIMEOUT_SECONDS) for job in jobs]
    assert all(isinstance(error, engine.JobCancelledError) for error in errors)
    assert_batches(one_worker, DOUBLE, make_feeds(20))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rows", [[1] * 24, [1, 2] * 12], ids=["even", "uneven"])
def test_results_own_their_memory(one_worker, layout, rows):
    text, make_feed = LAYOUTS[layout]
    one_worker.add_graph("g", parse_model(text))
    results = run_queued(one_worker, list(map(make_feed, rows)))
    arrays = [array for result in results for array in result.values()]
    assert len(set(map(id, arrays))) == len(arrays)
    assert all(a.base is None and a.flags.writeable and a.flags.c_contiguous for a in arrays)


def retain_one_job_of_a_batch():
    pytest.MonkeyPatch().setattr(executor, "BatchPolicy", GreedyPolicy)
    one_worker = engine.Session(workers=1)
    one_worker.add_graph("g", DOUBLE)
    tracemalloc.start()
    try:
        retained_job = submit_queued(one_worker, [{"x": draw_normal(n)} for n in (1, 2_000_000)])[0]
        one_worker.flush()
        one_worker.run_graph("g", {"x": f32(1)})
        gc.collect()
        wait_until(lambda: tracemalloc.get_traced_memory()[0] < 1_000_000)
    finally:
        tracemalloc.stop()
    assert retained_job.result()["y"].shape == (1,)
    assert get_batch_sizes(one_worker)[2] == 1


def test_job_retains_nothing_of_its_batch():
    # Without the GIL, each new thread allocates a table with an entry for all code in the process.
    run_in_subprocess(retain_one_job_of_a_batch)


@pytest.mark.parametrize("awaited", [True, False])
@pytest.mark.parametrize("width", [2, 100_000])
def test_each_job_of_a_large_batch_ends_with_its_own_lasting_result(session, width, awaited):
    async def main():
        with occupy_workers(session):
            jobs = [session.run_graph_async("g", feed) for feed in feeds]
            tasks = [asyncio.create_task(job) for job in jobs if awaited]
            await asyncio.sleep(0)
        session.flush()
        await asyncio.gather(*tasks)
        return jobs

    session.add_graph("g", identity(np.float32, ["N", width]))
    feeds = [{"x": np.full((1, width), i, np.float32)} for i in range(40)]
    run_queued(session, feeds)
    jobs = asyncio.run(main())
    for job, feed in zip(jobs, feeds, strict=True):
        assert job.exception() is None
        assert job.result() is job.result()
        result = job.result()["y"]
        np.testing.assert_array_equal(result, feed["x"], strict=True)
        assert result.base is None
        result[:] = -1


@pytest.mark.parametrize("job_count", [2, 8])
@pytest.mark.parametrize("failing_run_index", [0, 1], ids=["batched run", "verification run"])
def test_transient_memory_error_fails_no_job_and_does_not_stop_batching(
    one_worker, job_count, failing_run_index
):
    def fail_once(run, *arguments):
        if next(run_indices) == failing_run_index:
            raise MemoryError
        return run(*arguments)

    run_indices = itertools.count()
    one_worker.add_graph("g", DOUBLE)
    with intercept_runs(one_worker, "g", fail_once):
        assert_solo_results(one_worker, DOUBLE, make_feeds(job_count))
    assert_batches(one_worker, DOUBLE, make_feeds(20))
    assert 20 in get_batch_sizes(one_worker)


@pytest.mark.parametrize(
    ("node_name", "size", "is_out_of_memory"),
    [("asset_allocation", -2, False), ("bad_alloc", -2, False), ("expand", 2**50, True)],
)
def test_only_a_failed_allocation_is_out_of_memory(
    one_worker, monkeypatch, node_name, size, is_out_of_memory
):
    trims = []
    monkeypatch.setattr(SessionPool, "trim_memory", lambda _: trims.append(None))
    one_worker.add_graph(
        "g",
        parse_model(
            f"g (float[1] x, int64[1] n) => (float[?] y) {{ [{node_name}] y = Expand(x, n) }}"
        ),
    )
    with pytest.raises(engine.ExecutionError, match=node_name):
        one_worker.run_graph("g", {"x": f32(1), "n": [size]})
    assert bool(trims) == is_out_of_memory
