import gzip
import io
import os
import re
import subprocess
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import structlog
from structlog.testing import LogCapture

from engine.errors import InvalidArgumentError
from engine.events import printer as printer_module
from engine.events.formatting import format_line
from engine.events.printer import Printer
from engine.state.tensor_bytes import DTYPES

SCALAR_TENSORS = {"x": np.array(1)}
SCALAR_LINE = "x: Tensor(shape=[], dtype=int64, value=1)\n"


class Sink:
    """Records each write, after calling ``before_write``."""

    def __init__(self, before_write=lambda: None):
        self.before_write = before_write
        self.writes = []

    def write(self, text):
        self.before_write()
        self.writes.append(text)


class BlockingSink(Sink):
    def __init__(self):
        self.entered, self.unblocked = threading.Event(), threading.Event()
        super().__init__(lambda: (self.entered.set(), self.unblocked.wait(30)))


def join_print_threads(initial_threads):
    for thread in set(threading.enumerate()) - initial_threads:
        if thread.name == "engine-print":
            thread.join(10)
            assert not thread.is_alive()


def make_capturing_logger():
    capture = LogCapture()
    return structlog.wrap_logger(structlog.ReturnLogger(), processors=[capture]), capture.entries


@pytest.fixture
def captured_log():
    return make_capturing_logger()


@pytest.fixture
def start_printer(captured_log):
    printers, initial_threads = [], set(threading.enumerate())

    def start_printer(sink):
        printers.append(Printer(sink, captured_log[0]))
        printers[-1].start()
        return printers[-1]

    yield start_printer
    for printer in printers:
        printer.close()
    join_print_threads(initial_threads)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (np.float32([[0.1, 2], [3, 4]]), "[2, 2], dtype=float32, value=[[0.1, 2.0], [3.0, 4.0]]"),
        (np.array([np.nan, -np.inf, 1e300]), "[3], dtype=float64, value=[nan, -inf, 1e+300]"),
        (np.array(2**64 - 1), "[], dtype=uint64, value=18446744073709551615"),
        (np.array([True]), "[1], dtype=bool, value=[True]"),
        (np.complex64([0.1 - 2j]), "[1], dtype=complex64, value=[(0.1-2j)]"),
        (np.array([1.5], ml_dtypes.bfloat16), "[1], dtype=bfloat16, value=[1.5]"),
        (np.array([-8], ml_dtypes.int4), "[1], dtype=int4, value=[-8]"),
        (np.empty((10**9, 0), np.int8), "[1000000000, 0], dtype=int8, value=[]"),
        (np.arange(1000), "[1000], dtype=int64, value=[0, 1, 2, ..., 997, 998, 999]"),
        (np.array("héllo 世界", object), "[], dtype=string, value='héllo 世界'"),
        (np.array([b"ab"]), "[1], dtype=string, value=['ab']"),
        (
            np.array(["\n\x1b\0\u202e\ud800"], object),
            r"[1], dtype=string, value=['\n\x1b\x00\u202e\ud800']",
        ),
    ],
)
def test_tensor_text(value, text):
    with np.printoptions(legacy="1.13", precision=1, threshold=1, formatter={"all": lambda x: "?"}):
        assert format_line("x", value) == f"x: Tensor(shape={text})"


def test_other_values_and_control_characters_in_names():
    assert format_line("a\n\x1b", None) == r"a\n\x1b: None"
    assert format_line("s", [np.array(1), {"cat": 0.5}]) == (
        "s: Sequence(length=2, value=[Tensor(shape=[], dtype=int64, value=1),"
        " Map(length=1, value={'cat': 0.5})])"
    )


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_prints(name):
    line = format_line("x", np.ones(1, DTYPES[name]))
    assert re.fullmatch(rf".*dtype={name}, value=\[(-?1|1\.0|True|\(1\+0j\))\]\)", line)


@pytest.mark.parametrize(
    "value",
    [
        np.broadcast_to(0.5, (2,) * 40),
        np.broadcast_to(0.5, (10**4,) * 4),
        np.array("x" * 10**6, object),
        [np.zeros(1000)] * 1000,
        dict.fromkeys(range(1000), 0.5),
    ],
)
def test_large_values_are_abbreviated(value):
    line = format_line("x", value)
    assert "..." in line
    assert len(line) < 3000


