"""Checkpoint graphs, and periodic checkpoints."""

import asyncio
import gc
import math
import queue
import threading

import pytest

import engine
from engine.state import checkpoint_file
from tests.state.graphs import add_pair, add_sum, get_y, read_variables, submit_pair, submit_sum
from tests.support import TIMEOUT_SECONDS, Pause, f32, occupy_workers, run_python, wait_until


def read_totals(directory):
    checkpoints = map(engine.read_checkpoint, sorted(directory.glob("checkpoint-0*")))
    return [
        (checkpoint.metadata["step"], checkpoint.variables["total"].item())
        for checkpoint in checkpoints
    ]


def run_steps_and_close(session, directory, steps, **options):
    add_sum(session)
    periodic = session.keep_checkpoints(directory, **options)
    for _ in range(steps):
        submit_sum(session, 1)
    session.close()
    return periodic


def test_checkpoint_graph_delivers_values_in_submission_order(session):
    add_pair(session)
    session.add_checkpoint_graph("all")
    session.add_checkpoint_graph("some", ["b"])
    events, stream = [], session.open_stream()

    def record_event(graph, tensors):
        events.append(
            (graph, tensors.step, tensors.stream, {n: v.item() for n, v in tensors.items()})
        )
        tensors["b"][:] = -1

    session.register_callback("checkpoint", record_event)
    session.register_callback("summary", lambda *_: events.append("summary"))
    with occupy_workers(session):
        for name in "all", "some", "all":
            submit_pair(session, 1)
            job = session.run_graph_async(name, {})
    assert job.result() == {}
    submit_pair(stream, 2)
    stream.run_graph("all", {})
    session.flush()
    assert events == [
        ("all", 0, None, {"a": 1, "b": 2}),
        ("some", 0, None, {"b": 4}),
        ("all", 1, None, {"a": 3, "b": 6}),
        ("all", 2, stream, {"a": 1, "b": 3}),
    ]
    assert read_variables(session) == {"a": 3, "b": 6}


def test_checkpoint_graph_supports_validation_cancellation_and_removal(session):
    add_sum(session)
    with pytest.raises(engine.NotFoundError, match="'totl'"):
        session.add_checkpoint_graph("save", ["totl"])
    with pytest.raises(engine.InvalidArgumentError, match="already exists"):
        session.add_checkpoint_graph("sum")
    session.add_checkpoint_graph("save")
    for inputs in {"x": 1}, f32(1, 2), None:
        with pytest.raises(engine.InvalidArgumentError, match="checkpoint graph"):
            session.run_graph("save", inputs)
    events, settled = [], []
    session.register_callback("checkpoint", lambda *event: events.append(event))
    with occupy_workers(session):
        submit_sum(session, 1)
        assert session.run_graph_async("save", {}, settled.append).cancel()
        with pytest.raises(engine.DeadlineExceededError):
            session.run_graph("save", {}, timeout=0.01)
    assert (session.describe("save").inputs, session.needs_rebuild("save")) == ((), False)
    session.remove_graph("save")
    session.flush()
    assert (events, len(settled), read_variables(session)) == ([], 1, {"total": 1})


def test_old_checkpoints_are_pruned_and_the_newest_is_resumed(make_session, tmp_path):
    unrelated_paths = [tmp_path / name for name in ("notes.txt", "checkpoint-1.safetensors")]
    for path in unrelated_paths:
        path.write_text("mine")
    assert run_steps_and_close(make_session(), tmp_path, 47, every_steps=10).resumed is None
    assert read_totals(tmp_path) == [(30, 30), (40, 40), (47, 47)]
    periodic = run_steps_and_close(make_session(), tmp_path, 5, every_steps=10, keep=2)
    assert (periodic.resumed.metadata, periodic.step, periodic.error) == ({"step": 47}, 52, None)
    assert read_totals(tmp_path) == [(50, 50), (52, 52)]
    assert [path.read_text() for path in unrelated_paths] == ["mine", "mine"]


def test_step_counts_only_what_was_committed(make_session, tmp_path):
    session = make_session()
    add_sum(session)
    session.keep_checkpoints(tmp_path, every_steps=4, keep=9)
    submit_sum(session, 1).result()
    submit_sum(session.open_stream(), 1).result()
    with occupy_workers(session):
        for _ in range(4):
            submit_sum(session, 1)
        session.close(drain=False)
    assert read_totals(tmp_path) == [(1, 1), (1, 1)]


