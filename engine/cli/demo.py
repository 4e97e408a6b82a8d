"""``onnx-engine demo``: ``bench`` on a generated model. Main thread."""

import itertools

import click

import engine
from engine.cli.bench import seconds_option
from engine.cli.terminal import json_option, print_line

_CALLER_COUNT = 256
_LAYER_WIDTHS = 32, 64, 64, 10


@click.command()
@seconds_option
@json_option
def demo(seconds: float, as_json: bool) -> None:
    """Build a small model, and benchmark the engine against asyncio.to_thread on it."""
    from engine.cli.comparison import compare_with_baseline, print_report

    if not as_json:
        print_line(f"A small neural network, awaited by {_CALLER_COUNT} concurrent callers:")
    model = _build_mlp()
    with engine.Session() as session:
        session.add_graph("model", model)
        info = session.describe("model")
        feeds = [info.random(seed=seed) for seed in range(_CALLER_COUNT)]
        report = compare_with_baseline(session, model, feeds, [_CALLER_COUNT], seconds)
    print_report(report, as_json)


def _build_mlp() -> bytes:
    import numpy as np
    from onnx import numpy_helper, parser

    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        demo (float[batch, 32] x) => (float[batch, 10] y) {
            a = MatMul(x, w0)  b = Relu(a)
            c = MatMul(b, w1)  d = Relu(c)
            y = MatMul(d, w2)
        }""")
    rng = np.random.default_rng(0)
    for layer, shape in enumerate(itertools.pairwise(_LAYER_WIDTHS)):
        weights = rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weights, f"w{layer}"))
    return bytes(model.SerializeToString())
