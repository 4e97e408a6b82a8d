"""Reads a model's declared signature without its weights. Any thread may call."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
from onnx.helper import tensor_dtype_to_np_dtype

from engine.model.data_file import is_external
from engine.model.loading import load_model
from engine.model.model import Model, ModelData
from engine.model.protobuf import read_model
from engine.model.source import (
    Fingerprint,
    Source,
    SourceFiles,
    check_graph,
    has_changed_files,
    translate_read_errors,
)
from engine.model.traversal import iterate_other_tensors, iterate_weights
from engine.model.weights import Weights
from engine.options import BUILT_IN_OPTIONS
from engine.runtime.ort_session import OrtSession, is_ort_format
from engine.tensors.spec import Dim, Specs, TensorSpec


@dataclass(frozen=True)
class ModelSummary:
    inputs: Specs
    overridable: Specs
    outputs: Specs
    """With their declared shapes, which a session's shape inference may refine."""
    metadata: dict[str, Any]
    fingerprints: dict[str, Fingerprint]
    structure: Model | None = None
    """The graph without weights, which cannot be compiled. ``None`` if a full load was needed."""
    nbytes: int = 0
    """The size of the source and its external data, if there is a ``structure``."""

    def has_changed_files(self) -> bool:
        return has_changed_files(self.fingerprints)


def read_model_summary(source: Source, data_directory: Path | None) -> ModelSummary:
    """An ``.ort`` file, or a model that omits an output's type, has to be loaded in full."""
    with translate_read_errors(source):
        files = SourceFiles(source, data_directory)
        with files.open_model() as (file, size):
            header = file.read(8)
            file.seek(0)
            if is_ort_format(header):
                return _summarize_session(source, data_directory)
            proto = read_model(file, size, lambda *_: None)
        check_graph(proto, size)
        graph = proto.graph
        for tensor in filter(is_external, (*iterate_weights(graph), *iterate_other_tensors(proto))):
            if str(data_path := files.resolve_location(tensor)) not in files.fingerprints:
                with files.open_file(data_path):  # records the fingerprint
                    pass
    try:
        inputs, outputs = list(map(_read_spec, graph.input)), Specs(map(_read_spec, graph.output))
    except KeyError:
        return _summarize_session(source, data_directory)
    stored = {tensor.name for tensor in graph.initializer}
    stored.update(tensor.values.name for tensor in graph.sparse_initializer)
    path = source if isinstance(source, Path) else None
    file_bytes = sum(fingerprint[2] for fingerprint in files.fingerprints.values() if fingerprint)
    return ModelSummary(
        Specs(spec for spec in inputs if spec.name not in stored),
        Specs(spec for spec in inputs if spec.name in stored and proto.ir_version >= 4),
        outputs,
        _read_metadata(proto),
        files.fingerprints,
        Model(proto, ModelData(Weights({}), files.fingerprints, path, data_directory)),
        file_bytes if path else file_bytes + size,
    )


def _summarize_session(source: Source, data_directory: Path | None) -> ModelSummary:
    model = load_model(source, data_directory)
    session = OrtSession(model.serialize(), {**BUILT_IN_OPTIONS, "optimization": "none"}, 1)
    inputs, overridable, outputs = map(
        model.mark_scalars, (session.inputs, session.overridable, session.outputs)
    )
    return ModelSummary(inputs, overridable, outputs, session.metadata, model.data.fingerprints)


def _read_spec(value: onnx.ValueInfoProto) -> TensorSpec:
    """Raises ``KeyError`` if ``value`` declares no element type."""
    declared, containers, key_dtype = value.type, [], None
    while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type", "map_type"):
        if kind == "map_type":
            key_dtype = tensor_dtype_to_np_dtype(declared.map_type.key_type)
            declared = declared.map_type.value_type
        else:
            declared = getattr(declared, kind).elem_type
        containers.append("seq" if kind == "sequence_type" else kind.removesuffix("_type"))
    tensor = declared.sparse_tensor_type if kind == "sparse_tensor_type" else declared.tensor_type
    shape = None
    if tensor.HasField("shape") and containers in ([], ["optional"]):
        shape = tuple(map(_read_dim, tensor.shape.dim))
    if kind == "sparse_tensor_type":
        containers.append("sparse_tensor")
    dtype = tensor_dtype_to_np_dtype(tensor.elem_type)
    return TensorSpec(value.name, dtype, shape, tuple(containers), key_dtype)


def _read_dim(dim: onnx.TensorShapeProto.Dimension) -> Dim:
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return dim.dim_param or None


def _read_metadata(proto: onnx.ModelProto) -> dict[str, Any]:
    metadata = {
        "version": proto.model_version,
        "producer_name": proto.producer_name,
        "graph_name": proto.graph.name,
        "domain": proto.domain,
        "description": proto.doc_string,
        "graph_description": proto.graph.doc_string,
        **{entry.key: entry.value for entry in proto.metadata_props},
    }
    # protobuf returns text that is not UTF-8 as bytes.
    return {k: v for k, v in metadata.items() if bytes not in (type(k), type(v))}
