"""A loaded model, and the models derived from it. Immutable, so any thread may use it."""

import hashlib
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from engine.errors import InvalidArgumentError, InvalidModelError
from engine.model import cost, randomness
from engine.model.data_file import DataFile, get_span, is_external, set_inline_data
from engine.model.protobuf import copy_model, serialize_model
from engine.model.source import Fingerprint, has_changed_files
from engine.model.traversal import iterate_subgraph_weights, iterate_weights, list_input_names
from engine.model.weights import Weights
from engine.runtime.ort_session import SerializedModel
from engine.tensors.spec import Array, Specs, TensorSpec


@dataclass(eq=False)
class ModelData:
    """What a loaded model shares with the models derived from it."""

    weights: Weights
    fingerprints: dict[str, Fingerprint]
    path: Path | None
    data_directory: Path | None
    digest: str | None = None
    """Of the weights, once computed."""
    pending_entry: tuple[str, onnx.ModelProto] | None = None
    """The key and the graph of the source entry that the first compilation writes."""

    def compute_digest(self) -> str:
        if self.digest is None:
            digest = hashlib.sha256()
            for _, (file, offset, length) in sorted(self.weights.extents.items()):
                digest.update(memoryview(file)[offset : offset + length])
            self.digest = digest.hexdigest()
        return self.digest


