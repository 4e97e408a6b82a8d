"""Periodic checkpoints: every ``every_steps`` steps or ``every_seconds``, and at close.

The scheduler's lock guards the counts and the timer. The resume thread locks and reads the
directory, and from then on only the checkpoint thread writes and prunes.
"""

import functools
import logging
import os
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from time import perf_counter
from typing import Any

from engine.api import checkpointing
from engine.api.blocking import make_blocking
from engine.api.checkpointing import Restored
from engine.api.stream import EvictionPolicy, Stream, apply_eviction_policy
from engine.core import Core
from engine.errors import CheckpointError, InvalidArgumentError
from engine.interrupts import recover_in_public_calls
from engine.options import StrPath, check_count, check_seconds
from engine.scheduling.batch import JobResult
from engine.scheduling.job import Job
from engine.scheduling.scheduler import Completions
from engine.scheduling.timers import Timer
from engine.state import checkpoints
from engine.state.access import VariableAccess
from engine.state.checkpoint_directory import CheckpointDirectory
from engine.state.checkpoint_file import Checkpoint
from engine.state.variables import CommitCounter, StreamState


class _ResumeAccess(VariableAccess):
    """Locks every variable for writing. Calls ``on_settle`` under the lock, on any outcome."""

    __slots__ = ("_on_settle",)

    def __init__(
        self,
        core: Core,
        action: Callable[[VariableAccess], JobResult],
        on_settle: Callable[[], object],
    ) -> None:
        super().__init__(
            core.store, None, None, action, is_write=True, executor=core.resume_executor
        )
        self._on_settle = on_settle

    def on_settled(self, job: Job[Any]) -> None:
        self._on_settle()
        super().on_settled(job)


