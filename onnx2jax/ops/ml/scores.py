"""The first and last steps that linear models, tree ensembles and support vector machines share.

They read their input as rows of features, and turn raw scores into final scores and labels.
"""

import math

from onnx2jax import core
from onnx2jax.core import Value
from onnx2jax.core.dtypes import FLOAT32, INT32, Array

POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")


def as_rows(x: Value) -> Value:
    """The features as a matrix of floats. A vector is one row."""
    core.check_rank("the input", x, 1, 2)
    core.check_kind("a model", x.type, "if")
    return core.widen(x if x.rank == 2 else x[None])


def transform(scores: Value, post_transform: str) -> Value:
    core.check_choice("post_transform", post_transform, POST_TRANSFORMS)
    match post_transform:
        case "SOFTMAX":
            return core.softmax(scores, -1)
        case "LOGISTIC":
            return core.sigmoid(scores)
        case "SOFTMAX_ZERO":
            return core.softmax(core.where(abs(scores) <= 1e-7, -math.inf, scores), -1)
        case "PROBIT":
            return math.sqrt(2) * _inverse_erf(2 * scores - 1)
    return scores


def final_scores(scores: Value, post_transform: str) -> Value:
    """The scores as the operators return them: float32, whatever they were computed in."""
    return core.convert(transform(scores, post_transform), FLOAT32)


def both_classes(score: Value, post_transform: str, *, is_probability: bool) -> Value:
    """Two columns from the one score of a binary classifier, which is the second class's.

    The first is 1 - score for a probability and -score for a margin. A transform tells which it is.
    """
    is_probability = is_probability if post_transform == "NONE" else post_transform == "PROBIT"
    return core.concat([1 - score if is_probability else -score, score], 1)


def label(labels: Array, index: Value) -> Value:
    return core.gather(core.constant(labels), [core.convert(index, INT32)], in_range=True)


def _inverse_erf(x: Value) -> Value:
    """The inverse of erf by Winitzki's approximation, which ONNX's other implementations use.

    It is good to 2e-3.
    """
    a = 0.147
    is_tiny = abs(x) < 1e-4  # there the function is linear, and the square root has no derivative
    safe = core.where(is_tiny, 0.5, x)
    log = core.unary("log1p", -safe * safe)
    shift = 2 / (math.pi * a) + log / 2
    total = core.sqrt(shift * shift - log / a) + abs(shift)
    square = core.where(shift > 0, -log / a / total, total)  # the root minus `shift`, without cancellation
    return core.where(is_tiny, x * (math.sqrt(math.pi) / 2), core.unary("sign", x) * core.sqrt(square))
