"""Statistics, Prometheus, OpenTelemetry and the log."""

import json
import logging
import threading
import time

import numpy as np
import pytest
import structlog
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import engine
from tests.scheduling.helpers import get_graph_stats, get_scalar, submit_double, submit_failing
from tests.support import DOUBLE, RUNNING_SUM, TIMEOUT_SECONDS, occupy_workers, run_python


def test_stats_count_every_outcome(make_loaded_session):
    session = make_loaded_session(max_queued_jobs=22)
    with occupy_workers(session):
        jobs = [session.run_graph_async("lookup", {"index": [1]}) for _ in range(20)]
        session.run_graph_async("lookup", {"index": [1]}, timeout=0)
        jobs[0].cancel()
        submit_failing(session), submit_failing(session)
        with pytest.raises(engine.QueueFullError):
            submit_failing(session)
        assert get_graph_stats(session, "lookup")["queued"] == 21
    session.flush()
    stats = get_graph_stats(session, "lookup")
    expected = {"succeeded": 19, "failed": 2, "cancelled": 1, "expired": 1, "rejected": 1}
    assert stats == stats | expected | {"queued": 0, "running": 0}
    assert sum(size * runs for size, runs in stats["batch_sizes"].items()) == 21
    assert max(stats["batch_sizes"]) > 1
    for times in stats["queue_seconds"], stats["run_seconds"]:
        assert 0 < times["p50"] <= times["p90"] <= times["p99"] < TIMEOUT_SECONDS
    assert json.dumps(session.stats())


def test_prometheus_reads_the_stats(session):
    name, registry = 'a "graph"\nwith\\an odd name', CollectorRegistry()
    registry.register(engine.prometheus.SessionCollector(session))
    session.add_graph(name, DOUBLE)
    for _ in range(3):
        session.run_graph(name, {"x": [1.0]})
    samples = {
        (sample.name, sample.labels.get("outcome")): sample.value
        for family in text_string_to_metric_families(generate_latest(registry).decode())
        for sample in family.samples
        if sample.labels.get("graph", name) == name
    }
    assert samples["onnx_engine_jobs_total", "succeeded"] == 3
    assert samples["onnx_engine_batch_size_sum", None] == 3
    assert samples["onnx_engine_workers", None] == 1
    assert samples["onnx_engine_run_seconds", None] > 0
    session.close()
    samples = {s.name: s.value for family in registry.collect() for s in family.samples}
    assert samples == {"onnx_engine_live": 0, "onnx_engine_ready": 0}


def test_spans_are_children_of_the_callers(session, run_async):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    total = engine.Variable(update="next", initial=np.zeros(1, np.float32))
    session.add_graph("sum", RUNNING_SUM, variables={"total": total}, ops={"add": {"total": "y"}})
    end = engine.opentelemetry.instrument(session, provider)

    async def main():
        with provider.get_tracer("test").start_as_current_span("request"):
            await submit_double(session)
            submit_failing(session).exception()
            await session.run_op_async("sum", "add", {"x": [1.0]})
            await session.restore_state_async(await session.save_state_async())

    run_async(main)
    end()
    submit_double(session)
    session.flush()
    spans = {span.name: span for span in exporter.get_finished_spans()}
    assert len(spans) == len(exporter.get_finished_spans())
    request = spans.pop("request")
    names = "run_graph double", "run_graph lookup", "run_op sum", "save_state", "restore_state"
    assert spans.keys() == {*names, "build"}
    assert all(span.parent.span_id == request.context.span_id for span in spans.values())
    assert all(span.start_time < span.end_time for span in spans.values())
    failed = spans["run_graph lookup"]
    assert failed.status.status_code == StatusCode.ERROR
    assert failed.attributes["error.type"] == "ExecutionError"
    assert "987654" not in failed.to_json()


def test_the_callers_context_reaches_the_log_and_the_callback(session, caplog):
    recorded = []
    with structlog.contextvars.bound_contextvars(request="r\n1", name="taken by logging"):
        job = submit_failing(
            session, lambda job: recorded.append(structlog.contextvars.get_contextvars())
        )
    session.flush()
    (record,) = caplog.records
    assert (record.name, record.request, record.graph) == ("engine", "r\n1", "lookup")
    assert (record.job, record.session) == (job.id, session._core.number)
    assert "\n" not in record.getMessage()
    assert recorded[0]["request"] == "r\n1"


def test_the_log_holds_no_tensor_values(session, caplog):
    def raise_chained_error(job):
        raise RuntimeError("no result") from job.exception()

    caplog.set_level(logging.DEBUG, "engine")
    job = submit_failing(session, lambda job: job.result())
    submit_failing(session, raise_chained_error)
    session.flush()
    assert "987654" in str(job.exception())
    assert caplog.text.count("callback raised") == 2
    assert "987654" not in caplog.text


def test_repeated_failures_are_rate_limited(session, caplog, monkeypatch):
    for _ in range(500):
        submit_failing(session, lambda job: 1 / 0)
    session.flush()
    assert len(caplog.records) == 20
    monkeypatch.setattr(time, "monotonic", lambda get_time=time.monotonic: get_time() + 60)
    submit_failing(session)
    session.flush()
    assert caplog.records[-1].suppressed == 490


def test_blocked_or_raising_log_filter_blocks_no_job(session):
    release, logger = threading.Event(), logging.getLogger("engine")

    def raise_in_filter(record):
        if record.getMessage().startswith("job failed"):
            release.wait(TIMEOUT_SECONDS)
        raise OSError

    logger.addFilter(raise_in_filter)
    try:
        callback_jobs = threading.Event()
        submit_failing(session, lambda job: 1 / 0).exception(TIMEOUT_SECONDS)
        assert get_scalar(submit_double(session, 1, lambda job: callback_jobs.set())) == 2
        assert callback_jobs.wait(TIMEOUT_SECONDS)
        release.set()
        assert session.flush_async().result(TIMEOUT_SECONDS) is None
    finally:
        release.set()
        logger.removeFilter(raise_in_filter)


def test_observe_registrations_of_one_function_end_separately(session):
    observed = []
    end_first, end_second = session.observe(observed.append), session.observe(observed.append)
    first = submit_double(session)
    end_first()
    end_first()
    second = submit_double(session)
    end_second()
    submit_double(session)
    session.flush()
    assert observed == [first, first, second]
    with pytest.raises(engine.InvalidArgumentError, match="fn must be callable"):
        session.observe(None)


def test_unconfigured_logging_prints_only_errors():
    process = run_python("""
        import sys, engine
        from tests.scheduling.helpers import submit_failing
        from tests.support import LOOKUP
        with engine.Session() as session:
            session.add_graph("lookup", LOOKUP)
            submit_failing(session).exception()
            session.run_graph_async("lookup", {"index": [0]}, timeout=0).exception()
            session.flush()
            print("marker", file=sys.stderr, flush=True)
            submit_failing(session, lambda job: 1 / 0)
    """)
    assert process.stderr.startswith("marker\ncallback raised")
    assert "job failed" not in process.stderr


def test_jobs_settle_when_no_thread_can_start(session, caplog, monkeypatch, tmp_path):
    def fail_to_start(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", fail_to_start)
        error = submit_failing(session).exception(TIMEOUT_SECONDS)
        assert isinstance(error, engine.ExecutionError)
        with occupy_workers(session):
            for call in session.flush_async, lambda: session.enable_dump(tmp_path):
                with pytest.raises(RuntimeError, match="can't start"):
                    call()
        assert get_scalar(submit_double(session)) == 2
    job = submit_failing(session)
    session.flush()
    assert [record.job for record in caplog.records] == [job.id]
