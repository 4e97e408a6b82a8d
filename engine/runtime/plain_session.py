"""onnxruntime's own session class, extended to free its model and to reload it on demand."""

import os
import re
from typing import Any

import onnx
import onnxruntime as ort
from onnx import helper
from onnxruntime import InferenceSession  # bound now: the module's attribute may be patched later
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from engine.runtime.devices import CPU_PROVIDER

_NATIVE_ATTRIBUTES = "_sess", "_input_meminfos", "_output_meminfos", "_input_epdevices"
"""Those of the base class that keep the native session alive, apart from its metadata."""


class PlainSession(InferenceSession):  # type: ignore[misc]
    """Every inherited method works after ``_unload_native``: it reloads the model if it must."""

    _sess_options: Any
    _model_path: str | None

    def __getattr__(self, name: str) -> Any:
        if name not in _NATIVE_ATTRIBUTES:
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        self._reload_native()
        return vars(self)[name]

    def _unload_native(self) -> None:
        """Free the native session, and keep its metadata."""
        groups = self.get_inputs(), self.get_outputs(), self.get_overridable_initializers()
        arguments = {argument.name: argument for group in groups for argument in group}
        stub = _create_stub_session(list(arguments.values()), self.get_modelmeta())
        copies = {argument.name: argument for argument in stub.get_inputs()}
        self._inputs_meta, self._outputs_meta, self._overridable_initializers = (
            [copies[argument.name] for argument in group] for group in groups
        )
        self._model_meta = stub.get_modelmeta()
        self._reload_settings = self._sess.session_options  # a copy
        self._reload_settings.optimized_model_filepath = ""  # it has been written
        self._model_path = self._model_path and os.path.abspath(self._model_path)
        for name in _NATIVE_ATTRIBUTES:
            self.__dict__.pop(name, None)

    def _reload_native(self) -> None:
        """Not thread-safe."""
        if "_sess" not in vars(self):
            self._sess_options = self._reload_settings
            options = [self._provider_options.get(name, {}) for name in self._providers]
            self._create_inference_session(self._providers, options)


def create_failure(message: str) -> Exception:
    """An error of the type and format that onnxruntime uses."""
    return Fail(f"[ONNXRuntimeError] : 1 : FAIL : {message}")  # type: ignore[no-any-return]


def _create_stub_session(arguments: list[Any], metadata: Any) -> Any:
    """A session without weights. ``NodeArg`` and ``ModelMetadata`` have no constructors."""
    inputs = [helper.make_value_info(a.name, _parse_type(a.type, a.shape)) for a in arguments]
    graph = helper.make_graph([], "", inputs, inputs, doc_string=metadata.graph_description)
    graph.name = metadata.graph_name
    model = helper.make_model(
        graph,
        ir_version=10,
        opset_imports=[helper.make_opsetid("", 21)],
        producer_name=metadata.producer_name,
        domain=metadata.domain,
        doc_string=metadata.description,
        model_version=metadata.version,
    )
    helper.set_model_props(model, metadata.custom_metadata_map)
    settings = ort.SessionOptions()
    settings.intra_op_num_threads = 1
    settings.log_severity_level = 4
    return InferenceSession(
        model.SerializeToString(), settings, [CPU_PROVIDER], read_config_from_model=0
    )


def _parse_type(text: str, shape: list[Any]) -> onnx.TypeProto:
    """``text`` is spelled like ``seq(map(int64,tensor(float)))``."""
    kind, content = re.findall(r"(\w+)\((.*)\)", text)[0]
    get_element_type = onnx.TensorProto.DataType.Value
    match kind:
        case "seq":
            return helper.make_sequence_type_proto(_parse_type(content, shape))
        case "optional":
            return helper.make_optional_type_proto(_parse_type(content, shape))
        case "map":
            key, _, value = content.partition(",")
            return helper.make_map_type_proto(
                get_element_type(key.upper()), _parse_type(value, shape)
            )
    return helper.make_tensor_type_proto(get_element_type(content.upper()), shape or None)
