"""The types and sizes in a graph that follow from those of its inputs."""

import onnx

from engine.model.protobuf import copy_model
from engine.model.traversal import iterate_nodes, iterate_subgraphs

_MAX_RANK = 8


def infer_types(model: onnx.ModelProto) -> onnx.GraphProto | None:
    """``None`` where onnx is stricter than onnxruntime."""
    try:
        inferred = onnx.shape_inference.infer_shapes(_clear_declared_shapes(model))
        if _infer_reshape_ranks(inferred.graph):
            inferred = onnx.shape_inference.infer_shapes(inferred)
    except onnx.shape_inference.InferenceError, onnx.checker.ValidationError:
        return None
    return inferred.graph


def clear_declared_sizes(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy that declares the sizes of its inputs only. The others may be wrong, and onnxruntime
    would fold them into whatever nodes a rule adds."""
    result = copy_model(model)
    for value in _list_declarations(result):
        for dim in value.type.tensor_type.shape.dim:
            dim.Clear()
    return result


def _list_declarations(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """The declarations that nothing enforces, which is all but those of the model's inputs."""
    bodies = [body for node in iterate_nodes(model.graph.node) for body in iterate_subgraphs(node)]
    declarations = [value for body in bodies for value in body.input]
    for graph in model.graph, *bodies:
        declarations += *graph.value_info, *graph.output
    return declarations


def _clear_declared_shapes(model: onnx.ModelProto) -> onnx.ModelProto:
    result = copy_model(model)
    fed = {value.name for value in model.graph.input}
    for index, tensor in reversed(list(enumerate(model.graph.initializer))):
        if tensor.name in fed:  # only a default, which inference would take for the value
            del result.graph.initializer[index]
    for value in _list_declarations(result):
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
    del result.graph.value_info[:]
    result.graph.value_info.extend(  # onnx does not know this much of an unknown tensor's shape
        onnx.helper.make_tensor_value_info(node.output[0], onnx.TensorProto.INT64, [None])
        for node in result.graph.node
        if node.op_type == "Shape" and not node.domain
    )
    return result


def _infer_reshape_ranks(graph: onnx.GraphProto) -> bool:
    """onnx gives up at a computed shape, though its length is the rank. True if any was added."""
    types = {value.name: value.type.tensor_type for value in graph.value_info}
    added = False
    for node in graph.node:
        if node.op_type != "Reshape" or node.domain:
            continue
        shape, output = types.get(node.input[1]), types.get(node.output[0])
        rank = shape.shape.dim[0].dim_value if shape and len(shape.shape.dim) == 1 else 0
        if output and not output.HasField("shape") and 0 < rank <= _MAX_RANK:
            output.shape.dim.extend([onnx.TensorShapeProto.Dimension()] * rank)
            added = True
    return added
