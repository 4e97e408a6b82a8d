"""What a model is read from: a path, bytes or a ``ModelProto``, and its external data files."""

import contextlib
import io
import os
import stat
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO

import onnx
from google.protobuf.message import DecodeError, EncodeError

from engine.errors import InvalidArgumentError, InvalidModelError, ModelNotFoundError
from engine.model.protobuf import serialize_model
from engine.options import StrPath

type ModelSource = StrPath | bytes | bytearray | memoryview | onnx.ModelProto
type Source = Path | bytes | onnx.ModelProto
"""A source that the caller can no longer mutate."""
type Fingerprint = list[int] | None
"""A file's device, inode, size, mtime and ctime. ``None`` if it does not exist."""

_SECOND_NS = 10**9
_CLOCK_TICK_NS = 20 * 10**6


def capture_source(model: ModelSource) -> Source:
    """Snapshot ``model``, so that it can be read later on another thread."""
    if isinstance(model, str | os.PathLike):
        return Path(model).absolute()
    if isinstance(model, bytes | bytearray | memoryview):
        return bytes(model)
    if isinstance(model, onnx.ModelProto):
        copy = onnx.ModelProto()
        copy.CopyFrom(model)  # several times faster than serializing it
        return copy
    raise InvalidArgumentError(
        f"a model must be a path, bytes or an onnx.ModelProto, got a {type(model).__name__}"
    )


class SourceFiles:
    """Opens the files of one load, and records their fingerprints."""

    def __init__(self, source: Source, data_directory: Path | None) -> None:
        self.source = serialize_model(source) if isinstance(source, onnx.ModelProto) else source
        self.fingerprints: dict[str, Fingerprint] = {}
        self.has_recent_write = False
        """Whether a later write could leave a file's timestamps, and so its fingerprint, equal."""
        self.data_directories = [data_directory] if data_directory else []
        if isinstance(source, Path) and not data_directory:
            # As in onnxruntime, data may be a link into the directory that the model links into.
            self.data_directories = [source.parent, source.resolve().parent]

    @contextlib.contextmanager
    def open_model(self) -> Iterator[tuple[IO[bytes], int]]:
        """The model's file and its size."""
        source = self.source
        with self.open_file(source) if isinstance(source, Path) else io.BytesIO(source) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            yield file, size

    @contextlib.contextmanager
    def open_file(self, path: Path) -> Iterator[IO[bytes]]:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe could block indefinitely
            raise OSError(f"{path.name!r} is not a regular file")
        with path.open("rb") as file:
            before = os.fstat(file.fileno())
            resolution = _CLOCK_TICK_NS if before.st_ctime_ns % _SECOND_NS else 2 * _SECOND_NS
            self.has_recent_write |= time.time_ns() - before.st_ctime_ns < resolution
            self.fingerprints.setdefault(str(path), _make_fingerprint(before))
            yield file
            after = os.fstat(file.fileno())
        if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
            raise OSError(f"{path.name!r} changed while it was being read")

    def resolve_location(self, tensor: onnx.TensorProto) -> Path:
        """The file that holds the external data of ``tensor``."""
        location, subject = _get_location(tensor), describe_external_data(tensor)
        if not self.data_directories:
            raise InvalidModelError(
                f"{subject} cannot be found: give the model's path, or data_dir="
            )
        path = self.data_directories[0] / location
        if str(path) not in self.fingerprints and (
            "\0" in location
            or not any(path.resolve().is_relative_to(d.resolve()) for d in self.data_directories)
        ):
            raise InvalidModelError(f"{subject} lies outside the model's directory")
        return path


def describe_external_data(tensor: onnx.TensorProto) -> str:
    return f"the external data {_get_location(tensor)!r} of tensor {tensor.name!r}"


def check_graph(proto: onnx.ModelProto, size: int) -> None:
    if not proto.HasField("graph"):
        raise DecodeError("it holds no graph" if size else "it is empty")


@contextlib.contextmanager
def translate_read_errors(source: Source) -> Iterator[None]:
    subject = repr(str(source)) if isinstance(source, Path) else "the model"
    try:
        yield
    except (DecodeError, RecursionError) as error:
        raise InvalidModelError(f"{subject} is not a whole ONNX model: {error}") from None
    except EncodeError as error:
        raise InvalidModelError(
            f"the ModelProto cannot be serialized ({error}); a tensor over 2 GB must be saved "
            "as external data"
        ) from None
    except FileNotFoundError as error:
        raise ModelNotFoundError(f"cannot read {subject}: {error}") from None
    except InvalidModelError:
        raise
    except (OSError, ValueError) as error:
        raise InvalidModelError(f"cannot read {subject}: {error}") from None


def read_fingerprint(path: StrPath) -> Fingerprint:
    try:
        return _make_fingerprint(os.stat(path))
    except OSError:
        return None


def has_changed_files(fingerprints: Mapping[str, Fingerprint]) -> bool:
    return any(read_fingerprint(path) != expected for path, expected in fingerprints.items())


def _make_fingerprint(status: os.stat_result) -> Fingerprint:
    return [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _get_location(tensor: onnx.TensorProto) -> str:
    return os.fsdecode({e.key: e.value for e in tensor.external_data}.get("location", ""))
