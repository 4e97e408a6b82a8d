"""Has onnxruntime optimize, prepack and save a model once. Slow; any thread may call."""

import contextlib
import functools
import hashlib
import os
import platform
import re
from pathlib import Path

import onnx

from engine.errors import InvalidModelError
from engine.model.cache import ModelCache, compute_key, read_record, write_record
from engine.model.compiled import CompiledFile, CompiledModel
from engine.model.data_file import (
    DataWriter,
    get_span,
    is_external,
    is_shape_operand,
    set_inline_data,
)
from engine.model.model import Model
from engine.model.protobuf import parse_model, serialize_model
from engine.model.source_cache import write_source_entry
from engine.model.traversal import iterate_weights
from engine.model.weights import Extent
from engine.options import Options
from engine.runtime.devices import CPU_PROVIDER, resolve_device
from engine.runtime.directories import LockedDirectory, create_temporary_directory
from engine.runtime.ort_session import (
    GRAPH_FILE,
    RUNTIME_VERSION,
    WEIGHTS_FILE,
    OrtSession,
    SerializedModel,
    release_pages,
)

_SIZE_FILE = "nbytes"
_SHARED_MEMORY = Path("/dev/shm")
_PREPACKED_LENGTH = re.compile(r"\|\d+;(\d+)")
_CPU_FIELDS = re.compile(r"^(?:vendor_id|model|cpu family|flags|Features|CPU \w+|isa)\b.*", re.M)


def compile_model(model: Model, options: Options, cache: ModelCache | None = None) -> CompiledModel:
    """Raises ``InvalidModelError`` if onnxruntime refuses the model. For another device or the
    ``.ort`` format nothing is compiled, and ``create_session`` raises it instead."""
    provider, _ = resolve_device(options["device"], options["device_options"])
    if model.proto is None or provider != CPU_PROVIDER or model.has_context_nodes:
        return CompiledModel(model, options)
    compiled = None
    if cache is not None:
        with contextlib.suppress(OSError, InvalidModelError):
            compiled = _compile_into_cache(model, model.proto, options, cache)
    if compiled is None:
        cache = None
        # onnxruntime reports a full disk as it does an invalid model. A plain session decides.
        with contextlib.suppress(OSError, InvalidModelError):
            compiled = _compile_into_directory(model, options, create_temporary_directory())
    if compiled is None:
        return _compile_without_file(model, options)
    _relocate_weights(model, compiled, cache)
    return compiled


def _compile_into_cache(
    model: Model, proto: onnx.ModelProto, options: Options, cache: ModelCache
) -> CompiledModel:
    key = compute_key(
        hashlib.sha256(serialize_model(proto)).hexdigest(),
        model.data.compute_digest(),
        options["optimization"],
        dict(options["config"]),
        [_hash_file(library) for library in options["custom_ops"]],
        {name: value for name, value in os.environ.items() if name.startswith(("ORT_", "MLAS_"))},
        RUNTIME_VERSION,
        _describe_cpu(),
    )
    if (entry := cache.find_entry(key)) is None:
        with cache.lock_key(key):
            if (entry := cache.find_entry(key)) is None:
                with cache.create_entry(key) as entry:
                    compiled = _compile_into_directory(model, options, entry)
                    write_record(entry.path / _SIZE_FILE, compiled.nbytes)
                compiled.cache_entry = entry
                return compiled
    file = CompiledFile.map_directory(entry, read_record(entry.path / _SIZE_FILE))
    return CompiledModel(model, options, file, cache_entry=entry)


def _compile_into_directory(
    model: Model, options: Options, directory: LockedDirectory
) -> CompiledModel:
    """Raises unless the saved model loads, with the signature of ``model``."""
    unprofiled: Options = {**options, "profile": None}
    serialized = model.serialize(share_weights=False)
    signature = _get_signature(
        OrtSession(serialized, unprofiled, 1, output_directory=directory.path, save_prepacked=True)
    )
    file = CompiledFile.map_directory(directory, _finalize_saved_model(directory.path))
    session = OrtSession(file.serialize(), unprofiled, 1)
    if _get_signature(session) != signature:
        raise InvalidModelError("the saved model has other inputs or outputs than its source")
    return CompiledModel(
        model, options, file, first_session=None if options["profile"] else session
    )


