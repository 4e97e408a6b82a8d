"""One device's memory: runs that read and write it, and copies within it. Any thread may call.

onnxruntime exposes no strided copy, so every copy is a run of a generated graph.
"""

import contextlib
import functools
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper
from onnxruntime import InferenceSession  # bound now: the module's attribute may be patched later
from onnxruntime.capi import onnxruntime_pybind11_state as native_module

from engine.errors import InvalidArgumentError
from engine.options import get_device_kind
from engine.runtime.device_tensor import Block, DeviceTensor
from engine.runtime.devices import CPU_PROVIDER, CUDA_PROVIDER, TENSORRT_PROVIDER, resolve_device
from engine.runtime.failures import format_error, is_out_of_memory
from engine.tensors.spec import (
    Array,
    ConcatenatedTensor,
    TensorHandle,
    TensorSpec,
    fetch_handle,
)

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_LEGACY_DEFAULT_STREAM = 1
_ALIGNMENT = 256
"""CUDA kernels assume that of an allocation, and a misaligned access breaks the whole process."""
_ARITY_RATIO = 4
"""Copy graphs have a power of this many inputs, so that few of them are built."""
_HOST = ort.OrtDevice.make("cpu", 0)._get_c_device()

type _CopyKey = tuple[np.dtype[Any], int, int, bool]
"""The arguments of ``_serialize_copy_graph``."""


