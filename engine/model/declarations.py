"""Removes the shape declarations that onnxruntime would trust in an edited graph."""

from collections.abc import Iterable

import onnx

from engine.model.traversal import iterate_nodes, iterate_subgraphs


def clear_dimension_names(declarations: Iterable[onnx.ValueInfoProto]) -> None:
    """onnxruntime reuses a buffer for a tensor whose axes have the same names."""
    for info in declarations:
        for dim in _get_tensor_type(info.type).shape.dim:
            if dim.HasField("dim_param"):
                dim.ClearField("dim_param")


def clear_inner_shapes(graph: onnx.GraphProto) -> None:
    """Remove every declared shape but those of the main graph's inputs. Types are kept."""
    inner_graphs = [
        inner for node in iterate_nodes(graph.node) for inner in iterate_subgraphs(node)
    ]
    for each_graph in graph, *inner_graphs:
        del each_graph.value_info[:]
        input_names = {info.name for info in each_graph.input}
        for info in each_graph.output:
            tensor_type = _get_tensor_type(info.type)
            if tensor_type.HasField("shape") and info.name not in input_names:
                tensor_type.ClearField("shape")
    for inner in inner_graphs:
        clear_dimension_names([*inner.input, *inner.output])


def _get_tensor_type(value_type: onnx.TypeProto) -> onnx.TypeProto.Tensor:
    while (kind := value_type.WhichOneof("value")) in ("sequence_type", "optional_type"):
        value_type = getattr(value_type, str(kind)).elem_type
    return value_type.tensor_type
