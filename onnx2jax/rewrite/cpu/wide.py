"""Keeps a Split or a Concat of very many pieces quick to compile.

XLA on a CPU takes about 10 ms for each distinct kernel, and more than in proportion for one of many operands.
Kernels that are equal it compiles once.
"""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import Concat, Node, Slice, Value, dtypes
from onnx2jax.rewrite.rules import Site, only_on

_MANY = 128  # more than any form of a convolution slices a tensor into
_GROUP = 32


@only_on(Slice)
def share_slices(node: Node, site: Site) -> Value | None:
    """Hides where each of a tensor's many slices starts, so that those of one size are the same kernel."""
    match node:
        case Node(Slice(starts, sizes), (x,)) if (
            x.node.varies and len(users := site.users.get(x, ())) >= _MANY
        ):
            if (axis := _cut_axis(node.op, x)) is None:
                return None
            if x not in site.memo:
                pieces = (user.op for user in users if user and isinstance(user.op, Slice))
                places = sorted({int(op.starts[a]) for op in pieces if (a := _cut_axis(op, x)) is not None})
                site.memo[x] = ()
                site.memo.update(((x, n), [start]) for n, start in zip(places, _hidden(places), strict=True))
            hidden = site.memo.get((x, starts[axis]))
            return core.dynamic_slice(x, axis, hidden[0], sizes[axis]) if hidden else None
    return None


def _cut_axis(op: core.Op, x: Value) -> int | None:
    """The axis along which `op` slices a run of elements from `x`, or None if it does anything else."""
    if (
        not isinstance(op, Slice)
        or set(op.steps) != {1}
        or not core.is_static((*op.starts, *op.sizes, *x.shape))
    ):
        return None
    cut = [axis for axis, size in enumerate(op.sizes) if size != x.shape[axis]]
    return cut[0] if len(cut) == 1 else None


def _hidden(numbers: Sequence[int]) -> Sequence[Value]:
    """The numbers as values that XLA cannot fold.

    They come from a branch, since JAX 0.10 would fuse a constant into its user even past a barrier.
    """
    return core.cond(
        core.stored(core.constant(True)),
        lambda: [core.constant(n, dtypes.INT32) for n in numbers],
        lambda: [core.constant(0, dtypes.INT32)] * len(numbers),
    )


@only_on(Concat)
def concat_in_groups(node: Node, site: Site) -> Value | None:
    match node:
        case Node(Concat(axis), pieces) if len(pieces) >= _MANY and node.varies:
            groups = (core.concat(pieces[i : i + _GROUP], axis) for i in range(0, len(pieces), _GROUP))
            return core.concat([core.stored(x) for x in groups], axis)
    return None
