"""`onnx-engine run` on a directory of small files, against a plain load-run-save loop.

    python -m tests.benchmarks.command [--files 10000] [--repeats 5]

Each is a separate process, and their runs are interleaved. "Loop" excludes start-up. "Files only"
reads each input and creates an output file, with no model: the file system's lower bound.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from tests import zoo

BASELINE_SCRIPT = """
import os, sys, time
import numpy as np, onnxruntime as ort
model, input_directory, output_directory, file_format = sys.argv[1:]
options = ort.SessionOptions()
options.intra_op_num_threads = 1
session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
start_time = time.perf_counter()
for name in sorted(os.listdir(input_directory)):
    path, output_path = os.path.join(input_directory, name), os.path.join(output_directory, name)
    x = np.load(path) if file_format == "npy" else np.fromfile(path, np.float32).reshape(-1, 32)
    y = session.run(None, {"x": x})[0]
    np.save(output_path, y) if file_format == "npy" else y.tofile(output_path)
print('{"seconds": %f}' % (time.perf_counter() - start_time))
"""
FILES_ONLY_SCRIPT = """
import os, sys, time
_, input_directory, output_directory, _ = sys.argv[1:]
start_time = time.perf_counter()
for name in sorted(os.listdir(input_directory)):
    file = os.open(f"{input_directory}/{name}", os.O_RDONLY)
    data = os.read(file, 65536)
    os.close(file)
    file = os.open(f"{output_directory}/{name}", os.O_WRONLY | os.O_CREAT)
    os.write(file, data[:40])
    os.close(file)
print('{"seconds": %f}' % (time.perf_counter() - start_time))
"""
ENGINE_COMMAND = [sys.executable, "-m", "engine"]


def measure_process(command):
    """Return the process's wall time in seconds, its peak memory in MB, and its stdout."""
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
    start_time = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        stdout = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return time.perf_counter() - start_time, usage.ru_maxrss / 1024, stdout


def write_inputs(directory, file_count, file_format):
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index in range(file_count):
        x = rng.normal(size=(1, 32)).astype(np.float32)
        path = directory / f"{index:06}.{file_format}"
        np.save(path, x) if file_format == "npy" else x.tofile(path)
    return directory


def create_commands(model, input_directory, output_directory, file_format):
    flags = [
        "--model",
        model,
        "--input",
        input_directory,
        "--output",
        output_directory,
        "--outfmt",
        file_format,
        "--json",
    ]
    return {
        "onnx-engine run": [*ENGINE_COMMAND, "run", *flags],
        "plain loop": [
            sys.executable,
            "-c",
            BASELINE_SCRIPT,
            model,
            input_directory,
            output_directory,
            file_format,
        ],
        "files only": [
            sys.executable,
            "-c",
            FILES_ONLY_SCRIPT,
            model,
            input_directory,
            output_directory,
            file_format,
        ],
    }


def compare_commands(root, model, input_directory, file_format, repeat_count):
    timings, load = (
        {},
        np.load if file_format == "npy" else lambda path: np.fromfile(path, np.float32),
    )
    for _ in range(repeat_count):
        last_outputs = []
        for name in create_commands(model, input_directory, root, file_format):
            output_directory = Path(tempfile.mkdtemp(dir=root / "results"))
            process_seconds, _, stdout = measure_process(
                create_commands(model, input_directory, output_directory, file_format)[name]
            )
            timings.setdefault(name, []).append((process_seconds, json.loads(stdout)["seconds"]))
            if name != "files only":
                last_outputs.append(load(max(output_directory.rglob(f"*.{file_format}"))))
        np.testing.assert_allclose(*last_outputs, atol=1e-4)
    medians = {name: np.median(pairs, axis=0) for name, pairs in timings.items()}
    for name, times in medians.items():
        ratios = medians["plain loop"] / times
        cells = [f"{t:.2f} s ({ratio:.2f}x)" for t, ratio in zip(times, ratios, strict=True)]
        print(f"| {model.stem}, .{file_format} | {name} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", type=int, default=10_000)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        # Results are deleted last: ext4 is slow to create files just after many were deleted.
        (root / "results").mkdir()
        input_directories = {
            file_format: write_inputs(root / file_format, arguments.files, file_format)
            for file_format in ("bin", "npy")
        }
        print("| Workload | Command | Whole process | Loop |\n|---|---|---|---|")
        for model, file_format in (
            (zoo.tiny_mlp, "bin"),
            (zoo.tiny_mlp, "npy"),
            (zoo.wide_mlp, "npy"),
        ):
            compare_commands(
                root, model(), input_directories[file_format], file_format, arguments.repeats
            )
        print()
        for file_count in arguments.files // 10, arguments.files, arguments.files * 4:
            input_directory = write_inputs(root / "memory", file_count, "bin")
            command = create_commands(zoo.tiny_mlp(), input_directory, root / "results", "bin")[
                "onnx-engine run"
            ]
            print(f"Peak memory with {file_count:,} files: {measure_process(command)[1]:.0f} MB")
            shutil.rmtree(input_directory)
    seconds = statistics.median(measure_process([*ENGINE_COMMAND, "--help"])[0] for _ in range(9))
    print(f"--help: {seconds * 1000:.0f} ms")


if __name__ == "__main__":
    main()
