"""Arrays to and from little-endian bytes in C order. Any thread may call this.

Data is copied in chunks, so that no step holds the GIL for long or copies a whole array.
"""

import io
from collections.abc import Iterator
from typing import Any, Protocol

import ml_dtypes
import numpy as np

from engine.errors import CheckpointError

type Array = np.ndarray[Any, np.dtype[Any]]

CHUNK_BYTES = 4 << 20

_NUMPY_NAMES = """bool int8 int16 int32 int64 uint8 uint16 uint32 uint64
    float16 float32 float64 complex64 complex128"""
_ML_NAMES = """bfloat16 float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz
    float8_e5m2 float8_e5m2fnuz float8_e5m3fnu float8_e8m0fnu float6_e2m3fn float6_e3m2fn
    float4_e2m1fn int4 uint4 int2 uint2 int1 uint1 complex32 bcomplex32"""

#: Every dtype of fixed size that a checkpoint holds, by the name it has in the file.
DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in _NUMPY_NAMES.split()},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in _ML_NAMES.split()},
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Readable(Protocol):
    def readinto(self, buffer: memoryview, /) -> int: ...


class MemoryFile(io.RawIOBase):
    """A file over a flat view of bytes. Unlike BytesIO, it copies with the GIL released."""

    def __init__(self, view: memoryview) -> None:
        self._view = view
        self._position = 0

    def readable(self) -> bool:
        return True

    def writable(self) -> bool:
        return not self._view.readonly

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        self._position = max(0, (0, self._position, len(self._view))[whence] + offset)
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        return self._copy_bytes(self._view[self._position :], buffer)

    def write(self, data: Any, /) -> int:
        return self._copy_bytes(data, self._view[self._position :])

    def close(self) -> None:
        self._view.release()  # Otherwise a traceback keeps a bytearray from being resized.
        super().close()

    def _copy_bytes(self, source: memoryview, target: memoryview) -> int:
        count = min(len(source), len(target))
        np.copyto(np.frombuffer(target, np.uint8, count), np.frombuffer(source, np.uint8, count))
        self._position += count
        return count


def to_native_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def iterate_chunks(array: Array) -> Iterator[memoryview]:
    """Yield the bytes of ``array``: views where its layout allows, else small copies."""
    if array.nbytes <= CHUNK_BYTES:
        yield _view_bytes(np.asarray(array, to_native_dtype(array.dtype), order="C"))
    elif rows_per_chunk := CHUNK_BYTES // (array.nbytes // len(array)):
        for start in range(0, len(array), rows_per_chunk):
            yield from iterate_chunks(array[start : start + rows_per_chunk])
    else:
        for row in array:
            yield from iterate_chunks(row)


def read_array(file: Readable, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """Read into a new array. The caller has checked that the file can hold that much."""
    array = np.empty(shape, dtype)
    remaining = _view_bytes(array)
    while remaining:
        count = file.readinto(remaining[:CHUNK_BYTES])
        if not count:
            raise CheckpointError("the file is truncated: the data ends inside a tensor")
        remaining = remaining[count:]
    return array


def pack_strings(array: Array) -> Array:
    """Return each string's byte length as a uint64, then all the UTF-8, as one uint8 array."""
    lengths = np.empty(array.size, "<u8")
    packed = io.BytesIO()
    packed.seek(lengths.nbytes)
    for index, item in enumerate(array.flat):
        if not isinstance(item, str):
            raise TypeError(f"an object array must hold only str, got {type(item).__name__}")
        lengths[index] = packed.write(item.encode("utf-8", "surrogatepass"))
    packed.seek(0)
    packed.writelines(iterate_chunks(lengths))
    return np.frombuffer(packed.getvalue(), np.uint8)


def unpack_strings(packed: Array, count: int) -> Array:
    """Invert `pack_strings`, returning a flat object array."""
    position = 8 * count
    if position > packed.size:
        raise ValueError(f"{packed.size} bytes cannot hold {count} strings")
    data = packed.data
    strings = np.empty(count, object)
    for index, length in enumerate(data[:position].cast("Q")):
        strings[index] = str(data[position : position + length], "utf-8", "surrogatepass")
        position += length
    if position != packed.size:
        raise ValueError(f"string lengths sum to {position} bytes, expected {packed.size}")
    return strings


def _view_bytes(array: Array) -> memoryview:
    # The buffer protocol refuses the ml_dtypes types, hence the view.
    return array.reshape(-1).view(np.uint8).data
