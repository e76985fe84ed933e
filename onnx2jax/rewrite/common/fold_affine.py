"""Folds a scale and a shift per channel into the convolution before them.

That is an inference BatchNormalization. The folded kernel depends on weights alone, so it is computed once.
"""

from onnx2jax import core
from onnx2jax.core import Binary, Node, Value, dtypes
from onnx2jax.rewrite.rules import Declined, Site, only_on

_LARGE_KERNEL = 2**16  # elements; its sums are so long that one more step after them costs nothing


@only_on(Binary)
def fold_affine(node: Node, site: Site) -> Value | Declined | None:
    """Moves a per-channel scale into the kernel of the convolution before it, and merges added shifts.

    A 16-bit scale stays, since it may be there to keep the kernel within its range. BatchNormalization
    computes in float32. It folds into a 16-bit convolution where results are stored in 16 bits, since
    elsewhere it would cost a rounding of the kernel and save nothing. With generated kernels, the scale of a
    large weight stays too, so that the model holds that weight once.
    """
    if node.outputs[0].dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
        return None
    match node.op, _with_vector(node, site):
        case Binary("add" | "mul" as name), (x, vector) if found := _shifted_convolution(x, site):
            conv, shift = found
            if name == "add":
                return None if shift is None else core.convert(conv, x.dtype) + (shift + vector)
            if site.target.kernels and core.at_most(_LARGE_KERNEL, conv.inputs[1].size):
                return Declined("a generated kernel scales its sums, and so needs no copy of the weight")
            y = core.convert(_scaled(conv, vector), x.dtype)
            return y if shift is None else y + shift * vector
    return None


def _shifted_convolution(x: Value, site: Site) -> tuple[Value, Value | None] | None:
    """Reads `x` as a convolution plus an optional shift per channel, which gets the type of `x`."""
    match x:
        case Value(core.Conv() | core.ConvTranspose(groups=1), (_, kernel)):
            return None if kernel.node.varies else (x, None)
        case Value(Binary("add")) if pair := _with_vector(x.node, site):
            found = _shifted_convolution(pair[0], site)
            return found and (found[0], pair[1] if found[1] is None else found[1] + pair[1])
        case Value(core.Convert(dtypes.FLOAT32), (half,)) if half.dtype in dtypes.HALF_FLOATS:
            if site.target.stores_halves and site.used_once(half):
                found = _shifted_convolution(half, site)
                return found and (found[0], None if found[1] is None else core.widen(found[1]))
    return None


def _scaled(conv: Value, scale: Value) -> Value:
    x, kernel = conv.inputs
    return core.apply(conv.op, x, core.convert(core.convert(kernel, scale.dtype) * scale, x.dtype))


def _with_vector(node: Node, site: Site) -> tuple[Value, Value] | None:
    """Reads the operands as a tensor with no other use, and a vector of weights repeated for each pixel."""
    for operands in (node.inputs, node.inputs[::-1]):
        match operands:
            case x, Value(core.Broadcast(_, axes), (source,)) if site.used_once(x) and not source.node.varies:
                if all(
                    size == 1 or axis == x.rank - 1 for size, axis in zip(source.shape, axes, strict=True)
                ):
                    return x, core.flatten(source)
    return None
