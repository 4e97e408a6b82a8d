"""Saving and restoring through a session or a stream, with and without ops around it."""

import io
import pickle
import threading

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import engine
from engine import CheckpointOp
from engine.state import checkpoint_file
from engine.state.checkpoint_file import Checkpoint, encode_checkpoint
from tests.state.graphs import add_pair, add_sum, get_y, read_variables, submit_pair, submit_sum
from tests.support import ROOT, TIMEOUT_SECONDS, Pause, f32, occupy_workers


@pytest.fixture(params=["session", "stream"])
def scope(request, session):
    add_pair(session)
    return session if request.param == "session" else session.open_stream()


def read_saved_variables(source):
    return {name: value.item() for name, value in engine.read_checkpoint(source).variables.items()}


def test_saves_and_restores_follow_submission_order(session, scope, tmp_path):
    path, metadata = tmp_path / "state", {"offset": [1]}
    with occupy_workers(session):
        submit_pair(scope, 1)
        to_bytes = scope.save_state_async()
        submit_pair(scope, 1)
        to_file = scope.save_state_async(path, metadata=metadata)
        metadata["offset"].clear()
        submit_pair(scope, 1)
        restored = scope.restore_state_async(str(path))
        last = submit_pair(scope, 0)
    assert read_saved_variables(to_bytes.result()) == {"a": 1, "b": 2}
    assert (to_file.result(), restored.result().metadata, get_y(last)) == (None, {"offset": [1]}, 5)
    assert safetensors.numpy.load_file(path) == {"a": 2, "b": 4}


def test_slow_write_blocks_no_job(session, tmp_path, monkeypatch):
    add_sum(session)
    write_started, write_allowed, write = (
        threading.Event(),
        threading.Event(),
        checkpoint_file.write_checkpoint,
    )

    def write_when_allowed(*arguments):
        write_started.set()
        assert write_allowed.wait(TIMEOUT_SECONDS)
        write(*arguments)

    monkeypatch.setattr(checkpoint_file, "write_checkpoint", write_when_allowed)
    job = session.save_state_async(tmp_path / "state")
    assert write_started.wait(TIMEOUT_SECONDS)
    assert (get_y(submit_sum(session, 1)), session.get_variable("total"), job.cancel()) == (
        1,
        1,
        False,
    )
    write_allowed.set()
    job.result()
    assert read_saved_variables(tmp_path / "state") == {"total": 0}


def test_blocked_save_never_overwrites_a_later_save(session, tmp_path):
    add_sum(session)
    paused_stream, path = session.open_stream(), tmp_path / "state"
    with Pause(session, "sum"):
        submit_sum(paused_stream, 1)
        session.save_state_async(path, streams={"slow": paused_stream}, metadata="earlier")
        session.save_state_async(path, metadata="later")
        session.save_state()  # it would follow the later save if that were not blocked
    session.flush()
    assert engine.read_checkpoint(path).metadata == "later"


def test_cancelled_saves_and_restores_do_nothing(session, scope, tmp_path):
    with occupy_workers(session):
        submit_pair(scope, 0)
        assert scope.save_state_async(tmp_path / "state").cancel()
        assert scope.restore_state_async({"a": f32(9), "b": f32(9)}).cancel()
    assert (read_variables(scope), list(tmp_path.iterdir())) == ({"a": 1, "b": 1}, [])


def test_unusual_values_and_names_round_trip(make_session):
    values = {
        "__metadata__": np.array(["a\0", "", "é"], object),
        "": np.array(1.5),
        "../x": np.zeros((0, 3), np.int8),
        "@stream/a": np.arange(6).reshape(2, 3).T,
        "wide": np.array([1 + 2j]),
        "small": np.array([1, -2], ml_dtypes.float8_e4m3fn),
        "text": np.array("alone", object),
    }
    first, second = make_session(), make_session()
    for source, target in (first.open_stream(), second.open_stream()), (first, second):
        for name, value in values.items():
            source.set_variable(name, value)
        target.restore_state(source.save_state())
        assert set(target.get_all_variables()) == set(values)
        for name, value in values.items():
            np.testing.assert_array_equal(target.get_variable(name), value, strict=True)


