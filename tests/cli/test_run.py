"""``run``: its flags, the files that it reads and writes, and bad input."""

import io
import json
import os
import pickle
import re
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests import zoo
from tests.support import LOOKUP, f32, make_reference_runner, parse_model

NEG = "g (float[N, 3] x) => (float[N, 3] y) { y = Neg(x) }"
SUB = "g (float[N, 3] a, float[N, 3] b) => (float[N, 3] y) { y = Sub(a, b) }"
IMAGE = "g (float[N, 3, H, W] x) => (int64[4] y) { y = Shape(x) }"
X = np.arange(6, dtype=np.float32).reshape(2, 3)


def make_identity_model(element_type, shape="[N, 3]"):
    return f"g ({element_type}{shape} x) => ({element_type}{shape} y) {{ y = Identity(x) }}"


def list_outputs():
    """Return the output files of the latest run, by name."""
    return {path.name: path for path in max(Path("out").glob("2*"), default=Path("-")).glob("*")}


def load_only_output():
    (path,) = list_outputs().values()
    return np.load(path)


def save_to_bytes(save, *arguments, **options):
    file = io.BytesIO()
    save(file, *arguments, **options)
    return file.getvalue()


def write_files(files):
    for name, data in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(data if isinstance(data, bytes) else data.tobytes())


@pytest.fixture
def run_model(cli, save_model):
    def run_model(source, *flags, outfmt="NPY", exit_code=0):
        path = source if isinstance(source, Path) else save_model(source)
        flags = "--model", path, "--output", "out", "--outfmt", outfmt, *flags
        return cli("run", *flags, exit_code=exit_code)

    return run_model


def test_an_msame_command_line(cli):
    x = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)
    write_files({"x.bin": x})
    flags = "--input x.bin --output out --loop 5 --device 0 --debug TRUE --outputSize 100,100"
    stdout = cli("run", "--model", zoo.tiny_mlp(), *flags.split()).stdout
    assert list(list_outputs()) == ["tiny_mlp_output_0.bin"]
    y = np.fromfile(list_outputs()["tiny_mlp_output_0.bin"], np.float32)
    np.testing.assert_array_equal(y, make_reference_runner(zoo.tiny_mlp())({"x": x})["y"].ravel())
    assert "float32 [batch, 32]" in stdout
    assert re.search(r"5 run.*\nFirst run: [\d.]+ ms\n.*\n.*mean .* median .* p99 .* ms\n$", stdout)


def test_each_run_creates_a_directory(run_model):
    for _ in range(3):
        run_model(NEG)
    assert len(list(Path("out").glob("*/m_output_0.npy"))) == 3


