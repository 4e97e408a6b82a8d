"""Runs whose variables, and results if asked, stay on the device. Any thread may call."""

import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from numpy import ndarray

from engine.runtime.device_memory import DeviceMemory
from engine.runtime.device_tensor import DeviceTensor
from engine.runtime.ort_session import OrtSession
from engine.runtime.session_pool import bind_weakly
from engine.tensors.inputs import MAX_INLINE_BYTES
from engine.tensors.spec import Array, TensorHandle, TensorSpec


class DeviceRunner:
    def __init__(self, memory: DeviceMemory, variables: Collection[str]) -> None:
        self._memory = memory
        self._variables = variables
        self._uploads: dict[int, tuple[weakref.ref[Array], DeviceTensor]] = {}
        """Copies of the variables' host arrays, by ``id``, for as long as those exist."""

    def run(
        self,
        session: OrtSession,
        prefixes: Sequence[str],
        state_outputs: Mapping[str, str],
        names: Sequence[str],
        feed: dict[str, Any],
        run_options: Any,
    ) -> list[Any]:
        """A ``RunAdapter``."""
        feed = dict(feed)
        for name in self._variables:
            if type(value := feed.get(name)) is ndarray and value.nbytes > MAX_INLINE_BYTES:
                feed[name] = self._upload_variable(value)
        if not state_outputs and not any(isinstance(v, TensorHandle) for v in feed.values()):
            return session.run(names, feed, run_options)  # it copies inputs without the GIL
        outputs = [session.outputs[name] for name in names]
        state_names = {prefix + name for prefix in prefixes for name in state_outputs}
        device_names = {s.name for s in outputs if s.name in state_names and not _is_counter(s)}
        return self._memory.run_session(session.native, outputs, device_names, feed, run_options)

    def _upload_variable(self, array: Array) -> DeviceTensor:
        if (entry := self._uploads.get(key := id(array))) is None:
            discard = bind_weakly(self._discard_upload, key)
            reference = weakref.ref(array, lambda _: discard())
            entry = self._uploads[key] = reference, self._memory.copy_tensor(array)
        return entry[1]

    def _discard_upload(self, key: int) -> None:
        self._uploads.pop(key, None)


def _is_counter(spec: TensorSpec) -> bool:
    """Such state has no rows, so jobs share a batch only if the host finds its values equal."""
    return spec.dtype.kind != "f" and spec.nbytes is not None and spec.nbytes <= 64
