"""How the ops that mix elements are spelled: products, windows, reductions, sorts and indexing."""

from collections.abc import Sequence
from string import ascii_letters

from onnx2jax import core
from onnx2jax.core import Size, Value, dtypes
from onnx2jax.source.speller import Speller, Terms, spell
from onnx2jax.source.spellings import axes_text, call, pads_text, placeholders
from onnx2jax.source.terms import Level, Text, infix, literal, term

_CUMULATIVE = {
    "sum": "lax.cumsum",
    "prod": "lax.cumprod",
    "max": "lax.cummax",
    "logsumexp": "lax.cumlogsumexp",
}


@spell.register
def _dot(op: core.Dot, s: Speller, y: Value, a: Value, b: Value) -> Terms:
    (summed, own), (batch, paired) = op.contract, op.batch
    is_matrices = batch == paired == tuple(range(b.rank - 2)) and (not batch or a.rank == b.rank)
    if is_matrices and b.rank >= 2 and summed == (a.rank - 1,) and op.dtype is None:
        right = s.full(b)
        if own == (b.rank - 1,):
            right = term("{0:9}.mT" if batch else "{0:9}.T", right, type_=b.type)
        return infix("@", s.full(a), right, y.type)
    left, other = list(ascii_letters[: a.rank]), list(ascii_letters[a.rank : a.rank + b.rank])
    for i, j in zip((*batch, *summed), (*paired, *own), strict=True):
        other[j] = left[i]
    kept = *(left[i] for i in batch), *core.without(left, batch + summed), *core.without(other, paired + own)
    wider = "" if op.dtype is None else f", preferred_element_type={s.dtype(op.dtype)}"
    return call(
        s, y, f'jnp.einsum("{"".join(left)},{"".join(other)}->{"".join(kept)}", {{0}}, {{1}}{wider})', a, b
    )


def window_text(
    s: Speller,
    strides: Sequence[int],
    pads: Sequence[tuple[Size, Size]],
    dilations: Sequence[int],
    operands: list[Value],
) -> str:
    """The keywords of a convolution or a pool. A default is left out, and equal numbers are given once."""
    amounts = {n for pair in pads for n in pair}
    padding = s.size(pads[0][0], operands) if len(amounts) == 1 else pads_text(s, pads, operands)
    found = {"stride": once(strides), "padding": padding, "dilation": once(dilations)}
    return "".join(f", {name}={x}" for name, x in found.items() if x != ("0" if name == "padding" else "1"))


def once(numbers: Sequence[int]) -> str:
    return str(numbers[0] if len(set(numbers)) == 1 else tuple(numbers))


def convolution(s: Speller, y: Value, weights: str, operands: list[Value]) -> Value:
    """The term of the convolution `y`. Its last operand so far is the image."""
    op = y.op
    assert isinstance(op, core.Conv | core.ConvTranspose)
    image = f"{{{len(operands) - 1}}}"
    options = window_text(s, op.strides, op.pads, op.dilations, operands)
    if isinstance(op, core.ConvTranspose):
        options += f", groups={op.groups}" * (op.groups > 1)
    name = "conv" if isinstance(op, core.Conv) else "conv_transpose"
    return term(f"{name}({weights}, {image}{options})", *operands, type_=y.type)


@spell.register(core.Conv)
@spell.register(core.ConvTranspose)
def _conv(op: core.Conv | core.ConvTranspose, s: Speller, y: Value, x: Value, kernel: Value) -> Terms:
    operands = [s.full(kernel), s.full(x)]
    if op.dtype is not None:
        operands = [term(f"{{0:9}}.astype({s.dtype(op.dtype)})", z, type_=z.type) for z in operands]
    return convolution(s, y, '{{"weight": {0}}}', operands)


@spell.register
def _reduce_window(op: core.ReduceWindow, s: Speller, y: Value, x: Value) -> Terms:
    operands, ends = [s.full(x)], [(op.window[i], op.strides[i], op.pads[i]) for i in (0, -1)]
    is_image = x.rank > 2 and set(ends) == {(1, 1, (0, 0))}
    inner = slice(1, -1) if is_image else slice(None)
    options = window_text(s, op.strides[inner], op.pads[inner], op.dilations[inner], operands)
    image, back = ("{0}", "") if is_image else ("{0:9}[None, ..., None]", "[0, ..., 0]")
    return term(
        f'pool("{op.name}", {image}, {once(op.window[inner])}{options}){back}', *operands, type_=y.type
    )


def reduction(s: Speller, y: Value, reduced: Value, name: str | None = None) -> Value:
    """The term of a Reduce, or with another `name` of that method. `y` may have kept its axes."""
    op, (x,) = reduced.op, reduced.inputs
    assert isinstance(op, core.Reduce)
    options, name = ", keepdims=True" * (y.rank > reduced.rank), name or op.name
    if x.dtype == dtypes.BOOL:
        name = "any" if name == "max" else "all"
    elif name in ("sum", "prod") and dtypes.is_integer(x.dtype):
        options += f", dtype={s.dtype(x.dtype)}"
    elif name in ("max", "min") and dtypes.is_float(x.dtype) and not isinstance(op, core.Peak):
        return call(s, y, f'extreme("{name}", {{0}}, {axes_text(op.axes, x.rank)}{options})', x)
    elif name in ("max", "min") and not all(core.at_most(1, x.shape[axis]) for axis in op.axes):
        options += f", initial={literal(core.identity_of(op.name, s.held(x.dtype)), x.dtype)}"
    return call(s, y, f"{{0:9}}.{name}({axes_text(op.axes, x.rank)}{options})", x)