def _compile_without_file(model: Model, options: Options) -> CompiledModel:
    unprofiled: Options = {**options, "profile": None}
    session, graph = _create_plain_session(model.serialize(share_weights=False), unprofiled)
    first_session = None if options["profile"] else session
    return CompiledModel(model, options, analysis_graph=graph, first_session=first_session)


def _create_plain_session(
    serialized: SerializedModel, options: Options
) -> tuple[OrtSession, bytes | None]:
    """The session, and its optimized graph if a directory has space to save it unpacked."""
    for parent in None, _SHARED_MEMORY:
        with contextlib.suppress(OSError, InvalidModelError):
            directory = create_temporary_directory(parent)
            session = OrtSession(serialized, options, 1, output_directory=directory.path)
            return session, (directory.path / GRAPH_FILE).read_bytes()
    return OrtSession(serialized, options, 1), None


def _get_signature(session: OrtSession) -> list[tuple[str, ...]]:
    return [specs.names for specs in (session.inputs, session.overridable, session.outputs)]


def _finalize_saved_model(directory: Path) -> int:
    """Inline the shape operands, and return the number of bytes that a session reads."""
    graph_bytes = (directory / GRAPH_FILE).read_bytes()
    nbytes, is_edited = len(graph_bytes), False
    if not (directory / WEIGHTS_FILE).exists():
        return nbytes
    proto = parse_model(graph_bytes)
    with open(directory / WEIGHTS_FILE, "rb") as file:
        for tensor in filter(is_external, iterate_weights(proto.graph)):
            offset, length = get_span(tensor)
            if is_shape_operand(tensor, length):
                file.seek(offset)
                set_inline_data(tensor, file.read(length))
                is_edited = True
            entries = " ".join(entry.value for entry in tensor.external_data)
            nbytes += sum(map(int, _PREPACKED_LENGTH.findall(entries))) or length
    if is_edited:
        (directory / GRAPH_FILE).write_bytes(serialize_model(proto))
    return nbytes


def _relocate_weights(model: Model, compiled: CompiledModel, cache: ModelCache | None) -> None:
    """Replace the private copy of the weights by references into ``compiled``, and a remainder."""
    weights = model.data.weights
    with weights.relocation_lock:
        if weights.is_relocated or compiled.file is None:
            return
        duplicates = {}
        if compiled.file.weights and (proto := compiled.optimized_proto):
            spans = map(get_span, filter(is_external, iterate_weights(proto.graph)))
            duplicates = weights.find_duplicates(compiled.file.weights, spans)
        if cache and (extents := write_source_entry(cache, model.data, duplicates)):
            weights.relocate_extents(extents)
        elif duplicates:
            remainder = {k: extent for k, extent in weights.extents.items() if k not in duplicates}
            with contextlib.closing(DataWriter()) as writer:
                offsets = {
                    k: writer.append_chunks(e.iterate_chunks()) for k, e in remainder.items()
                }
                if file := writer.finish_file(is_named=False):
                    remainder = {k: Extent(file, offsets[k], remainder[k].length) for k in offsets}
            weights.relocate_extents(duplicates | remainder)
        else:
            weights.release_pages()
        if compiled.file.weights:
            release_pages(compiled.file.weights)


def _hash_file(path: str | os.PathLike[str]) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@functools.cache
def _describe_cpu() -> list[str]:
    """Optimized graphs and prepacked weights depend on the CPU's model and features."""
    try:
        return sorted(set(_CPU_FIELDS.findall(Path("/proc/cpuinfo").read_text())))
    except OSError:  # without a feature list, an entry is valid only on its own host
        return [platform.machine(), platform.processor(), platform.node()]
