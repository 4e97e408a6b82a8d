"""Plots p99 latency against throughput for each caller count, with one subplot per model."""

import math
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from tests.benchmarks.harness import ENGINE, CellResult
from tests.benchmarks.matrix import INTERFACES

_MAX_COLUMN_COUNT = 4


def save_plot(path: Path, results: list[CellResult]) -> None:
    """Plot the asyncio and stream cells. A hollow marker is a short trial, not a median."""
    results_by_model: dict[str, list[CellResult]] = {}
    for result in results:
        if result.cell.interface in ("asyncio", "streams"):
            results_by_model.setdefault(result.cell.model, []).append(result)
    column_count = max(1, min(_MAX_COLUMN_COUNT, len(results_by_model)))
    row_count = math.ceil(len(results_by_model) / column_count)
    figure = Figure(figsize=(max(7, 3.4 * column_count), 2.8 * row_count + 1), layout="constrained")
    legend = {}
    for index, (model, model_results) in enumerate(results_by_model.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index, xscale="log", yscale="log")
        legend |= _plot_model(
            axes, model, sorted(model_results, key=lambda result: result.cell.caller_count)
        )
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("jobs per second (right is better)")
    figure.supylabel("p99 latency, ms (lower is better)")
    figure.savefig(path, dpi=110)


def _plot_model(axes, model: str, results: list[CellResult]) -> dict:
    lines = {}
    for index, name in enumerate([ENGINE, *INTERFACES["asyncio"].baselines]):
        runner_results = [result.runners[name] for result in results if name in result.runners]
        if not runner_results:
            continue
        color, width = ("black", 2.2) if name == ENGINE else (f"C{index - 1}", 1)
        x = [runner.metrics.jobs_per_second for runner in runner_results]
        y = [runner.metrics.p99_ms for runner in runner_results]
        (lines[name],) = axes.plot(x, y, color=color, linewidth=width)
        face_colors = [color if runner.rounds else "white" for runner in runner_results]
        axes.scatter(x, y, s=20, facecolors=face_colors, edgecolors=color, zorder=3)
    caller_counts = ", ".join(str(result.cell.caller_count) for result in results)
    axes.set_title(f"{model}: {caller_counts} callers", fontsize=10)
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axes.yaxis.set_major_formatter("{x:g}")
    for axis in axes.xaxis, axes.yaxis:
        axis.set_minor_formatter(NullFormatter())
    axes.tick_params(labelsize=8)
    axes.grid(alpha=0.3)
    return lines
