"""A session rewrites a busy graph only after a trial, and its users see the same results."""

import math
import threading
import weakref

import numpy as np
import pytest
from onnx import helper

import engine
from engine.execution import rewrite_tuner as tuner
from engine.model.rewrites import Rule
from engine.runtime.session_pool import SessionPool
from engine.tensors.compare import is_close
from tests import zoo
from tests.execution.convolutions import convolution, noise, residual_block
from tests.graphs.models import requires_two_cores, save_external
from tests.support import TIMEOUT_SECONDS, make_reference_runner, wait_until

FEED = {"x": noise(1, 32, 9)}


@pytest.fixture(autouse=True)
def accept_any_speedup(monkeypatch):
    monkeypatch.setattr(tuner, "MIN_BUSY_SECONDS", 0)
    monkeypatch.setattr(tuner, "_MIN_SPEEDUP", 0)


@pytest.fixture
def session(make_session):
    return make_session(tolerance=1e-4)


def is_within_tolerance(actual, expected):
    return is_close(actual, expected, 1e-4)


@pytest.fixture
def get_applied_rules(caplog):
    """The rules that have been adopted so far."""
    caplog.set_level("INFO", "engine")
    yield lambda: [rule for record in caplog.records for rule in getattr(record, "rules", ())]
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


def get_tuner(session):
    return session._graphs["g"].executor._tuner


def run_until_trials_end(session, inputs=FEED):
    trials = get_tuner(session)._steps
    wait_until(lambda: session.run_graph("g", inputs) and trials.gi_frame is None)
    session.flush()


def test_streams_keep_their_bits_across_the_exact_rewrite(make_session, get_applied_rules):
    session = make_session()
    state = np.zeros((2, 1, 128), np.float32)
    session.add_graph("g", zoo.silero(), variables={"state": engine.Variable("stateN", state)})
    run_reference, frames, expected = (
        make_reference_runner(zoo.silero()),
        zoo.silero_frames()[:300],
        [],
    )
    for frame in frames:
        output, state = run_reference(
            {"input": frame, "state": state, "sr": np.array(16000)}
        ).values()
        expected.append(output)

    def run_streams():
        streams = [session.open_stream() for _ in range(4)]
        jobs = [s.run_graph_async("g", {"input": f, "sr": 16000}) for f in frames for s in streams]
        actual = [job.result(TIMEOUT_SECONDS)["output"] for job in jobs]
        np.testing.assert_array_equal(actual, np.repeat(expected, 4, axis=0))
        return True

    wait_until(lambda: run_streams() and get_applied_rules())
    assert get_applied_rules() == ["1-D convolution"]
    run_streams()
    other_rate = {"input": frames[99][:, :288], "sr": np.array(8000)}
    expected = run_reference({**other_rate, "state": np.zeros_like(state)})["output"]
    assert session.open_stream().run_graph("g", other_rate)["output"] == expected


def test_external_weights_are_read(session, get_applied_rules, tmp_path):
    proto, x = convolution(4, 64, [9, 9], pads=[4] * 4), {"x": noise(1, 64, 6, 6)}
    session.add_graph("g", save_external(proto, tmp_path / "model.onnx"))
    run_until_trials_end(session, x)
    assert get_applied_rules() == ["thin convolution"]
    assert is_within_tolerance(session.run_graph("g", x)["y"], make_reference_runner(proto)(x)["y"])


def test_intermediate_tensors_can_still_be_fetched(session, get_applied_rules):
    session.add_graph("g", residual_block())
    before = session.get_outputs("g", ["c"], FEED)["c"]
    run_until_trials_end(session)
    assert get_applied_rules()
    np.testing.assert_array_equal(session.get_outputs("g", ["c"], FEED)["c"], before)


@pytest.mark.parametrize(
    "options", [{"rewrite": False}, {"threads": 1}, {"optimization": "extended"}]
)
def test_options_that_keep_the_graph_as_it_is(session, options):
    session.add_graph("g", residual_block(), **options)
    assert not get_tuner(session).is_sampling


def test_a_large_model_is_not_rewritten(session, get_applied_rules, monkeypatch):
    monkeypatch.setattr(tuner, "_MAX_MODEL_BYTES", 10_000)
    session.add_graph("g", residual_block())
    run_until_trials_end(session)
    assert not get_applied_rules()


def test_no_trial_starts_without_the_memory_for_it(session, get_applied_rules, monkeypatch):
    monkeypatch.setattr(tuner, "get_available_memory", lambda: 4 * residual_block().ByteSize())
    session.add_graph("g", residual_block())
    run_until_trials_end(session)
    assert not get_applied_rules()


def test_a_rule_that_differs_only_on_zeros_is_dropped(session, get_applied_rules, monkeypatch):
    def replace_node(editor, node):
        if node.op_type != "Identity":
            return False
        silent = editor.add_node("Equal", editor.add_node("Cast", "x", to=9), np.array(False))
        offset = editor.add_node("ReduceMax", editor.add_node("Cast", silent, to=1), keepdims=0)
        return bool(editor.add_node("Add", node.input[0], offset))

    monkeypatch.setattr(tuner, "INEXACT_RULES", [Rule("loud", replace_node, False)])
    session.add_graph("g", residual_block())
    run_until_trials_end(session)
    assert not get_applied_rules()


def test_a_graph_whose_work_depends_on_its_values_gets_no_constant_input(
    session, get_applied_rules, monkeypatch
):
    monkeypatch.setattr(tuner, "make_constant_input", lambda *_: 1 / 0)
    (proto := residual_block()).graph.node.append(helper.make_node("NonZero", ["sum"], ["where"]))
    session.add_graph("g", proto)
    run_until_trials_end(session)
    assert get_applied_rules()


