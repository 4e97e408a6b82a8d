"""Random calls, made without waiting, must give what a sequential model gives.

Only whether a cancellation or a deadline won its race is taken from the engine. For a longer run,
set ``ENGINE_TEST_SEEDS=5000``.
"""

import os
import random
import re
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytest

import engine
from tests.support import TIMEOUT_SECONDS, parse_model

SEED_COUNT = int(os.environ.get("ENGINE_TEST_SEEDS", 25))
CALL_COUNT = 400
MODULUS = 1_000_003


def create_mix_model(version):
    """Its total depends on the order of all that was committed. An index other than 0 fails."""
    return parse_model(f"""
        mix (int64[N] x, int64[N] index, int64[N] total, int64[1] gain)
            => (int64[N] y, int64[N] next)
            <int64[1] table = {{{version}}}, int64[1] modulus = {{{MODULUS}}}> {{
            k = Gather(table, index)
            scaled = Mul(total, gain)
            mixed = Add(scaled, x)
            marked = Add(mixed, k)
            next = Mod(marked, modulus)
            y = Identity(next)
        }}""")


@dataclass
class Call:
    kind: str
    owner: int
    """0 for the session, or a stream's number."""
    job: engine.Job
    argument: Any
    version: int
    submit_time: float
    may_expire: bool = False
    is_cancelled: bool = False


class Driver:
    """Makes random calls and records them."""

    def __init__(self, session, seed):
        self.session, self.random = session, random.Random(seed)
        self.scopes = {0: session}
        self.calls, self.callback_counts = [], Counter()
        self.version = self.stream_count = 0
        self.replace_graph()

    def record_call(self, kind, owner, job, argument=None, may_expire=False):
        now = time.perf_counter()
        self.calls.append(Call(kind, owner, job, argument, self.version, now, may_expire))
        job.add_done_callback(lambda job: self.callback_counts.update([job.id]))

    def make_random_call(self):
        weights = {
            self.run_graph: 50,
            self.get_outputs: 4,
            self.run_op: 4,
            self.set_variable: 5,
            self.get_variable: 5,
            self.save_state: 5,
            self.restore_state: 4,
            self.cancel_job: 10,
            self.wait_for_job: 4,
            self.open_stream: 3,
            self.close_stream: 2,
            self.replace_graph: 0.5,
            self.remove_graph: 0.3,
            self.delete_variable: 4,
        }
        (action,) = self.random.choices(list(weights), weights.values())
        owner = self.random.choice(list(self.scopes))
        action(owner, self.scopes[owner], self.random.randrange(1, 1000))

    def run_graph(self, owner, scope, x):
        index, timeout = int(x % 25 == 0), self.random.choice([None] * 20 + [0, 0.0002, 0.002])
        inputs = {"x": [x], "index": [index]}
        job = scope.run_graph_async("mix", inputs, timeout=timeout, priority=x % 3 - 1)
        self.record_call("fail" if index else "run", owner, job, x, timeout is not None)

    def get_outputs(self, owner, scope, x):
        self.record_call("fetch", owner, scope.get_outputs_async("mix", ["mixed"], {"x": [x]}), x)

    def run_op(self, owner, scope, x):
        self.record_call("set", owner, scope.run_op_async("mix", "load", {"x": [x]}), {"total": x})

    def set_variable(self, owner, scope, x):
        name = "total" if x % 2 else "gain"
        self.record_call("set", owner, scope.set_variable_async(name, [x]), {name: x})

    def delete_variable(self, owner, scope, x):
        name = "total" if x % 2 else "gain"
        self.record_call("delete", owner, scope.delete_variable_async(name), name)

    def get_variable(self, owner, scope, x):
        name = "total" if x % 2 else "gain"
        self.record_call("get", owner, scope.get_variable_async(name), name)

    def save_state(self, owner, scope, x):
        self.record_call("save", owner, scope.save_state_async())

    def restore_state(self, owner, scope, x):
        saves = [c.job for c in self.calls if c.kind == "save" and c.job.done()]
        if saves and not (job := self.random.choice(saves)).exception():
            values = decode_checkpoint(job.result())
            job = scope.restore_state_async(job.result(), variables=list(values))
            self.record_call("set", owner, job, values)

    def cancel_job(self, *_):
        if self.calls:
            call = self.random.choice(self.calls[-12:])
            call.is_cancelled |= call.job.cancel()

    def wait_for_job(self, *_):
        if self.calls:
            self.random.choice(self.calls[-12:]).job.exception(TIMEOUT_SECONDS)

    def open_stream(self, *_):
        self.stream_count += 1
        self.scopes[self.stream_count] = self.session.open_stream()

    def close_stream(self, owner, scope, x):
        if owner:
            del self.scopes[owner]
            if x % 3:  # or it is just dropped
                scope.close()
                with pytest.raises(engine.SessionClosedError):
                    self.run_graph(owner, scope, x)

    def replace_graph(self, *_):
        self.version += 1
        variables = {"total": engine.Variable("next", [0]), "gain": engine.Variable(initial=[3])}
        ops = {"load": {"total": "x"}}
        self.session.add_graph(
            "mix", create_mix_model(self.version), variables=variables, ops=ops, replace=True
        )

    def remove_graph(self, owner, scope, x):
        self.session.remove_graph_async("mix")
        with pytest.raises(engine.NotFoundError):
            self.run_graph(owner, scope, x)
        self.replace_graph()


