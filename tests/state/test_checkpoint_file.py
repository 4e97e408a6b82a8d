import io
import json
import os
import pickle
import signal
import subprocess
import sys
import tracemalloc
import zipfile
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.errors import CheckpointError
from engine.state import safetensors_header, tensor_bytes
from engine.state.checkpoint_file import (
    Checkpoint,
    encode_checkpoint,
    import_tensors,
    read_checkpoint,
    write_checkpoint,
)

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests" / "fixtures" / "format-1.safetensors"
FIXTURE_CONTENTS = Checkpoint(
    variables={
        "weights": np.array([[1.5, -2.0, 3.25], [0.0, 1e-3, 7.0]], np.float32),
        "step": np.array(42, np.int64),
        "mask": np.array([True, False]),
        "empty": np.empty((0, 3), np.float64),
        "half": np.array([1.0, -0.5], ml_dtypes.bfloat16),
        "eighth": np.array([448.0, -0.25], ml_dtypes.float8_e4m3fn),
        "nibbles": np.array([-8, 7, 0], ml_dtypes.int4),
        "complex": np.array([1 + 2j], np.complex128),
        "words": np.array([["héllo", ""], ["nul\0", "\ud800"]], object),
        "__metadata__": np.array([1], np.uint8),
    },
    streams={"call/1": {"state": np.array([0.5, 0.25], np.float32)}, "idle": {}},
    metadata={"offset": 1234, "topics": ["a", "b"]},
)
NAMES = [
    "",
    "__metadata__",
    "a/b",
    "@",
    "@variable/x",
    "@stream/a/b",
    "%2F",
    "\0\n",
    "\udc80",
    'é"\\',
]


def describe_tensors(tensors):
    return [
        (name, a.dtype, a.shape, a.tolist() if a.dtype == object else a.tobytes())
        for name, a in tensors.items()
    ]


def assert_checkpoints_equal(actual, expected):
    assert describe_tensors(actual.variables) == describe_tensors(expected.variables)
    assert list(actual.streams) == list(expected.streams)
    for stream, variables in expected.streams.items():
        assert describe_tensors(actual.streams[stream]) == describe_tensors(variables)
    assert actual.metadata == expected.metadata


def assert_round_trip(checkpoint):
    data = encode_checkpoint(checkpoint)
    safetensors.deserialize(data)
    assert_checkpoints_equal(read_checkpoint(data), checkpoint)


def build_safetensors(header, data=b""):
    text = json.dumps(header, separators=(",", ":")).encode()
    return len(text).to_bytes(8, "little") + text + data


def edit_metadata(data, **changes):
    """Change a checkpoint's engine metadata and recompute its checksum as documented."""
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    changes["crc32"] = "00000000"
    header["__metadata__"].update({f"onnx-engine.{key}": text for key, text in changes.items()})
    zeroed = build_safetensors(header, data[end:])
    return zeroed[:46] + b"%08x" % zlib.crc32(zeroed) + zeroed[54:]


def save_to_bytes(save, *args, **kwargs):
    file = io.BytesIO()
    save(file, *args, **kwargs)
    return file.getvalue()


def build_zip(name, data):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, data)
    return file.getvalue()