class DeviceMemory:
    def __init__(self, provider: str, index: int) -> None:
        self._is_cuda = is_cuda = provider == CUDA_PROVIDER
        self._provider = provider, {"device_id": index} if is_cuda else {}
        self._type, self._index = "cuda" if is_cuda else "cpu", index
        self._device = ort.OrtDevice.make(self._type, index)._get_c_device()
        self.dlpack_device = _DLPACK_CUDA if is_cuda else _DLPACK_CPU, index
        self.arena_name = f"gpu:{index}" if is_cuda else "cpu:0"
        self.sparse_blocks: dict[weakref.ref[Block], object] = {}
        """Those that have lost a view since the last compaction."""
        self._copy_sessions: dict[_CopyKey, Any] = {}

    def __str__(self) -> str:
        return f"{self._type}:{self._index}"

    def run_session(
        self,
        session: Any,
        outputs: Sequence[TensorSpec],
        device_names: Collection[str],
        feed: Mapping[str, Any],
        run_options: Any,
    ) -> list[Any]:
        """Run a native session. Outputs among ``device_names`` stay here, unless they are empty."""
        values = {name: self.get_ort_value(value) for name, value in feed.items()}
        devices = {s.name: self._device if s.name in device_names else _HOST for s in outputs}
        results = []
        for spec, value in zip(outputs, _run(session, values, devices, run_options), strict=True):
            if spec.name in feed:  # it shares the memory of an input, which may be the caller's
                results.append(
                    self.copy_tensor(feed[spec.name])
                    if spec.name in device_names
                    else np.array(feed[spec.name])
                )
            elif spec.name not in device_names or not (block := Block(self, value)).shape:
                results.append(value.numpy())
            elif 0 in block.shape:
                results.append(np.empty(block.shape, spec.dtype))
            else:
                results.append(DeviceTensor.from_block(block, spec.dtype))
        self._compact_blocks()
        return results

    def get_ort_value(self, value: Array | TensorHandle) -> Any:
        """What can be bound for ``value``: a contiguous ``OrtValue`` here, or a host array."""
        if type(value) is ConcatenatedTensor:
            return self._concatenate(value.parts, value.axis, self._device)
        if type(value) is DeviceTensor and (block := value.location[0]).memory is self:
            is_whole = value.shape == block.shape
            return (
                block.ort_value
                if is_whole
                else self._concatenate([value], block.axis, self._device)
            )
        return fetch_handle(value)

    def fetch_tensor(self, tensor: DeviceTensor) -> Array:
        block = tensor.location[0]
        if not (tensor.shape and tensor.nbytes):
            return np.array(block.ort_value.numpy())
        return np.array(self._concatenate([tensor], block.axis, _HOST, must_copy=True).numpy())

    def copy_tensor(self, value: Array | TensorHandle) -> DeviceTensor:
        """A copy here, which shares its block with nothing."""
        if value.shape and value.nbytes:
            axis = value.location[0].axis if type(value) is DeviceTensor else 0
            ort_value = self._concatenate([value], axis, self._device, must_copy=True)
        else:
            ort_value = self._upload_array(np.array(value))
        return DeviceTensor.from_block(Block(self, ort_value), value.dtype)

    def import_tensor(self, value: Any, spec: TensorSpec, copy: bool) -> DeviceTensor | None:
        """``None`` unless ``value`` is a contiguous DLPack tensor here, and fits ``spec``."""
        if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
            return None
        try:
            if not can_bind(spec) or tuple(value.__dlpack_device__()) != self.dlpack_device:
                return None
            capsule = value.__dlpack__(stream=_LEGACY_DEFAULT_STREAM if self._is_cuda else None)
            block = Block(self, native_module.OrtValue.from_dlpack(capsule))
        except BufferError, RuntimeError, TypeError, ValueError:  # the host path reports the cause
            return None
        has_dtype = block.ort_value.element_type() == helper.np_dtype_to_tensor_dtype(spec.dtype)
        if not (has_dtype and block.shape and all(block.shape) and spec.allows(block.shape)):
            return None
        # The producer has ordered its writes before later work on the default stream, for which
        # onnxruntime's streams do not wait. A copy to the host on that stream does.
        self._fence.numpy()
        tensor = DeviceTensor.from_block(block, spec.dtype)
        is_aligned = not self._is_cuda or block.ort_value.data_ptr() % _ALIGNMENT == 0
        return tensor if is_aligned and not copy else self.copy_tensor(tensor)

    def allocate_first_region(self, session: Any) -> None:
        """An arena never frees its first region, so make that a small one."""
        session.create_ortvalue_from_shape_and_type([1], np.uint8, self._type, self._index)

    def trim_memory(self) -> None:
        """Return the free memory of the copy graphs' arenas to the device."""
        self._compact_blocks()
        run_options = create_trim_options(self.arena_name)
        for (dtype, *_), session in list(self._copy_sessions.items()):
            feed = {
                arg.name: np.empty(0, np.int64 if arg.name == "indices" else dtype)
                for arg in session.get_inputs()
            }
            with contextlib.suppress(Exception):  # a terminated run raises, after it has shrunk
                session.run(None, feed, run_options)

    @functools.cached_property
    def _fence(self) -> Any:
        return self._upload_array(np.zeros(1, np.uint8))

    def _upload_array(self, array: Array) -> Any:
        shape, dtype = array.shape, array.dtype
        value = ort.OrtValue.ortvalue_from_shape_and_type(shape, dtype, self._type, self._index)
        if array.size:
            value.update_inplace(array)
        return value._get_c_value()

    def _concatenate(
        self, parts: Sequence[Any], axis: int, device: Any, *, must_copy: bool = False
    ) -> Any:
        """An ``OrtValue`` of ``parts`` joined along ``axis``. Raises ``MemoryError``."""
        offsets: dict[int, int] = {}
        sources: list[Any] = []
        indices: list[int] = []
        total_length = 0
        for part in parts:
            source, start = part.location if type(part) is DeviceTensor else (part, 0)
            if type(source) is Block and (
                source.memory is not self or (source.axis != axis and source.shape != part.shape)
            ):
                source, start = part, 0
            if (offset := offsets.get(id(source))) is None:
                offset = offsets[id(source)] = total_length
                total_length += source.shape[axis]
                sources.append(source)
            start += offset
            indices += range(start, start + part.shape[axis])
        is_identity = len(indices) == total_length and indices == [*range(total_length)]
        values = [s.ort_value if type(s) is Block else self.get_ort_value(s) for s in sources]
        if is_identity and len(values) == 1 and not must_copy:
            return values[0]
        arity, dtype, shape = 1, parts[0].dtype, parts[0].shape
        while arity < len(values):
            arity *= _ARITY_RATIO
        values += [np.empty((*shape[:axis], 0, *shape[axis + 1 :]), dtype)] * (arity - len(values))
        feed = {f"part_{index}": value for index, value in enumerate(values)}
        if not is_identity:
            feed["indices"] = np.array(indices, np.int64)
        try:
            session = self._get_copy_session((dtype, axis, arity, not is_identity))
            return _run(session, feed, {"result": device}, None)[0]
        except Exception as error:  # onnxruntime's errors share no narrower base
            if is_out_of_memory(error):
                raise MemoryError(f"device {self}: {format_error(error)}") from None
            raise

    def _get_copy_session(self, key: _CopyKey) -> Any:
        if (session := self._copy_sessions.get(key)) is None:
            settings = ort.SessionOptions()
            settings.log_severity_level, settings.intra_op_num_threads = 4, 1
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            settings.enable_mem_pattern = False
            settings.enable_cpu_mem_arena = not self._is_cuda
            model = _serialize_copy_graph(*key)
            session = InferenceSession(model, settings, [self._provider], enable_fallback=0)
            self.allocate_first_region(session)
            session = self._copy_sessions.setdefault(key, session)
        return session

    def _compact_blocks(self) -> None:
        """Move the views out of blocks that are under half used, so that those are freed."""
        while self.sparse_blocks:
            with contextlib.suppress(KeyError, MemoryError):  # KeyError: another thread took it
                if (block := self.sparse_blocks.popitem()[0]()) is None:
                    continue
                axis = block.axis
                views = [view for ref in block.views if (view := ref()) is not None]
                if 0 < 2 * sum(view.shape[axis] for view in views) < block.shape[axis]:
                    value = self._concatenate(views, axis, self._device)
                    Block(self, value).attach_views(views, axis)


