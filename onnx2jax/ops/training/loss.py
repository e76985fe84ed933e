"""Losses over class labels. The classes lie along axis 1, and a negative label counts from the end."""

from onnx2jax import core
from onnx2jax.core import ShapeError, Value, dtypes
from onnx2jax.ops.registry import operator


def _counted(scores: Value, labels: Value, ignore_index: int | None) -> Value:
    """Which samples take part in the loss."""
    if scores.rank < 2:
        raise ShapeError(f"the scores are {scores}, but need an axis of samples and one of classes")
    shape = core.without(scores.shape, [1])
    core.check_shape("the target", labels, shape)
    if ignore_index is None:
        return core.full(shape, True, dtypes.BOOL)
    return core.not_equal(core.reshape(core.convert(labels, dtypes.INT64), shape), ignore_index)


@operator("NegativeLogLikelihoodLoss", since=12)
def negative_log_likelihood_loss(
    x: Value,
    target: Value,
    weight: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Value:
    core.check_choice("reduction", reduction, ("none", "sum", "mean"))
    counted = _counted(x, target, ignore_index)
    labels = core.reshape(target, counted.shape)
    labels = core.wrap_index(labels if ignore_index is None else core.where(counted, labels, 0), x.shape[1])
    picked = core.gather(core.moveaxis(x, 1, -1), [labels], -1, batch=labels.rank)
    losses = core.where(counted, -core.widen(picked), 0)
    shares = core.convert(counted, losses.dtype)
    if weight is not None:
        core.check_shape("the weight", weight, (x.shape[1],))
        shares = core.where(counted, core.convert(core.gather(weight, [labels]), losses.dtype), 0)
        losses = losses * shares
    if reduction != "none":
        losses = core.reduce_sum(losses)
    return core.convert(losses / core.reduce_sum(shares) if reduction == "mean" else losses, x.dtype)


@operator("SoftmaxCrossEntropyLoss", since=12)
def softmax_cross_entropy_loss(
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Value, Value]:
    """The negative log-likelihood of the labels under the softmax of the scores.

    An ignored sample's scores are replaced, so that its gradient is 0 even if they are not finite.
    """
    counted = core.unsqueeze(_counted(scores, labels, ignore_index), 1)
    log_probabilities = core.softmax(core.where(counted, core.widen(scores), 0), 1, log=True)
    loss = negative_log_likelihood_loss(
        log_probabilities, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return core.convert(loss, scores.dtype), core.softmax(scores, 1, log=True)
