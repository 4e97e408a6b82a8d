"""``onnx-engine bench``. Main thread."""

from typing import Any

import click

import engine
from engine.cli.loading import load_model
from engine.cli.samples import split_paths
from engine.cli.shapes import Shape, add_shape_options, apply_shape_flags, parse_sizes
from engine.cli.terminal import json_option


def _parse_concurrency(text: str) -> Shape:
    if not all(0 < count <= 10_000 for count in parse_sizes(text)):
        raise ValueError(f"expected 1 to 10000 callers, got {text!r}")
    return parse_sizes(text)


def _parse_seconds(text: str) -> float:
    if not 0 < float(text) <= 3600:
        raise ValueError(f"expected more than 0 and at most 3600, got {text}")
    return float(text)


seconds_option = click.option(
    "--seconds",
    type=_parse_seconds,
    default="0.75",
    show_default=True,
    metavar="S",
    help="The duration of each measurement.",
)


@click.command()
@click.argument("model", type=click.Path())
@click.option(
    "--concurrency",
    type=_parse_concurrency,
    default="1,8,64",
    show_default=True,
    metavar="N,N,...",
    help="The numbers of concurrent callers.",
)
@seconds_option
@click.option(
    "--input",
    "inputs",
    metavar="FILES",
    help="A file for each model input, as for run, or ONNX test data sets. Default: random values.",
)
@add_shape_options
@json_option
def bench(
    model: str,
    concurrency: Shape,
    seconds: float,
    inputs: str | None,
    as_json: bool,
    **shape_flags: Any,
) -> None:
    """Compare a model's throughput and latency with asyncio.to_thread."""
    paths = split_paths(inputs)
    from engine.cli.bench_inputs import generate_feeds, read_feeds
    from engine.cli.comparison import compare_with_baseline, print_report

    with engine.Session(max_queued_bytes=2**40) as session:
        info = load_model(session, model)
        specs = apply_shape_flags(info, shape_flags)
        feeds = read_feeds(session, specs, paths) if paths else generate_feeds(session, specs)
        report = compare_with_baseline(session, model, feeds, concurrency, seconds)
    print_report(report, as_json)
