"""ClusterSession against Ray Serve, plain actor calls and a local session, on the same cores.

    python -m tests.cluster.namespace -m tests.benchmarks.cluster

The zoo's models must be in its cache, as the network namespace allows no downloads.
"""

import argparse
import asyncio
import itertools
import logging
import statistics
import time

import numpy as np
import ray
from ray import serve

import engine
from tests import zoo
from tests.benchmarks.machine import CORE_COUNT
from tests.support import make_reference_runner

PADDING = engine.Batching(pad={"input_ids": 0, "attention_mask": 0, "token_type_ids": 0})


class BaselineActor:
    def __init__(self, model):
        self._run = make_reference_runner(model)

    def run_job(self, inputs):
        return self._run(inputs)


class BatchingDeployment:
    def __init__(self, model, max_batch_size, batch_wait_seconds):
        self._run = make_reference_runner(model)
        self.run_job.set_max_batch_size(max_batch_size)
        self.run_job.set_batch_wait_timeout_s(batch_wait_seconds)

    @serve.batch
    async def run_job(self, batch):
        outputs = self._run({"x": np.concatenate([inputs["x"] for inputs in batch])})
        return [{name: v[i : i + 1] for name, v in outputs.items()} for i in range(len(batch))]


async def measure_throughput(call, inputs, caller_count, seconds):
    """Return jobs per second, and the client's CPU seconds per job."""
    source, completed_count = itertools.cycle(inputs), 0
    start_time, start_cpu_time = time.perf_counter(), time.process_time()

    async def run_caller():
        nonlocal completed_count
        while time.perf_counter() < start_time + seconds:
            await call(next(source))
            completed_count += 1

    await asyncio.gather(*(run_caller() for _ in range(caller_count)))
    cpu_seconds = time.process_time() - start_cpu_time
    return completed_count / (time.perf_counter() - start_time), cpu_seconds / completed_count


async def find_best_setting(candidates, inputs, caller_count):
    """``candidates`` yields `(setting, call)`, and shuts each down before the next."""
    rates = {}
    for setting, call in candidates:
        await measure_throughput(call, inputs, caller_count, 0.5)
        rates[setting], _ = await measure_throughput(call, inputs, caller_count, 1.5)
    return max(rates, key=rates.get)


def start_actors(model, actor_counts):
    for actor_count in actor_counts:
        pool = [ray.remote(num_cpus=0)(BaselineActor).remote(model) for _ in range(actor_count)]
        round_robin = itertools.cycle(pool)
        yield (
            actor_count,
            lambda inputs, round_robin=round_robin: next(round_robin).run_job.remote(inputs),
        )
        for actor in pool:
            ray.kill(actor)


def start_deployments(model, settings):
    for replicas, max_batch_size, batch_wait_seconds in settings:
        deployment = serve.deployment(
            num_replicas=replicas,
            max_ongoing_requests=1024,
            ray_actor_options={"num_cpus": 0},
            logging_config={"enable_access_log": False, "log_level": "ERROR"},
        )(BatchingDeployment)
        handle = serve.run(
            deployment.bind(model, max_batch_size, batch_wait_seconds), route_prefix=None
        )
        yield (replicas, max_batch_size, batch_wait_seconds), handle.run_job.remote
        serve.delete("default")


async def compare_throughput(title, calls, path, inputs, caller_count, options):
    name, expected = next(iter(make_reference_runner(path)(inputs[0]).items()))
    samples = {label: [] for label in calls}
    for call in calls.values():
        np.testing.assert_allclose((await call(inputs[0]))[name], expected, atol=1e-4)
        await measure_throughput(call, inputs, caller_count, options.seconds)
    for _ in range(options.rounds):
        for label, call in calls.items():
            samples[label].append(
                await measure_throughput(call, inputs, caller_count, options.seconds)
            )
    medians = {k: [*map(statistics.median, zip(*v, strict=True))] for k, v in samples.items()}
    print(title)
    for label, (jobs_per_second, cpu_seconds) in medians.items():
        ratio = medians["cluster"][0] / jobs_per_second
        print(
            f"  {label:34} {jobs_per_second:9,.0f} jobs/s  "
            f"{cpu_seconds * 1e6:7.1f} µs of client CPU  {ratio:6.2f}x"
        )


async def main(options):
    rows = np.random.default_rng(0).normal(size=(512, 1, 32)).astype(np.float32)
    row_inputs = [{"x": row} for row in rows]
    ray.init(
        num_cpus=CORE_COUNT, include_dashboard=False, log_to_driver=False, logging_level="ERROR"
    )
    logging.getLogger("ray.serve").disabled = True
    with engine.ray.ClusterSession(replicas=CORE_COUNT) as cluster:
        cluster.add_graph("minilm", zoo.minilm(), batching=PADDING)
        with engine.Session() as local:
            local.add_graph("minilm", zoo.minilm(), batching=PADDING)
            calls = {
                "cluster": lambda inputs: cluster.run_graph_async("minilm", inputs),
                "local session": lambda inputs: local.run_graph_async("minilm", inputs),
            }
            texts = [zoo.minilm_inputs(text) for text in zoo.sentences()]
            await compare_throughput(
                "MiniLM, 128 callers", calls, zoo.minilm(), texts, 128, options
            )

        serve.start(proxy_location="Disabled")
        settings = [(1, 256, 0.0), (1, 64, 0.002), (1, 256, 0.01), (CORE_COUNT, 128, 0.002)]
        for title, path in ("Tiny MLP", zoo.tiny_mlp()), ("Forest", zoo.forest()):
            model = path.read_bytes()
            cluster.add_graph("small", model, replace=True)
            actor_count = await find_best_setting(
                start_actors(model, {1, CORE_COUNT}), row_inputs, 256
            )
            setting = await find_best_setting(start_deployments(model, settings), row_inputs, 256)
            baselines = start_actors(model, [actor_count]), start_deployments(model, [setting])
            calls = {
                "cluster": lambda inputs: cluster.run_graph_async("small", inputs),
                f"actor calls, {actor_count} actors": next(baselines[0])[1],
                f"Serve {setting}": next(baselines[1])[1],
            }
            await compare_throughput(f"{title}, 256 callers", calls, path, row_inputs, 256, options)
            for baseline in baselines:
                next(baseline, None)
    serve.shutdown()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    asyncio.run(main(parser.parse_args()))
