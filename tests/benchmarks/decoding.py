"""Decoding throughput: `python -m tests.benchmarks.decoding [--cells ...] [--published]`.

A short sweep finds each cell's best baseline. It is then interleaved with the engine, which keeps
its defaults, and the median of the per-round ratios is reported. The engine's tokens must equal
those of single-threaded onnxruntime. Only the "staggered" cell includes the prefill in its time.
"""

import argparse
import functools
import itertools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from tokenizers import Tokenizer

import engine
from tests import zoo
from tests.benchmarks import decoding_runners as runners
from tests.benchmarks.decoding_runners import Decoder, Request
from tests.benchmarks.machine import CORE_COUNT, describe_cpu
from tests.benchmarks.workloads import ResultMismatchError
from tests.zoo import decoders
from tests.zoo.exported import export_decoder

THREAD_COUNTS = sorted({1, min(4, CORE_COUNT), CORE_COUNT})
MIN_VOCABULARY_SIZE = 32_000
WARM_UP_FRACTION = 1 / 4

PUBLISHED = {  # Each model's loader, and the length of its cross-attention caches.
    "distilgpt2, TorchScript": (lambda: export_decoder("distilbert/distilgpt2", "torchscript"), 0),
    "gpt2, dynamo": (lambda: export_decoder("openai-community/gpt2", "dynamo"), 0),
    "t5-small, TorchScript": (lambda: export_decoder("google-t5/t5-small", "torchscript"), 64),
    "whisper-tiny, Optimum": (decoders.extract_whisper_decoder, 1500),
}


@functools.cache
def load_corpus():
    tokenizer = Tokenizer.from_file(str(decoders.download_smollm2_tokenizer()))
    return [t for t in tokenizer.encode(" ".join(zoo.sentences())).ids if t < MIN_VOCABULARY_SIZE]


def get_prompt(index, length):
    return load_corpus()[100 * index :][:length]


def create_prefilled_requests(decoder, lengths, output_count, source_length=0):
    """Requests with caches of these `lengths`. Cross-attention caches get random values."""

    def run_prefill(index, length):
        rng = np.random.default_rng(index)
        state = {
            name: rng.standard_normal((1, shape[1], source_length, shape[3]), np.float32)
            for name, shape in decoder.input_shapes.items()
            if ".encoder." in name
        }
        return decoder.run_step(Request(get_prompt(index, length), output_count, state=state))

    with ThreadPoolExecutor(CORE_COUNT) as pool:
        return list(pool.map(run_prefill, itertools.count(), lengths))


def create_mixed_requests(decoder, stream_count, source_length=0):
    lengths = np.linspace(10, 108, stream_count, dtype=int)
    return create_prefilled_requests(decoder, lengths, 12, source_length)


def create_static_requests(decoder, stream_count):
    """Two prompts alternate, here and below, so that the reference run is short."""
    return (create_prefilled_requests(decoder, [24, 24], 16) * stream_count)[:stream_count]


def create_staggered_requests(decoder, stream_count):
    counts = np.random.default_rng(0).permutation(np.linspace(8, 128, stream_count, dtype=int))
    return [Request(get_prompt(i % 2, 8), int(count), 0.2 * i) for i, count in enumerate(counts)]


