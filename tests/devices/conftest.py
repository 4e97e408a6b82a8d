import functools

import pytest

import engine
from engine.runtime import devices
from engine.runtime.device_memory import DeviceMemory
from tests.support import DOUBLE


@pytest.fixture
def cuda():
    if not (support := check_cuda_support()):
        pytest.skip(f"needs a CUDA device: {support.reason}")
    return "cuda"


@pytest.fixture(params=["emulated", "cuda"])
def device(request, monkeypatch):
    """Under another name, the CPU provider keeps its tensors as CUDA does."""
    if request.param == "cuda":
        return request.getfixturevalue("cuda")
    monkeypatch.setattr(devices, "_factories", dict(devices._factories))
    engine.register_device("emulated", lambda index, options: (devices.CPU_PROVIDER, {}))
    return "emulated"


@pytest.fixture
def session(make_session, device):
    """On the CPU by default, for ``occupy_workers``. Each test passes ``device`` to its graphs."""
    return make_session(workers=1)


@pytest.fixture
def transfers(monkeypatch):
    """The shapes of the tensors that are fetched from a device."""
    shapes, fetch_tensor = [], DeviceMemory.fetch_tensor

    def record_fetch(memory, tensor):
        shapes.append(tensor.shape)
        return fetch_tensor(memory, tensor)

    monkeypatch.setattr(DeviceMemory, "fetch_tensor", record_fetch)
    return shapes


@functools.cache
def check_cuda_support():
    return engine.check_model_support(DOUBLE, "cuda")
