"""Summary callbacks and prints, through a session."""

import asyncio
import contextlib
import copy
import io
import pickle
import threading

import anyio
import numpy as np
import onnx
import pytest
import structlog
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import engine
from engine.events import printer
from tests import zoo
from tests.state.graphs import add_pair, add_sum, get_y, submit_pair, submit_sum
from tests.support import (
    DOUBLE,
    TIMEOUT_SECONDS,
    Pause,
    f32,
    make_reference_runner,
    occupy_workers,
    parse_model,
    wait_until,
)

LOSS = parse_model("""
    fit (float[N, 2] x) => (float[N, 2] y) <float[2] w = {1, 2}> {
        scaled = Mul(x, w)
        loss = ReduceMean<keepdims = 0>(scaled)
        y = Neg(scaled)
    }""")


def collect_summaries(session, **options):
    events = []
    session.register_callback("summary", lambda _, tensors: events.append(tensors), **options)
    return events


def test_each_batched_job_gets_its_own_summaries(one_worker):
    one_worker.add_graph("fit", LOSS, summaries=["scaled", "x", "w", "y"])
    first, second = collect_summaries(one_worker), collect_summaries(one_worker)
    jobs = []
    for _ in range(3):
        with occupy_workers(one_worker):
            jobs += [one_worker.run_graph_async("fit", {"x": [[i, i]]}) for i in range(8)]
        one_worker.flush()
    assert max(one_worker.stats()["graphs"]["fit"]["batch_sizes"]) > 1
    arrays = []
    for step, (job, *events) in enumerate(zip(jobs, first, second, strict=True)):
        i = step % 8
        assert {name: value.tolist() for name, value in job.result().items()} == {
            "y": [[-i, -2 * i]]
        }
        for tensors in events:
            assert (tensors.job, tensors.step, tensors.stream) == (job, step, None)
            assert (tensors["scaled"].tolist(), tensors["w"].tolist()) == ([[i, 2 * i]], [1, 2])
            arrays += tensors.values()
        arrays += job.result().values()
    for index, array in enumerate(arrays):
        array[...] = index
    assert all((array == index).all() for index, array in enumerate(arrays))


@pytest.mark.parametrize("option", ["summaries", "prints"])
def test_event_tensor_without_batch_axis_disables_batching_with_a_reason(session, option):
    session.add_graph("fit", LOSS, **{option: ["loss"]})
    info = session.describe("fit")
    assert (info.batching.enabled, info.outputs.names) == (False, ("y",))
    assert "loss" in info.batching.reason
    with pytest.raises(engine.InvalidArgumentError, match=r"no tensor 'los'.*'loss'"):
        session.add_graph("other", LOSS, **{option: ["los"]})


def test_only_committed_jobs_have_events_and_writing_to_one_changes_nothing(make_session):
    session = make_session(print_to=(sink := io.StringIO()))
    add_sum(session, summaries=["next"], prints=["next"])
    session.register_callback("summary", lambda _, tensors: tensors["next"].fill(-1))
    events = collect_summaries(session)
    with occupy_workers(session):
        jobs = [submit_sum(session, 1), submit_sum(session, 10), submit_sum(session, 100)]
        jobs.pop(1).cancel()
    session.get_outputs("sum", ["next"], {"x": [5]})
    session.flush()
    assert [(e.step, e["next"]) for e in events] == [(0, 1), (2, 101)]
    assert [get_y(job) for job in jobs] == [1, 101]
    assert session.get_variable("total") == 101
    line = "next: Tensor(shape=[1], dtype=float32, value=[{}.0])\n"
    assert sink.getvalue() == line.format(1) + line.format(101)


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_async_callbacks_get_each_streams_events_in_order_before_close(backend):
    received = {}

    async def record_event(graph, tensors):
        await anyio.sleep(0.001 * (tensors.step % 3))
        received.setdefault(tensors.stream, []).append(tensors["next"].item())

    async def main():
        async with engine.Session() as session:
            add_sum(session, summaries=["next"])
            session.register_callback("summary", record_event)
            for stream in [session.open_stream() for _ in range(3)] * 20:
                submit_sum(stream, 1)

    anyio.run(main, backend=backend)
    assert list(received.values()) == [list(range(1, 21))] * 3


def test_async_callback_outlives_its_loop(session):
    add_sum(session, summaries=["next"])
    received = []

    async def record_event(graph, tensors):
        received.append(tensors["next"].item())

    async def main():
        session.register_callback("summary", record_event)
        await submit_sum(session, 1)

    asyncio.run(main())
    for _ in range(20):
        submit_sum(session, 1)
    session.close()
    assert received == list(range(1, 22))