@pytest.mark.parametrize(
    ("name", "data"),
    {
        "x.bin": X.tobytes(),
        "données d'été, 1.BIN": X.tobytes(),
        "x.npy": save_to_bytes(np.save, X),
        "x.NPY": save_to_bytes(np.save, np.asfortranarray(X.astype(">f4"))),
        "double.npy": save_to_bytes(np.save, X.astype(float)),
        "version 2.npy": save_to_bytes(np.lib.format.write_array, X, (2, 0)),
        "really npy.bin": save_to_bytes(np.save, X),
        "x.npz": save_to_bytes(np.savez, X),
        "named.npz": save_to_bytes(np.savez_compressed, label=[1], x=X),
        "x.pb": onnx.numpy_helper.from_array(X).SerializeToString(),
        "fields.Pb": onnx.helper.make_tensor("", 1, [2, 3], X.ravel()).SerializeToString(),
    }.items(),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_input_formats(run_model, name, data):
    write_files({name: data})
    run_model(NEG, "--input", name, outfmt="npy")
    np.testing.assert_array_equal(load_only_output(), -X, strict=True)


@pytest.mark.parametrize("inputs", ["a.bin,b.npy", "a.bin, b.npy", "both.npz", "both.npz,both.npz"])
def test_several_inputs(run_model, inputs):
    write_files(
        {
            "a.bin": 3 * X,
            "b.npy": save_to_bytes(np.save, X),
            "both.npz": save_to_bytes(np.savez, b=X, a=3 * X),
        }
    )
    run_model(SUB, "--input", inputs)
    np.testing.assert_array_equal(load_only_output(), 2 * X)


@pytest.mark.parametrize(
    ("element_type", "dtype"),
    [("float", "f4"), ("double", "f8"), ("float16", "f2"), ("int64", "i8"), ("uint64", "u8")],
)
def test_txt_round_trips_exactly(run_model, element_type, dtype):
    x = np.frombuffer(np.random.default_rng(0).bytes(24 * 4000), dtype).reshape(-1, 3).copy()
    if x.dtype.kind == "f":
        x[np.isnan(x)] = np.nan
        x[0] = -0.0, np.inf, np.finfo(dtype).smallest_subnormal
    write_files({"x.bin": x})
    run_model(make_identity_model(element_type), "--input", "x.bin", outfmt="Txt")
    loaded = np.loadtxt(list_outputs()["m_output_0.txt"], dtype)
    assert (loaded.shape, loaded.tobytes()) == (x.shape, x.tobytes())


@pytest.mark.parametrize("name", ["x.bin", "x.npy"])
def test_bfloat16(run_model, name):
    x = (X / 7).astype(ml_dtypes.bfloat16)
    write_files({"x.bin": x, "x.npy": save_to_bytes(np.save, x)})
    run_model(make_identity_model("bfloat16"), "--input", name)
    np.testing.assert_array_equal(load_only_output(), x.astype(np.float32), strict=True)
    run_model(make_identity_model("bfloat16"), "--input", name, outfmt="BIN")
    assert list_outputs()["m_output_0.bin"].read_bytes() == x.tobytes()


def test_strings(run_model):
    x = np.array([["é", "two words", ""], ['a "b"', "#", "line\nbreak"]])
    np.save("x.npy", x)
    run_model(make_identity_model("string"), "--input", "x.npy")
    np.testing.assert_array_equal(load_only_output(), x)
    run_model(make_identity_model("string"), "--input", "x.npy", outfmt="TXT")
    text = np.loadtxt(
        list_outputs()["m_output_0.txt"], str, delimiter=" ", quotechar='"', encoding="utf-8"
    )
    np.testing.assert_array_equal(text, x)


def test_sequence_bool_and_map_outputs(run_model):
    source = """g () => (seq(float[2]) s, bool b) <float[2] k = {1, 2}, bool no = {0}> {
        s = SequenceConstruct(k, k)  b = Not(no) }"""
    run_model(source, outfmt="TXT")
    assert {name: path.read_text() for name, path in list_outputs().items()} == {
        "m_output_0_0.txt": "1.0\n2.0\n",
        "m_output_0_1.txt": "1.0\n2.0\n",
        "m_output_1.txt": "1\n",
    }
    run_model(zoo.forest(), "--dymBatch", 2)
    maps = make_reference_runner(zoo.forest())({"x": np.zeros((2, 32), np.float32)})[
        "output_probability"
    ]
    table = np.load(list_outputs()["forest_output_1.npy"])
    np.testing.assert_allclose(table, [list(row.values()) for row in maps], atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "element_count", "shape"),
    [
        ("", None, [1, 3, 1, 1]),
        ("--dymBatch 2", None, [2, 3, 1, 1]),
        ("--dymHW 300,500", None, [1, 3, 300, 500]),
        ("--dymHW 4,5", 120, [2, 3, 4, 5]),
        ("--dymDims x:2,3,5,4", 120, [2, 3, 5, 4]),
        ("--dymShape x:2,3,5,4;", None, [2, 3, 5, 4]),
        ("--shape x:2x3x5x4", 120, [2, 3, 5, 4]),
        ("--shape x:[2,3,5,4]", None, [2, 3, 5, 4]),
        ("--dymHW 4x5", None, [1, 3, 4, 5]),
        ("--axis H=4,W=5", 120, [2, 3, 4, 5]),
        ("--axis H=4 --axis W=5 --dymBatch 2", None, [2, 3, 4, 5]),
        ("--dymBatch 2", 6, [2, 3, 1, 1]),
    ],
)
def test_shape_flags(run_model, flags, element_count, shape):
    write_files({"x.bin": np.zeros(element_count or 0, np.float32)})
    run_model(IMAGE, *flags.split(), *(["--input", "x.bin"] if element_count else []))
    assert load_only_output().tolist() == shape


def test_shape_flag_splits_at_last_colon_and_binds_named_axes(run_model):
    source = parse_model("g (float[B, T] a, float[B, T] b) => (float[B, T] y) { y = Sub(a, b) }")
    source.graph.input[1].name = source.graph.node[0].input[1] = "in:0"
    write_files({"x.bin": X})
    for inputs in [], ["--input", "x.bin,x.bin"]:
        run_model(source, "--dymShape", "in:0:3,2", *inputs)
        assert load_only_output().shape == (3, 2)


