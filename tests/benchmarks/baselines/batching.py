"""The `batched` library as a baseline, for asyncio and for threads."""

from collections.abc import Callable
from contextlib import contextmanager

from tests.benchmarks.baselines.threads import INTRA_OP_THREADS
from tests.benchmarks.collation import Feed, get_sequence_length
from tests.benchmarks.runner import Runner


class _Batched(Runner):
    def get_search_space(self, caller_count):
        sizes = sorted(
            {caller_count, max(1, caller_count // 4), min(8, caller_count)}, reverse=True
        )
        return [
            INTRA_OP_THREADS[::-1],
            [{"batch_size": size} for size in sizes],
            [{"timeout_ms": timeout_ms} for timeout_ms in (0.1, 0)],
        ]

    def _create_batch_function(self, thread_count: int) -> Callable[[list[Feed]], list]:
        run, collator = self.workload.get_session(thread_count).run, self.workload.collator
        if collator is None:
            raise NotImplementedError("workload.collator is None, so baselines may not batch")
        return lambda feeds: collator.split_outputs(run(None, collator.collate_feeds(feeds)), feeds)


class BatchedAsyncio(_Batched):
    """Where jobs are padded, it uses the library's ordering by length, to minimize padding."""

    @contextmanager
    def open_call(self, style, caller_count, thread_count, **settings):
        from batched.aio.batch_processor import AsyncBatchProcessor
        from batched.types import PriorityStrategy

        # The processor's task ends with the event loop, which lasts for one measurement.
        run = self._create_batch_function(thread_count)
        if not self.workload.collator.pads:
            yield AsyncBatchProcessor(run, **settings)
            return
        processor = AsyncBatchProcessor(
            lambda items: run([item.feed for item in items]),
            priority_strategy=PriorityStrategy.LENGTH,
            small_batch_threshold=0,
            **settings,
        )
        yield lambda feed: processor(_SizedFeed(feed))


class BatchedThreads(_Batched):
    @contextmanager
    def open_call(self, style, caller_count, thread_count, **settings):
        from batched.batch_processor import BatchProcessor

        processor = BatchProcessor(self._create_batch_function(thread_count), **settings)
        try:
            yield processor
        finally:
            processor.shutdown()


class _SizedFeed:
    def __init__(self, feed: Feed) -> None:
        self.feed = feed

    def __len__(self) -> int:
        return get_sequence_length(self.feed)
