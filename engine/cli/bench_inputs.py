"""The feeds that ``bench`` measures, read from files or generated. Main thread."""

import os
from collections.abc import Mapping, Sequence

import engine
from engine.cli.baseline import Tensors
from engine.cli.onnx_test_data import find_test_data_samples
from engine.cli.reading import InputFileError, InputReader
from engine.cli.samples import check_path_count
from engine.cli.synthetic_shapes import choose_minimal_shapes, choose_typical_shapes
from engine.cli.terminal import CommandError, format_error, format_shapes, print_warning

_FEED_COUNT = 8


def read_feeds(
    session: engine.Session, specs: Sequence[engine.TensorSpec], paths: Sequence[str]
) -> list[Tensors]:
    """Read one feed from ``paths``, which are files or one ONNX test data set."""
    info = session.describe("model")
    if samples := find_test_data_samples(paths, info.inputs.names):
        paths = samples[0].paths
    elif os.path.isdir(paths[0]):
        raise CommandError("--input: bench takes files or an ONNX test data set, not directories")
    check_path_count(paths, info.inputs.names)
    try:
        feed = InputReader(info, specs).read_feed(paths)
    except InputFileError as error:
        raise CommandError(str(error)) from None
    session.run_graph("model", feed)  # Rejects a lossy cast before `astype` would make it.
    # onnxruntime converts neither dtype nor byte order.
    return [{spec.name: feed[spec.name].astype(spec.dtype, order="C") for spec in specs}]


def generate_feeds(session: engine.Session, specs: Sequence[engine.TensorSpec]) -> list[Tensors]:
    """Return random feeds of typical shapes or, if the model rejects those, of minimal shapes."""
    info = session.describe("model")
    shapes = choose_typical_shapes(info, specs)
    if error := _find_execution_error(session, shapes):
        message = f"the model fails on random inputs of shapes {format_shapes(shapes)}"
        shapes = choose_minimal_shapes(info, specs)
        if _find_execution_error(session, shapes):
            raise CommandError(f"{message}: {error}; give --input, --shape or --axis")
        print_warning(f"{message}, so dynamic axes are 1; set them with --shape or --axis")
    return [info.random(shapes, seed) for seed in range(_FEED_COUNT)]


def _find_execution_error(
    session: engine.Session, shapes: Mapping[str, Sequence[int]]
) -> str | None:
    try:
        session.run_graph("model", session.describe("model").random(shapes, 0))
    except engine.ExecutionError as error:
        return format_error(error)
    return None
