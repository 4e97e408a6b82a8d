"""Whenever the proof accepts a random graph, batched runs equal solo runs."""

from collections import Counter

import pytest

from tests.analysis.rows.generator import check_seed

SEED_COUNT = 500


@pytest.mark.parametrize("first", range(0, 3 * SEED_COUNT, SEED_COUNT))
def test_accepted_graphs_match_solo_runs(first):
    outcomes = Counter(map(check_seed, range(first, first + SEED_COUNT)))
    assert outcomes["batched"] > SEED_COUNT / 5
    assert outcomes["refused"] > SEED_COUNT / 5
