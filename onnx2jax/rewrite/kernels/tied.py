"""Lets a lookup and a product share one copy of a weight, such as a language model's tied embedding."""

from onnx2jax import core
from onnx2jax.core import Gather, Node, Reshape, Transpose, Value
from onnx2jax.core.dtypes import INT32, INT64
from onnx2jax.core.kernels.ops import ToPanels
from onnx2jax.rewrite.rules import Site, only_on

_LARGE = 2**20  # elements; a smaller table is not worth the slower lookup


@only_on(Gather)
def look_up_in_panels(node: Node, site: Site) -> Value | None:
    """Gathers a table's rows from the panels that a product has made of it, so that only those are held."""
    match node:
        case Node(Gather(0, 0) as op, (table, index)) if table.rank == 2 and index.dtype in (INT32, INT64):
            if (panels := _panels_of(table, site)) is None:
                return None
            (rows, depth), width = core.static(table.shape), int(panels.shape[3])
            index = core.unsqueeze(core.convert(core.clip(index, -1, rows), INT32), -1)
            # The last panel overlaps the one before it. A bad index gives a place that is out of range too.
            panel = index / width
            column = index - core.minimum(panel * width, rows - width)
            places = core.broadcast_together(panel, core.iota(depth, INT32), column)
            found = core.apply(Gather(1, in_range=op.in_range), panels, *places)
            return core.reshape(found, node.outputs[0].shape)
    return None


def _panels_of(table: Value, site: Site) -> Value | None:
    """The panels whose columns are the rows of a large table, if a kernel reads such."""
    if not core.is_static(table.shape) or table.size < _LARGE or table.shape[0] < 64:
        return None
    found = [table]
    for step in (Transpose((1, 0)), Reshape((1, *table.shape[::-1]))):
        found = [user.outputs[0] for x in found for user in site.users.get(x, ()) if user and user.op == step]
    packings = (user for x in found for user in site.users.get(x, ()) if user)
    return next((x.outputs[0] for x in packings if isinstance(x.op, ToPanels) and x.op.word == 1), None)
