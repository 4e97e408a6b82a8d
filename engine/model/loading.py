"""Loads a model, with its large tensors copied to a private file. Slow; any thread may call.

The copy keeps the graph small enough to handle under the GIL, and valid when its source changes.
"""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import onnx

from engine.errors import InvalidModelError
from engine.model.cache import ModelCache
from engine.model.data_file import (
    DataWriter,
    get_span,
    is_external,
    is_shape_operand,
    set_inline_data,
    set_span,
)
from engine.model.model import Model, ModelData
from engine.model.protobuf import CHUNK_BYTES, read_exactly, read_model
from engine.model.source import (
    Source,
    SourceFiles,
    check_graph,
    describe_external_data,
    translate_read_errors,
)
from engine.model.source_cache import compute_source_key, read_source_entry
from engine.model.traversal import iterate_other_tensors, iterate_subgraph_weights, iterate_weights
from engine.model.weights import Extent, Weights
from engine.runtime.ort_session import MIN_EXTERNAL_BYTES, is_ort_format


def load_model(
    source: Source, data_directory: Path | None, cache: ModelCache | None = None
) -> Model:
    """``data_directory`` holds the external data. By default it is the model's own directory."""
    with translate_read_errors(source), contextlib.closing(DataWriter()) as writer:
        files = SourceFiles(source, data_directory)
        path = source if isinstance(source, Path) else None
        key = cache and compute_source_key(files)
        if cache and key and (model := read_source_entry(cache, key, path, data_directory)):
            return model
        graph, weights = _read_source(files, writer)
        data = ModelData(weights, files.fingerprints, path, data_directory)
        if key and weights.extents and not files.has_recent_write and not isinstance(graph, bytes):
            data.pending_entry = key, graph
        return Model(graph, data)


def _read_source(files: SourceFiles, writer: DataWriter) -> tuple[onnx.ModelProto | bytes, Weights]:
    copied = []

    def copy_data(tensor: onnx.TensorProto, file: IO[bytes], length: int) -> None:
        copied.append((tensor, writer.append_chunks(_read_chunks(file, length)), length))

    with files.open_model() as (file, size):
        header = file.read(8)
        file.seek(0)
        if is_ort_format(header):
            return file.read(), Weights({})
        proto = read_model(file, size, copy_data)
    check_graph(proto, size)
    tensors, others = list(iterate_weights(proto.graph)), list(iterate_other_tensors(proto))
    for tensor in filter(is_external, (*tensors, *others)):
        with files.open_file(files.resolve_location(tensor)) as file:
            length = _seek_external_data(tensor, file)
            if length < MIN_EXTERNAL_BYTES:
                set_inline_data(tensor, read_exactly(file, length))
            else:
                copy_data(tensor, file, length)
    for tensor, offset, length in copied:
        set_span(tensor, offset, length)

    is_named = any(map(is_external, iterate_subgraph_weights(proto.graph)))
    if (data_file := writer.finish_file(is_named=is_named)) is None:
        return proto, Weights({})
    operands = [t for t in tensors if is_external(t) and is_shape_operand(t, get_span(t)[1])]
    for tensor in filter(is_external, (*others, *operands)):
        set_inline_data(tensor, b"".join(data_file.iterate_chunks(*get_span(tensor))))
    spans = map(get_span, filter(is_external, tensors))
    return proto, Weights({span[0]: Extent(data_file, *span) for span in spans}, data_file)


def _read_chunks(file: IO[bytes], length: int) -> Iterator[bytes]:
    for position in range(0, length, CHUNK_BYTES):
        yield read_exactly(file, min(CHUNK_BYTES, length - position))


def _seek_external_data(tensor: onnx.TensorProto, file: IO[bytes]) -> int:
    """Position ``file`` at the data of ``tensor``, and return the data's length."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    subject, size = describe_external_data(tensor), file.seek(0, os.SEEK_END)
    try:
        offset = int(entries.get("offset", 0))
        length = int(entries.get("length", 0)) or _compute_byte_size(tensor)
    except ValueError, TypeError:
        raise InvalidModelError(f"{subject} has a bad offset, length or type") from None
    if min(offset, length) < 0 or offset + length > size:
        raise InvalidModelError(f"{subject} needs {offset + length:,} bytes, and has {size:,}")
    file.seek(offset)
    return length


def _compute_byte_size(tensor: onnx.TensorProto) -> int:
    import onnx_ir  # slow to import, and few models omit the length

    return -(-math.prod(tensor.dims) * onnx_ir.DataType(tensor.data_type).bitwidth // 8)
