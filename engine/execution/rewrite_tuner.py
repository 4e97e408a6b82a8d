"""Tries the rewrites of a busy graph on its own jobs, and keeps those that agree and are faster.

Any thread may supply samples. The trials run on the builder thread, one step at a time.
"""

import logging
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import islice
from time import perf_counter, thread_time
from typing import Any

import numpy as np

from engine.analysis.shapes import infer_shapes
from engine.errors import EngineError, InvalidModelError
from engine.execution.backend import CompileRequest
from engine.execution.probes import PROBE_CONSTANTS, PROBE_FRACTION, make_constant_input
from engine.interrupts import create_lock
from engine.model import Model, compile_model, reseed_model
from engine.model.rewrites import (
    EXACT_RULES,
    INEXACT_RULES,
    has_rewrite_candidates,
    iterate_rewrites,
)
from engine.options import Options
from engine.runtime.limits import get_available_memory
from engine.runtime.ort_session import OrtSession, Run
from engine.runtime.session_pool import CallLater, SessionPool, bind_weakly
from engine.tensors.compare import is_close
from engine.tensors.spec import Shape, copy_value, get_byte_size

MIN_BUSY_SECONDS = 0.25
"""A graph that has run for less may not repay the trials."""

_MAX_MODEL_BYTES = 256 * 1024 * 1024
_WEIGHT_COPIES = 5
"""The trials' sessions copy the weights several times."""
_SAMPLE_COUNT = 4
_MAX_SAMPLE_BYTES = 16 * 1024 * 1024
_MAX_SAMPLE_SECONDS = 0.5
"""A close waits for the step in progress."""
_MIN_TIMING_ROUNDS = 3
_MIN_TIMING_SECONDS = 0.002
_MAX_TIMING_SECONDS = 0.15
"""Once a round of the samples so far takes this long, the rest are not timed."""
_MAX_ATTEMPTS = 3
"""At one rule, while its results differ."""
_MIN_SPEEDUP = 1.03
_TOLERANCE_FRACTION = 0.1
"""The part of the tolerance that samples may use. Other jobs can differ ten times as much."""

type Steps[T] = Generator[None, None, T]
type Feed = dict[str, Any]


class RewriteTuner:
    def __init__(
        self,
        request: CompileRequest,
        pool: SessionPool,
        call_later: CallLater,
        log: Callable[..., None],
        on_rewrite: Callable[[], object],
        *,
        is_enabled: bool,
        may_probe: bool,
    ) -> None:
        """With ``may_probe``, the graph can safely be run on synthetic values."""
        options = request.options
        self._call_later = call_later
        self._feeds: list[Feed] = []
        self._sample_bytes = 0
        self._remaining_seconds = MIN_BUSY_SECONDS
        self._lock = create_lock()
        self.is_sampling = (
            is_enabled
            and options["rewrite"]
            and options["optimization"] == "all"
            and not options["custom_ops"]  # which may have effects that a trial would repeat
            and has_rewrite_candidates(request.model)
        )
        trials = _Trials(request.model, options, self._feeds, may_probe)
        self._steps = _tune_model(trials, pool, log, on_rewrite)

    def run_and_sample(
        self, run: Run, thread_count: int, names: Sequence[str], feed: Feed, run_options: Any
    ) -> list[Any]:
        start_time = perf_counter()
        values = run(names, feed, run_options)
        seconds = perf_counter() - start_time
        self._remaining_seconds -= seconds
        if self._remaining_seconds < 0 and seconds * thread_count < _MAX_SAMPLE_SECONDS:
            with self._lock:
                if self.is_sampling:
                    self._add_sample(feed)
        return values

    def _add_sample(self, feed: Feed) -> None:
        nbytes = sum(map(get_byte_size, feed.values()))
        if has_capacity := self._sample_bytes + nbytes <= _MAX_SAMPLE_BYTES:
            self._feeds.append({name: copy_value(value) for name, value in feed.items()})
            self._sample_bytes += nbytes
        if len(self._feeds) == _SAMPLE_COUNT or (self._feeds and not has_capacity):
            self.is_sampling, self._feeds = False, []  # the trials have them, and free them
            self._call_later(0, bind_weakly(self._run_step))

    def _run_step(self) -> None:
        try:
            next(self._steps)
        except StopIteration, EngineError, MemoryError:  # on an error the graph stays as it is
            return
        self._call_later(0, bind_weakly(self._run_step))


