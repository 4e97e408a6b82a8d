"""The onnxruntime baseline of ``bench`` and ``demo``. Any thread may run it."""

from collections.abc import Callable
from typing import Any

import onnxruntime as ort

from engine.cli.terminal import CommandError

type Tensors = dict[str, Any]


def create_baseline_runner(model: str | bytes, thread_count: int) -> Callable[[Tensors], list[Any]]:
    """Return a function from inputs to outputs. ``thread_count=0`` is onnxruntime's default."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4
    try:
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    except Exception as error:  # onnxruntime's exceptions have no common base class
        raise CommandError(f"plain onnxruntime cannot load the model: {error}") from None

    def run_model(feed: Tensors) -> list[Any]:
        try:
            return session.run(None, feed)  # type: ignore[no-any-return]
        except Exception as error:
            raise CommandError(f"plain onnxruntime cannot run the model: {error}") from None

    return run_model