def test_burst_is_written_in_order_with_one_write_per_bundle(start_printer):
    printer = start_printer(sink := Sink())
    for step in range(10_000):
        printer.offer("g", step, {"step": step, "again": step})
    printer.flush()
    assert sink.writes == [f"step: {step}\nagain: {step}\n" for step in range(10_000)]


def test_default_sink_is_stdout_at_the_time_of_writing(start_printer, monkeypatch):
    printer = start_printer(None)
    for stdout in io.StringIO(), None, io.StringIO():
        monkeypatch.setattr(sys, "stdout", stdout)
        printer.offer("g", 0, SCALAR_TENSORS)
        printer.flush()
        assert stdout is None or stdout.getvalue() == SCALAR_LINE


def test_structlog_sink_gets_one_event_for_a_bundle(start_printer):
    logger, entries = make_capturing_logger()
    printer = start_printer(logger)
    printer.offer("g", 3, {"a": 1, "b": "%s"})
    printer.close()
    assert entries == [{"event": "a: 1\nb: '%s'", "graph": "g", "step": 3, "log_level": "info"}]


def test_file_sink_is_flushed_and_left_open(start_printer, tmp_path):
    with open(tmp_path / "out", "w", encoding="ascii") as file:
        printer = start_printer(file)
        printer.offer("g", 0, {"é": 1})
        printer.flush()
        assert (tmp_path / "out").read_text() == "\\xe9: 1\n"
        printer.close()
        assert not file.closed


@pytest.mark.parametrize("kind", ["plain", "non-blocking", "utf-16-le", "gzip"])
def test_pipe_receives_all_output_after_earlier_writes(start_printer, kind):
    read_fd, write_fd = os.pipe()
    os.set_blocking(write_fd, kind != "non-blocking")
    encoding = kind if kind == "utf-16-le" else "utf-8"
    with open(read_fd, "rb") as reader, ThreadPoolExecutor() as pool:
        received = pool.submit(reader.read)
        with open(write_fd, "wb") as pipe:
            buffer = gzip.open(pipe, "wb") if kind == "gzip" else pipe  # noqa: SIM115
            with io.TextIOWrapper(buffer, encoding) as file:
                file.write("first\n")
                printer = start_printer(file)
                for step in range(3000):
                    printer.offer("g", step, SCALAR_TENSORS)
                printer.close()
        data = gzip.decompress(received.result()) if kind == "gzip" else received.result()
    assert data.decode(encoding) == "first\n" + SCALAR_LINE * 3000


def test_invalid_sinks_are_rejected(captured_log):
    closed = io.StringIO()
    closed.close()
    with open(__file__) as read_only:
        for sink in "out.txt", Path("out.txt"), 1, io.BytesIO(), closed, read_only:
            with pytest.raises(InvalidArgumentError, match="print_to must be"):
                Printer(sink, captured_log[0])


def test_only_start_starts_a_thread_and_close_ends_it(captured_log):
    initial_threads = set(threading.enumerate())
    printer = Printer(sink := Sink(), captured_log[0])
    printer.flush()
    assert set(threading.enumerate()) <= initial_threads
    printer.start()
    printer.start()
    assert len(set(threading.enumerate()) - initial_threads) == 1
    printer.offer("g", 0, SCALAR_TENSORS)
    printer.close()
    printer.close()
    printer.start()
    printer.offer("g", 1, SCALAR_TENSORS)
    printer.flush()
    assert set(threading.enumerate()) <= initial_threads
    assert sink.writes == [SCALAR_LINE]


@pytest.mark.parametrize(
    ("value", "kept_count"),
    [
        (np.array(1), 50),
        (np.broadcast_to(0, 2**21), 4),
        (np.broadcast_to(0, 2**40), 1),
        (np.array(["x" * 2**22] * 4, object), 4),
        ([np.broadcast_to(0, 2**20)] * 2, 4),
    ],
    ids=["count", "bytes", "huge", "strings", "sequence"],
)
def test_bundles_over_a_limit_are_dropped_and_counted(
    start_printer, monkeypatch, value, kept_count
):
    monkeypatch.setattr(printer_module, "MAX_BUNDLES", 50)
    printer = start_printer(sink := BlockingSink())
    printer.offer("g", 0, {"x": value})
    assert sink.entered.wait(10)
    for step in range(1, 200):
        printer.offer("g", step, {"x": value})
    sink.unblocked.set()
    printer.flush()
    printer.offer("g", 200, SCALAR_TENSORS)
    printer.flush()
    notice = f"[dropped {200 - kept_count} print bundles: the sink is too slow]\n"
    assert sink.writes == [format_line("x", value) + "\n"] * kept_count + [notice, SCALAR_LINE]


