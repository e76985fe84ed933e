"""Moving blocks of an image into its channels and back."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Size, Value
from onnx2jax.ops.registry import Ints, Sizes, operator
from onnx2jax.ops.windows.geometry import Window, tap_positions, windows


def _check_blocks(x: Value, blocksize: int, mode: str) -> None:
    core.check_rank("the input", x, 4)
    core.check_choice("mode", mode, ("DCR", "CRD"))
    if blocksize < 1:
        raise InvalidModelError(f"blocksize is {blocksize}, but must be at least 1")


def _divided(x: Value, axis: int, parts: Size) -> Size:
    if core.differ(x.shape[axis] % parts, 0):
        raise ShapeError(f"axis {axis} of {x} must be a multiple of {parts}, to be split into blocks")
    return x.shape[axis] // parts


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _check_blocks(x, blocksize, mode)
    batch, _, height, width = x.shape
    depth, block = _divided(x, 1, blocksize**2), (blocksize, blocksize)
    channels, perm = (
        ((*block, depth), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, *block), (0, 1, 4, 2, 5, 3))
    )
    blocks = core.transpose(core.reshape(x, (batch, *channels, height, width)), perm)
    return core.reshape(blocks, (batch, depth, height * blocksize, width * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _check_blocks(x, blocksize, mode)
    batch, depth = x.shape[:2]
    height, width = _divided(x, 2, blocksize), _divided(x, 3, blocksize)
    blocks = core.reshape(x, (batch, depth, height, blocksize, width, blocksize))
    blocks = core.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return core.reshape(blocks, (batch, depth * blocksize**2, height, width))


@operator("Col2Im", since=18)
def col2im(
    x: Value,
    image_shape: Sizes,
    block_shape: Ints,
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    """Blocks add up where they overlap. What falls in the padding is dropped."""
    core.check_rank("the input", x, 3)
    axes = windows(image_shape, block_shape, strides, dilations, pads)
    counts = list(map(Window.count, axes, image_shape))
    core.check_shape("the input", x, (*x.shape[:2], core.product(counts)))
    leading = (x.shape[0], _divided(x, 1, core.product(block_shape)))
    return core.scatter(
        core.full((*leading, *image_shape), 0, x.dtype),
        tap_positions(axes, counts),
        core.reshape(x, (*leading, *block_shape, *counts)),
        axis=2,
        mode="max" if x.dtype == core.dtypes.BOOL else "add",
    )
