"""One graph's latency table. Any thread may use it; a race between workers only loses a sample.

Sizes are in bytes of input, so that one table serves every length and row count. A cell covers the
sizes up to a power of two, for one way of running. Each is measured in rounds, of which the least
sample counts, since noise only adds time. A round expires, so no cell keeps an unlucky figure.
"""

import math
from dataclasses import dataclass

SAMPLES_PER_ROUND = 3
_MIN_ROUND_LIFETIME_SECONDS = 0.5
_RUNS_PER_ROUND_LIFETIME = 200
"""So that measuring a cell that loses takes a small share of the time."""

type Row = tuple[str, int]
"""A way of running: a ``BatchPlan``'s mode and its thread count."""


def get_bucket(size: int) -> int:
    return (size - 1).bit_length()


@dataclass(slots=True)
class _Cell:
    rate: float
    """Seconds per byte."""
    round_rate: float = math.inf
    sample_count: int = 0
    round_end_time: float = -math.inf


class CostModel:
    def __init__(self) -> None:
        self._rows: dict[Row, dict[int, _Cell]] = {}
        self.version = 0
        """Changes whenever an estimate does."""

    def record_run(self, row: Row, size: int, seconds: float, now: float) -> None:
        rate = seconds / size
        cell = self._rows.setdefault(row, {}).setdefault(get_bucket(size), _Cell(rate))
        cell.round_rate = min(cell.round_rate, rate)
        cell.rate = min(cell.rate, rate)
        cell.sample_count += 1
        if cell.sample_count >= SAMPLES_PER_ROUND:
            cell.rate, cell.round_end_time = cell.round_rate, now
            cell.round_rate, cell.sample_count = math.inf, 0
        self.version += 1

    def get_rate(self, row: Row, bucket: int) -> float:
        """Seconds per byte, or ``inf`` if the cell has no sample."""
        cell = self._rows.get(row, {}).get(bucket)
        return math.inf if cell is None else cell.rate

    def estimate_seconds(self, row: Row, size: int) -> float:
        """From the nearest cell, erring on the long side. ``inf`` if the row has no sample."""
        cells, bucket = self._rows.get(row), get_bucket(size)
        if not cells:
            return math.inf
        if bucket not in cells:
            bucket = min(list(cells), key=lambda other: abs(other - bucket))
            size = max(size, 1 << bucket >> 1)
        return cells[bucket].rate * size

    def get_expiry_time(self, row: Row, bucket: int, run_seconds: float = 0) -> float:
        """From when the cell needs samples. One sample costs ``run_seconds``, or else its own."""
        cell = self._rows.get(row, {}).get(bucket)
        if cell is None:
            return -math.inf
        lifetime = _RUNS_PER_ROUND_LIFETIME * (run_seconds or cell.rate * (1 << bucket))
        return cell.round_end_time + max(_MIN_ROUND_LIFETIME_SECONDS, lifetime)
