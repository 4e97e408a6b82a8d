"""Reads a run's inputs from ``.bin``, ``.npy``, ``.npz`` and ``.pb`` files. Never unpickles."""

import dataclasses
import functools
import io
import math
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.lib import format as npy
from numpy.typing import NDArray

import engine
from engine.cli.shapes import Shape

type Array = NDArray[Any]


class InputFileError(Exception):
    def __init__(self, path: str, reason: str) -> None:
        super().__init__(f"{path}: {reason}")
        self.path, self.reason = path, reason


class _AmbiguousShapeError(ValueError):
    """More than one shape fits a raw file."""


class InputReader:
    def __init__(self, info: engine.GraphInfo, specs: Sequence[engine.TensorSpec]) -> None:
        """``specs`` are the model's inputs after the shape flags are applied."""
        self._declared_specs = info.inputs
        self._specs = specs
        self._shape_resolvers = [
            functools.lru_cache(256)(functools.partial(_infer_raw_shape, spec)) for spec in specs
        ]

    def read_feed(self, paths: Sequence[str]) -> dict[str, Any]:
        """Read one path per input, or one archive for all inputs. Raises ``InputFileError``."""
        specs, feed, ambiguous_inputs = self._specs, {}, []
        is_shared_archive = len(paths) < len(specs)
        data = b""
        try:
            for index, spec in enumerate(specs):
                path = paths[0 if is_shared_archive else index]
                if not (is_shared_archive and index):
                    with open(path, "rb", buffering=0) as file:
                        data = file.readall()
                try:
                    feed[spec.name] = self._decode_input(index, path, data, is_shared_archive)
                except _AmbiguousShapeError:
                    ambiguous_inputs.append((spec, path, data))
            for spec, path, data in ambiguous_inputs:  # noqa: B007 (the handlers name the path)
                shape = _infer_raw_shape(
                    _bind_dynamic_axes(spec, self._declared_specs, feed), len(data)
                )
                feed[spec.name] = _decode_raw(data, spec, shape)
        except OSError as error:
            raise InputFileError(path, error.strerror or str(error)) from None
        except Exception as error:  # numpy, zipfile and protobuf raise many exception types
            detail = str(error) or type(error).__name__
            raise InputFileError(
                path, f"input {spec.name!r} must be {_format_expected_type(spec)}; {detail}"
            ) from None
        return feed

    def _decode_input(self, index: int, path: str, data: bytes, is_shared_archive: bool) -> Array:
        spec, extension = self._specs[index], path.rpartition(".")[2].lower()
        if extension == "npz":
            array = _decode_npy(_read_npz_member(data, spec.name, by_name=is_shared_archive), spec)
        elif is_shared_archive:
            raise ValueError("only an .npz file can hold several inputs")
        elif extension == "npy" or (extension == "bin" and data.startswith(npy.MAGIC_PREFIX)):
            array = _decode_npy(data, spec)  # as raw data, the header could be misread as a row
        elif extension == "bin":
            return _decode_raw(data, spec, self._shape_resolvers[index](len(data)))
        else:
            array = _decode_tensor_proto(data)
        if not _is_shape_allowed(spec.shape, array.shape):
            raise ValueError(f"the file has the shape {list(array.shape)}")
        return array


@functools.lru_cache(256)
def _is_shape_allowed(declared: tuple[Any, ...] | None, shape: Shape) -> bool:
    return engine.TensorSpec("", np.dtype(bool), declared).allows(shape)


def _format_expected_type(spec: engine.TensorSpec) -> str:
    if spec.containers or spec.dtype.hasobject or spec.shape is None:
        return str(spec)
    nbytes = math.prod(dim for dim in spec.shape if isinstance(dim, int)) * spec.dtype.itemsize
    return f"{spec} ({'a multiple of ' if spec.free_axes else ''}{nbytes} bytes of data)"


def _decode_raw(data: bytes, spec: engine.TensorSpec, shape: Shape) -> Array:
    return np.ndarray(shape, spec.dtype, data)


