"""``onnx-engine describe``. Main thread."""

from typing import Any

import click

import engine
from engine.cli.loading import load_model
from engine.cli.terminal import json_option, print_json, print_line, print_table

_SPEC_ROLES = {"inputs": "input", "optional_inputs": "optional input", "outputs": "output"}


@click.command()
@click.argument("model", type=click.Path())
@json_option
def describe(model: str, as_json: bool) -> None:
    """Show a model's inputs and outputs, and whether and why it batches."""
    with engine.Session(workers=1) as session:
        info = load_model(session, model)
    if as_json:
        print_json(serialize_graph_info(info))
    else:
        print_description(info)


def serialize_graph_info(info: engine.GraphInfo) -> dict[str, Any]:
    batching = info.batching
    return {
        **{group: list(map(_serialize_spec, getattr(info, group))) for group in _SPEC_ROLES},
        "batching": {
            "enabled": batching.enabled,
            "mode": batching.mode,
            "reason": batching.reason,
            "batched_fraction": batching.batched_fraction,
            "unbatched_nodes": list(batching.unbatched_nodes),
            "axes": dict(batching.axes),
        },
        "metadata": dict(info.metadata),
    }


def print_description(info: engine.GraphInfo) -> None:
    rows = [
        (role, index, spec.name, spec, "?" if spec.nbytes is None else spec.nbytes)
        for group, role in _SPEC_ROLES.items()
        for index, spec in enumerate(getattr(info, group))
    ]
    print_table(["", "#", "Name", "Type", "Bytes"], rows)
    print_line(f"Batching: {'yes' if info.batching.enabled else 'no'}; {info.batching.reason}")
    for key, value in info.metadata.items():
        if value:
            print_line(f"{key}: {value}")


def _serialize_spec(spec: engine.TensorSpec) -> dict[str, Any]:
    return {
        "name": spec.name,
        "dtype": "string" if spec.dtype.hasobject else spec.dtype.name,
        "shape": spec.shape,
        "containers": spec.containers,
        "nbytes": spec.nbytes,
    }
