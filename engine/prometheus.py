"""A Prometheus collector for a session's statistics. Needs the ``prometheus`` extra."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, get_args

try:
    from prometheus_client.core import (
        CounterMetricFamily,
        GaugeMetricFamily,
        HistogramMetricFamily,
        Metric,
    )
    from prometheus_client.registry import Collector
except ImportError as error:
    raise ImportError("engine.prometheus needs onnx-engine's 'prometheus' extra") from error

from engine.api.session import Session
from engine.errors import SessionClosedError
from engine.graphs.status import GraphState, GraphStatus, Health

_GAUGES = {
    "workers": "Worker threads.",
    "pending_jobs": "Jobs that count against max_queued_jobs.",
    "pending_bytes": "Bytes that count against max_queued_bytes.",
    "streams": "Open streams.",
    "variable_bytes": "Bytes in variables, those of streams included.",
}
_SUMMARIES = {
    "queue_seconds": "Queue time of recent jobs, in seconds.",
    "run_seconds": "Run time of recent jobs, in seconds.",
}
_OUTCOMES = ("succeeded", "failed", "cancelled", "expired", "rejected")
_QUANTILES = {"p50": "0.5", "p90": "0.9", "p99": "0.99"}
_BATCH_BOUNDS = [2**power for power in range(11)]


class SessionCollector(Collector):
    """Register one for each session: ``REGISTRY.register(SessionCollector(session))``.

    It reads ``stats()`` when scraped, so it costs jobs nothing. Two in one registry need
    different prefixes.
    """

    def __init__(self, session: Session, prefix: str = "onnx_engine") -> None:
        self._session = weakref.ref(session)
        self._prefix = prefix

    def describe(self) -> Iterator[Metric]:
        """Yield the metric families without reading the session, for the registry's name index."""
        yield from self._build_health_metrics(Health(False, False))
        yield from self._build_status_metrics({})
        yield from self._build_metrics(dict.fromkeys(_GAUGES) | {"graphs": {}})

    def collect(self) -> Iterator[Metric]:
        if (session := self._session()) is not None:
            yield from self._build_health_metrics(session.get_health())
            with contextlib.suppress(SessionClosedError):
                yield from self._build_status_metrics(session.list_graphs())
                yield from self._build_metrics(session.stats())

    def _build_health_metrics(self, health: Health) -> Iterator[Metric]:
        for key, value in ("live", health.live), ("ready", health.ready):
            documentation = f"1 if the session is {key}."
            yield GaugeMetricFamily(f"{self._prefix}_{key}", documentation, value=int(value))

    def _build_status_metrics(self, statuses: Mapping[str, GraphStatus]) -> Iterator[Metric]:
        states = GaugeMetricFamily(
            f"{self._prefix}_graph_state", "1 for a graph's load state.", labels=["graph", "state"]
        )
        sizes = GaugeMetricFamily(
            f"{self._prefix}_resident_bytes",
            "Bytes that count against max_model_bytes.",
            labels=["graph"],
        )
        for name, status in statuses.items():
            sizes.add_metric([name], status.resident_bytes)
            for state in get_args(GraphState.__value__):
                states.add_metric([name, state], int(state == status.state))
        yield from (states, sizes)

    def _build_metrics(self, stats: Mapping[str, Any]) -> Iterator[Metric]:
        prefix, graphs = self._prefix, stats["graphs"]
        for key, documentation in _GAUGES.items():
            yield GaugeMetricFamily(f"{prefix}_{key}", documentation, value=stats[key])
        for key in "queued", "running":
            gauge = GaugeMetricFamily(f"{prefix}_{key}_jobs", f"Jobs {key}.", labels=["graph"])
            for name, graph in graphs.items():
                gauge.add_metric([name], graph[key])
            yield gauge
        yield _build_job_counter(f"{prefix}_jobs", graphs)
        yield _build_solo_job_counter(f"{prefix}_solo_jobs", graphs)
        yield _build_batch_size_histogram(f"{prefix}_batch_size", graphs)
        for key, documentation in _SUMMARIES.items():
            # `SummaryMetricFamily.add_metric` takes no quantiles.
            summary = Metric(f"{prefix}_{key}", documentation, "summary")
            for name, graph in graphs.items():
                for percentile, quantile in _QUANTILES.items():
                    labels = {"graph": name, "quantile": quantile}
                    summary.add_sample(summary.name, labels, graph[key][percentile])
            yield summary


def _build_job_counter(metric_name: str, graphs: Mapping[str, Any]) -> Metric:
    counter = CounterMetricFamily(metric_name, "Jobs by outcome.", labels=["graph", "outcome"])
    for name, graph in graphs.items():
        for outcome in _OUTCOMES:
            counter.add_metric([name, outcome], graph[outcome])
    return counter


def _build_solo_job_counter(metric_name: str, graphs: Mapping[str, Any]) -> Metric:
    documentation = "Jobs that ran alone, by reason."
    counter = CounterMetricFamily(metric_name, documentation, labels=["graph", "reason"])
    for name, graph in graphs.items():
        for reason, count in graph["solo_jobs"].items():
            counter.add_metric([name, reason], count)
    return counter


def _build_batch_size_histogram(metric_name: str, graphs: Mapping[str, Any]) -> Metric:
    histogram = HistogramMetricFamily(metric_name, "Jobs in a run.", labels=["graph"])
    for name, graph in graphs.items():
        run_counts = graph["batch_sizes"].items()
        buckets = [
            (str(bound), sum(count for size, count in run_counts if size <= bound))
            for bound in _BATCH_BOUNDS
        ]
        job_count = sum(size * count for size, count in run_counts)
        histogram.add_metric([name], [*buckets, ("+Inf", graph["runs"])], job_count)
    return histogram
