"""One onnxruntime session: how it is configured, run and freed. Any thread may run it."""

import contextlib
import ctypes
import functools
import itertools
import mmap
import os
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime import InferenceSession  # bound now: the module's attribute may be patched later

from engine.errors import DeviceError, InvalidArgumentError, InvalidModelError
from engine.options import Options
from engine.runtime.device_memory import create_trim_options, find_device_memory
from engine.runtime.devices import CPU_PROVIDER, list_providers, resolve_device, select_device
from engine.runtime.directories import create_temporary_directory
from engine.runtime.exclusive import ProviderLock, get_provider_lock
from engine.runtime.failures import format_error
from engine.runtime.heap import release_heap
from engine.runtime.types import from_ort_value, is_exotic, read_spec, to_ort_value
from engine.tensors.spec import STRING, Specs, TensorSpec, is_ml_dtype

create_run_options: Callable[[], Any] = ort.RunOptions
"""Setting the result's ``terminate`` stops the runs that were given it."""
type Run = Callable[[Sequence[str], dict[str, Any], Any], list[Any]]
"""``run(names, feed, run_options)``. Arrays in the result may be views of the arena."""

WEIGHTS_FILE = "weights"
"""The external-data location by which a model refers to ``SerializedModel.weights``."""
GRAPH_FILE = "model.onnx"
MIN_EXTERNAL_BYTES = 16 * 1024
"""A smaller tensor is stored inside its graph."""
MAX_BLOCKING_BYTES = 4 * 1024 * 1024
"""The largest protobuf that is parsed in one call, which holds the GIL."""
RUNTIME_VERSION: str = f"{ort.__version__} {ort.get_build_info()}"

_OPTIMIZATION_LEVELS = {
    "none": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}
_SAVE_CONFIG = {
    "session.save_model_format": "ONNX",
    "session.optimized_model_external_initializers_file_name": WEIGHTS_FILE,
    "session.optimized_model_external_initializers_min_size_in_bytes": str(MIN_EXTERNAL_BYTES),
}
_MIN_HEAP_RELEASE_BYTES = 1024 * 1024
_UNSET_VERSION = 2**63 - 1
_profile_numbers = itertools.count()


@dataclass(frozen=True)
class SerializedModel:
    """A model as onnxruntime is given it."""

    model_bytes: bytes | mmap.mmap
    weights: mmap.mmap | None = None
    """The content of ``WEIGHTS_FILE``."""
    data_directory: Path | None = None
    """Holds ``weights`` as a file. Subgraphs' tensors and prepacked weights are read only so."""
    model_path: Path | None = None
    """A file that holds ``model_bytes``."""
    is_optimized: bool = False
    context_path: Path | None = None
    """The path beside which EPContext nodes find their cache files."""

    @property
    def nbytes(self) -> int:
        return len(self.model_bytes) + len(self.weights or b"")


