"""The public face of the engine."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Self, TypedDict, Unpack

import anyio

from engine.api import checkpointing
from engine.api.blocking import make_blocking
from engine.api.checkpointing import Restored, Source
from engine.api.periodic import PeriodicCheckpoints
from engine.api.scope import Scope
from engine.api.stream import OnEvict, Stream, apply_eviction_policy, create_eviction_policy
from engine.core import Core
from engine.errors import CheckpointError, InvalidArgumentError
from engine.events.dumps import DEFAULT_MAX_BYTES, Dump, Mode
from engine.events.registry import EventCallback, Registration
from engine.execution.backend import Backend
from engine.execution.local import LocalBackend
from engine.graphs.config import create_graph_config
from engine.graphs.info import GraphInfo, Shapes
from engine.graphs.status import GraphStatus, Health
from engine.interrupts import recover_in_public_calls
from engine.model import ModelCache, ModelSource, capture_source
from engine.options import (
    Batching,
    BuildOptions,
    CheckpointOp,
    Options,
    StrPath,
    Variable,
    check_count,
    check_names,
    check_seconds,
    check_timeout,
    get_default_options,
    merge_options,
)
from engine.runtime.limits import get_available_cores
from engine.scheduling.job import Job
from engine.scheduling.metrics import GraphStats
from engine.scheduling.scheduler import Scheduler
from engine.state.variables import StreamState
from engine.threads import SerialExecutor

MAX_WORKERS = 1024
_CANCELLED_CLOSE_SECONDS = 2.0


class Stats(TypedDict):
    workers: int
    pending_jobs: int
    """Jobs that count against ``max_queued_jobs``: queued, running, or owed a callback."""
    pending_bytes: int
    streams: int
    variable_bytes: int
    graphs: dict[str, GraphStats]


@recover_in_public_calls
class Session(Scope):
    """Graphs, variables, a job queue and the workers that serve it.

    Use it with ``with`` or ``async with``, or call :meth:`close`. Any thread may call any method.
    """

    def __init__(
        self,
        workers: int | None = None,
        device: str | Sequence[str] | None = None,
        max_queued_jobs: int = 100_000,
        max_queued_bytes: int = 2**30,
        max_variable_bytes: int | None = None,
        print_to: Any = None,
        *,
        dump: StrPath | Mapping[str, Any] | None = None,
        cache_directory: StrPath | None = None,
        max_model_bytes: int | None = None,
        **options: Unpack[BuildOptions],
    ) -> None:
        """``workers`` defaults to the cores that the process may use, ``device`` to the CPU.

        ``dump`` is a directory, or the arguments of :meth:`enable_dump`. ``cache_directory`` keeps
        compiled models between runs. Above ``max_model_bytes``, the least recently used graphs
        are unloaded.
        """
        given = options if device is None else {**options, "device": device}
        merged_options = merge_options(get_default_options(), given)
        cores = get_available_cores()
        workers = min(cores, MAX_WORKERS) if workers is None else check_count("workers", workers)
        if workers > MAX_WORKERS:
            raise InvalidArgumentError(f"workers must be at most {MAX_WORKERS}, got {workers}")
        if max_variable_bytes is not None:
            check_count("max_variable_bytes", max_variable_bytes)
        if max_model_bytes is not None:
            check_count("max_model_bytes", max_model_bytes)
        if not isinstance(cache_directory, str | os.PathLike | None):
            raise InvalidArgumentError(f"cache_directory must be a path, got {cache_directory!r}")
        limits = (
            check_count("max_queued_jobs", max_queued_jobs),
            check_count("max_queued_bytes", max_queued_bytes),
            max_variable_bytes,
            max_model_bytes,
        )
        cache = None if cache_directory is None else ModelCache(cache_directory)
        backend = functools.partial(self._create_backend, cores, workers)
        core = Core(merged_options, backend, workers, *limits, cache, print_to)
        super().__init__(core, None)
        weakref.finalize(self, core.close_after_collection).atexit = False
        try:
            if dump is not None:
                self.enable_dump(**dump if isinstance(dump, Mapping) else {"directory": dump})
        except BaseException as error:
            self.close()
            if isinstance(error, TypeError):
                raise InvalidArgumentError(f"option 'dump': {error}") from None
            raise

    def _create_backend(
        self, cores: int, workers: int, scheduler: Scheduler, builder: SerialExecutor
    ) -> Backend:
        return LocalBackend(cores, workers, scheduler, builder)

    # Graphs

    def add_graph_async(
        self,
        name: str,
        model: ModelSource,
        *,
        batching: bool | Batching = True,
        variables: Mapping[str, Variable] | None = None,
        ops: Mapping[str, Mapping[str, str]] | None = None,
        prints: Sequence[str] = (),
        summaries: Sequence[str] = (),
        replace: bool = False,
        gears: Sequence[Any] | None = None,
        data_dir: StrPath | None = None,
        lazy: bool = False,
        idle_timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Job[None]:
        """Load, build and analyse a model. It takes jobs once the returned job is done.

        With ``replace``, the old version serves until then, and goes on serving if this fails.
        ``data_dir`` is where a model given as bytes or a proto has its external data.
        A ``lazy`` graph loads on first use. After ``idle_timeout`` seconds without a job, a graph
        is unloaded until the next.
        """
        core = self._core
        core.scheduler.check_open()
        merged_options = merge_options(core.options, options)
        core.services.backend.check_options(merged_options)
        config = create_graph_config(
            name,
            merged_options,
            batching,
            variables,
            ops,
            prints,
            summaries,
            gears,
            data_dir,
            lazy,
            idle_timeout,
        )
        return core.registry.add_graph(config, capture_source(model), replace)

    add_graph = make_blocking(add_graph_async)

    def remove_graph_async(self, name: str) -> Job[None]:
        """Refuse new jobs at once, and free the graph after those accepted.

        Its variables stay if they were written or another graph binds them.
        """
        return self._core.registry.remove_graph(name)

    remove_graph = make_blocking(remove_graph_async)

    def build_graph_async(self, name: str, shapes: Shapes | None = None) -> Job[None]:
        """Warm the graph for inputs of these shapes, after reloading its file if that changed."""
        return self._core.registry.build_graph(name, shapes)

    build_graph = make_blocking(build_graph_async)

    def needs_rebuild(self, name: str) -> bool:
        """Whether the model's files, or its variables' shapes, changed since it was built."""
        return self._core.registry.needs_rebuild(name)

    def describe(self, name: str) -> GraphInfo:
        return self._core.registry.find_graph(name).describe()

    def list_graphs(self) -> dict[str, GraphStatus]:
        """Each graph's load state, including those still being added. Never blocks."""
        if self._scheduler.is_halted:
            self._scheduler.check_open()
        return self._core.registry.list_statuses()

    def get_health(self) -> Health:
        """Liveness and readiness, with the reasons. Never blocks or raises."""
        return self._core.get_health()

    # State

    def open_stream(
        self, *, idle_timeout: float | None = None, on_evict: OnEvict | None = None
    ) -> Stream:
        """A new stream. For the arguments, see :meth:`Stream.expire_after`."""
        core, state = self._core, StreamState()
        stream = Stream(self, state)  # first, so that its finalizer frees the state in any case
        with core.scheduler.transaction:
            core.scheduler.check_open()
            core.store.variables.streams.add(state)
        if idle_timeout is not None or on_evict is not None:
            stream.expire_after(idle_timeout, on_evict)
        return stream

    def save_state_async(
        self,
        path: StrPath | None = None,
        *,
        metadata: Any = None,
        variables: Sequence[str] | None = None,
        streams: Mapping[str, Stream] | None = None,
        op: CheckpointOp | None = None,
        inputs: Mapping[str, Any] | None = None,
    ) -> Job[Any]:
        """Save the variables, and any named ``streams``, as of the jobs submitted so far.

        Gives bytes, or writes ``path`` atomically and durably. ``metadata`` is any JSON data.
        ``inputs`` are for the ops of ``op``.
        """
        if not isinstance(streams, Mapping | None):
            raise InvalidArgumentError("streams must map names to streams")
        states = {}
        for name, stream in dict(streams or {}).items():
            if not isinstance(stream, Stream) or stream._core is not self._core:
                raise InvalidArgumentError(f"streams[{name!r}] is not a stream of this session")
            states[name] = stream._state
        return checkpointing.submit_save(
            self._core, None, path, metadata, variables, states, op, inputs
        )

    save_state = make_blocking(save_state_async)

    def restore_state_async(
        self,
        source: Source,
        *,
        variables: Sequence[str] | None = None,
        op: CheckpointOp | None = None,
        inputs: Mapping[str, Any] | None = None,
        idle_timeout: float | None = None,
        on_evict: OnEvict | None = None,
    ) -> Job[Restored]:
        """Apply all of a checkpoint (bytes, a path, or tensors by name) or none of it.

        It must hold every variable that has a value, or those in ``variables``. Tensors in a
        mapping that are named as inputs of ``op``'s before-op are fed to it. ``idle_timeout`` and
        ``on_evict`` apply to each restored stream, as in :meth:`Stream.expire_after`.
        """
        core = self._core
        policy = create_eviction_policy(core, idle_timeout, on_evict)
        on_commit = functools.partial(apply_eviction_policy, policy)
        return checkpointing.submit_restore(
            core, None, source, variables, op, inputs, self._wrap_stream, on_commit
        )

    restore_state = make_blocking(restore_state_async)

    def keep_checkpoints_async(
        self,
        directory: StrPath,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep: int = 3,
        streams: Mapping[str, Stream] | None = None,
        lock_timeout: float = 0,
        idle_timeout: float | None = None,
        on_evict: OnEvict | None = None,
    ) -> Job[PeriodicCheckpoints]:
        """Resume from the newest whole checkpoint in ``directory``, and keep writing new ones.

        ``streams`` is read afresh for each checkpoint, so it may be a dict that keeps changing.
        Without it, the restored streams are saved until they are closed or evicted.
        ``lock_timeout`` is the seconds to wait for another session to release ``directory``.
        ``idle_timeout`` and ``on_evict`` apply to each restored stream.
        """
        core = self._core
        core.scheduler.check_open()
        policy = create_eviction_policy(core, idle_timeout, on_evict)
        periodic = PeriodicCheckpoints(core, directory, every_steps, every_seconds, keep, streams)
        return periodic._submit_resume(
            self._wrap_stream, check_seconds("lock_timeout", lock_timeout), policy
        )

    keep_checkpoints = make_blocking(keep_checkpoints_async)

    # Events

    def register_callback(
        self, key: Literal["summary", "checkpoint"], fn: EventCallback, *, blocking: bool = False
    ) -> Registration:
        """Call ``fn(graph_name, tensors)`` for each such event, until it is unregistered.

        It runs on the event loop that registers it. With no loop, or if it is ``blocking``, it
        runs on an engine thread.
        """
        self._core.scheduler.check_open()
        return self._core.services.events.register_callback(key, fn, blocking)

    def add_checkpoint_graph(
        self, name: str, variables: Sequence[str] | None = None, *, replace: bool = False
    ) -> None:
        """Add a graph with no inputs whose jobs hand the variables to the checkpoint callbacks."""
        names = None if variables is None else check_names("variables", variables)
        self._core.registry.add_checkpoint_graph(name, names, replace)

    def enable_dump(
        self,
        directory: StrPath,
        *,
        graphs: Sequence[str] | None = None,
        nodes: Sequence[str] | None = None,
        steps: str | None = None,
        mode: Mode = "output",
        max_bytes: int | None = DEFAULT_MAX_BYTES,
    ) -> Dump:
        """Write the tensors of the jobs that run from now on, in place of any earlier dump.

        Mode ``nan`` writes only the first node that makes NaN or infinity from finite inputs.
        """
        core = self._core
        core.scheduler.check_open()
        dump = Dump(
            core.scheduler, core.dump_dispatcher, directory, graphs, nodes, steps, mode, max_bytes
        )
        core.dump_dispatcher.executor.start()  # a worker could not report a failure to start it
        core.services.dump = dump
        return dump

    def disable_dump(self) -> None:
        """Dump no more jobs. :meth:`flush` waits for the files of earlier ones."""
        self._core.scheduler.check_open()
        self._core.services.dump = None

    def observe(self, fn: Callable[[Job[Any]], object]) -> Callable[[], None]:
        """Call ``fn(job)`` on an engine thread, in the submitter's context, as each job settles.

        Returns a function that ends this.
        """
        if not callable(fn):
            raise InvalidArgumentError(f"fn must be callable, got a {type(fn).__name__}")
        scheduler, registration = self._scheduler, object()

        def end_observation() -> None:
            with scheduler.transaction:
                scheduler.observers.pop(registration, None)

        with scheduler.transaction:
            scheduler.check_open()
            scheduler.observers[registration] = fn
        return end_observation

    def stats(self) -> Stats:
        """The queue, and each graph's counts and timings, as plain data."""
        scheduler, variables = self._scheduler, self._core.store.variables
        with scheduler.transaction:
            if scheduler.is_halted:
                scheduler.check_open()
            job_count, nbytes = scheduler.get_usage()
            metrics = {name: graph.metrics.copy() for name, graph in self._graphs.items()}
            stats: Stats = {
                "workers": len(self._core.workers.threads),
                "pending_jobs": job_count,
                "pending_bytes": nbytes,
                "streams": len(variables.streams),
                "variable_bytes": variables.nbytes,
                "graphs": {},
            }
        stats["graphs"] = {name: each.compute_stats() for name, each in metrics.items()}
        return stats

    # Ending

    def flush_async(self) -> Job[None]:
        """Done when the jobs accepted so far have settled, and all that they owe is delivered."""
        return self._core.submit_flush()

    flush = make_blocking(flush_async)

    @property
    def closed(self) -> bool:
        return self._core.scheduler.close_reason is not None

    def close(self, drain: bool = True, timeout: float | None = None) -> None:
        """Refuse new jobs, settle the pending ones, deliver their callbacks, and free everything.

        They are cancelled at once without ``drain``, or else after ``timeout`` seconds.
        Raises ``CheckpointError`` afterwards if a final checkpoint was not written.
        """
        self._core.close(drain, _check_close_timeout(timeout))
        if error := self._core.pop_checkpoint_error():
            raise error

    async def aclose(self, drain: bool = True, timeout: float | None = None) -> None:
        """:meth:`close` for async code. If cancelled, it cancels the jobs and still closes."""
        done = self._core.close_in_background(drain, _check_close_timeout(timeout))
        try:
            await done
        except anyio.get_cancelled_exc_class():
            self._core.begin_close(drain=False)
            with anyio.move_on_after(_CANCELLED_CLOSE_SECONDS, shield=True):
                await done
            raise
        if error := self._core.pop_checkpoint_error():
            raise error

    def __enter__(self) -> Self:
        self._core.scheduler.check_open()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with _preserve_exception(error_type):
            self.close(drain=error_type is None)

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, error_type: object, *_: object) -> None:
        with _preserve_exception(error_type):
            await self.aclose(drain=error_type is None)

    def _wrap_stream(self, state: StreamState, name: str) -> Stream:
        return Stream(self, state, name)


def _preserve_exception(error_type: object) -> contextlib.AbstractContextManager[None]:
    """Keep a failed final checkpoint, which is logged, from masking a propagating exception."""
    return contextlib.suppress(CheckpointError) if error_type else contextlib.nullcontext()


def _check_close_timeout(timeout: float | None) -> float | None:
    return None if timeout is None or (seconds := check_timeout(timeout)) > 1e9 else seconds
