"""A published stateful model, with its state on the device, against plain onnxruntime."""

import numpy as np
from numpy.testing import assert_allclose

import engine
from tests import zoo
from tests.devices.support import count_batched_jobs, run_together
from tests.support import make_reference_runner


def test_silero_streams_match_plain_runs(session, device):
    initial, rate = np.zeros((2, 1, 128), np.float32), np.array(16_000)
    variables = {"state": engine.Variable("stateN", initial)}
    session.add_graph("vad", zoo.silero(), device=device, variables=variables)
    run_reference, frames = make_reference_runner(zoo.silero()), zoo.silero_frames()
    streams, states = [session.open_stream() for _ in range(16)], [initial] * 16
    for step in range(30):
        indices = (step + 3 * np.arange(16)) % len(frames)
        feeds = [{"input": frames[index].reshape(1, -1), "sr": rate} for index in indices]
        for index, job in enumerate(run_together(session, "vad", streams, feeds)):
            expected = run_reference({**feeds[index], "state": states[index]})
            states[index] = expected["stateN"]
            assert_allclose(job.result()["output"], expected["output"], atol=1e-4)
    for stream, expected in zip(streams, states, strict=True):
        assert_allclose(stream.get_variable("state"), expected, rtol=1e-3, atol=1e-3)
    assert count_batched_jobs(session, "vad")