class Model:
    def __init__(self, graph: onnx.ModelProto | bytes, data: ModelData) -> None:
        """``graph`` is bytes for the ``.ort`` format, which only onnxruntime can parse."""
        self._content = graph
        self.data = data
        self.is_ort_format = isinstance(graph, bytes)
        self.proto = None if isinstance(graph, bytes) else graph
        """The graph without its large weights. Callers must not mutate it."""
        self._graph = onnx.GraphProto() if isinstance(graph, bytes) else graph.graph

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        """Empty for the ``.ort`` format, as the other names are."""
        return tuple(value.name for value in self._graph.output)

    @cached_property
    def initializer_names(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self._graph.initializer)

    @cached_property
    def tensor_names(self) -> frozenset[str]:
        """Every name that can be fetched."""
        inputs = (value.name for value in self._graph.input)
        return frozenset((*self._producer_indices, *inputs, *self.initializer_names))

    @cached_property
    def random_tensor_names(self) -> tuple[str, ...]:
        if self.proto is None or not self.has_random_nodes:
            return ()
        return tuple(randomness.find_random_tensors(self.proto))

    @cached_property
    def has_random_nodes(self) -> bool:
        return randomness.has_random_nodes(self._content)

    @cached_property
    def has_seeded_nodes(self) -> bool:
        """True for any random node of an ``.ort`` file, which cannot be reseeded."""
        return self.has_random_nodes and (not self.proto or randomness.has_seeded_nodes(self.proto))

    @cached_property
    def has_shape_determined_cost(self) -> bool:
        return self.proto is not None and cost.has_shape_determined_cost(self.proto)

    @cached_property
    def has_bounded_outputs(self) -> bool:
        return self.proto is not None and cost.has_bounded_outputs(self.proto)

    @cached_property
    def has_context_nodes(self) -> bool:
        return any(node.op_type == "EPContext" for node in self._graph.node)

    def has_changed_files(self) -> bool:
        """Always false for a model that was not given by path, since it cannot be reloaded."""
        return self.data.path is not None and has_changed_files(self.data.fingerprints)

    def convert_initializers_to_inputs(
        self, names: Iterable[str]
    ) -> tuple[Model, dict[str, Array]]:
        """The model in which those of ``names`` that are initializers are required inputs, and
        their values."""
        graph, selected = self._graph, set(names)
        if not (tensors := [tensor for tensor in graph.initializer if tensor.name in selected]):
            return self, {}
        input_names = {value.name for value in graph.input}
        proto = copy_model(
            self._require_proto(),
            initializer=[tensor for tensor in graph.initializer if tensor.name not in selected],
            input=[*graph.input, *(_make_info(t) for t in tensors if t.name not in input_names)],
        )
        return self.with_proto(proto), {tensor.name: self.read_tensor(tensor) for tensor in tensors}

    def read_tensor(self, tensor: onnx.TensorProto) -> Array:
        """A copy of the value of one of ``proto``'s tensors."""
        try:
            if not is_external(tensor):
                return numpy_helper.to_array(tensor)
            file, offset, length = self.data.weights.extents[get_span(tensor)[0]]
            dtype, count = helper.tensor_dtype_to_np_dtype(tensor.data_type), math.prod(tensor.dims)
            if count * dtype.itemsize == length:
                return np.frombuffer(file, dtype, count, offset).reshape(tensor.dims).copy()
            packed = onnx.TensorProto(data_type=tensor.data_type, dims=tensor.dims)
            packed.raw_data = file[offset : offset + length]
            return numpy_helper.to_array(packed)
        except (KeyError, TypeError, ValueError) as error:
            raise InvalidModelError(f"cannot read tensor {tensor.name!r}: {error}") from None

    def find_dependencies(
        self, output_names: Iterable[str], stop_names: Collection[str] = ()
    ) -> set[str]:
        """``output_names`` and every tensor they depend on, not traversing past ``stop_names``."""
        found: set[str] = set()
        visited_indices: set[int] = set()
        pending = list(output_names)
        while pending:
            found.add(name := pending.pop())
            index = None if name in stop_names else self._producer_indices.get(name)
            if index is not None and index not in visited_indices:
                visited_indices.add(index)
                pending += list_input_names(self._graph.node[index])
        return found

    def extract_subgraph(
        self,
        output_names: Sequence[str],
        *,
        keep_all_inputs: bool = False,
        extra_inputs: Sequence[TensorSpec] = (),
    ) -> Model:
        """The model that computes ``output_names``. ``extra_inputs`` are fed, not computed."""
        graph, producers = self._graph, self._producer_indices
        fed = {spec.name for spec in extra_inputs}
        needed = self.find_dependencies(output_names, fed)
        if keep_all_inputs:
            needed.update(value.name for value in graph.input)
        indices = {producers[name] for name in needed - fed if name in producers}
        outputs = set(output_names)
        declared = {t.name: _make_info(t) for t in graph.initializer if t.name in outputs}
        declared.update((value.name, value) for value in (*graph.input, *graph.output))
        new_inputs = [
            helper.make_tensor_value_info(s.name, helper.np_dtype_to_tensor_dtype(s.dtype), s.shape)
            for s in extra_inputs
        ]
        proto = copy_model(
            self._require_proto(),
            node=[graph.node[index] for index in sorted(indices)],
            input=[value for value in (*graph.input, *new_inputs) if value.name in needed],
            # onnxruntime infers the type of an output that has only a name.
            output=[declared.get(name) or onnx.ValueInfoProto(name=name) for name in output_names],
            initializer=[tensor for tensor in graph.initializer if tensor.name in needed],
            sparse_initializer=[s for s in graph.sparse_initializer if s.values.name in needed],
            value_info=[value for value in graph.value_info if value.name in needed],
        )
        return self.with_proto(proto)

    def with_proto(self, edited_proto: onnx.ModelProto) -> Model:
        """A model with the same weights. It takes ownership of ``edited_proto``."""
        return Model(edited_proto, self.data)

    def mark_scalars(self, specs: Specs) -> Specs:
        """Give shape ``()`` to the scalars, which onnxruntime reports as of unknown rank."""
        scalars = {
            value.name
            for value in (*self._graph.input, *self._graph.output)
            if value.type.tensor_type.HasField("shape") and not value.type.tensor_type.shape.dim
        }
        return Specs(
            replace(spec, shape=()) if spec.shape is None and spec.name in scalars else spec
            for spec in specs
        )

    def serialize(self, *, share_weights: bool = True) -> SerializedModel:
        """With ``share_weights``, ``weights`` has the tensors of the whole loaded model, and is one
        object for all derived models while it is referenced."""
        if isinstance(self._content, bytes):
            return SerializedModel(self._content)
        keys = {get_span(t)[0] for t in iterate_weights(self._graph) if is_external(t)}
        weights = None
        if keys:
            is_named = any(map(is_external, iterate_subgraph_weights(self._graph)))
            weights = self.data.weights.export_file(
                None if share_weights else keys, is_named=is_named
            )
        serialized = attach_weights(self._content, weights)
        if not self.has_context_nodes:
            return serialized
        directory = self.data.data_directory
        context_path = directory / "model.onnx" if directory else self.data.path
        return replace(serialized, context_path=context_path)

    @cached_property
    def _producer_indices(self) -> dict[str, int]:
        nodes = enumerate(self._graph.node)
        return {name: index for index, node in nodes for name in node.output if name}

    def _require_proto(self) -> onnx.ModelProto:
        if self.proto is None:
            raise InvalidArgumentError("a model in the .ort format cannot be edited")
        return self.proto


def attach_weights(proto: onnx.ModelProto, weights: DataFile | None) -> SerializedModel:
    """onnxruntime reads subgraphs' tensors only from a named file; without one they are inlined."""
    path = weights.find_path() if weights else None
    if weights and not path and any(map(is_external, iterate_subgraph_weights(proto.graph))):
        proto = copy_model(proto)
        for tensor in filter(is_external, iterate_subgraph_weights(proto.graph)):
            set_inline_data(tensor, b"".join(weights.iterate_chunks(*get_span(tensor))))
    return SerializedModel(serialize_model(proto), weights, path and path.parent)


def _make_info(tensor: onnx.TensorProto) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims))
