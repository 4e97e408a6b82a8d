"""The checkpoint format, as ``docs/checkpoint-format.md`` describes it.

Nothing here keeps state, so any thread may call it. The arrays of a checkpoint must not change
while it is being written.
"""

import io
import json
import math
import os
import sys
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO
from urllib.parse import quote, unquote

import numpy as np

from engine.atomic import atomic_write
from engine.errors import CheckpointError, NewerCheckpointError
from engine.state import safetensors_header, tensor_bytes
from engine.state.npz import read_npz
from engine.state.safetensors_header import DTYPE_CODES, LENGTH_BYTES, METADATA_KEY, TensorEntry
from engine.state.tensor_bytes import DTYPE_NAMES, DTYPES, Array, MemoryFile

type Source = bytes | bytearray | memoryview | str | os.PathLike[str]

FORMAT_VERSION = 1

_CHECKSUM_KEY = "onnx-engine.crc32"
_VERSION_KEY = "onnx-engine.format_version"
_USER_KEY = "onnx-engine.metadata"
_TYPE_PREFIX = "onnx-engine.type."
# Any one key identifies an engine checkpoint, so corrupting another cannot bypass verification.
_ENGINE_KEYS = (_CHECKSUM_KEY, _VERSION_KEY, _USER_KEY)

_HEADER_PREFIX = f'{{"{METADATA_KEY}":{{"{_CHECKSUM_KEY}":"'.encode()
_CHECKSUM_START = LENGTH_BYTES + len(_HEADER_PREFIX)
_CHECKSUM_END = _CHECKSUM_START + 8

# float8 has codes, but one such tensor makes the library's numpy loader fail on the whole file.
_WRITTEN_CODES = {dtype: code for code, dtype in DTYPE_CODES.items() if not code.startswith("F8")}

_BUFFER_BYTES = 256 << 10
_WRITEBACK_BYTES = 16 << 20


@dataclass(frozen=True)
class Checkpoint:
    """What a checkpoint holds."""

    variables: Mapping[str, Array] = field(default_factory=dict)
    """The variables of a session, or of one stream."""
    streams: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)
    """The variables of each named stream."""
    metadata: Any = None
    """The user's own JSON data."""


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    """Return the bytes that `write_checkpoint` puts in a file."""
    with _translate_errors("cannot encode the checkpoint"):
        header, arrays = _build_layout(checkpoint)
        # BytesIO adopts a bytes object that nothing else refers to, lets us fill it in place, and
        # hands the same one back. So the data is copied once.
        result = io.BytesIO(bytes(len(header) + sum(array.nbytes for array in arrays)))
        with io.BufferedWriter(MemoryFile(result.getbuffer()), _BUFFER_BYTES) as file:
            for _ in _write_chunks(file, header, arrays):
                pass
        return result.getvalue()


def write_checkpoint(checkpoint: Checkpoint, path: str | os.PathLike[str]) -> None:
    """Replace the file at ``path``, atomically and durably."""
    if not isinstance(path, str | os.PathLike):
        raise CheckpointError(f"a checkpoint is written to a path, got {type(path).__name__}")
    with _translate_errors(f"cannot write checkpoint {os.fspath(path)!r}"):
        header, arrays = _build_layout(checkpoint)
        with atomic_write(path) as file:
            for start, size in _write_chunks(file, header, arrays):
                if sys.platform == "linux":
                    # This starts writing dirty pages out without waiting for them, so the disk
                    # works while we compute the checksum, and the final fsync has little to do.
                    os.posix_fadvise(file.fileno(), start, size, os.POSIX_FADV_DONTNEED)


def read_checkpoint(source: Source) -> Checkpoint:
    """Read and verify a checkpoint that the engine wrote, from bytes or a path.

    Each array is new and has its own memory. Anything but a whole checkpoint of a known format
    raises `CheckpointError`.
    """
    with _open_source(source, "cannot read checkpoint") as (file, size):
        if not _is_zip(file):
            header, metadata, descriptions = _read_header(file, size)
            if _is_engine_checkpoint(metadata):
                return _read_and_verify(file, size, header, metadata, descriptions)
            safetensors_header.validate_entries(
                descriptions, size - len(header)
            )  # Reports corruption first.
        raise CheckpointError(
            "the file is not an onnx-engine checkpoint, so it has no checksum; read a plain"
            " safetensors or .npz file with engine.import_tensors()"
        )


