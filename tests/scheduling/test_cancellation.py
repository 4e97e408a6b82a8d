"""Cancelling a job that is queued, running alone, or in a batch."""

import random
import threading
from collections import Counter

import numpy as np
import pytest

import engine
from tests.scheduling.helpers import get_graph_stats, get_scalar, submit_double, submit_endless
from tests.support import RUNNING_SUM, TIMEOUT_SECONDS, Pause, f32, occupy_workers, wait_until


def test_a_queued_job_never_runs(session):
    with Pause(session, "double") as pause:
        pause.resume.set()
        with occupy_workers(session):
            first, second, third = (submit_double(session, value) for value in (1, 2, 3))
            assert second.cancel()
        assert (get_scalar(first), get_scalar(third)) == (2, 6)
    assert all(2 not in feed["x"] for feed in pause.feeds)
    with pytest.raises(engine.JobCancelledError, match="double"):
        second.result()
    assert get_scalar(submit_double(session, 4)) == 8


def test_a_job_is_dropped_from_its_running_batch(session):
    with Pause(session, "double") as pause:
        with occupy_workers(session):
            jobs = [submit_double(session, value) for value in (1, 2, 3)]
        assert pause.reached.wait(TIMEOUT_SECONDS)
        assert 2 in pause.feeds[0]["x"]
        assert jobs[1].cancel()
    assert (get_scalar(jobs[0]), jobs[1].cancelled(), get_scalar(jobs[2])) == (2, True, 6)
    assert get_scalar(submit_double(session, 4)) == 8


def test_a_job_running_alone_is_terminated(session):
    job = submit_endless(session)
    wait_until(lambda: get_graph_stats(session, "count")["running"])
    assert job.cancel()
    assert get_scalar(session.run_graph_async("count", {"n": 3})) == 3


def test_a_finished_job_keeps_its_result(session):
    job = submit_double(session)
    assert get_scalar(job) == 2
    assert not job.cancel()
    assert not job.cancelled()


@pytest.mark.parametrize("seed", range(5))
def test_any_subset_of_queued_jobs_can_be_cancelled(session, seed):
    rng = random.Random(seed)
    with occupy_workers(session):
        jobs = [submit_double(session, i, priority=rng.randrange(3)) for i in range(200)]
        cancelled_indices = set(rng.sample(range(200), rng.choice([1, 100, 199, 200])))
        assert all(
            jobs[i].cancel() for i in rng.sample(sorted(cancelled_indices), len(cancelled_indices))
        )
    assert all(get_scalar(job) == 2 * i for i, job in enumerate(jobs) if i not in cancelled_indices)
    assert get_scalar(submit_double(session)) == 2


def test_cancel_deadline_and_commit_race_at_one_point(make_loaded_session):
    session = make_loaded_session(workers=2)
    total = engine.Variable(update="next", initial=np.zeros(1, np.float32))
    session.add_graph("sum", RUNNING_SUM, variables={"total": total})
    callback_jobs, jobs = [], []

    def run_client(seed):
        rng = random.Random(seed)
        for _ in range(500):
            timeout = rng.choice([None, rng.random() / 1000])
            job = session.run_graph_async(
                "sum", {"x": f32(1)}, callback_jobs.append, timeout=timeout
            )
            if rng.random() < 0.3:
                threading.Event().wait(rng.random() / 5000)
            jobs.append((job, rng.random() < 0.5 and job.cancel()))

    threads = [threading.Thread(target=run_client, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    session.flush()
    assert Counter(callback_jobs) == Counter(job for job, _ in jobs)
    assert all(job.cancelled() == cancelled for job, cancelled in jobs)
    succeeded = sum(job.exception() is None for job, _ in jobs)
    assert (
        session.get_variable("total") == succeeded == get_graph_stats(session, "sum")["succeeded"]
    )
    assert (session.stats()["pending_jobs"], session.stats()["pending_bytes"]) == (0, 0)
