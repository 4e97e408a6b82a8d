"""Dump storage: ``.npy`` files and their index. One thread uses a `DumpDirectory`.

::

    index.jsonl                       one line per file, shared by all dumps to this directory
    dump-0/000000-fit-3-logits.npy    number, graph, step, name
    dump-1/...                        a later or concurrent dump
"""

import io
import itertools
import json
import os
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from engine.atomic import append_record
from engine.errors import InvalidArgumentError

_Array = np.ndarray[Any, np.dtype[Any]]

_STEP_PATTERN = re.compile(r"\s*([0-9]{1,100})\s*(?:-\s*([0-9]{1,100})\s*)?")
_UNSAFE_CHARACTERS = re.compile(r"[^A-Za-z0-9_]+")
_USER_DEFINED = 2  # The `isbuiltin` of the ml_dtypes types, which `.npy` cannot name.


@dataclass(frozen=True)
class _StepRanges:
    ranges: tuple[range, ...]

    def __contains__(self, step: Any) -> bool:
        # `range.__contains__` is a linear search for any type but `int`.
        return any(steps.start <= step < steps.stop for steps in self.ranges)


def parse_steps(text: str) -> Container[int]:
    """Parse steps such as ``"0|5|10-20"``. A range includes both of its ends."""
    if not isinstance(text, str):
        raise InvalidArgumentError(f"steps must be a string such as '0|5|10-20', got {text!r}")
    ranges = []
    for part in text.split("|"):
        match = _STEP_PATTERN.fullmatch(part)
        steps = match and range(int(match[1]), int(match[2] or match[1]) + 1)
        if not steps:
            raise InvalidArgumentError(
                f"steps {text!r}: {part!r} is neither a step such as '5' nor an ascending range"
                " such as '10-20'"
            )
        ranges.append(steps)
    return _StepRanges(tuple(ranges))


class DumpLimitError(Exception):
    """Writing the next tensor would exceed the dump's ``max_bytes``."""


class DumpDirectory:
    """One dump. ``max_bytes`` limits its own files and index lines, not those of other dumps."""

    def __init__(self, directory: str | os.PathLike[str], max_bytes: int | None) -> None:
        if max_bytes is not None and (not isinstance(max_bytes, int) or max_bytes < 0):
            raise InvalidArgumentError(f"max_bytes must be None or an int >= 0, got {max_bytes!r}")
        self._max_bytes = max_bytes
        self._written_bytes = 0
        self._file_count = 0
        self._closed = False
        try:
            root = Path(directory).absolute()  # The process may change directory later.
            root.mkdir(parents=True, exist_ok=True)
            self._index_path = root / "index.jsonl"
            append_record(self._index_path, b"")
            self._subdirectory = _create_subdirectory(root)
        except (OSError, TypeError, ValueError) as error:
            raise InvalidArgumentError(
                f"cannot dump to directory {directory!r}: {error}"
            ) from error

    def write(
        self,
        *,
        graph: str,
        step: int,
        node: str,
        op_type: str,
        role: str,
        name: str,
        value: Any,
        **extra: Any,
    ) -> None:
        """Write a tensor's file, then its index line. An exception leaves neither.

        ml_dtypes values are widened without loss, and the index has the true ``dtype``. numpy
        drops a string's trailing NULs, so where there are some the index has ``lengths``. A map
        is an array of ``key`` and ``value`` records. A sequence is a file for each item, with
        its position as ``item``. None and an empty sequence are a line whose ``file`` is null.
        """
        if self._closed:
            raise ValueError("the dump is closed")
        origin = {"graph": graph, "step": step, "node": node, "op_type": op_type, "role": role}
        # The file number makes the name unique. The label is only for readability.
        label = "-".join(
            _UNSAFE_CHARACTERS.sub("_", str(part))[:60] for part in (graph, step, name)
        )
        for index_path, item in _flatten_sequence(value, []):
            record = origin | {"name": name} | extra | ({"item": index_path} if index_path else {})
            if item is None or isinstance(item, list | tuple):
                dtype = "none" if item is None else "sequence"
                self._write_record(record | {"dtype": dtype, "shape": None, "file": None}, [])
                continue
            array, description = self._convert_value(item)
            header = io.BytesIO()
            npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
            file = f"{self._subdirectory.name}/{self._file_count:06}-{label}.npy"
            self._file_count += 1
            record |= description | {"shape": array.shape, "file": file}
            self._write_record(record, [header.getbuffer(), array.reshape(-1).view(np.uint8).data])

    def close(self) -> None:
        """Close the dump, removing its subdirectory if it is empty."""
        if not self._closed:  # After the first call, another dump may reuse the name.
            self._closed = True
            with suppress(OSError):
                self._subdirectory.rmdir()

    def _convert_value(self, value: Any) -> tuple[_Array, dict[str, Any]]:
        """Return a C-ordered array that loads without pickle, and its index fields."""
        if isinstance(value, Mapping):
            keys, values = np.array(list(value)), np.array(list(value.values()))
            pairs = np.empty(len(value), [("key", keys.dtype), ("value", values.dtype)])
            pairs["key"], pairs["value"] = keys, values
            return pairs, {"dtype": "map"}
        array = np.asarray(value)
        if array.dtype.kind in "OUT":
            strings = [str(item) for item in array.flat]
            lengths = [len(string) for string in strings]
            # Padding each string to the longest can far exceed the input's size.
            self._check_capacity(4 * len(strings) * max(lengths, default=0))
            description: dict[str, Any] = {"dtype": "string"}
            if any(string.endswith("\0") for string in strings):
                description["lengths"] = lengths
            return np.array(strings, str).reshape(array.shape), description
        name = array.dtype.name
        if array.dtype.isbuiltin == _USER_DEFINED:
            wide_dtype = (
                np.int8 if "int" in name else np.complex64 if "complex" in name else np.float32
            )
            array = array.astype(wide_dtype)
        return np.asarray(array, order="C"), {"dtype": name}

    def _check_capacity(self, nbytes: int) -> None:
        if self._max_bytes is not None and self._written_bytes + nbytes > self._max_bytes:
            raise DumpLimitError(
                f"the dump in {str(self._subdirectory)!r} holds {self._written_bytes:,} bytes,"
                f" and {nbytes:,} more would exceed its max_bytes limit of {self._max_bytes:,}"
            )

    def _write_record(self, record: dict[str, Any], parts: list[memoryview]) -> None:
        line = json.dumps(record, default=str).encode() + b"\n"
        nbytes = len(line) + sum(map(len, parts))
        self._check_capacity(nbytes)
        if parts:
            path = self._index_path.parent / record["file"]
            try:
                with path.open("wb") as file:
                    file.writelines(parts)
                append_record(self._index_path, line)
            except BaseException:
                path.unlink(missing_ok=True)
                raise
        else:
            append_record(self._index_path, line)
        self._written_bytes += nbytes


def _create_subdirectory(root: Path) -> Path:
    """Create a unique subdirectory. ``mkdir`` is atomic across processes."""
    numbers = itertools.count()
    while True:
        subdirectory = root / f"dump-{next(numbers)}"
        with suppress(FileExistsError):
            subdirectory.mkdir()
            return subdirectory


def _flatten_sequence(value: Any, index_path: list[int]) -> Iterator[tuple[list[int], Any]]:
    if isinstance(value, list | tuple) and value:
        for index, item in enumerate(value):
            yield from _flatten_sequence(item, [*index_path, index])
    else:
        yield index_path, value
