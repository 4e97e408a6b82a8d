"""In-place cache appends on one attention layer, against plain onnxruntime's copying steps."""

import gc
import queue
import threading
import weakref

import numpy as np
import pytest
from onnx import numpy_helper

import engine
from engine.execution import cache_append
from tests.batching.support import assert_results_match, get_batch_sizes
from tests.support import (
    TIMEOUT_SECONDS,
    make_reference_runner,
    occupy_workers,
    parse_model,
    wait_until,
)

LENGTH = 2100  # Two caches of this length are large enough to be appended to in place.
MODEL = parse_model(
    """
    layer (float[batch, new, 256] x, int32[batch] last, int32[1] total,
           float[batch, 4, past, 64] past_key, float[batch, 4, past, 64] past_value)
        => (float[batch, new, 512] y,
            float[batch, 4, length, 64] present_key, float[batch, 4, length, 64] present_value) {
        packed = MatMul(x, weights)
        y, present_key, present_value = com.microsoft.GroupQueryAttention
            <num_heads = 8, kv_num_heads = 4> (packed, "", "", past_key, past_value, last, total)
    }""",
    '"": 21, "com.microsoft": 1',
)
_weights = np.random.default_rng(0).standard_normal((256, 1024), np.float32) / 16
MODEL.graph.initializer.append(numpy_helper.from_array(_weights, "weights"))
run_reference = make_reference_runner(MODEL)


class Sequence:
    """A session's or a stream's caches, beside the expected ones."""

    def __init__(self, scope, length=LENGTH, batch_size=1):
        self.scope, self._rng = scope, np.random.default_rng(length)
        self.cache = {
            name: self._rng.standard_normal((batch_size, 4, length, 64), np.float32)
            for name in ("past_key", "past_value")
        }
        scope.restore_state(self.cache)

    def make_inputs(self, token_count=1):
        batch_size, _, length, _ = self.cache["past_key"].shape
        return {
            "x": self._rng.standard_normal((batch_size, token_count, 256), np.float32),
            "last": np.full(batch_size, length + token_count - 1, np.int32),
            "total": np.array([length + token_count], np.int32),
        }

    def check_step(self, job, inputs):
        result, expected = job.result(TIMEOUT_SECONDS), run_reference(inputs | self.cache)
        assert all(type(value) is np.ndarray for value in result.values())
        assert_results_match(result, {name: expected[name] for name in ["y", *result]})
        self.cache = {name: expected[name.replace("past", "present")] for name in self.cache}
        return result

    def run_step(self, inputs=None, **options):
        inputs = inputs or self.make_inputs()
        return self.check_step(self.scope.run_graph_async("g", inputs, **options), inputs)

    def run_steps(self, count):
        for _ in range(count):
            self.run_step()

    def check_cache(self):
        assert_results_match(engine.read_checkpoint(self.scope.save_state()).variables, self.cache)


class InPlaceRuns:
    """Records in-place runs. After `pause_next`, one stops with its buffers already claimed."""

    def __init__(self, run_with_binding):
        self._run_with_binding, self._should_pause = run_with_binding, False
        self.feeds = []
        self.reached, self.resume, self.finished = (threading.Event() for _ in range(3))

    def pause_next(self):
        self._should_pause = True

    def __call__(self, session, names, feed, outputs, run_options):
        self.feeds.append({n: v.shape for n, v in feed.items() if isinstance(v, np.ndarray)})
        if not self._should_pause:
            return self._run_with_binding(session, names, feed, outputs, run_options)
        self._should_pause = False
        self.reached.set()
        assert self.resume.wait(TIMEOUT_SECONDS)
        values = self._run_with_binding(session, names, feed, outputs, None)  # even if cancelled
        self.finished.set()
        return values


@pytest.fixture
def runs(monkeypatch):
    runs = InPlaceRuns(cache_append.run_with_binding)
    monkeypatch.setattr(cache_append, "run_with_binding", runs)
    yield runs
    assert runs.feeds, "no step ran in place"


def add_layer(session, **options):
    session.add_graph("g", MODEL, variables=engine.infer_cache_variables(MODEL), **options)
    session.build_graph("g")


@pytest.fixture
def session(runs, greedy_policy):
    with engine.Session(workers=2) as session:
        add_layer(session, threads=1)
        yield session
        runs.resume.set()


def run_together(session, sequences, feeds):
    with occupy_workers(session):
        jobs = [s.scope.run_graph_async("g", f) for s, f in zip(sequences, feeds, strict=True)]
    return jobs


@pytest.mark.parametrize(("thread_count", "batch_size"), [(1, 1), (2, 1), (1, 3)])
def test_appended_steps_equal_copying_steps(runs, thread_count, batch_size):
    with engine.Session() as session:
        add_layer(session, threads=thread_count)
        length = 2048 // batch_size + 1
        sequence = Sequence(session.open_stream(), length, batch_size)
        step_count = 4 if batch_size == 1 else length // 4 + 4  # the latter regrows the buffers
        sequence.run_steps(step_count)
        sequence.check_cache()
    assert len(runs.feeds) == step_count


def test_cancelled_step_that_still_runs_does_not_overwrite_the_next(session, runs):
    sequence = Sequence(session.open_stream())
    sequence.run_steps(2)
    runs.pause_next()
    job = sequence.scope.run_graph_async("g", sequence.make_inputs())
    assert runs.reached.wait(TIMEOUT_SECONDS)
    assert job.cancel()
    sequence.run_steps(2)
    runs.resume.set()
    assert runs.finished.wait(TIMEOUT_SECONDS)
    sequence.check_cache()
    sequence.run_step()


