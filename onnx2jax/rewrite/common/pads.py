"""Merges a Pad into the convolution after it, as files that come from TensorFlow need."""

from dataclasses import replace

from onnx2jax import core
from onnx2jax.core import Conv, Node, Pad, Value
from onnx2jax.rewrite.rules import Site, only_on


@only_on(Conv)
def fold_pads(node: Node, site: Site) -> Value | None:
    """Lets a convolution add the zeros around its image itself, which saves a copy of the image."""
    match node:
        case Node(Conv() as op, (Value(Pad(((0, 0), *pads, (0, 0))), (x, fill)), kernel)):
            amounts = [n for pair in (*pads, *op.pads) for n in pair]
            if (
                fill.data is not None
                and fill.data == 0
                and all(isinstance(n, int) and n >= 0 for n in amounts)
            ):
                both = tuple((a + c, b + d) for (a, b), (c, d) in zip(pads, op.pads, strict=True))
                return core.apply(replace(op, pads=both), x, kernel)
    return None
