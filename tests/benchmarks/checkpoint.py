"""Time `Session.save_state(path)` against writing and syncing the same bytes.

    python tests/benchmarks/checkpoint.py [--megabytes 500] [--rounds 7] [--directory DIR]

Also reports the save's peak extra memory, and the longest stall of a concurrent event loop.
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import numpy as np

import engine

HEARTBEAT_SECONDS = 0.001


def write_bytes(array, path):
    with open(path, "wb") as file:
        file.write(array)
        file.flush()
        os.fsync(file.fileno())


def time_save(save, path):
    start_time = time.perf_counter()
    save(path)
    elapsed = time.perf_counter() - start_time
    path.unlink()
    return elapsed


async def measure_max_stall(submit):
    max_stall, last_time = 0.0, time.perf_counter()
    job = submit()
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS)
        now = time.perf_counter()
        max_stall, last_time = max(max_stall, now - last_time - HEARTBEAT_SECONDS), now
        if job.done():
            await job
            return max_stall


def measure_checkpoints(session, array, path, round_count):
    times = [
        (
            time_save(lambda path: write_bytes(array, path), path),
            time_save(session.save_state, path),
        )
        for _ in range(round_count + 1)
    ][1:]  # The first round warms the page cache.
    baseline_time, engine_time = (
        statistics.median(column) * 1e3 for column in zip(*times, strict=True)
    )
    ratios = sorted(engine_time / baseline_time for baseline_time, engine_time in times)
    print(f"write and fsync:   {baseline_time:.0f} ms")
    print(f"save_state(path):  {engine_time:.0f} ms")
    print(f"ratio:             {statistics.median(ratios):.2f} ({ratios[0]:.2f}-{ratios[-1]:.2f})")

    tracemalloc.start()  # numpy reports its buffers to it.
    session.save_state(path)
    print(f"peak extra memory: {tracemalloc.get_traced_memory()[1] / 1e6:.1f} MB")
    tracemalloc.stop()

    for label, submit in {
        "save to a file": lambda: session.save_state_async(path),
        "save to bytes": session.save_state_async,
        "restore": lambda: session.restore_state_async(path),
    }.items():
        print(f"max loop stall:    {asyncio.run(measure_max_stall(submit)) * 1e3:.1f} ms ({label})")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--directory", help="on the disk to measure (default: the temporary one)")
    options = parser.parse_args()
    array = np.random.default_rng(0).random(options.megabytes * 250_000, np.float32)
    with (
        tempfile.TemporaryDirectory(dir=options.directory) as directory,
        engine.Session() as session,
    ):
        session.set_variable("weights", array)
        measure_checkpoints(session, array, Path(directory, "state.safetensors"), options.rounds)


if __name__ == "__main__":
    main()
