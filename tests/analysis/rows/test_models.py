"""The proof on published models, PyTorch exports and scikit-learn conversions."""

import functools
import warnings

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import (
    cluster,
    compose,
    decomposition,
    ensemble,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
)
from sklearn.pipeline import make_pipeline

from engine.analysis.rows import RowProof
from tests import zoo
from tests.analysis.rows import reference


def read_graph(path) -> onnx.ModelProto:
    return onnx.load(path, load_external_data=False)


MODELS = {
    "minilm": zoo.minilm,
    "basic_pitch": zoo.basic_pitch,
    "distilgpt2": zoo.distilgpt2,
    **{
        f"{model.__name__}_{exporter}": functools.partial(model, exporter)
        for model in (zoo.resnet18, zoo.distilbert)
        for exporter in zoo.EXPORTERS
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_model_is_batchable(name):
    path = MODELS[name]()
    model, rng = read_graph(path), np.random.default_rng(0)
    proof = RowProof(model)
    assert proof.refusal is None
    assert set(proof.input_axes.values()) == {0}
    make_feed = functools.partial(reference.make_random_feed, model, proof, rng)
    assert (
        reference.check_batched_runs(
            reference.create_session(str(path)), proof, make_feed, [[1, 2]], 1e-3
        )
        == 1
    )


def test_magika_is_batchable():
    proof, rng = RowProof(read_graph(zoo.magika())), np.random.default_rng(0)
    assert proof.general == {"target_label": 0}

    def make_feed(row_count):
        return {"bytes": rng.integers(0, 257, (row_count, 2048), np.int32)}

    assert reference.check_batched_runs(
        reference.create_session(str(zoo.magika())), proof, make_feed, [[1, 2]], 1e-3
    )


def test_minilm_is_proven_for_all_lengths():
    assert RowProof(read_graph(zoo.minilm())).general == {"last_hidden_state": 0}


def test_silero_has_its_state_rows_on_the_second_axis():
    model, rng = read_graph(zoo.silero()), np.random.default_rng(0)
    proof = RowProof(model)
    assert proof.input_axes == {"input": 0, "state": 1, "sr": None}

    def make_feed(row_count):
        return reference.make_random_feed(model, proof, rng, row_count, 576) | {
            "sr": np.array(16000)
        }

    assert reference.prove_feed(proof, make_feed(1)) == {"output": 0, "stateN": 1}
    assert reference.check_batched_runs(reference.create_session(model), proof, make_feed) == len(
        reference.ROW_COUNTS
    )


@pytest.mark.parametrize(
    ("model", "expected_operator"),
    [(zoo.minilm_int8, "(DynamicQuantizeLinear)"), (zoo.piper, "(RandomNormalLike)")],
)
def test_row_dependent_model_is_refused(model, expected_operator):
    assert expected_operator in RowProof(read_graph(model())).refusal.reason


ESTIMATORS = [
    ensemble.RandomForestClassifier(5),
    ensemble.RandomForestRegressor(5),
    ensemble.GradientBoostingClassifier(n_estimators=5),
    ensemble.AdaBoostClassifier(n_estimators=3),
    ensemble.BaggingClassifier(n_estimators=3),
    linear_model.LogisticRegression(),
    linear_model.Ridge(),
    linear_model.SGDClassifier(loss="log_loss"),
    svm.SVC(),
    svm.LinearSVC(),
    svm.SVR(),
    naive_bayes.GaussianNB(),
    neighbors.KNeighborsClassifier(3),
    neural_network.MLPClassifier(4, max_iter=5),
    cluster.KMeans(3),
    make_pipeline(
        impute.SimpleImputer(),
        preprocessing.StandardScaler(),
        preprocessing.PolynomialFeatures(),
        decomposition.PCA(3),
        preprocessing.Normalizer(),
        linear_model.LogisticRegression(),
    ),
]


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda e: type(e).__name__)
def test_scikit_learn_estimator_is_batchable(estimator, classes):
    rng = np.random.default_rng(0)
    samples = rng.normal(size=(40, 4)).astype(np.float32)
    with warnings.catch_warnings(action="ignore"):
        if "random_state" in estimator.get_params():
            estimator.set_params(random_state=0)
        model = to_onnx(estimator.fit(samples, np.arange(40) % classes), samples, target_opset=18)
    proof = RowProof(model)
    assert proof.refusal is None
    assert set(proof.general.values()) == {0}
    assert reference.check_batched_runs(
        reference.create_session(model),
        proof,
        lambda row_count: {"X": np.float32(rng.normal(size=(row_count, 4)))},
    )


def test_pipeline_with_string_columns_is_batchable():
    rng = np.random.default_rng(0)

    def make_feed(row_count):
        colors = rng.choice(["red", "green", "blue"], (row_count, 1)).astype(object)
        return {"color": colors, "size": np.float32(rng.normal(size=(row_count, 1)))}

    columns = compose.make_column_transformer(
        (preprocessing.OneHotEncoder(), [0]), (preprocessing.MinMaxScaler(), [1])
    )
    pipeline = make_pipeline(columns, linear_model.LogisticRegression())
    pipeline.fit(np.hstack(list(make_feed(30).values())), ["yes", "no"] * 15)
    types = [("color", StringTensorType([None, 1])), ("size", FloatTensorType([None, 1]))]
    model = to_onnx(pipeline, initial_types=types, target_opset=18)
    proof = RowProof(model)
    assert proof.general == {"output_label": 0, "output_probability": 0}
    assert reference.check_batched_runs(reference.create_session(model), proof, make_feed) == len(
        reference.ROW_COUNTS
    )
