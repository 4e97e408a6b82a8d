"""Memory, load time and event-loop stalls, against one plain `InferenceSession`. Linux only.

    python -m tests.benchmarks.loading [--model minilm] [--measures start memory] [--rounds 3]

Each measurement runs in fresh processes, and starts after their imports. Memory is the
proportional set size (PSS) above that after the imports, plus the whole size of the temporary
files, for which `TMPDIR` is on a tmpfs. The cache directory is on disk, in `--directory`.
"""

import argparse
import asyncio
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from engine import Session
from tests.benchmarks.machine import describe_cpu
from tests.graphs.models import layers
from tests.zoo import decoders, exported, published

MODELS = {
    "minilm": published.minilm,
    "resnet18": exported.resnet18,
    "silero": published.silero,
    "smollm2": decoders.export_smollm2,
}
CALLER_COUNT = 8
PROCESS_COUNT = 4
HEARTBEAT_SECONDS = 0.001
CATALOG_SIZE, RESIDENT_COUNT, CATALOG_WIDTH = 100, 10, 1024
MEGABYTE = 2**20
SMOLLM2_EMPTY_CACHE = 1, 3, 0, 64


def make_inputs(name, path):
    if name == "minilm":
        return dict.fromkeys(
            ["input_ids", "attention_mask", "token_type_ids"], np.ones((1, 16), np.int64)
        )
    if name == "resnet18":
        (info,) = onnx.load(path).graph.input
        return {info.name: np.ones((1, 3, 224, 224), np.float32)}
    if name == "silero":
        audio, state = np.zeros((1, 576), np.float32), np.zeros((2, 1, 128), np.float32)
        return {"input": audio, "state": state, "sr": np.array(16_000)}
    with Session() as session:
        session.add_graph("g", path, lazy=True)
        info = session.describe("g")
        caches = [spec for spec in info.inputs if spec.name.startswith("past_key_values")]
        return info.ones({spec.name: SMOLLM2_EMPTY_CACHE for spec in caches})


# In a child process


def read_memory(temporary_directory):
    """The bytes of PSS, without the mappings of files in ``temporary_directory``."""
    total_bytes, is_counted = 0, True
    for line in Path("/proc/self/smaps").read_text().splitlines():
        if re.match("[0-9a-f]+-", line):
            is_counted = temporary_directory not in line
        elif is_counted and line.startswith("Pss:"):
            total_bytes += 1024 * int(line.split()[1])
    return total_bytes


def read_temporary_bytes(temporary_directory):
    """Of the named files, and of the deleted ones that this process still maps."""
    files = filter(Path.is_file, Path(temporary_directory).rglob("*"))
    sizes = {file.stat().st_ino: file.stat().st_size for file in files}
    for line in Path("/proc/self/maps").read_text().splitlines():
        if temporary_directory in line:
            addresses, _, _, _, inode = line.split()[:5]
            start, end = (int(address, 16) for address in addresses.split("-"))
            sizes.setdefault(int(inode), end - start)
    return sum(sizes.values())


def load_model(side, path, cache_directory):
    """A function from inputs to outputs."""
    if side == "plain":
        plain_session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
        return lambda inputs: plain_session.run(None, inputs)
    session = Session(cache_directory=cache_directory)
    session.add_graph("g", path)
    return lambda inputs: session.run_graph("g", inputs)


def wait_for_parent():
    """A barrier, since PSS depends on which other processes map the same pages."""
    print("null", flush=True)
    sys.stdin.readline()


def time_start(side, path, inputs_path, cache_directory):
    inputs = dict(np.load(inputs_path))
    start_time = time.perf_counter()
    run = load_model(side, path, cache_directory)
    run(inputs)
    return time.perf_counter() - start_time


def measure_memory(side, path, inputs_path, cache_directory, seconds):
    inputs, directory = dict(np.load(inputs_path)), os.environ["TMPDIR"]
    wait_for_parent()
    base_bytes = read_memory(directory)
    wait_for_parent()
    run = load_model(side, path, cache_directory)
    end_time = time.perf_counter() + seconds

    def run_until_end(_):
        run(inputs)
        while time.perf_counter() < end_time:
            run(inputs)

    with ThreadPoolExecutor(CALLER_COUNT) as executor:
        list(executor.map(run_until_end, range(CALLER_COUNT)))
    wait_for_parent()
    result = read_memory(directory) - base_bytes + read_temporary_bytes(directory)
    wait_for_parent()
    return result


def measure_stall(path, inputs_path, seconds):
    inputs = dict(np.load(inputs_path))

    async def serve(session):
        await session.add_graph_async("g", path)
        end_time = time.perf_counter() + seconds

        async def run_until_end():
            while time.perf_counter() < end_time:
                await session.run_graph_async("g", inputs)

        await asyncio.gather(*(run_until_end() for _ in range(CALLER_COUNT)))

    async def run_heartbeat():
        async with Session() as session:
            task, max_stall = asyncio.create_task(serve(session)), 0
            while not task.done():
                start_time = time.perf_counter()
                await asyncio.sleep(HEARTBEAT_SECONDS)
                max_stall = max(max_stall, time.perf_counter() - start_time - HEARTBEAT_SECONDS)
            task.result()
            return max_stall

    return asyncio.run(run_heartbeat())


