"""Appends to a decoder's key-value cache in place, where a plain run would copy all of it.

A cache lives in a buffer with spare capacity, and a variable's value is a handle on its first
entries. A step writes only past those, so committed values never change, and a step that fails
or is cancelled commits nothing. Any thread may call.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from engine.analysis.attention_cache import AppendableCaches, find_appendable_caches
from engine.interrupts import create_lock
from engine.model import CompiledModel
from engine.runtime.binding import run_with_binding, wrap_array
from engine.runtime.ort_session import OrtSession
from engine.tensors.compare import is_bit_equal
from engine.tensors.spec import Array, Shape, Specs, TensorHandle, fetch_handles

_MIN_CACHE_BYTES = 4 * 1024 * 1024
"""Of all layers. Copying less is quicker than binding each tensor."""
_MIN_SPARE_LENGTH = 64
_LENGTH_AXIS = 2


@dataclass(slots=True)
class _Buffer:
    array: Array
    ort_value: Any
    claimed_length: int
    """Only the step that extends this length may write. Any other copies the cache first."""


class CacheHandle(TensorHandle):
    __slots__ = ("buffer", "dtype", "nbytes", "shape")

    def __init__(self, buffer: _Buffer, shape: Shape) -> None:
        self.buffer = buffer
        self.dtype = buffer.array.dtype
        self.shape = shape
        self.nbytes = buffer.array.nbytes // buffer.array.shape[_LENGTH_AXIS] * shape[_LENGTH_AXIS]

    def get_view(self) -> Array:
        return self.buffer.array[:, :, : self.shape[_LENGTH_AXIS]]

    def copy(self) -> Array:
        return self.get_view().copy()


class CacheAppender:
    def __init__(self, caches: AppendableCaches, length_session: OrtSession) -> None:
        self._caches = caches
        self._length_session = length_session
        self._lock = create_lock()
        self._is_exact: bool | None = None
        """Whether the first step in place matched a plain run."""

    def run(
        self,
        session: OrtSession,
        prefixes: Sequence[str],
        state_outputs: Mapping[str, str],
        names: Sequence[str],
        feed: dict[str, Any],
        run_options: Any,
    ) -> list[Any]:
        """Each of ``prefixes`` starts the names of one job's tensors."""
        present_names = self._caches.present_names
        original_feed, feed, handles = feed, dict(feed), {}
        if self._is_exact is not False and all(
            name in state_outputs for name in present_names.values()
        ):
            for prefix in prefixes:
                is_fetched = prefix + next(iter(present_names.values())) in names
                if is_fetched and self._is_appending_step(feed, prefix):
                    for past_name, present_name in present_names.items():
                        handle = self._extend_cache(feed[prefix + past_name])
                        handles[prefix + present_name] = handle
                        feed[prefix + past_name] = handle.buffer.ort_value
        feed = fetch_handles(feed)
        if not handles:
            return session.run(names, feed, run_options)
        outputs = {name: handle.buffer.ort_value for name, handle in handles.items()}
        values = run_with_binding(session, names, feed, outputs, run_options)
        values = [handles.get(name, value) for name, value in zip(names, values, strict=True)]
        if self._is_exact is None:
            expected = session.run(names, fetch_handles(original_feed), run_options)
            is_exact = is_bit_equal(list(map(np.asarray, values)), expected)
            with self._lock:  # a concurrent match must not replace a mismatch
                self._is_exact = is_exact and self._is_exact is not False
            return values if is_exact else expected
        return values

    def _is_appending_step(self, feed: Mapping[str, Any], prefix: str) -> bool:
        """Whether the operator will write one token at the end of every cache, and nothing else."""
        caches, session = self._caches, self._length_session
        pasts = [feed[prefix + name] for name in caches.present_names]
        token_input, token_axis = caches.token_axis
        if (
            pasts[0].nbytes * len(pasts) < _MIN_CACHE_BYTES
            or feed[prefix + token_input].shape[token_axis] != 1
            or any(len(past.shape) != 4 for past in pasts)
        ):
            return False
        length_feed = fetch_handles({name: feed[prefix + name] for name in session.inputs.names})
        last_positions, total_length = session.run(caches.length_names, length_feed, None)
        lengths = {past.shape[_LENGTH_AXIS] for past in pasts}
        lengths.update(last_positions.ravel().tolist(), (total_length.ravel() - 1).tolist())
        return len(lengths) == 1

    def _extend_cache(self, past: Any) -> CacheHandle:
        batch_size, head_count, length, width = past.shape
        shape = batch_size, head_count, length + 1, width
        if isinstance(past, CacheHandle):
            buffer = past.buffer
            with self._lock:
                if buffer.claimed_length == length < buffer.array.shape[_LENGTH_AXIS]:
                    buffer.claimed_length += 1
                    return CacheHandle(buffer, shape)
            past = past.get_view()
        capacity = length + max(_MIN_SPARE_LENGTH, length // 4)
        array = np.zeros((batch_size, head_count, capacity, width), past.dtype)
        array[:, :, :length] = past
        return CacheHandle(_Buffer(array, wrap_array(array), length + 1), shape)


def create_cache_appender(
    compiled: CompiledModel, specs: Specs, variables: Collection[str]
) -> CacheAppender | None:
    """``None`` unless variables feed every cache, and all ``specs`` can be bound."""
    proto = compiled.optimized_proto if compiled.is_mapped and variables else None
    if proto is None or any(spec.containers or spec.dtype.kind not in "fiub" for spec in specs):
        return None
    if (caches := find_appendable_caches(proto)) is None:
        return None
    if not set(caches.present_names) <= set(variables):
        return None
    subgraph = compiled.extract_optimized_subgraph(caches.length_names)
    return CacheAppender(caches, compiled.create_session(1, proto=subgraph))
