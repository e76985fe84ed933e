"""Corrects choices that XLA on a CPU makes about what to keep in memory and what to compute again."""

from onnx2jax import core
from onnx2jax.core import Binary, Broadcast, Elementwise, Node, Unary, Value
from onnx2jax.rewrite.rules import Site, only_on

_LARGE_BROADCAST = 2**18
_WORTH_STORING = 2**12
_LONG_CHAIN = 64
_MANY_SOURCES = 3  # reading so many tensors again takes as long as storing their sum


@only_on(Elementwise)
def store_reduced(node: Node, site: Site) -> Value | None:
    """Keeps an elementwise result that is reduced and also used whole, as before a normalisation.

    XLA would compute it again for each user, and with it the sum of all residual layers before it.
    The steps of a softmax are left to XLA, which fuses them well.
    """
    if not node.varies or site.used_once(y := node.outputs[0]):
        return None
    if node.op == Unary("exp") and node.inputs[0].op == Binary("sub_peak"):
        return None
    ops = [user and user.op for user in site.users[y]]
    reductions = sum(isinstance(op, core.Reduce) for op in ops)
    return core.stored(y) if 0 < reductions < len(ops) and Binary("sub_peak") not in ops else None


def store_residuals(node: Node, site: Site) -> Value | None:
    """Keeps an elementwise result of several tensors that has several users, such as a residual stream.

    XLA would compute it again for each, so that a layer's loops would redo those of all layers before it.
    """
    if not node.varies or not isinstance(node.op, Elementwise | core.Reshape | core.Slice | core.Transpose):
        return None
    y, whole = node.outputs[0], (x for x in node.inputs if x.node.varies and not isinstance(x.op, Broadcast))
    sources = list(dict.fromkeys(source for x in whole for source in site.memo.get(x, [x])))
    ops = [user and user.op for user in dict.fromkeys(site.users[y])]
    is_shared = len(ops) > 1 and Binary("sub_peak") not in ops  # XLA fuses a softmax well
    if is_shared and len(sources) >= _MANY_SOURCES and core.at_most(_WORTH_STORING, y.size):
        return core.stored(y)
    site.memo[y] = sources[:_MANY_SOURCES]
    return None


def cut_long_chains(node: Node, site: Site) -> Value | None:
    """Ends a loop after many elementwise steps. XLA's time to fuse and compile one grows with its square."""
    if not node.varies or not isinstance(node.op, Elementwise | core.Reshape | core.Transpose | Broadcast):
        return None
    y, chain = node.outputs[0], max((site.memo.get(x, ()) for x in node.inputs), key=len)
    if len(chain) < _LONG_CHAIN or not isinstance(node.op, Elementwise):
        site.memo[y] = (*chain[-_LONG_CHAIN:], y)
        return None
    if site.target.keeps_barriers:
        return core.stored(y)
    is_true = core.stored(core.constant(True))  # nothing is fused across a branch
    return core.cond(is_true, lambda: [y], lambda: [core.full(y.shape, 0, y.dtype)])[0]


@only_on(core.Concat)
def store_appended(node: Node, site: Site) -> Value | None:
    """Keeps a concatenation that is both an output and used, as a cache is. XLA would make it twice."""
    if not (isinstance(node.op, core.Concat) and node.varies):
        return None
    users = site.users[y := node.outputs[0]]
    return core.stored(y) if None in users and any(users) and core.at_most(_WORTH_STORING, y.size) else None


@only_on(Elementwise)
def repeat_broadcasts(node: Node, site: Site) -> Value | None:
    """Gives each user its own broadcast of, say, an attention mask. XLA would store a shared one in full.

    The source of each copy lies behind one more barrier than the last, so that nothing merges them again.
    """

    def own(x: Value) -> Value:
        match x:
            case Value(Broadcast() as op, sources) if x.node.varies and not site.used_once(x):
                if core.at_most(_LARGE_BROADCAST, x.size):
                    site.memo[x] = [core.stored(*site.memo.get(x, sources))]
                    return core.apply(op, *site.memo[x])
        return x

    operands = tuple(map(own, node.inputs))
    return None if operands == node.inputs else core.apply(node.op, *operands)