def test_reads_before_a_running_step_do_not_see_it(session, runs):
    sequence = Sequence(session.open_stream())
    sequence.run_steps(2)
    stream, old_cache, inputs = sequence.scope, sequence.cache, sequence.make_inputs()
    runs.pause_next()
    with occupy_workers(session):
        fetch = stream.get_outputs_async("g", ["y"], fetch_inputs := sequence.make_inputs())
        saved, value = stream.save_state_async(), stream.get_variable_async("past_key")
        job = stream.run_graph_async("g", inputs)
    assert runs.reached.wait(TIMEOUT_SECONDS)
    assert_results_match(engine.read_checkpoint(saved.result()).variables, old_cache)
    assert_results_match(fetch.result(), {"y": run_reference(fetch_inputs | old_cache)["y"]})
    runs.resume.set()
    sequence.check_step(job, inputs)
    np.testing.assert_array_equal(value.result(), old_cache["past_key"], strict=True)
    sequence.check_cache()


def test_streams_restored_from_one_state_diverge(session):
    evicted = queue.SimpleQueue()
    first = Sequence(session.open_stream())
    first.run_steps(2)
    first.scope.expire_after(0.001, lambda stream, state: evicted.put(state))
    state = evicted.get(timeout=TIMEOUT_SECONDS)
    assert_results_match(state, first.cache)
    sequences = [Sequence(session.open_stream(), length) for length in (1, 2)]
    for sequence in sequences:
        sequence.scope.restore_state(state)
        sequence.cache = first.cache
    for sequence in sequences * 2:
        sequence.run_step()
        sequence.check_cache()


def test_filler_clone_repeats_the_shortest_cache_and_commits_nothing(session, runs):
    sequences = [Sequence(session.open_stream(), length) for length in (LENGTH, 5, LENGTH + 9)]
    for _ in range(4):
        feeds = [sequence.make_inputs() for sequence in sequences]
        jobs = run_together(session, sequences, feeds)
        for sequence, job, inputs in zip(sequences, jobs, feeds, strict=True):
            sequence.check_step(job, inputs)
    assert get_batch_sizes(session)[3]
    assert {feed["3:past_key"][2] < 10 for feed in runs.feeds if "3:x" in feed} == {True}
    for sequence in sequences:
        sequence.check_cache()


def test_long_caches_are_not_copied_to_fill_a_variant(session):
    sequences = [Sequence(session.open_stream(), LENGTH + index) for index in range(3)]
    feeds = [sequence.make_inputs() for sequence in sequences]
    jobs = run_together(session, sequences, feeds)
    for sequence, job, inputs in zip(sequences, jobs, feeds, strict=True):
        sequence.check_step(job, inputs)
    assert max(get_batch_sizes(session)) == 2


def test_failed_job_leaves_the_caches_of_its_batch_intact(session):
    sequences = [Sequence(session.open_stream(), LENGTH + index) for index in range(4)]
    for sequence in sequences:
        sequence.run_step()
    feeds = [sequence.make_inputs() for sequence in sequences]
    feeds[0]["x"] = feeds[0]["x"][:, :0]
    failed, *jobs = run_together(session, sequences, feeds)
    assert isinstance(failed.exception(TIMEOUT_SECONDS), engine.ExecutionError)
    for sequence, job, inputs in zip(sequences[1:], jobs, feeds[1:], strict=True):
        sequence.check_step(job, inputs)
    for sequence in sequences:
        sequence.run_step()
        sequence.check_cache()


def test_steps_that_cannot_append_copy_the_cache(session):
    sequence = Sequence(session.open_stream(), batch_size=2)
    sequence.run_step()
    inputs = sequence.make_inputs()
    inputs["last"][1] -= 7  # a padded row, whose token overwrites an earlier position
    sequence.run_step(inputs)
    sequence.run_step()
    sequence.run_step(outputs=["y", "present_value"])["present_value"][:] = 0
    sequence.run_step()
    sequence.check_cache()


def test_other_graphs_read_a_cache_that_grew_in_place(session):
    reader = parse_model("""
        reader (float[N, 1] x, float[1, 4, past, 64] past_key) => (float[N, 1] y) {
            largest = ReduceMax <keepdims = 0> (past_key)
            y = Add(x, largest)
        }""")
    sequence = Sequence(session)
    session.add_graph("reader", reader, variables={"past_key": engine.Variable()})
    for _ in range(3):
        sequence.run_step()
        with occupy_workers(session):
            jobs = [session.run_graph_async("reader", {"x": [[x]]}) for x in range(8)]
        for x, job in enumerate(jobs):
            assert job.result(TIMEOUT_SECONDS)["y"] == x + sequence.cache["past_key"].max()
    add_layer(session, replace=True, batching=False)
    sequence.run_steps(2)
    sequence.check_cache()


def test_step_over_the_variable_limit_commits_nothing(runs):
    with engine.Session(max_variable_bytes=2 * 4 * (LENGTH + 2) * 64 * 4) as session:
        add_layer(session)
        sequence = Sequence(session.open_stream())
        sequence.run_steps(2)
        with pytest.raises(engine.VariableLimitError):
            sequence.run_step()
        sequence.check_cache()


def test_closing_a_stream_frees_its_buffers(session, monkeypatch):
    references, wrap_array = [], cache_append.wrap_array
    monkeypatch.setattr(
        cache_append, "wrap_array", lambda a: references.append(weakref.ref(a)) or wrap_array(a)
    )
    gc.disable()
    try:
        with session.open_stream() as stream:
            Sequence(stream).run_steps(3)
        assert references
        wait_until(lambda: all(reference() is None for reference in references))
    finally:
        gc.enable()