def test_named_streams_are_restored_as_new_streams(session, make_session):
    add_sum(session)
    streams = {name: session.open_stream() for name in ("a/1", "b", "fresh")}
    for scope, x in (streams["a/1"], 1), (streams["b"], 2), (session, 3):
        submit_sum(scope, x)
    data = session.save_state(streams=streams)
    other = make_session()
    restored = other.restore_state(data).streams
    add_sum(other)
    assert {n: get_y(submit_sum(s, 10)) for n, s in restored.items()} == {
        "a/1": 11,
        "b": 12,
        "fresh": 10,
    }
    assert get_y(submit_sum(other, 10)) == 13
    with pytest.raises(engine.CheckpointError, match="named streams"):
        restored["b"].restore_state(data)
    restored["b"].restore_state(engine.read_checkpoint(data).streams["a/1"])
    assert read_variables(restored["b"]) == {"total": 1}


def test_stream_checkpoint_omits_session_variables(session):
    add_sum(session)
    session.set_variable("shared", f32(1))
    stream = session.open_stream()
    data = stream.save_state()
    assert read_saved_variables(data) == {"total": 0}
    stream.restore_state(data)
    assert read_variables(stream) == {"total": 0, "shared": 1}


def create_pickled_npy():
    np.save(file := io.BytesIO(), np.array([{}], object))
    return file.getvalue()


def create_pickled_npz():
    np.savez(file := io.BytesIO(), a=f32(9), b=np.array([{}], object))
    return np.load(io.BytesIO(file.getvalue()))


VALID_CHECKPOINT = encode_checkpoint(Checkpoint({"a": f32(9), "b": f32(9)}))
INVALID_SOURCES = {
    "truncated|damaged": lambda: VALID_CHECKPOINT[:-1],
    "checksum": lambda: VALID_CHECKPOINT[:-1] + bytes([VALID_CHECKPOINT[-1] ^ 1]),
    "newer": lambda: VALID_CHECKPOINT.replace(b'format_version":"1', b'format_version":"2'),
    "is a pickle": lambda: pickle.dumps({"a": f32(9), "b": f32(9)}),
    "or a pickle": create_pickled_npy,
    "allow_pickle": create_pickled_npz,
    "header": lambda: (2**62).to_bytes(8, "little") + VALID_CHECKPOINT[8:],
    "import_tensors": lambda: safetensors.numpy.save({"a": f32(9), "b": f32(9)}),
    "No such file": lambda: "no/such/file",
    "misses the variable 'b'": lambda: {"a": f32(9), "new": f32(9)},
    r"'b'.*got float32 \[2\]": lambda: encode_checkpoint(Checkpoint({"a": f32(9), "b": f32(9, 9)})),
    "'b'.*got int64": lambda: encode_checkpoint(Checkpoint({"a": f32(9), "b": np.array([9])})),
    "'b'.*got float64": lambda: {"a": f32(9), "b": np.array([9.0])},
    r"'b'.*got float32 \[1, 1\]": lambda: {"a": f32(9), "b": f32([9])},
    "'new'.*type dict": lambda: {"a": f32(9), "b": f32(9), "new": np.array([{}])},
}


def test_invalid_checkpoint_names_its_cause_and_changes_nothing(scope):
    submit_pair(scope, 1)
    for cause, create_source in INVALID_SOURCES.items():
        with pytest.raises(engine.CheckpointError, match=cause):
            scope.restore_state(create_source())
        assert read_variables(scope) == {"a": 1, "b": 2}


def test_one_invalid_stream_fails_the_restore_atomically(session):
    add_sum(session)
    for invalid_values in {}, {"total": np.array([1])}:
        data = encode_checkpoint(
            Checkpoint({"total": f32(9)}, {"good": {"total": f32(9)}, "bad": invalid_values})
        )
        with pytest.raises(engine.CheckpointError, match="'total'"):
            session.restore_state(data)
    assert (read_variables(session), session.stats()["streams"]) == ({"total": 0}, 0)
    assert session.stats()["variable_bytes"] == 4


def test_variable_subset_and_imported_tensors(scope, tmp_path):
    np.savez(tmp_path / "weights.npz", a=f32(7), unrelated=f32(1))
    scope.restore_state(engine.import_tensors(tmp_path / "weights.npz"), variables=["a"])
    assert read_variables(scope) == {"a": 7, "b": 0}
    assert read_saved_variables(scope.save_state(variables=["a"])) == {"a": 7}
    with pytest.raises(engine.NotFoundError, match="no variable 'c'"):
        scope.save_state(variables=["c"])


