"""Options: their layers, their effect on onnxruntime, and refusals."""

import json

import onnxruntime as ort
import pytest

import engine
from tests.support import DOUBLE


def get_session_options(session, name):
    return session._graphs[name].executor._pool.sessions.base.native.get_session_options()


@pytest.fixture(autouse=True)
def _restore_defaults():
    yield
    engine.set_default_options()


def test_graph_over_session_over_process(make_session, monkeypatch):
    levels = []

    class RecordingOptions(ort.SessionOptions):
        def __setattr__(self, name, value):
            if name == "graph_optimization_level":
                levels.append(value)
            super().__setattr__(name, value)

    monkeypatch.setattr(ort, "SessionOptions", RecordingOptions)
    denormals, prepacking = "session.set_denormal_as_zero", "session.disable_prepacking"
    engine.set_default_options(
        threads=3, optimization="none", memory_reuse=False, config={denormals: "0", prepacking: "0"}
    )
    config = {prepacking: "1"}
    session = make_session(threads=2, optimization="basic", config=config)
    config.clear()
    engine.set_default_options()
    session.add_graph("g", DOUBLE, threads=1)
    session.add_graph("h", DOUBLE)
    options = get_session_options(session, "g")
    assert (
        options.intra_op_num_threads,
        get_session_options(session, "h").intra_op_num_threads,
    ) == (1, 2)
    assert ort.GraphOptimizationLevel.ORT_ENABLE_BASIC in levels  # later sessions load its result
    assert not options.enable_cpu_mem_arena
    assert list(map(options.get_session_config_entry, (denormals, prepacking))) == ["0", "1"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("thread", 2),
        ("threads", 0),
        ("threads", True),
        ("threads", "2"),
        ("threads", 10**6),
        ("optimization", "fast"),
        ("memory_reuse", 1),
        ("config", {"session.disable_prepacking": 1}),
        ("config", ["a"]),
        ("custom_ops", "one.so"),
        ("profile", True),
        ("device", 0),
        ("device_options", "fast"),
    ],
)
def test_a_bad_option_is_refused_by_name_at_each_level(session, name, value):
    def add_graph(**options):
        session.add_graph_async("g", DOUBLE, **options)

    for call in engine.set_default_options, engine.Session, add_graph:
        with pytest.raises(engine.InvalidArgumentError, match=f"option '{name}'"):
            call(**{name: value})


@pytest.mark.parametrize("name", ["batching", "variables", "ops", "prints", "gears", "data_dir"])
def test_a_bad_argument_of_add_graph_is_refused_by_name(session, name):
    with pytest.raises(engine.InvalidArgumentError, match=name):
        session.add_graph_async("g", DOUBLE, **{name: 3})


def test_device_option_that_onnxruntime_would_ignore_is_refused(session):
    with pytest.raises(engine.InvalidArgumentError, match="speed"):
        session.add_graph("g", DOUBLE, device_options={"speed": 11})


@pytest.mark.parametrize(
    "key",
    [
        "session.intra_op.allow_spinning",
        "session.use_ort_model_bytes_directly",
        "session.force_spinning_stop",
        "optimization.enable_gelu_approximation",
        "session.key_of_a_later_release",
    ],
)
def test_config_entries_pass_through(session, key):
    session.add_graph("g", DOUBLE, config={key: "0"})
    assert get_session_options(session, "g").get_session_config_entry(key) == "0"


def test_the_profile_goes_to_the_directory_that_was_meant(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with engine.Session(profile="profiles") as session:
        monkeypatch.chdir(tmp_path.parent)
        session.add_graph("g", DOUBLE)
        session.run_graph("g", {"x": [1]})
    (file,) = (tmp_path / "profiles").iterdir()
    assert "model_run" in {event["name"] for event in json.loads(file.read_text())}
