"""Features that behave the same on a local session and on a cluster."""

import asyncio
import json
import threading

import ml_dtypes
import numpy as np
import onnx
import pytest
import trio

import engine
from tests import zoo
from tests.support import (
    DOUBLE,
    LOOKUP,
    RUNNING_SUM,
    f32,
    make_reference_runner,
    occupy_workers,
    parse_model,
    wait_until,
)

MEAN = parse_model("mean (float[N, T] x) => (float[N] y) { y = ReduceMean<keepdims=0>(x, axes) }")
MEAN.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "axes"))
SCALE = parse_model("""
    scale (float[N] x) => (float[N] y) <float[1] w = {2}> {
        hidden = Mul(x, w)
        y = Neg(hidden)
    }""")


def test_awaited_jobs_get_their_own_results_and_are_batched(session):
    session.add_graph("forest", zoo.forest())
    rows = np.random.default_rng(0).normal(size=(600, 1, 32)).astype(np.float32)

    async def main():
        with occupy_workers(session):
            jobs = [session.run_graph_async("forest", {"x": row}) for row in rows]
        return await asyncio.gather(*jobs)

    run_reference = make_reference_runner(zoo.forest())
    for row, result in zip(rows, asyncio.run(main()), strict=True):
        label, [probabilities] = run_reference({"x": row}).values()
        assert result["output_label"] == label
        assert result["output_probability"] == [probabilities]
    stats = session.stats()["graphs"]["forest"]
    assert stats["succeeded"] == sum(size * n for size, n in stats["batch_sizes"].items()) == 600
    assert max(stats["batch_sizes"]) > 1


def test_inputs_are_captured_and_results_are_writable(session):
    session.add_graph("double", DOUBLE)
    for size in 1, 1_000_000:
        x = np.ones(size, np.float32)
        job = session.run_graph_async("double", {"x": x})
        x[:] = 7
        y = job.result()["y"]
        assert (y == 2).all()
        y[:] = 0


def test_scalars_strings_and_sequences(session):
    text = parse_model("""
        mixed (string[N] words, string one, float k) => (string[N] a, string b, seq(float) c) {
            a = Identity(words)
            b = Identity(one)
            c = SequenceConstruct(k, k)
        }""")
    session.add_graph("mixed", text)
    result = session.run_graph("mixed", {"words": ["a\0b", "é"], "one": "x", "k": 2})
    assert (result["a"].tolist(), result["b"].tolist()) == (["a\0b", "é"], "x")
    assert [item.tolist() for item in result["c"]] == [2, 2]
    assert session.describe("mixed").inputs["k"].shape == ()


def test_external_data(session, tmp_path):
    path = tmp_path / "wide.onnx"
    onnx.save(onnx.load(zoo.wide_mlp()), path, save_as_external_data=True, location="wide.data")
    session.add_graph("wide", path)
    (tmp_path / "wide.data").unlink()
    inputs = session.describe("wide").random(seed=1)
    expected = make_reference_runner(zoo.wide_mlp())(inputs)["y"]
    np.testing.assert_array_equal(session.run_graph("wide", inputs)["y"], expected)


def test_bad_input_is_refused_and_the_session_stays_usable(session):
    session.add_graph("double", DOUBLE)
    with pytest.raises(engine.InvalidArgumentError, match="input 'x' must be float32"):
        session.run_graph_async("double", {"x": [[1]]})
    with pytest.raises(engine.NotFoundError, match="'triple'"):
        session.run_graph_async("triple", {})
    with pytest.raises(engine.InvalidModelError, match=r"^graph 'bad': onnxruntime refuses"):
        session.add_graph("bad", parse_model("bad (float x) => (float y) { y = Nonsense(x) }"))
    with pytest.raises(engine.DeviceError, match="cuda"):
        session.add_graph("gpu", DOUBLE, device="cuda")
    assert session.run_graph("double", {"x": [1]})["y"] == 2


def test_failure_in_a_batch_is_isolated(session):
    session.add_graph("lookup", LOOKUP)
    with occupy_workers(session):
        jobs = [session.run_graph_async("lookup", {"index": [i]}) for i in (0, 1, 99, 3)]
    with pytest.raises(engine.ExecutionError, match=r"^graph 'lookup': .*Gather"):
        jobs.pop(2).result()
    assert [job.result()["y"][0] for job in jobs] == [10, 11, 13]


def test_replace_is_atomic(session):
    def make_adder(n):
        return parse_model(
            f"plus (float[N] x) => (float[N] y) <float k = {{{n}}}> {{ y = Add(x, k) }}"
        )

    session.add_graph("plus", make_adder(1))
    results, stop = [], threading.Event()

    def submit_jobs():
        while not stop.is_set():
            results.append(session.run_graph("plus", {"x": [0]})["y"][0])

    caller = threading.Thread(target=submit_jobs)
    caller.start()
    try:
        wait_until(lambda: results)
        session.add_graph("plus", make_adder(2), replace=True)
        with pytest.raises(engine.InvalidModelError):
            session.add_graph("plus", b"corrupt", replace=True)
        wait_until(lambda: results[-1] == 2)
    finally:
        stop.set()
        caller.join()
    assert results == sorted(results)
    assert set(results) == {1, 2}