def import_tensors(source: Source) -> dict[str, Array]:
    """Read a plain safetensors or ``.npz`` file, from bytes or a path, for ``restore_state``.

    Nothing is ever unpickled. A checkpoint that the engine wrote is verified as by
    `read_checkpoint`, and gives its variables. Failures raise `CheckpointError`.
    """
    with _open_source(source, "cannot import tensors from") as (file, size):
        if _is_zip(file):
            return read_npz(file, size)
        header, metadata, descriptions = _read_header(file, size)
        if not _is_engine_checkpoint(metadata):
            return _read_tensors(file, descriptions, size - len(header))
        checkpoint = _read_and_verify(file, size, header, metadata, descriptions)
        if checkpoint.streams:
            raise CheckpointError(
                "the file holds named streams; read it with engine.read_checkpoint()"
            )
        return dict(checkpoint.variables)


@contextmanager
def _translate_errors(action: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError as error:
        raise type(error)(f"{action}: {error}") from error.__cause__
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{action}: {getattr(error, 'strerror', None) or error}") from error
    except MemoryError as error:
        raise CheckpointError(f"{action}: out of memory") from error


# Names


def _encode_key(stream: str | None, name: str | None) -> str:
    """Return a variable's key in the file or, if ``name`` is None, an empty stream's key."""
    if stream is None and name and name.isprintable() and name[0] != "@" and name != METADATA_KEY:
        return name
    parts = [quote(part, "", errors="surrogatepass") for part in (stream, name) if part is not None]
    return "/".join(["@variable" if stream is None else "@stream", *parts])


def _assemble_checkpoint(tensors: Mapping[str, Array], metadata: Any) -> Checkpoint:
    """Group ``tensors`` by stream, inverting `_encode_key`."""
    variables: dict[str, Array] = {}
    streams: dict[str, dict[str, Array]] = {}
    for key, array in tensors.items():
        if not key.startswith("@"):
            variables[key] = array
            continue
        match [unquote(part, errors="surrogatepass") for part in key.split("/")]:
            case ["@variable", name]:
                variables[name] = array
            case ["@stream", stream]:
                streams.setdefault(stream, {})
            case ["@stream", stream, name]:
                streams.setdefault(stream, {})[name] = array
            case _:
                raise ValueError(f"unknown key {key!r}")
    return Checkpoint(variables, streams, metadata)


# Writing


def _build_layout(checkpoint: Checkpoint) -> tuple[bytes, list[Array]]:
    """Return the header, with a zeroed checksum, and the arrays in data order."""
    metadata = {
        _CHECKSUM_KEY: "0" * 8,
        _VERSION_KEY: str(FORMAT_VERSION),
        _USER_KEY: serialize_metadata(checkpoint.metadata),
    }
    arrays: dict[str, Array] = {}
    stored_types: dict[str, tuple[str, tuple[int, ...]]] = {}
    for stream, name, value in _flatten_variables(checkpoint):
        key = _encode_key(stream, name)
        try:
            arrays[key], logical_type = _convert_for_storage(value)
        except TypeError as error:
            stream_prefix = "" if stream is None else f"stream {stream!r}: "
            raise CheckpointError(f"{stream_prefix}variable {name!r}: {error}") from None
        if logical_type is None:
            stored_types[key] = (
                _WRITTEN_CODES[tensor_bytes.to_native_dtype(value.dtype)],
                value.shape,
            )
        else:
            stored_types[key] = "U8", (arrays[key].nbytes,)
            metadata[_TYPE_PREFIX + key] = json.dumps({"dtype": logical_type, "shape": value.shape})

    # The widest items go first, which aligns every tensor for tools that map the file.
    data_order = sorted(arrays, key=lambda key: -arrays[key].itemsize)
    entries: dict[str, TensorEntry] = {}
    offset = 0
    for key in data_order:
        entries[key] = TensorEntry(offset, offset + arrays[key].nbytes, key, *stored_types[key])
        offset += arrays[key].nbytes
    header = safetensors_header.build_header(metadata, (entries[key] for key in arrays))
    return header, [arrays[key] for key in data_order]


def _flatten_variables(checkpoint: Checkpoint) -> Iterator[tuple[str | None, str | None, Array]]:
    for name, value in checkpoint.variables.items():
        yield None, _validate_name(name), value
    for stream, variables in checkpoint.streams.items():
        _validate_name(stream)
        if not variables:
            yield stream, None, np.empty(0, np.uint8)
        for name, value in variables.items():
            yield stream, _validate_name(name), value


def _validate_name(name: object) -> str:
    if not isinstance(name, str):
        raise CheckpointError(f"the name of a variable or stream must be a str, got {name!r}")
    return name


def _convert_for_storage(value: object) -> tuple[Array, str | None]:
    """Return the array to store and, if safetensors lacks its dtype, the dtype's name."""
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError(f"expected a numpy array, got {type(value).__name__}")
    array = np.asarray(value)
    if array.dtype.kind in "OUT":
        return tensor_bytes.pack_strings(array), "string"
    dtype = tensor_bytes.to_native_dtype(array.dtype)
    if dtype not in DTYPE_NAMES:
        raise TypeError(f"unsupported tensor dtype {array.dtype}")
    return array, None if dtype in _WRITTEN_CODES else DTYPE_NAMES[dtype]


def serialize_metadata(metadata: Any) -> str:
    """Return ``metadata`` as JSON text, or raise `CheckpointError`."""
    try:
        text = json.dumps(metadata, allow_nan=False, separators=(",", ":"))
        _check_json_keys(metadata)
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"the metadata is not JSON data: {error}") from error
    return text


