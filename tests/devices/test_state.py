"""Variables on a device: on CUDA, and on the CPU provider through the same code."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import engine
from tests.devices.support import (
    RECURRENT,
    STATEFUL_MODELS,
    TOLERANCE,
    WIDTH,
    add_stateful_graph,
    count_batched_jobs,
    count_block_bytes,
    make_feeds,
    run_together,
)
from tests.support import f32, make_reference_runner, parse_model

ONES = {"x": np.ones((1, WIDTH), np.float32)}


@pytest.mark.parametrize("name", STATEFUL_MODELS)
def test_streams_in_changing_batches_match_plain_runs(session, device, name):
    add_stateful_graph(session, name, device)
    model, initial = STATEFUL_MODELS[name]
    run_reference, rng = make_reference_runner(model), np.random.default_rng(0)
    states = {session.open_stream(): initial for _ in range(24)}
    for step in range(30):
        streams = list(states)
        if step % 3:
            streams = [streams[i] for i in rng.permutation(24)[: 24 if step < 15 else step - 12]]
        feeds = make_feeds(rng, len(streams))
        jobs = run_together(session, name, streams, feeds)
        for stream, feed, job in zip(streams, feeds, jobs, strict=True):
            expected = run_reference({**feed, "state": states[stream]})
            assert_allclose(job.result()["y"], expected["y"], atol=1e-5, strict=True)
            states[stream] = expected["next"]
        if step % 4 == 0:  # a host array among the handles
            streams[0].set_variable("state", states[streams[0]])
    for stream, expected in states.items():
        assert_allclose(stream.get_variable("state"), expected, atol=1e-5, strict=True)
    assert session.describe(name).batching.mode == "full"
    assert count_batched_jobs(session, name) > 50


@pytest.mark.parametrize("name", STATEFUL_MODELS)
def test_state_is_fetched_only_on_request(session, device, transfers, name):
    add_stateful_graph(session, name, device)
    rng, streams = np.random.default_rng(0), [session.open_stream() for _ in range(32)]
    for _ in range(8):  # the first batches are compared with solo runs, on the host
        run_together(session, name, streams, make_feeds(rng, 32))
    transfers.clear()
    previous_count = count_batched_jobs(session, name)
    for _ in range(5):
        rng.shuffle(streams)
        for job in run_together(session, name, streams, make_feeds(rng, 32)):
            assert type(job.result()["y"]) is np.ndarray
    streams[0].run_graph(name, ONES)
    assert count_batched_jobs(session, name) > previous_count
    assert transfers == []
    state = streams[0].get_variable("state")
    assert transfers == [state.shape]


def test_streams_with_growing_state_stay_in_one_batch(session, device):
    add_stateful_graph(session, "append", device)
    streams = [session.open_stream() for _ in range(32)]
    for _ in range(6):
        run_together(session, "append", streams, [ONES] * 32)
    assert session.stats()["graphs"]["append"]["batch_sizes"] == {32: 6}


def test_idle_streams_do_not_retain_their_batches(session, device):
    add_stateful_graph(session, "recurrent", device)
    initial_bytes, rng = count_block_bytes(), np.random.default_rng(0)
    streams, states = [session.open_stream() for _ in range(32)], []
    for start in range(32):  # one more stream goes idle after each batch
        run_together(session, "recurrent", streams[start:], make_feeds(rng, 32 - start))
        states.append(streams[start].get_variable("state"))
    session.run_graph("recurrent", ONES)
    assert 0 < count_block_bytes() - initial_bytes <= 2 * 33 * states[0].nbytes
    for stream, expected in zip(streams, states, strict=True):
        assert_array_equal(stream.get_variable("state"), expected)
        stream.close()
    session.close()
    assert count_block_bytes() <= initial_bytes


def test_device_bytes_count_and_a_refused_step_commits_nothing(make_session, device):
    session = make_session(max_variable_bytes=2 * WIDTH * 4)
    add_stateful_graph(session, "append", device)
    for _ in range(2):
        session.run_graph("append", ONES)
    with pytest.raises(engine.VariableLimitError):
        session.run_graph("append", ONES)
    assert_array_equal(session.get_variable("state"), np.ones((1, 2, WIDTH), "f"), strict=True)


def test_a_checkpoint_restores_device_state(session, make_session, device, tmp_path):
    add_stateful_graph(session, "recurrent", device)
    session.run_graph("recurrent", ONES)
    session.save_state(tmp_path / "state")
    restored = make_session()
    add_stateful_graph(restored, "recurrent", device)
    restored.restore_state(tmp_path / "state")
    actual, expected = (each.run_graph("recurrent", ONES)["y"] for each in (restored, session))
    assert_array_equal(actual, expected)


def test_a_cpu_graph_batches_over_device_state(session, device):
    add_stateful_graph(session, "recurrent", device)
    session.add_graph(
        "reader", RECURRENT, variables={"state": engine.Variable()}, tolerance=TOLERANCE
    )
    rng, streams = np.random.default_rng(0), [session.open_stream() for _ in range(16)]
    run_together(session, "recurrent", streams, make_feeds(rng, 16))
    jobs = run_together(session, "reader", streams, [ONES] * 16)
    for stream, job in zip(streams, jobs, strict=True):
        expected = make_reference_runner(RECURRENT)({**ONES, "state": stream.get_variable("state")})
        assert_allclose(job.result()["y"], expected["y"], atol=1e-5)
    assert session.describe("reader").batching.enabled
    assert count_batched_jobs(session, "reader")


def test_a_constant_variable_is_uploaded_once_and_follows_updates(session, device):
    model = parse_model("g (float[N, 256] x, float[256, 256] w) => (float[N, 256] y) "
                        "{ y = MatMul(x, w) }")  # fmt: skip
    initial_bytes, x = count_block_bytes(), np.ones((1, 256), "f")
    session.add_graph("g", model, device=device, variables={"w": engine.Variable()})
    for scale in 1, 2, 3:
        session.set_variable("w", scale * np.eye(256))
        for _ in range(2):
            assert_array_equal(session.run_graph("g", {"x": x})["y"], scale * x)
        assert count_block_bytes() - initial_bytes == 256 * 256 * 4


@pytest.mark.parametrize(
    ("declaration", "initial"),
    [("float", f32(1)[0]), ("int64[1]", [1]), ("bool[N]", [True]), ("float16[N]", [1.5]),
     ("float[N]", f32()), ("string[N]", ["a"]), ("bfloat16[N]", [2.0])],
)  # fmt: skip
def test_state_of_any_type_is_kept(session, device, declaration, initial):
    model = parse_model(f"""g (float[M] x, {declaration} state) => (float[M] y, {declaration} next)
                            {{ y = Add(x, x)  next = Identity(state) }}""")
    variables = {"state": engine.Variable("next", initial)}
    session.add_graph("g", model, device=device, variables=variables)
    expected = session.get_variable("state")
    for _ in range(3):
        assert session.run_graph("g", {"x": [1]})["y"] == 2
    assert_array_equal(session.get_variable("state"), expected, strict=True)


def test_padded_steps_crop_their_state(session, device):
    model = parse_model("""g (float[N, T] x, float[N, S] state) => (float[N, 1] y, float[N, T] next)
        <int64[1] axes = {1}> { y = ReduceSum(state, axes)  next = Relu(x) }""")
    variables = {"state": engine.Variable("next", np.ones((1, 20), "f"))}
    batching = engine.Batching(pad={"x": 0, "state": 0})
    session.add_graph("g", model, device=device, variables=variables, batching=batching)
    streams = [session.open_stream() for _ in range(16)]
    feeds = [{"x": np.full((1, 21 + i % 4), i + 1, "f")} for i in range(16)]
    for _ in range(6):
        jobs = run_together(session, "g", streams, feeds)
    for stream, feed, job in zip(streams, feeds, jobs, strict=True):
        assert job.result()["y"] == feed["x"].sum()
        assert_array_equal(stream.get_variable("state"), feed["x"], strict=True)
    assert session.describe("g").batching.padding
    assert count_batched_jobs(session, "g")


def test_a_failed_step_keeps_its_state_and_its_batch_commits(session, device):
    model = parse_model("""g (int64[N] count, float[N, 2] state) => (float[N, 2] next)
        <int64[1] axes = {1}, int64[2] table = {1, 2}> {
            step = GatherND(table, column)  column = Unsqueeze(count, axes)
            real = Cast<to = 1>(step)  increment = Unsqueeze(real, axes)
            next = Add(state, increment)
        }""")
    if device == "cuda":
        pytest.skip("CUDA kernels do not report an index that is out of range")
    variables = {"state": engine.Variable("next", np.zeros((1, 2), "f"))}
    session.add_graph("g", model, device=device, variables=variables)
    streams = [session.open_stream() for _ in range(8)]
    run_together(session, "g", streams, [{"count": [0]}] * 8)
    jobs = run_together(session, "g", streams, [{"count": [9 if i == 3 else 1]} for i in range(8)])
    assert [i for i, job in enumerate(jobs) if job.exception()] == [3]
    assert [s.get_variable("state")[0, 0] for s in streams] == [3, 3, 3, 1, 3, 3, 3, 3]


@pytest.mark.parametrize("name", STATEFUL_MODELS)
def test_concurrent_batches_and_compaction_keep_every_state(make_session, device, name):
    session, (model, initial) = make_session(workers=4), STATEFUL_MODELS[name]
    add_stateful_graph(session, name, device)
    rng, run_reference = np.random.default_rng(0), make_reference_runner(model)
    feeds = {session.open_stream(): make_feeds(rng, 1 + index) for index in range(48)}
    jobs = [s.run_graph_async(name, feed) for s, own in feeds.items() for feed in own]
    for stream, own_feeds in feeds.items():
        expected = initial
        for feed in own_feeds:
            expected = run_reference({**feed, "state": expected})["next"]
        assert_allclose(stream.get_variable("state"), expected, atol=1e-5, strict=True)
    assert not any(job.exception() for job in jobs)


def test_a_reloaded_graph_continues_from_device_state(session, device):
    add_stateful_graph(session, "append", device)
    session.run_graph("append", ONES)
    model, initial = STATEFUL_MODELS["append"]
    for each in device, "cpu":
        variables = {"state": engine.Variable("next", initial)}
        session.add_graph("append", model, device=each, variables=variables, replace=True)
        session.run_graph("append", ONES)
    assert_array_equal(session.get_variable("state"), np.ones((1, 3, WIDTH), "f"), strict=True)
