"""An array that is stored at a bound, with its real sizes beside it."""

from collections.abc import Mapping, Sequence
from operator import index
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onnx2jax.core import DynamicShapeError, InputError
from onnx2jax.runtime.bounded.resizing import cropped
from onnx2jax.runtime.inputs import Tensor, is_sharded, is_traced


@jax.tree_util.register_pytree_with_keys_class
class Padded:
    """An array whose real part is its leading corner. It is a pytree of `data`, `sizes` and `valid`.

    Args:
        data: The array at its bound. What lies in the padding does not matter, NaN included.
        sizes: `{axis: real size}` for each padded axis. A size may be traced.
        valid: False for a result that cannot be trusted, such as one that did not fit its bound.

    In a stack of them, as `jax.vmap` takes and gives, every leaf has the batch axes first, and the axes
    in `sizes` are counted after those.
    """

    data: Tensor
    sizes: dict[int, Tensor]
    valid: Tensor

    def __init__(self, data: ArrayLike, sizes: Mapping[int, ArrayLike], valid: ArrayLike = True) -> None:
        if not isinstance(sizes, Mapping):
            raise InputError(f"Padded takes a dict from axes to sizes, not {type(sizes).__name__}")
        array, lengths, flag = _array(data), [_array(size) for size in sizes.values()], _array(valid)
        batch = lengths[0].shape if lengths else flag.shape
        if (
            any(x.dtype.kind not in "iu" or x.shape != batch for x in lengths)
            or array.shape[: len(batch)] != batch
        ):
            raise InputError(
                "each size of a Padded must be one integer, or in a stack, one for each of its entries"
            )
        shape = array.shape[len(batch) :]
        axes = [_axis(axis, shape) for axis in sizes]
        if len(set(axes)) < len(axes):
            raise InputError(f"the sizes of a Padded name one axis twice: {list(sizes)}")
        for axis, size in zip(axes, lengths, strict=True):
            if isinstance(size, np.ndarray) and ((size < 0) | (size > shape[axis])).any():
                raise InputError(
                    f"a size of {size} does not fit on axis {axis} of data of shape {list(shape)}"
                )
        flag = (
            flag
            if flag.shape == batch
            else (np if isinstance(flag, np.ndarray) else jnp).broadcast_to(flag, batch)
        )
        vars(self).update(data=array, sizes=dict(sorted(zip(axes, lengths, strict=True))), valid=flag)

    @property
    def mask(self) -> jax.Array:
        """True on the real part. It has the rank of `data`, and broadcasts to it."""
        batch, rank = np.shape(self.valid), np.ndim(self.data)
        mask = jnp.ones((1,) * rank, bool)
        for axis, size in self.sizes.items():
            place = len(batch) + axis
            positions = jnp.arange(self.data.shape[place]).reshape(-1, *[1] * (rank - 1 - place))
            mask &= positions < jnp.reshape(size, (*batch, *[1] * (rank - len(batch))))
        return mask

    def crop(self) -> jax.Array:
        """The real part. It needs concrete sizes, so call it outside `jit` and `vmap`."""
        if any(map(is_traced, (self.valid, *self.sizes.values()))):
            raise DynamicShapeError("crop() needs concrete sizes. Under a transformation, use data and mask")
        if np.ndim(self.valid):
            raise InputError(
                "crop() cannot crop a stack. Take one entry with jax.tree.map(lambda x: x[i], stack)"
            )
        if not self.valid:
            raise DynamicShapeError(
                "the result is not valid: a size passed its bound, or the model cannot run on these inputs. "
                "Raise the bound with load(..., bounds=...), or call the model directly to see any error"
            )
        shape = tuple(int(self.sizes.get(axis, size)) for axis, size in enumerate(self.data.shape))
        if is_traced(self.data) or is_sharded(self.data):
            return jnp.asarray(self.data[tuple(map(slice, shape))])
        with jax.core.eval_context():
            return cropped(self.data, shape)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, object]], tuple[int, ...]]:
        keys = map(jax.tree_util.GetAttrKey, ("data", "sizes", "valid"))
        children = self.data, tuple(self.sizes.values()), self.valid
        return list(zip(keys, children, strict=True)), tuple(self.sizes)

    @classmethod
    def tree_unflatten(
        cls, axes: Sequence[int], children: tuple[object, Sequence[object], object]
    ) -> "Padded":
        """Rebuilds one with no checks, since a transformation may put anything in a leaf."""
        padded, (data, sizes, valid) = object.__new__(cls), children
        vars(padded).update(data=data, sizes=dict(zip(axes, sizes, strict=True)), valid=valid)
        return padded

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Padded never changes: make another with Padded(data, sizes, valid)")

    def __repr__(self) -> str:
        return f"Padded(data={self.data!r}, sizes={self.sizes!r}, valid={self.valid!r})"


jax.export.register_pytree_node_serialization(
    Padded, serialized_name="onnx2jax.Padded", serialize_auxdata=bytes, deserialize_auxdata=tuple
)


def _array(x: ArrayLike) -> Tensor:
    return x if isinstance(x, jax.Array) else np.asarray(x)


def _axis(given: int, shape: tuple[int, ...]) -> int:
    if not isinstance(given, int | np.integer) or not -len(shape) <= given < len(shape):
        raise InputError(f"a Padded has a size for axis {given!r}, but its data has shape {list(shape)}")
    return index(given) % len(shape)