def _check_json_keys(value: Any) -> None:
    """Reject keys that `json.dumps` would silently convert to strings."""
    if isinstance(value, dict):
        for key, item in value.items():
            if not isinstance(key, str):
                raise TypeError(f"keys must be str, got {key!r}")
            _check_json_keys(item)
    elif isinstance(value, list | tuple):
        for item in value:
            _check_json_keys(item)


def _write_chunks(file: BinaryIO, header: bytes, arrays: list[Array]) -> Iterator[tuple[int, int]]:
    """Write the file, yielding the offset and size of each range ready for writeback."""
    checksum = zlib.crc32(header)
    offset = file.write(header)
    start = 0
    for array in arrays:
        for chunk in tensor_bytes.iterate_chunks(array):
            checksum = zlib.crc32(chunk, checksum)
            offset += file.write(chunk)
            if offset - start >= _WRITEBACK_BYTES:
                yield start, offset - start
                start = offset
    file.seek(_CHECKSUM_START)
    file.write(b"%08x" % checksum)


# Reading


@contextmanager
def _open_source(source: Source, action: str) -> Iterator[tuple[io.BufferedIOBase, int]]:
    """Yield ``source`` as a file, with its size. Errors name ``action`` and ``source``."""
    if not isinstance(source, bytes | bytearray | memoryview | str | os.PathLike):
        raise CheckpointError(f"{action} {type(source).__name__}: expected bytes or a path")
    label = repr(os.fspath(source)) if isinstance(source, str | os.PathLike) else "bytes"
    with _translate_errors(f"{action} {label}"):
        raw: io.RawIOBase
        if isinstance(source, str | os.PathLike):
            raw = io.FileIO(source)
        else:
            contiguous = (
                source if memoryview(source).c_contiguous and len(source) else bytes(source)
            )
            raw = MemoryFile(memoryview(contiguous).cast("B"))
        with io.BufferedReader(raw, _BUFFER_BYTES) as file:
            size = file.seek(0, os.SEEK_END)
            yield file, size


def _read_prefix(file: io.BufferedIOBase) -> bytes:
    file.seek(0)
    prefix = file.read(_CHECKSUM_START)
    file.seek(0)
    return prefix


def _has_safetensors_prefix(prefix: bytes) -> bool:
    """Check this first: a header's length can equal another format's magic number."""
    return (
        prefix[LENGTH_BYTES:].startswith(b"{") or prefix[LENGTH_BYTES + 1 :] == _HEADER_PREFIX[1:]
    )


