"""``onnx-engine run``, with the flags of Ascend's msame. Main thread."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

import engine
from engine.cli.describe import print_description, serialize_graph_info
from engine.cli.devices import resolve_device
from engine.cli.loading import load_model
from engine.cli.samples import DirectorySamples, Sample, check_path_count, split_paths
from engine.cli.shapes import add_shape_options, apply_shape_flags
from engine.cli.synthetic_shapes import choose_minimal_shapes
from engine.cli.terminal import json_option, print_error, print_json, print_line, show_progress

_MAX_LISTED_ERRORS = 1000
_MAX_QUEUED_BYTES = 2**33


def _make_boolean_option(flag: str, help_text: str) -> Callable[[Any], Callable[..., None]]:
    return click.option(flag, type=bool, default=False, metavar="true|false", help=help_text)


@click.command()
@click.argument("model_argument", required=False, type=click.Path(), metavar="MODEL")
@click.option(
    "--model",
    "model_option",
    type=click.Path(),
    metavar="FILE",
    help="The model, in place of MODEL.",
)
@click.option(
    "--input",
    "inputs",
    metavar="PATHS",
    help="One for each model input, with commas between them: .bin, .npy, .npz or .pb files, "
    "or directories whose files pair by name. Or ONNX test_data_set_<n> directories. "
    "Default: zeros.",
)
@click.option(
    "--output",
    "output_directory",
    required=True,
    type=click.Path(file_okay=False),
    metavar="DIRECTORY",
    help="Results go to a new timestamped subdirectory.",
)
@click.option(
    "--outfmt",
    "output_format",
    type=click.Choice(["BIN", "TXT", "NPY"], case_sensitive=False),
    default="BIN",
    metavar="BIN|TXT|NPY",
    help="The format of the results. Default: BIN.",
)
@click.option(
    "--loop",
    "repeat_count",
    type=click.IntRange(1),
    default=1,
    metavar="N",
    help="Run each input N times, and write its outputs once.",
)
@click.option("--device", default="0", metavar="DEVICE", help="An index or a name. Default: 0.")
@_make_boolean_option("--debug", "Print the model's description.")
@_make_boolean_option("--dump", "Write every node's outputs to <output>/dump.")
@_make_boolean_option("--profiler", "Write onnxruntime's profile to <output>/profiler.")
@add_shape_options
@click.option("--outputSize", expose_value=False, metavar="SIZES", help="Accepted; not needed.")
@json_option
def run(
    model_argument: str | None,
    model_option: str | None,
    inputs: str | None,
    output_directory: str,
    output_format: str,
    repeat_count: int,
    device: str,
    debug: bool,
    dump: bool,
    profiler: bool,
    as_json: bool,
    **shape_flags: Any,
) -> None:
    """Run a model on files, or on directories of files, with msame's flags."""
    model = model_option if model_argument is None else model_argument
    if model is None or None not in (model_argument, model_option):
        raise click.UsageError("give the model once, as MODEL or as --model")
    paths = split_paths(inputs)
    from engine.cli.pipeline import Pipeline
    from engine.cli.reading import InputReader
    from engine.cli.writing import OutputWriter

    errors = _ErrorReport()
    with contextlib.ExitStack() as stack:
        session = engine.Session(device=resolve_device(device), max_queued_bytes=_MAX_QUEUED_BYTES)
        stack.enter_context(session)
        profile_directory = os.path.join(output_directory, "profiler") if profiler else None
        info = load_model(session, model, profile_directory)
        if debug and not as_json:
            print_description(info)
        specs = apply_shape_flags(info, shape_flags)
        samples = _find_samples(paths, info.inputs.names, Path(model).stem, errors)
        reader = InputReader(info, specs)
        zeros = {} if paths else info.zeros(choose_minimal_shapes(info, specs))
        dump_handle = session.enable_dump(os.path.join(output_directory, "dump")) if dump else None
        writer = stack.enter_context(
            contextlib.closing(OutputWriter(output_directory, info.outputs, output_format))
        )

        start_time = time.perf_counter()
        with show_progress("Running", len(samples) * repeat_count) as advance_progress:
            pipeline = Pipeline(
                session,
                lambda sample: reader.read_feed(sample.paths) if paths else zeros,
                writer,
                errors.add,
                advance_progress,
            )
            if repeat_count > 1:
                pipeline.run_repeatedly(samples, repeat_count)
            else:
                pipeline.run_pipelined(samples)
        seconds = time.perf_counter() - start_time
    if dump_handle is not None and dump_handle.error:
        errors.add(os.path.join(output_directory, "dump"), dump_handle.error)

    summary = {
        "output": writer.directory if writer.file_count else None,
        "files": writer.file_count,
        "succeeded": pipeline.success_count,
        "failed": errors.count,
        "errors": errors.entries,
        "runs": pipeline.run_count,
        "seconds": seconds,
        "timing": pipeline.summarize_timing(),
    }
    if as_json:
        print_json(summary | ({"model": serialize_graph_info(info)} if debug else {}))
    else:
        _print_summary(summary)
    if errors.count:
        raise SystemExit(1)


class _ErrorReport:
    def __init__(self) -> None:
        self.count = 0
        self.entries: list[dict[str, str]] = []

    def add(self, path: str, reason: str) -> None:
        print_error(f"{path}: {reason}")
        self.count += 1
        if self.count <= _MAX_LISTED_ERRORS:
            self.entries.append({"file": path, "error": reason})


def _find_samples(
    paths: Sequence[str], input_names: Sequence[str], default_label: str, errors: _ErrorReport
) -> DirectorySamples | list[Sample]:
    from engine.cli.onnx_test_data import find_test_data_samples

    if samples := find_test_data_samples(paths, input_names):
        return samples
    check_path_count(paths, input_names)
    if paths and os.path.isdir(paths[0]):
        return DirectorySamples(paths, errors.add)
    return [Sample(default_label, paths)]


def _print_summary(summary: dict[str, Any]) -> None:
    if summary["output"]:
        print_line(f"Wrote {summary['files']} file(s) to {summary['output']}")
    print_line(
        "{succeeded} done, {failed} failed; {runs} run(s) in {seconds:.3f} s".format(**summary)
    )
    if not summary["runs"]:
        return
    first, mean, median, p99 = (
        "n/a" if value is None else f"{value:.4f} ms" for value in summary["timing"].values()
    )
    print_line(f"First run: {first}")
    if summary["runs"] > 1:  # scripts parse this line of msame's output
        print_line(f"Inference average time without first time: {mean}")
    print_line(f"Later runs: mean {mean}, median {median}, p99 {p99}")
