"""The operators SVMRegressor and SVMClassifier.

Their attributes hold a support vector machine as libsvm stores it: the vectors are sorted by class, and
there is a binary classifier for each pair of classes.
"""

from collections.abc import Sequence

import numpy as np

from onnx2jax import core
from onnx2jax.core import Value
from onnx2jax.core.dtypes import INT32, Array
from onnx2jax.ops.attributes import as_indices, as_matrix, check_length, one_of
from onnx2jax.ops.ml.linear import products
from onnx2jax.ops.ml.row_blocks import in_row_blocks
from onnx2jax.ops.ml.scores import as_rows, both_classes, final_scores, label
from onnx2jax.ops.products.distance import squared_distances
from onnx2jax.ops.registry import ML, operator

# Expanding |x - v|² into products costs an RBF kernel a relative error of about epsilon * gamma * |v|².
_MAX_EXPANDED_EXPONENT = 50

# libsvm's limits for probabilities. Its iteration stops well short of the solution, so they show in results.
_MIN_PROBABILITY = 1e-7
_TOLERANCE = 0.005
_MAX_SWEEPS = 100


@operator("SVMRegressor", domain=ML)
def svm_regressor(
    x: Value,
    *,
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    n_supports: int = 0,
    one_class: int = 0,
    post_transform: str = "NONE",
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
) -> Value:
    """The prediction of a support vector machine. Without support vectors it is linear in the features."""
    check_length("rho", rho, 1)
    x = as_rows(x)
    if n_supports:
        check_length("coefficients", coefficients, n_supports)
        vectors, weights = (
            _read_vectors(support_vectors, n_supports, x),
            as_matrix("coefficients", coefficients, 1),
        )
        (y,) = in_row_blocks(
            lambda rows: [products(_kernel(rows, vectors, kernel_type, kernel_params), weights)],
            x,
            n_supports,
        )
    else:
        y = products(x, as_matrix("coefficients", coefficients, 1))
    y += rho[0]
    if one_class:
        y = core.where(y > 0, core.constant(1, y.dtype), -1)
    return final_scores(y, post_transform)