def test_readers_see_updates_in_submission_order(session, total):
    reader = parse_model("read (float[N] x, float[1] total) => (float[N] y) { y = Add(x, total) }")
    session.add_graph("sum", RUNNING_SUM, variables={"total": total})
    session.add_graph("read", reader, variables={"total": engine.Variable(name=total.name)})
    reads = []
    for _ in range(20):
        session.run_graph_async("sum", {"x": [1]})
        reads += [session.run_graph_async("read", {"x": [0]}) for _ in range(10)]
    assert [job.result()["y"][0] for job in reads] == [n for n in range(1, 21) for _ in range(10)]
    assert session.get_variable(total.name) == 20


def test_streams_keep_their_own_state_and_restore_it(session, total):
    session.add_graph("sum", RUNNING_SUM, variables={"total": total})
    a, b = session.open_stream(), session.open_stream()
    steps = [(a, 1), (b, 10), (a, 1), (b, 10), (a, 1)]
    jobs = [stream.run_graph_async("sum", {"x": [x]}) for stream, x in steps]
    saved = session.save_state_async(variables=[], streams={"a": a, "b": b}, metadata=5)
    a.run_graph_async("sum", {"x": [100]})
    assert [job.result()["y"][0] for job in jobs] == [1, 10, 2, 20, 3]
    restored = session.restore_state(saved.result(), variables=[])
    assert restored.metadata == 5
    assert restored.streams["a"].run_graph("sum", {"x": [1]})["y"] == 4
    assert restored.streams["b"].get_variable(total.name) == 20
    assert session.get_variable(total.name) == 0


def test_delete_variable_acts_in_job_order_and_frees_memory(session, total):
    initial_bytes = session.stats()["variable_bytes"]
    session.add_graph("sum", RUNNING_SUM, variables={"total": total})
    stream = session.open_stream()
    for scope in session, stream:
        jobs = [scope.run_graph_async("sum", {"x": [x]}) for x in (1, 2)]
        scope.delete_variable_async(total.name)
        jobs.append(scope.run_graph_async("sum", {"x": [4]}))
        assert [job.result()["y"][0] for job in jobs] == [1, 3, 4]
    session.remove_graph("sum")
    for scope in session, stream:
        assert scope.get_variable(total.name) == 4
        scope.delete_variable(total.name)
    assert total.name not in stream.get_all_variables()
    assert session.stats()["variable_bytes"] == initial_bytes


def test_silero_streams_equal_a_plain_loop(session):
    initial_state = np.zeros((2, 1, 128), np.float32)
    session.add_graph(
        "vad", zoo.silero(), variables={"state": engine.Variable("stateN", initial_state)}
    )
    frames = zoo.silero_frames()[:24].reshape(24, 1, -1)
    streams = [session.open_stream() for _ in range(16)]
    jobs = [
        [stream.run_graph_async("vad", {"input": f, "sr": 16000}) for f in frames[n : n + 8]]
        for n, stream in enumerate(streams)
    ]
    run_reference = make_reference_runner(zoo.silero())
    for n, steps in enumerate(jobs):
        state = initial_state
        for frame, job in zip(frames[n : n + 8], steps, strict=True):
            speech, state = run_reference(
                {"input": frame, "state": state, "sr": np.array(16000)}
            ).values()
            np.testing.assert_array_equal(job.result()["output"], speech)


def test_a_large_variable_is_read_in_submission_order(session):
    product = parse_model(
        "p (float[N, K] x, float[K, K] m) => (float[N, K] y) { y = MatMul(x, m) }"
    )
    double = parse_model("twice (float[200, 200] m) => (float[200, 200] next) { next = Add(m, m) }")
    session.add_graph("product", product, variables={"m": engine.Variable(initial=np.eye(200))})
    session.add_graph("double", double, variables={"m": engine.Variable("next")})
    jobs = []
    for _ in range(3):
        jobs += [session.run_graph_async("product", {"x": np.ones((1, 200))}) for _ in range(20)]
        session.run_graph_async("double", {})
    assert [job.result()["y"][0, 0] for job in jobs] == [1] * 20 + [2] * 20 + [4] * 20


@pytest.mark.parametrize(("kind", "dtype"), [("bfloat16", ml_dtypes.bfloat16), ("string", object)])
def test_state_of_any_type_and_size(session, kind, dtype):
    delay = parse_model(f"""
        delay ({kind}[N] x, {kind}[M] last) => ({kind}[M] y, {kind}[N] next) {{
            y = Identity(last)
            next = Identity(x)
        }}""")
    values = [np.full(n, "é" if dtype is object else 3, dtype) for n in (1, 0, 50_000, 2)]
    last = engine.Variable("next", values[0], name=f"last {kind}")
    session.add_graph("delay", delay, variables={"last": last})
    with session.open_stream() as stream:
        actual = [stream.run_graph("delay", {"x": value})["y"] for value in values[1:]]
        actual.append(stream.get_variable(last.name))
    assert [(a.dtype, a.tolist()) for a in actual] == [(a.dtype, a.tolist()) for a in values]
    assert session.describe("delay").inputs["x"].dtype is np.dtype(dtype)  # for the fast path


