"""Convolves the parts of a large image whose channels have been joined, so that the join is never stored."""

from itertools import accumulate

from onnx2jax import core
from onnx2jax.core import Concat, Conv, Node, Value
from onnx2jax.core.dtypes import FLOAT32
from onnx2jax.rewrite.common.whole_sums import needs_whole_sums
from onnx2jax.rewrite.kernels.batches import LARGE
from onnx2jax.rewrite.kernels.regions import is_sized
from onnx2jax.rewrite.rules import Declined, Site, only_on

_MIN_CHANNELS = 32  # of a part; a kernel with a shorter sum spends its time on its results


@only_on(Conv)
def convolve_parts(node: Node, site: Site) -> Value | Declined | None:
    """Adds up a convolution of each part. Each kernel adds the sum so far as it would a residual."""
    match node:
        case Node(Conv(groups=1) as op, (Value(Concat(axis), parts) as x, kernel)) if axis == x.rank - 1:
            if x.dtype != FLOAT32 or kernel.node.varies or not (is_sized(node) and site.used_once(x)):
                return None
            sizes = [int(part.shape[axis]) for part in parts]
            if x.size * FLOAT32.itemsize < LARGE or min(sizes) < _MIN_CHANNELS:
                return Declined("the image or a part of it is small")
            if (len(parts) - 1) * node.outputs[0].size > x.size:
                return Declined("the partial sums would be larger than the join")
            if needs_whole_sums(node, site.users):
                return Declined("its sums must be whole, which the parts would not know")
            first, *rest = (
                core.apply(op, part, core.narrow(kernel, -2, end - size, size))
                for part, size, end in zip(parts, sizes, accumulate(sizes), strict=True)
            )
            return sum(rest, first)
    return None
