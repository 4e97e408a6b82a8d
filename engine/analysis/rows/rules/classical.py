"""Rules for the operators that scikit-learn and similar libraries are converted to.

Most of them read a vector as one sample, so the rows must be the first axis of a matrix.
"""

from engine.analysis.rows.sizes import create_unique_symbol
from engine.analysis.rows.step import ALL_OPERANDS, Result, Step, register_ml_rule, register_rule
from engine.analysis.rows.values import Dim, Shape

_ONE_SAMPLE = "reads a vector as the features of one sample"


def _get_sample_dim(step: Step) -> Dim:
    shape = step.get_shape()
    if len(shape) == 1:
        step.require_non_row_dims(*shape, reason=_ONE_SAMPLE)
        return 1
    step.get_shape(rank=2)
    return step.get_batch_dim()


@register_ml_rule("Imputer Scaler")
def infer_per_feature(step: Step) -> Shape:
    uniform = all(step.count_attribute_items(name) <= 1 for name in step.node.attributes)
    if not uniform:
        _get_sample_dim(step)
    return step.get_shape()


@register_ml_rule("Normalizer")
def infer_normalizer(step: Step) -> Shape:
    _get_sample_dim(step)
    return step.get_shape()


@register_ml_rule("OneHotEncoder")
def infer_one_hot_encoder(step: Step) -> Shape:
    return (*step.get_shape(), step.count_attribute_items("cats_int64s", "cats_strings"))


@register_ml_rule("FeatureVectorizer", rows=ALL_OPERANDS)
def infer_feature_vectorizer(step: Step) -> Shape:
    for index in step.list_operands():
        step.get_shape(index, rank=2)
    return (step.get_batch_dim(ALL_OPERANDS), sum(step.get_attribute("inputdimensions")))


@register_ml_rule("LinearClassifier SVMClassifier TreeEnsembleClassifier")
def infer_classifier(step: Step) -> Result:
    samples = _get_sample_dim(step)
    classes = step.count_attribute_items(
        "classlabels_ints", "classlabels_int64s", "classlabels_strings"
    )
    if step.node.op.endswith("LinearClassifier"):
        scores = step.count_attribute_items("intercepts")
        is_score_count_known = scores == classes or (scores, classes) == (1, 2)
    elif step.node.op.endswith("SVMClassifier"):
        # Without probabilities there is a score for each pair of classes.
        is_score_count_known = classes in (2, 3) or step.count_attribute_items("prob_a") > 0
    else:
        is_score_count_known = True
    shapes: list[Shape] = [
        (samples,),
        (samples, classes if is_score_count_known else create_unique_symbol(1)),
    ]
    return shapes


@register_ml_rule("LinearRegressor SVMRegressor TreeEnsemble TreeEnsembleRegressor")
def infer_regressor(step: Step) -> Shape:
    default = create_unique_symbol(1) if "Tree" in step.node.op else 1
    return (
        _get_sample_dim(step),
        step.get_attribute("targets") or step.get_attribute("n_targets") or default,
    )


@register_ml_rule("ZipMap")
def infer_zip_map(step: Step) -> Shape:
    """The list of maps is treated as a vector."""
    return (_get_sample_dim(step),)


@register_rule("TfIdfVectorizer")
def infer_tf_idf(step: Step) -> Shape:
    samples, width = _get_sample_dim(step), max(step.get_attribute("ngram_indexes")) + 1
    return (samples, width) if len(step.get_shape()) == 2 else (width,)


@register_rule("StringNormalizer")
def infer_string_normalizer(step: Step) -> Shape:
    if step.count_attribute_items("stopwords"):
        step.refuse("drops rows that hold a stop word")
    step.require_non_row_dims(*step.get_shape()[:-1])
    return step.get_shape()