def generate_bit_flips(data):
    for bit in range(8 * len(data)):
        corrupted = bytearray(data)
        corrupted[bit // 8] ^= 1 << bit % 8
        yield corrupted


@contextmanager
def assert_peak_memory_below(max_bytes):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < max_bytes
    finally:
        tracemalloc.stop()


def test_format_1_fixture_opens():
    assert_checkpoints_equal(read_checkpoint(FIXTURE), FIXTURE_CONTENTS)


def test_encoding_reproduces_the_format_1_fixture():
    assert encode_checkpoint(FIXTURE_CONTENTS) == FIXTURE.read_bytes()


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        (b'{"a":{},"a":{}}', "duplicate key 'a'"),
        (b'{"__metadata__":{"k":"1","k":"2"}}', "duplicate key 'k'"),
        (b'{"__metadata__":{"k":1}}', "not a map of strings"),
        (b'{"__metadata__":[]}', "not a map of strings"),
        (b"{} {}", "cannot be parsed"),
        (b'{"\xff":1}', "cannot be parsed"),
        (b'{"a":' + b"[" * 1_000_000, "cannot be parsed"),
        (b'{"a":[]}', "'a' has no valid description"),
        (b'{"a":{"dtype":"U8","shape":[NaN],"data_offsets":[0,0]}}', "invalid shape"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_header_json_is_reported(header, cause):
    with pytest.raises(CheckpointError, match=cause):
        import_tensors(len(header).to_bytes(8, "little") + header)


def test_file_equals_bytes_and_every_source_type_is_readable(tmp_path):
    path = tmp_path / "state"
    write_checkpoint(FIXTURE_CONTENTS, path)
    data = encode_checkpoint(FIXTURE_CONTENTS)
    assert type(data) is bytes
    assert path.read_bytes() == data
    strided = np.repeat(np.frombuffer(data, np.uint8), 2)[::2].data
    for source in path, str(path), data, bytearray(data), memoryview(data), strided:
        assert_checkpoints_equal(read_checkpoint(source), FIXTURE_CONTENTS)


def test_safetensors_library_loads_plain_names():
    loaded = safetensors.numpy.load_file(FIXTURE)
    for name in "weights", "step", "mask", "empty", "half":
        assert describe_tensors({name: loaded[name]}) == describe_tensors(
            {name: FIXTURE_CONTENTS.variables[name]}
        )
    with safetensors.safe_open(FIXTURE, "np") as file:
        assert json.loads(file.metadata()["onnx-engine.metadata"]) == FIXTURE_CONTENTS.metadata


@pytest.mark.parametrize("name", tensor_bytes.DTYPES)
def test_every_dtype_round_trips_in_every_layout(name):
    dtype = tensor_bytes.DTYPES[name]
    raw = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, 24 * dtype.itemsize)
    a = raw.astype(np.uint8).view(dtype).reshape(2, 3, 4)
    layouts = [a, a.T, a[::-1, :, ::2], a[0, 0, 0, ...], a[:0], np.broadcast_to(a[0, 0], (2, 4))]
    assert_round_trip(Checkpoint({str(i): layout for i, layout in enumerate(layouts)}))


@pytest.mark.parametrize("dtype", [np.int16, np.float32, np.complex128, ml_dtypes.bfloat16])
def test_big_endian_arrays_are_read_as_native(dtype):
    array = np.arange(6).astype(dtype)
    swapped = array.byteswap().view(array.dtype.newbyteorder(">"))
    assert_checkpoints_equal(
        read_checkpoint(encode_checkpoint(Checkpoint({"a": swapped}))), Checkpoint({"a": array})
    )


@pytest.mark.parametrize("chunk", [8, 24, 100])
def test_arrays_larger_than_a_chunk_round_trip(monkeypatch, chunk):
    monkeypatch.setattr(tensor_bytes, "CHUNK_BYTES", chunk)
    a = np.arange(210.0).reshape(5, 6, 7)
    assert_round_trip(Checkpoint({"a": a, "t": a.T, "row": a.reshape(1, -1), "s": a[:, ::2]}))


def test_strings_round_trip():
    a = np.array(["", "\0", "a\0b\0", "\ud83d\ude00", "😀", "\udfff"], object).reshape(2, 3)
    assert_round_trip(Checkpoint({"a": a, "t": a.T, "scalar": a[1, 1, ...], "empty": a[:0]}))
    fixed = read_checkpoint(encode_checkpoint(Checkpoint({"u": np.array(["a", "bc"])})))
    assert_checkpoints_equal(fixed, Checkpoint({"u": np.array(["a", "bc"], object)}))


def test_special_names_round_trip():
    variables = {name: np.array([i]) for i, name in enumerate(NAMES)}
    assert_round_trip(Checkpoint(variables, dict.fromkeys(NAMES, variables)))
    assert_round_trip(Checkpoint(streams={name: {} for name in NAMES}))
    assert_round_trip(Checkpoint())


TEXT = st.text(st.characters(), max_size=4) | st.sampled_from(NAMES)
ARRAYS = st.lists(TEXT, max_size=3).map(lambda items: np.array(items, object))
VARIABLES = st.dictionaries(TEXT, ARRAYS | st.integers(0, 5).map(np.arange), max_size=3)


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.builds(Checkpoint, VARIABLES, st.dictionaries(TEXT, VARIABLES, max_size=3), TEXT))
def test_generated_checkpoints_round_trip(checkpoint):
    assert_round_trip(checkpoint)


def test_ten_thousand_streams_round_trip():
    streams = {f"call-{i}": {"state": np.full(4, i, np.float32)} for i in range(10_000)}
    assert_round_trip(Checkpoint(streams=streams))


def test_arrays_own_their_memory():
    source = bytearray(encode_checkpoint(FIXTURE_CONTENTS))
    checkpoint = read_checkpoint(source)
    source[:] = bytes(len(source))
    source.clear()
    assert_checkpoints_equal(checkpoint, FIXTURE_CONTENTS)
    for array in checkpoint.variables.values():
        owner = array if array.base is None else array.base
        assert owner.flags.owndata
        assert owner.nbytes == array.nbytes
        assert array.flags.carray


