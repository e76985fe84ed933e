"""The functions that written source may call. It gets a copy of each that it uses, without annotations."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

Params = Mapping[str, Array]
Steps = int | Sequence[int]
Padding = int | Sequence[tuple[int, int]]


def load_params() -> Any:
    """Reads the weights from the .npz file beside this one, as nested dicts and lists."""
    tree: Any = {}
    with np.load(Path(__file__).with_suffix(".npz")) as arrays:
        for name, array in arrays.items():
            *path, last = name.split("/")
            reduce(lambda node, key: node.setdefault(key, {}), path, tree)[last] = jnp.asarray(array)
    return {
        key: list(node.values()) if isinstance(node, dict) and "0" in node else node
        for key, node in tree.items()
    }


def linear(p: Params, x: Array) -> Array:
    return x @ p["weight"] + p["bias"]


def conv(p: Params, x: Array, stride: Steps = 1, padding: Padding = 0, dilation: Steps = 1) -> Array:
    """Convolves x[batch, *space, channels] with a weight [*window, channels / groups, outputs]."""
    rank, groups = x.ndim - 2, x.shape[-1] // p["weight"].shape[-2]
    strides, dilations = np.broadcast_to(stride, rank).tolist(), np.broadcast_to(dilation, rank).tolist()
    pads, space = np.broadcast_to(padding, (rank, 2)).tolist(), "ABDEFGHW"[-rank:]
    layout = f"N{space}C", f"{space}IO", f"N{space}C"
    y = lax.conv_general_dilated(x, p["weight"], strides, pads, None, dilations, layout, groups)
    return y + p["bias"] if "bias" in p else y


def conv_transpose(
    p: Params, x: Array, stride: Steps = 1, padding: Padding = 0, dilation: Steps = 1, groups: int = 1
) -> Array:
    """The transposed convolution of x[batch, *space, channels] by [*window, channels, outputs / groups]."""
    rank, window = x.ndim - 2, p["weight"].shape[:-2]
    kernel = jnp.concatenate(jnp.split(jnp.flip(p["weight"], range(rank)), groups, -2), -1)
    strides, dilations = np.broadcast_to(stride, rank).tolist(), np.broadcast_to(dilation, rank).tolist()
    reach, space = [((k - 1) * d,) * 2 for k, d in zip(window, dilations, strict=True)], "ABDEFGHW"[-rank:]
    layout = f"N{space}C", f"{space}IO", f"N{space}C"
    y = lax.conv_general_dilated(x, kernel, [1] * rank, reach, strides, dilations, layout, groups)
    y = pad(y, [(0, 0), *(-np.broadcast_to(padding, (rank, 2))).tolist(), (0, 0)])
    return y + p["bias"] if "bias" in p else y


def pad(x: Array, pads: Sequence[Sequence[int]], value: float = 0) -> Array:
    """Pads each axis by (before, after). A negative amount crops."""
    return lax.pad(x, jnp.asarray(value, x.dtype), [(before, after, 0) for before, after in pads])


def pool(
    kind: str, x: Array, window: Steps, stride: Steps = 1, padding: Padding = 0, dilation: Steps = 1
) -> Array:
    """The "max" or "sum" of each window of x[batch, *space, channels]."""
    sizes, strides, dilations = (
        (1, *np.broadcast_to(n, x.ndim - 2).tolist(), 1) for n in (window, stride, dilation)
    )
    pads = (0, 0), *map(tuple, np.broadcast_to(padding, (x.ndim - 2, 2)).tolist()), (0, 0)
    least = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    start, combine = (least, lax.max) if kind == "max" else (0, lax.add)
    y: Array = lax.reduce_window(x, np.array(start, x.dtype), combine, sizes, strides, pads, None, dilations)
    if kind == "max" and jnp.issubdtype(x.dtype, jnp.floating):  # JAX before 0.12 may lose a NaN on a CPU
        sums = pool("sum", abs(lax.stop_gradient(x)), window, stride, padding, dilation)
        return jnp.where(jnp.isnan(sums), np.nan, y)
    return y


def extreme(kind: str, x: Array, axis: Steps, keepdims: bool = False) -> Array:
    """The "max" or "min" along axes. It keeps a NaN, which JAX before 0.12 may lose on a CPU."""
    y = getattr(x, kind)(axis, keepdims=keepdims, initial=-np.inf if kind == "max" else np.inf)
    return jnp.where(jnp.isnan(abs(x).sum(axis, keepdims=keepdims)), np.nan, y)


def first_extreme(kind: str, x: Array, axis: int) -> Array:
    """Where the first NaN is, or else the first "max" or "min". Unlike `lax.argmax`, it takes 64 bits."""
    is_best, is_nan = x == getattr(x, kind)(axis, keepdims=True), jnp.isnan(x)
    return lax.argmax(jnp.where(is_nan.any(axis, keepdims=True), is_nan, is_best), axis, jnp.int32)


def standardize(x: Array, eps: float, axis: Steps = -1) -> Array:
    centred = x - x.mean(axis, keepdims=True)
    return centred * lax.rsqrt((centred**2).mean(axis, keepdims=True) + eps)


def layer_norm(p: Params, x: Array, eps: float, axis: Steps = -1) -> Array:
    return standardize(x, eps, axis) * p["weight"] + p["bias"]


def rms_norm(weight: Array, x: Array, eps: float, axis: Steps = -1) -> Array:
    return x * lax.rsqrt((x**2).mean(axis, keepdims=True) + eps) * weight


def batch_norm(p: Params, x: Array, eps: float) -> Array:
    mean, variance = lax.stop_gradient((p["mean"], p["variance"]))
    return (x - mean) * (p["weight"] * lax.rsqrt(variance + eps)) + p["bias"]


def split_heads(x: Array, size: int) -> Array:
    """Turns [batch, length, heads * size] into [batch, heads, length, size]."""
    return x.reshape(*x.shape[:-1], x.shape[-1] // size, size).swapaxes(1, 2)


def merge_heads(x: Array) -> Array:
    """Turns [batch, heads, length, size] into [batch, length, heads * size]."""
    return lax.collapse(x.swapaxes(1, 2), 2)


def split_axis(x: Array, axis: int, *sizes: int) -> Array:
    """Splits an axis into several, of which all but the first have these sizes."""
    before, (whole, *after) = x.shape[:axis], x.shape[axis:]
    return x.reshape(*before, whole // max(int(np.prod(sizes)), 1), *sizes, *after)


def divide(x: Array, y: Array) -> Array:
    """A correctly rounded quotient. XLA would multiply by the reciprocal of a constant or a broadcast."""
    return x / jnp.where(jnp.isnan(x), x, y)


def gather(x: Array, indices: Sequence[Array], axis: int = 0, batch: int = 0) -> Array:
    """Indexes consecutive axes from `axis` on. The first `batch` axes pair up with those of the indices."""
    if batch:
        return jax.vmap(lambda x, own: gather(x, own, axis - 1, batch - 1))(x, indices)
    return x.at[(slice(None),) * axis + tuple(indices)].get(mode="fill", wrap_negative_indices=False)


def scatter(
    how: str, x: Array, updates: Array, indices: Sequence[Array], axis: int = 0, batch: int = 0
) -> Array:
    """Updates the elements that `gather` would read. An index out of range is dropped."""
    if batch:
        return jax.vmap(lambda x, new, own: scatter(how, x, new, own, axis - 1, batch - 1))(
            x, updates, indices
        )
    places = x.at[(slice(None),) * axis + tuple(indices)]
    y: Array = getattr(places, how)(updates, mode="drop", wrap_negative_indices=False)
    return y


def top_k(x: Array, k: int) -> tuple[Array, Array]:
    """The largest elements and their places. The two zeros are equal, and NaN is the largest."""
    ranked = jnp.where(x == 0, 0, jnp.where(x != x, abs(x), x))
    places = lax.top_k(lax.stop_gradient(ranked), k)[1]
    return jnp.take_along_axis(x, places, -1), places


def with_gradient(y: Array, surrogate: Array) -> Array:
    """Returns `y`, with the derivatives of `surrogate`."""
    function = jax.custom_jvp(lambda y, _: y)
    function.defjvp(lambda values, changes: (values[0], changes[1]))
    result: Array = function(y, surrogate)
    return result


def narrow_integers(x: Array, bits: int, dtype: DTypeLike) -> Array:
    """Converts to integers of fewer than 8 bits, each held in a byte. A float saturates."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        least = -(2 ** (bits - 1)) if jnp.issubdtype(dtype, jnp.signedinteger) else 0
        x = jnp.clip(x.astype(jnp.float32), least, least + 2**bits - 1)
    return x.astype(dtype) << (8 - bits) >> (8 - bits)


def narrow_floats(x: Array, fraction_bits: int, least_normal: float, largest: float) -> Array:
    """Rounds to floats of fewer than 8 bits, each held in a byte. They have no infinity or NaN."""
    x, step = jnp.clip(x.astype(jnp.float32), -largest, largest), least_normal / 2**fraction_bits
    y = jnp.where(
        abs(x) < least_normal, jnp.round(x / step) * step, lax.reduce_precision(x, 8, fraction_bits)
    )
    return jnp.where(jnp.isnan(x), -0.0, y).astype(jnp.float8_e4m3fn)


def static(function: Callable[..., Array], *sizes: int) -> Any:
    """Computes a function of sizes as a Python number, even under `jit`."""
    with jax.ensure_compile_time_eval():
        return np.asarray(function(*sizes)).item()
