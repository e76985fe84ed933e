"""The form of attention on a GPU."""

from onnx2jax.core import Attention, Composite, Node, Value
from onnx2jax.rewrite.common.blocks import in_blocks
from onnx2jax.rewrite.rules import Declined, Site


def attention_in_memory(node: Node, site: Site) -> Value | Declined | None:
    """Computes very long attention in large blocks, so that its memory grows linearly with its length."""
    match node:
        case Node(Composite(Attention())):
            return in_blocks(node, site.target.block_bytes, "its scores fit in memory")
    return None