def test_format_1_fixture_restores(session):
    path = ROOT / "tests" / "fixtures" / "format-1.safetensors"
    restored = session.restore_state(path)
    data = session.save_state(streams=restored.streams, metadata=restored.metadata)
    assert encode_checkpoint(engine.read_checkpoint(path)) == data


def test_invalid_arguments_are_refused_at_once(session, tmp_path):
    for call in (
        lambda: session.save_state_async(b"path"),
        lambda: session.save_state_async(streams=[session.open_stream()]),
        lambda: session.save_state_async(streams={"a": session}),
        lambda: session.save_state_async(variables="a"),
        lambda: session.save_state_async(inputs={"x": 1}),
        lambda: session.save_state_async(inputs=[1]),
        lambda: session.restore_state_async(None),
        lambda: session.restore_state_async({}, op="reset"),
    ):
        with pytest.raises(engine.InvalidArgumentError):
            call()
    with pytest.raises(engine.CheckpointError, match="not JSON"):
        session.save_state_async(metadata=threading.Lock())
    with pytest.raises(engine.CheckpointError, match="No such file"):
        session.save_state(tmp_path / "missing" / "state")


def test_ops_run_around_a_save_and_a_restore_with_no_job_between(session, scope):
    op = CheckpointOp(
        "pair",
        before_save="count",
        after_save="reset",
        before_restore="reset",
        after_restore="swap",
    )
    with occupy_workers(session):
        submit_pair(scope, 2)
        save = scope.save_state_async(op=op)
        after_save = submit_pair(scope, 0, priority=9)
        scope.restore_state_async({"a": f32(10), "b": f32(20)}, op=op)
        after_restore = submit_pair(scope, 0, priority=9)
    assert (read_saved_variables(save.result()), get_y(after_save), get_y(after_restore)) == (
        {"a": 2, "b": 3},
        1,
        11,
    )


def test_op_may_write_what_the_checkpoint_does_not_cover(scope):
    op = CheckpointOp("pair", before_save="count", after_restore="count", variables=["b"])
    data = scope.save_state(op=op)
    assert read_saved_variables(data) == {"b": 0}
    submit_pair(scope, 1)
    scope.restore_state(data, op=op)
    assert read_variables(scope) == {"a": 3, "b": 0}


def test_with_nothing_covered_only_the_ops_run(scope, tmp_path):
    names = ("before_save", "after_save", "before_restore", "after_restore")
    op = CheckpointOp("pair", **dict.fromkeys(names, "count"), variables=[])
    path = tmp_path / "state"
    path.write_bytes(VALID_CHECKPOINT)
    scope.save_state(path, op=op)
    assert path.read_bytes() == VALID_CHECKPOINT
    scope.restore_state(path, op=op)
    scope.restore_state(tmp_path / "missing", op=op)
    assert read_variables(scope) == {"a": 6, "b": 0}


def test_failed_before_op_skips_the_rest(scope, tmp_path):
    op = CheckpointOp(
        "pair", before_save="pick", after_save="count", before_restore="pick", after_restore="count"
    )
    with pytest.raises(engine.ExecutionError, match="out of"):
        scope.save_state(tmp_path / "state", op=op, inputs={"index": [9]})
    with pytest.raises(engine.ExecutionError, match="out of"):
        scope.restore_state(VALID_CHECKPOINT, op=op, inputs={"index": [9]})
    assert (read_variables(scope), list(tmp_path.iterdir())) == ({"a": 0, "b": 0}, [])


def test_after_op_runs_even_if_the_save_or_restore_fails(scope, tmp_path):
    op = CheckpointOp("pair", after_save="count", after_restore="count")
    with pytest.raises(engine.CheckpointError):
        scope.save_state(tmp_path / "missing" / "state", op=op)
    with pytest.raises(engine.CheckpointError):
        scope.restore_state(VALID_CHECKPOINT[:-1], op=op)
    assert read_variables(scope) == {"a": 2, "b": 0}


def test_named_tensors_feed_the_before_op(scope):
    op = CheckpointOp("pair", before_restore="pick", variables=["a"])
    scope.restore_state({"index": [2], "a": f32(7)}, op=op)
    assert read_variables(scope) == {"a": 7, "b": 3}
    scope.restore_state(
        {"index": [1]}, op=CheckpointOp("pair", before_restore="pick", variables=[])
    )
    assert read_variables(scope) == {"a": 7, "b": 2}
