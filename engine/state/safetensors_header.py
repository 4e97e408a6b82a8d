"""Builds, parses and validates the header of a safetensors file. Any thread.

The safetensors library cannot be used for checkpoints. It neither exposes the bytes it writes
and reads, which the checksum must see in the same pass, nor writes into an open file. It holds the
GIL while it copies a whole file to or from bytes, and it cannot load float8, or bfloat16 from
bytes. The tests check our files against it in both directions.
"""

import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from engine.errors import CheckpointError
from engine.state.tensor_bytes import DTYPES

METADATA_KEY = "__metadata__"
LENGTH_BYTES = 8
MAX_HEADER_BYTES = 100_000_000  # The safetensors library refuses more.

# The format's dtype codes, except the packed sub-byte types.
DTYPE_CODES = {
    "BOOL": DTYPES["bool"],
    **{f"I{bits}": DTYPES[f"int{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": DTYPES[f"uint{bits}"] for bits in (8, 16, 32, 64)},
    **{f"F{bits}": DTYPES[f"float{bits}"] for bits in (16, 32, 64)},
    "BF16": DTYPES["bfloat16"],
    "C64": DTYPES["complex64"],
    "F8_E4M3": DTYPES["float8_e4m3fn"],
    "F8_E4M3FNUZ": DTYPES["float8_e4m3fnuz"],
    "F8_E5M2": DTYPES["float8_e5m2"],
    "F8_E5M2FNUZ": DTYPES["float8_e5m2fnuz"],
    "F8_E8M0": DTYPES["float8_e8m0fnu"],
}


@dataclass(order=True, slots=True)
class TensorEntry:
    """One tensor in the header. ``begin`` and ``end`` are byte offsets into the data section."""

    begin: int
    end: int
    key: str
    dtype_code: str
    shape: tuple[int, ...]


def build_header(metadata: Mapping[str, str], entries: Iterable[TensorEntry]) -> bytes:
    """Return the length prefix, then the JSON header, which starts with ``metadata``."""
    members = {METADATA_KEY: metadata} | {entry.key: entry for entry in entries}
    # `default` runs Python code for each tensor, which lets other threads acquire the GIL.
    text = json.dumps(members, ensure_ascii=False, separators=(",", ":"), default=_serialize_entry)
    header = text.encode()
    header += b" " * (-len(header) % 8)
    if len(header) > MAX_HEADER_BYTES:
        raise CheckpointError(
            f"its names and metadata take {len(header):,} bytes, and safetensors allows"
            f" {MAX_HEADER_BYTES:,}"
        )
    return len(header).to_bytes(LENGTH_BYTES, "little") + header


def get_header_size(prefix: bytes, file_size: int) -> int:
    """Return the offset of the data section, from the file's ``prefix``."""
    declared_size = int.from_bytes(prefix[:LENGTH_BYTES], "little")
    if declared_size > min(file_size - LENGTH_BYTES, MAX_HEADER_BYTES):
        raise CheckpointError(
            f"the file is truncated or damaged: its header claims a size of {declared_size:,}"
            f" bytes, in a file of {file_size:,}"
        )
    return LENGTH_BYTES + declared_size


def parse_header(header: bytes) -> tuple[dict[str, str], dict[str, Any]]:
    """Invert `build_header`, returning the metadata and each tensor's unvalidated description."""
    try:
        # The hook runs Python code for each tensor, which lets other threads acquire the GIL.
        members = json.loads(header[LENGTH_BYTES:].decode(), object_pairs_hook=_build_unique_dict)
        if not isinstance(members, dict):
            raise ValueError("expected a JSON object")
        metadata = members.pop(METADATA_KEY, None)
        if metadata is None:
            return {}, members
        if not isinstance(metadata, dict) or not all(isinstance(v, str) for v in metadata.values()):
            raise ValueError(f"{METADATA_KEY} is not a map of strings")
    except (ValueError, RecursionError) as error:
        raise CheckpointError(
            f"the file is damaged: its header cannot be parsed ({error})"
        ) from error
    return metadata, members


def validate_entries(descriptions: Mapping[str, Any], data_size: int) -> list[TensorEntry]:
    """Return the entries by offset. They must cover ``data_size`` bytes exactly."""
    entries = sorted(_parse_entry(key, description) for key, description in descriptions.items())
    offset = 0
    for entry in entries:
        if entry.begin != offset:
            raise CheckpointError(
                f"the file is damaged: tensor {entry.key!r} is at offset {entry.begin:,},"
                f" expected {offset:,}"
            )
        offset = entry.end
    if offset != data_size:
        raise CheckpointError(
            f"the file is {'truncated' if offset > data_size else 'damaged'}: its header claims a"
            f" size of {offset:,} bytes of data, and {data_size:,} follow"
        )
    return entries


def _parse_entry(key: str, description: Any) -> TensorEntry:
    try:
        code, shape = description["dtype"], tuple(description["shape"])
        begin, end = description["data_offsets"]
        dtype = DTYPE_CODES.get(code)
    except TypeError, KeyError, ValueError:
        raise CheckpointError(
            f"the file is damaged: tensor {key!r} has no valid description"
        ) from None
    if dtype is None:
        raise CheckpointError(f"tensor {key!r} has a damaged or unsupported dtype, {code!r}")
    if not (is_valid_shape(shape) and is_valid_shape((begin, end))):
        raise CheckpointError(f"the file is damaged: tensor {key!r} has an invalid shape or offset")
    if math.prod(shape) * dtype.itemsize != end - begin:
        raise CheckpointError(
            f"the file is damaged: tensor {key!r} claims shape {list(shape)}, which does not"
            f" fit its size of {end - begin:,} bytes"
        )
    return TensorEntry(begin, end, key, code, shape)


def is_valid_shape(sizes: tuple[Any, ...]) -> bool:
    return len(sizes) <= 64 and all(type(size) is int and 0 <= size < 2**63 for size in sizes)


def _serialize_entry(entry: TensorEntry) -> dict[str, Any]:
    return {
        "dtype": entry.dtype_code,
        "shape": entry.shape,
        "data_offsets": (entry.begin, entry.end),
    }


def _build_unique_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"duplicate key {key!r}")
        members[key] = value
    return members