def test_corrupt_checkpoints_are_skipped_until_none_remains(make_session, tmp_path, caplog):
    run_steps_and_close(make_session(), tmp_path, 3, every_steps=2)
    newest = max(tmp_path.glob("checkpoint-*"))
    newest.write_bytes(newest.read_bytes()[:-1])
    session = make_session()
    periodic = session.keep_checkpoints(tmp_path)
    periodic.stop()
    assert (periodic.step, read_variables(session)) == (2, {"total": 2})
    session.close()
    assert "checkpoint skipped" in caplog.text
    min(tmp_path.glob("checkpoint-*")).write_bytes(b"")
    session = make_session()
    with pytest.raises(engine.CheckpointError, match="none of 2 checkpoints is whole"):
        session.keep_checkpoints(tmp_path, keep=1)
    session.close()
    assert len(list(tmp_path.glob("checkpoint-*"))) == 2


def test_failed_write_prunes_nothing_and_fails_no_job(session, tmp_path, monkeypatch, caplog):
    def raise_disk_full(*_):
        raise engine.CheckpointError("No space left on device")

    add_sum(session)
    periodic = session.keep_checkpoints(tmp_path, every_steps=1, keep=1)
    submit_sum(session, 1)
    session.flush()
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint_file, "write_checkpoint", raise_disk_full)
        assert get_y(submit_sum(session, 1)) == 2
        session.flush()
    assert read_totals(tmp_path) == [(1, 1)]
    assert "No space" in str(periodic.error)
    assert "checkpoint failed" in caplog.text
    session.close()
    assert (read_totals(tmp_path), periodic.error) == ([(2, 2)], None)


def test_slow_disk_skips_what_would_be_pruned(session, tmp_path, monkeypatch):
    write_allowed, write, written = threading.Event(), checkpoint_file.write_checkpoint, []

    def write_when_allowed(checkpoint, path):
        assert write_allowed.wait(TIMEOUT_SECONDS)
        written.append(path)
        write(checkpoint, path)

    monkeypatch.setattr(checkpoint_file, "write_checkpoint", write_when_allowed)
    add_sum(session)
    session.keep_checkpoints(tmp_path, every_steps=1, keep=2)
    assert [get_y(submit_sum(session, 1)) for _ in range(50)] == list(range(1, 51))
    session.get_variable("total")
    write_allowed.set()
    session.flush()
    assert (read_totals(tmp_path), len(written) <= 3) == ([(49, 49), (50, 50)], True)


def test_every_seconds_writes_checkpoints(session, tmp_path):
    async def main():
        await session.keep_checkpoints_async(tmp_path, every_seconds=0.01, keep=99)

    add_sum(session)
    asyncio.run(main())
    for step in 1, 2:
        submit_sum(session, 1)
        wait_until(lambda step=step: (step, step) in read_totals(tmp_path))


def test_streams_are_saved_and_restored_into_the_streams_dict(make_session, tmp_path):
    for run_number in 1, 2, 3:
        session, streams = make_session(), {}
        add_sum(session)
        periodic = session.keep_checkpoints(tmp_path, every_steps=1, streams=streams)
        if run_number == 1:
            streams.update(kept=session.open_stream(), closed=session.open_stream())
            streams["closed"].close()
        assert get_y(submit_sum(streams["kept"], 1)) == run_number
        session.close()
    assert (list(streams), periodic.step) == (["kept"], 3)


def test_superseded_checkpoint_is_not_written(session, tmp_path):
    add_sum(session)
    add_pair(session)
    streams = {"slow": session.open_stream()}
    session.keep_checkpoints(tmp_path, every_steps=1, streams=streams)
    with Pause(session, "pair"):
        submit_pair(streams["slow"], 0)
        streams.pop("slow").close()
        submit_sum(session, 5)
        wait_until(lambda: read_totals(tmp_path))
    session.flush()
    assert read_totals(tmp_path) == [(1, 5)]


def test_invalid_streams_entry_fails_only_the_checkpoint(session, tmp_path):
    add_sum(session)
    periodic = session.keep_checkpoints(tmp_path, every_steps=1, streams={"x": None})
    assert [get_y(submit_sum(session, 1)) for _ in range(2)] == [1, 2]
    with pytest.raises(engine.CheckpointError, match="is not a stream"):
        session.close()
    assert (periodic.step, read_totals(tmp_path)) == (2, [])
    assert "streams['x'] is not a stream" in str(periodic.error)


