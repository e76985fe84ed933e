"""Operators that measure a tensor, or rearrange its elements."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, Value, dtypes
from onnx2jax.ops.registry import Count, Int, Ints, Sizes, Static, operator


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return core.constant(x.shape[start:end], dtypes.INT64)


@operator("Size")
def size_of(x: Value) -> Value:
    return core.constant(x.size, dtypes.INT64)


@operator("Reshape", since=5)
def reshape(x: Value, shape: Static, *, allowzero: int = 0) -> Value:
    if (guide := core.guide.get()) is not None and shape.data is None:
        return _reshape(x, _computed_shape(x, shape, bool(allowzero), guide), bool(allowzero))
    return _reshape(x, core.read_sizes(shape), bool(allowzero))


@operator("Reshape", since=1)
def reshape_1(x: Value, *, shape: Sequence[int] = ()) -> Value:
    return _reshape(x, shape, allow_zero=False)


def _reshape(x: Value, shape: Sequence[Size], allow_zero: bool) -> Value:
    """Reshapes by ONNX's rules. Only a literal 0 copies a size or -1 infers one: a symbol is taken as is."""
    if allow_zero:
        return core.reshape(x, shape)
    if 0 in shape[x.rank :]:
        raise ShapeError(f"cannot reshape {x} to {list(shape)}: a 0 copies an axis that does not exist")
    for axis, size in enumerate(shape):
        if isinstance(size, core.Dim):
            core.require(size - (core.min_size(x.shape[axis], 1) if axis < x.rank else 1))
    return core.reshape(x, [x.shape[axis] if size == 0 else size for axis, size in enumerate(shape)])


def _computed_shape(x: Value, shape: Value, allow_zero: bool, guide: core.Guide) -> list[Size]:
    """The target shape as bounded sizes, where the program resolves a 0 or a -1 that it computes.

    That is left out where the entry is a size that the graph has already, which must keep its symbol.
    """
    entries = core.scalars(shape)
    unknown = [i for i, n in enumerate(entries) if n.data is None and not guide.is_defined(n)]
    for i, n in enumerate(entries[: 0 if allow_zero else x.rank]):
        if i in unknown or core.element(n) == 0:
            entries[i] = core.where(core.equal(n, 0), x.shape[i], n)
    if unknown and -1 not in map(core.element, entries):
        rest = core.maximum(abs(core.reduce_prod(core.stack(entries))), 1)
        for i in unknown:
            entries[i] = core.where(core.equal(entries[i], -1), x.size / rest, entries[i])
    return list(map(core.read_size, entries))


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    if not -x.rank <= axis <= x.rank:
        raise ShapeError(f"cannot flatten {x} at axis {axis}")
    return core.reshape(x, (core.product(x.shape[:axis]), core.product(x.shape[axis:])))


@operator("Squeeze", since=13)
def squeeze(x: Value, axes: Ints | None = None) -> Value:
    if axes is None:  # unlike ==, a test for 0 raises Undecided if a symbolic size could be 1
        axes = [axis for axis, size in enumerate(x.shape) if not size - 1]
    return core.squeeze(x, axes)


@operator("Squeeze", since=1)
def squeeze_1(x: Value, *, axes: Sequence[int] = ()) -> Value:
    return squeeze(x, axes or None)


@operator("Unsqueeze", since=13)
def unsqueeze(x: Value, axes: Ints) -> Value:
    return core.unsqueeze(x, axes)


@operator("Unsqueeze", since=1)
def unsqueeze_1(x: Value, *, axes: Sequence[int]) -> Value:
    return core.unsqueeze(x, axes)


@operator("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return core.transpose(x, reversed(range(x.rank)) if perm is None else perm)


@operator("Concat")
def concat(*xs: Value, axis: int = 1) -> Value:
    return core.concat(xs, axis)


@operator("Split", since=13)
def split_parts(
    x: Value, sizes: Sizes | None = None, *, axis: int = 0, num_outputs: int | None = None, output_count: int
) -> list[Value]:
    """Without `sizes` the parts are equal, except that `num_outputs` allows a smaller last one."""
    whole = x.shape[core.normalize_axis(axis, x.rank)]
    if num_outputs is not None:
        if sizes is not None:
            raise InvalidModelError("give either the input split or the attribute num_outputs, not both")
        core.check_choice("num_outputs", num_outputs, [output_count])
        part = core.ceil_div(whole, num_outputs)
        sizes = [*[part] * (num_outputs - 1), whole - part * (num_outputs - 1)]
    elif not sizes:
        sizes = [whole // output_count] * output_count
    if len(sizes) != output_count or any(core.exceeds(0, size) for size in sizes):
        raise ShapeError(f"cannot split axis {axis} of {x} into {output_count} parts of sizes {list(sizes)}")
    return core.split(x, sizes, axis)


@operator("Split", since=1)
def split_1(
    x: Value, sizes: Sizes | None = None, *, axis: int = 0, split: Sequence[int] = (), output_count: int
) -> list[Value]:
    return split_parts(x, sizes or split, axis=axis, output_count=output_count)


@operator("Expand", since=8)
def expand(x: Value, shape: Sizes) -> Value:
    return core.broadcast_to(x, core.broadcast_shapes(x.shape, shape))


@operator("Tile", since=6)
def tile(x: Value, repeats: Sizes) -> Value:
    if len(repeats) != x.rank:
        raise ShapeError(f"cannot tile {x} by {list(repeats)}: there must be a count for each axis")
    copies: list[Size] = []
    axes: list[int] = []
    for count, size in zip(repeats, x.shape, strict=True):
        copies += [size] if count == 1 else [count, size]
        axes.append(len(copies) - 1)
    shape = [count * size for count, size in zip(repeats, x.shape, strict=True)]
    return core.reshape(core.broadcast_to(x, copies, axes), shape)


@operator("Tile", since=1)
def tile_1(x: Value, tiles: Count, axis: Int) -> Value:
    return tile(x, core.replaced((1,) * x.rank, core.normalize_axis(axis, x.rank), tiles))
