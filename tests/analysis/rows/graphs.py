"""Small graphs from a short notation on top of ONNX's text format."""

import re

import numpy as np
import onnx
from onnx import numpy_helper


def parse_graph(inputs: str, body: str, opset: int = 21, functions: str = "") -> onnx.ModelProto:
    """A model whose outputs, of undeclared type, are the values named `y`, `y1`, `y2`...

    Statements are separated by `;`. As operands, `I(0 -1)` is an int64 vector, `i(3)` an int64
    scalar, `F(0.5 2)` and `f(0.5)` are their float32 forms, and `W(4 3)` and `U(4 3)` are random
    float32 and uint8 weights of that shape. `ms.` and `ml.` abbreviate the two other domains.
    """
    rng, constants = np.random.default_rng(0), []

    def add_constant(match: re.Match) -> str:
        kind, words = match[1], match[2].split()
        if kind in "WU":
            shape = [int(word) for word in words]
            array = rng.integers(0, 9, shape)
            array = np.asarray(array, np.uint8) if kind == "U" else np.float32((array - 4) / 8)
        else:
            array = np.array(words).astype(np.int64 if kind in "Ii" else np.float32)
            array = array.reshape(()) if kind.islower() else array
        constants.append(numpy_helper.from_array(np.asarray(array), f"constant{len(constants)}"))
        return constants[-1].name

    body = re.sub(r"\b([IiFfWU])\(([^()]*)\)", add_constant, body).replace(";", "\n")
    body = body.replace("ms.", "com.microsoft.").replace("ml.", "ai.onnx.ml.")
    imports = f'"": {opset}, "ai.onnx.ml": 3, "com.microsoft": 1, "local": 1'
    header = f"<ir_version: 10, opset_import: [{imports}]>"
    model = onnx.parser.parse_model(f"{header} test ({inputs}) => () {{ {body} }} {functions}")
    model.graph.initializer.extend(constants)
    for node in model.graph.node:
        for name in node.output:
            if re.fullmatch(r"y\d*", name):
                model.graph.output.add(name=name)
    return model
