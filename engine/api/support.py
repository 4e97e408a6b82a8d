"""Which devices work here, and whether one of them can run a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

from onnx import parser

from engine.api.session import Session
from engine.errors import DeviceError, InvalidModelError
from engine.model import ModelSource
from engine.options import BuildOptions, StrPath
from engine.runtime.devices import list_device_names

_PROBE_MODEL_TEXT = """
<ir_version: 8, opset_import: ["": 17]>
probe (float[2, 2] x) => (float[2, 2] y) { square = MatMul(x, x)  y = Relu(square) }
"""


@dataclass(frozen=True)
class Support:
    """Whether a model is supported, with the reason. It converts to ``bool``."""

    supported: bool
    reason: str

    def __bool__(self) -> bool:
        return self.supported


def check_model_support(
    model: ModelSource,
    device: str | Sequence[str] = "cpu",
    *,
    data_dir: StrPath | None = None,
    **options: Unpack[BuildOptions],
) -> Support:
    """Build ``model`` for ``device``, to learn whether that works."""
    try:
        with Session(workers=1, device=device, **options) as session:
            session.add_graph("model", model, batching=False, data_dir=data_dir)
            device = session.describe("model").device
    except (DeviceError, InvalidModelError) as error:
        return Support(False, str(error).removeprefix("graph 'model': "))
    return Support(True, f"the model builds on {device}")


def devices() -> list[str]:
    """The names of the devices on which a small model builds, on this machine."""
    probe = parser.parse_model(_PROBE_MODEL_TEXT)
    return [name for name in list_device_names() if check_model_support(probe, name)]