def test_a_rule_that_is_no_faster_is_dropped(session, get_applied_rules, monkeypatch):
    monkeypatch.setattr(tuner, "_MIN_SPEEDUP", math.inf)
    session.add_graph("g", residual_block())
    run_until_trials_end(session)
    assert not get_applied_rules()


@pytest.mark.parametrize(
    "invalid_node",
    [("Neg",), ("Reshape", [7]), ("NoSuchOperator",)],
    ids=["differs", "fails", "refused"],
)
def test_a_rule_that_fails_is_dropped_and_the_next_is_tried(
    session, get_applied_rules, monkeypatch, invalid_node
):
    def replace_node(editor, node):
        return node.op_type == "Identity" and bool(
            editor.add_node(invalid_node[0], node.input[0], *invalid_node[1:])
        )

    monkeypatch.setattr(
        tuner, "INEXACT_RULES", [Rule("invalid_node", replace_node, False), *tuner.INEXACT_RULES]
    )
    session.add_graph("g", residual_block())
    run_until_trials_end(session)
    assert get_applied_rules() == ["1-D convolution"]
    assert is_within_tolerance(
        session.run_graph("g", FEED)["y"], make_reference_runner(residual_block())(FEED)["y"]
    )


def test_a_rule_that_differs_is_tried_on_later_nodes(session, get_applied_rules, monkeypatch):
    def replace_node(editor, node):
        substitute = {"LeakyRelu": "Neg", "Identity": "Sum"}.get(node.op_type)
        return bool(substitute and editor.add_node(substitute, node.input[0]))

    monkeypatch.setattr(tuner, "INEXACT_RULES", [Rule("half right", replace_node, False)])
    session.add_graph("g", residual_block())
    run_until_trials_end(session)
    assert get_applied_rules() == ["half right"]
    assert is_within_tolerance(
        session.run_graph("g", FEED)["y"], make_reference_runner(residual_block())(FEED)["y"]
    )


def test_original_graph_is_the_fallback_of_a_rewritten_one(make_session, get_applied_rules):
    session, proto = make_session(), convolution(16, 100, [3])
    proto.graph.node[0].output[0] = "sum"
    proto.graph.node.append(helper.make_node("Relu", ["sum"], ["y"]))
    session.add_graph("g", proto)
    too_short = {"x": noise(1, 100, 2)}
    with pytest.raises(engine.ExecutionError) as before:
        session.run_graph("g", too_short)
    run_until_trials_end(session, {"x": noise(1, 100, 9)})
    assert get_applied_rules() == ["1-D convolution"]
    with pytest.raises(engine.ExecutionError) as after:
        session.run_graph("g", too_short)
    assert str(after.value) == str(before.value)
    for length in 3, 9, 200:
        feed = {"x": noise(1, 100, length)}
        for job in [session.run_graph_async("g", feed) for _ in range(4)]:
            np.testing.assert_array_equal(
                job.result(TIMEOUT_SECONDS)["y"], make_reference_runner(proto)(feed)["y"]
            )
    assert session.describe("g").batching.enabled


def test_a_random_graph_is_rewritten_and_repeats_no_draw(session, get_applied_rules):
    def record_draw():
        draws.append(session.run_graph("g", FEED)["y"].tobytes())
        return True

    draws = []
    session.add_graph("g", residual_block(("RandomNormalLike", ["sum"], "y", {})))
    wait_until(lambda: record_draw() and get_applied_rules())
    assert all(record_draw() for _ in range(10))
    assert len(set(draws)) == len(draws)


def test_a_seeded_graph_is_not_rewritten(session):
    session.add_graph("g", residual_block(("RandomNormalLike", ["sum"], "y", {"seed": 3.0})))
    assert not get_tuner(session).is_sampling


@pytest.mark.parametrize("end", ["remove", "close"])
def test_the_trials_end_with_the_graph(session, get_applied_rules, monkeypatch, end):
    reached, resume, time_run = threading.Event(), threading.Event(), tuner._time_run

    def pause_and_time_run(ort_session, feed):
        reached.set()
        assert resume.wait(TIMEOUT_SECONDS)
        return time_run(ort_session, feed)

    monkeypatch.setattr(tuner, "_time_run", pause_and_time_run)
    monkeypatch.setattr(tuner, "_MIN_TIMING_ROUNDS", math.inf)
    session.add_graph("g", residual_block())
    wait_until(lambda: session.run_graph("g", FEED) and reached.is_set())
    freed = weakref.ref(session._graphs["g"].executor)
    resume.set()
    session.remove_graph("g") if end == "remove" else session.close()
    wait_until(lambda: freed() is None)
    assert not get_applied_rules()


@requires_two_cores
def test_threaded_session_is_created_again_after_a_rewrite_that_suits_threads(
    make_session, get_applied_rules, monkeypatch
):
    def add_and_record(pool, thread_count):
        pools.append(pool)
        return add_threaded_session(pool, thread_count)

    pools, add_threaded_session = [], SessionPool.add_threaded_session
    monkeypatch.setattr(SessionPool, "add_threaded_session", add_and_record)
    session, feed = make_session(tolerance=1e-4, workers=2), {"x": noise(1, 64, 32, 32)}
    session.add_graph("g", convolution(4, 64, [9, 9], pads=[4] * 4))
    session.build_graph("g", {"x": feed["x"].shape})
    assert len(pools) == 1
    run_until_trials_end(session, feed)
    assert get_applied_rules() == ["thin convolution"]
    wait_until(lambda: session.run_graph("g", feed) and len(pools) == 2)
