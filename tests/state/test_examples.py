"""The examples and scripts about state, and a daemon that is killed, each in its own process."""

import re
import signal
import subprocess
import sys

import numpy as np
import pytest
from scipy.io import wavfile

import engine
from tests import zoo
from tests.support import ROOT, make_reference_runner, run_python


def run_script(*arguments):
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.mark.parametrize(("sample_rate", "channel_count"), [(16_000, 1), (48_000, 2)])
def test_streaming_vad_finds_the_speech(tmp_path, sample_rate, channel_count):
    wav_path, speech = tmp_path / "speech.wav", zoo.speech()[16_000:-16_000]
    pcm = (speech * 2**15).astype(np.int16).repeat(sample_rate // 16_000)
    wavfile.write(wav_path, sample_rate, np.column_stack([pcm] * channel_count))
    output = run_script("docs/examples/streaming_vad.py", zoo.silero(), wav_path, "--calls", 6)
    spans = np.array(re.findall(r"from (\S+) s to (\S+) s", output), float)
    np.testing.assert_allclose(spans[:, 0], [1, 2, 3, 1, 2, 3], atol=0.25)
    np.testing.assert_allclose(spans[:, 1] - spans[:, 0], len(speech) / 16_000, atol=0.6)


def test_streaming_vad_reports_no_speech_in_silence(tmp_path):
    wavfile.write(wav_path := tmp_path / "silence.wav", 16_000, np.zeros(16_000, np.int16))
    output = run_script("docs/examples/streaming_vad.py", zoo.silero(), wav_path, "--calls", 1)
    assert output == "call 0: no speech\n"


def test_online_sgd_resumes_to_identical_weights(tmp_path):
    def run_training(directory, steps):
        return run_script("docs/examples/online_sgd.py", tmp_path / directory, "--steps", steps)

    uninterrupted, _, resumed = (
        run_training("a", 600),
        run_training("b", 250),
        run_training("b", 600),
    )
    assert "starting at step 250" in resumed
    assert resumed.splitlines()[-1] == uninterrupted.splitlines()[-1]
    weights = engine.read_checkpoint(max((tmp_path / "b").iterdir())).variables["w"]
    np.testing.assert_allclose(weights, [2, -3, 0.5], atol=0.02)


def test_short_soak_finds_no_fault():
    assert "faults: none" in run_script(
        "-m", "tests.benchmarks.soak", "--jobs", 20_000, "--reloads", 4
    )


DAEMON_SCRIPT = """
    import os, pathlib, signal, sys
    import numpy as np
    import engine

    model, directory = sys.argv[1], pathlib.Path(sys.argv[2])
    frames, checkpoint = np.load(directory / "frames.npy"), directory / "checkpoint"
    with engine.Session() as session:
        state = engine.Variable("stateN", np.zeros((2, 1, 128), np.float32))
        session.add_graph("vad", model, variables={"state": state})
        if checkpoint.exists():
            restored = session.restore_state(checkpoint)
            calls, start = restored.streams, restored.metadata["next"]
        else:
            calls, start = {str(call): session.open_stream() for call in range(1000)}, 0
        results = []
        for step in range(start, 10):
            feeds = ({"input": frames[call % 331 + step], "sr": 16000} for call in range(1000))
            results.append([calls[str(i)].run_graph_async("vad", f) for i, f in enumerate(feeds)])
            if step == 4:  # with steps pending before it, and after it
                saved = session.save_state_async(checkpoint, streams=calls, metadata={"next": 5})
            if step == 7 and not start:
                saved.result()
                os.kill(os.getpid(), signal.SIGKILL)
        np.save(directory / "out.npy", [[job.result()["output"] for job in row] for row in results])
        print(max(session.stats()["graphs"]["vad"]["batch_sizes"]))
"""


def test_thousand_streams_are_killed_and_resume_from_one_checkpoint(tmp_path):
    frames = zoo.silero_frames()
    np.save(tmp_path / "frames.npy", frames)
    killed = run_python(DAEMON_SCRIPT, zoo.silero(), tmp_path)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    resumed = run_python(DAEMON_SCRIPT, zoo.silero(), tmp_path)
    assert resumed.returncode == 0, resumed.stderr
    assert int(resumed.stdout) > 1

    run_reference = make_reference_runner(zoo.silero())
    state, expected = np.zeros((2, 1000, 128), np.float32), []
    for step in range(10):
        audio = frames[np.arange(1000) % 331 + step, 0]
        output, state = run_reference(
            {"input": audio, "state": state, "sr": np.array(16000)}
        ).values()
        expected.append(output[:, None])
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected[5:], atol=1e-4)
