"""``build_graph``, gears and ``needs_rebuild``."""

import numpy as np
import onnx
import pytest

import engine
from tests.graphs.models import identity, layers, plus, save_external
from tests.support import COUNT, DOUBLE, RUNNING_SUM, Pause, f32, parse_model

IMAGE = identity(np.float32, ["N", 3, "H", "W"])
PAIR = parse_model(
    "g (float[N, A] a, float[N, B] b) => (float[N, ?] y) { y = Concat<axis = 1>(a, b) }"
)


def get_warm_up_shapes(session, name, shapes=None):
    """The shapes that onnxruntime is given by ``build_graph``."""
    with Pause(session, name) as pause:
        pause.resume.set()
        session.build_graph(name, shapes)
    return {tuple(feed[key].shape for key in sorted(feed)) for feed in pause.feeds}


def test_building_runs_those_shapes_and_restricts_nothing(session):
    session.add_graph("g", PAIR)
    assert get_warm_up_shapes(session, "g", {"a": (4, 2)}) == {((4, 2), (4, 1))}
    assert get_warm_up_shapes(session, "g", {"a": (1, 2), "b": [1, 9]}) == {((1, 2), (1, 9))}
    assert session.run_graph("g", {"a": [[1]], "b": [[2]]})["y"].tolist() == [[1, 2]]


def test_building_is_no_step(session):
    step = parse_model("g (float[N] x, float[N] n) => (float[N] m) { e = Exp(x)  m = Add(n, e) }")
    events = []
    session.register_callback("summary", lambda *event: events.append(event))
    session.add_graph("g", step, variables={"n": engine.Variable("m", f32(5))}, summaries=["e"])
    assert get_warm_up_shapes(session, "g", {"x": (3,), "n": (3,)}) == {((3,), (3,))}
    session.flush()
    assert (session.get_variable("n").tolist(), events) == ([5], [])


def test_synthetic_inputs_need_not_be_valid_input(session):
    session.add_graph(
        "g", parse_model("g (float[N] x, int64[2] s) => (float[?, ?] y) {y = Reshape(x, s)}")
    )
    session.add_graph("count", COUNT)
    session.build_graph("g", {"x": (2,)})
    session.build_graph("count")
    session.add_graph(
        "div", parse_model("g (int64[N] a, int64[N] b) => (int64[N] y) { y = Div(a, b) }")
    )
    session.build_graph("div")
    assert session.run_graph("g", {"x": [1, 2], "s": [2, 1]})["y"].shape == (2, 1)


@pytest.mark.parametrize(
    "shapes", [{"z": (1,)}, {"x": (1, 1)}, {"x": (-1,)}, {"x": "1"}, {"x": (2**40,)}, 3]
)
def test_bad_shapes_are_refused_at_once(session, shapes):
    session.add_graph("g", DOUBLE)
    with pytest.raises(engine.InvalidArgumentError):
        session.build_graph_async("g", shapes)


@pytest.mark.parametrize(
    ("proto", "gears", "accepted_shapes", "refused_shapes"),
    [
        (PAIR, [2, 4], {"a": (4, 7)}, {"a": (3, 7)}),
        (IMAGE, [(4, 6), (8, 8)], {"x": (5, 3, 4, 6)}, {"x": (1, 3, 6, 4)}),
        (
            PAIR,
            [{"a": (1, 6), "b": (1, 3)}, {"a": (2, 5), "b": (2, 4)}],
            {"a": (2, 5), "b": (2, 4)},
            {"a": (1, 6), "b": (1, 4)},
        ),
    ],
)
def test_gears(session, proto, gears, accepted_shapes, refused_shapes):
    session.add_graph("g", proto, gears=gears)
    info = session.describe("g")
    assert list(info.gears) == gears
    assert len(get_warm_up_shapes(session, "g")) == 2
    for inputs in info.zeros(accepted_shapes), info.zeros():
        assert not session.run_graph("g", inputs)["y"].any()
    for call in (
        lambda: session.run_graph_async("g", info.zeros(refused_shapes)),
        lambda: session.get_outputs_async("g", ["y"], info.zeros(refused_shapes)),
        lambda: session.build_graph_async("g", refused_shapes),
    ):
        with pytest.raises(engine.InvalidArgumentError) as caught:
            call()
        assert str(gears) in str(caught.value)


@pytest.mark.parametrize(
    "gears", [[], [0], [True], ["2"], [(2, 2)], [{"z": (1,)}], [{"x": (1, 2)}]]
)
def test_bad_gears(session, gears):
    with pytest.raises(engine.InvalidArgumentError, match="gear"):
        session.add_graph("g", DOUBLE, gears=gears)


def test_a_changed_file_is_stale_until_it_is_built(session, tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(plus(1), path)
    session.add_graph("g", path)
    assert not session.needs_rebuild("g")
    onnx.save(plus(2), path)
    assert session.needs_rebuild("g")
    assert session.run_graph("g", {"x": [0]})["y"] == session.get_outputs("g", ["k"])["k"] == 1
    session.build_graph("g", {"x": (1,)})
    assert not session.needs_rebuild("g")
    assert session.run_graph("g", {"x": [0]})["y"] == 2

    for damage in lambda: path.write_bytes(b"junk"), path.unlink:
        damage()
        with pytest.raises(engine.InvalidModelError):
            session.build_graph("g")
        assert session.needs_rebuild("g")
        assert session.run_graph("g", {"x": [0]})["y"] == 2


def test_shapes_are_those_of_the_changed_file(session, tmp_path):
    path = tmp_path / "m.onnx"
    onnx.save(layers(2), path)
    session.add_graph("g", path)
    onnx.save(layers(3), path)
    with pytest.raises(engine.InvalidArgumentError, match=r"\[N, 3\]"):
        session.build_graph("g", {"x": (1, 2)})
    session.build_graph("g", {"x": (1, 3)})
    assert session.describe("g").inputs[0].shape == ("N", 3)


def test_changed_external_data_is_stale(session, tmp_path):
    session.add_graph("g", save_external(layers(2), tmp_path / "m.onnx"))
    (tmp_path / "weights.bin").write_bytes(f32(1, 0, 0, 1).tobytes())
    assert session.needs_rebuild("g")
    session.build_graph("g")
    assert session.run_graph("g", {"x": [[3, 4]]})["y"].tolist() == [[3, 4]]


def test_a_resized_variable_is_stale_and_still_right(session):
    session.add_graph("g", RUNNING_SUM, variables={"total": engine.Variable("next")})
    session.set_variable("total", f32(1))
    assert not session.needs_rebuild("g")
    session.build_graph("g", {"x": (1,)})
    session.run_graph("g", {"x": [1]})
    assert not session.needs_rebuild("g")
    session.set_variable("total", f32(1, 2))
    assert session.needs_rebuild("g")
    assert session.run_graph("g", {"x": [1, 1]})["y"].tolist() == [2, 3]
    session.build_graph("g", {"x": (2,)})
    assert not session.needs_rebuild("g")
