"""The engine on CUDA against the baselines, interleaved in one run. Rates are jobs per second.

python -m tests.benchmarks.gpu MODEL_DIRECTORY [minilm bert resnet decoder]

Missing models are exported into the directory; ResNet-50 needs torchvision. Each baseline is
tried at several settings, and its best one is measured in every round.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter

import numpy as np
import onnxruntime as ort
from batched.aio.batch_processor import AsyncBatchProcessor
from batched.types import PriorityStrategy

import engine

PROVIDERS = [("CUDAExecutionProvider", {"use_tf32": 0})]
"""The engine's default precision."""
CALLER_COUNT, STREAM_COUNT, STEP_COUNT, PROMPT_LENGTH = 256, 32, 64, 64
PAD_VALUES = {"input_ids": 0, "attention_mask": 0}


def make_feeds(name):
    rng = np.random.default_rng(0)
    if name == "resnet":
        return [{"image": rng.standard_normal((1, 3, 224, 224), "f")} for _ in range(CALLER_COUNT)]
    return [
        {"input_ids": rng.integers(1, 30000, (1, n)), "attention_mask": np.ones((1, n), np.int64)}
        for n in rng.integers(8, 129, 4 * CALLER_COUNT)
    ]


def get_length(feed):
    return next(iter(feed.values())).shape[1]


def collate_feeds(feeds):
    if "image" in feeds[0]:
        return {"image": np.concatenate([feed["image"] for feed in feeds])}
    shape = len(feeds), max(map(get_length, feeds))
    batch = {name: np.zeros(shape, np.int64) for name in feeds[0]}
    for row, feed in enumerate(feeds):
        for name, value in feed.items():
            batch[name][row, : value.shape[1]] = value[0]
    return batch


class SizedFeed:
    """`batched` orders its queue by `len`."""

    def __init__(self, feed):
        self.feed = feed

    def __len__(self):
        return get_length(self.feed)


def measure_callers(create_call, feeds, caller_count, seconds):
    """Closed loop: each caller awaits a result before its next request."""

    async def run_callers():
        call, source, count = create_call(), itertools.cycle(feeds), 0
        start_time = perf_counter()

        async def run_caller():
            nonlocal count
            while perf_counter() < start_time + seconds:
                await call(next(source))
                count += 1

        await asyncio.gather(*(run_caller() for _ in range(caller_count)))
        return count / (perf_counter() - start_time)

    return asyncio.run(run_callers())


def measure_resident(plain, feeds, batch_size, seconds):
    """Batches that are sorted by length, padded and on the device before the clock starts."""
    feeds, bindings = sorted(feeds, key=get_length), []
    for chunk in itertools.batched(feeds, batch_size, strict=False):
        bindings.append(binding := plain.io_binding())
        for name, value in collate_feeds(chunk).items():
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(value, "cuda"))
        binding.bind_output(plain.get_outputs()[0].name, "cuda")
    plain.run_with_iobinding(bindings[-1])
    start_time, count = perf_counter(), 0
    while perf_counter() < start_time + seconds:
        for binding in bindings:
            plain.run_with_iobinding(binding)
        count += len(feeds)
    return count / (perf_counter() - start_time)


def create_batched_call(plain, **settings):
    def run_batch(items):
        return list(plain.run(None, collate_feeds([item.feed for item in items]))[0])

    processor = AsyncBatchProcessor(
        run_batch, priority_strategy=PriorityStrategy.LENGTH, small_batch_threshold=0, **settings
    )
    return lambda feed: processor(SizedFeed(feed))


def create_executor_call(plain, pool):
    return functools.partial(asyncio.get_running_loop().run_in_executor, pool, plain.run, None)


def compare_candidates(title, candidates, seconds, round_count):
    """``candidates`` maps a name to ``{setting: measure(seconds)}``."""
    best = {}
    for name, settings in candidates.items():
        for measure in settings.values():
            measure(8 * seconds if name == "engine" else seconds / 10)  # warm-up
        rates = {key: measure(seconds / 2) for key, measure in settings.items()}
        best[name] = max(rates, key=rates.get)
    samples = {name: [] for name in candidates}
    for _, (name, setting) in itertools.product(range(round_count), best.items()):
        samples[name].append(candidates[name][setting](seconds))
    engine_rate = statistics.median(samples["engine"])
    print(title)
    for name, rates in samples.items():
        median, label = statistics.median(rates), f"{name} {best[name]}"
        spread = f"({min(rates):.0f}-{max(rates):.0f})"
        print(f"  {label:26}{median:8.0f} {spread:15} engine {engine_rate / median:.2f}x")


