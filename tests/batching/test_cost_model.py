"""The latency table, with an injected clock."""

import math

import pytest

from engine.batching.cost_model import SAMPLES_PER_ROUND, CostModel, get_bucket

ROW = "batched", 1


def record_round(costs, size, seconds, now=0):
    for _ in range(SAMPLES_PER_ROUND):
        costs.record_run(ROW, size, seconds, now)


def test_bucket_covers_sizes_up_to_a_power_of_two():
    assert list(map(get_bucket, [1, 2, 3, 4, 5, 1024, 1025])) == [0, 1, 2, 2, 3, 10, 11]


def test_row_without_samples_has_no_estimate():
    record_round(costs := CostModel(), 1024, 1)
    assert costs.estimate_seconds(("batched", 2), 1024) == math.inf
    assert costs.get_rate(ROW, 9) == math.inf


def test_estimate_scales_up_from_the_nearest_cell_and_errs_on_the_long_side_below_it():
    record_round(costs := CostModel(), 1024, 1)
    assert [costs.estimate_seconds(ROW, size) for size in (4096, 768, 1)] == [4, 0.75, 0.5]


@pytest.mark.parametrize("samples", [[9, 1, 2], [1, 9, 2], [2, 1, 9]])
def test_round_keeps_its_minimum(samples):
    costs = CostModel()
    for seconds in samples:
        costs.record_run(ROW, 1024, seconds, 0)
    assert costs.estimate_seconds(ROW, 1024) == 1


def test_estimate_rises_only_after_a_whole_round():
    record_round(costs := CostModel(), 1024, 1)
    estimates = []
    for _ in range(SAMPLES_PER_ROUND):
        costs.record_run(ROW, 1024, 5, 0)
        estimates.append(costs.estimate_seconds(ROW, 1024))
    assert estimates == [1] * (SAMPLES_PER_ROUND - 1) + [5]


def test_cell_needs_samples_until_its_round_ends_and_expires_later_if_it_is_costly():
    costs = CostModel()
    costs.record_run(ROW, 1, 1, now=100)
    assert costs.get_expiry_time(ROW, 0) == costs.get_expiry_time(ROW, 1) == -math.inf
    record_round(costs, 4, 1e-6, now=100)
    record_round(costs, 8, 1, now=100)
    assert 100 < costs.get_expiry_time(ROW, 2) <= 101
    assert 200 < costs.get_expiry_time(ROW, 3) < math.inf
