"""The batch policy converges on the cheapest parameters. No threads, and a simulated clock."""

import itertools
import math
import random

import pytest

from engine.batching.policy import MAX_BATCH_BYTES, JobProfile
from tests.batching.simulation import JOB_BYTES, Run, Simulation

UNBATCHABLE_JOB = JobProfile(JOB_BYTES)
LARGE_JOB = JobProfile(8192 * JOB_BYTES, 8192, may_slice=True)


def make_linear_cost(fixed_seconds, job_seconds, speedup=1):
    return lambda run: (
        (fixed_seconds + run.job_count * job_seconds) / (speedup if run.thread_count > 1 else 1)
    )


def make_penalized_cost(job_seconds):
    """A job takes 1.5 times as long in any batch."""
    return lambda run: job_seconds * run.job_count * (1.5 if run.job_count > 1 else 1)


def make_cache_bound_cost(job_seconds, best_count):
    return lambda run: job_seconds * (8 + run.job_count) * (5 if run.job_count > best_count else 1)


def add_outlier(get_seconds, outlier_run):
    """The first sample of ``outlier_run`` takes 20 times as long."""
    factors = itertools.chain([20], itertools.repeat(1))
    return lambda run: get_seconds(run) * (next(factors) if run == outlier_run else 1)


def create_threaded_simulation(get_seconds, job=UNBATCHABLE_JOB):
    simulation = Simulation(get_seconds, job, worker_count=4)
    simulation.policy.set_max_thread_count(4)
    return simulation


# Batch size


@pytest.mark.parametrize("noise", [0, 0.3])
def test_cheap_jobs_run_in_one_batch(noise):
    rng, get_seconds = random.Random(0), make_linear_cost(1e-5, 2e-7)
    simulation = Simulation(lambda run: get_seconds(run) * (1 + noise * rng.random()))
    assert simulation.find_dominant_run(256) == Run(256)


@pytest.mark.parametrize("job_seconds", [1e-5, 1e-4, 1e-3])
@pytest.mark.parametrize("best_count", [4, 16, 32])
def test_cheapest_batch_size_is_found(job_seconds, best_count):
    simulation = Simulation(make_cache_bound_cost(job_seconds, best_count))
    assert simulation.find_dominant_run(1000) == Run(best_count)


def test_loss_on_pairs_does_not_hide_a_gain_on_large_batches():
    simulation = Simulation(lambda run: 1e-5 if run.job_count == 1 else 1e-4)
    assert simulation.find_dominant_run(256) == Run(256)


@pytest.mark.parametrize("job_seconds", [2e-5, 3e-4, 5e-3, 0.2])
@pytest.mark.parametrize("max_batch_rows", [4, math.inf])
@pytest.mark.parametrize("free_slot_count", [1, 4])
def test_batching_stops_where_slower_and_resumes_where_faster(
    job_seconds, max_batch_rows, free_slot_count
):
    job = JobProfile(JOB_BYTES, 1, max_batch_rows)
    simulation = Simulation(make_penalized_cost(job_seconds), job, free_slot_count)
    assert simulation.find_dominant_run(64, free_slot_count=free_slot_count) == Run(1)
    simulation.get_seconds = make_linear_cost(0.9 * job_seconds, 0.1 * job_seconds)
    simulation.now += 1000 * job_seconds + 1
    runs = [simulation.execute_batch(64, free_slot_count=free_slot_count)[0] for _ in range(200)]
    assert sum(run.job_count > 1 for run in runs) > 180


def test_policy_reports_whether_batching_is_faster():
    simulation = Simulation(make_penalized_cost(1e-3))
    simulation.find_dominant_run(64)
    assert not simulation.policy.is_batching_faster
    simulation.get_seconds = make_linear_cost(9e-4, 1e-4)
    simulation.now += 60
    simulation.find_dominant_run(64)
    assert simulation.policy.is_batching_faster


