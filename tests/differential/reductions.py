"""Cases of reductions, the softmax family and the normalisations."""

import numpy as np

from tests.differential.case import FLOATS, exclude

_REDUCTIONS = ("Sum", "Prod", "Max", "Min", "Mean", "SumSquare", "L1", "L2", "LogSum", "LogSumExp")


def reduce(c):
    name = "Reduce" + c.pick(*_REDUCTIONS)
    x = c.values(c.shape(), c.dtype(name, FLOATS) if "Log" in name else c.dtype(name))
    x = np.asarray(abs(x)) if name == "ReduceLogSum" else x
    x = np.asarray(np.sign(x)) if name == "ReduceProd" and x.size > 8 else x
    if name in ("ReduceMax", "ReduceMin") and x.size:
        x = c.with_nan_as_extreme(x, name == "ReduceMax")
    is_extreme = name in ("ReduceMax", "ReduceMin") and x.size == 0
    exclude(is_extreme and x.dtype.name in ("int64", "uint64"), "the extreme of no elements needs x64")
    axes = c.maybe(c.axes(x.ndim, least=0), 0.8)
    is_of_none = any(x.shape[axis] == 0 for axis in axes or range(x.ndim))
    exclude(name == "ReduceMean" and x.dtype.kind == "f" and is_of_none, "the mean of none is undefined")
    operand = c.sizes(axes) if c.schema(name).max_input > 1 else None
    keepdims, noop = c.flag(), c.flag()
    is_plain_exp = name == "ReduceLogSumExp" and ((noop and not axes) or x.dtype == np.float16)
    exclude(is_plain_exp and (abs(x) > 700).any(), "ONNX Runtime takes a plain exponential, which overflows")
    c.node(name, x, operand, axes=axes or None, keepdims=keepdims, noop_with_empty_axes=noop)


def arg_reduce(c):
    name = c.pick("ArgMax", "ArgMin")
    x = c.with_nan_as_extreme(c.values(c.shape(1), c.dtype(name), 2), name == "ArgMax")
    axis = c.maybe(c.axis(x.ndim), 0.8)
    exclude(x.shape[axis or 0] == 0, "an empty axis has no extreme")
    c.node(name, x, axis=axis, keepdims=c.flag(), select_last_index=c.flag())


def long_extreme(c):
    """Over so many elements that XLA hands the reduction to a library."""
    name = c.pick("ReduceMax", "ReduceMin", "ArgMax", "ArgMin")
    x = c.values(c.pick([4, 1100], [1100, 4], [4500]))
    x.flat[c.several(3, 0, x.size - 1)] = np.nan
    c.nan_acts_as, axis = np.inf if "Max" in name else -np.inf, c.axis(x.ndim)
    c.node(name, x, c.sizes([axis]) if c.schema(name).max_input > 1 else None, axis=axis, axes=[axis])


def cumulative(c):
    x = c.values(c.shape(1), c.dtype("CumSum"))
    c.node(
        "CumSum", x, c.sizes(c.axis(x.ndim), c.pick("int32", "int64")), exclusive=c.flag(), reverse=c.flag()
    )


def top_k(c):
    x = c.values(c.shape(1), c.dtype("TopK"), 3)
    axis = c.axis(x.ndim)
    k = c.between(0, x.shape[axis])
    exclude(k == 0 and c.opset < 10, "the attribute must be positive")
    c.node("TopK", x, c.sizes([k]) if c.opset >= 10 else None, outputs=2, k=k, axis=axis, largest=c.flag())


def softmax(c):
    name = c.pick("Softmax", "LogSoftmax", "Hardmax")
    x = c.values(c.shape(1), c.dtype(name))
    axis = c.maybe(c.axis(x.ndim), 0.8 if x.ndim > 1 else 1)
    c.node(name, x if x.dtype == np.float16 else x * x.dtype.type(c.pick(1, 1, 60)), axis=axis)


