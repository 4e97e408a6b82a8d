"""Results as Markdown tables and as JSON."""

import json
from dataclasses import asdict
from pathlib import Path

from tests.benchmarks.harness import ENGINE, PREVIOUS, CellResult, Config
from tests.benchmarks.machine import describe_machine
from tests.benchmarks.matrix import INTERFACES, OPEN_LOOP, Cell
from tests.benchmarks.workloads import MODELS


def _format_row(*values: object) -> str:
    return "| " + " | ".join(map(str, values)) + " |"


def _format_header(*names: str) -> str:
    return _format_row(*names) + "\n" + _format_row(*["---"] * len(names))


def format_cell_header(has_previous: bool) -> str:
    previous_columns = ["Previous, jobs/s", "Previous ratio", "Engine over previous"]
    return _format_header(
        "Model", "Interface and callers", "Check",
        "Engine, jobs/s", "p50, ms", "p99, ms",
        "Best baseline", "Baseline, jobs/s", "p50, ms", "p99, ms",
        "Ratio", "Target",
        *(previous_columns if has_previous else []),
    )  # fmt: skip


def format_cell_row(result: CellResult) -> str:
    """Return one row of the table that `format_cell_header` starts."""

    def format_metrics(name: str) -> list[str]:
        metrics = result.runners[name].metrics
        return [f"{metrics.jobs_per_second:,.0f}", f"{metrics.p50_ms:.3f}", f"{metrics.p99_ms:.3f}"]

    cell, baseline, target = result.cell, result.best_baseline, result.cell.target_ratio
    values = [
        cell.model,
        cell.label,
        "exact" if result.is_exact else "approximate",
        *format_metrics(ENGINE),
        baseline,
        *format_metrics(baseline),
        f"{result.ratio:.2f}x",
        f"{target:g}x, {'met' if result.ratio >= target else 'missed'}" if target else "",
    ]
    if PREVIOUS in result.runners:
        values += [
            format_metrics(PREVIOUS)[0],
            f"{result.compute_ratio(PREVIOUS, baseline):.2f}x",
            f"{result.compute_ratio(ENGINE, PREVIOUS):.2f}x",
        ]
    return _format_row(*values)


def format_summary(results: list[CellResult]) -> str:
    """Return a table with one row of ratios for each model."""
    order = list(INTERFACES)
    cells = sorted(
        (result.cell for result in results),
        key=lambda cell: (order.index(cell.interface), cell.caller_count),
    )
    columns = list(dict.fromkeys(map(_get_summary_column, cells)))
    lines = [_format_header("Model", *columns, "Upper bound, jobs/s", "Engine's peak, of that")]
    for model in dict.fromkeys(result.cell.model for result in results):
        model_results = [result for result in results if result.cell.model == model]
        ratios = {_get_summary_column(r.cell): f"{r.ratio:.2f}x" for r in model_results}
        upper_bound = model_results[0].upper_bound.jobs_per_second
        peak = max(result.runners[ENGINE].metrics.jobs_per_second for result in model_results)
        values = [ratios.get(column, "") for column in columns]
        lines.append(
            _format_row(model, *values, f"{upper_bound:,.0f}", f"{peak / upper_bound:.0%}")
        )
    return "\n".join(lines)


def format_notes(results: list[CellResult]) -> str:
    """Return the definition of a ratio, and the reason for each skipped baseline."""
    notes = dict.fromkeys(
        f"- Skipped {baseline} on {result.cell.model}: {_truncate_reason(reason)}"
        for result in results
        for baseline, reason in result.skip_reasons.items()
    )
    definition = (
        "A ratio is throughput over the best baseline's; "
        f"for {OPEN_LOOP}, the baseline's p99 over the engine's."
    )
    return "\n".join([definition, *notes])


def _get_summary_column(cell: Cell) -> str:
    """Label every model's `max_caller_count` as "max", so that they share a column."""
    if cell.caller_count == MODELS[cell.model].max_caller_count:
        return cell.label.replace(str(cell.caller_count), "max")
    return cell.label


def _truncate_reason(reason: str) -> str:
    return reason if len(reason) <= 200 else f"{reason[:40]} ... {reason[-155:]}"


def write_json(path: Path, results: list[CellResult], config: Config) -> None:
    """Save every trial, round and setting, with a description of the machine."""
    document = {
        "machine": describe_machine(),
        "config": asdict(config),
        "cells": [
            asdict(result)
            | {
                "medians": {
                    name: asdict(runner.metrics) for name, runner in result.runners.items()
                },
                "best_baseline": result.best_baseline,
                "ratio": result.ratio,
            }
            for result in results
        ],
    }
    path.write_text(json.dumps(document, indent=1) + "\n")
