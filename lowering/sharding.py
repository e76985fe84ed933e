"""Lets a graph run on arrays whose types carry a sharding: on Explicit mesh axes, or inside `shard_map`."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

_Result = TypeVar("_Result")


def on_explicit_axes(arrays: Iterable[object]) -> list[jax.Array]:
    """The arrays that are on Explicit mesh axes. Under `vmap` their types may hide that they are split."""
    return [x for x in arrays if isinstance(x, jax.Array) and jax.typeof(x).sharding.mesh.explicit_axes]


def by_rows(function: Callable[..., _Result], *arguments: object) -> _Result:
    """Calls a function whose results all have the rows of its second argument on their first axis.

    On Explicit mesh axes XLA chooses the shardings inside it, and the results are split as those rows are.
    """
    if not (placed := on_explicit_axes(jax.tree.leaves(arguments))):
        return function(*arguments)
    mesh, rows = jax.typeof(placed[0]).sharding.mesh, jax.typeof(arguments[1]).sharding.spec[:1]
    layout = NamedSharding(mesh, PartitionSpec(*rows))
    result: _Result = jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=layout)(
        *arguments
    )
    return result


def sharding_like(
    shape: Sequence[int], sources: Iterable[jax.Array], mesh: jax.sharding.AbstractMesh
) -> NamedSharding:
    """The sharding of a result, which is split along each axis that has the size of a source's split axis.

    An ONNX graph does not say which axis is the batch. A wrong guess costs a transfer, and changes no value.
    """
    spec: list[str | tuple[str, ...] | None] = [None] * len(shape)
    used: set[str] = set()
    for x in sources:
        for axis, names in enumerate(jax.typeof(x).sharding.spec):
            wanted = {names} if isinstance(names, str) else set(names or ())
            matches = [i for i, size in enumerate(shape) if size == x.shape[axis] and spec[i] is None]
            if wanted and matches and used.isdisjoint(wanted):
                spec[axis if axis in matches else matches[0]] = names
                used |= wanted
    return NamedSharding(mesh, PartitionSpec(*spec))


def varying_like(arrays: Iterable[jax.Array], sources: Iterable[jax.Array]) -> list[jax.Array]:
    """Marks `arrays` as varying over every mesh axis that one of `sources` varies over.

    `shard_map` requires such matching types, for example of a loop's state and of a branch's results.
    """
    axes = frozenset().union(*map(_varying_axes, sources))
    return [
        lax.pcast(x, tuple(sorted(missing)), to="varying") if (missing := axes - _varying_axes(x)) else x
        for x in arrays
    ]


def _varying_axes(x: jax.Array) -> frozenset[str]:
    return frozenset(jax.typeof(x).manual_axis_type.varying)