@pytest.mark.parametrize("key", ["summary", "checkpoint"])
def test_callback_that_raises_is_logged_and_stops_nothing(session, key, caplog):
    def raise_error(graph, tensors):
        raise RuntimeError("plain")

    async def raise_error_async(graph, tensors):
        raise RuntimeError("awaiting")

    session.add_graph("summary", DOUBLE, summaries=["y"])
    session.add_checkpoint_graph("checkpoint")
    received = []
    for fn in raise_error, raise_error_async, lambda graph, _: received.append(graph):
        session.register_callback(key, fn)
    for _ in range(2):
        session.run_graph(key, {"x": f32(1)} if key == "summary" else {})
    session.flush()
    assert received == [key, key]
    assert sorted(str(r.exc_info[1]) for r in caplog.records) == ["awaiting"] * 2 + ["plain"] * 2


def test_eviction_callback_that_raises_is_logged(session, caplog):
    add_pair(session)
    called = threading.Event()
    session.open_stream(idle_timeout=0, on_evict=lambda *_: (called.set(), 1 / 0))
    assert called.wait(TIMEOUT_SECONDS)
    session.flush()
    assert "ZeroDivisionError" in caplog.text
    assert get_y(submit_pair(session, 0)) == 1


def test_unregistering_and_invalid_registrations(session):
    add_sum(session, summaries=["next"])
    received = []
    with session.register_callback("summary", lambda _, t: received.append(t.step)) as registration:
        submit_sum(session, 1).result()
    registration.unregister()
    submit_sum(session, 1)
    session.flush()
    assert received == [0]
    with pytest.raises(engine.InvalidArgumentError, match="'summary' or 'checkpoint', got 'sum'"):
        session.register_callback("sum", print)
    with pytest.raises(engine.InvalidArgumentError, match="callable"):
        session.register_callback("summary", None)


def test_slow_callback_fills_the_queue_and_loses_nothing(make_session):
    session, unblocked = make_session(max_queued_jobs=5), threading.Event()
    add_sum(session, summaries=["next"])
    session.flush()
    session.register_callback("summary", lambda *_: unblocked.wait(TIMEOUT_SECONDS))
    events = collect_summaries(session)
    assert [get_y(submit_sum(session, 1)) for _ in range(5)] == [1, 2, 3, 4, 5]
    with pytest.raises(engine.QueueFullError):
        submit_sum(session, 1)
    unblocked.set()
    session.close(drain=False)
    assert [tensors.step for tensors in events] == [0, 1, 2, 3, 4]


def test_unused_events_start_no_thread(make_session):
    before = set(threading.enumerate())
    session = make_session()
    add_sum(session, summaries=["next"])
    submit_sum(session, 1).result()
    names = {thread.name for thread in set(threading.enumerate()) - before}
    assert not names & {f"engine-{role}" for role in ("print", "dumps", "checkpoints")}


def test_losses_reach_tensorboard(session, tmp_path):
    session.add_graph("fit", LOSS, summaries=["loss", "scaled"])
    session.register_callback("summary", engine.TensorBoardWriter(tmp_path))
    for x in 2, 4:
        session.run_graph("fit", {"x": [[x, x]]})
    session.flush()
    accumulator = EventAccumulator(str(tmp_path), {"histograms": 0}).Reload()
    assert [(s.step, s.value) for s in accumulator.Scalars("fit/loss")] == [(0, 3), (1, 6)]
    assert [h.histogram_value.max for h in accumulator.Histograms("fit/scaled")] == [4, 8]


def test_prints_go_to_stdout_or_a_logger(make_session, capsys):
    logger = structlog.testing.CapturingLogger()
    text = parse_model("g (string[N] x) => (string[N] y, int64 n) { y = Identity(x)  n = Size(x) }")
    for sink in None, structlog.wrap_logger(logger, processors=[]):
        with make_session(print_to=sink) as session:
            session.add_graph("g", text, prints=["y", "n"])
            session.run_graph("g", {"x": ["a\nb"]})["y"][0] = "changed"
    expected = (
        "y: Tensor(shape=[1], dtype=string, value=['a\\nb'])\n"
        "n: Tensor(shape=[], dtype=int64, value=1)"
    )
    assert capsys.readouterr().out == expected + "\n"
    assert [call.kwargs for call in logger.calls] == [{"event": expected, "graph": "g", "step": 0}]


