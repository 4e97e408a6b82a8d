"""The baselines with which the engine is compared, by name."""

from tests.benchmarks.baselines.batching import BatchedAsyncio, BatchedThreads
from tests.benchmarks.baselines.native import OpenVino, RunAsync
from tests.benchmarks.baselines.threads import (
    AnyioToThread,
    Direct,
    Executor,
    ToThread,
    TrioToThread,
)

BASELINES = {
    "session.run": Direct,
    "asyncio.to_thread": ToThread,
    "executor": Executor,
    "anyio.to_thread": AnyioToThread,
    "trio.to_thread": TrioToThread,
    "run_async": RunAsync,
    "openvino": OpenVino,
    "batched.aio": BatchedAsyncio,
    "batched": BatchedThreads,
}
