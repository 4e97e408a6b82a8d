"""onnxruntime's ``InferenceSession`` on the engine, and the patch that installs it.

Whatever the engine refuses or fails is repeated on plain onnxruntime, which then gives its own
result or raises its own exception.
"""

import contextlib
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import anyio.to_thread
import numpy as np
import onnx
from google.protobuf.message import DecodeError

from engine.api.session import Session
from engine.api.shared_session import SharedGraph, get_process_state
from engine.errors import EngineError, QueueFullError
from engine.interrupts import recover_from_exception, recover_in_public_calls, recovers_inline
from engine.model import Source, capture_source
from engine.model.source import has_changed_files, read_fingerprint
from engine.model.traversal import iterate_weights
from engine.primitives import call_outside_hub, get_yielding_lock, spawn_task
from engine.runtime.heap import release_heap
from engine.runtime.patching import replace_session_class
from engine.runtime.plain_session import PlainSession, create_failure
from engine.runtime.session_options import (
    UnsupportedSettingError,
    check_initializers,
    read_config,
    translate_settings,
)

_TERMINATE_POLL_SECONDS = 0.02

_logger = logging.getLogger("engine")
_convert_to_strings = np.vectorize(str, otypes=[object])


@recover_in_public_calls
class InferenceSession(PlainSession):
    """``onnxruntime.InferenceSession``, with concurrent runs batched. Any thread may call it."""

    fallback_reason: str | None = None
    """Why every call runs on plain onnxruntime. ``None`` if the engine schedules them."""
    _shared_graph: SharedGraph | None = None

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: Any = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        # onnxruntime checks the arguments, selects the providers and describes the model.
        super().__init__(path_or_bytes, sess_options, providers, provider_options, **kwargs)
        if kwargs.get("disabled_optimizers"):
            self.fallback_reason = "disabled_optimizers is set"
            return
        try:
            self._attach_to_engine()
        except BaseException as error:
            recover_from_exception(error)
            raise

    @property
    def engine_graph(self) -> tuple[Session, str] | None:
        """The shared session and the name of this model's graph, for its statistics."""
        graph = self._get_current_graph()
        return None if graph is None else (graph.session, graph.name)

    @recovers_inline
    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """Compute ``output_names``, or all outputs. Waits for capacity if the queue is full."""
        graph = self._shared_graph
        try:
            if graph is not None and (run_options is None or self._can_schedule_run_options):
                feed = self._convert_strings(input_feed) if self._string_names else input_feed
                try:
                    if run_options is None:
                        try:
                            result = graph.session.run_graph(graph.name, feed)
                        except QueueFullError:
                            result = _wait_for_capacity_and_run(graph, feed)
                    else:
                        result = _run_until_terminated(graph, feed, run_options)
                    return [result[name] for name in output_names or self._output_names]
                except EngineError, KeyError:
                    pass
                if self._get_current_graph() is not graph:
                    return InferenceSession.run(self, output_names, input_feed, run_options)
                self._validate_input(list(input_feed.keys()))  # raises without a reload
            return call_outside_hub(super().run, output_names, input_feed, run_options)  # type: ignore[no-any-return]
        except BaseException as error:
            recover_from_exception(error)
            raise

    async def arun(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: Any = None,
    ) -> list[Any]:
        """:meth:`run` for asyncio and trio. It never blocks the event loop."""
        if (graph := self._shared_graph) is not None and run_options is None:
            feed = self._convert_strings(input_feed) if self._string_names else input_feed
            with contextlib.suppress(EngineError, KeyError):
                try:
                    job = graph.session.run_graph_async(graph.name, feed)
                except QueueFullError:
                    job = await graph.session.asubmit(graph.name, feed)
                result = await job
                return [result[name] for name in output_names or self._output_names]
        return await anyio.to_thread.run_sync(self.run, output_names, input_feed, run_options)

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: Any = None,
    ) -> None:
        """Call ``callback(outputs, user_data, error_message)`` on another thread after the run."""
        feed = dict(input_feed)
        self._validate_input(list(feed))

        def run_and_call_back() -> None:
            try:
                outputs, message = self.run(output_names, feed, run_options), ""
            except Exception as error:
                outputs, message = [], str(error)
            try:
                callback(outputs, user_data, message)
            except Exception:
                _logger.exception("the callback of run_async raised")

        spawn_task(get_process_state().executor, run_and_call_back)

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        """Load the model again for other providers."""
        self._shared_graph = None
        super().set_providers(providers, provider_options)
        self._attach_to_engine()

    def _attach_to_engine(self) -> None:
        """Replace the native session with a graph, unless the engine cannot reproduce it."""
        source = capture_source(self._model_path or self._model_bytes)
        is_path = isinstance(source, Path)
        self._fingerprints = {str(source): read_fingerprint(str(source))} if is_path else {}
        try:
            graph = self._create_graph(source)
        # RuntimeError: no thread can be started. UnicodeDecodeError: metadata that is not UTF-8.
        except (UnsupportedSettingError, EngineError, RuntimeError, UnicodeDecodeError) as error:
            self.fallback_reason = str(error)
            _logger.info("an InferenceSession runs on plain onnxruntime: %s", error)
            return
        self._output_names = [output.name for output in self.get_outputs()]
        self._string_names = [i.name for i in self.get_inputs() if i.type == "tensor(string)"]
        # Run options may hold a LoRA adapter, which overrides initializers and cannot be read.
        self._can_schedule_run_options = (
            graph.options["device"] == "cpu" and not self.get_overridable_initializers()
        )
        self._shared_graph, self.fallback_reason = graph, None

    def _create_graph(self, source: Source) -> SharedGraph:
        if self._read_config_from_model:
            raise UnsupportedSettingError("read_config_from_model is set")
        options = translate_settings(self)
        if self._sess_options_initial is not None:
            options["config"] = read_config(self.get_session_options())
            check_initializers(self._sess_options_initial, _list_initializers(source))
        graph = SharedGraph(source, options)
        specs = graph.session.describe(graph.name).inputs
        for argument in self.get_inputs():
            spec = specs[argument.name]
            if not spec.containers and list(spec.shape or ()) != argument.shape:
                raise UnsupportedSettingError(
                    f"sess_options overrides a free dimension of input {spec.name!r}"
                )
        self._unload_native()
        release_heap()
        return graph

    def _get_current_graph(self) -> SharedGraph | None:
        """The graph in this process's shared session. After a fork, the first call loads it."""
        state = get_process_state()
        if (graph := self._shared_graph) is not None and graph.process_state is not state:
            with get_yielding_lock(state.load_lock):
                if self._shared_graph is graph:
                    self._check_model_file()
                    self._shared_graph = SharedGraph(graph.source, graph.options)
        return self._shared_graph

    def _reload_native(self) -> None:
        with get_process_state().load_lock:
            self._check_model_file()
            super()._reload_native()

    def _check_model_file(self) -> None:
        if has_changed_files(self._fingerprints):
            raise create_failure(
                f"this call must reload {self._model_path!r}, which was changed or deleted after "
                "the session was created; create a new session, or pass the model as bytes"
            )

    def _convert_strings(self, input_feed: Mapping[str, Any]) -> Mapping[str, Any]:
        """onnxruntime applies ``str`` to each object, ``None`` and ``bytes`` included."""
        if not isinstance(input_feed, Mapping):
            return input_feed
        feed = dict(input_feed)
        for name in self._string_names:
            value = feed.get(name)
            array = np.array(value, object) if isinstance(value, list) else value
            if isinstance(array, np.ndarray) and array.dtype == object:
                feed[name] = _convert_to_strings(array)
        return feed


