"""ONNX ``test_data_set_<n>`` directories as ``--input``."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support import DOUBLE, f32

SUB = "g (float[N] a, float[N] b) => (float[N] y) { y = Sub(a, b) }"


def write_test_data_set(directory, inputs, names=None):
    Path(directory).mkdir(parents=True)
    for index, value in enumerate(inputs):
        tensor = onnx.numpy_helper.from_array(value, names and names[index])
        onnx.save_tensor(tensor, f"{directory}/input_{index}.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array(f32(99)), f"{directory}/output_0.pb")


@pytest.fixture
def run_model(cli, save_model):
    def run_model(source, inputs, exit_code=0):
        flags = "--input", inputs, "--output", "out", "--outfmt", "NPY"
        return cli("run", save_model(source), *flags, exit_code=exit_code)

    return run_model


def load_outputs():
    return {path.name: np.load(path).tolist() for path in Path("out").glob("*/*")}


@pytest.mark.parametrize("directory", ["test_data_set_0", "renamed"])
def test_expected_outputs_are_not_run(run_model, directory):
    write_test_data_set(directory, [f32(1, 2)])
    run_model(DOUBLE, f"{directory}/")
    assert load_outputs() == {f"{directory}_output_0.npy": [2, 4]}


@pytest.mark.parametrize(("names", "expected"), [(None, 4), ("pq", 4), ("ab", 4), ("ba", -4)])
def test_inputs_match_by_name_or_else_by_index(run_model, names, expected):
    write_test_data_set("test_data_set_0", [f32(5), f32(1)], names)
    run_model(SUB, "test_data_set_0")
    assert load_outputs() == {"test_data_set_0_output_0.npy": [expected]}


def test_input_indices_sort_numerically(run_model):
    names = [f"x{index}" for index in range(12)]
    inputs = ", ".join(f"float[1] {name}" for name in names)
    write_test_data_set("test_data_set_0", [f32(index) for index in range(12)])
    source = f"g ({inputs}) => (float[12] y) {{ y = Concat<axis = 0>({', '.join(names)}) }}"
    run_model(source, "test_data_set_0")
    assert load_outputs() == {"test_data_set_0_output_0.npy": list(range(12))}


@pytest.mark.parametrize("inputs", ["case", "case/test_data_set_0,case/test_data_set_1"])
def test_each_test_data_set_is_one_sample(run_model, inputs):
    for index in range(2):
        write_test_data_set(f"case/test_data_set_{index}", [f32(5), f32(index)])
    Path("case/model.onnx").touch()
    run_model(SUB, inputs)
    assert load_outputs() == {f"test_data_set_{i}_output_0.npy": [5 - i] for i in range(2)}


def test_other_directories_of_pb_files_have_one_sample_per_file(run_model):
    write_test_data_set("in", [f32(1), f32(2)])
    Path("in/output_0.pb").unlink()
    run_model(DOUBLE, "in")
    assert load_outputs() == {"input_0_output_0.npy": [2], "input_1_output_0.npy": [4]}


def test_missing_input_file_is_reported(run_model):
    write_test_data_set("test_data_set_0", [f32(1)])
    stderr = run_model(SUB, "test_data_set_0", exit_code=1).stderr
    assert "1 input_<i>.pb file(s), for 2 input(s): 'a', 'b'" in stderr


def test_corrupt_input_is_reported_and_other_sets_run(run_model):
    for index in range(2):
        write_test_data_set(f"case/test_data_set_{index}", [f32(1)])
    Path("case/test_data_set_0/input_0.pb").write_bytes(b"\xff")
    assert "test_data_set_0/input_0.pb" in run_model(DOUBLE, "case", exit_code=1).stderr
    assert load_outputs() == {"test_data_set_1_output_0.npy": [2]}


def test_bench_reads_a_test_data_set(cli, save_model):
    write_test_data_set("test_data_set_0", [f32(1, 2, 3), f32(4, 5, 6)])
    flags = "--input", "test_data_set_0", "--seconds", 0.01, "--concurrency", 1, "--json"
    report = json.loads(cli("bench", save_model(SUB), *flags).stdout)
    assert (report["shapes"], report["answers_match"]) == ({"a": [3], "b": [3]}, True)
