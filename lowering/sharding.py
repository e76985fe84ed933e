"""Lets a graph run on arrays whose types carry a sharding: on Explicit mesh axes, or inside `shard_map`."""

from collections.abc import Iterable, Sequence

import jax
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec


def on_explicit_axes(arrays: Iterable[object]) -> list[jax.Array]:
    """Those on Explicit mesh axes. Under `vmap` they may be split without their type showing it."""
    return [x for x in arrays if isinstance(x, jax.Array) and jax.typeof(x).sharding.mesh.explicit_axes]


def sharding_like(
    shape: Sequence[int], sources: Iterable[jax.Array], mesh: jax.sharding.AbstractMesh
) -> NamedSharding:
    """For a result of `shape`: split along each axis that has the size of a split axis of the sources.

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
    """Inside `shard_map`, a loop's state and a branch's results must be typed to vary as their sources do."""
    axes = frozenset().union(*map(_varying_axes, sources))
    return [
        lax.pcast(x, tuple(sorted(missing)), to="varying") if (missing := axes - _varying_axes(x)) else x
        for x in arrays
    ]


def _varying_axes(x: jax.Array) -> frozenset[str]:
    return frozenset(jax.typeof(x).manual_axis_type.varying)
