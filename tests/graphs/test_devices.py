"""Devices: the factory, a missing device, and providers that are not thread-safe."""

import weakref

import pytest

import engine
from engine.runtime import devices, exclusive
from tests.support import COUNT, DOUBLE, ENDLESS, TIMEOUT_SECONDS, parse_model, wait_until


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(devices, "_factories", dict(devices._factories))


def test_the_cpu_is_listed_and_supports_a_model():
    assert engine.devices() == ["cpu"]
    assert engine.check_model_support(DOUBLE, "CPU:0")


@pytest.mark.parametrize(
    ("device", "cause"),
    [
        ("cuda:1", "needs CUDAExecutionProvider"),
        ("openvino", "needs OpenVINOExecutionProvider"),
        ("gpu", "unknown device 'gpu'"),
        ("cuda:x", "unknown device"),
        ("", "unknown device"),
        ("cpu:1", "no device number 1"),
    ],
)
def test_a_missing_device_is_an_error(session, device, cause):
    with pytest.raises(engine.DeviceError, match=cause):
        engine.Session(device=device)
    with pytest.raises(engine.DeviceError, match=cause):
        session.add_graph("g", DOUBLE, device=device)
    support = engine.check_model_support(DOUBLE, device)
    assert not support
    assert cause in support.reason


def test_support_gives_the_reason():
    no_kernel = parse_model("g (bfloat16 x) => (bfloat16 y) { y = Erf(x) }")
    for source, cause in (no_kernel, "Erf"), (b"junk", "not a whole"), ("nope.onnx", "nope.onnx"):
        support = engine.check_model_support(source, "cpu")
        assert not support.supported
        assert cause in support.reason


def test_custom_device(make_session):
    calls = set()

    def factory(index, options):
        calls.add((index, *options.items()))
        return "CPUExecutionProvider", {}

    engine.register_device("mine", factory)
    session = make_session(device="mine:2", device_options={"a": 1})
    for name, options in {"a": {}, "b": {"device": "mine:3"}, "c": {"device": "cpu"}}.items():
        session.add_graph(name, DOUBLE, **options)
        assert session.run_graph(name, {"x": [1]})["y"] == 2
    assert [session.describe(name).device for name in "abc"] == ["mine:2", "mine:3", "cpu"]
    assert calls == {(2, ("a", 1)), (3, ("a", 1))}
    assert engine.devices() == ["cpu", "mine"]
    for name, function in ("cpu", factory), ("a:1", factory), ("b", None):
        with pytest.raises(engine.InvalidArgumentError):
            engine.register_device(name, function)


@pytest.mark.parametrize("factory", [lambda *_: 1 / 0, lambda *_: None, lambda *_: ("Nope", {})])
def test_a_broken_factory(factory):
    engine.register_device("mine", factory)
    with pytest.raises(engine.DeviceError, match="'mine'"):
        engine.Session(device="mine")
    assert engine.devices() == ["cpu"]


def test_a_provider_that_is_listed_but_does_not_start(session, monkeypatch):
    """As with the GPU build on a machine with no driver."""
    listed = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(devices.ort, "get_available_providers", lambda: listed)
    with pytest.warns(UserWarning, match="CUDA"), pytest.raises(engine.DeviceError, match="cuda"):
        session.add_graph("g", DOUBLE, device="cuda")


def test_a_provider_not_known_to_be_thread_safe_serializes_its_calls(make_session, monkeypatch):
    monkeypatch.setattr(exclusive, "_THREAD_SAFE_PROVIDERS", frozenset())
    one, other, idle = make_session(), make_session(), make_session()
    idle.add_graph("g", DOUBLE)
    native = weakref.ref(idle._graphs["g"].executor._pool.sessions.base.native)
    one.add_graph("count", COUNT)
    other.add_graph("g", DOUBLE)
    endless = one.run_graph_async("count", {"n": ENDLESS})
    provider_lock = exclusive.get_provider_lock(devices.CPU_PROVIDER)._lock
    wait_until(lambda: not provider_lock.acquire(blocking=False) or provider_lock.release())
    waiting = [other.run_graph_async("g", {"x": [1]}), other.add_graph_async("more", DOUBLE)]
    for job in waiting:
        with pytest.raises(TimeoutError):
            job.result(0.05)
    idle.close()
    assert native() is not None
    endless.cancel()
    assert waiting[0].result(TIMEOUT_SECONDS)["y"] == 2
    waiting[1].result(TIMEOUT_SECONDS)
    assert native() is None


def test_a_list_selects_the_first_device_that_works(make_session):
    engine.register_device("mine", lambda index, options: ("CPUExecutionProvider", {}))
    session = make_session(device=["cann", "cpu", "mine"], device_options={"for_cann": 1})
    session.add_graph("a", DOUBLE)
    session.add_graph("b", DOUBLE, device=("gpu", "mine", "cpu"))
    assert [session.describe(name).device for name in "ab"] == ["cpu", "mine"]
    assert session.get_outputs("a", ["y"], {"x": [1]})["y"] == 2
    assert engine.check_model_support(DOUBLE, ["cann", "cpu"]).reason == "the model builds on cpu"


def test_a_list_skips_a_device_that_does_not_start(session, monkeypatch):
    listed = ["CANNExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(devices.ort, "get_available_providers", lambda: listed)
    with pytest.warns(UserWarning, match="CANN"):
        session.add_graph("g", DOUBLE, device=["cann", "cpu"])
    assert session.describe("g").device == "cpu"


def test_a_list_with_no_working_device_gives_every_reason():
    with pytest.raises(engine.DeviceError, match=r"needs CANNExecutionProvider.*unknown device"):
        engine.Session(device=["cann", "gpu"])
    for device in [], ["cpu", 1]:
        with pytest.raises(engine.InvalidArgumentError, match="option 'device'"):
            engine.Session(device=device)


def test_tensorrt_falls_back_to_cuda_on_the_same_gpu():
    tensorrt = devices.TENSORRT_PROVIDER, {"device_id": 1}
    cuda = devices.CUDA_PROVIDER, {"device_id": 1, "use_tf32": 0}
    assert devices.list_providers(*tensorrt) == [tensorrt, cuda]


def test_a_plugin_library_that_does_not_load_registers_nothing(tmp_path):
    with pytest.raises(engine.DeviceError, match=r"cannot load the library .*missing\.so"):
        engine.register_device("mine", lambda *_: ("Mine", {}), library=tmp_path / "missing.so")
    with pytest.raises(engine.DeviceError, match="unknown device"):
        engine.Session(device="mine")
