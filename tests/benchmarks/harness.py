"""The procedure for one model: tune the baselines, then interleave the fastest with the engine."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from statistics import median
from types import ModuleType

import numpy as np

from tests.benchmarks.baselines import BASELINES
from tests.benchmarks.drivers import Scenario
from tests.benchmarks.matrix import INTERFACES, OPEN_LOOP, Cell
from tests.benchmarks.measurement import Measurement, Metrics, wait_until_idle
from tests.benchmarks.runner import EngineRunner
from tests.benchmarks.upper_bound import UpperBound, find_upper_bound
from tests.benchmarks.workloads import MODELS

ENGINE = "engine"
PREVIOUS = "previous"  # The engine of `--against`.

_TRIAL_FRACTION = 0.25  # A trial's duration, as a fraction of `round_seconds`.
# A baseline is measured in the rounds if its trial reaches this fraction of the best throughput.
_MIN_RELATIVE_THROUGHPUT = 0.75
_MAX_BASELINE_COUNT = 2


@dataclass(frozen=True)
class Config:
    round_seconds: float
    round_count: int
    warm_up_seconds: float
    measures_upper_bound: bool


@dataclass
class RunnerResult:
    """One runner in one cell. A baseline that was not selected has a trial and no rounds."""

    settings: dict
    trial: Metrics
    rounds: list[Metrics] = field(default_factory=list)
    p99_ms: float = 0.0  # Over the jobs of all rounds, as one round may have only a few dozen.

    @property
    def metrics(self) -> Metrics:
        if not self.rounds:
            return self.trial
        return replace(Metrics.compute_median(self.rounds), p99_ms=self.p99_ms)


@dataclass
class CellResult:
    cell: Cell
    runners: dict[str, RunnerResult]
    skip_reasons: dict[str, str]  # By the name of each baseline that cannot run this model.
    upper_bound: UpperBound | None
    is_batching_enabled: bool
    is_exact: bool  # The engine's results were compared bit for bit.
    arrivals_per_second: float | None

    @property
    def best_baseline(self) -> str:
        names = [
            name for name, runner in self.runners.items() if name in BASELINES and runner.rounds
        ]
        return max(names, key=lambda name: self.runners[name].metrics.jobs_per_second)

    @property
    def ratio(self) -> float:
        return self.compute_ratio(ENGINE, self.best_baseline)

    def compute_ratio(self, name: str, reference_name: str) -> float:
        """Return the speedup of `name` over `reference_name`: in p99 for an open loop."""
        runner, reference = self.runners[name], self.runners[reference_name]
        if self.cell.interface == OPEN_LOOP:
            return reference.p99_ms / runner.p99_ms
        # Measurements of one round are close in time, so drift in the machine's speed cancels.
        pairs = zip(runner.rounds, reference.rounds, strict=True)
        return median(a.jobs_per_second / b.jobs_per_second for a, b in pairs)


def measure_cells(
    cells: list[Cell], packages: dict[str, ModuleType], config: Config
) -> Iterator[CellResult]:
    """Measure `cells` on each engine in `packages`. An engine's incorrect result raises."""
    for model in dict.fromkeys(cell.model for cell in cells):
        with ExitStack() as sessions:
            comparison = _Comparison(model, packages, sessions, config)
            yield from (comparison.get_result(cell) for cell in cells if cell.model == model)
        del comparison
        gc.unfreeze()
        gc.collect()


