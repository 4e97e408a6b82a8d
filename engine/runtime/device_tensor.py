"""Tensors in a device's memory. Their values never change, and any thread may use them.

A batched run gives one block for each output, and each job gets a view of its rows. If the same
jobs share the next batch, that block is its input, with no copy.
"""

import functools
import math
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from engine.tensors.spec import Array, Shape, TensorHandle, format_type

if TYPE_CHECKING:
    from engine.runtime.device_memory import DeviceMemory


class Block:
    """One contiguous allocation."""

    __slots__ = ("__weakref__", "axis", "memory", "ort_value", "shape", "views")

    def __init__(self, memory: DeviceMemory, ort_value: Any) -> None:
        self.memory = memory
        self.ort_value = ort_value
        self.shape: Shape = tuple(ort_value.shape())
        self.axis = 0
        """The one along which its views divide it."""
        self.views: Sequence[weakref.ref[DeviceTensor]] = ()

    def attach_views(self, views: Sequence[DeviceTensor], axis: int) -> None:
        """Make ``views`` refer to consecutive parts of this block, which they must cover."""
        on_free = functools.partial(self.memory.sparse_blocks.__setitem__, weakref.ref(self))
        self.axis, self.views, start = axis, [weakref.ref(view, on_free) for view in views], 0
        for view in views:
            view.location = self, start
            start += view.shape[axis]


class DeviceTensor(TensorHandle):
    """A tensor on a device. ``from_dlpack`` shares its memory, and ``numpy.asarray`` fetches it."""

    __slots__ = ("__weakref__", "dtype", "location", "nbytes", "shape")

    location: tuple[Block, int]
    """Its block, and its first index on the block's axis. Compaction replaces the pair at once."""

    def __init__(self, dtype: np.dtype[Any], shape: Shape, nbytes: int) -> None:
        self.dtype = dtype
        self.shape = shape
        self.nbytes = nbytes

    @classmethod
    def from_block(cls, block: Block, dtype: np.dtype[Any]) -> DeviceTensor:
        tensor = cls(dtype, block.shape, math.prod(block.shape) * dtype.itemsize)
        tensor.location = block, 0
        return tensor

    def copy(self) -> Array:
        return self.location[0].memory.fetch_tensor(self)

    def split(self, axis: int, lengths: Sequence[int]) -> list[DeviceTensor]:
        """Views of a run's output, with those ``lengths`` on ``axis``."""
        dtype, shape, slice_bytes = self.dtype, self.shape, self.nbytes // self.shape[axis]
        shapes = {n: (*shape[:axis], n, *shape[axis + 1 :]) for n in set(lengths)}
        views = [DeviceTensor(dtype, shapes[n], n * slice_bytes) for n in lengths]
        self.location[0].attach_views(views, axis)
        return views

    def __dlpack__(self, *, stream: object = None, max_version: object = None) -> object:
        """The run that wrote it has finished, so ``stream`` has nothing to wait for."""
        return self.location[0].memory.get_ort_value(self).__dlpack__()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.location[0].memory.dlpack_device

    def __repr__(self) -> str:
        return f"<DeviceTensor {format_type(self.dtype, self.shape)} on {self.location[0].memory}>"
