"""Folds a scale and a shift per channel into the convolution before them.

That is an inference BatchNormalization. The folded kernel depends on weights alone, so it is computed once.
"""

from onnx2jax import core
from onnx2jax.core import Binary, Node, Value, dtypes
from onnx2jax.rewrite.rules import Site


def fold_affine(node: Node, site: Site) -> Value | None:
    match node.op, _with_vector(node, site):
        case Binary("mul"), (conv, scale) if _can_fold(conv):
            return _scaled(conv, scale)
        case Binary("add" | "mul" as name), (Value(Binary("add")) as shifted, vector):
            match _with_vector(shifted.node, site):
                case conv, shift if _can_fold(conv):
                    return (
                        conv + (shift + vector) if name == "add" else _scaled(conv, vector) + shift * vector
                    )
    return None


def _can_fold(x: Value) -> bool:
    match x:
        case Value(core.Conv() | core.ConvTranspose(groups=1), (_, kernel)):
            return not kernel.node.varies and x.dtype in (dtypes.FLOAT32, dtypes.FLOAT64)
    return False


def _scaled(conv: Value, scale: Value) -> Value:
    x, kernel = conv.inputs
    return core.apply(conv.op, x, kernel * scale)


def _with_vector(node: Node, site: Site) -> tuple[Value, Value] | None:
    """An operand that has no other use, and the vector of weights that the other repeats for each pixel."""
    for operands in (node.inputs, node.inputs[::-1]):
        match operands:
            case x, Value(core.Broadcast(_, axes), (source,)) if site.used_once(x) and not source.node.varies:
                if all(
                    size == 1 or axis == x.rank - 1 for size, axis in zip(source.shape, axes, strict=True)
                ):
                    return x, core.flatten(source)
    return None
