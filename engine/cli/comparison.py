"""Benchmarks the engine against ``asyncio.to_thread``, and verifies its outputs. Main thread."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from time import perf_counter
from typing import Any

import numpy as np

import engine
from engine.cli.baseline import Tensors, create_baseline_runner
from engine.cli.terminal import (
    CommandError,
    format_shapes,
    print_json,
    print_line,
    print_table,
    show_progress,
)
from engine.tensors.compare import is_bit_equal

_BASELINE_THREAD_COUNTS = 1, 0
"""The faster is reported. The first, single-threaded, also computes the expected outputs."""
_WARM_UP_FRACTION = 0.25
"""Of the measurement's duration."""

type Call = Callable[[Tensors], Awaitable[Any]]


def compare_with_baseline(
    session: engine.Session,
    model: str | bytes,
    feeds: Sequence[Tensors],
    concurrencies: Sequence[int],
    seconds: float,
) -> dict[str, Any]:
    """Measure the session's graph ``"model"``, then the baseline, at each concurrency."""
    baselines = [create_baseline_runner(model, count) for count in _BASELINE_THREAD_COUNTS]
    expected = list(map(baselines[0], feeds))
    is_deterministic = is_bit_equal(baselines[0](feeds[0]), expected[0])
    calls: list[Call] = [functools.partial(session.run_graph_async, "model")]
    to_thread: Any = asyncio.to_thread
    calls += [functools.partial(to_thread, baseline) for baseline in baselines]
    rows, outputs_match = [], True
    with show_progress("Measuring", len(concurrencies) * len(calls)) as advance_progress:
        for caller_count in concurrencies:
            measurements = []
            for call in calls:
                measurement, outputs = asyncio.run(
                    _measure_calls(call, feeds, caller_count, seconds)
                )
                measurements.append(measurement)
                if call is calls[0]:
                    outputs_match &= all(
                        is_bit_equal([*actual.values()], expected[i])
                        for i, actual in outputs.items()
                    )
                advance_progress()
            engine_measurement = measurements[0]
            baseline = max(measurements[1:], key=lambda row: row["jobs_per_second"])
            speedup = engine_measurement["jobs_per_second"] / baseline["jobs_per_second"]
            rows.append(
                {
                    "callers": caller_count,
                    "engine": engine_measurement,
                    "to_thread": baseline,
                    "speedup": speedup,
                }
            )
    batching = session.describe("model").batching
    return {
        "shapes": {name: _get_shape(value) for name, value in feeds[0].items()},
        "results": rows,
        "answers_match": outputs_match if is_deterministic else None,
        "batching": {"enabled": batching.enabled, "reason": batching.reason},
    }


def print_report(report: dict[str, Any], as_json: bool) -> None:
    """Print ``report``, then raise `CommandError` if the engine's outputs differed."""
    (print_json if as_json else _print_text_report)(report)
    if report["answers_match"] is False:
        raise CommandError(
            "the engine's outputs are not bit-identical to onnxruntime's on one thread"
        )


def _get_shape(value: Any) -> tuple[int, ...]:
    """Return the shape of a tensor, or of the tensor in a generated sequence. A map has none."""
    return _get_shape(value[0]) if isinstance(value, list) else np.shape(value)


def _print_text_report(report: dict[str, Any]) -> None:
    print_line(f"Input shapes: {format_shapes(report['shapes'])}")
    print_table(
        ["Callers", "Through", "Throughput (jobs/s)", "p50 (ms)", "p99 (ms)", "Speed-up"],
        [
            (
                row["callers"],
                label,
                f"{row[side]['jobs_per_second']:,.1f}",
                f"{row[side]['p50_ms']:.3f}",
                f"{row[side]['p99_ms']:.3f}",
                f"{row['speedup']:.2f}x" if side == "engine" else "",
            )
            for row in report["results"]
            for side, label in [("engine", "engine"), ("to_thread", "asyncio.to_thread")]
        ],
    )
    print_line(f"Batching: {report['batching']['reason']}")
    verification_messages = {
        True: "match plain onnxruntime's on one thread, bit for bit",
        False: "DIFFER from plain onnxruntime's on one thread",
        None: "not checked, as the model is nondeterministic",
    }
    print_line(f"Answers: {verification_messages[report['answers_match']]}")


async def _measure_calls(
    call: Call, feeds: Sequence[Tensors], caller_count: int, seconds: float
) -> tuple[dict[str, float], dict[int, Any]]:
    """Return throughput and latency, and the last output for each index of ``feeds``."""
    latencies: list[float] = []
    outputs = {}

    async def run_caller(feed_index: int, deadline: float) -> None:
        now = perf_counter()
        while True:
            feed_index = (feed_index + 1) % len(feeds)
            call_start = now
            outputs[feed_index] = await call(feeds[feed_index])
            now = perf_counter()
            latencies.append(now - call_start)
            if now >= deadline:
                return

    for duration in seconds * _WARM_UP_FRACTION, seconds:
        latencies.clear()
        start_time = perf_counter()
        await asyncio.gather(
            *(run_caller(feed_index, start_time + duration) for feed_index in range(caller_count))
        )
    jobs_per_second = len(latencies) / (perf_counter() - start_time)
    p50, p99 = (np.percentile(latencies, [50, 99]) * 1000).tolist()
    return {"jobs_per_second": jobs_per_second, "p50_ms": p50, "p99_ms": p99}, outputs
