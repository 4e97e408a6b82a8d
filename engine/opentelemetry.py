"""OpenTelemetry spans for a session's jobs. Needs the ``opentelemetry`` extra."""

import time
from collections.abc import Callable
from typing import Any

try:
    from opentelemetry import trace
except ImportError as error:
    raise ImportError("engine.opentelemetry needs onnx-engine's 'opentelemetry' extra") from error

from engine.api.session import Session
from engine.scheduling.job import Job


def instrument(
    session: Session, tracer_provider: trace.TracerProvider | None = None
) -> Callable[[], None]:
    """Record a span for each job, as a child of the span that was current at its submission.

    Returns a function that stops recording. Spans hold no tensor values, and so no error messages.
    """
    tracer = trace.get_tracer("engine", tracer_provider=tracer_provider)

    def record_span(job: Job[Any]) -> None:
        assert job.timing is not None
        submit_time, start_time, end_time = job.timing
        clock_offset = time.time() - time.perf_counter()
        error = job.exception()
        attributes: dict[str, Any] = {
            "engine.graph": job.graph,
            "engine.job": job.id,
            "engine.step": job.step,
            "engine.queue_seconds": (end_time if start_time is None else start_time) - submit_time,
            "error.type": error and type(error).__name__,
        }
        span = tracer.start_span(
            job.kind if job.graph is None else f"{job.kind} {job.graph}",
            attributes={key: value for key, value in attributes.items() if value is not None},
            start_time=int((submit_time + clock_offset) * 1e9),
        )
        if error is not None and not job.cancelled():
            span.set_status(trace.StatusCode.ERROR)
        span.end(int((end_time + clock_offset) * 1e9))

    return session.observe(record_span)