class _Comparison:
    def __init__(
        self, model: str, packages: dict[str, ModuleType], sessions: ExitStack, config: Config
    ) -> None:
        self._spec, self._config = MODELS[model], config
        self._workload = workload = self._spec.load()
        self._upper_bound = None
        if config.measures_upper_bound:
            self._upper_bound = find_upper_bound(
                workload, self._spec.max_caller_count, config.round_seconds / 2
            )
        self._engines = {
            name: EngineRunner(
                workload,
                package,
                sessions.enter_context(package.Session()),
                is_exact=name == ENGINE and workload.is_exact,
            )
            for name, package in packages.items()
        }
        self._baselines = {name: create(workload) for name, create in BASELINES.items()}
        self._tuned_settings: dict[tuple, dict] = {}
        self._skip_reasons: dict[str, str] = {}
        self._results: dict[tuple, CellResult] = {}
        for runner in self._engines.values():
            self._warm_up_engine(runner)
        gc.freeze()  # Excludes the harness's own objects from every runner's garbage collections.

    def get_result(self, cell: Cell) -> CellResult:
        key = cell.interface, cell.caller_count, cell.baselines
        if key not in self._results:
            self._results[key] = self._measure_cell(cell)
        return self._results[key]

    def _warm_up_engine(self, runner: EngineRunner) -> None:
        """Run one caller, then the maximum. Background builds complete between the phases."""
        caller_counts = [1, *[self._spec.max_caller_count] * 3]
        seconds = self._config.warm_up_seconds / len(caller_counts)
        for caller_count in caller_counts:
            self._run_scenario("asyncio", Scenario(runner, {}, caller_count), seconds)

    def _measure_cell(self, cell: Cell) -> CellResult:
        names = cell.baselines or INTERFACES[cell.interface].baselines
        round_seconds = self._config.round_seconds
        if cell.interface == OPEN_LOOP:
            closed_loop = self.get_result(replace(cell, interface="asyncio", target_ratio=None))
            baseline = closed_loop.runners[closed_loop.best_baseline]
            results = {closed_loop.best_baseline: RunnerResult(baseline.settings, baseline.trial)}
            arrival_rate = baseline.metrics.jobs_per_second / 2
            # A percentile needs many samples, and a compute-bound model has a low arrival rate.
            seconds = min(max(2 * round_seconds, 200 / arrival_rate), 6 * round_seconds)
            seconds = max(seconds, 100 * round_seconds / arrival_rate)
        else:
            results = {name: result for name in names if (result := self._try_baseline(name, cell))}
            if not results:
                raise RuntimeError(f"no baseline can run {cell}: {self._skip_reasons}")
            arrival_rate = None
            # Long enough for the callers to submit again, so that a round is not a single burst.
            best_throughput = max(map(_get_trial_throughput, results.values()))
            seconds = max(round_seconds, 1.5 * cell.caller_count / best_throughput)
        scenarios = {
            name: Scenario(
                self._baselines[name], results[name].settings, cell.caller_count, arrival_rate
            )
            for name in _select_baselines(results)
        }
        for name, runner in self._engines.items():
            scenarios[name] = Scenario(runner, {}, cell.caller_count, arrival_rate)
            # An engine's trial only warms it up for this cell, as the sweep does for a baseline.
            trial = self._run_scenario(cell.interface, scenarios[name], round_seconds / 2)
            results[name] = RunnerResult({}, trial.compute_metrics())
        order, latencies = list(scenarios), {name: [] for name in scenarios}
        for round_index in range(self._config.round_count):
            for name in order:
                measurement = self._run_scenario(
                    cell.interface, scenarios[name], seconds, round_index
                )
                results[name].rounds.append(measurement.compute_metrics())
                latencies[name].append(np.array(measurement.latencies))
            order.append(order.pop(0))
        for name, rounds in latencies.items():
            results[name].p99_ms = float(np.percentile(np.concatenate(rounds), 99)) * 1e3
        return CellResult(
            cell,
            results,
            {name: reason for name, reason in self._skip_reasons.items() if name in names},
            self._upper_bound,
            self._engines[ENGINE].is_batching_enabled,
            self._engines[ENGINE].is_exact,
            arrival_rate,
        )

    def _try_baseline(self, name: str, cell: Cell) -> RunnerResult | None:
        """Run a trial with the baseline's best settings, which are searched once for each load."""
        if name in self._skip_reasons:
            return None
        # For a compute-bound model a sweep is slow, and its result holds for any load with the
        # same search space. "map" and "burst" have their own, as one caller submits many jobs.
        search_space = self._baselines[name].get_search_space(cell.caller_count)
        load = repr(search_space) if self._spec.is_compute_bound else cell.caller_count
        key = name, load, cell.interface if cell.interface in ("map", "burst") else None
        try:
            if key in self._tuned_settings:
                return self._run_trial(name, cell, self._tuned_settings[key])
            best = self._sweep_settings(name, cell, search_space)
        except Exception as error:
            self._skip_reasons[name] = " ".join(str(error).split()) or repr(error)
            return None
        self._tuned_settings[key] = best.settings
        return best

    def _sweep_settings(self, name: str, cell: Cell, search_space: list) -> RunnerResult:
        """Start from each parameter's first candidate, and vary one parameter at a time."""
        initial = {key: value for first, *_ in search_space for key, value in first.items()}
        best = self._run_trial(name, cell, initial)
        for _, *candidates in search_space:
            trials = [self._run_trial(name, cell, best.settings | other) for other in candidates]
            best = max([best, *trials], key=_get_trial_throughput)
        return best

    def _run_trial(self, name: str, cell: Cell, settings: dict) -> RunnerResult:
        scenario = Scenario(self._baselines[name], settings, cell.caller_count)
        seconds = self._config.round_seconds * _TRIAL_FRACTION
        measurement = self._run_scenario(cell.interface, scenario, seconds)
        return RunnerResult(settings, measurement.compute_metrics())

    def _run_scenario(
        self, interface: str, scenario: Scenario, seconds: float, round_index: int = 0
    ) -> Measurement:
        measurement = Measurement(seconds, round_index)
        gc.collect()
        wait_until_idle()
        INTERFACES[interface].driver(scenario, measurement)
        self._workload.check_results(measurement.results, exact=scenario.runner.is_exact)
        return measurement


def _get_trial_throughput(result: RunnerResult) -> float:
    return result.trial.jobs_per_second


def _select_baselines(results: dict[str, RunnerResult]) -> list[str]:
    throughputs = {name: _get_trial_throughput(result) for name, result in results.items()}
    ranked = sorted(throughputs, key=throughputs.get, reverse=True)[:_MAX_BASELINE_COUNT]
    min_throughput = _MIN_RELATIVE_THROUGHPUT * throughputs[ranked[0]]
    return [name for name in ranked if throughputs[name] >= min_throughput]