@spell.register
def _reduce(op: core.Reduce, s: Speller, y: Value, x: Value) -> Terms:
    return reduction(s, y, y)


@spell.register
def _arg_reduce(op: core.ArgReduce, s: Speller, y: Value, x: Value) -> Terms:
    # JAX cannot lower one with a 64-bit operand or result under a `jit` that has those types off.
    widened = "" if (dtype := s.dtype(op.dtype)) == (narrow := s.dtype(dtypes.INT32)) else f".astype({dtype})"
    if s.held(x.dtype).itemsize == 8:
        return call(s, y, f'first_extreme("{op.name}", {{0}}, {op.axis}){widened}', x)
    return call(s, y, f"lax.arg{op.name}({{0}}, {op.axis}, {narrow}){widened}", x)


@spell.register
def _cumulative(op: core.Cumulative, s: Speller, y: Value, x: Value) -> Terms:
    return call(s, y, f"{_CUMULATIVE[op.name]}({{0}}, {op.axis}{', reverse=True' * op.reverse})", x)


@spell.register
def _softmax(op: core.Softmax, s: Speller, y: Value, x: Value) -> Terms:
    axis = "" if op.axis == x.rank - 1 else f", {op.axis}"
    return call(s, y, f"jax.nn.{'log_' * op.log}softmax({{0}}{axis})", x, hint="" if op.log else "weights")


def several(y: Value, template: str, operands: Sequence[Value]) -> Terms:
    """The terms of all the results of the node of `y`, from an expression that gives a tuple."""
    return core.apply_many(Text(template, Level.ATOM, tuple(x.type for x in y.node.outputs)), *operands)


@spell.register
def _sort(op: core.Sort, s: Speller, y: Value, *xs: Value) -> Terms:
    operands = placeholders(0, len(xs)) if xs[1:] else "{0}"
    return several(y, f"lax.sort({operands}, {op.axis}, num_keys={op.keys})", list(map(s.full, xs)))


@spell.register
def _top_k(op: core.TopK, s: Speller, y: Value, x: Value) -> Terms:
    operands = [s.full(x)]
    values, places = several(y, f"top_k({{0}}, {s.size(op.k, operands)})", operands)
    is_held = s.held(op.dtype) == dtypes.INT32
    return values, places if is_held else term(
        f"{{0:9}}.astype({s.dtype(op.dtype)})", places, type_=places.type
    )


def _places(op: core.Gather | core.Scatter, start: int, count: int) -> str:
    options = "".join(f", {name}={n}" for name, n in (("axis", op.axis), ("batch", op.batch)) if n)
    return placeholders(start, count) + options


@spell.register
def _gather(op: core.Gather, s: Speller, y: Value, x: Value, *indices: Value) -> Terms:
    return call(s, y, f"gather({{0}}, {_places(op, 1, len(indices))})", x, *indices)


@spell.register
def _scatter(op: core.Scatter, s: Speller, y: Value, x: Value, updates: Value, *indices: Value) -> Terms:
    how = "multiply" if op.mode == "mul" else op.mode
    return call(s, y, f'scatter("{how}", {{0}}, {{1}}, {_places(op, 2, len(indices))})', x, updates, *indices)


@spell.register
def _dynamic_slice(op: core.DynamicSlice, s: Speller, y: Value, x: Value, start: Value) -> Terms:
    operands = [s.full(x), s.full(start)]
    arguments = f"{{0}}, {{1}}, {s.size(op.size, operands)}, {op.axis}, allow_negative_indices=False"
    return term(f"lax.dynamic_slice_in_dim({arguments})", *operands, type_=y.type)


@spell.register
def _dynamic_update(op: core.DynamicUpdate, s: Speller, y: Value, *operands: Value) -> Terms:
    arguments = f"{{0}}, {{1}}, {{2}}, {op.axis}, allow_negative_indices=False"
    return call(s, y, f"lax.dynamic_update_slice_in_dim({arguments})", *operands)


@spell.register
def _fft(op: core.Fft, s: Speller, y: Value, x: Value) -> Terms:
    return call(s, y, f"jnp.fft.{'i' * op.inverse}fft({{0}})", x)


@spell.register
def _det(op: core.Det, s: Speller, y: Value, x: Value) -> Terms:
    wide = "{0:9}.astype(jnp.float32)" if x.dtype.itemsize < 4 else "{0}"
    return call(s, y, f"jnp.linalg.det({wide}){f'.astype({s.dtype(x.dtype)})' * (x.dtype.itemsize < 4)}", x)
