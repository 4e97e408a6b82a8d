"""Reads samples, runs them in a session and writes their outputs. Main thread."""

import array
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

import engine
from engine.cli.reading import InputFileError
from engine.cli.samples import Sample
from engine.cli.terminal import format_error
from engine.cli.writing import OutputWriter

_CHUNK_SAMPLES = 512
_CHUNK_BYTES = 16 * 1024 * 1024

type Feed = dict[str, Any]
type PendingJobs = list[tuple[Sample, engine.Job[Feed]]]


class Pipeline:
    def __init__(
        self,
        session: engine.Session,
        read_sample: Callable[[Sample], Feed],
        writer: OutputWriter,
        report_error: Callable[[str, str], None],
        advance_progress: Callable[[], None],
    ) -> None:
        """``report_error(path, reason)`` is called per failure, ``advance_progress`` per run."""
        self._session = session
        self._read_sample = read_sample
        self._writer = writer
        self._report_error = report_error
        self._advance_progress = advance_progress
        self._worker_count = session.stats()["workers"]
        self._result_bytes = 0
        self._run_seconds = array.array("f")
        self.success_count = 0

    def run_repeatedly(self, samples: Iterable[Sample], repeat_count: int) -> None:
        """Run each sample ``repeat_count`` times, serially, so that runs do not contend."""
        for sample, feed in self._read_feeds(samples):
            for iteration in range(1, repeat_count + 1):
                pending_jobs = self._submit_chunk([(sample, feed)])
                if not self._collect_results(pending_jobs, write_outputs=iteration == repeat_count):
                    break

    def run_pipelined(self, samples: Iterable[Sample]) -> None:
        """Run each chunk while the previous one is written and the next one is read.

        Submitting each file as it is read would wake a worker per file and prevent batching.
        """
        feeds = self._read_feeds(samples)
        self._collect_results(self._submit_chunk(itertools.islice(feeds, 1)))  # the warm-up run
        pending_jobs: PendingJobs = []
        while chunk := self._take_chunk(feeds):
            previous_jobs, pending_jobs = pending_jobs, self._submit_chunk(chunk)
            self._collect_results(previous_jobs)
        self._collect_results(pending_jobs)

    def summarize_timing(self) -> dict[str, float | None]:
        """Return run times in milliseconds. Only ``first_ms`` includes the first run."""
        times = np.array(self._run_seconds, float) * 1000
        steady_times = np.sort(times[1:])
        if not (run_count := len(steady_times)):
            first_ms = float(times[0]) if len(times) else None
            return {"first_ms": first_ms, "mean_ms": None, "median_ms": None, "p99_ms": None}
        return {
            "first_ms": float(times[0]),
            "mean_ms": float(steady_times.mean()),
            "median_ms": float(steady_times[run_count // 2] + steady_times[(run_count - 1) // 2])
            / 2,
            "p99_ms": float(steady_times[(99 * run_count - 1) // 100]),
        }

    @property
    def run_count(self) -> int:
        return len(self._run_seconds)

    def _read_feeds(self, samples: Iterable[Sample]) -> Iterator[tuple[Sample, Feed]]:
        for sample in samples:
            try:
                yield sample, self._read_sample(sample)
            except InputFileError as error:
                self._report_error(error.path, error.reason)
                self._advance_progress()

    def _take_chunk(self, feeds: Iterator[tuple[Sample, Feed]]) -> list[tuple[Sample, Feed]]:
        chunk, nbytes = [], 0
        for entry in itertools.islice(feeds, _CHUNK_SAMPLES):
            chunk.append(entry)
            nbytes += self._result_bytes
            for value in entry[1].values():
                nbytes += value.nbytes
            if nbytes >= _CHUNK_BYTES and 2 * len(chunk) >= self._worker_count:
                break
        return chunk

    def _submit_chunk(self, chunk: Iterable[tuple[Sample, Feed]]) -> PendingJobs:
        session, pending_jobs = self._session, []
        for sample, feed in chunk:
            try:
                try:
                    job = session.run_graph_async("model", feed, copy=False)
                except engine.QueueFullError:
                    job = session.submit("model", feed, copy=False)
                pending_jobs.append((sample, job))
            except engine.EngineError as error:
                self._report_failure(sample, error)
                self._advance_progress()
        return pending_jobs

    def _collect_results(self, pending_jobs: PendingJobs, *, write_outputs: bool = True) -> bool:
        """Wait for the jobs and write their outputs. Return whether any job succeeded."""
        timings: list[Any] = []
        for sample, job in pending_jobs:
            try:
                result = job.result()
                timings.append(job.timing)
                if write_outputs:
                    self._result_bytes = self._writer.write(sample.label, result)
                    self.success_count += 1
            except (engine.EngineError, OSError) as error:
                self._report_failure(sample, error)
            self._advance_progress()
        # The jobs of a batch have the same start time.
        batch_sizes = Counter(start for _, start, _ in timings)
        self._run_seconds.extend((end - start) / batch_sizes[start] for _, start, end in timings)
        return bool(timings)

    def _report_failure(self, sample: Sample, error: Exception) -> None:
        reason = format_error(error)
        if isinstance(error, OSError):
            reason = f"cannot write its result into {self._writer.directory}: {error.strerror}"
        self._report_error(", ".join(sample.paths) or "inputs of zeros", reason)