def decode_checkpoint(data):
    return {name: value.item() for name, value in engine.read_checkpoint(data).variables.items()}


def check_values(calls):
    """Apply the calls that succeeded, one after another."""
    initials = {"total": 0, "gain": 3}
    states = {0: dict(initials)}
    for call in calls:
        if call.job.exception():
            continue
        own_values = states.setdefault(call.owner, {"total": 0})
        visible_values, result = states[0] | own_values, call.job.result()
        match call.kind:
            case "run":
                mixed = visible_values["total"] * visible_values["gain"] + call.argument
                own_values["total"] = (mixed + call.version) % MODULUS
                assert result == {"y": own_values["total"]}, call
            case "fetch":
                assert result == {
                    "mixed": visible_values["total"] * visible_values["gain"] + call.argument
                }, call
            case "get":
                assert result == np.array([visible_values[call.argument]]), call
            case "save":
                assert decode_checkpoint(result) == own_values, call
            case "delete" if call.owner and call.argument == "gain":
                own_values.pop("gain", None)
            case "delete":
                own_values[call.argument] = initials[call.argument]
            case _:
                assert call.kind == "set", call
                own_values.update(call.argument)


def check_failures(calls, is_drained):
    """Each failure has a cause, and no step that was queued behind a stream's failure ran."""
    failed = {}
    for call in calls:
        error = call.job.exception()
        is_step = call.owner and call.kind in ("run", "fail", "set", "delete")
        earlier = failed.setdefault(call.owner, {})
        if call.is_cancelled:
            assert call.job.cancelled(), call
        elif error is None:
            assert not is_step or all(call.submit_time > job.timing[2] for job in earlier.values())
        elif predecessor_match := re.search(r"on its stream, job (\d+)", str(error)):
            assert is_step, call
            assert earlier[int(predecessor_match[1])].timing[2] == call.job.timing[2], call
        else:
            causes = {
                engine.JobCancelledError: not is_drained,
                engine.DeadlineExceededError: call.may_expire,
                engine.ExecutionError: call.kind == "fail",
            }
            assert causes.get(type(error)), (call, error)
        if error is not None and is_step and not (call.may_expire and "of 0 s" in str(error)):
            earlier[call.job.id] = call.job


@pytest.mark.parametrize("seed", range(SEED_COUNT))
def test_random_calls_match_a_sequential_model(make_session, seed):
    session, drain = make_session(workers=1 + seed % 3), bool(seed % 4)
    driver = Driver(session, seed)
    for _ in range(CALL_COUNT):
        driver.make_random_call()
    session.close(drain=drain)
    assert driver.callback_counts == Counter(call.job.id for call in driver.calls)
    check_failures(driver.calls, drain)
    check_values(driver.calls)
