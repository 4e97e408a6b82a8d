"""A signal handler that raises, or calls the engine, at any point of a public call."""

import pytest

from tests.support import TIMEOUT_SECONDS, run_python

CALLS = (
    "run_graph",
    "run_graph_async",
    "stream_step",
    "drop_stream",
    "variables",
    "cancel",
    "stats",
    "flush",
    "map",
)
HANDLERS = "KeyboardInterrupt", "Exception", "EngineError", "reentrant"


@pytest.mark.parametrize("handler", HANDLERS)
def test_session_survives_a_handler_at_signal_check_points_and_under_real_signals(handler):
    source = "import sys; from tests.scheduling.interrupt_harness import main; main(*sys.argv[1:])"
    trials = [f"{mode}:{call}" for mode in ("random", "sweep") for call in CALLS]
    process = run_python(source, handler, *trials, "sweep:close", timeout=3 * TIMEOUT_SECONDS)
    assert (process.returncode, process.stderr) == (0, ""), process.stderr