def create_long_requests(decoder, stream_count):
    """The caches repeat that of a short prompt, since a prefill of 2,000 tokens is slow."""
    (request,) = create_prefilled_requests(decoder, [100], 12)
    state = {name: np.tile(cache, (1, 1, 20, 1)) for name, cache in request.state.items()}
    return [
        replace(request, tokens=get_prompt(index, 2001), cached_count=2000, state=state)
        for index in range(max(stream_count // 4, 1))
    ]


def list_thread_pools(stream_count):
    return {
        f"{name}, threads={thread_count}": functools.partial(
            runners.measure_thread_pool, thread_count=thread_count, is_sized=name == "executor"
        )
        for name, thread_count in itertools.product(["to_thread", "executor"], THREAD_COUNTS)
    }


def list_loops(stream_count):
    return {
        f"plain loop, threads={count}": functools.partial(runners.measure_loop, thread_count=count)
        for count in THREAD_COUNTS
    }


def list_genai_settings(stream_count):
    """Either one batch for each concurrent generator, or two in sequence."""
    return {
        f"genai, threads={thread_count}, batch={batch_size}": functools.partial(
            runners.measure_genai, thread_count=thread_count, batch_size=batch_size
        )
        for thread_count, batch_count in itertools.product(THREAD_COUNTS, [1, 2])
        if (batch_size := max(stream_count * thread_count // CORE_COUNT // batch_count, 1))
    }


@dataclass(frozen=True)
class Cell:
    create_requests: Callable
    list_baselines: Callable
    target_ratios: dict[str, float]  # by precision
    round_count: int = 3
    sweep_fraction: float = 1 / 8  # of the output lengths and arrival times


CELLS = {
    "mixed": Cell(create_mixed_requests, list_thread_pools, {"fp32": 4, "int4": 2}),
    "static": Cell(
        create_static_requests, list_genai_settings, {"fp32": 1, "int4": 1}, sweep_fraction=1 / 4
    ),
    "staggered": Cell(
        create_staggered_requests, list_genai_settings, {"fp32": 1.5, "int4": 1.5}, round_count=1
    ),
    "single": Cell(
        lambda decoder, _: create_prefilled_requests(decoder, [64], 32),
        list_loops,
        {"fp32": 0.97, "int4": 0.97},
        sweep_fraction=1,
    ),
    "long": Cell(create_long_requests, list_thread_pools, {}, round_count=2),
}


def scale_requests(requests, fraction):
    return [
        replace(
            request,
            output_count=max(round(request.output_count * fraction), 1),
            arrival_seconds=request.arrival_seconds * fraction,
        )
        for request in requests
    ]


def compute_expected_tokens(decoder, requests):
    """Each distinct prompt is decoded once, to its largest `output_count`."""
    longest = {tuple(r.tokens): r for r in sorted(requests, key=lambda r: r.output_count)}
    with ThreadPoolExecutor(CORE_COUNT) as pool:
        rows = pool.map(decoder.generate_tokens, longest.values())
        tokens = dict(zip(longest, rows, strict=True))
    return [tokens[tuple(request.tokens)][: request.output_count] for request in requests]


def measure_cell(label, cell, decoder, session, options, target_ratio=None):
    requests = scale_requests(cell.create_requests(decoder, options.streams), options.scale)
    expected = compute_expected_tokens(decoder, requests)
    sweep_requests = scale_requests(requests, cell.sweep_fraction)
    baselines = cell.list_baselines(options.streams)
    name = min(baselines, key=lambda name: baselines[name](decoder, sweep_requests)[0])
    # Multi-threaded variants are compiled under load, mostly during a session's first cell.
    is_first_cell = not session.stats()["graphs"]["g"]["batch_sizes"]
    warm_up_end_time = time.perf_counter() + options.warm_up * (4 if is_first_cell else 1)
    while time.perf_counter() < warm_up_end_time:
        runners.measure_engine(decoder, session, scale_requests(requests, WARM_UP_FRACTION))
    token_count, rates = sum(map(len, expected)), []
    for _ in range(options.rounds or cell.round_count):
        baseline_seconds, baseline_tokens = baselines[name](decoder, requests)
        time.sleep(0.1)  # until the baseline's threads have stopped spinning
        seconds, tokens = runners.measure_engine(decoder, session, requests)
        if tokens != expected:
            raise ResultMismatchError(f"{label}: tokens differ from single-threaded onnxruntime's")
        rates.append((token_count / seconds, token_count / baseline_seconds))
    rate, baseline_rate = map(statistics.median, zip(*rates, strict=True))
    ratios = [rate / baseline_rate for rate, baseline_rate in rates]
    match_count = sum(a == b for a, b in zip(baseline_tokens, expected, strict=True))
    print(
        f"| {label} | {session.describe('g').batching.mode} | {rate:,.0f} | {name} "
        f"| {baseline_rate:,.0f} | {match_count}/{len(requests)} "
        f"| {statistics.median(ratios):.2f}x ({min(ratios):.2f}-{max(ratios):.2f}) "
        f"| {f'{target_ratio}x' if target_ratio else ''} |",
        flush=True,
    )


def measure_model(name, path, cells, options):
    decoder = Decoder(path)
    for thread_count in THREAD_COUNTS:
        decoder.get_session(thread_count)  # so that no sweep times the load
    read_only = {name: engine.Variable() for name in decoder.input_shapes if ".encoder." in name}
    with engine.Session() as session:
        session.add_graph("g", path, variables=decoder.variables | read_only)
        session.build_graph("g")
        for cell_name, cell in cells.items():
            target_ratio = cell.target_ratios.get(name)
            measure_cell(f"{name}, {cell_name}", cell, decoder, session, options, target_ratio)


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.decoding", description=__doc__)
    add = parser.add_argument
    add("--cells", nargs="+", choices=CELLS, default=CELLS)
    add("--precisions", nargs="+", choices=["fp32", "int4"], default=["fp32", "int4"])
    add("--published", action="store_true", help="the mixed cell on other models than SmolLM2")
    add("--streams", type=int, default=16, help="the long cell has a quarter as many")
    add("--scale", type=float, default=1, help="multiplies output lengths and arrival times")
    add("--rounds", type=int, help="default: 1 to 3, by cell")
    add("--warm-up", type=float, default=2, help="seconds in each cell; 4x in the first")
    options = parser.parse_args()
    print(describe_cpu() + "\n")
    print("| Cell | Mode | Tokens/s | Best baseline | Tokens/s | Equal replies | Ratio | Target |")
    print("|---" * 8 + "|")
    if options.published:
        for name, (load_model, source_length) in PUBLISHED.items():
            create_requests = functools.partial(create_mixed_requests, source_length=source_length)
            cells = {"mixed": Cell(create_requests, list_thread_pools, {})}
            measure_model(name, load_model(), cells, options)
    else:
        for precision in options.precisions:
            cells = {name: CELLS[name] for name in options.cells}
            measure_model(precision, decoders.export_smollm2(precision), cells, options)


if __name__ == "__main__":
    main()
