"""DLPack tensors as inputs and as results."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import engine
from tests.devices.support import count_batched_jobs, run_together
from tests.support import DOUBLE, TIMEOUT_SECONDS, f32, occupy_workers, parse_model


@pytest.fixture
def torch_device(session, device):
    session.add_graph("g", DOUBLE, device=device)
    return "cuda" if device == "cuda" else "cpu"


@pytest.mark.parametrize(("copy", "expected"), [(True, 2), (False, 10)])
def test_an_input_is_copied_on_the_device_unless_shared(
    session, torch_device, transfers, copy, expected
):
    x = torch.ones(4, device=torch_device)
    with occupy_workers(session):
        job = session.run_graph_async("g", {"x": x}, copy=copy)
        assert x.fill_(5).sum().item() == 20  # reading the sum waits for the write
    assert_array_equal(job.result(TIMEOUT_SECONDS)["y"], np.full(4, expected, "f"), strict=True)
    assert transfers == []


@pytest.mark.parametrize("name", ["g", "cpu"])
@pytest.mark.parametrize(
    "select",
    [lambda x: x, lambda x: x[::2], lambda x: x[1:], lambda x: x.double(), lambda x: x[:0]],
    ids=["contiguous", "strided", "misaligned", "float64", "empty"],
)
def test_any_layout_is_accepted_by_any_graph(session, torch_device, select, name):
    session.add_graph("cpu", DOUBLE)
    x = select(torch.arange(9.0, device=torch_device))
    assert session.run_graph(name, {"x": x})["y"].tolist() == (2 * x).tolist()


def test_a_cpu_graph_accepts_an_object_with_only_dlpack(session, torch_device):
    x = torch.arange(3.0, device=torch_device)
    value = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=x.__dlpack_device__)
    session.add_graph("cpu", DOUBLE)
    assert session.run_graph("cpu", {"x": value})["y"].tolist() == [0, 2, 4]


def test_an_invalid_input_is_refused(session, torch_device):
    with pytest.raises(engine.InvalidArgumentError, match=r"'x' must be .* got float32 \[2, 2\]"):
        session.run_graph("g", {"x": torch.ones(2, 2, device=torch_device)})


def test_batched_results_stay_on_the_device_and_are_private(session, device, torch_device):
    inputs = [torch.arange(1.0 + i % 3, device=torch_device) + i for i in range(16)]
    feeds = [{"x": x if i % 4 else x.cpu().numpy()} for i, x in enumerate(inputs)]
    for _ in range(4):
        jobs = run_together(session, "g", [session] * 16, feeds, output_device=device)
        for x, job in zip(inputs, jobs, strict=True):
            y = torch.from_dlpack(job.result()["y"])
            assert torch.equal(y, 2 * x)
            y.zero_()
    assert count_batched_jobs(session, "g")


def test_a_result_feeds_another_job_without_a_transfer(session, device, torch_device, transfers):
    [first] = session.map("g", [{"x": f32(1, 2)}], output_device=device)
    second = session.submit("g", {"x": first["y"]}, output_device=device).result(TIMEOUT_SECONDS)
    assert transfers == []
    assert (second["y"].shape, second["y"].dtype) == ((2,), np.float32)
    assert np.asarray(second["y"]).tolist() == [4, 8]


def test_writing_to_a_result_does_not_change_its_variable(session, device):
    model = parse_model("g (float[N] x, float[N] sum) => (float[N] next) { next = Add(x, sum) }")
    session.add_graph("g", model, device=device, variables={"sum": engine.Variable("next", [1])})
    result = session.run_graph("g", {"x": [2]}, outputs=["next"], output_device=device)
    assert torch.from_dlpack(result["next"]).zero_().item() == 0
    assert session.get_variable("sum") == 3


def test_state_does_not_share_the_memory_of_an_input(session, device, torch_device):
    model = parse_model("g (float[N] x, float[N] last) => (float[N] y) { y = Sub(x, last) }")
    variables = {"last": engine.Variable("x", np.zeros(20_000))}
    session.add_graph("delta", model, device=device, variables=variables)
    session.run_graph("delta", {"x": (x := torch.ones(20_000, device=torch_device))})
    assert x.zero_().sum().item() == 0
    assert session.get_variable("last").sum() == 20_000


def test_a_scalar_result_stays_on_the_device(session, device, torch_device):
    model = parse_model("g (float[N] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }")
    session.add_graph("sum", model, device=device)
    y = session.run_graph("sum", {"x": [1, 2]}, output_device=device)["y"]
    assert torch.equal(torch.from_dlpack(y), torch.tensor(3.0, device=torch_device))
    assert_array_equal(np.asarray(y), np.float32(3), strict=True)


def test_a_lazy_graph_leaves_its_first_result_on_the_device(session, device, tmp_path):
    (path := tmp_path / "double.onnx").write_bytes(DOUBLE.SerializeToString())
    session.add_graph("g", path, device=["cann", device], lazy=True)
    assert session.describe("g").device == f"cann, {device}"
    y = session.run_graph("g", {"x": [1]}, output_device=device)["y"]
    assert not isinstance(y, np.ndarray)
    assert torch.from_dlpack(y).item() == 2
    assert session.describe("g").device == device


def test_output_device_is_the_host_or_the_device_of_the_graph(session, device):
    session.add_graph("g", DOUBLE)
    assert type(session.run_graph("g", {"x": [1]}, output_device="cpu")["y"]) is np.ndarray
    for output_device in device, 0:
        with pytest.raises(engine.InvalidArgumentError, match="output_device must be 'cpu', got"):
            session.run_graph("g", {"x": [1]}, output_device=output_device)
