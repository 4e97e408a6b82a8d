"""Small models, the reference runner, and ways to block a worker, for every test to use."""

import contextlib
import functools
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort
import psutil
from onnx import ModelProto, parser

TIMEOUT_SECONDS = 30
"""Seconds after which something that should have happened is called a failure."""

ROOT = Path(__file__).parent.parent


def parse_model(text, imports='"": 21'):
    """A model from ONNX's text syntax."""
    return parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> {text}")


DOUBLE = parse_model("double (float[N] x) => (float[N] y) { y = Add(x, x) }")
RUNNING_SUM = parse_model("""
    running_sum (float[N] x, float[N] total) => (float[N] y, float[N] next) {
        next = Add(x, total)
        y = Identity(next)
    }""")
LOOKUP = parse_model("""
    lookup (int64[N] index) => (float[N] y) <float[4] table = {10, 11, 12, 13}> {
        y = Gather(table, index)
    }""")
COUNT = parse_model("""
    count (int64 n) => (float y) <float zero = {0}, float one = {1}, bool go = {1}> {
        y = Loop(n, go, zero) <body = body (int64 i, bool c, float a) => (bool d, float b) {
            d = Identity(c)
            b = Add(a, one)
        }>
    }""")
"""Counts to ``n``. With ``n=ENDLESS`` it runs until it is terminated."""
ENDLESS = 2**60


def f32(*values):
    return np.array(values, np.float32)


def make_reference_runner(source):
    """Plain onnxruntime, as a function from inputs to outputs by name."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    source = source.SerializeToString() if isinstance(source, ModelProto) else source
    session = ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


def wait_until(condition):
    """Wait for something that has no event of its own."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, (
            f"the condition was still false after {TIMEOUT_SECONDS} s"
        )
        time.sleep(0.002)


@contextlib.contextmanager
def occupy_workers(session):
    """Occupy every worker, so that the jobs submitted inside wait, and are then taken together."""
    session.add_graph("busy", COUNT, replace=True)
    workers = session.stats()["workers"]
    jobs = [session.run_graph_async("busy", {"n": ENDLESS}) for _ in range(workers)]
    try:
        wait_until(lambda: session.stats()["graphs"]["busy"]["running"] == workers)
        yield
    finally:
        for job in jobs:
            job.cancel()


@contextlib.contextmanager
def intercept_runs(session, name, interceptor):
    """Have ``interceptor(run, names, feed, run_options)`` make each onnxruntime call of a graph.

    It is the one place where tests reach into the engine.
    """
    executor = session._graphs[name].executor
    executor._may_add_threads = False  # a further onnxruntime session would not be intercepted
    executor._pool.max_replica_count = 0
    ort_session = executor._pool.sessions.base
    run = ort_session.run
    ort_session.run = functools.partial(interceptor, run)
    try:
        yield
    finally:
        ort_session.run = run


class Pause:
    """Stops a graph's real runs just before onnxruntime, until ``resume`` is set."""

    def __init__(self, session, name):
        self.reached, self.resume = threading.Event(), threading.Event()
        self.feeds = []
        self._interception = intercept_runs(session, name, self._pause_run)

    def __enter__(self):
        self._interception.__enter__()
        return self

    def __exit__(self, *exc_info):
        self._interception.__exit__(None, None, None)
        self.resume.set()

    def _pause_run(self, run, names, feed, run_options):
        self.feeds.append(feed)
        self.reached.set()
        assert self.resume.wait(TIMEOUT_SECONDS)
        return run(names, feed, run_options)


def run_python(source, *arguments, timeout=TIMEOUT_SECONDS, **options):
    """Run a script in a fresh interpreter that can import ``tests``."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=timeout, check=False, **options
    )


def measure_data_pss():
    """This process's PSS without its code, whose share changes as other processes start and end."""
    mappings = psutil.Process().memory_maps(grouped=False)
    code_paths = {mapping.path for mapping in mappings if "x" in mapping.perms} - {"[anon]"}
    return sum(mapping.pss for mapping in mappings if mapping.path not in code_paths)