def test_idle_printer_holds_no_tensor(start_printer):
    printer = start_printer(Sink())
    freed = threading.Event()
    tensor = np.zeros(3)
    weakref.finalize(tensor, freed.set)
    printer.offer("g", 0, {"x": tensor})
    del tensor
    assert any(freed.wait(0.01) for _ in range(1000))  # with no GIL, this thread frees it


def test_unformattable_item_is_logged_and_skipped(start_printer, captured_log):
    printer = start_printer(sink := Sink())
    cycle = []
    cycle.append(cycle)
    printer.offer("g", 0, {"bad": object(), "cycle": cycle, **SCALAR_TENSORS})
    printer.flush()
    assert sink.writes == [SCALAR_LINE]
    assert [entry["tensor"] for entry in captured_log[1]] == ["bad", "cycle"]


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_sink_errors_are_rate_limited_omit_values_and_are_recoverable(
    start_printer, captured_log, error
):
    def raise_error():
        raise error("secret")

    printer = start_printer(sink := Sink(raise_error))
    for step in range(500):
        printer.offer("g", step, {"x": "secret"})
    printer.flush()
    assert [entry["failures"] for entry in captured_log[1]] == [1, 10, 100]
    assert "secret" not in repr(captured_log[1])
    sink.before_write = lambda: None
    printer.offer("g", 500, SCALAR_TENSORS)
    printer.flush()
    assert sink.writes == [SCALAR_LINE]


@pytest.mark.parametrize("timeout", [None, 0, 0.01])
def test_blocked_sink_hangs_neither_flush_nor_close(start_printer, monkeypatch, timeout):
    monkeypatch.setattr(printer_module, "STALL_SECONDS", 0.05 if timeout is None else 60)
    initial_threads = set(threading.enumerate())
    printer = start_printer(sink := BlockingSink())
    for step in range(1000):
        printer.offer("g", step, SCALAR_TENSORS)
    assert sink.entered.wait(10)
    if timeout is None:
        printer.flush()
    printer.close(timeout)
    printer.close()
    assert sink.writes == []
    sink.unblocked.set()
    join_print_threads(initial_threads)
    assert sink.writes == [SCALAR_LINE]


def test_flush_waits_for_a_slow_sink_that_makes_progress(start_printer, monkeypatch):
    monkeypatch.setattr(printer_module, "STALL_SECONDS", 0.3)
    printer = start_printer(sink := Sink(lambda: time.sleep(0.01)))
    for step in range(70):
        printer.offer("g", step, SCALAR_TENSORS)
    printer.flush()
    assert len(sink.writes) == 70


def test_sink_may_flush_and_close_the_printer(start_printer, captured_log, monkeypatch):
    monkeypatch.setattr(printer_module, "STALL_SECONDS", 60)
    initial_threads = set(threading.enumerate())
    printer = start_printer(sink := Sink(lambda: (printer.flush(), printer.close())))
    printer.offer("g", 0, SCALAR_TENSORS)
    join_print_threads(initial_threads)
    assert (sink.writes, captured_log[1]) == ([SCALAR_LINE], [])


def test_interpreter_exits_with_stdout_blocked():
    script = """
import atexit, select, sys, time
import structlog
from engine.events.printer import Printer
printer = Printer(None, structlog.get_logger())
printer.start()
atexit.register(printer.close, 0.05)
for step in range(10_000):
    printer.offer("g", step, {"x": "x" * 400})
while select.select([], [sys.stdout], [], 0)[1]:
    time.sleep(0.01)
"""
    buffered = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[2],
        env=buffered,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as child:
        try:
            assert child.wait(30) == 0
        finally:
            child.kill()
        assert child.stderr.read() == b""
