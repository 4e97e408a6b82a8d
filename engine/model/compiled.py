"""A compiled model, from which all onnxruntime sessions of a graph are created. Thread-safe."""

import contextlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

from engine.errors import InvalidArgumentError
from engine.model.cache import compute_key, read_record, write_record
from engine.model.data_file import DataFile, get_span, is_external
from engine.model.model import Model, attach_weights
from engine.model.protobuf import CHUNK_BYTES, parse_model, serialize_model
from engine.model.randomness import reseed_model
from engine.model.traversal import iterate_weights
from engine.options import Options
from engine.runtime.directories import LockedDirectory
from engine.runtime.limits import check_address_space
from engine.runtime.ort_session import (
    GRAPH_FILE,
    WEIGHTS_FILE,
    OrtSession,
    SerializedModel,
    release_pages,
)

_GRAPH_COPIES = 4
"""The least that a session allocates, as a multiple of its serialized graph."""


@dataclass(frozen=True)
class CompiledFile:
    """The optimized graph and its weights, as onnxruntime saved them."""

    graph: bytes | DataFile
    weights: DataFile | None
    nbytes: int

    @classmethod
    def map_directory(cls, directory: LockedDirectory, nbytes: int) -> CompiledFile:
        """A small model without weights is read into memory, and does not retain ``directory``."""
        graph = DataFile.map_file(directory, GRAPH_FILE)
        has_weights = (directory.path / WEIGHTS_FILE).exists()
        weights = DataFile.map_file(directory, WEIGHTS_FILE) if has_weights else None
        return cls(graph if weights or len(graph) > CHUNK_BYTES else graph[:], weights, nbytes)

    def parse_graph(self) -> onnx.ModelProto:
        graph = self.graph
        return parse_model(
            graph if isinstance(graph, bytes) else b"".join(graph.iterate_chunks(0, len(graph)))
        )

    def serialize(self, proto: onnx.ModelProto | None = None) -> SerializedModel:
        """If the weights file has been deleted, onnxruntime reads the mapping and repacks it."""
        weights_path = self.weights.find_path() if self.weights else None
        if proto is not None or (self.weights and not weights_path):
            serialized = attach_weights(proto or self.parse_graph(), self.weights)
        else:
            path = self.graph.find_path() if isinstance(self.graph, DataFile) else None
            directory = weights_path and weights_path.parent
            serialized = SerializedModel(self.graph, self.weights, directory, path)
        return replace(serialized, is_optimized=True)


class CompiledModel:
    def __init__(
        self,
        model: Model,
        options: Options,
        file: CompiledFile | None = None,
        *,
        analysis_graph: bytes | None = None,
        first_session: OrtSession | None = None,
        cache_entry: LockedDirectory | None = None,
    ) -> None:
        """``analysis_graph`` is an optimized graph whose weights could not be kept."""
        self._model = model
        self._options = options
        self.file = file
        self.cache_entry = cache_entry
        self._analysis_graph = analysis_graph
        self._unused_sessions = [first_session] if first_session else []
        """The session that compilation created, for the first ``create_session`` call."""
        self._metadata: dict[str, str] = {}
        self._edited_proto: onnx.ModelProto | None = None
        self.is_mapped = file is not None

    @cached_property
    def optimized_proto(self) -> onnx.ModelProto | None:
        """The graph that onnxruntime runs, without large weights. Callers must not mutate it."""
        if self.file is not None:
            return self._edited_proto or self.file.parse_graph()
        return parse_model(self._analysis_graph) if self._analysis_graph else None

    @cached_property
    def nbytes(self) -> int:
        """The size of the graph and of the weights that a session reads."""
        if self.file is not None:
            return self.file.nbytes
        if (proto := self._model.proto) is None:
            return self._model.serialize().nbytes
        tensors = filter(is_external, iterate_weights(proto.graph))
        return len(serialize_model(proto)) + sum(get_span(tensor)[1] for tensor in tensors)

    def create_session(
        self,
        thread_count: int,
        *,
        proto: onnx.ModelProto | None = None,
        keep_seeds: bool = False,
        reuse_buffers: bool = True,
    ) -> OrtSession:
        """``proto`` is an edited copy of ``optimized_proto``, and requires ``is_mapped``."""
        model, proto = self._model, proto or self._edited_proto
        needs_seeds = not keep_seeds and model.has_random_nodes
        with contextlib.suppress(IndexError):
            session = self._unused_sessions.pop()
            if session.thread_count == thread_count and proto is None and not needs_seeds:
                return session
            del session
        if self.file is not None:
            if needs_seeds and (graph := proto or self.optimized_proto):
                proto = reseed_model(graph)
            serialized = self.file.serialize(proto)
            nbytes = self.nbytes + _GRAPH_COPIES * len(serialized.model_bytes)
            check_address_space(nbytes, thread_count - 1)
            return OrtSession(serialized, self._options, thread_count, reuse_buffers=reuse_buffers)
        if proto is not None:
            raise InvalidArgumentError("proto requires a compiled file, but is_mapped is False")
        if needs_seeds and model.proto is not None:
            model = model.with_proto(reseed_model(model.proto))
        check_address_space(0, thread_count - 1)
        return OrtSession(model.serialize(share_weights=False), self._options, thread_count)

    def release_pages(self) -> None:
        """Remove the weights from the resident set, until they are next read."""
        self._model.data.weights.release_pages()
        if self.file is not None and self.file.weights:
            release_pages(self.file.weights)

    def with_optimized_proto(self, proto: onnx.ModelProto) -> CompiledModel:
        """A model with the same file, whose sessions run an edited copy of ``optimized_proto``."""
        edited = CompiledModel(self._model, self._options, self.file)
        edited._edited_proto = proto
        return edited

    def extract_optimized_subgraph(self, output_names: Sequence[str]) -> onnx.ModelProto:
        """The part of ``optimized_proto`` that computes ``output_names``."""
        assert self.optimized_proto is not None
        subgraph = self._model.with_proto(self.optimized_proto).extract_subgraph(output_names)
        assert subgraph.proto is not None
        return subgraph.proto

    def read_metadata(self, name: str) -> Any:
        """The JSON value that was written under ``name``, or ``None``."""
        if name in self._metadata:
            return json.loads(self._metadata[name])
        path = self._get_metadata_path(name)
        return path and read_record(path)

    def write_metadata(self, name: str, value: Any) -> None:
        """Store a JSON value with the cache entry, or only in memory if there is none."""
        self._metadata[name] = json.dumps(value)
        if path := self._get_metadata_path(name):
            with contextlib.suppress(OSError):
                write_record(path, value)

    def _get_metadata_path(self, name: str) -> Path | None:
        entry = self.cache_entry
        return None if entry is None else entry.path / f"metadata-{compute_key(name)}"