def can_bind(spec: TensorSpec) -> bool:
    """Whether I/O binding and DLPack support such a value."""
    return not spec.containers and spec.dtype.kind in "fiub" and spec.dtype.isbuiltin == 1


def create_trim_options(arena_name: str) -> Any:
    """Only a run can shrink an arena. One that is terminated beforehand executes no node."""
    run_options = ort.RunOptions()
    run_options.terminate = True
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arena_name)
    return run_options


def find_device_memory(
    device: str | Sequence[str], options: Mapping[str, Any]
) -> DeviceMemory | None:
    """``None`` if tensors do not stay on ``device``. Another name for the CPU provider has one."""
    provider, settings = resolve_device(device, options)
    if provider in (CUDA_PROVIDER, TENSORRT_PROVIDER):
        key = CUDA_PROVIDER, int(settings.get("device_id", 0))
    elif provider == CPU_PROVIDER and get_device_kind(device) != "cpu":
        key = CPU_PROVIDER, 0
    else:
        return None
    return _memories.get(key) or _memories.setdefault(key, DeviceMemory(*key))


def find_output_memory(
    output_device: object, graph_memory: DeviceMemory | None, subject: str
) -> DeviceMemory | None:
    """Check the argument ``output_device``. ``None`` for the host."""
    if isinstance(output_device, str):
        memory = find_device_memory(output_device, {})
        if get_device_kind(output_device) == "cpu" or (memory and memory is graph_memory):
            return memory
    expected = "'cpu'" if graph_memory is None else "'cpu' or the graph's own device"
    raise InvalidArgumentError(
        f"{subject}: output_device must be {expected}, got {output_device!r}"
    )


def _run(
    session: Any, feed: Mapping[str, Any], output_devices: Mapping[str, Any], run_options: Any
) -> list[Any]:
    binding = native_module.SessionIOBinding(session._sess)
    for name, value in feed.items():
        if type(value) is np.ndarray:
            binding.bind_input(name, value)
        else:
            binding.bind_ortvalue_input(name, value)
    for name, device in output_devices.items():
        binding.bind_output(name, device)
    session._sess.run_with_iobinding(binding, run_options)
    # An item retains its vector, and the binding's vector retains every input and output.
    outputs, values = binding.get_outputs(), []
    for index in range(len(output_devices)):
        vector = native_module.OrtValueVector()
        vector.push_back(outputs[index])
        values.append(vector[0])
    return values


def _serialize_copy_graph(dtype: np.dtype[Any], axis: int, arity: int, has_indices: bool) -> bytes:
    """Concatenates ``arity`` inputs along ``axis``, and then may select ``indices`` on it."""
    element_type = helper.np_dtype_to_tensor_dtype(dtype)
    names = [f"part_{index}" for index in range(arity)]
    inputs = [helper.make_tensor_value_info(name, element_type, None) for name in names]
    nodes = [helper.make_node("Concat", names, ["joined" if has_indices else "result"], axis=axis)]
    if has_indices:
        inputs.append(helper.make_tensor_value_info("indices", TensorProto.INT64, None))
        nodes, source = (nodes, "joined") if arity > 1 else ([], names[0])
        nodes.append(helper.make_node("Gather", [source, "indices"], ["result"], axis=axis))
    result = helper.make_tensor_value_info("result", element_type, None)
    graph = helper.make_graph(nodes, "copy", inputs, [result])
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return bytes(model.SerializeToString())


_memories: dict[tuple[str, int], DeviceMemory] = {}
