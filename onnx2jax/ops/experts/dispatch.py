"""Sending tokens through the experts that they chose, with shapes that do not depend on the choice.

A *route* is one token's visit to one expert. Routes to the same expert are grouped into *tiles* of equal
size, and a loop runs one tile at a time. So only the chosen experts' weights are read, one expert's are
unpacked at a time, and the arithmetic is at most about twice that of the routes themselves.
"""

from collections.abc import Callable
from typing import TypeAlias

from onnx2jax import core
from onnx2jax.core import Size, Value
from onnx2jax.core.dtypes import INT32

Expert: TypeAlias = Callable[[Value, Value], Value]  # from its number and rows of tokens, to as many rows

_MAX_TILE = 256  # rows, beyond which a product gets no faster
_POLYMORPHIC_TILE = 16


def through_experts(expert: Expert, count: int, x: Value, choices: Value) -> Value:
    """Runs each row of `x` through the k distinct experts, among `count`, that it has in `choices`.

    `x` is [tokens, width], and the result is [tokens, k, width].
    """
    (tokens, k), width = choices.shape, x.shape[1]
    choices = core.convert(choices, INT32)
    if core.at_most(tokens * k, count):
        rows = core.reshape(core.broadcast_to(x[:, None], (tokens, k, width)), (tokens * k, 1, width))
        (results,) = core.scan(
            lambda *route: [expert(*route)], [], [core.flatten(choices), rows], tokens * k, recompute=True
        )
        return core.reshape(results, (tokens, k, width))

    tiles, size = _tiling(tokens, k, count)
    owners, tile, row = _seats(choices, count, tiles, size)
    token = core.broadcast_to(core.iota(tokens, INT32), choices.shape, [0])
    seated = core.scatter(core.full((tiles, size), 0, INT32), [tile, row], token)

    def run_tile(owner: Value, rows: Value) -> tuple[Value, ...]:
        unused = core.full(rows.shape, 0, rows.dtype)
        return core.cond(
            owner < count, lambda: [core.reshape(expert(owner, rows), rows.shape)], lambda: [unused]
        )

    (results,) = core.scan(
        run_tile, [], [owners, core.gather(x, [seated], in_range=True)], tiles, recompute=True
    )
    return core.gather(results, [tile, row], in_range=True)


def _tiling(tokens: Size, k: Size, count: int) -> tuple[Size, Size]:
    """The number of tiles that suffices for any choice, and their size: an expert's mean share of routes."""
    guide = core.guide.get()
    routes = k * (tokens if guide is None else guide.bound_of(tokens))
    size = core.min_size(core.max_size(core.ceil_div(routes, count), 1), _MAX_TILE)
    if guide is None and not isinstance(size, int):  # JAX cannot reason about a symbolic divisor
        size = _POLYMORPHIC_TILE
    return (routes + count * (size - 1)) // size, size


def _seats(choices: Value, count: int, tiles: Size, size: Size) -> tuple[Value, Value, Value]:
    """Assigns routes to tiles. It returns each tile's expert, each route's tile, and its row there.

    A tile that is not needed gets the expert `count`.
    """
    visits = core.reduce_sum(core.one_hot(choices, count, 2, INT32), 1)
    earlier = core.gather(core.cumulative("sum", visits, 0) - visits, [choices], 1, batch=1, in_range=True)
    needed = (core.reduce_sum(visits, 0) + (size - 1)) / size
    ends = core.cumulative("sum", needed, 0)
    owners = core.reduce_sum(core.convert(ends <= core.iota(tiles, INT32)[:, None], INT32), 1)
    first = core.gather(ends - needed, [choices], in_range=True)
    return owners, first + earlier / size, core.binary("rem", earlier, size)
