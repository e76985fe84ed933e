"""The rewrites for XLA on a CPU, by phase."""

from collections.abc import Mapping, Sequence

from onnx2jax.rewrite.common.simplify import simplify
from onnx2jax.rewrite.cpu.attention import attention_in_cache, divide_late
from onnx2jax.rewrite.cpu.byte_products import byte_products
from onnx2jax.rewrite.cpu.conv_choice import choose_convolutions
from onnx2jax.rewrite.cpu.few_queries import few_queries
from onnx2jax.rewrite.cpu.few_rows import few_rows
from onnx2jax.rewrite.cpu.fusion_limits import (
    cut_long_chains,
    repeat_broadcasts,
    store_appended,
    store_reduced,
    store_residuals,
)
from onnx2jax.rewrite.cpu.pooling import pool_by_slices, short_sums
from onnx2jax.rewrite.cpu.updates import update_once
from onnx2jax.rewrite.cpu.wide import concat_in_groups, share_slices
from onnx2jax.rewrite.rules import Rewrite

REWRITES: Mapping[str, Sequence[Rewrite]] = {
    "heads": (divide_late,),
    "forms": (attention_in_cache,),
    "integers": (byte_products,),
    "choices": (
        choose_convolutions,
        pool_by_slices,
        short_sums,
        few_rows,
        few_queries,
        update_once,
    ),
    "storage": (
        store_reduced,
        store_residuals,
        store_appended,
        cut_long_chains,
        simplify,
        repeat_broadcasts,
        share_slices,
        concat_in_groups,
    ),
}