def _tune_model(
    trials: _Trials, pool: SessionPool, log: Callable[..., None], on_rewrite: Callable[[], object]
) -> Iterator[None]:
    best, options = trials.model, trials.options
    nbytes = best.serialize().nbytes
    if nbytes > _MAX_MODEL_BYTES or get_available_memory() < _WEIGHT_COPIES * nbytes:
        return
    shapes, kept_rules = trials.infer_sample_shapes(), []
    for rule in INEXACT_RULES if options["tolerance"] else EXACT_RULES:
        yield
        if winner := (
            yield from trials.select_candidate(best, iterate_rewrites(best, rule, shapes))
        ):
            best = winner
            kept_rules.append(rule)
    del trials  # and its sessions, before there is one more
    if kept_rules:
        suits_threads = all(rule.suits_threads for rule in kept_rules)
        compiled = compile_model(best, options)
        pool.replace_model(compiled.create_session, includes_threaded=suits_threads)
        on_rewrite()
        log(logging.INFO, "graph rewritten", rules=[rule.name for rule in kept_rules])


class _Trials:
    """On sessions of their own, whose random nodes all draw the same numbers."""

    def __init__(self, model: Model, options: Options, feeds: list[Feed], may_probe: bool) -> None:
        self.model = model
        self.options = options
        self._may_probe = may_probe
        self._feeds = feeds
        self._best_session: OrtSession | None = None
        self._references: list[tuple[Feed, float, Any]] = []
        """Inputs, each with its fraction of the tolerance and the original's outputs."""

    def infer_sample_shapes(self) -> dict[str, Shape]:
        """The tensors that have one shape in all samples, apart from their first axis."""
        assert self.model.proto is not None
        first, *others = (infer_shapes(self.model.proto, feed) for feed in self._feeds)
        return {
            name: shape
            for name, shape in first.items()
            if all(other.get(name, shape)[1:] == shape[1:] for other in others)
        }

    def select_candidate(self, best: Model, candidates: Iterator[Model]) -> Steps[Model | None]:
        """The first candidate with the original's results, if it is faster than ``best``."""
        for candidate in islice(candidates, _MAX_ATTEMPTS):
            yield
            if self._best_session is None:
                self._best_session = self._create_session(best)
                yield from self._compute_references(self._best_session)
            try:
                session = self._create_session(candidate)
            except InvalidModelError:
                break
            if (is_equal := (yield from self._compare_results(session))) is None:
                break
            if is_equal:
                if (yield from self._measure_speedup(self._best_session, session)) < _MIN_SPEEDUP:
                    break
                self._best_session = session
                return candidate
            del session  # before there is one more
        return None

    def _create_session(self, model: Model) -> OrtSession:
        assert model.proto is not None
        return OrtSession(
            model.with_proto(reseed_model(model.proto, 0)).serialize(), self.options, 1
        )

    def _compute_references(self, original: OrtSession) -> Steps[None]:
        for constant in (*PROBE_CONSTANTS, math.nan) if self._may_probe else ():
            yield
            feed = {n: make_constant_input(value, constant) for n, value in self._feeds[0].items()}
            if (outputs := _run_or_none(original, feed)) is not None:
                self._references.append((feed, PROBE_FRACTION, outputs))
        for feed in self._feeds:
            yield
            self._references.append((feed, _TOLERANCE_FRACTION, _run_or_none(original, feed)))

    def _compare_results(self, session: OrtSession) -> Steps[bool | None]:
        """``None`` if a run fails."""
        for feed, fraction, expected in self._references:
            yield
            if (actual := _run_or_none(session, feed)) is None:
                return None
            if not is_close(actual, expected, self.options["tolerance"] or 0, fraction):
                return False
        return True

    def _measure_speedup(self, *sessions: OrtSession) -> Steps[float]:
        """The first one's time over the second's. Noise only adds, so the minimum counts."""
        totals = np.zeros(2)
        for feed in self._feeds:
            rounds: list[list[float]] = []
            while len(rounds) < _MIN_TIMING_ROUNDS or np.sum(rounds) < _MIN_TIMING_SECONDS:
                rounds.append([_time_run(session, feed) for session in sessions])
                yield
            totals += np.min(rounds, axis=0)
            if totals.sum() > _MAX_TIMING_SECONDS:
                break
        return float(totals[0] / totals[1])


def _run_or_none(session: OrtSession, feed: Feed) -> Any:
    try:
        return copy_value(session.run(session.outputs.names, feed, None))
    except Exception:  # onnxruntime's errors share no narrower base
        return None


def _time_run(session: OrtSession, feed: Feed) -> float:
    start_time = thread_time()
    session.run(session.outputs.names, feed, None)
    return thread_time() - start_time
