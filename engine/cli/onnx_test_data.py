"""Finds the inputs in ONNX ``test_data_set_<n>`` directories. Main thread.

Each directory is one sample: ``input_<i>.pb`` for each model input, and ``output_<i>.pb`` for each
expected output, which is ignored.
"""

import os
import re
from collections.abc import Sequence
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from engine.cli.samples import Sample
from engine.cli.terminal import CommandError

_DIRECTORY_PATTERN = re.compile(r"test_data_set_([0-9]+)", re.IGNORECASE)
_INPUT_PATTERN = re.compile(r"input_([0-9]+)\.pb", re.IGNORECASE)
_OUTPUT_PATTERN = re.compile(r"output_([0-9]+)\.pb", re.IGNORECASE)


def find_test_data_samples(paths: Sequence[str], input_names: Sequence[str]) -> list[Sample]:
    """Return a sample per test data set in ``paths``, or none if they are other inputs.

    ``paths`` are test data sets, or one directory that contains them.
    """
    if not paths or not os.path.isdir(paths[0]):
        return []
    if all(_is_test_data_set(path, len(input_names), len(paths)) for path in paths):
        directories = list(paths)
    elif len(paths) == 1:
        directories = list(filter(os.path.isdir, _list_by_index(paths[0], _DIRECTORY_PATTERN)))
    else:
        return []
    samples = [_create_sample(directory, input_names) for directory in directories]
    if len({sample.label for sample in samples}) < len(samples):
        raise CommandError(
            "--input: test data sets must have distinct names, to name their outputs"
        )
    return samples


def _is_test_data_set(directory: str, input_count: int, path_count: int) -> bool:
    """A renamed set is recognized by its files, unless they are a directory of single inputs."""
    file_count = len(_list_by_index(directory, _INPUT_PATTERN))
    if _DIRECTORY_PATTERN.fullmatch(_get_base_name(directory)):
        return bool(file_count) or not input_count
    has_outputs = bool(_list_by_index(directory, _OUTPUT_PATTERN))
    return file_count == input_count and (has_outputs or path_count < input_count)


def _create_sample(directory: str, input_names: Sequence[str]) -> Sample:
    """Match files to inputs by tensor name if all names match, and otherwise by index."""
    paths = _list_by_index(directory, _INPUT_PATTERN)
    if len(paths) != len(input_names):
        raise CommandError(
            f"--input: {directory!r} has {len(paths)} input_<i>.pb file(s), for"
            f" {len(input_names)} input(s): {', '.join(map(repr, input_names)) or 'none'}"
        )
    paths_by_name = {_read_tensor_name(path): path for path in paths}
    if paths_by_name.keys() == set(input_names):
        paths = [paths_by_name[name] for name in input_names]
    return Sample(_get_base_name(directory), paths)


def _list_by_index(directory: str, pattern: re.Pattern[str]) -> list[str]:
    matches = filter(None, map(pattern.fullmatch, os.listdir(directory)))
    return [os.path.join(directory, m[0]) for m in sorted(matches, key=lambda m: int(m[1]))]


def _get_base_name(directory: str) -> str:
    return os.path.basename(os.path.abspath(directory))


def _read_tensor_name(path: str) -> str | None:
    try:
        return onnx.load_tensor_from_string(Path(path).read_bytes()).name
    except OSError, DecodeError:
        return None  # `InputReader` reports the error, and the other samples still run.
