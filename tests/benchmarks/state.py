"""The cost of state and events: `python -m tests.benchmarks.state [--rounds 5] [--seconds 1]`.

The variants of each comparison are interleaved, and a ratio is the median over the rounds.
"""

import argparse
import asyncio
import io
import statistics
import threading
import time
import tracemalloc

import numpy as np

import engine
from tests import zoo

CALLER_COUNT = 256


def compare_rates(title, unit, variants, round_count):
    """Each function in ``variants`` returns a rate, which is compared with the first one's."""
    rates = [[measure() for measure in variants.values()] for _ in range(round_count + 1)][1:]
    print(title)
    for index, name in enumerate(variants):
        rate = statistics.median(row[index] for row in rates)
        ratios = [row[index] / row[0] for row in rates]
        spread = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"  {name:<30}{rate:>12,.1f} {unit}  {spread if index else ''}")


def measure_idle_streams(stream_count=5000):
    state = np.zeros((2, 1, 128), np.float32)
    inputs = {"input": np.zeros((1, 576), np.float32), "sr": 16000}
    print("An idle Silero VAD stream, excluding its state")
    for idle_timeout in None, 3600:
        with engine.Session() as session:
            variables = {"state": engine.Variable("stateN", state)}
            session.add_graph("vad", zoo.silero(), variables=variables, batching=False)
            session.open_stream().run_graph("vad", inputs)
            tracemalloc.start()
            streams = [session.open_stream(idle_timeout=idle_timeout) for _ in range(stream_count)]
            for stream in streams:
                stream.run_graph("vad", inputs)
            stream_bytes = tracemalloc.get_traced_memory()[0] / stream_count - state.nbytes
            tracemalloc.stop()
        print(f"  {f'idle_timeout={idle_timeout}':<30}{stream_bytes:>12,.0f} bytes")


class BlockedSink(io.StringIO):
    def __init__(self):
        super().__init__()
        self.unblocked = threading.Event()

    def write(self, text):
        self.unblocked.wait()


async def measure_throughput(seconds, **event_options):
    inputs, sink = {"x": np.ones((1, 32), np.float32)}, BlockedSink()

    async def run_caller(deadline):
        job_count = 0
        while time.perf_counter() < deadline:
            await session.run_graph_async("mlp", inputs)
            job_count += 1
        return job_count

    async with engine.Session(print_to=sink) as session:
        await session.add_graph_async("mlp", zoo.tiny_mlp(), **event_options)
        if "summaries" in event_options:
            session.register_callback("summary", lambda graph, tensors: None)
        for duration in seconds / 4, seconds:  # the first pass warms up
            start_time = time.perf_counter()
            job_count = sum(
                await asyncio.gather(
                    *(run_caller(start_time + duration) for _ in range(CALLER_COUNT))
                )
            )
            rate = job_count / (time.perf_counter() - start_time)
        sink.unblocked.set()
    return rate


def measure_events(round_count, seconds):
    variants = {
        "no events": lambda: asyncio.run(measure_throughput(seconds)),
        "one summary, empty callback": lambda: asyncio.run(
            measure_throughput(seconds, summaries=["hidden1"])
        ),
        "one print, blocked sink": lambda: asyncio.run(
            measure_throughput(seconds, prints=["hidden1"])
        ),
    }
    compare_rates(f"Tiny MLP, {CALLER_COUNT} callers", "jobs/s", variants, round_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1, help="of each throughput measurement")
    parser.add_argument("--only", choices=["streams", "events"])
    options = parser.parse_args()
    if options.only in (None, "streams"):
        measure_idle_streams()
    if options.only in (None, "events"):
        measure_events(options.rounds, options.seconds)


if __name__ == "__main__":
    main()
