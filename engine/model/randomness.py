"""Finds and seeds the nodes that draw random numbers. Pure functions."""

import random
import re
from collections.abc import Iterable

import onnx
import onnx.inliner

from engine.model.protobuf import copy_model
from engine.model.traversal import iterate_model_nodes, iterate_nodes

_RANDOM_OPERATORS = frozenset({
    "Bernoulli", "Dropout", "Multinomial",
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike",
})  # fmt: skip
_OPERATOR_PATTERN = re.compile("|".join(sorted(_RANDOM_OPERATORS)).encode())
_SEARCH_BYTES = 256 * 1024
"""A search holds the GIL."""


def find_random_tensors(model: onnx.ModelProto) -> list[str]:
    """The outputs of the main graph's nodes that would differ on a second run."""
    bodies = {(f.domain, f.name): f.node for f in model.functions}

    def contains_random_node(nodes: Iterable[onnx.NodeProto]) -> bool:
        return any(
            _is_random(node) or contains_random_node(bodies.get((node.domain, node.op_type), ()))
            for node in iterate_nodes(nodes)
        )

    nodes = [node for node in model.graph.node if contains_random_node([node])]
    return [name for node in nodes for name in node.output if name]


def has_random_nodes(model: onnx.ModelProto | bytes) -> bool:
    """An ``.ort`` file cannot be parsed, but contains the names of its operators."""
    if isinstance(model, bytes):
        starts = range(0, len(model), _SEARCH_BYTES)
        return any(_OPERATOR_PATTERN.search(model, s, s + _SEARCH_BYTES + 32) for s in starts)
    return any(map(_is_random, iterate_model_nodes(model)))


def has_seeded_nodes(model: onnx.ModelProto) -> bool:
    nodes = filter(_is_random, iterate_model_nodes(model))
    return any(attribute.name == "seed" for node in nodes for attribute in node.attribute)


def reseed_model(model: onnx.ModelProto, seed: int | None = None) -> onnx.ModelProto:
    """A copy in which each random node has its own seed, derived from ``seed`` if given.

    Without seeds, every session in a process draws the same sequence.
    """
    if not has_random_nodes(model):
        return model
    # Functions are inlined, or all calls of one would share a seed.
    result = onnx.inliner.inline_local_functions(model) if model.functions else copy_model(model)
    generator = random.Random(seed)
    for node in filter(_is_random, iterate_model_nodes(result)):
        value = generator.randrange(1, 2**24)  # most operators take a float32
        seed_type = int if node.op_type == "Dropout" else float
        others = [attribute for attribute in node.attribute if attribute.name != "seed"]
        del node.attribute[:]
        node.attribute.extend([*others, onnx.helper.make_attribute("seed", seed_type(value))])
    return result


def _is_random(node: onnx.NodeProto) -> bool:
    return (
        node.op_type in _RANDOM_OPERATORS
        and node.domain in ("", "ai.onnx")
        and (node.op_type != "Dropout" or len(node.input) > 2)
    )
