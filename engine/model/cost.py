"""Whether input shapes alone determine the cost of a run. Pure functions."""

from collections.abc import Iterable, Mapping

import onnx

from engine.model.traversal import iterate_model_nodes, iterate_subgraphs

_SIZE_OPERANDS = {
    "AffineGrid": (1,),
    "BlackmanWindow": (0,),
    "CenterCropPad": (1,),
    "Col2Im": (1,),
    "ConstantOfShape": (0,),
    "DFT": (1,),
    "Expand": (1,),
    "HammingWindow": (0,),
    "HannWindow": (0,),
    "MaxUnpool": (2,),
    "MelWeightMatrix": (0, 1),
    "OneHot": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Resize": (1, 2, 3),
    "Tile": (1,),
    "Upsample": (1,),
}
"""The inputs whose values can make an output of any size."""
_REDUCTIONS = "L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"
_SHORTCUT_OPERANDS = {
    **dict.fromkeys(["DynamicQuantizeLSTM", "GRU", "LSTM", "RNN"], (4,)),
    **dict.fromkeys([f"Reduce{kind}" for kind in _REDUCTIONS], (1,)),
    **dict.fromkeys(["Reshape", "Split", "SplitToSequence", "Squeeze", "Unsqueeze"], (1,)),
    **dict.fromkeys(["MaxRoiPool", "RoiAlign", "SequenceAt", "SequenceErase"], (1,)),
    "Attention": (6,),
    "Compress": (1,),
    "CropAndResize": (3,),
    "GroupQueryAttention": (5, 6),
    "If": (0,),
    "NonMaxSuppression": (0, 1, 2, 3, 4),
    "NonZero": (0,),
    "STFT": (1, 3),
    "Slice": (1, 2, 3, 4),
    "TopK": (1,),
    "Unique": (0,),
}
"""The other inputs whose values can skip most of the work."""
_LOOPS = frozenset({"BeamSearch", "GreedySearch", "Loop", "Sampling", "WhisperBeamSearch"})
_Operands = Mapping[str, tuple[int, ...]]
_Functions = Mapping[tuple[str, str], onnx.FunctionProto]


def has_bounded_outputs(model: onnx.ModelProto) -> bool:
    """Whether input shapes bound the work. Input values may still reduce it, as by a branch."""
    return _is_value_independent(model, _SIZE_OPERANDS)


def has_shape_determined_cost(model: onnx.ModelProto) -> bool:
    """Whether input values can neither increase nor reduce the work."""
    return _is_value_independent(model, _SIZE_OPERANDS | _SHORTCUT_OPERANDS)


def _is_value_independent(model: onnx.ModelProto, operands: _Operands) -> bool:
    if any(node.op_type in _LOOPS for node in iterate_model_nodes(model)):
        return False
    graph = model.graph
    tainted = {value.name for value in graph.input}
    if model.ir_version < 4:  # every initializer is listed as an input, and none can be fed
        tainted -= {tensor.name for tensor in graph.initializer}
    return _propagate_taint(
        graph.node, tainted, {(f.domain, f.name): f for f in model.functions}, operands
    )


def _propagate_taint(
    nodes: Iterable[onnx.NodeProto], tainted: set[str], functions: _Functions, operands: _Operands
) -> bool:
    """Add to ``tainted`` what is computed from its values. False if one is among ``operands``."""
    for node in nodes:
        reads = [index for index, name in enumerate(node.input) if name in tainted]
        if any(index in operands.get(node.op_type, ()) for index in reads):
            return False
        derived = bool(reads) and node.op_type not in ("If", "Shape", "Size")
        if (function := functions.get((node.domain, node.op_type))) is not None:
            inside = {name for index, name in enumerate(function.input) if index in reads}
            if not _propagate_taint(function.node, inside, functions, operands):
                return False
            derived = not inside.isdisjoint(function.output)
        for graph in iterate_subgraphs(node):
            tainted.update(value.name for value in graph.input)
            if not _propagate_taint(graph.node, tainted, functions, operands):
                return False
            derived = derived or any(value.name in tainted for value in graph.output)
        if derived:
            tainted.update(filter(None, node.output))
    return True
