"""A checkpoint directory has one writer, across sessions and processes."""

import math
import os
import signal
import subprocess
import sys
import threading

import pytest

import engine
from engine.state import checkpoint_file
from tests.state.graphs import add_sum, get_y, read_variables, submit_sum
from tests.support import DOUBLE, ROOT, TIMEOUT_SECONDS, f32, wait_until


@pytest.fixture
def holder(make_session):
    session = make_session()
    add_sum(session)
    return session


@pytest.fixture
def write_allowed(monkeypatch):
    """Blocks checkpoint writes until the event is set."""
    event, write = threading.Event(), checkpoint_file.write_checkpoint

    def write_when_allowed(checkpoint, path):
        assert event.wait(TIMEOUT_SECONDS)
        write(checkpoint, path)

    monkeypatch.setattr(checkpoint_file, "write_checkpoint", write_when_allowed)
    return event


def assert_locked(session, directory, lock_timeout=0):
    with pytest.raises(engine.CheckpointError, match=f"is locked.*lock_timeout={lock_timeout}"):
        session.keep_checkpoints(directory, lock_timeout=lock_timeout)


def test_second_writer_is_refused_and_writes_nothing(holder, session, tmp_path):
    holder.keep_checkpoints(tmp_path)
    assert_locked(holder, tmp_path)
    assert_locked(session, tmp_path, 0.05)
    session.close()
    assert list(tmp_path.glob("checkpoint-*")) == []


def test_waiter_resumes_from_the_final_checkpoint_and_blocks_only_variables(
    holder, session, tmp_path
):
    holder.keep_checkpoints(tmp_path)
    add_sum(session)
    session.add_graph("double", DOUBLE)
    waiter = session.keep_checkpoints_async(tmp_path, lock_timeout=math.inf)
    step, stream = submit_sum(session, 1), session.open_stream()
    assert session.run_graph("double", {"x": f32(1)}) == {"y": 2}
    submit_sum(stream, 3)
    assert engine.read_checkpoint(stream.save_state()).variables == {"total": 3}
    assert (waiter.done(), step.done()) == (False, False)
    submit_sum(holder, 10)
    holder.close()
    assert (get_y(step), waiter.result().step) == (11, 2)


def test_session_can_wait_for_its_own_earlier_lock(holder, tmp_path):
    first = holder.keep_checkpoints(tmp_path)
    second = holder.keep_checkpoints_async(tmp_path, lock_timeout=math.inf)
    with pytest.raises(TimeoutError):
        second.result(0.05)
    first.stop()
    assert second.result(TIMEOUT_SECONDS).resumed is None


def test_cancel_and_close_end_the_wait(holder, session, make_session, tmp_path):
    periodic = holder.keep_checkpoints(tmp_path)
    for end_wait, expected_error in (
        (engine.Job.cancel, engine.JobCancelledError),
        (lambda _: session.close(), engine.SessionClosedError),
    ):
        waiter = session.keep_checkpoints_async(tmp_path, lock_timeout=math.inf)
        with pytest.raises(TimeoutError):
            waiter.result(0.05)
        end_wait(waiter)
        assert type(waiter.exception(TIMEOUT_SECONDS)) is expected_error
    periodic.stop()
    assert make_session().keep_checkpoints(tmp_path).resumed is None


def test_stop_releases_the_lock_after_the_last_write(holder, session, tmp_path, write_allowed):
    periodic = holder.keep_checkpoints(tmp_path, every_steps=1)
    submit_sum(holder, 4)
    stop_job = periodic.stop_async()
    submit_sum(holder, 100).result()
    assert_locked(session, tmp_path)
    write_allowed.set()
    stop_job.result(TIMEOUT_SECONDS)
    session.keep_checkpoints(tmp_path)
    assert read_variables(session) == {"total": 4}
    holder.close()
    periodic.stop()
    assert len(list(tmp_path.glob("checkpoint-*"))) == 1


def test_close_timeout_raises_and_keeps_the_lock_for_the_write(
    holder, session, tmp_path, write_allowed
):
    holder.keep_checkpoints(tmp_path)
    submit_sum(holder, 4).result()
    with pytest.raises(engine.CheckpointError, match="unfinished when close timed out"):
        holder.close(timeout=0)
    assert_locked(session, tmp_path)
    write_allowed.set()
    session.keep_checkpoints(tmp_path, lock_timeout=TIMEOUT_SECONDS)
    assert read_variables(session) == {"total": 4}


@pytest.mark.parametrize("cause", ["is whole", "must be float32"])
def test_failed_resume_releases_the_lock(holder, session, tmp_path, cause):
    path = tmp_path / "checkpoint-000000000000.safetensors"
    session.set_variable("total", [1])
    path.write_bytes(b"" if cause == "is whole" else session.save_state())
    with pytest.raises(engine.CheckpointError, match=cause):
        holder.keep_checkpoints(tmp_path)
    path.unlink()
    assert session.keep_checkpoints(tmp_path).resumed is None


def test_cancel_during_the_read_releases_the_lock(holder, session, tmp_path, monkeypatch):
    reading, cancelled, read = threading.Event(), threading.Event(), checkpoint_file.read_checkpoint

    def read_after_cancel(path):
        if not reading.is_set():
            reading.set()
            assert cancelled.wait(TIMEOUT_SECONDS)
        return read(path)

    holder.save_state(tmp_path / "checkpoint-000000000000.safetensors")
    monkeypatch.setattr(checkpoint_file, "read_checkpoint", read_after_cancel)
    job = holder.keep_checkpoints_async(tmp_path)
    assert reading.wait(TIMEOUT_SECONDS)
    assert job.cancel()
    assert session.keep_checkpoints(tmp_path).resumed is not None
    cancelled.set()
    holder.close()
    assert len(list(tmp_path.glob("checkpoint-*"))) == 1


def test_collected_session_releases_the_lock(session, tmp_path):
    dropped = engine.Session()
    dropped.keep_checkpoints(tmp_path)
    dropped.set_variable("total", f32(2))
    del dropped
    session.keep_checkpoints(tmp_path, lock_timeout=TIMEOUT_SECONDS)
    assert read_variables(session) == {"total": 2}


FORKING_HOLDER = """
import os, sys, engine
session = engine.Session()
periodic = session.keep_checkpoints(sys.argv[1])
if os.fork() == 0:
    periodic.stop()
    session.close()
    print("forked", flush=True)
    os.read(int(sys.argv[2]), 1)
    os._exit(0)
{"stop": periodic.stop, "close": session.close}[input()]()
print("released", flush=True)
input()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("ending", ["stop", "close", "kill"])
def test_forked_child_neither_holds_nor_releases_the_lock(session, tmp_path, ending):
    read_descriptor, write_descriptor = os.pipe()  # the child lives until this pipe closes
    command = [sys.executable, "-c", FORKING_HOLDER, tmp_path, str(read_descriptor)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "pass_fds": [read_descriptor]}
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as parent:
        try:
            assert parent.stdout.readline() == "forked\n"
            assert_locked(session, tmp_path)
            if ending == "kill":
                parent.send_signal(signal.SIGKILL)
                wait_until(lambda: parent.poll() is not None)
            else:
                print(ending, file=parent.stdin, flush=True)
                assert parent.stdout.readline() == "released\n"
            assert session.keep_checkpoints(tmp_path).step == 0
        finally:
            parent.kill()
            os.close(read_descriptor)
            os.close(write_descriptor)
