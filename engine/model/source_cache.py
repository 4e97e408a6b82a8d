"""Cache entries for source models, so that an unchanged file is neither read nor hashed again.

An entry holds the graph without its large tensors, and the tensors that a compiled entry lacks.
Any thread may call.
"""

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path

from engine.model.cache import ModelCache, compute_key, read_record, write_record
from engine.model.data_file import ALIGNMENT, DataFile
from engine.model.model import Model, ModelData
from engine.model.protobuf import parse_model, serialize_model
from engine.model.source import SourceFiles, has_changed_files, read_fingerprint
from engine.model.weights import Extent, Weights
from engine.runtime.ort_session import GRAPH_FILE, WEIGHTS_FILE

_INDEX_FILE = "index"


def compute_source_key(files: SourceFiles) -> str:
    source, directories = files.source, list(map(str, files.data_directories))
    if isinstance(source, Path):
        return compute_key("path", str(source), read_fingerprint(source), directories)
    return compute_key("bytes", hashlib.sha256(source).hexdigest(), directories)


def read_source_entry(
    cache: ModelCache, key: str, path: Path | None, data_directory: Path | None
) -> Model | None:
    """``None`` unless every file of the source has the fingerprint that the entry records."""
    if (stored := _open_source_entry(cache, key, path, data_directory)) is None:
        return None
    graph_bytes, data = stored
    return Model(parse_model(graph_bytes), data)


def write_source_entry(
    cache: ModelCache, data: ModelData, duplicates: Mapping[int, Extent]
) -> Mapping[int, Extent] | None:
    """Store the source of ``data``, whose ``duplicates`` are in entries of ``cache``.

    Returns the extents of all its tensors in the cache, or ``None`` if it cannot be stored.
    """
    if data.pending_entry is None:
        return None
    (key, proto), digest = data.pending_entry, data.compute_digest()
    data.pending_entry = None
    with contextlib.suppress(OSError), cache.lock_key(key):
        if (stored := _open_source_entry(cache, key, None, None)) is None:
            with cache.create_entry(key) as entry:
                extents = []
                with open(entry.path / WEIGHTS_FILE, "wb") as file:
                    for tensor_key, extent in data.weights.extents.items():
                        if (duplicate := duplicates.get(tensor_key)) and duplicate.file.directory:
                            name, offset = duplicate.file.directory.path.name, duplicate.offset
                        else:
                            file.write(bytes(-file.tell() % ALIGNMENT))
                            name, offset = entry.path.name, file.tell()
                            file.writelines(extent.iterate_chunks())
                        extents.append((tensor_key, name, offset, extent.length))
                (entry.path / GRAPH_FILE).write_bytes(serialize_model(proto))
                index = {"fingerprints": data.fingerprints, "digest": digest, "extents": extents}
                write_record(entry.path / _INDEX_FILE, index)
            stored = _open_source_entry(cache, key, None, None)
        if stored and stored[1].digest == digest:
            return stored[1].weights.extents
    return None


def _open_source_entry(
    cache: ModelCache, key: str, path: Path | None, data_directory: Path | None
) -> tuple[bytes, ModelData] | None:
    if (entry := cache.find_entry(key)) is None:
        return None
    index = read_record(entry.path / _INDEX_FILE)
    if index is not None and not has_changed_files(index["fingerprints"]):
        names = {name for _, name, _, _ in index["extents"]}
        directories = {name: found for name in names if (found := cache.open_entry(name))}
        if len(directories) == len(names):
            with contextlib.suppress(OSError):
                files = {name: DataFile.map_file(directories[name], WEIGHTS_FILE) for name in names}
                extents = {k: Extent(files[name], *span) for k, name, *span in index["extents"]}
                fingerprints, digest = index["fingerprints"], index["digest"]
                data = ModelData(Weights(extents), fingerprints, path, data_directory, digest)
                return (entry.path / GRAPH_FILE).read_bytes(), data
    cache.invalidate_entry(entry)
    return None
