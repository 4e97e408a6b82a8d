"""Running a graph on synthetic inputs, so that its memory and caches are ready for jobs."""

import logging
import math
from typing import Any

from engine.errors import InvalidArgumentError
from engine.graphs.graph import Graph
from engine.graphs.info import Shapes
from engine.graphs.services import Services
from engine.tensors.spec import Array, Shape


def list_warm_up_shapes(
    services: Services, graph: Graph, shapes: Shapes | None
) -> list[dict[str, Shape]]:
    """``shapes``, or else every gear. Raises unless a job could have each."""
    info, subject = graph.describe(), f"graph {graph.name!r}"
    max_bytes = services.scheduler.max_bytes
    shape_sets = [info.shapes(each) for each in (not shapes and info.gear_shapes) or [shapes]]
    for each in shape_sets:
        graph.gears.check_shapes(subject, each)
        nbytes = sum(math.prod(each[spec.name]) * spec.dtype.itemsize for spec in info.inputs)
        if nbytes > max_bytes:
            raise InvalidArgumentError(
                f"{subject}: inputs of the shapes {each} have {nbytes:,} bytes, "
                f"and max_queued_bytes is {max_bytes:,}"
            )
    return shape_sets


def warm_up_graph(services: Services, graph: Graph, shapes: Shapes) -> None:
    """Commits nothing."""
    # Not zeros: an integer division by zero would fail the run.
    feed = _get_variable_inputs(services, graph) | graph.describe().ones(shapes)
    try:
        graph.executor.warm_up(feed)
    except Exception as error:  # ones need not be valid input, so this is no failure
        fields: dict[str, Any] = {"graph": graph.name, "error": type(error).__name__}
        services.scheduler.log.post(logging.INFO, "made-up inputs cannot warm the graph", **fields)


def get_variable_shapes(services: Services, graph: Graph) -> dict[str, Shape]:
    return {name: value.shape for name, value in _get_variable_inputs(services, graph).items()}


def _get_variable_inputs(services: Services, graph: Graph) -> dict[str, Array]:
    """The value that each of the graph's variable inputs has now, if any."""
    variables = services.store.variables
    values: dict[str, Array] = {}
    with services.scheduler.transaction:
        for binding in graph.bindings:
            current = variables.get_resource(binding.name).value
            for value in current, binding.initial, variables.initials.get(binding.name):
                if value is not None:
                    values.setdefault(binding.spec.name, value)
    return values
