"""Queues jobs so that they are batched, and compares the results with plain onnxruntime's."""

import numpy as np

from tests.support import TIMEOUT_SECONDS, make_reference_runner, occupy_workers


def submit_queued(session, feeds, name="g"):
    """Jobs that were all queued at the same time."""
    with occupy_workers(session):
        return [session.run_graph_async(name, feed) for feed in feeds]


def run_queued(session, feeds, name="g"):
    return [job.result(TIMEOUT_SECONDS) for job in submit_queued(session, feeds, name)]


def get_batch_sizes(session, name="g"):
    return session.stats()["graphs"][name]["batch_sizes"]


def count_batched_runs(session, name="g"):
    return sum(count for size, count in get_batch_sizes(session, name).items() if size > 1)


def assert_results_match(result, expected_result, tolerance=0):
    assert result.keys() == expected_result.keys()
    for name, expected in expected_result.items():
        actual = result[name]
        if isinstance(expected, list):
            assert [list(row) for row in actual] == [list(row) for row in expected]
            actual, expected = (np.array([[*r.values()] for r in v]) for v in (actual, expected))
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(actual, expected, strict=True)


def assert_solo_results(session, source, feeds, tolerance=0, rounds=1):
    """Verified jobs get their solo results, so it takes more ``rounds`` to see batched ones."""
    expected_results = list(map(make_reference_runner(source), feeds))
    for _ in range(rounds):
        for result, expected in zip(run_queued(session, feeds), expected_results, strict=True):
            assert_results_match(result, expected, tolerance)


def assert_batches(session, source, feeds, tolerance=0):
    """The jobs are batched, and get their solo results after the initial verification too."""
    assert_solo_results(session, source, feeds, tolerance, rounds=2 + 32 // len(feeds))
    assert count_batched_runs(session)
    assert session.describe("g").batching.enabled
