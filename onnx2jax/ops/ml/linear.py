"""Linear models."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Value
from onnx2jax.core.dtypes import Array
from onnx2jax.ops.attributes import as_matrix, check_length, one_of
from onnx2jax.ops.ml.scores import as_rows, both_classes, final_scores, label
from onnx2jax.ops.registry import ML, operator


def products(x: Value, vectors: Array) -> Value:
    """The inner product of each row of `x` with each row of `vectors`."""
    return x @ core.constant(vectors.T, x.dtype)


def _affine(x: Value, coefficients: Sequence[float], intercepts: Sequence[float], targets: int) -> Value:
    """The score of each target: its coefficients times the features, plus its intercept.

    Coefficients that are left once each target has one per feature are ignored, as in ONNX Runtime.
    """
    check_length("intercepts", intercepts, 0, targets)
    vectors, features = as_matrix("coefficients", coefficients, targets), x.shape[1]
    if isinstance(features, int) and 0 < features < vectors.shape[1]:
        vectors = as_matrix("coefficients", coefficients[: targets * features], targets)
    y = products(x, vectors)
    return y + core.constant(intercepts, y.dtype) if intercepts else y


@operator("LinearRegressor", domain=ML)
def linear_regressor(
    x: Value,
    *,
    coefficients: Sequence[float] = (),
    intercepts: Sequence[float] = (),
    post_transform: str = "NONE",
    targets: int = 1,
) -> Value:
    return final_scores(_affine(as_rows(x), coefficients, intercepts, targets), post_transform)


@operator("LinearClassifier", domain=ML)
def linear_classifier(
    x: Value,
    *,
    coefficients: Sequence[float],
    intercepts: Sequence[float] = (),
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    multi_class: int = 0,
    post_transform: str = "NONE",
) -> tuple[Value, Value]:
    """The label and the scores of a linear model. `multi_class` says how it was trained, and is unused."""
    labels = one_of(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    x = as_rows(x)
    count = len(intercepts) or (1 if len(coefficients) == int(x.shape[1]) else len(labels))
    scores = _affine(x, coefficients, intercepts, count)
    if count == 1 and len(labels) == 2:
        winner = scores[:, 0] > 0
        scores = both_classes(scores, post_transform, is_probability=True)
    else:
        check_length("the list of class labels", labels, count)
        winner = core.argmax(scores, 1)
    return label(labels, winner), final_scores(scores, post_transform)