def test_blocked_sink_stalls_no_job_and_dropped_prints_are_counted(make_session, monkeypatch):
    monkeypatch.setattr(printer, "MAX_BUNDLES", 10)
    unblocked = threading.Event()

    class BlockedSink(io.StringIO):
        def write(self, text):
            assert unblocked.wait(TIMEOUT_SECONDS)
            return super().write(text)

    session = make_session(print_to=(sink := BlockedSink()), max_queued_jobs=5)
    add_sum(session, prints=["y"])
    assert [get_y(submit_sum(session, 1)) for _ in range(100)] == list(range(1, 101))
    unblocked.set()
    session.close()
    assert sink.getvalue().count("Tensor(") == 10
    assert "dropped 90 " in sink.getvalue()


def test_symlinked_model_supports_events_after_chdir(make_session, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    blobs.mkdir()
    snapshot.mkdir()
    proto = onnx.load(zoo.tiny_mlp())
    onnx.save(proto, blobs / "m.onnx", save_as_external_data=True, location="m.data")
    for name, blob in ("m.onnx", "1a2b"), ("m.data", "3c4d"):
        (blobs / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../blobs/{blob}")
    inputs = {"x": np.ones((1, 32), np.float32)}
    session = make_session(print_to=(sink := io.StringIO()))
    with contextlib.chdir(tmp_path):
        expected = make_reference_runner("snapshot/m.onnx")(inputs)["y"]
        graph_options = {
            "summaries": ["hidden0"],
            "prints": ["w0"],
            "variables": {"w1": engine.Variable()},
        }
        session.add_graph("m", "snapshot/m.onnx", **graph_options)
    events = collect_summaries(session)
    dump = session.enable_dump(tmp_path / "dump")
    np.testing.assert_allclose(session.run_graph("m", inputs)["y"], expected, atol=1e-5)
    hidden = session.get_outputs("m", ["hidden0"], inputs)["hidden0"]
    session.flush()
    np.testing.assert_allclose(events[0]["hidden0"], hidden, atol=1e-5)
    assert sink.getvalue().startswith("w0: Tensor(shape=[32, 64]")
    assert (dump.error, len(list(tmp_path.glob("dump/*/*.npy")))) == (None, 5)


def run_batched_jobs(session):
    """Run 24 jobs of "fit", which is enough for the graph to batch them."""
    for _ in range(3):
        with occupy_workers(session):
            for i in range(8):
                session.run_graph_async("fit", {"x": [[i, i]]})
        session.flush()
    assert max(session.stats()["graphs"]["fit"]["batch_sizes"]) > 1


def test_job_cancelled_in_a_batch_has_no_events(make_session):
    session = make_session(workers=1, threads=1, print_to=(sink := io.StringIO()))
    session.add_graph("fit", LOSS, summaries=["scaled"], prints=["scaled"])
    run_batched_jobs(session)
    events, printed = collect_summaries(session), sink.tell()
    with Pause(session, "fit") as pause:
        with occupy_workers(session):
            jobs = [session.run_graph_async("fit", {"x": [[i, i]]}) for i in range(4)]
        assert pause.reached.wait(TIMEOUT_SECONDS)
        assert jobs[1].cancel()
        assert jobs[3].cancel()
    session.flush()
    assert [(e.job, e["scaled"][0, 0]) for e in events] == [(jobs[0], 0), (jobs[2], 2)]
    values = [line.split("value=")[1] for line in sink.getvalue()[printed:].splitlines()]
    assert values == ["[[0.0, 0.0]])", "[[2.0, 4.0]])"]


@pytest.mark.parametrize("kind", ["raises", "flushes", "awaits"])
def test_every_event_of_a_batch_is_delivered(one_worker, kind):
    one_worker.add_graph("fit", LOSS, summaries=["scaled"])
    steps = []

    async def record_step(step):
        await asyncio.sleep(0)
        steps.append(step)

    def callback(graph, tensors):
        if kind == "awaits":
            return record_step(tensors.step)
        steps.append(tensors.step)
        return one_worker.flush() if kind == "flushes" else 1 / 0

    one_worker.register_callback("summary", callback)
    run_batched_jobs(one_worker)
    wait_until(lambda: one_worker.stats()["pending_jobs"] == 0)
    assert one_worker.stats()["pending_bytes"] == 0
    one_worker.close()
    assert sorted(steps) == list(range(24))


def test_each_job_of_a_batch_is_pending_until_its_event_is_delivered(one_worker):
    one_worker.add_graph("fit", LOSS, summaries=["scaled"])
    run_batched_jobs(one_worker)
    unblocked = threading.Event()
    one_worker.register_callback("summary", lambda *_: unblocked.wait(TIMEOUT_SECONDS))
    with occupy_workers(one_worker):
        jobs = [one_worker.run_graph_async("fit", {"x": [[i, i]]}) for i in range(8)]
    assert not any(job.exception() for job in jobs)
    assert one_worker.stats()["pending_jobs"] == 8
    unblocked.set()


def run_three_batches(session):
    """Nine jobs of "fit", in three batches whose events are delivered together."""
    jobs = []
    for _ in range(3):
        with occupy_workers(session):
            jobs += [session.run_graph_async("fit", {"x": [[i, i]]}) for i in range(3)]
        jobs[-1].result(TIMEOUT_SECONDS)
    return [job.step for job in jobs]


@pytest.fixture
def batching_session(one_worker):
    one_worker.add_graph("fit", LOSS, summaries=["scaled"])
    run_batched_jobs(one_worker)
    return one_worker


def test_flush_from_a_callback_delivers_the_other_events_in_order(batching_session):
    received, received_at_flush, unblocked = [], [], threading.Event()

    def callback(graph, tensors):
        received.append(tensors.step)
        if len(received) == 1:
            assert unblocked.wait(TIMEOUT_SECONDS)
            batching_session.flush()
            received_at_flush.extend(received)

    batching_session.register_callback("summary", callback)
    steps = run_three_batches(batching_session)
    unblocked.set()
    wait_until(lambda: received_at_flush)
    assert received_at_flush == received == steps


def test_async_callback_that_raises_a_cancellation_stops_no_other(batching_session, caplog):
    received = []

    async def callback(graph, tensors):
        await asyncio.sleep(0)
        received.append((tensors.step, asyncio.get_running_loop()))
        raise asyncio.CancelledError

    async def main():
        batching_session.register_callback("summary", callback)
        steps = run_three_batches(batching_session)
        await asyncio.wait_for(batching_session.flush_async(), TIMEOUT_SECONDS)
        assert received == [(step, asyncio.get_running_loop()) for step in steps]

    asyncio.run(main())
    assert caplog.text.count("callback raised") == 9


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("ending", ["asyncio", "trio", "stopped"])
def test_events_queued_after_a_callback_whose_loop_ends_are_delivered(batching_session, ending):
    received, steps = [], []

    async def callback(graph, tensors):
        await anyio.sleep(TIMEOUT_SECONDS if tensors.step == steps[0] else 0.002)
        received.append(tensors.step)

    async def main():
        batching_session.register_callback("summary", callback)
        steps.extend(run_three_batches(batching_session))
        await anyio.wait_all_tasks_blocked()
        await anyio.sleep(0.01)

    with asyncio.Runner() as runner:
        runner.run(main()) if ending == "stopped" else anyio.run(main, backend=ending)
        steps += run_three_batches(batching_session)
        batching_session.flush_async().result(5)
        assert received == steps[1:]
    assert batching_session.stats()["pending_jobs"] == 0


def test_async_callback_may_flush_for_a_job_that_another_submitted(batching_session):
    async def main():
        flushed = asyncio.Event()

        async def callback(graph, tensors):
            if tensors["scaled"][0, 0]:
                batching_session.run_graph_async("fit", {"x": [[0, 0]]})
            else:
                await batching_session.flush_async()
                flushed.set()

        batching_session.register_callback("summary", callback)
        batching_session.run_graph_async("fit", {"x": [[1, 1]]})
        await asyncio.wait_for(flushed.wait(), 5)

    asyncio.run(main())


def test_waiting_for_capacity_held_by_later_events_raises_deadlock_error(make_session):
    session = make_session(max_queued_jobs=4)
    session.add_graph("fit", LOSS, summaries=["scaled"])
    session.add_graph("double", DOUBLE)
    errors = []

    async def callback(graph, tensors):
        try:
            await session.asubmit("double", {"x": f32(1)})
        except engine.DeadlockError:
            errors.append(tensors.step)

    async def main():
        session.register_callback("summary", callback)
        for _ in range(4):
            session.run_graph("fit", {"x": [[1, 1]]})
        await asyncio.wait_for(session.flush_async(), TIMEOUT_SECONDS)

    asyncio.run(main())
    assert errors[0] == 0


def test_event_can_be_copied_and_pickled(session):
    session.add_graph("double", DOUBLE, summaries=["y"])
    events = collect_summaries(session)
    session.run_graph("double", {"x": f32(1)})
    session.flush()
    assert copy.deepcopy(events) == [{"y": 2}]
    assert b"engine" not in pickle.dumps(events[0])
