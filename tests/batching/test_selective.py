"""Selective batching through a session: any shapes share a run, and each job gets its solo bits."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import engine
from tests import zoo
from tests.batching.support import (
    assert_results_match,
    assert_solo_results,
    count_batched_runs,
    get_batch_sizes,
    run_queued,
    submit_queued,
)
from tests.support import TIMEOUT_SECONDS, make_reference_runner, parse_model, wait_until

pytestmark = pytest.mark.usefixtures("greedy_policy")

WIDTH = 520  # Its square matrix is over the 1 MB from which mixed lengths share a queue.
rng = np.random.default_rng(0)


def make_model(body, inputs=f"float[batch, time, {WIDTH}] x", outputs="float[] y"):
    model = parse_model(f"graph ({inputs}) => ({outputs}) {{ {body} }}")
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    weights = rng.standard_normal((WIDTH, WIDTH), np.float32)
    model.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    return model


DENSE = make_model("a = MatMul(x, w)  y = Tanh(a)")
MIXES_ROWS = make_model("a = MatMul(x, w)  m = ReduceMean(a)  b = Sub(a, m)  y = MatMul(b, w)")


def make_feeds(count):
    return [{"x": rng.standard_normal((1 + i % 2, 1 + i, WIDTH), np.float32)} for i in range(count)]


def add_compiled_graph(session, model, **options):
    session.add_graph("g", model, **options)
    session.build_graph("g")
    assert session.describe("g").batching.mode == "selective"


@pytest.mark.parametrize("model", [DENSE, MIXES_ROWS], ids=["dense", "mixes rows"])
@pytest.mark.parametrize("job_count", [2, 3, 7, 16, 21])
def test_jobs_of_any_shapes_share_runs(session, model, job_count):
    add_compiled_graph(session, model)
    assert_solo_results(session, model, make_feeds(job_count), rounds=2)
    assert count_batched_runs(session) >= 2
    assert session.describe("g").batching.mode == "selective"


def test_variants_are_compiled_in_the_background(session):
    session.add_graph("g", MIXES_ROWS)

    def runs_a_batch():
        assert_solo_results(session, MIXES_ROWS, make_feeds(4))
        return count_batched_runs(session)

    wait_until(runs_a_batch)
    assert session.stats()["graphs"]["g"]["solo_jobs"]["fallback"]


def test_describe_names_the_nodes_that_run_per_job(session):
    session.add_graph("g", MIXES_ROWS)
    batching = session.describe("g").batching
    assert batching.enabled
    assert 0.9 < batching.batched_fraction < 1
    assert any("ReduceMean" in label for label in batching.unbatched_nodes)
    assert "ReduceMean" in batching.reason


def test_modes_of_other_graphs(session):
    session.add_graph("full", zoo.wide_mlp())
    session.add_graph("off", DENSE, batching=False)
    assert session.describe("full").batching.mode == "full"
    assert session.describe("off").batching.mode == "none"


def test_equal_shapes_run_as_a_full_batch():
    with engine.Session(workers=1) as session:
        add_compiled_graph(session, DENSE)
        feeds = [{"x": rng.standard_normal((1, 3, WIDTH), np.float32)} for _ in range(40)]
        assert_solo_results(session, DENSE, feeds)
        assert get_batch_sizes(session) == {40: 1}


def test_a_failing_or_cancelled_job_affects_no_other(session):
    model = make_model("e = Gather(w, ids)  y = MatMul(e, w)", "int64[batch, time] ids")
    add_compiled_graph(session, model)
    feeds = [{"ids": rng.integers(WIDTH, size=(1, 1 + i))} for i in range(8)]
    feeds[2]["ids"][0, 1] = WIDTH
    jobs = submit_queued(session, feeds)
    is_cancelled = jobs[5].cancel()
    run_reference = make_reference_runner(model)
    for index, (job, feed) in enumerate(zip(jobs, feeds, strict=True)):
        if index == 2:
            assert "Gather" in str(job.exception(TIMEOUT_SECONDS))
        elif index != 5 or not is_cancelled:
            assert_results_match(job.result(TIMEOUT_SECONDS), run_reference(feed))
    assert count_batched_runs(session)
    assert session.describe("g").batching.mode == "selective"


def test_max_batch_size_bounds_the_rows(session):
    add_compiled_graph(session, DENSE, batching=engine.Batching(max_batch_size=4))
    feeds = [{"x": rng.standard_normal((2, 1 + i, WIDTH), np.float32)} for i in range(8)]
    assert_solo_results(session, DENSE, feeds)
    assert get_batch_sizes(session) == {2: 4}


def test_a_summary_of_a_per_job_tensor_does_not_prevent_batching(session):
    model = make_model("y = MatMul(x, w)  loss = ReduceMean<keepdims = 0>(y)")
    add_compiled_graph(session, model, summaries=["loss"])
    losses = {}
    session.register_callback("summary", lambda _, tensors: losses.update({tensors.step: tensors}))
    feeds = make_feeds(4)
    run_queued(session, feeds)
    session.flush()
    assert count_batched_runs(session)
    model.graph.output.append(onnx.ValueInfoProto(name="loss"))
    expected = [make_reference_runner(model)(feed)["loss"] for feed in feeds]
    assert [losses[step]["loss"] for step in range(4)] == expected


def test_clones_do_not_repeat_random_draws(session):
    model = make_model("a = MatMul(x, w)  y = RandomUniformLike(a)")
    add_compiled_graph(session, model)
    feeds = [{"x": np.ones((1, 1, WIDTH), np.float32)}] * 4
    draws = [result["y"].tobytes() for _ in range(3) for result in run_queued(session, feeds)]
    assert count_batched_runs(session)
    assert len(set(draws)) == len(draws)


def test_a_fixed_batch_is_batched_and_keeps_its_declared_shapes(session):
    model = make_model("a = MatMul(x, w)  y = Relu(a)", f"float[1, {WIDTH}] x")
    session.add_graph("g", model)
    info = session.describe("g")
    assert (info.batching.mode, info.inputs["x"].shape) == ("full", (1, WIDTH))
    feeds = [{"x": rng.standard_normal((1, WIDTH), np.float32)} for _ in range(24)]
    assert_solo_results(session, model, feeds, rounds=2)
    assert count_batched_runs(session)
    with pytest.raises(engine.InvalidArgumentError, match=rf"\[1, {WIDTH}\]"):
        session.run_graph("g", {"x": np.ones((2, WIDTH), np.float32)})


def test_axes_that_are_all_named_with_a_question_mark_are_batched(session):
    model = parse_model("graph (float[a, b] x) => (float[a, b] y) { y = Relu(x) }")
    for value in *model.graph.input, *model.graph.output:
        for dim in value.type.tensor_type.shape.dim:
            dim.dim_param = "?"
    session.add_graph("g", model)
    feeds = [{"x": rng.standard_normal((1, 5), np.float32)} for _ in range(24)]
    assert_solo_results(session, model, feeds, rounds=2)
    assert count_batched_runs(session)


def test_minilm_on_mixed_lengths_without_padding(session):
    add_compiled_graph(session, zoo.minilm())
    feeds = [zoo.minilm_inputs(sentence) for sentence in zoo.sentences()[:12]]
    assert_solo_results(session, zoo.minilm(), feeds)
    assert count_batched_runs(session)


def test_stats_say_why_jobs_ran_alone(session):
    session.add_graph("g", DENSE, batching=False)
    session.run_graph("g", make_feeds(1)[0])
    run_queued(session, make_feeds(5))
    solo_jobs = session.stats()["graphs"]["g"]["solo_jobs"]
    assert solo_jobs.keys() == {"empty_queue", "not_batchable"}
    assert solo_jobs["not_batchable"] >= 4
    assert sum(solo_jobs.values()) == 6
