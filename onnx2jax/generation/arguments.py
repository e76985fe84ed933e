"""Checks the arguments of a decoder's methods, and brings them into the shapes that its programs take."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from onnx2jax.core import InputError, TensorType, dtypes
from onnx2jax.generation.calls import passed_type
from onnx2jax.generation.conventions import Conventions
from onnx2jax.generation.loops import Embed, Process, Request
from onnx2jax.reader import Declared
from onnx2jax.runtime.inputs import Arguments, Tensor, at_edge, is_traced
from onnx2jax.runtime.program import Program


def token_type(program: Program, conventions: Conventions) -> TensorType:
    """The type in which one token is passed: an integer, or an embedding."""
    x = program.accepted[conventions.tokens]
    shape = (None, None) if x.shape is None else x.shape
    sizes = tuple(size for size in shape[2:] if isinstance(size, int))
    if len(shape) != 2 + len(sizes) or any(isinstance(size, int) and size != 1 for size in shape[:2]):
        raise InputError(
            f'input "{x.name}" has shape {list(shape)}, but tokens are [batch, length], each open or 1, and '
            "then any fixed sizes. If the graph allows that, declare it with load(..., input_shapes=...)"
        )
    return passed_type(TensorType(x.dtype or dtypes.INT64, sizes))


def checked_tokens(
    program: Program, name: str, given: object, token: TensorType, axes: tuple[str, ...]
) -> Tensor:
    """Checks an array of tokens. `axes` names the axes that come before a token's own."""
    array = checked_array(program, Declared(name, dtype=token.dtype), given)
    if (
        array.shape[len(axes) :] != token.shape
        or array.ndim != len(axes) + len(token.shape)
        or 0 in array.shape
    ):
        wanted = ", ".join(map(str, (*axes, *token.shape)))
        raise InputError(f"{name} must have shape [{wanted}] and not be empty, but has {list(array.shape)}")
    return array


def checked_lengths(given: object, batch: int, width: int) -> Tensor:
    if given is None:
        return np.full(batch, width, np.int32)
    lengths = jnp.asarray(given) if any(map(is_traced, jax.tree.leaves(given))) else np.asarray(given)
    if lengths.shape != (batch,) or lengths.dtype.kind not in "iu":
        raise InputError(
            f"lengths must be {batch} integers, one for each row, not {lengths.dtype}{list(lengths.shape)}"
        )
    if isinstance(lengths, np.ndarray) and (wrong := lengths[(lengths < 1) | (lengths > width)]).size:
        raise InputError(
            f"lengths holds {wrong[0]}, but a prompt has from 1 to {width} tokens, the width of ids"
        )
    return lengths.astype(np.int32)


def checked_request(
    token: TensorType, steps: int, stop: object, process: Process | None, embed: Embed | None
) -> Request:
    if embed is None and (not dtypes.is_integer(token.dtype) or token.shape):
        raise InputError(
            f"generate chooses ids, but the file takes each token as {token}. "
            "Pass embed=, a function from [batch] ids to their embeddings"
        )
    if not isinstance(steps, int | np.integer) or steps < 0:
        raise InputError(f"steps is {steps!r}, but must be an int that is not negative, and static under jit")
    functions = _as_pytree("process", process), _as_pytree("embed", embed)
    return Request(np.array(steps, np.int32), _checked_stop(stop), *functions)


def _as_pytree(name: str, function: Callable[..., jax.Array] | None) -> Partial | None:
    """A function as an argument of `jit`. The arguments of a `Partial` are traced, and not compiled in."""
    if function is not None and not callable(function):
        raise InputError(f"{name} must be a function, not {type(function).__name__}")
    return function if function is None or isinstance(function, Partial) else Partial(function)


def _checked_stop(stop: object) -> Tensor:
    listed = list(stop) if isinstance(stop, Iterable) and not hasattr(stop, "shape") else stop
    tokens = jnp.asarray(listed) if any(map(is_traced, jax.tree.leaves(listed))) else np.asarray(listed)
    if tokens.ndim > 1 or (tokens.size and tokens.dtype.kind not in "iu"):
        raise InputError(f"stop takes the ids of single tokens, as in stop=[2], not {stop!r}")
    return tokens.reshape(-1).astype(np.int32)


def checked_array(program: Program, x: Declared, given: object) -> Tensor:
    if x.kinds[-2:] not in (("tensor",), ("optional", "tensor")) or x.dtype == dtypes.STRING or given is None:
        raise InputError(f'input "{x.name}" must be an array of numbers for a decoder')
    arguments = Arguments(program.options.context)
    arguments.add(x, given)
    if arguments.sizes:
        raise InputError(f'a decoder needs fixed shapes, but "{x.name}" has a symbolic size')
    array = at_edge(x.name, arguments.arrays[x.name, 0])
    return array.copy() if isinstance(array, np.ndarray) else array  # JAX would read it later, in place