def save_two_streams(session, directory):
    add_sum(session)
    streams = {"alice": session.open_stream(), "bob": session.open_stream()}
    session.keep_checkpoints(directory, streams=streams)
    submit_sum(streams["alice"], 5), submit_sum(streams["bob"], 7)
    session.close()


def read_stream_totals(directory):
    checkpoint = engine.read_checkpoint(max(directory.glob("checkpoint-*")))
    return {name: values["total"].item() for name, values in checkpoint.streams.items()}


def test_restored_streams_are_saved_without_a_handle(make_session, tmp_path):
    save_two_streams(make_session(), tmp_path)
    session = make_session()
    add_sum(session)
    session.keep_checkpoints(tmp_path, every_steps=1, keep=1).resumed.streams.clear()
    gc.collect()
    submit_sum(session, 1)
    session.flush()
    assert (read_totals(tmp_path), read_stream_totals(tmp_path)) == (
        [(3, 1)],
        {"alice": 5, "bob": 7},
    )
    session.close()
    assert read_stream_totals(tmp_path) == {"alice": 5, "bob": 7}


def test_restored_streams_count_steps_until_closed_or_evicted(make_session, tmp_path):
    save_two_streams(make_session(), tmp_path)
    session = make_session()
    add_sum(session)
    periodic = session.keep_checkpoints(tmp_path, every_steps=1)
    alice, bob = periodic.resumed.streams.values()
    submit_sum(session.open_stream(), 1)
    bob.close()
    submit_sum(alice, 1)
    session.flush()
    assert (periodic.step, read_stream_totals(tmp_path)) == (3, {"alice": 6})
    alice.expire_after(0)
    wait_until(lambda: alice.closed)
    session.close()
    assert read_stream_totals(tmp_path) == {}


def test_streams_argument_decides_which_restored_streams_are_saved(make_session, tmp_path):
    save_two_streams(make_session(), tmp_path)
    session, streams = make_session(), {}
    session.keep_checkpoints(tmp_path, streams=streams)
    bob = streams.pop("bob")
    session.close()
    assert (bob.name, read_stream_totals(tmp_path)) == ("bob", {"alice": 5})


@pytest.mark.parametrize("streams", [None, {}])
def test_final_checkpoint_includes_streams_passed_to_on_evict(make_session, tmp_path, streams):
    save_two_streams(make_session(), tmp_path)
    session, evicted = make_session(), {}
    add_sum(session)
    periodic = session.keep_checkpoints(
        tmp_path,
        streams=streams,
        idle_timeout=math.inf,
        on_evict=lambda stream, values: evicted.update({stream.name: values["total"].item()}),
    )
    submit_sum(periodic.resumed.streams["bob"], 1)
    session.close()
    assert evicted == read_stream_totals(tmp_path) == {"alice": 5, "bob": 8}


def test_resumed_streams_expire_after_idle_timeout(make_session, tmp_path):
    save_two_streams(make_session(), tmp_path)
    session, evicted = make_session(), queue.SimpleQueue()
    session.keep_checkpoints(tmp_path, idle_timeout=0, on_evict=lambda s, _: evicted.put(s.name))
    assert {evicted.get(timeout=TIMEOUT_SECONDS) for _ in range(2)} == {"alice", "bob"}
    session.close()
    assert (evicted.empty(), read_stream_totals(tmp_path)) == (True, {})


def test_steps_and_close_queued_behind_the_resume_are_saved(make_session, tmp_path):
    save_two_streams(make_session(), tmp_path)
    session = make_session()
    add_sum(session)
    with Pause(session, "sum"):
        submit_sum(session, 100)
        job = session.keep_checkpoints_async(tmp_path, keep=1)
        submit_sum(session, 1)
        closing_thread = threading.Thread(target=session.close)
        closing_thread.start()
        wait_until(lambda: session.closed)
    closing_thread.join(TIMEOUT_SECONDS)
    assert (job.result().step, read_totals(tmp_path)) == (3, [(3, 1)])
    assert read_stream_totals(tmp_path) == {"alice": 5, "bob": 7}


