"""Checks shared by shape rules and operators. They reject only what is provably wrong."""

from collections.abc import Collection, Iterable, Sequence

from onnx2jax.core.dim import Shape, Size, broadcast_size, differ, require
from onnx2jax.core.dtypes import DType
from onnx2jax.core.errors import InvalidModelError, ShapeError
from onnx2jax.core.graph import TensorType, Value


def normalize_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ShapeError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def normalize_axes(axes: int | Iterable[int] | None, rank: int) -> tuple[int, ...]:
    """The axes as distinct non-negative numbers, in the order given. None means all axes."""
    given = range(rank) if axes is None else [axes] if isinstance(axes, int) else list(axes)
    result = tuple(normalize_axis(axis, rank) for axis in given)
    if len(set(result)) < len(result):
        raise ShapeError(f"the axes {list(given)} name one axis twice")
    return result


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Refuse an attribute's value unless it is one of `choices`."""
    if value not in choices:
        raise InvalidModelError(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")


def check_rank(name: str, x: Value, *ranks: int) -> None:
    if x.rank not in ranks:
        raise ShapeError(f"{name} is {x}, but must have rank {' or '.join(map(str, ranks))}")


def check_shape(name: str, x: Value | TensorType, shape: Sequence[Size]) -> None:
    if len(x.shape) != len(shape) or any(map(differ, x.shape, shape)):
        raise ShapeError(f"{name} is {x}, but must have shape {list(shape)}")


def check_sizes(shape: Shape) -> Shape:
    for size in shape:
        if not isinstance(size, int):
            require(size)
        elif not 0 <= size < 2**63:
            raise ShapeError(f"{list(shape)} is not a possible shape")
    return shape


def common_dtype(what: str, *operands: TensorType) -> DType:
    if any(x.dtype != operands[0].dtype for x in operands):
        raise ShapeError(f"{what} needs operands of one type, not {' and '.join(map(str, operands))}")
    return operands[0].dtype


def common_shape(what: str, *shapes: Shape) -> Shape:
    """The one shape that all `shapes` must have. For each axis a number is preferred to a symbolic size."""
    result = shapes[0]
    for shape in shapes[1:]:
        if shape != result:
            if len(shape) != len(result) or any(map(differ, shape, result)):
                raise ShapeError(f"{what} needs equal shapes, not {list(result)} and {list(shape)}")
            result = tuple(b if isinstance(b, int) else a for a, b in zip(result, shape, strict=True))
    return result


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    result: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, start=len(result) - len(shape)):
            merged = broadcast_size(result[axis], size)
            if merged is None:
                listed = " with ".join(str(list(shape)) for shape in shapes)
                raise ShapeError(f"cannot broadcast {listed}: {result[axis]} is not {size}")
            result[axis] = merged
    return tuple(result)
