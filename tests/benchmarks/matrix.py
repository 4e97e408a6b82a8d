"""The benchmark's cells: the interfaces with their baselines, the full matrix and the headline."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tests.benchmarks import drivers
from tests.benchmarks.workloads import MODELS

OPEN_LOOP = "open-loop"
_SINGLE_LOAD_INTERFACES = ("map", OPEN_LOOP)


@dataclass(frozen=True)
class Interface:
    driver: Callable
    baselines: tuple[str, ...]


_NATIVE = ("run_async", "openvino")
_THREAD_POOLS = ("asyncio.to_thread", "executor")
_ASYNCIO = (*_THREAD_POOLS, "anyio.to_thread", *_NATIVE, "batched.aio")
_DIRECT = ("session.run",)

INTERFACES = {
    "asyncio": Interface(drivers.drive_asyncio, _ASYNCIO),
    "uvloop": Interface(drivers.drive_uvloop, _ASYNCIO),
    "trio": Interface(drivers.drive_trio, ("trio.to_thread", "anyio.to_thread", *_NATIVE)),
    "callbacks": Interface(drivers.drive_callbacks, ("executor", *_NATIVE)),
    "burst": Interface(drivers.drive_bursts, ("executor", "run_async")),
    "threads": Interface(drivers.drive_threads, (*_DIRECT, "batched")),
    "map": Interface(drivers.drive_map, (*_DIRECT, "executor")),
    "streams": Interface(drivers.drive_asyncio, _ASYNCIO),
    # Its baseline and settings are the best of the asyncio cell with the same caller count.
    OPEN_LOOP: Interface(drivers.drive_open_loop, ()),
}


@dataclass(frozen=True)
class Cell:
    model: str
    interface: str
    caller_count: int  # For "burst" and "map", the number of jobs submitted at once.
    baselines: tuple[str, ...] | None = None  # None: all of the interface's.
    target_ratio: float | None = None

    @property
    def label(self) -> str:
        if self.interface in _SINGLE_LOAD_INTERFACES:
            return self.interface
        return f"{self.interface} {self.caller_count}"


HEADLINE = [
    Cell("tiny_mlp", "asyncio", 256, target_ratio=3),
    Cell("tiny_mlp", "burst", 20_000, ("run_async",), target_ratio=2),
    Cell("tiny_mlp", "asyncio", 1, target_ratio=1.2),
    Cell("tiny_mlp", "threads", 1, _DIRECT, target_ratio=0.6),
    Cell("forest", "asyncio", 256, target_ratio=2),
    Cell("wide_mlp", "asyncio", 256, target_ratio=1.6),
    Cell("wide_mlp", "threads", 1, _DIRECT, target_ratio=0.95),
    Cell("silero_streams", "streams", 256, target_ratio=1.5),
    Cell("silero_streams_tolerance", "streams", 256, target_ratio=2.2),
    Cell("minilm_unpadded", "asyncio", 128, _THREAD_POOLS, target_ratio=1.2),
    Cell("minilm_unpadded", "asyncio", 1, _DIRECT, target_ratio=0.95),
    Cell("minilm", "asyncio", 128, target_ratio=1.6),
    Cell("minilm_int8", "asyncio", 128, _THREAD_POOLS, target_ratio=1),
    Cell("dense_cnn_fixed", "asyncio", 64, _THREAD_POOLS, target_ratio=2.5),
    # The reference for the cell above, whose throughput should reach 90% of this one's.
    Cell("dense_cnn_dynamic", "asyncio", 64, _THREAD_POOLS),
    Cell("resnet18", "asyncio", 1, _DIRECT, target_ratio=0.95),
]


def list_cells(caller_counts: list[int] | None = None) -> Iterator[Cell]:
    """Yield every model and interface, with `caller_counts` or else the default counts."""
    for name, spec in MODELS.items():
        medium_count = min(8, spec.max_caller_count)
        for interface in INTERFACES:
            if spec.is_streamed != (interface == "streams"):
                continue
            if interface in (*_SINGLE_LOAD_INTERFACES, "burst"):
                default_counts = [spec.max_caller_count]
            elif spec.is_compute_bound and interface != "asyncio":
                default_counts = [medium_count]
            else:
                default_counts = sorted({1, medium_count, spec.max_caller_count})
            yield from (Cell(name, interface, count) for count in caller_counts or default_counts)
