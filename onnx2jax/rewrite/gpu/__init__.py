"""The rewrites for XLA on a GPU, by phase. A TPU has none of its own, and uses these."""

from collections.abc import Mapping, Sequence

from onnx2jax.rewrite.gpu.attention import attention_in_memory
from onnx2jax.rewrite.gpu.integer_products import int8_products, integer_convolutions
from onnx2jax.rewrite.rules import Rewrite

REWRITES: Mapping[str, Sequence[Rewrite]] = {
    "forms": (attention_in_memory,),
    "integers": (integer_convolutions, int8_products),
}
NEEDED: Sequence[Rewrite] = (integer_convolutions,)  # a program cannot run without these
