"""``SessionCollector`` follows Prometheus's conventions."""

import shutil
import subprocess

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.openmetrics import exposition, parser

import engine
from engine.prometheus import SessionCollector
from tests.support import DOUBLE


@pytest.fixture
def registry():
    with engine.Session(workers=1) as session:
        registry = CollectorRegistry()
        registry.register(SessionCollector(session))
        session.add_graph("double", DOUBLE)
        session.add_graph("idle", DOUBLE)
        session.run_graph("double", {"x": [1.0]})
        yield registry


def test_only_summaries_have_a_quantile_label(registry):
    text = exposition.generate_latest(registry).decode()
    assert {
        family.name: family.type
        for family in parser.text_string_to_metric_families(text)
        if any("quantile" in sample.labels for sample in family.samples)
    } == {"onnx_engine_queue_seconds": "summary", "onnx_engine_run_seconds": "summary"}


def test_every_sample_can_be_selected_by_name(registry):
    names = {sample.name for family in registry.collect() for sample in family.samples}
    assert len(names) == 18
    for name in names:
        (family,) = registry.restricted_registry([name]).collect()
        assert {sample.name for sample in family.samples} == {name}


def test_health_and_load_states_are_exported():
    registry = CollectorRegistry()
    with engine.Session(workers=1) as session:
        registry.register(SessionCollector(session))
        session.add_graph("used", DOUBLE, lazy=True)
        session.add_graph("unused", DOUBLE, lazy=True)
        session.run_graph("used", {"x": [1.0]})

        def get_value(name, **labels):
            return registry.get_sample_value(f"onnx_engine_{name}", labels)

        assert get_value("live") == get_value("ready") == 1
        assert get_value("graph_state", graph="used", state="ready") == 1
        assert get_value("graph_state", graph="unused", state="ready") == 0
        assert get_value("graph_state", graph="unused", state="unloaded") == 1
        assert get_value("resident_bytes", graph="used") > 0
        assert get_value("resident_bytes", graph="unused") == 0
        assert get_value("solo_jobs_total", graph="used", reason="empty_queue") == 1
    assert get_value("live") == get_value("ready") == 0


def test_collectors_in_one_registry_need_distinct_prefixes(registry):
    with engine.Session(workers=2) as session:
        with pytest.raises(ValueError, match="Duplicated timeseries"):
            registry.register(SessionCollector(session))
        registry.register(SessionCollector(session, prefix="other"))
        assert registry.get_sample_value("other_workers") == 2


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_the_metrics(registry):
    command = ["promtool", "check", "metrics"]
    process = subprocess.run(command, input=generate_latest(registry), capture_output=True)
    assert (process.returncode, process.stdout + process.stderr) == (0, b"")
