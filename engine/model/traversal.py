"""Read-only traversal of a graph, including the subgraphs of its control-flow nodes."""

from collections.abc import Iterable, Iterator

import onnx


def iterate_subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def iterate_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for graph in iterate_subgraphs(node):
            yield from iterate_nodes(graph.node)


def iterate_model_nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    yield from iterate_nodes(model.graph.node)
    for function in model.functions:
        yield from iterate_nodes(function.node)


def iterate_weights(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    """The initializers and ``Constant`` values, which onnxruntime can read as external data."""
    yield from graph.initializer
    for node in graph.node:
        if node.op_type == "Constant":
            yield from (attribute.t for attribute in node.attribute if attribute.HasField("t"))
    yield from iterate_subgraph_weights(graph)


def iterate_subgraph_weights(graph: onnx.GraphProto) -> Iterator[onnx.TensorProto]:
    for node in graph.node:
        for subgraph in iterate_subgraphs(node):
            yield from iterate_weights(subgraph)


def iterate_other_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every stored tensor that ``iterate_weights`` omits."""
    sparse = list(model.graph.sparse_initializer)
    bodies = [node for function in model.functions for node in function.node]
    for nodes, is_function in (model.graph.node, False), (bodies, True):
        for node in iterate_nodes(nodes):
            for attribute in node.attribute:
                if attribute.HasField("t") and (is_function or node.op_type != "Constant"):
                    yield attribute.t
                if attribute.HasField("sparse_tensor"):
                    sparse.append(attribute.sparse_tensor)
                yield from attribute.tensors
            for graph in iterate_subgraphs(node):
                yield from graph.initializer if is_function else ()
                sparse += graph.sparse_initializer
    for tensor in sparse:
        yield from (tensor.values, tensor.indices)


def list_input_names(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and what its subgraphs take from the graph around them."""
    names = [name for name in node.input if name]
    for graph in iterate_subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in list_input_names(inner)]
        names += [name for name in (*used, *(v.name for v in graph.output)) if name not in own]
    return names
