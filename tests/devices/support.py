"""Stateful models, and running their steps as one batch."""

import gc

import numpy as np

import engine
from engine.runtime.device_tensor import Block
from tests.support import TIMEOUT_SECONDS, occupy_workers, parse_model

WIDTH = 8
TOLERANCE = 1e-4
"""The default on CUDA. The CPU provider needs it to batch these reductions."""
RECURRENT = parse_model("""
recurrent (float[N, 8] x, float[2, N, 8] state) => (float[N, 8] y, float[2, N, 8] next)
<int64[1] axes = {0}, float[2, 1, 1] decay = {0.5, -0.25}> {
    kept = Mul(state, decay)  total = Add(kept, x)  next = Tanh(total)
    y = ReduceSum<keepdims = 0>(next, axes)
}""")
"""Its state has the rows on axis 1."""
APPEND = parse_model("""
append (float[N, 8] x, float[N, T, 8] state) => (float[N, 8] y, float[N, U, 8] next)
<int64[1] axes = {1}> {
    entry = Unsqueeze(x, axes)  next = Concat<axis = 1>(state, entry)
    y = ReduceMax<keepdims = 0>(next, axes)
}""")
"""Its state grows, as a decoder's cache does."""
STATEFUL_MODELS = {
    "recurrent": (RECURRENT, np.zeros((2, 1, WIDTH), np.float32)),
    "append": (APPEND, np.zeros((1, 0, WIDTH), np.float32)),
}


def add_stateful_graph(session, name, device):
    model, initial = STATEFUL_MODELS[name]
    variables = {"state": engine.Variable("next", initial)}
    session.add_graph(name, model, device=device, variables=variables, tolerance=TOLERANCE)


def run_together(session, name, scopes, feeds, **options):
    """The settled jobs, which were all queued before the first one started."""
    with occupy_workers(session):
        pairs = zip(scopes, feeds, strict=True)
        jobs = [scope.run_graph_async(name, feed, **options) for scope, feed in pairs]
    for job in jobs:
        job.exception(TIMEOUT_SECONDS)
    return jobs


def count_batched_jobs(session, name):
    sizes = session.stats()["graphs"][name]["batch_sizes"]
    return sum(size * count for size, count in sizes.items() if size > 1)


def count_block_bytes():
    """What all tensors on devices have allocated."""
    gc.collect()
    blocks = [item for item in gc.get_objects() if type(item) is Block]
    return sum(block.ort_value.tensor_size_in_bytes() for block in blocks)


def make_feeds(rng, count):
    return [{"x": rng.standard_normal((1, WIDTH), np.float32)} for _ in range(count)]