def test_axes_with_the_same_name_are_equal(run_model):
    write_files({"x.bin": np.zeros(9, np.float32)})
    run_model(make_identity_model("float", "[S, S]"), "--input", "x.bin")
    assert load_only_output().shape == (3, 3)


@pytest.mark.parametrize("loop", [1, 2])
def test_directory_input_writes_one_output_per_file(run_model, loop):
    names = ["a.bin", "a.BIN", "a.npy", "a.bin.npy", "a.1.bin", "a.2.bin", "é [b].bin"]
    names += [f"{i}.bin" for i in range(1200 if loop == 1 else 3)]
    for i, name in enumerate(names):
        write_files(
            {f"in/{name}": save_to_bytes(np.save, X + i) if name.endswith("npy") else X + i}
        )
    write_files({"in/.DS_Store": b"?", "in/._a.bin": b"?", "in/nested/x.bin": X})
    report = json.loads(run_model(NEG, "--input", "in/", "--loop", loop, "--json").stdout)
    outputs = list_outputs()
    assert (report["succeeded"], report["runs"]) == (len(outputs), loop * len(names))
    assert report["timing"]["p99_ms"] >= report["timing"]["median_ms"] > 0
    for i, name in enumerate(names):
        label = name if i < 4 else name.removesuffix(".bin")
        np.testing.assert_array_equal(np.load(outputs[f"{label}_output_0.npy"]), -X - i)


def test_directories_pair_by_file_name(run_model):
    write_files({"a/1.bin": X, "a/1.c.bin": 2 * X, "a/0.bin": X, "b/9.bin": X})
    write_files({"b/1.npy": save_to_bytes(np.save, -X), "b/1.c.bin": -2 * X})
    errors = run_model(SUB, "--input", "a,b", exit_code=1).stderr
    assert re.search(r"a/0.bin: .* in b/\n.*b/9.bin: .* in a/\n", errors)
    sums = {name: np.load(path).sum() for name, path in list_outputs().items()}
    assert sums == {"1_output_0.npy": 30, "1.c_output_0.npy": 60}


