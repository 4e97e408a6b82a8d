"""Measure the engine against baselines, and print the results as Markdown.

Each baseline gets the best settings that a short sweep finds; the engine keeps its defaults. The
fastest baselines and the engine are then interleaved for several rounds, and the median of the
per-round ratios is reported. After every measurement, the latest result of each distinct job is
compared with that of single-threaded onnxruntime: bit for bit for the engine, unless the workload
sets `pad` or `tolerance`, and approximately for the baselines and for `--against`.
"""

import argparse
from pathlib import Path

import engine
from tests.benchmarks import harness, machine, matrix, report
from tests.benchmarks.checkout import import_engine
from tests.benchmarks.workloads import MODELS


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    add = parser.add_argument
    add("--headline", action="store_true", help="only the cells that have a target")
    add("--against", type=Path, metavar="PATH", help="also measure the engine in this checkout")
    add("--models", nargs="+", choices=MODELS, default=MODELS)
    add("--interfaces", nargs="+", choices=matrix.INTERFACES, default=matrix.INTERFACES)
    add("--callers", nargs="+", type=int, help="default: 1, 8 and each model's max_caller_count")
    add("--seconds", type=float, help="the duration of a round (default 0.15; headline 0.3)")
    add("--rounds", type=int, default=5)
    add("--warm-up", type=float, default=3, help="seconds for each model and engine (default 3)")
    add("--json", type=Path, help="save every metric and setting in this file")
    add("--plot", type=Path, help="plot latency against throughput in this .png or .svg file")
    return parser


def main() -> None:
    parser = _create_parser()
    options = parser.parse_args()
    config = harness.Config(
        round_seconds=options.seconds or (0.3 if options.headline else 0.15),
        round_count=options.rounds,
        warm_up_seconds=options.warm_up,
        measures_upper_bound=not options.headline,
    )
    cells = [
        cell
        for cell in (matrix.HEADLINE if options.headline else matrix.list_cells(options.callers))
        if cell.model in options.models
        and cell.interface in options.interfaces
        and (not options.callers or cell.caller_count in options.callers)
    ]
    if not cells:
        parser.error("no cell matches --models, --interfaces and --callers")
    packages = {harness.ENGINE: engine}
    if options.against:
        try:
            packages[harness.PREVIOUS] = import_engine(options.against)
        except FileNotFoundError as error:
            parser.error(f"--against: {error}")
    if options.plot:
        from tests.benchmarks import plot  # Fails before the measurements if matplotlib is missing.

    results = []
    print(machine.describe_cpu() + "\n")
    print(report.format_cell_header(has_previous=bool(options.against)), flush=True)
    for result in harness.measure_cells(cells, packages, config):
        results.append(result)
        print(report.format_cell_row(result), flush=True)
        if options.json:
            report.write_json(options.json, results, config)
    if not options.headline:
        print("\n" + report.format_summary(results))
    print("\n" + report.format_notes(results))
    if options.plot:
        plot.save_plot(options.plot, results)


if __name__ == "__main__":
    main()
