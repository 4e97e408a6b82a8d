"""The package as a user gets it."""

import os
import subprocess
import sys
import zipfile

from tests.support import ROOT, run_python


def test_wheel_contains_the_package_and_runs_outside_the_repository(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info" not in name}
        wheel.extractall(tmp_path / "site")
    sources = {path.relative_to(ROOT).as_posix() for path in (ROOT / "engine").rglob("*.py")}
    assert packed == sources | {"engine/py.typed"}

    process = subprocess.run(
        [sys.executable, "-m", "engine", "demo"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert "to_thread" in process.stdout


def test_import_is_lazy_and_disables_telemetry():
    environment = {k: v for k, v in os.environ.items() if k != "ORT_DISABLE_TELEMETRY"}
    process = run_python(
        """
        import os, sys, engine
        imported = {"numpy", "onnx", "onnxruntime", "structlog", "anyio", "ray"} & set(sys.modules)
        print(sorted(imported), os.environ["ORT_DISABLE_TELEMETRY"])
        """,
        env=environment,
    )
    assert process.stdout == "[] 1\n", process.stderr