def test_variables_added_by_a_release_start_from_initial(make_session, tmp_path, caplog):
    save_two_streams(make_session(), tmp_path)
    session = make_session()
    add_sum(session)
    add_pair(session)
    with pytest.raises(engine.CheckpointError, match="misses the variables 'a', 'b'"):
        session.restore_state(max(tmp_path.glob("checkpoint-*")))
    alice = session.keep_checkpoints(tmp_path).resumed.streams["alice"]
    submit_pair(alice, 1)
    assert read_variables(session) == {"total": 0, "a": 0, "b": 0}
    assert read_variables(alice) == {"total": 5, "a": 1, "b": 2}
    session.flush()
    assert "variables not in checkpoint" in caplog.text


def open_session_with_missing_directory(make_session, tmp_path):
    session = make_session()
    add_sum(session)
    session.keep_checkpoints(tmp_path / "checkpoints")
    (tmp_path / "checkpoints").rename(tmp_path / "moved")
    return session


def exit_with_block(session, error=None):
    with session:
        if error:
            raise error


def exit_async_with_block(session, error=None):
    async def run_block():
        async with session:
            if error:
                raise error

    asyncio.run(run_block())


@pytest.mark.parametrize(
    "close_session",
    [
        engine.Session.close,
        lambda session: session.close(drain=False),
        lambda session: asyncio.run(session.aclose()),
        exit_with_block,
        exit_async_with_block,
    ],
)
def test_failed_final_checkpoint_raises_once_after_shutdown(make_session, tmp_path, close_session):
    threads_before = set(threading.enumerate())
    session = open_session_with_missing_directory(make_session, tmp_path)
    with pytest.raises(engine.CheckpointError, match=r"final checkpoint failed.*No such file"):
        close_session(session)
    assert set(threading.enumerate()) <= threads_before
    session.close()
    assert make_session().keep_checkpoints(tmp_path / "moved").resumed is None


@pytest.mark.parametrize("exit_block", [exit_with_block, exit_async_with_block])
def test_failed_final_checkpoint_masks_no_exception(make_session, tmp_path, caplog, exit_block):
    session = open_session_with_missing_directory(make_session, tmp_path)
    with pytest.raises(KeyError):
        exit_block(session, KeyError())
    session.close()
    assert "checkpoint failed" in caplog.text


def test_close_in_a_callback_reports_the_final_checkpoint(make_session, tmp_path):
    session = open_session_with_missing_directory(make_session, tmp_path)
    errors = queue.SimpleQueue()

    def close_session(_):
        try:
            session.close()
        except engine.CheckpointError as error:
            errors.put(str(error))

    submit_sum(session, 1, callback=close_session)
    assert "No such file" in errors.get(timeout=TIMEOUT_SECONDS)


@pytest.mark.parametrize("ending", ["", "del session; os.read(read_descriptor, 1)"])
def test_exit_and_garbage_collection_only_log_a_failed_checkpoint(tmp_path, ending):
    source = f"""
        import logging, os, shutil, sys, engine
        read_descriptor, write_descriptor = os.pipe()
        logging.getLogger("engine").addFilter(lambda _: os.write(write_descriptor, b"x"))
        session = engine.Session()
        session.keep_checkpoints(sys.argv[1])
        shutil.rmtree(sys.argv[1])
        {ending}
    """
    process = run_python(source, tmp_path / "checkpoints")
    assert (process.returncode, "Traceback" in process.stderr) == (0, False), process.stderr
    assert "checkpoint failed" in process.stderr


def test_invalid_arguments_are_refused(session, tmp_path):
    for options in (
        {"every_steps": 0},
        {"every_seconds": 0},
        {"keep": 0},
        {"keep": 10**30},
        {"every_steps": 10**30},
        {"streams": []},
        {"lock_timeout": -1},
        {"lock_timeout": None},
        {"idle_timeout": -1},
        {"on_evict": print},
    ):
        with pytest.raises(engine.InvalidArgumentError, match=next(iter(options))):
            session.keep_checkpoints(tmp_path, **options)
    with pytest.raises(engine.InvalidArgumentError, match="directory"):
        session.keep_checkpoints(None)
    (tmp_path / "file").touch()
    with pytest.raises(engine.CheckpointError, match="cannot keep checkpoints"):
        session.keep_checkpoints(tmp_path / "file")