def test_no_extra_copy_is_made(tmp_path):
    array = np.zeros((2048, 4096), np.float32)
    checkpoint = Checkpoint({"plain": array, "transposed": array.T})
    overhead_bytes = 3 * tensor_bytes.CHUNK_BYTES
    with assert_peak_memory_below(overhead_bytes):
        write_checkpoint(checkpoint, tmp_path / "state")
    with assert_peak_memory_below(2 * array.nbytes + overhead_bytes):
        data = encode_checkpoint(checkpoint)
    for source in tmp_path / "state", bytearray(data):
        with assert_peak_memory_below(2 * array.nbytes + overhead_bytes):
            read_checkpoint(source)


@pytest.mark.parametrize("read", [read_checkpoint, import_tensors])
def test_every_bit_flip_and_truncation_is_detected(read):
    data = encode_checkpoint(
        Checkpoint({"w": np.arange(3.0), "s": np.array(["hi"], object)}, metadata=[1])
    )
    for corrupted in [*generate_bit_flips(data), data + b"\0"]:
        with pytest.raises(CheckpointError, match=r"damaged|truncated"):
            read(corrupted)
    for size in range(len(data)):
        with pytest.raises(CheckpointError, match="truncated"):
            read(data[:size])


@pytest.mark.parametrize("read", [read_checkpoint, import_tensors])
@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            edit_metadata(encode_checkpoint(Checkpoint()), format_version="2"),
            "format version 2, which is newer",
        ),
        (encode_checkpoint(Checkpoint({"a": np.zeros(1)}))[:-1] + b"\1", "checksum"),
        *[(pickle.dumps({"a": 1}, protocol), "pickle") for protocol in range(6)],
        (save_to_bytes(np.save, np.array([{}], object)), "pickle"),
        (b"some text that is no checkpoint", "not a checkpoint"),
        ("no/such/file", "'no/such/file': No such file"),
        (ROOT, "directory"),
        ("nul\0", "null"),
        (7, "expected bytes or a path"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else "",
)
def test_failures_name_their_cause(read, source, cause):
    with pytest.raises(CheckpointError, match=cause):
        read(source)


@pytest.mark.parametrize(
    "logical_type",
    [
        {"dtype": "string", "shape": [2**40]},
        {"dtype": "string", "shape": [1]},
        {"dtype": "object", "shape": [1]},
        {"dtype": "int4", "shape": [-1]},
        [],
    ],
)
def test_invalid_logical_type_with_valid_checksum_is_rejected(logical_type):
    data = encode_checkpoint(Checkpoint({"a": np.ones(8, np.uint8)}))
    with pytest.raises(CheckpointError, match="violates format 1"):
        read_checkpoint(edit_metadata(data, **{"type.a": json.dumps(logical_type)}))


def test_oversized_declaration_is_rejected_before_allocation():
    declared_size = 2**31
    npy = save_to_bytes(
        np.lib.format.write_array_header_1_0,
        {"descr": "|u1", "fortran_order": False, "shape": (declared_size,)},
    )
    wrong_size_zip = bytearray(build_zip("a.npy", npy))
    size_field = wrong_size_zip.rindex(b"PK\1\2") + 24
    wrong_size_zip[size_field : size_field + 4] = (len(npy) + declared_size).to_bytes(4, "little")
    for source in (
        declared_size.to_bytes(8, "little") + b"{}",
        build_safetensors(
            {"a": {"dtype": "U8", "shape": [declared_size], "data_offsets": [0, declared_size]}}
        ),
        build_safetensors(
            {"a": {"dtype": "U8", "shape": [declared_size], "data_offsets": [0, 1]}}, b"x"
        ),
        build_zip("a.npy", npy),
        wrong_size_zip,
    ):
        with assert_peak_memory_below(1 << 20), pytest.raises(CheckpointError, match="claims"):
            import_tensors(source)


