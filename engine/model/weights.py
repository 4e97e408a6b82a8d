"""The large tensors of a loaded model, shared with its subgraphs. Any thread may call.

Graphs refer to a tensor by its offset in the private copy that loading made. That offset remains
its key after the data has been relocated into a compiled file, so no graph is ever edited.
"""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from engine.model.data_file import DataFile, DataWriter, Span
from engine.primitives import allocate_lock
from engine.runtime.ort_session import release_pages

_SAMPLE_BYTES = 64


class Extent(NamedTuple):
    file: DataFile
    offset: int
    length: int

    def iterate_chunks(self) -> Iterator[bytes]:
        return self.file.iterate_chunks(self.offset, self.length)


class Weights:
    def __init__(self, extents: Mapping[int, Extent], original: DataFile | None = None) -> None:
        self.extents = extents
        """By key. Replaced as a whole, never mutated."""
        self.relocation_lock = allocate_lock()
        self.is_relocated = original is None
        self._contiguous = weakref.ref(original) if original else lambda: None

    def export_file(self, keys: Iterable[int] | None, *, is_named: bool) -> DataFile | None:
        """A file that has the tensors of ``keys`` (``None``: all), each at its key as offset."""
        existing = self._contiguous()
        if existing and (not is_named or existing.find_path()):
            return existing
        extents = self.extents
        with contextlib.closing(DataWriter()) as writer:
            for key in sorted(extents if keys is None else keys):
                writer.write_chunks(key, extents[key].iterate_chunks())
            result = writer.finish_file(is_named=is_named)
        self.release_pages()
        if existing and not (result and result.find_path()):
            return existing
        if result and keys is None:
            self._contiguous = weakref.ref(result)
        return result

    def find_duplicates(self, file: DataFile, spans: Iterable[Span]) -> dict[int, Extent]:
        """For each key whose data is identical to one of ``spans`` in ``file``, that extent."""
        candidates = defaultdict(list)
        for span in spans:
            candidate = Extent(file, *span)
            candidates[_sample_extent(candidate)].append(candidate)
        duplicates = {}
        for key, extent in self.extents.items():
            for candidate in candidates.get(_sample_extent(extent), ()):
                pairs = zip(extent.iterate_chunks(), candidate.iterate_chunks(), strict=True)
                if all(left == right for left, right in pairs):
                    duplicates[key] = candidate
                    break
        return duplicates

    def relocate_extents(self, extents: Mapping[int, Extent]) -> None:
        """The private copy is freed with its last reader."""
        self.extents, self.is_relocated = extents, True
        self.release_pages()

    def release_pages(self) -> None:
        for file in {extent.file for extent in self.extents.values()}:
            release_pages(file)


def _sample_extent(extent: Extent) -> tuple[int, bytes]:
    file, offset, length = extent
    middle = offset + length // 2
    return length, file[offset : offset + _SAMPLE_BYTES] + file[middle : middle + _SAMPLE_BYTES]