def test_optional_and_overridable_inputs(session):
    either = parse_model("""
        either (optional(float[N]) x, float[1] k) => (bool has, float[1] y) <float[1] k = {2}> {
            has = OptionalHasElement(x)
            y = Neg(k)
        }""")
    session.add_graph("either", either)
    with occupy_workers(session):
        jobs = [session.run_graph_async("either", i) for i in ({}, {"x": [1]}, {"k": [5]})]
    assert [(*job.result().values(),) for job in jobs] == [(False, -2), (True, -2), (False, -5)]


def test_ops_fetches_and_initializer_variables(session):
    variables = {"w": engine.Variable()}
    session.add_graph("scale", SCALE, variables=variables, ops={"keep": {"w": "hidden"}})
    assert session.get_outputs("scale", ["hidden"], {"x": [3]}) == {"hidden": 6}
    session.run_op("scale", "keep", {"x": [5]})
    assert session.run_graph("scale", {"x": [1]}) == {"y": -10}
    assert session.run_graph("scale", {"x": [1]}, outputs=["hidden"]) == {"hidden": 10}


def test_events_reach_the_program(session, total, print_output, tmp_path):
    session.add_graph("sum", RUNNING_SUM, variables={"total": total}, summaries=["y"], prints=["y"])
    session.add_checkpoint_graph("save", [total.name])
    events = []

    def record_event(graph, tensors):
        events.append((graph, tensors.step, [value[0] for value in tensors.values()]))

    with (
        session.register_callback("summary", record_event),
        session.register_callback("checkpoint", record_event),
    ):
        session.enable_dump(tmp_path, steps="1")
        session.run_graph_async("sum", {"x": [1]})
        session.run_graph_async("sum", {"x": [2]})
        session.run_graph_async("save", {})
        session.flush()
        session.disable_dump()
    assert events == [("sum", 0, [1]), ("sum", 1, [3]), ("save", 0, [3])]
    assert "y: Tensor(shape=[1], dtype=float32, value=[3.0])" in print_output.getvalue()
    index = [json.loads(line) for line in (tmp_path / "index.jsonl").read_text().splitlines()]
    assert {row["name"]: np.load(tmp_path / row["file"])[0] for row in index} == {"next": 3, "y": 3}


def test_padding_that_changes_results_is_stopped(session):
    session.add_graph("mean", MEAN, batching=engine.Batching(pad={"x": 0}))
    for _ in range(3):
        with occupy_workers(session):
            jobs = [session.run_graph_async("mean", {"x": [[1] * n]}) for n in (60, 61, 62) * 20]
        assert [job.result()["y"][0] for job in jobs] == [1] * 60
    assert not session.describe("mean").batching.padding


def test_seeded_random_nodes_draw_the_sequence_of_onnxruntime(session):
    model = parse_model("noise (float[N] x) => (float[N] y) { y = RandomUniformLike<seed=7.0>(x) }")
    session.add_graph("noise", model)
    inputs = [{"x": np.zeros(1 + index % 3, np.float32)} for index in range(60)]
    results = [session.run_graph("noise", item) for item in inputs[:10]]
    with occupy_workers(session):
        jobs = [session.run_graph_async("noise", item) for item in inputs[10:]]
    results += [job.result() for job in jobs]
    expected = map(make_reference_runner(model), inputs)
    assert [result["y"].tolist() for result in results] == [e["y"].tolist() for e in expected]


def test_unseeded_random_nodes_repeat_no_sequence(session):
    model = parse_model("noise (float[N] x) => (float[N] y) { y = RandomUniformLike(x) }")
    session.add_graph("noise", model)
    with occupy_workers(session):
        jobs = [session.run_graph_async("noise", {"x": [0] * 4}) for _ in range(60)]
    assert len({job.result()["y"].tobytes() for job in jobs}) == 60


def test_subgraph_may_lack_a_padded_input(session):
    model = parse_model(
        "two (float[N, T] a, float[N, T] b) => (float[N, T] y) { h = Neg(a)  y = Add(h, b) }"
    )
    session.add_graph("two", model, batching=engine.Batching(pad={"a": 0, "b": 0}))
    assert session.get_outputs("two", ["h"], {"a": [[1, 2]]})["h"].tolist() == [[-1, -2]]


def test_amap_yields_in_order(session):
    session.add_graph("double", DOUBLE)

    async def collect_results():
        inputs = ({"x": f32(i)} for i in range(50))
        return [result["y"][0] async for result in session.amap("double", inputs)]

    assert trio.run(collect_results) == list(range(0, 100, 2))