@recover_in_public_calls
class PeriodicCheckpoints:
    """Made by :meth:`Session.keep_checkpoints_async`."""

    def __init__(
        self,
        core: Core,
        directory: StrPath,
        every_steps: int | None,
        every_seconds: float | None,
        keep: int,
        streams: Mapping[str, Stream] | None,
    ) -> None:
        if every_seconds is not None and not check_seconds("every_seconds", every_seconds):
            raise InvalidArgumentError("every_seconds must be more than 0")
        if not isinstance(directory, str | os.PathLike):
            raise InvalidArgumentError(f"directory must be a path, got {directory!r}")
        # Only a dict: it is read under the lock, where no user code may run.
        if not isinstance(streams, dict | None):
            raise InvalidArgumentError("streams must be a dict from name to stream")
        self._core = core
        self._every_steps = None if every_steps is None else check_count("every_steps", every_steps)
        self._every_seconds = every_seconds
        keep = check_count("keep", keep)
        self._directory = CheckpointDirectory(Path(directory).absolute(), keep, core.log)
        self._streams = streams
        self._restored_streams: dict[StreamState, Stream] = {}
        """The streams to save if ``streams`` is ``None``. This reference keeps them open."""
        self._late_stream_states: Mapping[str, StreamState] = {}
        """Streams restored after the final save was submitted. No job can have changed them."""
        # If writes lag, snapshots that would be pruned immediately are never written.
        self._unwritten_snapshots: deque[tuple[int, Checkpoint]] = deque(maxlen=keep)
        self._has_directory_lock = False
        self._has_resumed = False
        """Nothing is written before the resume succeeds, since a write prunes older files."""
        self._is_stopped = False
        self._pending_saves: list[Job[Any]] = []
        """The saves that have been submitted, and neither written nor skipped."""
        self._stop_jobs: list[Job[None]] = []
        self._final_job: Job[None] | None = None
        """It and ``_stop_jobs`` settle when the directory is released."""
        self._outcome_serial = 0
        """The serial number of the checkpoint that ``error`` describes."""
        self._timer: Timer | None = None
        self._last_save: tuple[int, Job[Any] | None] = (-1, None)
        """The variables' version at the latest save, and its job."""
        self._submitted_step_count = 0
        self._snapshot_serial = 0
        self._committed_step_count = 0
        """The steps committed before the latest snapshot."""
        self._commit_counters = deque([CommitCounter()])
        """The later steps: a counter for those before each blocked save, and one for the rest."""
        self.resumed: Restored | None = None
        """What was restored at the start, if anything."""
        self.error: CheckpointError | None = None
        """Why the latest checkpoint was not written, if it was not."""

    @property
    def step(self) -> int:
        """How many ``run_graph`` jobs have updated the covered state, over all restarts."""
        with self._core.scheduler.transaction:
            return self._committed_step_count + sum(
                counter.count for counter in self._commit_counters
            )

    def stop_async(self) -> Job[None]:
        """Take no more checkpoints, not even at close.

        The job is done when the pending ones are written and the directory is unlocked.
        """
        scheduler = self._core.scheduler
        with scheduler.transaction:
            job = self._create_completion_job("stop_checkpoints")
            if scheduler.is_halted:  # a forked child owns neither the lock nor the pending saves
                scheduler.settle_jobs([(job, None)])
            else:
                self._stop_jobs.append(job)
                self._stop_saving()
        return job

    stop = make_blocking(stop_async)

    def _create_completion_job(self, kind: str) -> Job[None]:
        return self._core.scheduler.create_signal_job(kind, Job)

    def _submit_resume(
        self,
        wrap_stream: Callable[[StreamState, str], Stream],
        lock_timeout: float,
        policy: EvictionPolicy | None,
    ) -> Job[PeriodicCheckpoints]:
        core = self._core

        def resume_from_directory(access: VariableAccess) -> JobResult:
            self._acquire_directory(access.job, lock_timeout)
            if (checkpoint := self._directory.read_newest()) is None:
                return JobResult(self, self._start_saving)
            missing = checkpoints.find_missing_variables(access, checkpoint)
            if names := sorted({name for _, each in missing for name in each}):
                core.log.post(logging.WARNING, "variables not in checkpoint", variables=names)
            stream_states = {name: StreamState() for name in checkpoint.streams}
            restored = checkpointing.create_restored(wrap_stream, checkpoint, stream_states)

            def commit_checkpoint() -> None:
                checkpoints.apply_checkpoint(access, checkpoint, stream_states)
                apply_eviction_policy(policy, restored)
                self._adopt_restored(restored)
                self._start_saving()

            return JobResult(self, commit_checkpoint)

        def stop_unless_resumed() -> None:
            if not self._has_resumed:
                self._stop_saving()

        # Started now: Python starts no thread during shutdown, when the final save runs.
        for executor in core.store.executor, core.checkpoint_dispatcher.executor:
            executor.start()
        with core.scheduler.transaction:
            job = _ResumeAccess(core, resume_from_directory, stop_unless_resumed).submit(
                "restore_state"
            )
            # Registered now, so that they cover the steps and the close that queue behind the job.
            if not job.done():
                core.store.variables.step_hooks += (self._on_step,)
                core.close_hooks[self] = self._submit_final_save
        return job

    def _acquire_directory(self, job: Job[Any], lock_timeout: float) -> None:
        scheduler = self._core.scheduler
        if not self._directory.acquire_lock(
            lock_timeout, lambda: job.done() or scheduler.close_reason is not None
        ):
            scheduler.check_open()
            raise CheckpointError(
                f"checkpoint directory {str(self._directory.path)!r} is locked by another "
                f"keep_checkpoints call (lock_timeout={lock_timeout:g}). Stop that one or close "
                "its session, raise lock_timeout, or use another directory"
            )
        with scheduler.transaction:
            self._has_directory_lock = True
            self._release_if_finished()  # the job may have been cancelled during the acquisition

    def _adopt_restored(self, restored: Restored) -> None:
        """Continue the step count, and save the restored streams from now on. Needs the lock."""
        match restored.metadata:
            case {"step": int(step)}:
                self._submitted_step_count += step
                self._committed_step_count = step
        if self._streams is None:
            self._restored_streams = {stream._state: stream for stream in restored.streams.values()}
            self.resumed = restored
        else:  # only the user's dict keeps them alive
            self._streams.update(restored.streams)
            self.resumed = Restored(restored.metadata, self._streams)
        if self._final_job is not None:
            self._late_stream_states = {
                name: stream._state for name, stream in restored.streams.items()
            }

    def _start_saving(self) -> None:
        """Call once the resume has succeeded. Needs the lock."""
        self._has_resumed = True
        if not self._is_stopped:
            self._last_save = self._core.store.variables.version, None
            self._schedule_timer()

    def _stop_saving(self) -> None:
        """Submit no more saves. Needs the lock."""
        core = self._core
        variables = core.store.variables
        variables.step_hooks = tuple(hook for hook in variables.step_hooks if hook != self._on_step)
        core.close_hooks.pop(self, None)
        self._is_stopped = True
        self._restored_streams = {}
        if self._timer is not None:
            core.scheduler.timers.cancel(self._timer)
        self._release_if_finished()

    def _release_if_finished(self) -> None:
        """Unlock the directory after the last write. Needs the lock."""
        self._pending_saves = list(filter(self._core.scheduler.is_admitted, self._pending_saves))
        if not self._is_stopped or self._pending_saves:
            return
        outcomes: Completions = [(job, None) for job in self._stop_jobs]
        self._stop_jobs.clear()
        if self._final_job is not None:
            outcomes.append((self._final_job, self.error))
        try:
            if self._has_directory_lock:
                self._has_directory_lock = False
                self._directory.release_lock()
        except OSError as error:
            self._core.log.post(logging.ERROR, "checkpoint unlock failed", reason=str(error))
        self._core.scheduler.settle_jobs(outcomes)

    def _on_step(self, stream: StreamState | None) -> CommitCounter:
        if stream is not None and self._streams is None and stream not in self._restored_streams:
            return CommitCounter()
        counter = self._commit_counters[-1]
        self._submitted_step_count += 1
        if (
            self._has_resumed
            and self._every_steps
            and self._submitted_step_count % self._every_steps == 0
        ):
            self._submit_save()
        return counter

    def _schedule_timer(self) -> None:
        if self._every_seconds is not None:
            deadline = perf_counter() + self._every_seconds
            self._timer = self._core.scheduler.timers.call_at(deadline, self._on_timer)

    def _on_timer(self) -> None:
        core = self._core
        with core.scheduler.transaction:
            if self._is_stopped:
                return
            version, job = self._last_save
            has_changed = version != core.store.variables.version or self.error is not None
            if has_changed and not core.scheduler.is_admitted(job):
                self._submit_save()
            self._schedule_timer()

    def _submit_final_save(self) -> None:
        self._final_job = self._create_completion_job("final_checkpoint")
        self._core.final_checkpoints.append(self._final_job)
        self._submit_save()
        self._stop_saving()

    def _submit_save(self) -> None:
        """Queue a save directly after the latest submitted job. Needs the lock."""
        core = self._core
        stream_states, error = {}, None
        for name, stream in self._get_covered_streams().items():
            if not isinstance(stream, Stream) or stream._core is not core:
                error = CheckpointError(f"streams[{name!r}] is not a stream of this session")
            elif not stream._state.close_reason:
                stream_states[name] = stream._state
        serial = self._snapshot_serial + len(self._commit_counters)
        action = functools.partial(self._take_snapshot, stream_states, serial, error)
        self._commit_counters.append(CommitCounter())
        access = VariableAccess(core.store, None, None, action)
        access.add_resources(list(stream_states.values()))
        self._pending_saves.append(job := access.create_job("save_state"))
        self._last_save = core.store.variables.version, job
        core.scheduler.submit_internal_job(job)

    def _get_covered_streams(self) -> Mapping[Any, Stream]:
        if self._streams is not None:
            return dict(self._streams)
        self._restored_streams = {
            state: stream
            for state, stream in self._restored_streams.items()
            if not state.close_reason
        }
        return {stream.name: stream for stream in self._restored_streams.values()}

    def _take_snapshot(
        self,
        stream_states: Mapping[str, StreamState],
        serial: int,
        error: Exception | None,
        access: VariableAccess,
    ) -> JobResult:
        core, job = self._core, access.job
        with core.scheduler.transaction:
            # Skip if the resume failed, or if a later save that covers fewer streams ran first.
            if serial <= self._snapshot_serial or not self._has_resumed:
                return JobResult(None, functools.partial(self._finish_save, job))
            while self._snapshot_serial < serial:
                self._committed_step_count += self._commit_counters.popleft().count
                self._snapshot_serial += 1
            access.snapshots.update(
                {state: state.value for state in self._late_stream_states.values()}
            )
        if error is not None:
            self._record_outcome(serial, error)
            return JobResult(None, functools.partial(self._finish_save, job))
        try:
            metadata = {"step": self._committed_step_count}
            checkpoint = checkpoints.take_snapshot(
                access, {**stream_states, **self._late_stream_states}, metadata
            )
            self._unwritten_snapshots.append((serial, checkpoint))
        except Exception as failure:  # such as a value on a replica that has died
            self._record_outcome(serial, failure)
        callback = access.create_callback(core.checkpoint_dispatcher, self._write_checkpoint, job)
        return JobResult(None, callbacks=[callback])

    def _write_checkpoint(self, job: Job[Any]) -> None:
        if self._unwritten_snapshots:
            serial, checkpoint = self._unwritten_snapshots.popleft()
            try:
                self._directory.write_next(checkpoint)
            except Exception as error:
                self._record_outcome(serial, error)
            else:
                self._record_outcome(serial, None)
        with self._core.scheduler.transaction:
            self._finish_save(job)

    def _finish_save(self, job: Job[Any]) -> None:
        self._pending_saves = [each for each in self._pending_saves if each is not job]
        self._release_if_finished()

    def _record_outcome(self, serial: int, error: Exception | None) -> None:
        if error is not None:
            self._core.log.post(logging.ERROR, "checkpoint failed", reason=str(error))
        with self._core.scheduler.transaction:
            # A slow write can finish after a later snapshot has failed.
            if serial > self._outcome_serial:
                self._outcome_serial = serial
                self.error = None if error is None else CheckpointError(str(error))
