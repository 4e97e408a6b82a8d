"""The benchmark runs every interface and detects incorrect results. No timing is asserted."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import engine
from tests.benchmarks.checkout import import_engine
from tests.benchmarks.matrix import INTERFACES
from tests.benchmarks.workloads import MODELS, ResultMismatchError

REPOSITORY = Path(__file__).parents[2]


def test_every_interface_measures_both_engines(tmp_path):
    path = tmp_path / "results.json"
    options = "--models tiny_mlp silero_streams --callers 2 --seconds 0.01 --rounds 1 --warm-up 0.1"
    command = [sys.executable, "-m", "tests.benchmarks", *options.split()]
    subprocess.run([*command, "--against", REPOSITORY, "--json", path], cwd=REPOSITORY, check=True)

    cells = json.loads(path.read_text())["cells"]
    assert {cell["cell"]["interface"] for cell in cells} == set(INTERFACES)
    for cell in cells:
        assert cell["ratio"] > 0
        assert cell["is_exact"]
        assert len(cell["runners"]["previous"]["rounds"]) == 1
        assert set(cell["skip_reasons"]) <= {"openvino", "batched", "batched.aio"}


def test_second_checkout_is_imported_separately(tmp_path):
    (tmp_path / "engine").mkdir()
    (tmp_path / "engine" / "__init__.py").write_text("from engine.errors import *; __all__ = []")
    (tmp_path / "engine" / "errors.py").write_text("EngineError = 'second checkout'")
    assert import_engine(tmp_path).EngineError == "second checkout"
    assert sys.modules["engine"] is engine
    assert sys.modules["engine.errors"].EngineError is engine.EngineError
    with pytest.raises(FileNotFoundError, match="has no engine"):
        import_engine(tmp_path / "engine")


@pytest.mark.parametrize("exact", [False, True])
def test_result_of_another_job_is_rejected(exact):
    workload = MODELS["tiny_mlp"].load()
    workload.check_results({0: workload.expected_outputs[0]}, exact=exact)
    with pytest.raises(ResultMismatchError):
        workload.check_results({0: workload.expected_outputs[1]}, exact=exact)


def test_one_ulp_error_fails_only_the_exact_check():
    workload = MODELS["tiny_mlp"].load()
    results = {0: {"y": np.nextafter(workload.expected_outputs[0][0], np.inf)}}
    workload.check_results(results, exact=False)
    with pytest.raises(ResultMismatchError, match="bit for bit"):
        workload.check_results(results, exact=True)