def loss(c):
    name = c.pick("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
    x = c.values(c.shape(2, empty=0))
    labels = c.rng.integers(0, x.shape[1], [x.shape[0], *x.shape[2:]])
    weights = c.maybe(abs(c.values(x.shape[1:2])) + 0.5)
    ignored = c.maybe(c.between(0, 3))
    exclude((labels == ignored).all(), "a mean of no losses is undefined")
    c.node(name, x, labels, weights, reduction=c.pick(None, "none", "sum"), ignore_index=ignored)


def _spread(c, shape, dtype):
    """Far apart, since a small variance magnifies rounding errors."""
    size = int(np.prod(shape))
    step = c.pick(0.5, 200 / size, 2000 / size) if size and np.dtype(dtype) == np.float16 else 0.5
    return ((c.rng.permutation(size).reshape(shape) - size / 2) * step).astype(dtype)


def _epsilon(c):
    return c.pick(None, 1e-3, 0.5)


def batch_norm(c):
    x = _spread(c, c.shape(2), c.dtype("BatchNormalization"))
    scale, bias, mean, variance = (c.values(x.shape[1:2], x.dtype) for _ in range(4))
    training = c.opset >= 14 and x.size > 0 and c.chance(0.3)
    is_lone = training and x.size == x.shape[1] and x.dtype == np.float16
    exclude(is_lone, "ONNX Runtime scales before it subtracts, so a lone element does not cancel")
    large = np.where(abs(mean.astype(float) * scale) > 1e4, mean, np.nan)
    cancels = x.dtype == np.float16 and not training and (np.moveaxis(x, 1, -1) == large).any()
    exclude(cancels, "both engines scale before they subtract, so a large mean leaves its rounding behind")
    c.node(
        "BatchNormalization",
        *(x, scale, bias, mean, abs(variance) + 0.5),
        outputs=3 if training else 1,
        epsilon=_epsilon(c),
        momentum=c.maybe(0.75),
        training_mode=int(training),
    )


def channel_norm(c):
    name = c.pick("InstanceNormalization", "GroupNormalization")
    groups, (batch, channels, *space) = c.between(1, 2), c.shape(3, empty=0)
    x = _spread(c, [batch, groups * channels, *space], c.dtype(name))
    exclude(np.prod(space) == 1, "ONNX Runtime scales before it subtracts, so a lone element does not cancel")
    scale, bias = (c.values(x.shape[1:2], x.dtype) for _ in range(2))
    c.node(name, x, scale, bias, epsilon=_epsilon(c), num_groups=groups)


def layer_norm(c):
    name = c.pick("LayerNormalization", "RMSNormalization")
    x = _spread(c, c.shape(1), c.dtype(name))
    axis = c.axis(x.ndim)
    exclude(0 in x.shape[axis:], "the mean of none is undefined")
    scale, bias = (c.values(c.pick(x.shape[axis:], c.stretchable(x.shape)), x.dtype) for _ in range(2))
    outputs = c.between(1, c.schema(name).max_output)
    bias = c.maybe(bias) if name == "LayerNormalization" else None
    is_empty = any(y is not None and y.size == 0 for y in (scale, bias))
    exclude(is_empty and x.dtype == np.float16, "ONNX Runtime fails on an empty float16 scale or bias")
    c.node(name, x, scale, bias, outputs=outputs, axis=axis, epsilon=_epsilon(c))


def lp_norm(c):
    x = c.values(c.shape(1), c.dtype("LpNormalization"))
    c.node("LpNormalization", x, axis=c.maybe(c.axis(x.ndim)), p=c.pick(None, 1, 2))


def mean_variance_norm(c):
    x = _spread(c, c.several(4, 2, 3), "float32")
    c.node("MeanVarianceNormalization", x, axes=c.maybe(c.axes(4, least=2)))


def local_response_norm(c):
    numbers = {key: c.maybe(c.pick(0.5, 1.0, 2.0)) for key in ("alpha", "beta", "bias")}
    c.node("LRN", c.values(c.shape(4, 4, empty=0)), size=c.pick(1, 3, 5), **numbers)


FAMILIES = {
    "reductions": (*[reduce] * 6, arg_reduce, long_extreme, cumulative, top_k),
    "softmax": (*[softmax] * 4, loss),
    "normalisations": (
        *[batch_norm, channel_norm, layer_norm] * 2,
        *(lp_norm, mean_variance_norm, local_response_norm),
    ),
}
