"""What only a CUDA device can show: its memory, its streams and its rounding."""

import numpy as np
import pytest
import torch

import engine
from tests.devices.support import count_batched_jobs, run_together
from tests.support import DOUBLE, parse_model, wait_until

GIB = 2**30
OUTER_SUM = parse_model("""
g (float[N, T] x) => (float[N] y) <int64[1] one = {1}, int64[1] two = {2}, int64[2] axes = {1, 2}> {
    rows = Unsqueeze(x, one)  columns = Unsqueeze(x, two)  products = Mul(rows, columns)
    y = ReduceSum<keepdims = 0>(products, axes)
}""")
"""A job of length T needs 4 * T**2 bytes."""


def make_feed(length):
    return {"x": np.eye(1, length, dtype=np.float32) * 3}


def get_free_bytes():
    return torch.cuda.mem_get_info()[0]


def test_a_batch_that_exhausts_memory_is_split_and_only_an_oversized_job_fails(cuda, one_worker):
    options = {"gpu_mem_limit": GIB}
    one_worker.add_graph("g", OUTER_SUM, device=cuda, device_options=options)
    small = make_feed(4096)  # 64 MiB
    oversized = {"x": small["x"].repeat(20, 0)}
    feeds = [*[small] * 20, oversized, *[small] * 20]
    for _ in range(6):
        jobs = run_together(one_worker, "g", [one_worker] * 41, feeds)
        with pytest.raises(engine.ExecutionError, match="memory"):
            jobs.pop(20).result()
        assert [job.result()["y"].item() for job in jobs] == [9] * 40
    assert one_worker.describe("g").batching.enabled
    assert count_batched_jobs(one_worker, "g")


def test_a_graph_works_after_a_request_for_more_than_the_device_has(cuda, one_worker):
    one_worker.add_graph("g", OUTER_SUM, device=cuda)
    with pytest.raises(engine.ExecutionError, match="memory"):
        one_worker.run_graph("g", make_feed(400_000))
    assert one_worker.run_graph("g", make_feed(4096))["y"] == 9


def test_memory_is_returned_after_a_peak(cuda, one_worker):
    one_worker.add_graph("g", OUTER_SUM, device=cuda)
    initial_bytes = get_free_bytes()
    assert one_worker.run_graph("g", make_feed(32768))["y"] == 9
    assert get_free_bytes() < initial_bytes - 3 * GIB
    wait_until(lambda: get_free_bytes() > initial_bytes - GIB)


@pytest.mark.parametrize("copy", [True, False])
def test_an_input_is_read_after_the_kernels_that_write_it(cuda, one_worker, copy):
    one_worker.add_graph("g", DOUBLE, device=cuda)
    x = torch.zeros(1024, device=cuda)
    for value, stream in enumerate([torch.cuda.default_stream(), torch.cuda.Stream()] * 2):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            job = one_worker.run_graph_async("g", {"x": x.fill_(value)}, copy=copy)
        assert (job.result()["y"] == 2 * value).all()


def test_tolerance_0_runs_job_by_job(cuda, one_worker):
    one_worker.add_graph("g", DOUBLE, device=cuda, tolerance=0)
    jobs = run_together(one_worker, "g", [one_worker] * 8, [{"x": [i]} for i in range(8)])
    assert [job.result()["y"].item() for job in jobs] == [*range(0, 16, 2)]
    assert not count_batched_jobs(one_worker, "g")
    assert "not batch-invariant" in one_worker.describe("g").batching.reason


def test_a_device_list_skips_a_missing_gpu(cuda, make_session):
    session = make_session(device=["cuda:63", cuda, "cpu"])
    session.add_graph("g", DOUBLE)
    assert session.describe("g").device == cuda
    assert session.run_graph("g", {"x": [1]})["y"] == 2
