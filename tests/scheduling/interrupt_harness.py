"""Runs a signal handler inside public calls, and checks the session afterwards.

Usage: ``python -m tests.scheduling.interrupt_harness HANDLER [MODE:CALL ...]``. Mode ``sweep``
runs the handler at the points where Python could, one per trial. Mode ``random`` sends real signals
while other threads submit. It has its own process, since a fault leaves a lock held.

A sweep takes a seeded sample of the points. Set ``ENGINE_TEST_ALL_INTERRUPTS=1`` to take them all.
"""

import contextlib
import faulthandler
import os
import random
import signal
import sys
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import engine
from tests.support import DOUBLE, RUNNING_SUM, TIMEOUT_SECONDS, f32

ENGINE_DIRECTORY = str(Path(engine.__file__).parent)
INPUTS = {"x": f32(1)}
SKIPPED_FUNCTIONS = "GraphMetrics.compute_stats", "_compute_percentiles"
"""Long loops over a private copy of the metrics."""
EVENTS = sys.monitoring.events
SIGNAL_CHECK_EVENTS = EVENTS.PY_START | EVENTS.CALL | EVENTS.JUMP
TOOL_ID = sys.monitoring.DEBUGGER_ID
IS_EXHAUSTIVE = os.environ.get("ENGINE_TEST_ALL_INTERRUPTS") == "1"
MAX_STRIDE = 1 if IS_EXHAUSTIVE else 9
SIGNALS_PER_CALL = 25 if IS_EXHAUSTIVE else 8


class HandlerError(Exception):
    pass