def benchmark_stateless(name, path, session, seconds, round_count):
    feeds, plain = make_feeds(name), ort.InferenceSession(path, providers=PROVIDERS)
    session.add_graph(name, path, batching=name == "resnet" or engine.Batching(pad=PAD_VALUES))
    for caller_count in CALLER_COUNT, 1:

        def bind(create_call, *arguments, caller_count=caller_count, **settings):
            create_call = functools.partial(create_call, *arguments, **settings)
            return functools.partial(measure_callers, create_call, feeds, caller_count)

        is_loaded = caller_count > 1
        with contextlib.ExitStack() as stack:
            counts = (2, 4, 8) if is_loaded else (1,)
            pools = {count: stack.enter_context(ThreadPoolExecutor(count)) for count in counts}
            candidates = {
                "engine": {"": bind(functools.partial, session.run_graph_async, name)},
                "to_thread": {"": bind(functools.partial, asyncio.to_thread, plain.run, None)},
                "executor": {n: bind(create_executor_call, plain, p) for n, p in pools.items()},
                "batched": {
                    size: bind(create_batched_call, plain, batch_size=size, timeout_ms=0.1)
                    for size in ((32, 64, 128, 256) if is_loaded else (1,))
                },
            }
            if is_loaded:
                candidates["inputs on device"] = {
                    size: functools.partial(measure_resident, plain, feeds, size)
                    for size in (64, 128, 256)
                }
            compare_candidates(f"{name}, {caller_count} callers", candidates, seconds, round_count)


def benchmark_decoder(path, session, round_count):
    """Every stream starts with a cache of the same length, so no padding is needed."""
    plain = ort.InferenceSession(path, providers=PROVIDERS)
    pasts = plain.get_inputs()[1:]
    _, head_count, _, width = pasts[0].shape
    cache = np.random.default_rng(0).standard_normal((1, head_count, PROMPT_LENGTH, width), "f")
    updates = {past.name: past.name.replace("past", "present") for past in pasts}
    variables = {name: engine.Variable(update, cache) for name, update in updates.items()}
    session.add_graph("decoder", path, variables=variables)

    def measure_static_batch(_):
        tokens = np.arange(STREAM_COUNT)
        values = [ort.OrtValue.ortvalue_from_numpy(cache.repeat(STREAM_COUNT, 0), "cuda")]
        values *= len(pasts)
        start_time = perf_counter()
        for _ in range(STEP_COUNT):
            binding = plain.io_binding()
            binding.bind_cpu_input("token", tokens)
            binding.bind_output("next_token")
            for (name, update), value in zip(updates.items(), values, strict=True):
                binding.bind_ortvalue_input(name, value)
                binding.bind_output(update, "cuda")
            plain.run_with_iobinding(binding)
            next_tokens, *values = binding.get_outputs()
            tokens = next_tokens.numpy()
        return STREAM_COUNT * STEP_COUNT / (perf_counter() - start_time)

    async def decode_tokens(stream, step_count, token):
        for _ in range(step_count):
            token = (await stream.run_graph_async("decoder", {"token": token}))["next_token"]
        return token

    async def measure_streams():
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(session.open_stream()) for _ in range(STREAM_COUNT)]
            tokens = list(np.arange(STREAM_COUNT)[:, None])
            for step_count in 1, STEP_COUNT:  # the first step copies the caches to the device
                start_time = perf_counter()
                steps = map(decode_tokens, streams, itertools.repeat(step_count), tokens)
                tokens = await asyncio.gather(*steps)
            return STREAM_COUNT * STEP_COUNT / (perf_counter() - start_time)

    candidates = {
        "engine": {"": lambda _: asyncio.run(measure_streams())},
        "static batch": {"": measure_static_batch},
    }
    compare_candidates(f"decoder, {STREAM_COUNT} streams", candidates, 0, round_count)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_directory", type=Path)
    parser.add_argument("names", nargs="*", default=["minilm", "bert", "resnet", "decoder"])
    parser.add_argument("--seconds", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ort.preload_dlls()
    arguments.model_directory.mkdir(parents=True, exist_ok=True)
    for name in arguments.names:
        if not (path := arguments.model_directory / f"{name}.onnx").exists():
            command = [sys.executable, "-m", "tests.benchmarks.gpu_models", path.parent, name]
            subprocess.run(command, check=True)
        with engine.Session(device="cuda") as session:
            if name == "decoder":
                benchmark_decoder(path, session, arguments.rounds)
            else:
                benchmark_stateless(name, path, session, arguments.seconds, arguments.rounds)
            print(f"  batching: {session.describe(name).batching.reason}")


if __name__ == "__main__":
    main()