class OrtSession:
    """A model loaded for one device and one thread count."""

    def __init__(
        self,
        serialized_model: SerializedModel,
        options: Options,
        thread_count: int,
        *,
        output_directory: Path | None = None,
        save_prepacked: bool = False,
        reuse_buffers: bool = True,
    ) -> None:
        """``output_directory`` gets the optimized model, as ``GRAPH_FILE`` and ``WEIGHTS_FILE``."""
        self._is_initialized = False
        device = options["device"]
        self.provider, provider_options = resolve_device(device, options["device_options"])
        self.memory = find_device_memory(device, options["device_options"])
        self.thread_count = thread_count
        self._lock = get_provider_lock(self.provider)
        self.is_exclusive = self._lock is not None
        try:
            settings = _create_settings(serialized_model, options, thread_count, self.provider)
            settings.enable_mem_reuse = reuse_buffers
            if output_directory is not None:
                settings.optimized_model_filepath = str(output_directory / GRAPH_FILE)
                key = "session.save_external_prepacked_constant_initializers"
                _add_config(settings, {**_SAVE_CONFIG, key: str(int(save_prepacked))})
            with self._lock or contextlib.nullcontext():
                providers = list_providers(self.provider, provider_options)
                session = _create_native_session(serialized_model, settings, providers)
        except InvalidArgumentError:
            raise
        except Exception as error:  # onnxruntime's errors share no narrower base
            message = format_error(error)
            if self.provider == CPU_PROVIDER:
                raise InvalidModelError(f"onnxruntime refuses the model: {message}") from None
            if serialized_model.context_path is None:  # raises if the model itself is at fault
                OrtSession(serialized_model, {**options, "device": "cpu", "device_options": {}}, 1)
            raise DeviceError(f"device {device!r} cannot build it: {message}") from None
        if self.provider not in session.get_providers():
            raise DeviceError(f"device {device!r} did not start; check its drivers and libraries")
        self.native = session
        self._weights = serialized_model.weights  # onnxruntime reads them in place
        if self._weights is not None:
            release_pages(self._weights)  # most were repacked; the rest are paged in again
        if hasattr(session, "create_ortvalue_from_shape_and_type"):  # not in onnxruntime-webgpu
            # The arena never frees its first block, so make that a small one.
            session.create_ortvalue_from_shape_and_type([1], np.uint8, "cpu")
        if self.memory is not None:
            self.memory.allocate_first_region(session)
        try:
            self.inputs = Specs(map(read_spec, session.get_inputs()))
            self.overridable = Specs(map(read_spec, session.get_overridable_initializers()))
            self.outputs = Specs(map(read_spec, session.get_outputs()))
        except (KeyError, ValueError) as error:  # an unknown type, or a name that is not UTF-8
            raise InvalidModelError(f"cannot read the model's signature: {error}") from None
        # The public `run` repeats checks that submission has made, for a quarter of a tiny run.
        self.run: Run = session._sess.run
        if any(map(is_exotic, (*self.inputs, *self.overridable, *self.outputs))):
            self.run = functools.partial(_run_any_type, session, self.outputs)
        if self._lock:
            self.run = functools.partial(_run_with_lock, self._lock, self.run)
        self._is_large = serialized_model.nbytes >= _MIN_HEAP_RELEASE_BYTES
        if self._is_large:
            release_heap()  # onnxruntime packs each weight once more, and then frees that copy
        self._is_initialized = True
        _sessions.add(self)

    def __del__(self) -> None:
        if not self._is_initialized:
            return
        # A tuple frees its last item first, so the weights outlive the session that reads them.
        holder: list[object] = [(self._weights, self.native, self.run)]
        del self.run, self.native
        if self._lock:
            self._lock.free_object(holder)
        del holder
        if self._is_large:
            release_heap()

    @property
    def metadata(self) -> dict[str, Any]:
        native = self.native.get_modelmeta()
        metadata = {"version": 0 if native.version == _UNSET_VERSION else native.version}
        for field in "producer_name", "graph_name", "domain", "description", "graph_description":
            with contextlib.suppress(UnicodeDecodeError):  # no reason to refuse the model
                metadata[field] = getattr(native, field)
        with contextlib.suppress(UnicodeDecodeError):
            metadata.update(native.custom_metadata_map)
        return metadata

    def uses_device(self) -> bool:
        """False if the provider was assigned no node, so that the whole graph runs on the CPU."""
        if self.provider == CPU_PROVIDER:
            return True
        partitions = self.native.get_provider_graph_assignment_info()
        return not partitions or any(part.ep_name != CPU_PROVIDER for part in partitions)

    def trim_memory(self) -> None:
        """Return the arena's free memory to the system."""
        if self.is_exclusive:  # the host could not keep its own sessions clear of such a run
            return
        arena_names = {"cpu:0"}
        if self.memory is not None:
            self.memory.trim_memory()
            arena_names.add(self.memory.arena_name)
        for run_options in map(create_trim_options, arena_names):
            with contextlib.suppress(Exception):
                feed = {spec.name: _make_minimal_value(spec) for spec in self.inputs}
                _run_any_type(self.native, self.outputs, self.outputs.names, feed, run_options)


def check_options(options: Options) -> None:
    """Refuse a missing device. Config keys pass through unchecked, as in onnxruntime."""
    select_device(options, lambda each: resolve_device(each["device"], each["device_options"]))


def release_pages(mapping: mmap.mmap) -> None:
    """Remove a shared mapping's pages from the resident set. Its content is unchanged."""
    if hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED)


def _create_native_session(model: SerializedModel, settings: Any, providers: list[Any]) -> Any:
    """Loading from bytes holds the GIL and retains the bytes, so a large graph loads by path."""
    source: Path | None = model.model_path
    is_large = len(model.model_bytes) > MAX_BLOCKING_BYTES
    if source is None and is_large and model.context_path is None:
        with contextlib.suppress(OSError):
            directory = create_temporary_directory()
            path = directory.path / (
                "model.ort" if is_ort_format(model.model_bytes) else GRAPH_FILE
            )
            path.write_bytes(model.model_bytes)
            source = path
    return InferenceSession(
        source or bytes(model.model_bytes), settings, providers=providers, enable_fallback=0
    )