@operator("SVMClassifier", domain=ML)
def svm_classifier(
    x: Value,
    *,
    classlabels_ints: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
    coefficients: Sequence[float] = (),
    kernel_params: Sequence[float] = (),
    kernel_type: str = "LINEAR",
    post_transform: str = "NONE",
    prob_a: Sequence[float] = (),
    prob_b: Sequence[float] = (),
    rho: Sequence[float] = (),
    support_vectors: Sequence[float] = (),
    vectors_per_class: Sequence[int] = (),
) -> tuple[Value, Value]:
    """The label, for which each pair of classes votes, and the pairs' margins or the probabilities."""
    labels = one_of(classlabels_ints=classlabels_ints, classlabels_strings=classlabels_strings)
    x, classes = as_rows(x), len(labels)
    if not any(vectors_per_class):
        check_length("rho", rho, 1, classes)
        scores = products(x, as_matrix("coefficients", coefficients, classes)) + rho[0]
        return label(labels, core.argmax(scores, 1)), final_scores(scores, post_transform)

    pairs, counts = classes * (classes - 1) // 2, as_indices("vectors_per_class", vectors_per_class)
    check_length("vectors_per_class", counts, classes)
    check_length("coefficients", coefficients, (classes - 1) * sum(vectors_per_class))
    check_length("rho", rho, pairs)
    check_length("prob_a", prob_a, 0, pairs)
    check_length("prob_b", prob_b, len(prob_a))
    vectors = _read_vectors(support_vectors, sum(vectors_per_class), x)
    weights = as_matrix("coefficients", coefficients, classes - 1)

    def classify(rows: Value) -> list[Value]:
        scores = _margins(_kernel(rows, vectors, kernel_type, kernel_params), weights, counts)
        scores += core.constant(rho, x.dtype)
        votes = core.reduce_sum(_against_each(core.convert(scores > 0, INT32), classes), 2)
        if prob_a:
            odds = scores * core.constant(prob_a, x.dtype) + core.constant(prob_b, x.dtype)
            chances = core.clip(core.sigmoid(-odds), _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
            scores = _couple(_against_each(chances, classes), classes)
        elif classes == 2:
            scores = both_classes(scores, post_transform, is_probability=False)
        return [core.argmax(votes, 1), scores]

    winners, scores = in_row_blocks(classify, x, classes * max(int(counts.max()), classes))
    return label(labels, winners), final_scores(scores, post_transform)


def _read_vectors(support_vectors: Sequence[float], count: int, x: Value) -> Array:
    """The support vectors as the rows of a matrix, which must be as wide as the input."""
    vectors = as_matrix("support_vectors", support_vectors, count)
    core.check_shape("the input", x, (x.shape[0], vectors.shape[1]))
    return vectors


def _kernel(x: Value, vectors: Array, kernel_type: str, parameters: Sequence[float]) -> Value:
    """The kernel function of each row and each support vector, as [rows, vectors]."""
    core.check_choice("kernel_type", kernel_type, ("LINEAR", "POLY", "RBF", "SIGMOID"))
    check_length("kernel_params", parameters, 0, 3)
    gamma, offset, degree = parameters or (0, 0, 0)
    if kernel_type == "LINEAR":
        return products(x, vectors)
    if kernel_type == "RBF":
        return core.exp(-gamma * _squared_distances(x, vectors, gamma))
    base = gamma * products(x, vectors) + offset
    if kernel_type == "SIGMOID":
        return core.tanh(base)
    return core.integer_pow(base, int(degree)) if degree % 1 == 0 else core.binary("pow", base, degree)


def _squared_distances(x: Value, vectors: Array, gamma: float) -> Value:
    """The squared distance from each row to each support vector.

    It uses a matrix product where that is accurate enough, and otherwise sums a feature at a time.
    """
    centre = vectors.mean(axis=0).astype(np.float32)
    norms = np.square(vectors - centre).sum(axis=1)
    if gamma * norms.max() <= _MAX_EXPANDED_EXPONENT:
        x = x - core.constant(centre, x.dtype)
        squares = core.reduce_sum(x * x, 1, keepdims=True) + core.constant(norms, x.dtype)
        return squares - products(x, 2 * (vectors - centre))
    return squared_distances(x, core.constant(vectors, x.dtype))


def _margins(kernel: Value, coefficients: Array, counts: Array) -> Value:
    """The margin of each pair of classes, as [rows, pairs], before its intercept is added.

    Each support vector has a coefficient against each class but its own.
    """
    offsets = np.arange(counts.max())
    exists = offsets < counts[:, None]
    members = np.where(exists, (counts.cumsum() - counts)[:, None] + offsets, 0)
    by_class = core.gather(kernel, [core.constant(members, INT32)], 1, in_range=True)
    weights = core.constant(coefficients[:, members] * exists, kernel.dtype)
    sums = core.moveaxis(core.dot(by_class, weights, ([2], [2]), ([1], [1])), 1, 0)  # [rows, class, rival]
    first, second = (core.constant(side, INT32) for side in np.triu_indices(len(counts), 1))
    of_first = core.gather(sums, [first, second - 1], 1, in_range=True)
    return of_first + core.gather(sums, [second, first], 1, in_range=True)


def _against_each(first_wins: Value, classes: int) -> Value:
    """Spreads the pairs' results over [rows, i, j]: how far i beats j, from 0 to 1, and 0 where i is j."""
    first, second = np.triu_indices(classes, 1)
    source = np.full((classes, classes), 2 * len(first))
    source[first, second], source[second, first] = np.arange(2 * len(first)).reshape(2, -1)
    outcomes = core.pad_axis(core.concat([first_wins, 1 - first_wins], 1), 1, 0, 1)
    return core.gather(outcomes, [core.constant(source, INT32)], 1, in_range=True)


def _couple(wins: Value, classes: int) -> Value:
    """Class probabilities from pairwise ones, by coordinate descent on p·Qp (Wu, Lin and Weng, 2004).

    The sweeps are a scan that idles once every row has settled, since a while loop has no gradient.
    """
    identity = core.constant(np.eye(classes), wins.dtype)
    losses = core.transpose(wins, (0, 2, 1))
    q = identity * core.reduce_sum(losses * losses, 2, keepdims=True) - wins * losses

    def inner(a: Value, b: Value) -> Value:
        return core.reduce_sum(a * b, -1, keepdims=True)

    def descend(p: Value, qp: Value, unit: Value, q_row: Value) -> list[Value]:
        step = (inner(p, qp) - inner(unit, qp)) / inner(unit, q_row)
        return [(p + step * unit) / (1 + step), (qp + step * q_row) / (1 + step)]

    def sweep(p: Value) -> list[Value]:
        qp = core.reduce_sum(q * p[:, None], 2)
        settled = core.reduce_max(abs(qp - inner(p, qp)), 1, keepdims=True) < _TOLERANCE / classes
        better, _ = core.scan(descend, [p, qp], [identity, core.moveaxis(q, 1, 0)], classes)
        return [core.reduce_min(settled), core.where(settled, p, better)]

    def sweep_unless(done: Value, p: Value) -> Sequence[Value]:
        return core.cond(done, lambda: [done, p], lambda: sweep(p))

    uniform = core.full(wins.shape[:2], 1 / classes, wins.dtype)
    return core.scan(sweep_unless, [core.constant(False), uniform], [], _MAX_SWEEPS)[1]