class UnpickleDetector:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("short.bin", b"12345", "a multiple of 12 bytes.*has 5 bytes"),
        ("empty.bin", b"", "has 0 bytes"),
        ("shape.npy", save_to_bytes(np.save, X.T), r"float32 \[N, 3\].*\[3, 2\]"),
        ("type.npy", save_to_bytes(np.save, X.astype(complex)), r"float32 \[N, 3\].*complex"),
        ("cut.npy", save_to_bytes(np.save, X)[:-1], "23 bytes of the 24"),
        ("header.npy", save_to_bytes(np.save, X)[:20], "float32"),
        ("objects.npy", save_to_bytes(np.save, np.array([UnpickleDetector()])), "pickled"),
        ("objects.npz", save_to_bytes(np.savez, np.array([UnpickleDetector()])), "pickled"),
        ("pickle.npy", pickle.dumps(UnpickleDetector()), "not in the .npy format"),
        ("names.npz", save_to_bytes(np.savez, p=X, q=X), "'x'.*'p', 'q'"),
        ("junk.npz", b"junk", "zip"),
        ("junk.pb", b"\xff junk", "float32"),
        ("empty.pb", b"", "TensorProto"),
        ("notes.txt", X.tobytes(), r"\.bin, \.npy"),
        ("x" * 250 + ".bin", X.tobytes(), "cannot write"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_invalid_file_is_reported_and_other_files_run(run_model, name, data, message):
    write_files({"in/0.bin": X, f"in/{name}": data, "in/z.bin": X})
    errors = run_model(NEG, "--input", "in", exit_code=1).stderr
    assert re.fullmatch(f"Error: in/{name}: .*{message}.*\n", errors)
    assert sorted(list_outputs()) == ["0_output_0.npy", "z_output_0.npy"]
    assert not Path("unpickled").exists()


def test_failed_job_is_reported_and_other_files_run(run_model):
    write_files({f"in/{i}.bin": np.array([9 if i == 5 else 1]) for i in range(10)})
    report = json.loads(run_model(LOOKUP, "--input", "in", "--json", exit_code=1).stdout)
    assert [error["file"] for error in report["errors"]] == ["in/5.bin"]
    assert len(list_outputs()) == report["succeeded"] == 9


def test_special_directory_entries_are_reported(run_model):
    write_files({"in/ok.bin": X, "in/\x1b[31m\n.bin": b"?"})
    os.mkfifo("in/pipe.bin")
    os.symlink("nowhere", "in/link.bin")
    errors = run_model(NEG, "--input", "in", exit_code=1).stderr
    assert len(errors.splitlines()) == 3
    assert r"in/\x1b[31m\n.bin" in errors
    assert list(list_outputs()) == ["ok_output_0.npy"]


@pytest.mark.parametrize(
    ("source", "flags", "exit_code", "message"),
    [
        (NEG, "--input none.bin", 1, "none.bin"),
        (NEG, "--input x.bin,x.bin", 1, "2 path.*1 input"),
        (SUB, "--input x.bin", 1, "'a', 'b'"),
        (SUB, "--input x.bin,empty", 1, "all files or all directories"),
        (NEG, "--input empty", 1, "no .* file in empty"),
        (IMAGE, "--input x.bin", 1, "several shapes.*--shape"),
        (NEG, "--input x.bin --dymBatch 3", 1, "36 bytes.*24 bytes"),
        (NEG, "--dymBatch 2 --dymHW 1,1", 2, "only one"),
        (NEG, "--dymBatch 0", 2, "--dymBatch"),
        (NEG, "--dymBatch 99999999999999999999", 1, "cannot make"),
        (NEG, "--dymHW 300", 2, "HEIGHT,WIDTH"),
        (NEG, "--dymHW 4,5", 1, "fits no input"),
        (NEG, "--dymShape x:1,-3", 2, "non-negative integers"),
        (NEG, "--dymShape 1,3", 2, "NAME:"),
        (NEG, "--dymShape z:1,3", 1, "'z'"),
        (NEG, "--dymShape x:1,4", 1, r"\[N, 3\]"),
        (NEG, "--shape x:1,3 --shape x:2,3", 2, "'x' is given twice"),
        (NEG, "--axis M=2", 1, "'M' is not a dynamic axis.*'N'"),
        (NEG, "--axis N=-1", 2, "NAME=SIZE"),
        (NEG, "m.onnx", 2, "give the model once"),
        (NEG, "--loop 0", 2, "--loop"),
        (NEG, "--outfmt csv", 2, "--outfmt"),
        (NEG, "--debug maybe", 2, "--debug"),
        (NEG, "--device 200", 1, r"0 \(cpu\)"),
        (NEG, "--device toaster", 1, "toaster"),
        (NEG, "--model none.onnx", 1, "none.onnx"),
        (NEG, "--model x.bin", 1, "model"),
        (NEG, "--output x.bin/out", 1, "x.bin"),
    ],
)
def test_invalid_arguments_are_reported(run_model, source, flags, exit_code, message):
    write_files({"x.bin": X})
    Path("empty").mkdir()
    assert re.search(message, run_model(source, *flags.split(), exit_code=exit_code).stderr)
    assert not list(Path("out").glob("*"))


def test_model_is_required(cli):
    assert "MODEL" in cli("run", "--output", "out", exit_code=2).stderr


@pytest.mark.parametrize(
    ("name", "hint"),
    [("x.CSV", "np.loadtxt"), ("x.jpg", "PIL"), ("x.wav", "soundfile"), ("x", "np.save")],
)
def test_unsupported_input_gets_a_conversion_hint(run_model, name, hint):
    write_files({f"in/{name}": b"1,2,3"})
    for source, inputs in (NEG, "in"), (NEG, f"in/{name}"), (SUB, f"in/{name}"):
        assert hint in run_model(source, "--input", inputs, exit_code=1).stderr


def test_dump_and_profiler(run_model):
    write_files({"x.bin": f32(1, 2, 3)})
    for _ in range(2):
        run_model(
            NEG, "--input", "x.bin", "--dump", "True", "--profiler", "true", "--device", "CPU"
        )
    assert list(Path("out/dump").rglob("*.npy"))
    profiles = [json.loads(path.read_text()) for path in Path("out/profiler").iterdir()]
    assert len(profiles) == 2
    assert all(any(event["cat"] == "Node" for event in events) for events in profiles)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_interrupted_write_leaves_no_file(run_model, monkeypatch, error):
    def write_half(descriptor, data):
        write(descriptor, data[:5])
        raise error

    write = os.write
    monkeypatch.setattr(os, "write", write_half)
    run_model(NEG, exit_code=1 if isinstance(error, OSError) else 130)
    assert not list(Path("out").iterdir())