@pytest.mark.parametrize(
    ("checkpoint", "cause"),
    [
        (Checkpoint(metadata={"a": object()}), "metadata is not JSON"),
        (Checkpoint(metadata=[float("nan")]), "metadata is not JSON"),
        (Checkpoint(metadata={"offsets": [{0: 5}]}), "keys must be str, got 0"),
        (Checkpoint({"a": [1]}), "variable 'a': expected a numpy array"),
        (Checkpoint({"a": np.zeros(1, "M8[s]")}), "variable 'a': .* datetime64"),
        (Checkpoint(streams={"s": {"a": np.array([None])}}), "stream 's': variable 'a': .* str"),
        (Checkpoint(streams={1: {}}), "must be a str, got 1"),
    ],
)
def test_unsupported_values_are_rejected(tmp_path, checkpoint, cause):
    with pytest.raises(CheckpointError, match=cause):
        write_checkpoint(checkpoint, tmp_path / "state")
    assert not list(tmp_path.iterdir())


def test_header_too_large_to_read_is_not_written(monkeypatch):
    monkeypatch.setattr(safetensors_header, "MAX_HEADER_BYTES", 1000)
    with pytest.raises(CheckpointError, match="safetensors allows"):
        encode_checkpoint(Checkpoint(metadata="x" * 1000))


@pytest.mark.parametrize("killed", [False, True], ids=["full disk", "kill"])
def test_interrupted_save_keeps_the_previous_checkpoint(tmp_path, killed):
    path = tmp_path / "state"
    write_checkpoint(FIXTURE_CONTENTS, path)
    script = f"""
import resource, signal, sys
import numpy as np
from engine.state.checkpoint_file import Checkpoint, write_checkpoint
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
signal.signal(signal.SIGXFSZ, signal.SIG_DFL if {killed} else signal.SIG_IGN)
write_checkpoint(Checkpoint({{"a": np.zeros(1_000_000)}}), sys.argv[1])
"""
    child = subprocess.run(
        [sys.executable, "-c", script, path], cwd=ROOT, capture_output=True, text=True
    )
    assert_checkpoints_equal(read_checkpoint(path), FIXTURE_CONTENTS)
    if killed:
        assert child.returncode == -signal.SIGXFSZ
    else:
        assert f"CheckpointError: cannot write checkpoint '{path}': File too large" in child.stderr
        assert os.listdir(tmp_path) == ["state"]


PLAIN_TENSORS = {
    "matrix": np.arange(6, dtype=np.float32).reshape(2, 3),
    "@stream/a/b": np.array(3),
    "empty": np.empty((0, 2), bool),
}


@pytest.mark.parametrize(
    "data",
    [
        safetensors.numpy.save(PLAIN_TENSORS),
        save_to_bytes(np.savez, **PLAIN_TENSORS),
        save_to_bytes(np.savez_compressed, **PLAIN_TENSORS),
    ],
    ids=["safetensors", "npz", "compressed npz"],
)
def test_plain_tensor_files_require_import_tensors(data):
    with pytest.raises(CheckpointError, match="import_tensors"):
        read_checkpoint(data)
    assert sorted(describe_tensors(import_tensors(data))) == sorted(describe_tensors(PLAIN_TENSORS))


def test_foreign_float8_and_bfloat16_are_imported():
    tensors = {code: np.ones(3, dtype) for code, dtype in safetensors_header.DTYPE_CODES.items()}
    data = safetensors.numpy.save(tensors, metadata={"format": "pt"})
    assert sorted(describe_tensors(import_tensors(data))) == sorted(describe_tensors(tensors))


def test_npz_layouts_and_strings_are_normalised():
    a = np.arange(6, dtype=np.int32).reshape(2, 3)
    text = np.array([["é", "bc"], ["", "d"]], object)
    data = save_to_bytes(
        np.savez, t=a.T, big=a.astype(">i4"), u=text.astype(str).T, s=np.array(b"ab")
    )
    expected = {"t": a.T, "big": a, "u": text.T, "s": np.array("ab", object)}
    assert describe_tensors(import_tensors(data)) == describe_tensors(expected)


def test_pickles_in_archives_are_rejected():
    for data in (
        save_to_bytes(np.savez, a=np.array([{}], object)),
        build_zip("model/data.pkl", b"."),
    ):
        with pytest.raises(CheckpointError, match="pickle"):
            import_tensors(data)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_corrupt_npz_never_returns_wrong_values(save):
    for corrupted in generate_bit_flips(save_to_bytes(save, a=np.arange(3))):
        with suppress(CheckpointError):
            assert describe_tensors(import_tensors(corrupted)) == describe_tensors(
                {"a": np.arange(3)}
            )


def test_importing_a_checkpoint_returns_its_variables():
    variables = FIXTURE_CONTENTS.variables
    assert describe_tensors(
        import_tensors(encode_checkpoint(Checkpoint(variables)))
    ) == describe_tensors(variables)
    with pytest.raises(CheckpointError, match="named streams"):
        import_tensors(FIXTURE)