def _infer_raw_shape(spec: engine.TensorSpec, nbytes: int) -> Shape:
    """Return the only shape that matches both ``spec`` and ``nbytes``."""
    if spec.containers or spec.dtype.hasobject:
        raise ValueError("a .bin file holds only numbers")
    ambiguous = _AmbiguousShapeError(
        f"the file has {nbytes} bytes, which fit several shapes: give --shape"
    )
    if spec.shape is None:
        raise ambiguous
    dynamic_dims = [dim for dim in spec.shape if not isinstance(dim, int)]
    static_bytes = (
        math.prod(dim for dim in spec.shape if isinstance(dim, int)) * spec.dtype.itemsize
    )
    dynamic_count = nbytes // static_bytes if static_bytes and dynamic_dims else 1
    if dynamic_count * static_bytes != nbytes or not dynamic_count:
        raise ValueError(f"the file has {nbytes} bytes")
    if (
        dynamic_count > 1
        and len(dynamic_dims) > 1
        and (len(set(dynamic_dims)) > 1 or dynamic_dims[0] is None)
    ):
        raise ambiguous
    size = round(dynamic_count ** (1 / len(dynamic_dims))) if dynamic_dims else 1
    if size ** len(dynamic_dims) != dynamic_count:
        raise ValueError(f"the file has {nbytes} bytes")
    return tuple(dim if isinstance(dim, int) else size for dim in spec.shape)


def _bind_dynamic_axes(
    spec: engine.TensorSpec, specs: Sequence[engine.TensorSpec], feed: Mapping[str, Array]
) -> engine.TensorSpec:
    """Return ``spec`` with its named dynamic axes set to the sizes that they have in ``feed``."""
    sizes: dict[Any, int] = {
        dim: size
        for other in specs
        if other.name in feed
        for dim, size in zip(other.shape or (), feed[other.name].shape, strict=False)
        if isinstance(dim, str)
    }
    return dataclasses.replace(
        spec, shape=spec.shape and tuple(sizes.get(d, d) for d in spec.shape)
    )


def _decode_npy(data: bytes, spec: engine.TensorSpec) -> Array:
    if not data.startswith(npy.MAGIC_PREFIX):
        raise ValueError("the file is not in the .npy format")
    data_offset = 10 if data[6:7] == b"\1" else 12
    data_offset += int.from_bytes(data[8:data_offset], "little")
    shape, fortran_order, dtype = _parse_npy_header(data[:data_offset])
    if dtype.kind == "V" and not dtype.names and dtype.itemsize == spec.dtype.itemsize:
        dtype = spec.dtype if spec.dtype.kind == "V" else dtype  # how numpy saves bfloat16
    if (nbytes := math.prod(shape) * dtype.itemsize) != len(data) - data_offset:
        raise ValueError(
            f"the file has {len(data) - data_offset} bytes of the {nbytes} that it declares"
        )
    return np.ndarray(shape, dtype, data, data_offset, order="F" if fortran_order else "C")


@functools.lru_cache(256)
def _parse_npy_header(header: bytes) -> tuple[Shape, bool, np.dtype[Any]]:
    """Cached, because header parsing dominates the cost of ``np.load`` on a small file."""
    file = io.BytesIO(header)
    read_header = (
        npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
    )
    shape, fortran_order, dtype = read_header(file)
    if dtype.hasobject:
        raise ValueError("the file holds pickled objects, which are never loaded")
    return shape, fortran_order, dtype


def _read_npz_member(data: bytes, name: str, *, by_name: bool) -> bytes:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = {member.removesuffix(".npy"): member for member in archive.namelist()}
        if len(members) == 1 and not by_name:
            (name,) = members
        if name not in members:
            raise ValueError(f"the file has no array of that name, only {list(members)}")
        return archive.read(members[name])


def _decode_tensor_proto(data: bytes) -> Array:
    tensor = onnx.load_tensor_from_string(data)
    if not tensor.data_type or tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("the file is not a TensorProto that holds its own data")
    return onnx.numpy_helper.to_array(tensor)