def serve_catalog(directory, cache_directory):
    """Queues 20 jobs for every model, twice: when none is compiled, and when all are."""
    paths, temporary_directory = sorted(Path(directory).glob("*.onnx")), os.environ["TMPDIR"]
    inputs = {"x": np.ones((1, CATALOG_WIDTH), np.float32)}
    budget = int((RESIDENT_COUNT + 0.5) * paths[0].stat().st_size)
    base_bytes, rounds = read_memory(temporary_directory), []
    with Session(cache_directory=cache_directory, max_model_bytes=budget) as session:
        for path in paths:
            session.add_graph(path.stem, path, lazy=True)
        for _ in range(2):
            start_time, peak_bytes = time.perf_counter(), 0
            jobs = [session.run_graph_async(p.stem, inputs) for _ in range(20) for p in paths]
            done = session.flush_async()
            while not done.done():
                peak_bytes = max(peak_bytes, read_memory(temporary_directory) - base_bytes)
                with contextlib.suppress(TimeoutError):
                    done.result(0.1)
            rounds.append((peak_bytes, time.perf_counter() - start_time))
            for job in jobs:
                job.result()
    return budget, rounds


CHILD_FUNCTIONS = time_start, measure_memory, measure_stall, serve_catalog


# In the parent


def run_children(function, *arguments, count=1):
    """Each process's result."""
    request = json.dumps([function.__name__, arguments], default=str)
    command = [sys.executable, "-m", "tests.benchmarks.loading", "--child", request]
    with contextlib.ExitStack() as stack:
        processes = []
        for _ in range(count):
            directory = stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen(command, env=os.environ | {"TMPDIR": directory}, **pipes)
            processes.append(stack.enter_context(process))
        while None in (results := [json.loads(each.stdout.readline()) for each in processes]):
            for process in processes:
                process.stdin.write(b"\n")
                process.stdin.flush()
        return results


def print_row(measure, plain_value, engine_value, unit, target):
    cells = [f"{plain_value:,.0f} {unit}", f"{engine_value:,.0f} {unit}"]
    ratio = engine_value / plain_value
    print(f"| {measure} | {' | '.join(cells)} | {ratio:.2f}x | {target} |", flush=True)


def compare_start(model, cache_directory, arguments):
    cases = ("plain", None), ("engine", None), ("engine", cache_directory)
    rounds = [
        [run_children(time_start, side, *model, cache)[0] for side, cache in cases]
        for _ in range(arguments.rounds)
    ]
    plain, cold, warm = (1000 * statistics.median(each) for each in zip(*rounds, strict=True))
    print_row("Load and first result, from the cache", plain, warm, "ms", "at most 0.5x")
    print_row("Load and first result, cold", plain, cold, "ms", "at most 1.2x")


def compare_memory(model, cache_directory, arguments):
    def measure(side, cache, count=1):
        results = run_children(measure_memory, side, *model, cache, arguments.seconds, count=count)
        return sum(results) / MEGABYTE

    plain = measure("plain", None)
    for name, cache in ("tmpfs TMPDIR", None), ("cache on disk", cache_directory):
        print_row(f"PSS under load, {name}", plain, measure("engine", cache), "MB", "at most 1.5x")
    sides = measure("plain", None, PROCESS_COUNT), measure("engine", cache_directory, PROCESS_COUNT)
    print_row(f"PSS of {PROCESS_COUNT} processes on one cache", *sides, "MB", "under 0.5x")


def report_stall(model, cache_directory, arguments):
    (seconds,) = run_children(measure_stall, *model, arguments.seconds)
    print(f"| Longest event-loop stall | | {1000 * seconds:.0f} ms | | at most 50 ms |", flush=True)


def report_catalog(model, cache_directory, arguments):
    (directory := cache_directory.parent / "catalog").mkdir()
    for seed in range(CATALOG_SIZE):
        onnx.save(layers(CATALOG_WIDTH, seed=seed), directory / f"{seed}.onnx")
    ((budget, rounds),) = run_children(serve_catalog, directory, cache_directory)
    subject = f"{CATALOG_SIZE} models on {budget / MEGABYTE:.0f} MB, enough for {RESIDENT_COUNT}"
    for name, (peak_bytes, seconds) in zip(("first loads", "reloads"), rounds, strict=True):
        print(f"| {subject}: {name} | | {peak_bytes / MEGABYTE:.0f} MB peak, {seconds:.1f} s | | |")


MEASURES = {
    "start": compare_start,
    "memory": compare_memory,
    "stall": report_stall,
    "catalog": report_catalog,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=MODELS, default="minilm")
    parser.add_argument("--measures", nargs="+", choices=MEASURES, default=list(MEASURES))
    parser.add_argument("--rounds", type=int, default=3, help="of each load time")
    parser.add_argument("--seconds", type=float, default=3, help="of serving")
    parser.add_argument("--directory", help="on a disk; by default the temporary directory")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        name, values = json.loads(arguments.child)
        function = next(each for each in CHILD_FUNCTIONS if each.__name__ == name)
        return print(json.dumps(function(*values)), flush=True)
    print(f"{arguments.model} on {describe_cpu()}\n")
    print("| Measure | Plain | Engine | Ratio | Target |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=arguments.directory) as directory:
        path, inputs_path = MODELS[arguments.model](), Path(directory, "inputs.npz")
        np.savez(inputs_path, **make_inputs(arguments.model, path))
        cache_directory = Path(directory, "cache")
        run_children(time_start, "engine", path, inputs_path, cache_directory)  # fills the cache
        for measure in arguments.measures:
            MEASURES[measure]((path, inputs_path), cache_directory, arguments)


if __name__ == "__main__":
    main()
