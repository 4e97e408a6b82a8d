"""Reads a ``.npz`` archive that may be corrupt. Any thread may call this.

`numpy.load` allocates whatever a member's header claims before it reads a byte of the data.
"""

import encodings.cp437  # noqa: F401  (zipfile would import it on the calling thread)
import io
import math
import tokenize
import zipfile
import zlib
from typing import cast

import numpy as np
from numpy.lib import format as npy

from engine.errors import CheckpointError
from engine.state.tensor_bytes import DTYPE_NAMES, Array, read_array, to_native_dtype

# The maximum compression ratio of each method that numpy uses.
_MAX_EXPANSION = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: 1032}
_HEADER_READERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}

# The exceptions that zipfile and numpy's header parser raise for invalid input.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
    EOFError,
    RuntimeError,
    SyntaxError,
    TypeError,
    ValueError,
)


def read_npz(file: io.BufferedIOBase, file_size: int) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            _check_members(members, file_size)
            return {
                member.filename.removesuffix(".npy"): _read_member(archive, member)
                for member in members
            }
    except _CORRUPTION_ERRORS as error:
        raise CheckpointError(f"the file is a truncated or damaged .npz file ({error})") from error


def _check_members(members: list[zipfile.ZipInfo], file_size: int) -> None:
    remaining_bytes = file_size
    for member in members:
        name = member.filename
        if name.endswith(".pkl"):
            raise CheckpointError(
                f"the file contains a pickle, {name!r}, and pickles are never loaded"
            )
        if not name.endswith(".npy") or member.compress_type not in _MAX_EXPANSION:
            raise CheckpointError(f"the file is a zip archive, but numpy did not write {name!r}")
        remaining_bytes -= member.compress_size
        max_file_size = member.compress_size * _MAX_EXPANSION[member.compress_type]
        if remaining_bytes < 0 or member.file_size > max_file_size:
            raise ValueError(f"{name!r} claims a size that the archive cannot hold")


def _read_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Array:
    name = member.filename
    with archive.open(member) as file:
        read_header = _HEADER_READERS.get(npy.read_magic(file))
        if read_header is None:
            raise CheckpointError(f"{name!r} has an unsupported .npy version")
        shape, fortran_order, dtype = read_header(file)
        if dtype.hasobject:
            raise CheckpointError(f"{name!r} holds a pickle, and pickles are never loaded")
        is_text = dtype.kind in "SU" and dtype.itemsize > 0
        if not is_text and to_native_dtype(dtype) not in DTYPE_NAMES:
            raise CheckpointError(f"{name!r} has dtype {dtype}, which is not a tensor dtype")
        if math.prod(shape) * dtype.itemsize != member.file_size - file.tell():
            raise ValueError(f"{name!r} claims shape {list(shape)}, which does not fit its size")
        # Reading to the end of the member makes zipfile verify its checksum.
        stored_shape = shape[::-1] if fortran_order else shape
        array = read_array(cast(zipfile.ZipExtFile, file), dtype, stored_shape)
    array = array.T if fortran_order else array
    if is_text:
        items = (item.decode() if isinstance(item, bytes) else str(item) for item in array.flat)
        return np.fromiter(items, object, array.size).reshape(shape)
    return np.asarray(array, to_native_dtype(dtype), order="C")
