"""Baselines that call `InferenceSession.run` once per job, on the caller's thread or in a pool."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import anyio
import trio

from tests.benchmarks.machine import CORE_COUNT
from tests.benchmarks.runner import CallStyle, Runner

INTRA_OP_THREADS = [{"thread_count": 1}, {"thread_count": CORE_COUNT}]


class Direct(Runner):
    """Runs on the caller's thread. It blocks an event loop, so there it is only a reference."""

    def get_search_space(self, caller_count):
        return [INTRA_OP_THREADS]

    @contextmanager
    def open_call(self, style, caller_count, thread_count):
        run = partial(self.workload.get_session(thread_count).run, None)

        async def run_on_loop(feed):
            return run(feed)

        yield {
            CallStyle.BLOCKING: run,
            CallStyle.MAP: partial(map, run),
            CallStyle.ASYNCIO: run_on_loop,
        }[style]


class ToThread(Runner):
    def get_search_space(self, caller_count):
        return [INTRA_OP_THREADS]

    @contextmanager
    def open_call(self, style, caller_count, thread_count):
        yield partial(asyncio.to_thread, self.workload.get_session(thread_count).run, None)


class _SizedPool(Runner):
    def get_search_space(self, caller_count):
        pairs = [(1, 1), (CORE_COUNT, 1)] + (
            [(1, CORE_COUNT), (1, 2 * CORE_COUNT)] if caller_count > 1 else []
        )
        return [
            [
                {"thread_count": thread_count, "pool_size": pool_size}
                for thread_count, pool_size in pairs
            ]
        ]


class Executor(_SizedPool):
    @contextmanager
    def open_call(self, style, caller_count, thread_count, pool_size):
        run = partial(self.workload.get_session(thread_count).run, None)
        with ThreadPoolExecutor(pool_size) as executor:
            if style is CallStyle.ASYNCIO:
                yield partial(asyncio.get_running_loop().run_in_executor, executor, run)
            elif style is CallStyle.MAP:
                yield partial(executor.map, run)
            else:
                yield lambda feed, callback: executor.submit(run, feed).add_done_callback(callback)


class AnyioToThread(_SizedPool):
    library = anyio

    @contextmanager
    def open_call(self, style, caller_count, thread_count, pool_size):
        run = self.workload.get_session(thread_count).run
        limiter = self.library.CapacityLimiter(pool_size)
        yield partial(self.library.to_thread.run_sync, run, None, limiter=limiter)


class TrioToThread(AnyioToThread):
    library = trio