def is_ort_format(header: bytes | mmap.mmap) -> bool:
    return header[4:8] == b"ORTM"


def _create_settings(
    model: SerializedModel, options: Options, thread_count: int, provider: str
) -> Any:
    settings = ort.SessionOptions()
    settings.log_severity_level = 4  # errors reach the job; onnxruntime would also print them
    settings.intra_op_num_threads = thread_count
    level = "none" if model.is_optimized else options["optimization"]
    settings.graph_optimization_level = _OPTIMIZATION_LEVELS[level]
    settings.enable_cpu_mem_arena = options["memory_reuse"]
    settings.enable_mem_pattern = False  # a pattern is kept for every shape, for ever
    config = {"session.intra_op.spin_duration_us": "1000"}
    if provider != CPU_PROVIDER:
        config["session.record_ep_graph_assignment_info"] = "1"
    if model.context_path is not None:
        config["ep.context_file_path"] = str(model.context_path)
    config.update(options["config"])
    if model.data_directory is not None:
        config["session.model_external_initializers_file_folder_path"] = str(model.data_directory)
    elif (weights := model.weights) is not None:
        settings.add_external_initializers_from_files_in_memory(
            [WEIGHTS_FILE], [weights], [len(weights)]
        )
        config["session.use_external_initializer_file_buffers_directly"] = "1"
    _add_config(settings, config)
    for library in options["custom_ops"]:
        try:
            settings.register_custom_ops_library(library)
        except Exception as error:
            raise InvalidArgumentError(f"option 'custom_ops': {format_error(error)}") from None
    if (profile_directory := options["profile"]) is not None:
        try:
            Path(profile_directory).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidArgumentError(f"option 'profile': {error}") from None
        settings.enable_profiling = True
        prefix = f"profile_{next(_profile_numbers)}"
        settings.profile_file_prefix = str(Path(profile_directory, prefix))
    return settings


def _add_config(settings: Any, config: Mapping[str, str]) -> None:
    for key, value in config.items():
        try:
            settings.add_session_config_entry(key, value)
        except Exception as error:
            raise InvalidArgumentError(f"option 'config': {key!r}: {format_error(error)}") from None


def _run_with_lock(lock: ProviderLock, run: Run, *arguments: Any) -> list[Any]:
    with lock:
        return run(*arguments)


def _make_minimal_value(spec: TensorSpec) -> Any:
    """The smallest value that onnxruntime accepts for an input."""
    if spec.containers[:1] == ("optional",):
        return None
    shape = [dim if isinstance(dim, int) else 0 for dim in spec.shape or ()]
    return spec.wrap_tensor(
        np.full(shape, "", object) if spec.dtype == STRING else np.zeros(shape, spec.dtype)
    )


def _run_any_type(
    session: Any, outputs: Specs, names: Sequence[str], feed: dict[str, Any], run_options: Any
) -> list[Any]:
    specs = [outputs[name] for name in names]
    feed = {
        name: to_ort_value(value)
        if isinstance(value, np.ndarray) and is_ml_dtype(value.dtype)
        else value
        for name, value in feed.items()
    }
    # float8 comes back from a plain run as its bytes; the other types do not come back at all.
    if not any(is_exotic(spec) and spec.dtype.name != "float8_e4m3fn" for spec in specs):
        values = session.run(names, feed, run_options)
        return [
            value.view(spec.dtype) if is_exotic(spec) and value is not None else value
            for value, spec in zip(values, specs, strict=True)
        ]
    wrapped = {}
    for name, value in feed.items():
        if isinstance(value, np.ndarray) and value.dtype != STRING:
            wrapped[name] = ort.OrtValue.ortvalue_from_numpy(value)
        elif isinstance(value, ort.OrtValue):
            wrapped[name] = value
        elif value is not None:
            raise TypeError(
                f"onnxruntime cannot take input {name!r}, which is not a numeric tensor, in a run "
                "that returns bfloat16, float8 or int4; cast that output in the model"
            )
    values = session.run_with_ort_values(names, wrapped, run_options)
    return [from_ort_value(value, spec) for value, spec in zip(values, specs, strict=True)]


_sessions: weakref.WeakSet[OrtSession] = weakref.WeakSet()


def _leak_sessions() -> None:
    """Freeing a session waits for its pool's threads, which a forked child does not have."""
    for session in list(_sessions):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_leak_sessions)
