"""Greedy decoding of a list of requests by the engine, by thread pools and by onnxruntime-genai.

Each `measure_*` function returns the seconds taken, and the tokens of each request.
"""

import asyncio
import functools
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import batched

import numpy as np
import onnxruntime as ort

import engine
from tests.benchmarks.machine import CORE_COUNT


@dataclass(frozen=True)
class Request:
    tokens: list[int]  # The prompt and any tokens generated so far.
    output_count: int
    arrival_seconds: float = 0
    cached_count: int = 0
    state: dict = field(default_factory=dict)  # The caches, including cross-attention ones.


class Decoder:
    """A model, and its steps on plain onnxruntime."""

    def __init__(self, path):
        self.path, self.variables = path, engine.infer_cache_variables(path)
        self.get_session = functools.cache(self._create_session)
        self.get_genai_model = functools.cache(self._create_genai_model)
        self.input_shapes = {spec.name: spec.shape for spec in self.get_session(1).get_inputs()}

    def make_inputs(self, new_tokens, cached_count):
        length = cached_count + len(new_tokens)
        inputs = {
            "input_ids": np.array([new_tokens]),
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(cached_count, length)[None],
        }
        return {name: value for name, value in inputs.items() if name in self.input_shapes}

    def run_step(self, request, thread_count=1):
        """Return `request` with one more token."""
        state = {name: each.initial for name, each in self.variables.items()} | request.state
        inputs = self.make_inputs(request.tokens[request.cached_count :], request.cached_count)
        names = ["logits", *(variable.update for variable in self.variables.values())]
        logits, *caches = self.get_session(thread_count).run(names, inputs | state)
        return replace(
            request,
            tokens=[*request.tokens, int(logits[0, -1].argmax())],
            cached_count=len(request.tokens),
            state=state | dict(zip(self.variables, caches, strict=True)),
        )

    def generate_tokens(self, request, thread_count=1):
        start = len(request.tokens)
        for _ in range(request.output_count):
            request = self.run_step(request, thread_count)
        return request.tokens[start:]

    def _create_session(self, thread_count):
        options = ort.SessionOptions()
        options.intra_op_num_threads = thread_count
        return ort.InferenceSession(self.path, options, ["CPUExecutionProvider"])

    def _create_genai_model(self, thread_count):
        import onnxruntime_genai as genai

        config = genai.Config(str(self.path.parent))
        options = {"session_options": {"intra_op_num_threads": thread_count}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        return genai.Model(config)


def _measure_coroutines(coroutines):
    async def gather_tokens():
        start_time = time.perf_counter()
        tokens = await asyncio.gather(*coroutines)
        return time.perf_counter() - start_time, tokens

    return asyncio.run(gather_tokens())


def measure_engine(decoder, session, requests):
    async def generate_tokens(stream, request):
        await asyncio.sleep(request.arrival_seconds)
        tokens, cached_count = list(request.tokens), request.cached_count
        with stream:
            for _ in range(request.output_count):
                inputs = decoder.make_inputs(tokens[cached_count:], cached_count)
                outputs, cached_count = await stream.run_graph_async("g", inputs), len(tokens)
                tokens.append(int(outputs["logits"][0, -1].argmax()))
        return tokens[len(request.tokens) :]

    streams = [session.open_stream() for _ in requests]
    for stream, request in zip(streams, requests, strict=True):
        if request.state:
            stream.restore_state(request.state)
    return _measure_coroutines(list(map(generate_tokens, streams, requests, strict=True)))


def measure_loop(decoder, requests, *, thread_count):
    start_time = time.perf_counter()
    tokens = [decoder.generate_tokens(request, thread_count) for request in requests]
    return time.perf_counter() - start_time, tokens


def measure_thread_pool(decoder, requests, *, thread_count, is_sized):
    """Each step is a call to `asyncio.to_thread`, or to an executor sized to the cores."""

    async def generate_tokens(request):
        loop, start = asyncio.get_running_loop(), len(request.tokens)
        submit = functools.partial(loop.run_in_executor, pool) if is_sized else asyncio.to_thread
        for _ in range(request.output_count):
            request = await submit(decoder.run_step, request, thread_count)
        return request.tokens[start:]

    with ThreadPoolExecutor(CORE_COUNT // thread_count) as pool:
        return _measure_coroutines(list(map(generate_tokens, requests)))


def measure_genai(decoder, requests, *, thread_count, batch_size):
    """Static batches of prompts of equal length. Each starts when its last request has arrived.

    For requests that have a cache, the prefill is not timed.
    """
    import onnxruntime_genai as genai

    model = decoder.get_genai_model(thread_count)

    def run_prefill(batch):
        length = len(batch[0].tokens) + max(request.output_count for request in batch)
        parameters = genai.GeneratorParams(model)
        parameters.set_search_options(batch_size=len(batch), min_length=length, max_length=length)
        generator = genai.Generator(model, parameters)
        token_ids = np.array([request.tokens for request in batch], np.int32)
        if batch[0].cached_count:
            generator.append_tokens(np.ascontiguousarray(token_ids[:, :-1]))
            generator.generate_next_token()  # only samples; the next call runs the model
        else:
            generator.append_tokens(token_ids)
        return generator

    def run_batch(batch, generator):
        time.sleep(max(start_time + batch[-1].arrival_seconds - time.perf_counter(), 0))
        generator = generator or run_prefill(batch)
        for _ in range(max(request.output_count for request in batch)):
            generator.generate_next_token()
        return [
            generator.get_sequence(index)[len(request.tokens) :][: request.output_count].tolist()
            for index, request in enumerate(batch)
        ]

    batches = list(batched(requests, batch_size, strict=False))
    generators = [run_prefill(batch) if batch[0].cached_count else None for batch in batches]
    with ThreadPoolExecutor(CORE_COUNT // thread_count) as pool:
        start_time = time.perf_counter()
        tokens = [row for rows in pool.map(run_batch, batches, generators) for row in rows]
        return time.perf_counter() - start_time, tokens