def patch_onnxruntime() -> contextlib.AbstractContextManager[object]:
    """Make ``onnxruntime.InferenceSession`` the engine's class, in imported modules too.

    As a context manager it undoes that on exit. Sessions that were created meanwhile keep working.
    """
    return replace_session_class(InferenceSession)


def _wait_for_capacity_and_run(graph: SharedGraph, feed: Mapping[str, Any]) -> dict[str, Any]:
    job = graph.session.submit(graph.name, feed, copy=False)
    try:
        return job.result()
    finally:
        job.cancel()  # in case of KeyboardInterrupt


def _run_until_terminated(
    graph: SharedGraph, feed: Mapping[str, Any], run_options: Any
) -> dict[str, Any]:
    """``run_options.terminate`` is a native flag that another thread may set, so it is polled."""
    job = graph.session.submit(graph.name, feed, copy=False)
    try:
        while not run_options.terminate:
            with contextlib.suppress(TimeoutError):
                return job.result(_TERMINATE_POLL_SECONDS)
    finally:
        job.cancel()
    raise create_failure("Exiting due to terminate flag being set to true.")


def _list_initializers(source: Source) -> list[onnx.TensorProto]:
    try:
        if isinstance(source, bytes):
            model = onnx.load_model_from_string(source)
        else:
            model = onnx.load_model(str(source), "protobuf", load_external_data=False)
    except DecodeError:
        raise UnsupportedSettingError("sess_options is given for a model in ORT format") from None
    return list(iterate_weights(model.graph))
