"""Four libraries with and without `engine.patch_onnxruntime()`, in requests per second.

    python -m tests.benchmarks.libraries [--libraries fastembed] [--callers 1 32]

The sides alternate within each round. Each side is reported at its best intra-op thread count.
"""

import argparse
import contextlib
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import engine
from tests.benchmarks.machine import CORE_COUNT, describe_cpu
from tests.drop_in.libraries import LOADERS, Library

SIDES = {"unpatched": contextlib.nullcontext, "patched": engine.patch_onnxruntime}
# onnxruntime's threads spin after a run, which would slow the next measurement.
_IDLE_SECONDS = 0.3
_REQUEST_COUNT = 256  # Every measurement cycles through the same requests.


def measure_throughput(library: Library, caller_count: int, seconds: float) -> float:
    """Each caller is a thread that makes one request at a time."""
    indices = itertools.count()

    def make_requests(_: int) -> None:
        while True:
            library.handle_request(next(indices) % _REQUEST_COUNT)
            if time.perf_counter() >= start_time + seconds:
                return

    time.sleep(min(seconds, _IDLE_SECONDS))
    start_time = time.perf_counter()
    with ThreadPoolExecutor(caller_count) as executor:
        list(executor.map(make_requests, range(caller_count)))
    return next(indices) / (time.perf_counter() - start_time)


def compare_sides(name: str, arguments: argparse.Namespace) -> None:
    """Print one table row for each caller count."""
    variants = {}
    for side, thread_count in itertools.product(SIDES, arguments.threads):
        with SIDES[side]():
            variants[side, thread_count] = LOADERS[name](thread_count or None)
    for caller_count in arguments.callers:
        rates = {key: [] for key in variants}
        for _ in range(1 + arguments.rounds):  # The first round is the warm-up.
            for key, library in variants.items():
                rates[key].append(measure_throughput(library, caller_count, arguments.seconds))
        medians = {key: statistics.median(samples[1:]) for key, samples in rates.items()}
        best = [max((key for key in medians if key[0] == side), key=medians.get) for side in SIDES]
        cells = [f"{medians[key]:,.1f} ({key[1] or 'default'})" for key in best]
        ratio = medians[best[1]] / medians[best[0]]
        print(f"| {name} | {caller_count} | {' | '.join(cells)} | {ratio:.2f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--libraries", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--callers", nargs="+", type=int, default=[1, 32])
    parser.add_argument(
        "--threads",
        nargs="+",
        type=int,
        default=sorted({0, 1, CORE_COUNT}),
        help="intra-op thread counts; 0 is the library's default",
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2, help="of one measurement")
    arguments = parser.parse_args()
    print(describe_cpu())
    print("| Library | Callers | Unpatched (threads) | Patched (threads) | Ratio |")
    print("|---|---|---|---|---|")
    for name in arguments.libraries:
        compare_sides(name, arguments)


if __name__ == "__main__":
    main()
