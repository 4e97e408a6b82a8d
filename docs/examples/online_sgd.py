"""Train inside an ONNX graph, with checkpoints: `python online_sgd.py DIRECTORY --steps 1000`.

Stop it at any point and start it again: it resumes, and ends with identical weights.
"""

import argparse

import numpy as np
import onnx.parser

import engine

LINEAR_REGRESSION = """
<ir_version: 10, opset_import: ["": 21]>
fit (float[N, 3] x, float[N] target) => (float[3] w_next)
    <float[3] w = {0, 0, 0}, float learning_rate = {0.001}> {
    prediction = MatMul(x, w)
    error = Sub(prediction, target)
    squared_error = Mul(error, error)
    loss = ReduceMean<keepdims = 0>(squared_error)
    gradient = MatMul(error, x)
    delta = Mul(learning_rate, gradient)
    w_next = Sub(w, delta)
}"""


def generate_batch(step: int) -> dict[str, np.ndarray]:
    """`step` seeds the data, so a resumed run gets the same batches as an uninterrupted one."""
    rng = np.random.default_rng(step)
    x = rng.normal(size=(16, 3))
    return {"x": x, "target": x @ [2, -3, 0.5] + rng.normal(0, 0.1, 16)}


def print_loss(graph: str, tensors: engine.Tensors) -> None:
    if tensors.step % 100 == 0:
        print(f"loss {tensors['loss']:.4f}")


def main(directory: str, step_count: int) -> None:
    with engine.Session() as session:
        session.add_graph(
            "fit",
            onnx.parser.parse_model(LINEAR_REGRESSION),
            variables={"w": engine.Variable(update="w_next")},
            summaries=["loss"],
        )
        session.register_callback("summary", print_loss)
        checkpoints = session.keep_checkpoints(directory, every_steps=100)
        print(f"starting at step {checkpoints.step}")
        for step in range(checkpoints.step, step_count):
            session.submit("fit", generate_batch(step))  # jobs on one variable run in order
        weights = session.get_variable("w")
    print(f"weights {weights.tolist()}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Train inside an ONNX graph, with checkpoints.")
    parser.add_argument("directory", help="where the checkpoints are saved")
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    main(options.directory, options.steps)
