"""Parses, serializes and copies models in bounded steps. Pure functions.

One protobuf call holds the GIL, and so stalls every event loop, for a time proportional to the
message. The outer messages are therefore encoded here, and protobuf handles only their parts.
"""

import io
import re
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

import onnx
from google.protobuf.message import DecodeError

from engine.runtime.ort_session import MAX_BLOCKING_BYTES, MIN_EXTERNAL_BYTES

type DataHandler = Callable[[onnx.TensorProto, IO[bytes], int], None]
"""Takes a tensor, a file positioned at the tensor's little-endian data, and the data's length."""

CHUNK_BYTES = 1024 * 1024
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
_DATA_FIELDS = frozenset(f"onnx.TensorProto.{name}_data" for name in ("raw", "float", "double"))
_CONTROL_FLOW_OPERATORS = frozenset({"If", "Loop", "Scan", "SequenceMap"})
_SHORT_STRING = b"|".join(rb"\x%02x.{%d}" % (length, length) for length in range(128))
_ATTRIBUTE_ITEMS = re.compile(
    rb"(?:\x40[\x80-\xff]{0,9}+[\x00-\x7f]|\x3d.{4}|\x4a(?:%s))*+" % _SHORT_STRING, re.DOTALL
)
"""Consecutive items of an attribute's ``ints``, ``floats`` or ``strings``: one field each."""


def parse_model(data: bytes) -> onnx.ModelProto:
    return read_model(io.BytesIO(data), len(data))


def read_model(
    file: IO[bytes], size: int, handle_data: DataHandler | None = None
) -> onnx.ModelProto:
    """In a large model, each large tensor's data goes to ``handle_data`` instead of the result."""
    model = onnx.ModelProto()
    if size <= MAX_BLOCKING_BYTES:
        model.ParseFromString(read_exactly(file, size))
    else:
        _merge_fields(model, file, size, handle_data)
    return model


def serialize_model(model: onnx.ModelProto, **graph_fields: Iterable[Any]) -> bytes:
    """``graph_fields`` replace repeated fields of the main graph."""
    graph = _encode_field(model, "graph", _encode_fields(model.graph, graph_fields))
    return b"".join([*_encode_fields(model, {"graph": ()}), *graph])


def copy_model(model: onnx.ModelProto, **graph_fields: Iterable[Any]) -> onnx.ModelProto:
    return parse_model(serialize_model(model, **graph_fields))


def read_exactly(file: IO[bytes], length: int) -> bytes:
    data = file.read(length)
    if len(data) != length:
        raise DecodeError("it ends too early")
    return data


def _merge_fields(message: Any, file: IO[bytes], end: int, handle_data: DataHandler | None) -> None:
    """Merge ``file``, from its position up to offset ``end``, into ``message``."""
    merged = start = file.tell()

    def merge_until(offset: int) -> None:
        file.seek(merged)
        message.MergeFromString(read_exactly(file, offset - merged))

    is_attribute = isinstance(message, onnx.AttributeProto)
    while start < end:
        file.seek(start)
        number, wire_type = divmod(_read_varint(file), 8)
        if number == 0 or wire_type not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_SIZES):
            raise DecodeError("it is not a protobuf")
        length = _FIXED_SIZES.get(wire_type) or _read_varint(file) * (wire_type != _VARINT)
        payload = file.tell()
        if (stop := payload + length) > end:
            raise DecodeError("it ends too early")
        field = message.DESCRIPTOR.fields_by_number.get(number)
        is_large = field is not None and length >= MIN_EXTERNAL_BYTES
        if is_large and (field.message_type or (handle_data and field.full_name in _DATA_FIELDS)):
            merge_until(start)
            file.seek(payload)
            if field.message_type:
                child = getattr(message, field.name)
                _merge_fields(child.add() if field.is_repeated else child, file, stop, handle_data)
            elif handle_data:
                handle_data(message, file, length)
            merged = stop
        elif is_attribute and field is not None and field.is_repeated and length < 128:
            file.seek(stop)
            items = _ATTRIBUTE_ITEMS.match(file.read(min(CHUNK_BYTES // 4, end - stop)))
            stop += items.end() if items else 0
        if stop - merged >= CHUNK_BYTES:
            merge_until(stop)
            merged = stop
        start = stop
    merge_until(end)


def _read_varint(file: IO[bytes]) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = read_exactly(file, 1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise DecodeError("it is not a protobuf")


def _encode_message(message: Any) -> list[bytes]:
    match message:
        case onnx.NodeProto():
            is_container = bool(message.domain) or message.op_type in _CONTROL_FLOW_OPERATORS
        case onnx.AttributeProto():
            is_container = message.HasField("g")
        case _:
            is_container = isinstance(message, onnx.GraphProto)
    return _encode_fields(message, {}) if is_container else [message.SerializeToString()]


def _encode_fields(message: Any, replacements: Mapping[str, Iterable[Any]]) -> list[bytes]:
    children, chunks = {}, []
    for field, value in message.ListFields():
        if field.message_type:
            children[field.name] = value if field.is_repeated else [value]
        elif isinstance(value, bytes):  # includes text that is not UTF-8, which cannot be assigned
            chunks += _encode_field(message, field.name, [value])
        else:
            chunks.append(type(message)(**{field.name: value}).SerializeToString())
    for name, values in {**children, **replacements}.items():
        for child in values:
            chunks += _encode_field(message, name, _encode_message(child))
    return chunks


def _encode_field(message: Any, name: str, chunks: list[bytes]) -> list[bytes]:
    tag = message.DESCRIPTOR.fields_by_name[name].number * 8 + _LENGTH_DELIMITED
    return [_encode_varint(tag) + _encode_varint(sum(map(len, chunks))), *chunks]


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
