"""Published models and real exports, batched through a session."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn import decomposition, linear_model, preprocessing
from sklearn.pipeline import make_pipeline

import engine
from tests import zoo
from tests.batching.support import (
    assert_batches,
    assert_results_match,
    assert_solo_results,
    count_batched_runs,
    get_batch_sizes,
    run_queued,
)
from tests.benchmarks.workloads import MODELS
from tests.support import make_reference_runner

pytestmark = pytest.mark.usefixtures("greedy_policy", "inline_proofs")

rng = np.random.default_rng(0)
PADS = {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0}


def make_feeds(name="x"):
    return [{name: rng.normal(size=(n, 32)).astype(np.float32)} for n in [1, 2, 1, 5] * 5]


def make_text_feeds(lengths, count):
    feeds = map(zoo.minilm_inputs, zoo.sentences())
    return [feed for feed in feeds if feed["input_ids"].shape[1] in lengths][:count]


@pytest.mark.parametrize("path", [zoo.tiny_mlp, zoo.wide_mlp, zoo.forest])
def test_mlps_and_forests(one_worker, path):
    one_worker.add_graph("g", path())
    assert_batches(one_worker, path(), make_feeds())


@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.LinearRegression(),
        linear_model.LogisticRegression(),
        make_pipeline(
            preprocessing.StandardScaler(), decomposition.PCA(4), linear_model.LogisticRegression()
        ),
    ],
    ids=["regression", "classifier", "pipeline"],
)
def test_scikit_learn(one_worker, estimator):
    x = rng.normal(size=(60, 32)).astype(np.float32)
    regression = isinstance(estimator, linear_model.LinearRegression)
    estimator.fit(x, x[:, 0] if regression else np.array(["cat", "dog", "émeu"] * 20))
    source = to_onnx(estimator, x[:1], target_opset={"": 21, "ai.onnx.ml": 3})
    one_worker.add_graph("g", source)
    assert_solo_results(one_worker, source, make_feeds("X"))
    assert "Linear" in one_worker.describe("g").batching.reason
    one_worker.add_graph("g", source, tolerance=1e-5, replace=True)
    assert_batches(one_worker, source, make_feeds("X"), 1e-5)


def test_minilm_at_equal_lengths(one_worker):
    one_worker.add_graph("g", zoo.minilm(), threads=1)
    assert_batches(one_worker, zoo.minilm(), make_text_feeds([12], 12))


def test_minilm_on_sentences_of_mixed_length(one_worker):
    one_worker.add_graph("g", zoo.minilm(), batching=engine.Batching(pad=PADS), threads=1)
    feeds = make_text_feeds(range(9, 20), 60)
    assert_solo_results(one_worker, zoo.minilm(), feeds, 1e-4, rounds=2)
    assert sum(get_batch_sizes(one_worker).values()) <= 2 * 5
    assert one_worker.describe("g").batching.padding


def test_minilm_with_a_mask_padded_wrongly(one_worker):
    one_worker.add_graph(
        "g", zoo.minilm(), batching=engine.Batching(pad=PADS | {"attention_mask": 1})
    )
    assert_solo_results(one_worker, zoo.minilm(), make_text_feeds(range(14, 17), 8), 1e-4)
    assert not one_worker.describe("g").batching.padding


@pytest.mark.parametrize("assume", [False, True])
def test_int8_minilm_is_never_batched(one_worker, assume):
    one_worker.add_graph(
        "g", zoo.minilm_int8(), batching=engine.Batching(assume_independent=assume)
    )
    assert_solo_results(one_worker, zoo.minilm_int8(), make_text_feeds([12], 4))
    assert get_batch_sizes(one_worker) == {1: 4}
    batching = one_worker.describe("g").batching
    assert not batching.enabled
    assert ("differed" if assume else "DynamicQuantizeLinear") in batching.reason


@pytest.mark.parametrize(("rates", "is_batched"), [((16000, 16000), True), ((16000, 8000), False)])
def test_exactly_two_silero_jobs(one_worker, rates, is_batched):
    feeds = [
        {
            "input": rng.normal(0, 0.1, (1, 576 if rate == 16000 else 288)).astype(np.float32),
            "state": rng.normal(size=(2, 1, 128)).astype(np.float32),
            "sr": np.array(rate),
        }
        for rate in rates
    ]
    one_worker.add_graph("g", zoo.silero())
    assert_solo_results(one_worker, zoo.silero(), feeds, rounds=3)
    assert (
        (count_batched_runs(one_worker) >= 3) if is_batched else not count_batched_runs(one_worker)
    )


def test_rounding_that_a_model_magnifies_past_the_tolerance_is_not_served(one_worker):
    feeds = [{"bytes": rng.integers(0, 2, (1, 2048), np.int32)} for _ in range(4)]
    one_worker.add_graph("g", zoo.magika(), threads=1, tolerance=1e-4)
    assert_solo_results(one_worker, zoo.magika(), feeds, 1.1e-4, rounds=2)


def test_a_model_that_magnifies_rounding_on_constant_input_stops_batching_in_advance(one_worker):
    one_worker.add_graph("g", zoo.magika(), threads=1, tolerance=1e-4)
    assert_solo_results(one_worker, zoo.magika(), MODELS["magika"].load().jobs[:1] * 4, rounds=2)
    assert "nearly constant input" in one_worker.describe("g").batching.reason
    constant_feeds = [{"bytes": np.full((1, 2048), byte, np.int32)} for byte in (0, 32, 65, 255)]
    for feed in constant_feeds:
        feed["bytes"][0, 3] = 10
    assert_solo_results(one_worker, zoo.magika(), constant_feeds, rounds=2)


@pytest.mark.parametrize("exporter", zoo.EXPORTERS)
@pytest.mark.parametrize("export", [zoo.resnet18, zoo.distilbert])
def test_pytorch_exports_are_batched_and_equal_pytorch(one_worker, export, exporter):
    path = export(exporter)
    inputs, outputs = zoo.reference(path)
    one_worker.add_graph("g", path)

    def select_row(tensors, i):
        return {name: value[i : i + 1] for name, value in tensors.items()}

    row_indices = [0, 1, 2] * 3  # one job more than a batch's checks, so one has a batched result
    feeds = [select_row(inputs, i) for i in row_indices]
    for i, result in zip(row_indices, run_queued(one_worker, feeds), strict=True):
        assert_results_match(result, select_row(outputs, i), 1e-3)
    assert_results_match(result, make_reference_runner(path)(feeds[-1]))
    assert get_batch_sizes(one_worker)[9] == 1
    assert one_worker.describe("g").batching.enabled
