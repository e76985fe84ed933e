"""Limits that bring a quick refusal of a hostile or damaged file. Each is far above any real model."""

from onnx2jax.core import UnsupportedError

MAX_NESTING = 32  # subgraphs and function calls, one inside another
MAX_NODES = 1_000_000  # after inlining functions
BYTES_PER_NODE = 256  # names and attributes that inlining repeats count as further nodes
MAX_RANK = 64
MAX_SPARSE_BYTES = 2**31  # of all sparse tensors together, once dense


def check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise UnsupportedError(f"the model has more than {limit:,} {what}, which is the limit")


def check_nesting(depth: int) -> None:
    check_limit("levels of nested subgraphs and functions", depth, MAX_NESTING)


def check_node_count(count: int) -> None:
    check_limit("nodes after inlining", count, MAX_NODES)


def check_rank(rank: int) -> None:
    check_limit("axes in a tensor", rank, MAX_RANK)
