"""``describe``, ``devices``, ``bench`` and ``demo``, and the command as a process."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import engine
from engine.cli import comparison
from engine.cli.baseline import create_baseline_runner
from tests import zoo
from tests.support import COUNT, ENDLESS, ROOT, TIMEOUT_SECONDS, parse_model, run_python, wait_until

SHORT_BENCH_FLAGS = "--seconds", 0.02, "--concurrency", "1,4"


def start_command(*arguments, **options):
    command = [sys.executable, "-m", "engine", *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=ROOT, text=True, **streams | options)


def test_describe(cli, save_model):
    source = parse_model("g (float[N, 2] x) => (float[N, 2] y) { y = Softmax<axis = 0>(x) }")
    name = source.graph.input[0].name = source.graph.node[0].input[0] = "[/bold]:x:" + "n" * 200
    stdout = cli("describe", save_model(source)).stdout
    assert all(text in stdout for text in (name, "float32 [N, 2]", "Batching: no", "Softmax"))
    document = json.loads(cli("describe", save_model(source), "--json").stdout)
    assert document["inputs"] == [
        {"name": name, "dtype": "float32", "shape": ["N", 2], "containers": [], "nbytes": None}
    ]
    assert document["batching"]["enabled"] is False


@pytest.mark.parametrize("command", ["describe", "bench"])
@pytest.mark.parametrize("path", ["missing.onnx", ".", __file__])
def test_invalid_model_is_reported(cli, command, path):
    assert cli(command, path, exit_code=1).stderr.startswith("Error: ")


def test_devices(cli):
    assert json.loads(cli("devices", "--json").stdout) == engine.devices()
    assert cli("devices").stdout.splitlines()[1].split() == ["0", "cpu"]


@pytest.mark.parametrize("path", [zoo.tiny_mlp, zoo.forest])
def test_bench(cli, path):
    report = json.loads(cli("bench", path(), *SHORT_BENCH_FLAGS, "--dymBatch", 2, "--json").stdout)
    assert report["answers_match"] is True
    assert [row["callers"] for row in report["results"]] == [1, 4]
    for measurement in (row[side] for row in report["results"] for side in ("engine", "to_thread")):
        assert measurement["jobs_per_second"] > 0
        assert measurement["p99_ms"] >= measurement["p50_ms"] > 0


def test_bench_on_a_model_that_needs_real_inputs(cli):
    stderr = cli("bench", zoo.silero(), "--shape", "input:1,1", exit_code=1).stderr
    assert all(text in stderr for text in ("input [1, 1]", "--input"))
    np.savez("frame.npz", input=np.ones((1, 576)), state=np.zeros((2, 1, 128)), sr=16000)
    assert (
        "Answers: match"
        in cli("bench", zoo.silero(), *SHORT_BENCH_FLAGS, "--input", "frame.npz").stdout
    )


@pytest.mark.parametrize(
    ("declared_shape", "flags", "expected"),
    [
        ("batch, sequence", "", [1, 128]),
        ("sequence, batch, 4", "", [128, 1, 4]),
        ("?, ?", "", [1, 128]),
        ("?, ?, ?, ?", "", [1, 3, 224, 224]),
        ("?, ?, ?, 3", "", [1, 224, 224, 3]),
        ("N, num_samples", "", [1, 16000]),
        ("batch, 2, past_length, kv_cache_dim", "", [1, 2, 0, 64]),
        ("batch, sequence", "--dymBatch 2", [2, 128]),
        ("batch, sequence", "--axis sequence=7 --dymBatch 2", [2, 7]),
        ("batch, sequence", "--shape a:3x5", [3, 5]),
    ],
)
def test_bench_chooses_and_reports_shapes(cli, save_model, declared_shape, flags, expected):
    tensor = f"float[{declared_shape}]"
    path = save_model(f"g ({tensor} a, {tensor} b) => ({tensor} y) {{ y = Sub(a, b) }}")
    result = cli("bench", path, "--seconds", 0.001, "--concurrency", 1, *flags.split(), "--json")
    assert (json.loads(result.stdout)["shapes"], result.stderr) == (
        {"a": expected, "b": expected},
        "",
    )


def test_bench_runs_minilm_on_128_tokens(cli):
    stdout = cli("bench", zoo.minilm(), "--seconds", 0.01, "--concurrency", 2).stdout
    assert "Input shapes: input_ids [1, 128], attention_mask [1, 128]" in stdout
    assert "bit for bit" in stdout


def test_bench_warns_if_the_model_rejects_typical_shapes(cli, save_model):
    source = "g (float[N, T] x) => (float[N, 2] y) <float[2] k = {1, 2}> { y = Add(x, k) }"
    result = cli("bench", save_model(source), *SHORT_BENCH_FLAGS)
    assert "Input shapes: x [1, 1]" in result.stdout
    assert all(text in result.stderr for text in ("Warning", "x [1, 128]", "--axis"))


@pytest.mark.parametrize("command", [["describe"], ["bench"], ["run", "--output", "out"]])
@pytest.mark.parametrize(
    ("name", "hint"),
    [("m.PT", "torch.onnx.export"), ("m.tflite", "tf2onnx"), ("m.pkl", "skl2onnx")],
)
def test_unsupported_model_gets_a_conversion_hint(cli, tmp_path, command, name, hint):
    assert hint not in cli(*command, name, exit_code=1).stderr
    (tmp_path / name).write_bytes(b"PK\3\4 another format")
    assert hint in cli(*command, name, exit_code=1).stderr


def test_version_is_that_of_the_installed_distribution(cli, tmp_path, monkeypatch):
    (tmp_path / "onnx_engine-1.2.3.dist-info").mkdir()
    (tmp_path / "onnx_engine-1.2.3.dist-info/METADATA").write_text(
        "Name: onnx-engine\nVersion: 1.2.3\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert cli("--version").stdout == "onnx-engine 1.2.3\n"


def test_bench_on_a_random_model(cli, save_model):
    path = save_model("g (float[4] x) => (float[4] y) { y = RandomNormalLike(x) }")
    assert "not checked" in cli("bench", path, *SHORT_BENCH_FLAGS).stdout


@pytest.mark.parametrize("flags", ["--seconds nan", "--seconds 0", "--concurrency 0"])
def test_bench_rejects_invalid_flags(cli, flags):
    assert flags.split()[0] in cli("bench", "m.onnx", *flags.split(), exit_code=2).stderr


def test_demo(cli):
    stdout = cli("demo", "--seconds", 0.05).stdout
    assert all(text in stdout for text in ("jobs/s", "asyncio.to_thread", "Answers: match"))


@pytest.mark.parametrize("command", ["demo", "bench"])
def test_one_ulp_difference_fails_verification(cli, monkeypatch, command):
    def create_perturbed_runner(model, thread_count):
        run_model = create_baseline_runner(model, thread_count)
        return lambda feed: [np.nextafter(run_model(feed)[0], np.float32(np.inf))]

    monkeypatch.setattr(comparison, "create_baseline_runner", create_perturbed_runner)
    arguments = [zoo.tiny_mlp()] if command == "bench" else []
    assert "DIFFER" in cli(command, *arguments, "--seconds", 0.01, exit_code=1).stdout


def test_help_imports_no_large_library():
    process = run_python("""
        import sys
        from engine.cli import commands
        for name in commands.commands:
            commands([name, "--help"], standalone_mode=False)
        commands(["--help"], standalone_mode=False)
        assert not {"numpy", "onnx", "onnxruntime", "rich", "asyncio"} & set(sys.modules)
    """)
    assert (process.returncode, process.stderr) == (0, "")
    assert "--dymBatch" in process.stdout


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupt_leaves_no_partial_output(tmp_path, save_model, signal_number):
    """The last job never finishes, so the signal always arrives before exit."""
    (tmp_path / "in").mkdir()
    for i in range(2000):
        np.array(ENDLESS if i == 1999 else 3).tofile(tmp_path / "in" / f"{i:04}.bin")
    flags = "--model", save_model(COUNT), "--input", tmp_path / "in", "--output", tmp_path / "out"
    with start_command(
        "run", *flags, preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL)
    ) as process:
        try:
            wait_until(lambda: any(tmp_path.glob("out/*/0100*")))
            process.send_signal(signal_number)
            assert process.communicate(timeout=TIMEOUT_SECONDS)[1] == "Interrupted\n"
        finally:
            process.kill()
    assert process.returncode == 130
    assert {path.read_bytes() for path in tmp_path.glob("out/*/*")} == {np.float32(3).tobytes()}


def test_progress_bar_goes_to_stderr_and_json_to_stdout(tmp_path):
    master_fd, slave_fd = os.openpty()
    flags = "--model", zoo.tiny_mlp(), "--output", tmp_path, "--loop", 50, "--json"
    with start_command(
        "run", *flags, stderr=slave_fd, env=os.environ | {"TERM": "xterm"}
    ) as process:
        os.close(slave_fd)
        terminal_output = b""
        with contextlib.suppress(OSError), open(master_fd, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                terminal_output += data
        assert json.load(process.stdout)["runs"] == 50
    assert b"50/50" in terminal_output
