"""Dumps and the search for the first NaN, through a session."""

import json

import numpy as np
import pytest

import engine
from engine.events import dump_files
from tests import zoo
from tests.state.graphs import add_sum, submit_sum
from tests.support import DOUBLE, f32, occupy_workers, parse_model

CHAIN = parse_model("""
    chain (float[N] x) => (float[N] y) <float one = {1}> {
        [shift] shifted = Sub(x, one)
        [log] logged = Log(shifted)
        [negate] y = Neg(logged)
    }""")


def read_dump(session, directory, *fields):
    """Each index line's ``fields``, followed by its tensor as a list."""
    session.flush()
    lines = map(json.loads, (directory / "index.jsonl").read_text().splitlines())
    return [(*map(line.get, fields), np.load(directory / line["file"]).tolist()) for line in lines]


def run_chain(session, *values):
    return session.run_graph("chain", {"x": f32(*values)})


def test_by_default_every_nodes_outputs_are_dumped_until_it_is_disabled(session, tmp_path):
    session.add_graph("chain", CHAIN)
    run_chain(session, 5)
    session.enable_dump(tmp_path)
    assert run_chain(session, 2) == {"y": 0}
    session.disable_dump()
    run_chain(session, 5)
    assert read_dump(session, tmp_path, "graph", "step", "node", "name") == [
        ("chain", 1, "shift", "shifted", [1]),
        ("chain", 1, "log", "logged", [0]),
        ("chain", 1, "negate", "y", [0]),
    ]


@pytest.mark.parametrize("mode", ["input", "output", "all"])
def test_dump_is_filtered_by_graphs_nodes_steps_and_mode(make_session, tmp_path, mode):
    options = {"graphs": ["chain"], "nodes": ["shift"], "steps": "0|2-3", "mode": mode}
    session = make_session(dump={"directory": tmp_path, **options})
    session.add_graph("chain", CHAIN)
    session.add_graph("other", CHAIN)
    for step in range(5):
        run_chain(session, step)
        session.run_graph("other", {"x": f32(1)})
    expected = [
        (step, role, value)
        for step in (0, 2, 3)
        for role, value in (("input", [step]), ("input", 1), ("output", [step - 1]))
        if mode in (role, "all")
    ]
    assert read_dump(session, tmp_path, "step", "role") == expected


def test_batched_steps_are_dumped_separately_with_their_variables(one_worker, tmp_path):
    add_sum(one_worker)
    one_worker.enable_dump(tmp_path, graphs=["sum"], nodes=["Add_0"])
    streams = [one_worker.open_stream() for _ in range(4)]
    with occupy_workers(one_worker):
        for i, stream in [*enumerate(streams)] * 3:
            submit_sum(stream, i)
    expected = [
        (4 * round_index + i, [i * (round_index + 1)]) for round_index in range(3) for i in range(4)
    ]
    assert sorted(read_dump(one_worker, tmp_path, "step")) == expected
    assert streams[3].get_variable("total") == 9


def test_dump_uses_the_inputs_and_random_values_of_the_job(session, tmp_path):
    noisy = parse_model(
        "g (float[N] x) => (float[N] y) { r = RandomUniformLike(x)  y = Add(x, r) }"
    )
    session.add_graph("noisy", noisy)
    session.enable_dump(tmp_path)
    x = np.ones(50_000, np.float32)
    result = session.run_graph("noisy", {"x": x}, copy=False)["y"]
    x[:] = 0
    assert dict(read_dump(session, tmp_path, "name"))["y"] == result.tolist()


def test_real_model_with_subgraphs_is_dumped(session, tmp_path):
    variable = engine.Variable("stateN", np.zeros((2, 1, 128), np.float32))
    session.add_graph("vad", zoo.silero(), variables={"state": variable})
    dump = session.enable_dump(tmp_path, mode="all")
    result = session.run_graph("vad", {"input": zoo.silero_frames()[60], "sr": 16000})
    tensors = dict(read_dump(session, tmp_path, "name"))
    assert dump.error is None
    np.testing.assert_allclose(tensors["output"], result["output"], atol=1e-5)


def test_path_like_names_stay_inside_each_dump_directory(make_session, tmp_path):
    graph = parse_model('g (float[N] x) => (float[N] "../y") { "../y" = Neg(x) }')
    for x in 1, 2:
        session, directory = make_session(), tmp_path / str(x)
        session.add_graph("../../g", graph)
        session.enable_dump(directory)
        session.run_graph("../../g", {"x": f32(x)})
        assert read_dump(session, directory, "graph", "name") == [("../../g", "../y", [-x])]
    assert [len(list(path.rglob("*.npy"))) for path in tmp_path.iterdir()] == [1, 1]


@pytest.mark.parametrize("cause", ["limit", "No space"])
def test_limit_or_a_full_disk_stops_the_dump_and_no_job(
    session, tmp_path, monkeypatch, caplog, cause
):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    session.add_graph("double", DOUBLE)
    dump = session.enable_dump(tmp_path, max_bytes=1000)
    if cause != "limit":
        monkeypatch.setattr(dump_files, "append_record", raise_disk_full)
    assert all(session.run_graph("double", {"x": f32(x)})["y"] == 2 * x for x in range(20))
    assert len(read_dump(session, tmp_path)) == len(list(tmp_path.rglob("*.npy"))) < 5
    assert cause in dump.error
    assert caplog.text.count("dump stopped") == 1


def test_invalid_arguments_leave_the_previous_dump_enabled(session, tmp_path):
    session.add_graph("chain", CHAIN)
    session.enable_dump(tmp_path)
    for options in {"steps": "5-2"}, {"mode": "both"}, {"nodes": "log"}, {"max_bytes": -1}:
        with pytest.raises(engine.InvalidArgumentError, match=next(iter(options))):
            session.enable_dump(tmp_path, **options)
    with pytest.raises(engine.InvalidArgumentError, match="cannot dump to"):
        session.enable_dump(tmp_path / "index.jsonl" / "below")
    run_chain(session, 2)
    assert len(read_dump(session, tmp_path)) == 3


@pytest.mark.parametrize(("x", "non_finite_value"), [(0, np.nan), (1, -np.inf)])
def test_first_nan_is_traced_to_its_node(session, tmp_path, caplog, x, non_finite_value):
    session.add_graph("chain", CHAIN)
    dump = session.enable_dump(tmp_path, mode="nan")
    run_chain(session, 2, 3)
    run_chain(session, np.nan)  # no node made this one
    run_chain(session, 2, x)
    np.testing.assert_equal(
        read_dump(session, tmp_path, "node", "role"),
        [("log", "input", [1, x - 1]), ("log", "output", [0, non_finite_value])],
    )
    assert list(dump.findings) == [engine.NonFinite("chain", 2, "log", "Log", "logged")]
    assert "node='log'" in caplog.text


def test_constant_infinity_is_not_reported(session, tmp_path):
    masked = parse_model("""
        g (float[N] x) => (float[N] y) {
            shape = Shape(x)
            floor = ConstantOfShape<value = float[1] {-inf}>(shape)
            y = Max(x, floor)
        }""")
    session.add_graph("masked", masked)
    dump = session.enable_dump(tmp_path, mode="nan")
    session.run_graph("masked", {"x": f32(1)})
    assert (read_dump(session, tmp_path), list(dump.findings), dump.error) == ([], [], None)
