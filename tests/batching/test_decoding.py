"""Streams of an unmodified decoder export: batched steps, and caches that grow in place."""

import numpy as np
import pytest

import engine
from tests import zoo
from tests.batching.conftest import GreedyPolicy
from tests.batching.support import count_batched_runs
from tests.support import (
    DOUBLE,
    TIMEOUT_SECONDS,
    make_reference_runner,
    occupy_workers,
    parse_model,
)
from tests.zoo.decoders import export_smollm2

LONG_PROMPT_LENGTH = 100  # Its cache is large enough to be appended to in place.


class Conversation:
    """One stream, beside the same steps on plain onnxruntime."""

    def __init__(self, session, run_reference, variables, prompt_length):
        self.stream = session.open_stream()
        self._run_reference = run_reference
        self._updates = {name: variable.update for name, variable in variables.items()}
        self.cache = {name: variable.initial for name, variable in variables.items()}
        self.tokens = np.random.default_rng(prompt_length).integers(100, 9000, (1, prompt_length))

    def make_inputs(self):
        length = next(iter(self.cache.values())).shape[2] + self.tokens.shape[1]
        return {"input_ids": self.tokens, "attention_mask": np.ones((1, length), np.int64)}

    def submit_step(self):
        return self.stream.run_graph_async("g", self.make_inputs())

    def check_step(self, job, inputs=None):
        logits = job.result(TIMEOUT_SECONDS)["logits"]
        expected = self._run_reference((inputs or self.make_inputs()) | self.cache)
        np.testing.assert_array_equal(logits, expected["logits"], strict=True)
        self.cache = {name: expected[update] for name, update in self._updates.items()}
        self.tokens = logits[:, -1:].argmax(-1)

    def run_steps(self, count):
        for _ in range(count):
            self.check_step(self.submit_step())

    def check_cache(self):
        saved = engine.read_checkpoint(self.stream.save_state()).variables
        for name, expected in self.cache.items():
            np.testing.assert_array_equal(saved[name], expected, strict=True)


@pytest.fixture(scope="module")
def decoder():
    """The session, and a function that opens a conversation with a prompt of some length."""
    path = export_smollm2()
    variables, run_reference = engine.infer_cache_variables(path), make_reference_runner(path)
    with pytest.MonkeyPatch.context() as patch, engine.Session(workers=1) as session:
        patch.setattr("engine.execution.executor.BatchPolicy", GreedyPolicy)
        session.add_graph("g", path, variables=variables)
        session.build_graph("g")
        yield session, lambda length: Conversation(session, run_reference, variables, length)


def test_streams_that_join_at_any_step_get_their_solo_logits(decoder):
    session, open_conversation = decoder
    conversations, batch_count = [], count_batched_runs(session)
    for prompt_length in 3, LONG_PROMPT_LENGTH, 1, 9, 20:
        conversations.append(open_conversation(prompt_length))
        with occupy_workers(session):
            jobs = [conversation.submit_step() for conversation in conversations]
        for conversation, job in zip(conversations, jobs, strict=True):
            conversation.check_step(job)
    assert count_batched_runs(session) >= batch_count + 4
    assert session.describe("g").batching.mode == "selective"
    for conversation in conversations:
        conversation.check_cache()


def test_a_long_cache_survives_failures_cancellation_and_restores(decoder):
    session, open_conversation = decoder
    conversation = open_conversation(LONG_PROMPT_LENGTH)
    conversation.run_steps(3)
    stream, name = conversation.stream, next(iter(conversation.cache))
    checkpoint, old_cache, old_tokens = stream.save_state(), conversation.cache, conversation.tokens

    with pytest.raises(engine.ExecutionError):
        stream.run_graph("g", conversation.make_inputs() | {"input_ids": np.array([[10**6]])})
    conversation.check_cache()
    conversation.run_steps(2)

    # A mask that is shorter than the cache makes the operator overwrite earlier positions.
    inputs = conversation.make_inputs()
    inputs["attention_mask"][:, -5:] = 0
    with occupy_workers(session):
        cancelled, earlier_value = conversation.submit_step(), stream.get_variable_async(name)
        assert cancelled.cancel()
    np.testing.assert_array_equal(earlier_value.result(), conversation.cache[name], strict=True)
    conversation.check_step(stream.run_graph_async("g", inputs), inputs)

    stream.restore_state(checkpoint)
    conversation.cache, conversation.tokens = old_cache, old_tokens
    conversation.run_steps(2)
    conversation.check_cache()


def test_another_plan_reads_a_cache_that_grew_in_place(decoder):
    _, open_conversation = decoder
    conversation = open_conversation(LONG_PROMPT_LENGTH)
    conversation.run_steps(3)
    name = next(iter(conversation.cache))
    value = conversation.stream.get_outputs("g", [name])[name]
    np.testing.assert_array_equal(value, conversation.cache[name], strict=True)


def test_cache_variables_of_a_pytorch_export():
    variables = engine.infer_cache_variables(zoo.distilgpt2())
    assert len(variables) == 12
    assert variables["past_value_5"].update == "present_value_5"
    assert variables["past_value_5"].initial.shape == (1, 12, 0, 64)


def test_cross_attention_caches_stay_inputs():
    model = parse_model("""
        decoder (float[batch, 2, past, 4] a, float[batch, 2, source, 4] b)
            => (float[batch, 2, past, 4] c, float[batch, 2, source, 4] d) {
            c = Identity(a)
            d = Identity(b)
        }""")
    for node, past, present, kind in zip(
        model.graph.node, model.graph.input, model.graph.output, ["decoder", "encoder"], strict=True
    ):
        node.input[0] = past.name = f"past_key_values.0.{kind}.key"
        node.output[0] = present.name = f"present.0.{kind}.key"
    assert list(engine.infer_cache_variables(model)) == ["past_key_values.0.decoder.key"]


def test_a_model_without_a_cache_is_refused():
    with pytest.raises(engine.InvalidModelError, match=r"no past_key_values.*'x'"):
        engine.infer_cache_variables(DOUBLE)