@pytest.mark.parametrize(
    ("job", "max_count"),
    [
        (JobProfile(JOB_BYTES, 1, 5), 5),
        (JobProfile(3 * JOB_BYTES, 3, 20), 6),
        (JobProfile(3 * JOB_BYTES, 3, 5), 1),
        (JobProfile(MAX_BATCH_BYTES // 3, 1), 3),
        (JobProfile(MAX_BATCH_BYTES + 1, 1), 1),
        (UNBATCHABLE_JOB, 1),
    ],
)
def test_batch_is_within_max_rows_and_bytes(job, max_count):
    simulation = Simulation(make_linear_cost(1e-3, 1e-6), job)
    assert max(simulation.execute_batch(1000)[0].job_count for _ in range(100)) == max_count


@pytest.mark.parametrize(("fixed_seconds", "max_seconds"), [(0.005, 0.1), (0.5, 3)])
def test_batch_duration_is_bounded(fixed_seconds, max_seconds):
    get_seconds = make_linear_cost(fixed_seconds, fixed_seconds / 5)
    simulation = Simulation(get_seconds)
    durations = [get_seconds(simulation.execute_batch(10_000)[0]) for _ in range(300)]
    assert get_seconds(Run(4)) <= max(durations) <= max_seconds


@pytest.mark.parametrize("job_count", [1, 2, 4, 8, 16, 32])
def test_batch_size_recovers_from_an_outlier(job_count):
    simulation = Simulation(add_outlier(make_cache_bound_cost(1e-3, 16), Run(job_count)))
    assert simulation.find_dominant_run(1000) == Run(16)


@pytest.mark.parametrize("job_seconds", [2e-5, 3e-4, 5e-3])
def test_cold_solo_run_does_not_keep_slower_batching(job_seconds):
    simulation = Simulation(add_outlier(make_penalized_cost(job_seconds), Run(1)))
    simulation.execute_batch(1)
    assert simulation.find_dominant_run(256) == Run(1)


# Workers


@pytest.mark.parametrize("free_slot_count", [1, 2, 4])
def test_queue_is_shared_among_free_workers(free_slot_count):
    simulation = Simulation(make_linear_cost(2e-3, 1e-3), worker_count=4)
    run = simulation.find_dominant_run(16, free_slot_count=free_slot_count)
    assert run == Run(16 // free_slot_count)


def test_queue_is_shared_by_slots_with_explicit_threads():
    simulation = Simulation(make_linear_cost(2e-3, 1e-3), worker_count=4, base_thread_count=2)
    assert simulation.find_dominant_run(16, free_slot_count=4) == Run(8, 2)


@pytest.mark.parametrize(("job_seconds", "may_overlap_runs"), [(1e-6, True), (1e-3, False)])
def test_queue_is_not_shared_if_cheap_or_on_a_device(job_seconds, may_overlap_runs):
    get_seconds = make_linear_cost(5 * job_seconds, job_seconds)
    simulation = Simulation(get_seconds, worker_count=4, may_overlap_runs=may_overlap_runs)
    assert simulation.find_dominant_run(16, free_slot_count=4) == Run(16)


@pytest.mark.parametrize(
    ("seconds", "is_predictable", "expected_count"),
    [(5e-6, True, 8), (1e-4, True, 4), (1e-2, True, 1), (5e-6, False, 1)],
)
def test_worker_takes_several_unbatched_jobs_only_if_they_are_short(
    seconds, is_predictable, expected_count
):
    simulation = Simulation(
        lambda _: seconds, UNBATCHABLE_JOB, 2, has_shape_determined_cost=is_predictable
    )
    assert len(simulation.execute_batch(8, free_slot_count=2)) == 1
    assert len(simulation.execute_batch(8, free_slot_count=2)) == expected_count


# Threads


@pytest.mark.parametrize("seconds", [5e-4, 0.05])
@pytest.mark.parametrize(("speedup", "thread_count"), [(3, 4), (1, 1), (0.7, 1)])
@pytest.mark.parametrize("outlier_run", [None, Run(1, 1), Run(1, 4)])
def test_threads_are_used_only_where_faster(seconds, speedup, thread_count, outlier_run):
    get_seconds = add_outlier(make_linear_cost(0, seconds, speedup), outlier_run)
    simulation = create_threaded_simulation(get_seconds)
    assert simulation.find_dominant_run(free_slot_count=4) == Run(1, thread_count)


@pytest.mark.parametrize("seconds", [5e-4, 0.05])
def test_thread_count_follows_a_change_in_speedup(seconds):
    simulation = create_threaded_simulation(None)
    for speedup, thread_count in (0.7, 1), (3, 4), (0.7, 1):
        simulation.get_seconds = make_linear_cost(0, seconds, speedup)
        simulation.now += 1
        assert simulation.find_dominant_run(free_slot_count=4) == Run(1, thread_count)


@pytest.mark.parametrize(("queued_count", "free_slot_count"), [(1, 3), (1, 1), (8, 4)])
def test_threads_need_every_slot_and_no_other_job(queued_count, free_slot_count):
    simulation = create_threaded_simulation(make_linear_cost(0, 0.01, speedup=3))
    assert simulation.find_dominant_run(free_slot_count=4) == Run(1, 4)
    assert simulation.plan_batch(queued_count, free_slot_count=free_slot_count).thread_count == 1


@pytest.mark.parametrize(("speedup", "expected"), [(3.9, Run(16, 4)), (1.2, Run(4))])
def test_one_threaded_batch_competes_with_a_batch_per_worker(speedup, expected):
    get_seconds = make_linear_cost(8e-3, 1e-3, speedup)
    simulation = create_threaded_simulation(get_seconds, JobProfile(JOB_BYTES, 1))
    assert simulation.find_dominant_run(16, free_slot_count=4) == expected


@pytest.mark.parametrize(("seconds", "expected"), [(1e-5, False), (1e-3, True), (1, True)])
def test_threaded_session_is_requested_only_for_long_runs(seconds, expected):
    simulation = Simulation(lambda _: seconds, UNBATCHABLE_JOB, worker_count=4)
    assert simulation.find_dominant_run(free_slot_count=4) == Run(1)
    assert simulation.policy.wants_more_threads == expected


# Slices


@pytest.mark.parametrize("outlier_run", [None, Run(1), Run(1, 2, 256)])
def test_fastest_slice_size_is_found(outlier_run):
    seconds = {0: 0.1, 4096: 0.08, 1024: 0.07, 256: 0.06, 64: 0.09}
    get_seconds = add_outlier(lambda run: seconds[run.slice_rows], outlier_run)
    simulation = Simulation(get_seconds, LARGE_JOB, worker_count=2)
    assert simulation.find_dominant_run(free_slot_count=2) == Run(1, 2, 256)


@pytest.mark.parametrize("ratio", [0.99, 2])
@pytest.mark.parametrize("outlier_run", [None, Run(1)])
def test_slices_need_a_clear_gain(ratio, outlier_run):
    get_seconds = add_outlier(lambda run: 0.1 * (ratio if run.slice_rows else 1), outlier_run)
    simulation = Simulation(get_seconds, LARGE_JOB, worker_count=2)
    assert simulation.find_dominant_run(free_slot_count=2) == Run(1)


@pytest.mark.parametrize(("job", "seconds"), [(LARGE_JOB, 1e-3), (JobProfile(2**20, 8192), 1)])
def test_short_or_unsliceable_job_runs_whole(job, seconds):
    simulation = Simulation(lambda _: seconds, job, worker_count=2)
    assert {simulation.execute_batch(free_slot_count=2)[0] for _ in range(100)} == {Run(1)}


# Queue delay


def get_queue_delay(get_seconds, queued_count, expected_count, job=None):
    simulation = Simulation(get_seconds, job or JobProfile(JOB_BYTES, 1))
    for count in [1, 2, 4, 8] * 20:
        simulation.execute_batch(count)
    plan = simulation.plan_batch(queued_count, expected_count=expected_count)
    return max(0, plan.not_before - simulation.now)


@pytest.mark.parametrize("fixed_seconds", [2e-3, 0.1])
@pytest.mark.parametrize("queued_count", [1, 4])
def test_queue_delay_is_shorter_than_the_time_that_it_saves(fixed_seconds, queued_count):
    delay = get_queue_delay(make_linear_cost(fixed_seconds, fixed_seconds / 20), queued_count, 8)
    assert 0 < delay < min(fixed_seconds, 0.011)


@pytest.mark.parametrize(
    ("get_seconds", "queued_count", "expected_count", "job"),
    [
        (make_linear_cost(0, 1e-3), 2, 8, None),
        (make_penalized_cost(1e-3), 1, 8, None),
        (make_linear_cost(1e-5, 1e-7), 2, 8, None),
        (make_linear_cost(0.01, 1e-4), 8, 8, None),
        (make_linear_cost(0.01, 1e-4), 1, 1, None),
        (make_linear_cost(0.01, 1e-4), 4, 5, JobProfile(JOB_BYTES, 1, 4)),
        (make_linear_cost(0.01, 1e-4), 1, 8, UNBATCHABLE_JOB),
    ],
    ids=["no fixed cost", "slower", "cheap", "complete", "lone", "at max rows", "unbatchable"],
)
def test_no_queue_delay_without_a_saving(get_seconds, queued_count, expected_count, job):
    assert get_queue_delay(get_seconds, queued_count, expected_count, job) == 0


@pytest.mark.parametrize(
    ("joint_seconds", "submit_delay", "should_wait"),
    [(0.02, 0.001, True), (0.035, 0.001, False), (0.02, 0.5, False)],
    ids=["faster jointly", "no faster", "a new caller"],
)
def test_returning_callers_wait_to_join_a_running_batch(joint_seconds, submit_delay, should_wait):
    simulation = Simulation(None, worker_count=2)
    simulation.policy.set_max_thread_count(2)
    cells = [("sequential", 1, 1, 0.03), ("batched", 1, 2, 0.032), ("batched", 2, 4, joint_seconds)]
    for mode, thread_count, job_count, seconds in cells * 3:
        simulation.costs.record_run((mode, thread_count), job_count * JOB_BYTES, seconds, 0)
    plan = simulation.plan_batch(
        2, running_count=2, expected_count=2, running_start_time=0, head_submit_time=submit_delay
    )
    assert plan.not_before == (pytest.approx(0.064) if should_wait else -math.inf)