class Harness:
    def __init__(self, handler_name):
        self.handler_name = handler_name
        self.pool = ThreadPoolExecutor(1)
        self.open_session()

    def open_session(self):
        self.session = session = engine.Session(workers=2)
        session.add_graph("double", DOUBLE)
        session.add_graph("sum", RUNNING_SUM, variables={"total": engine.Variable("next", f32(0))})
        self.stream = session.open_stream()
        self.jobs, self.callback_jobs, self.idle_streams = [], [], [session.open_stream()]
        for _ in range(5):  # the main thread runs only what has been measured
            session.run_graph("double", INPUTS)
            self.stream.run_graph("sum", INPUTS)

    def run_handler(self, *_):
        self.has_fired = True
        self.handler_stack = traceback.StackSummary.extract(
            traceback.walk_stack(sys._getframe(1)), limit=6, lookup_lines=False
        )
        match self.handler_name:
            case "KeyboardInterrupt":
                raise KeyboardInterrupt
            case "Exception":
                raise HandlerError
            case "EngineError":
                raise engine.DeadlockError("raised by the handler")
            case "reentrant":
                with contextlib.suppress(engine.SessionClosedError):
                    self.submit_witness(priority=1)
                    self.session.run_graph_async("double", INPUTS).cancel()
                    self.session.stats()
                    with contextlib.suppress(engine.DeadlockError):
                        assert self.session.run_graph("double", INPUTS)["y"] == 2

    def submit_witness(self, **options):
        """A job that must succeed and fire its callback once, whatever is interrupted."""
        callback = self.callback_jobs.append
        self.jobs.append(self.session.run_graph_async("double", INPUTS, callback, **options))

    def call_run_graph(self):
        assert self.session.run_graph("double", INPUTS)["y"] == 2

    def call_run_graph_async(self):
        job = self.session.run_graph_async("double", INPUTS, id, timeout=TIMEOUT_SECONDS)
        assert job.result()["y"] == 2

    def call_map(self):
        results = self.session.map("double", ({"x": f32(i)} for i in range(4)))
        with contextlib.closing(results):
            assert [next(results)["y"] for _ in range(3)] == [0, 2, 4]
            # An Exception raised while `map` reads its source follows the earlier results.
            if self.handler_name in ("Exception", "EngineError"):
                assert len(list(results)) == 1

    def call_stream_step(self):
        self.stream.run_graph("sum", INPUTS)

    def call_cancel(self):
        jobs = [self.session.run_graph_async("sum", INPUTS) for _ in range(2)]
        jobs[0].cancel()
        jobs[1].result()

    def call_drop_stream(self):
        if self.idle_streams:
            self.idle_streams.pop().run_graph("double", INPUTS)
        self.session.stats()

    def call_variables(self):
        self.session.set_variable("v", f32(1))
        self.session.get_variable("v")

    def call_stats(self):
        self.session.stats()

    def call_flush(self):
        self.session.flush()

    def call_close(self):
        self.session.close()

    def check_session(self):
        """Runs on another thread, which a leaked lock would block."""
        session = self.session
        if not session.closed:
            self.submit_witness()
            self.idle_streams = [session.open_stream()]
            total = self.stream.get_variable("total")
            assert self.stream.run_graph("sum", INPUTS)["y"] == total + 1
            session.flush()
            stats = session.stats()
            assert (stats["pending_jobs"], stats["pending_bytes"]) == (0, 0), stats
            for graph in stats["graphs"].values():
                assert (graph["queued"], graph["running"], graph["failed"]) == (0, 0, 0), graph
            step_count = total + 1 + session.get_variable("total")
            assert stats["graphs"]["sum"]["succeeded"] == step_count, stats
            assert all(job.result(0)["y"] == 2 for job in self.jobs)
        else:
            session.close()
            assert all(job.done() for job in self.jobs)
        assert Counter(self.callback_jobs) == Counter(self.jobs)
        self.jobs.clear()
        self.callback_jobs.clear()

    def run_trial(self, call, arm, disarm):
        """Whether the handler ran."""
        self.has_fired = has_raised = False
        discarded_errors = []  # Python discards an exception that is raised in a finalizer
        sys.unraisablehook = lambda event: discarded_errors.append(event.exc_type)
        try:
            try:
                arm()
                call()
            finally:
                disarm()
        except KeyboardInterrupt, HandlerError:
            has_raised = True
        except engine.DeadlockError as error:
            has_raised = "raised by the handler" in str(error)
        assert set(discarded_errors) <= {KeyboardInterrupt, HandlerError, engine.DeadlockError}
        has_raised = has_raised or bool(discarded_errors)
        assert has_raised == (self.has_fired and self.handler_name != "reentrant")
        return self.has_fired

    def verify_session(self):
        self.pool.submit(self.check_session).result(TIMEOUT_SECONDS / 3)
        if self.session.closed:
            self.open_session()

    def run_sweep(self, call):
        main_thread_id, remaining_count = threading.get_ident(), -1

        def on_event(code, *_):
            nonlocal remaining_count
            is_target = code.co_filename.startswith(ENGINE_DIRECTORY) and not (
                code.co_qualname.startswith(SKIPPED_FUNCTIONS)
            )
            if is_target and threading.get_ident() == main_thread_id:
                remaining_count -= 1
                if remaining_count == 0:
                    self.run_handler()

        def on_jump(code, source_offset, target_offset):
            if target_offset < source_offset:
                on_event(code)

        sys.monitoring.register_callback(TOOL_ID, EVENTS.PY_START, on_event)
        sys.monitoring.register_callback(TOOL_ID, EVENTS.C_RETURN, on_event)
        sys.monitoring.register_callback(TOOL_ID, EVENTS.JUMP, on_jump)

        def set_countdown(count):
            nonlocal remaining_count
            remaining_count = count
            sys.monitoring.set_events(TOOL_ID, SIGNAL_CHECK_EVENTS if count > 0 else 0)

        rng, index = random.Random(f"{self.handler_name} {call.__name__}"), 0
        while True:
            index += rng.randint(1, MAX_STRIDE)
            if call == self.call_close:
                self.submit_witness()
            has_fired = self.run_trial(
                call, lambda index=index: set_countdown(index), lambda: set_countdown(-1)
            )
            self.verify_session()
            if not has_fired:
                assert index > 5
                return

    def run_random(self, call):
        rng, is_stopped = random.Random(0), threading.Event()
        signal.signal(signal.SIGALRM, self.run_handler)

        def submit_until_stopped():
            while not is_stopped.is_set():
                self.submit_witness()
                assert self.session.run_graph("double", INPUTS)["y"] == 2

        def call_until_fired():
            while not self.has_fired:
                call()

        with ThreadPoolExecutor(2) as pool:
            futures = [pool.submit(submit_until_stopped) for _ in range(2)]
            try:
                for _ in range(SIGNALS_PER_CALL):
                    self.run_trial(
                        call_until_fired,
                        lambda: signal.setitimer(signal.ITIMER_REAL, rng.uniform(2e-5, 1e-3)),
                        lambda: signal.setitimer(signal.ITIMER_REAL, 0),
                    )
            finally:
                is_stopped.set()
            for future in futures:
                future.result(TIMEOUT_SECONDS / 3)
        self.verify_session()


def main(handler_name, *trials):
    sys.monitoring.use_tool_id(TOOL_ID, "interrupts")
    sys.setswitchinterval(1e-4)
    harness = Harness(handler_name)
    for trial in trials:
        mode, name = trial.split(":")
        faulthandler.dump_traceback_later(TIMEOUT_SECONDS, exit=True)
        try:
            getattr(harness, f"run_{mode}")(getattr(harness, f"call_{name}"))
            print(trial, flush=True)
        except BaseException:
            traceback.print_exc()
            print(f"{trial} was interrupted at:", file=sys.stderr)
            print(*harness.handler_stack.format(), sep="", file=sys.stderr, flush=True)
            os._exit(1)
    harness.session.close()


if __name__ == "__main__":
    main(*sys.argv[1:])
