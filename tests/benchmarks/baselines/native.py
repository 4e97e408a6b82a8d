"""Baselines whose native threads run the jobs and callbacks, with adapters for event loops."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import contextmanager
from functools import cached_property

import trio

from tests.benchmarks.machine import CORE_COUNT
from tests.benchmarks.runner import CallStyle, Runner


class RunAsync(Runner):
    """onnxruntime's `run_async`, which runs jobs on the intra-op pool: all but one thread."""

    def get_search_space(self, caller_count):
        return [[{"thread_count": max(2, CORE_COUNT)}, {"thread_count": CORE_COUNT + 1}]]

    @contextmanager
    def open_call(self, style, caller_count, thread_count):
        run_async = self.workload.get_session(thread_count).run_async

        def handle_completion(outputs, user_data, error):
            user_data[0](_CompletedFuture(outputs, error))

        def submit_job(feed, callback):
            # The run reads the feed's arrays in place, so `user_data` keeps them alive.
            run_async(None, feed, handle_completion, (callback, feed))

        yield _adapt_submit(style, submit_job)


class OpenVino(Runner):
    """OpenVINO's `AsyncInferQueue`, in float32, with fixed shapes where the jobs allow them."""

    def __init__(self, workload):
        super().__init__(workload)
        self._compiled_models = {}

    def get_search_space(self, caller_count):
        pairs = [(1, 1), (1, CORE_COUNT)] + ([(CORE_COUNT, CORE_COUNT)] if caller_count > 1 else [])
        return [
            [
                {"stream_count": stream_count, "thread_count": thread_count}
                for stream_count, thread_count in pairs
            ]
        ]

    @contextmanager
    def open_call(self, style, caller_count, stream_count, thread_count):
        # `start_async` blocks while no request is idle, and a request is busy until its callback
        # returns, so there are a few more requests than `caller_count`.
        queue = self._openvino.AsyncInferQueue(
            self._compile_model(stream_count, thread_count), caller_count + CORE_COUNT
        )

        def handle_completion(request, callback):
            callback(
                _CompletedFuture([tensor.data.copy() for tensor in request.output_tensors], None)
            )

        queue.set_callback(handle_completion)
        share_inputs = self._has_fixed_shapes
        try:
            yield _adapt_submit(
                style, lambda feed, callback: queue.start_async(feed, callback, share_inputs)
            )
        finally:
            queue.wait_all()

    def _compile_model(self, stream_count: int, thread_count: int):
        if (stream_count, thread_count) not in self._compiled_models:
            core, feed = self._openvino.Core(), self.workload.complete_feeds[0]
            model = core.read_model(self.workload.model)
            if self._has_fixed_shapes:
                model.reshape({name: list(array.shape) for name, array in feed.items()})
            config = {
                "INFERENCE_PRECISION_HINT": "f32",
                "NUM_STREAMS": str(stream_count),
                "INFERENCE_NUM_THREADS": thread_count,
            }
            compiled = core.compile_model(model, "CPU", config)
            # A run that fails in the queue never calls back; here it raises. Arrays shared with
            # this request would be overwritten by the later ones that copy their inputs.
            compiled(feed, share_inputs=False)
            self._compiled_models[stream_count, thread_count] = compiled
        return self._compiled_models[stream_count, thread_count]

    @cached_property
    def _has_fixed_shapes(self) -> bool:
        return len({tuple(a.shape for a in job.values()) for job in self.workload.jobs}) == 1

    @cached_property
    def _openvino(self):
        # OpenVINO's model converter reports its own import to an analytics service. None in
        # `sys.modules` makes an import fail, and the runtime goes on without the converter.
        sys.modules["openvino.tools.ovc"] = sys.modules["openvino_telemetry"] = None
        import openvino

        return openvino


class _CompletedFuture:
    __slots__ = ("_error", "_outputs")

    def __init__(self, outputs: list, error: str | None) -> None:
        self._outputs = outputs
        self._error = error

    def result(self) -> list:
        if self._error:
            raise RuntimeError(self._error)
        return self._outputs


def _adapt_submit(style: CallStyle, submit: Callable) -> Callable:
    """Adapt `submit(feed, callback)` to the calling convention of `style`."""
    if style is CallStyle.CALLBACK:
        return submit
    return _adapt_to_trio(submit) if style is CallStyle.TRIO else _adapt_to_asyncio(submit)


def _adapt_to_asyncio(submit: Callable) -> Callable:
    loop = asyncio.get_running_loop()

    async def await_job(feed):
        future = loop.create_future()
        submit(
            feed,
            lambda completed_future: loop.call_soon_threadsafe(future.set_result, completed_future),
        )
        return (await future).result()

    return await_job


def _adapt_to_trio(submit: Callable) -> Callable:
    token = trio.lowlevel.current_trio_token()

    async def await_job(feed):
        completed, completed_futures = trio.Event(), []

        def store_future(completed_future):
            completed_futures.append(completed_future)
            token.run_sync_soon(completed.set)

        submit(feed, store_future)
        await completed.wait()
        return completed_futures[0].result()

    return await_job