def _is_zip(file: io.BufferedIOBase) -> bool:
    prefix = _read_prefix(file)
    return prefix.startswith(b"PK") and not _has_safetensors_prefix(prefix)


def _read_header(
    file: io.BufferedIOBase, size: int
) -> tuple[bytes, dict[str, str], dict[str, Any]]:
    prefix = _read_prefix(file)
    if _has_safetensors_prefix(prefix):
        header = file.read(safetensors_header.get_header_size(prefix, size))
        return header, *safetensors_header.parse_header(header)
    if prefix.startswith(b"\x93NUMPY"):
        raise CheckpointError("the file is a .npy file: one array with no name, or a pickle")
    if size <= LENGTH_BYTES:
        raise CheckpointError(f"the file is empty or truncated: it has only {size} bytes")
    if prefix.startswith((b"\x80", b"(d", b"(l", b"}q", b"]q")):
        raise CheckpointError("the file is a pickle, and pickles are never loaded")
    raise CheckpointError("the file is damaged, or is not a checkpoint, safetensors or .npz file")


def _is_engine_checkpoint(metadata: Mapping[str, str]) -> bool:
    return any(key in metadata for key in _ENGINE_KEYS)


def _read_tensors(
    file: tensor_bytes.Readable, descriptions: Mapping[str, Any], data_size: int
) -> dict[str, Array]:
    tensors = {
        entry.key: tensor_bytes.read_array(file, DTYPE_CODES[entry.dtype_code], entry.shape)
        for entry in safetensors_header.validate_entries(descriptions, data_size)
    }
    return {key: tensors[key] for key in descriptions}


class _ChecksumReader:
    """Updates a CRC-32 with every byte read."""

    def __init__(self, file: tensor_bytes.Readable, checksum: int) -> None:
        self._file = file
        self.checksum = checksum

    def readinto(self, buffer: memoryview, /) -> int:
        count = self._file.readinto(buffer)
        self.checksum = zlib.crc32(buffer[:count], self.checksum)
        return count


def _read_and_verify(
    file: tensor_bytes.Readable,
    size: int,
    header: bytes,
    metadata: Mapping[str, str],
    descriptions: Mapping[str, Any],
) -> Checkpoint:
    # The version comes first, because a newer format may compute its checksum differently.
    version = metadata.get(_VERSION_KEY, "")
    if version.isdecimal() and int(version) > FORMAT_VERSION:
        raise NewerCheckpointError(
            f"the file has format version {version}, which is newer than this release reads"
            f" ({FORMAT_VERSION}); upgrade onnx-engine, unless the file is damaged"
        )
    if version != str(FORMAT_VERSION):
        raise CheckpointError(f"the file is damaged: its format version is {version!r}")

    zeroed_header = header[:_CHECKSUM_START] + b"0" * 8 + header[_CHECKSUM_END:]
    reader = _ChecksumReader(file, zlib.crc32(zeroed_header))
    tensors = _read_tensors(reader, descriptions, size - len(header))
    if b"%08x" % reader.checksum != header[_CHECKSUM_START:_CHECKSUM_END]:
        raise CheckpointError("the file is damaged: its checksum does not match its contents")

    try:
        for key, stored in tensors.items():
            if logical_type := metadata.get(_TYPE_PREFIX + key):
                tensors[key] = _restore_logical_type(stored, **json.loads(logical_type))
        return _assemble_checkpoint(tensors, json.loads(metadata[_USER_KEY]))
    except (KeyError, TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"the file violates format {FORMAT_VERSION}: {error!r}") from error


def _restore_logical_type(stored: Array, dtype: str, shape: list[int]) -> Array:
    """Invert `_convert_for_storage`."""
    if not safetensors_header.is_valid_shape(tuple(shape)):
        raise ValueError(f"invalid shape {shape}")
    if dtype == "string":
        return tensor_bytes.unpack_strings(stored, math.prod(shape)).reshape(shape)
    return stored.view(DTYPES[dtype]).reshape(shape)
