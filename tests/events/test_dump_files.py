import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from engine.errors import InvalidArgumentError
from engine.events.dump_files import DumpDirectory, DumpLimitError, parse_steps
from engine.state.tensor_bytes import DTYPES

ORIGIN = {"graph": "g", "step": 3, "node": "add", "op_type": "Add", "role": "output", "name": "y"}


def write_tensor(dump, value, **overrides):
    dump.write(**{**ORIGIN, **overrides}, value=value)


def read_dump(directory):
    """Return each index line with its array, asserting that the index lists every file."""
    lines = [json.loads(line) for line in (directory / "index.jsonl").read_text().splitlines()]
    indexed = sorted(directory / line["file"] for line in lines if line["file"])
    assert indexed == sorted(directory.rglob("*.npy"))
    return [
        (line, line["file"] and np.load(directory / line["file"], allow_pickle=False))
        for line in lines
    ]


def test_steps():
    steps = parse_steps(f"0|5| 10 - 12 |1000-{10**30}")
    assert [step for step in range(-1, 999) if step in steps] == [0, 5, 10, 11, 12]
    assert np.int64(10**18) in steps


@pytest.mark.parametrize("part", ["", "x", "-1", "3-", "5-2", "1-2-3", "1.5", "1,2", "²"])
def test_invalid_step_is_reported(part):
    with pytest.raises(InvalidArgumentError, match=re.escape(f"{part!r} is neither")):
        parse_steps(f"0|{part}")


def test_steps_must_be_a_string():
    with pytest.raises(InvalidArgumentError, match="must be a string"):
        parse_steps(5)


def test_tensor_writes_a_file_and_an_index_line(tmp_path):
    value = np.arange(6, dtype=np.float32).reshape(2, 3).T
    write_tensor(DumpDirectory(tmp_path / "a" / "b", None), value, stream="call")
    [(line, array)] = read_dump(tmp_path / "a" / "b")
    file = "dump-0/000000-g-3-y.npy"
    assert line == {**ORIGIN, "stream": "call", "dtype": "float32", "shape": [3, 2], "file": file}
    np.testing.assert_array_equal(array, value, strict=True)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_round_trips(tmp_path, name):
    dtype = DTYPES[name]
    bits = np.arange(2 if name == "bool" else 256).astype(np.uint8)
    values = [bits.view(dtype), np.ones((), dtype), np.ones((0, 2), dtype)]
    dump = DumpDirectory(tmp_path, None)
    for value in values:
        write_tensor(dump, value)
    for (line, array), value in zip(read_dump(tmp_path), values, strict=True):
        assert (line["dtype"], array.shape) == (name, value.shape)
        np.testing.assert_equal(array.tolist(), value.tolist())


def test_strings_round_trip_without_pickle(tmp_path):
    dump = DumpDirectory(tmp_path, None)
    values = [[["é", "a\0b"], ["", "\ud800"]], "", []]
    for value in [*values, ["a\0", "b"]]:
        write_tensor(dump, np.array(value, object))
    *plain, (line, array) = read_dump(tmp_path)
    assert [array.tolist() for _, array in plain] == values
    assert (line["dtype"], line["lengths"], array.tolist()) == ("string", [2, 1], ["a", "b"])


def test_sequences_maps_and_none(tmp_path):
    dump = DumpDirectory(tmp_path, None)
    for value in [np.array([1]), np.array([2, 3])], [{"cat": 0.25, "dog": 0.75}], {}, [], None:
        write_tensor(dump, value)
    assert [
        (line["dtype"], line.get("item"), None if array is None else array.tolist())
        for line, array in read_dump(tmp_path)
    ] == [
        ("int64", [0], [1]),
        ("int64", [1], [2, 3]),
        ("map", [0], [("cat", 0.25), ("dog", 0.75)]),
        ("map", None, []),
        ("sequence", None, None),
        ("none", None, None),
    ]


def test_file_names_are_unique_and_inside_the_directory(tmp_path):
    names = ["../x", str(tmp_path / "x"), "..", "", "é" * 5000, "a", "A", "a", "\0\n", "\ud800"]
    dump = DumpDirectory(tmp_path / "dump", None)
    for index, name in enumerate(names):
        write_tensor(dump, np.array(index), graph=name, node=name, name=name)
    entries = read_dump(tmp_path / "dump")
    assert [(int(array), line["name"]) for line, array in entries] == list(enumerate(names))
    assert len({line["file"].lower() for line, _ in entries}) == len(names)
    assert list(tmp_path.iterdir()) == [tmp_path / "dump"]


def test_earlier_and_concurrent_dumps_share_a_directory(tmp_path):
    def write_dump(first):
        dump = DumpDirectory(tmp_path, None)
        for index in range(first, first + 20):
            write_tensor(dump, np.array(index))
        dump.close()

    write_dump(0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_dump, range(20, 100, 20)))
    assert sorted(int(array) for _, array in read_dump(tmp_path)) == list(range(100))


def test_second_close_does_not_affect_a_later_dump(tmp_path):
    first = DumpDirectory(tmp_path, None)
    first.close()
    second = DumpDirectory(tmp_path, None)
    first.close()
    with pytest.raises(ValueError, match="closed"):
        write_tensor(first, np.array(1))
    write_tensor(second, np.array(2))
    assert [int(array) for _, array in read_dump(tmp_path)] == [2]


def test_max_bytes_counts_files_and_index_lines(tmp_path):
    dump = DumpDirectory(tmp_path, 3500)
    for _ in range(2):
        write_tensor(dump, np.zeros(1000, np.uint8))
    for value in np.zeros(1000, np.uint8), np.array(["x" * 10**6] + [""] * 10**5, object):
        with pytest.raises(DumpLimitError, match="limit of 3,500"):
            write_tensor(dump, value)
    assert len(read_dump(tmp_path)) == 2
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.*")) <= 3500


def test_invalid_arguments_are_rejected(tmp_path):
    (tmp_path / "file").touch()
    for directory in tmp_path / "file", tmp_path / "file" / "dump", None:
        with pytest.raises(InvalidArgumentError, match="cannot dump to directory"):
            DumpDirectory(directory, None)
    with pytest.raises(InvalidArgumentError, match="max_bytes"):
        DumpDirectory(tmp_path, -1)


def test_full_disk_leaves_no_partial_file_or_line(tmp_path):
    script = f"""
import resource, sys
import numpy as np
from engine.events.dump_files import DumpDirectory
dump = DumpDirectory(sys.argv[1], None)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
for size, note in (1, ""), (1000, ""), (1, "x" * 1000), (2, ""):
    try:
        dump.write(**{ORIGIN}, value=np.zeros(size), note=note)
    except OSError as error:
        print(error.strerror)
"""
    root = Path(__file__).parents[2]
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=root, text=True)
    assert output.splitlines() == ["File too large"] * 2
    assert [array.size for _, array in read_dump(tmp_path)] == [1, 2]
