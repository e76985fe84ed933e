"""Products by packed weights.

The form depends on the number of rows, which `vmap` can change, so it is chosen here and not by a rewrite.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial, reduce
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from onnx2jax.core import WORD_BITS, Dot, Pack, PackedDot, Words, dtypes
from onnx2jax.core.dtypes import DType
from onnx2jax.lowering.context import Context, Lowered, lower
from onnx2jax.lowering.linear import vector_product
from onnx2jax.lowering.sharding import varying_like

Stored: TypeAlias = dict[str, jax.Array]  # "words", and the op's parts

_FEW_ROWS = 2  # `_by_one_row` unpacks again for each row, so with more rows it pays to store the floats
_MAX_SLICES = 8  # the most slices to take of one tensor; with many more, XLA stores it rather than fuse it
_MAX_SLICED_TENSORS = 2  # more would save little, and take longer to compile
_TILE_COLUMNS = 256


@lower.register
def _pack(op: Pack, context: Context, codes: jax.Array) -> Lowered:
    """Packs codes into words, with a bitwise or over slices.

    A reduction would make XLA store its operand, at four bytes for each code.
    """
    fields = codes.reshape(-1, WORD_BITS // op.bits, codes.shape[1])
    return reduce(lax.bitwise_or, (fields[:, place] << place * op.bits for place in range(fields.shape[1])))


@lower.register
def _words(op: Words, context: Context, x: jax.Array) -> Lowered:
    return lax.bitcast_convert_type(x.reshape(len(x), -1, 4), np.int32)


@lower.register
def _packed_dot(op: PackedDot, context: Context, x: jax.Array, *stored: jax.Array) -> Lowered:
    product = _transformable(op, context.precision, x.dtype if op.dtype is None else context.dtype(op.dtype))
    return product(x, *stored)


@lru_cache(maxsize=256)
def _transformable(op: PackedDot, precision: str, dtype: DType) -> Callable[..., jax.Array]:
    """Builds the packed product as a function with rules for `vmap` and for derivatives.

    It is cached, so that layers of one shape share its trace.
    """

    def named(arrays: Sequence[jax.Array]) -> Stored:
        return dict(zip(("words", *op.parts), arrays, strict=True))

    def plain(x: jax.Array, *stored: jax.Array) -> jax.Array:
        return _unpacked_product(op, precision, x, named(stored)).astype(dtype)

    @custom_vmap
    def fastest(x: jax.Array, *stored: jax.Array) -> jax.Array:
        return _fastest_product(op, precision, x, named(stored)).astype(dtype)

    @fastest.def_vmap
    def _(size: int, batched: Sequence[bool], *operands: jax.Array) -> tuple[jax.Array, bool]:
        """The rule for `vmap`: a batch of activations is just more rows, and a batch of weights is mapped."""
        if any(batched[1:]):
            return jax.vmap(plain, [0 if each else None for each in batched])(*operands), True
        return product(*operands), True

    product = jax.custom_jvp(fastest.__call__)

    @partial(product.defjvp, symbolic_zeros=True)
    def _(primals: Sequence[jax.Array], changes: Sequence[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """The rule for derivatives. Reverse mode unpacks the weight again, rather than keep it unpacked."""
        moved = [i for i, change in enumerate(changes) if not isinstance(change, SymbolicZero)]

        def by_moved(*values: jax.Array) -> jax.Array:
            given = dict(zip(moved, values, strict=True))
            return plain(*(given.get(i, x) for i, x in enumerate(primals)))

        _, change = jax.jvp(
            jax.checkpoint(by_moved), [primals[i] for i in moved], [changes[i] for i in moved]
        )
        return product(*primals), change

    def packed_dot(*operands: jax.Array) -> jax.Array:
        result: jax.Array = product(*operands)
        return result

    return jax.jit(packed_dot)


def _fastest_product(op: PackedDot, precision: str, x: jax.Array, stored: Stored) -> jax.Array:
    """Multiplies `x` by the packed weight, in the form that suits the target and the number of rows.

    Every form makes the unpacking wait for `x`. XLA would otherwise move it out of a loop over steps, or to
    the start of the program, and so hold all weights as floats at once.
    """
    if op.tile_bytes is None:
        return _unpacked_product(op, precision, *lax.optimization_barrier((x, stored)))
    x, count = x.astype(dtypes.at_least_float32(x.dtype)), math.prod(x.shape[:-1])
    if op.transposed or not (isinstance(count, int) and 0 < count <= _FEW_ROWS):
        return _by_tiles(op, precision, x, stored, op.tile_bytes)
    y = jnp.stack([_by_one_row(op, stored, row) for row in x.reshape(count, -1)])
    return y.reshape(*x.shape[:-1], -1)


def _after(x: jax.Array, array: jax.Array) -> jax.Array:
    """Returns the integers of `array`, broadcast against `x`, in a form that XLA takes to depend on `x`.

    A barrier would do, but on a CPU some versions of XLA drop it before they schedule the program.
    """
    never = (lax.bitcast_convert_type(x.astype(np.float32), np.int32) | 1) == 0
    return array | never.astype(array.dtype)


def _after_first(x: jax.Array, stored: Stored, *names: str) -> Stored:
    """`stored`, in which each array of `names` that it has is made to wait for the first element of `x`."""
    first = lax.slice(x, (0,) * x.ndim, [jax.core.min_dim(n, 1) for n in x.shape]).sum()
    return stored | {name: _after(first, stored[name]) for name in names if name in stored}


def _by_tiles(op: PackedDot, precision: str, x: jax.Array, stored: Stored, tile_bytes: int) -> jax.Array:
    """Multiplies by the packed weight in tiles, unpacking as many columns at a time as stay in cache."""
    columns = stored["words"].shape[1]
    width = max(tile_bytes // (x.dtype.itemsize * op.rows * _TILE_COLUMNS), 1) * _TILE_COLUMNS
    if op.transposed or columns < 2 * width:
        x = lax.optimization_barrier(x)  # or else its second use splits the loop that computes it
        return _unpacked_product(op, precision, x, _after_first(x, stored, "words", "groups"))

    def add_tile(i: jax.Array, y: jax.Array) -> jax.Array:
        """Writes tile `i` of the result into `y`. Starts are clamped, so the last two tiles may overlap."""
        wide = (name for name, array in stored.items() if array.shape[1:] == (columns,))
        tile = stored | {name: lax.dynamic_slice_in_dim(stored[name], i * width, width, 1) for name in wide}
        return lax.dynamic_update_slice_in_dim(y, _unpacked_product(op, precision, x, tile), i * width, -1)

    (empty,) = varying_like([jnp.zeros((*x.shape[:-1], columns), x.dtype)], [x, *stored.values()])
    result: jax.Array = lax.fori_loop(0, -(-columns // width), add_tile, empty)
    return result


def _unpacked_product(op: PackedDot, precision: str, x: jax.Array, stored: Stored) -> jax.Array:
    """Unpacks the whole matrix by elementwise ops and multiplies by it. The result is in at least float32."""
    wide = dtypes.at_least_float32(x.dtype)
    words, parts = _in_runs(op, stored, 1, wide)
    weights = _scaled(_steps(op, words, range(WORD_BITS // op.bits), parts), parts)
    x = x if op.tile_bytes is None else x.astype(wide)  # a CPU has no faster product in 16 bits
    matrix = weights.reshape(-1, words.shape[-1])[: op.rows].astype(x.dtype)
    return lax.dot_general(x, matrix, (((x.ndim - 1,), (int(op.transposed),)), ((), ())), precision, wide)


def _by_one_row(op: PackedDot, stored: Stored, x: jax.Array) -> jax.Array:
    """Multiplies one row by the packed weight, without ever storing the weight as floats.

    One loop unpacks a run of words in each column, multiplies, and adds up. That sum is spelled out over
    slices, because XLA would store the operand of a reduction.
    """
    per_word = WORD_BITS // op.bits
    pieces = [range(start, min(start + _MAX_SLICES, per_word)) for start in range(0, per_word, _MAX_SLICES)]
    run = math.gcd(op.block // per_word, max(_MAX_SLICED_TENSORS // len(pieces), 1))
    words, parts = _in_runs(op, _after_first(x, stored, "groups"), run, x.dtype)
    x = jnp.pad(x, (0, len(words) * run * per_word - op.rows))
    x = lax.optimization_barrier(x.reshape(len(words), -1, 1))
    scales_sum = not {"groups", "offsets"} & stored.keys()

    def terms(word: int, places: range) -> Iterator[jax.Array]:
        def cut(array: jax.Array) -> jax.Array:
            has_fields, start = array.ndim > 1 and array.shape[1] > 1, word * per_word + places.start
            return array[:, start : start + len(places)] if has_fields else array

        factors, own = cut(x), {name: cut(part) for name, part in parts.items()}
        steps = _steps(op, _after(factors[:, :1], words[:, word : word + 1]), places, own)
        products = (steps if scales_sum else _scaled(steps, own)) * factors
        return (lax.slice_in_dim(products, i, i + 1, axis=1) for i in range(len(places)))

    pieces[-1:] = [pieces[-1][:-1], pieces[-1][-1:]]  # only the last field needs a shift: see `_steps`
    sums = reduce(lax.add, (term for word in range(run) for places in pieces for term in terms(word, places)))
    return _column_sums((_scaled(sums, parts) if scales_sum else sums)[:, 0])


def _column_sums(matrix: jax.Array) -> jax.Array:
    """Sums each column of a matrix, as a product by a row of ones, because XLA fuses nothing into that.

    Like any product of one row, it is fastest as a batch of two halves.
    """
    parts = lax.optimization_barrier(matrix.reshape(math.gcd(len(matrix), 2), -1, matrix.shape[1]))
    ones = jnp.ones(parts.shape[:2], parts.dtype)
    sums = vector_product(Dot(((1,), (1,)), ((0,), (0,))), "highest", ones, parts)
    total: jax.Array = lax.optimization_barrier(reduce(lax.add, sums))
    return total


def _in_runs(op: PackedDot, stored: Stored, run: int, dtype: DType) -> tuple[jax.Array, Stored]:
    """Groups the words into runs of `run` rows, and spreads the parts, such as scales, to match.

    The words become [runs, words of a run, columns], and the parts broadcast to [runs, codes of a run,
    columns].
    """
    count, columns = stored["words"].shape
    runs = count // run

    def spread(part: jax.Array) -> jax.Array:
        if part.ndim == 1:
            return part
        if len(part) > 1 and "groups" in stored:
            groups = jnp.pad(stored["groups"], (0, count * WORD_BITS // op.bits - op.rows), mode="edge")
            return part.at[groups.reshape(runs, -1)].get(mode="fill", wrap_negative_indices=False)
        return (jnp.repeat(part, runs // len(part), 0) if len(part) > 1 else part)[:, None]

    parts: Stored = {name: spread(stored[name].astype(dtype)) for name in op.parts if name != "groups"}
    return stored["words"].reshape(runs, run, columns), parts


def _steps(op: PackedDot, words: jax.Array, places: range, parts: Stored) -> jax.Array:
    """Unpacks the codes at `places` of each word along axis 1, and subtracts their zero points.

    Unless `places` include the last field, which has the word's sign, the fields are masked in place and a
    power of two scales them down exactly. That product merges with the subtraction, which saves a shift.
    """
    zeros, mask = parts["zeros"], (1 << op.bits) - 1
    shifts = np.array(places, np.int32)[None, :, None] * op.bits
    if "levels" in parts:
        return _looked_up(parts["levels"], words, shifts) - zeros
    if op.code_type is not None:
        codes = lax.bitcast_convert_type(jnp.right_shift(words, shifts).astype(np.uint8), op.code_type)
        return codes.astype(zeros.dtype) - zeros
    if places.stop * op.bits == WORD_BITS:
        return (jnp.right_shift(words, shifts) & mask).astype(zeros.dtype) - zeros
    fields = jnp.bitwise_and(words, mask << shifts).astype(zeros.dtype)
    return fields * jnp.asarray(0.5**shifts, zeros.dtype) - zeros


def _looked_up(levels: jax.Array, words: jax.Array, shifts: dtypes.Array) -> jax.Array:
    """Looks up each code in `levels` by a tree of selects, in which each bit picks one of a pair.

    Unlike a gather, that runs on whole vectors.
    """
    options: list[jax.Array] = list(levels)
    for bit in range(len(levels).bit_length() - 1):
        is_set = jnp.bitwise_and(words, 1 << (shifts + bit)) != 0
        options = [
            jnp.where(is_set, odd, even) for even, odd in zip(options[::2], options[1::2], strict=True)
        ]
    return options[0]


def _scaled(steps: jax.Array, parts: Stored) -> jax.Array:
    return steps * parts["scales"] + parts["offsets"] if "offsets" in parts else steps * parts["scales"]
