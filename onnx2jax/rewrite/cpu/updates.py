"""Keeps an update of a large buffer in place."""

from onnx2jax import core
from onnx2jax.core import Barrier, DynamicUpdate, Node, Value
from onnx2jax.rewrite.rules import Site, only_on


@only_on(Barrier)
def update_once(node: Node, site: Site) -> Value | None:
    """Writes one row of a decoder's cache with a scatter, which XLA never repeats.

    With JAX 0.10 it repeats a dynamic update for each user, even past a barrier, and copies the whole buffer
    for each. A second index, which is out of range, keeps it from turning the scatter back into an update.
    """
    match node:
        case Node(Barrier(), (Value(DynamicUpdate(axis), (buffer, row, start)),)) if row.shape[axis] == 1:
            size = buffer.shape[axis]
            places = core.stack([core.clip(start, 0, size - 1), core.constant(size, start.dtype)])
            return core.scatter(
                buffer, [places], core.broadcast_to(row, core.replaced(row.shape, axis, 2)), axis
            )
    return None
