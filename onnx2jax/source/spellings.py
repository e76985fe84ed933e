"""How each core op is spelled, apart from those with a body."""

from collections.abc import Sequence
from string import ascii_letters

import ml_dtypes
import numpy as np

from onnx2jax import core
from onnx2jax.core import Size, TensorType, UnsupportedError, Value, dtypes
from onnx2jax.lowering.sub_byte import CARRIERS
from onnx2jax.source.speller import Speller, Terms, only_ones, spell
from onnx2jax.source.terms import Level, Text, infix, is_number, literal, term

_SIGNS = {
    "add": "+", "sub": "-", "sub_peak": "-", "mul": "*", "div": "/", "approximate_div": "/", "and": "&",
    "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>", "eq": "==", "ne": "!=", "lt": "<",
    "le": "<=",
}  # fmt: skip
# An op that is not listed has the function of its name in `jnp`.
_FUNCTIONS = {
    "abs": "abs", "rsqrt": "lax.rsqrt", "logistic": "jax.nn.sigmoid", "erf": "lax.erf", "erfc": "lax.erfc",
    "stop_gradient": "lax.stop_gradient", "max": "jnp.maximum", "min": "jnp.minimum", "rem": "jnp.fmod",
    "complex": "lax.complex",
}  # fmt: skip
_CUMULATIVE = {
    "sum": "lax.cumsum",
    "prod": "lax.cumprod",
    "max": "lax.cummax",
    "logsumexp": "lax.cumlogsumexp",
}


def call(s: Speller, y: Value, template: str, *operands: Value, hint: str = "") -> Value:
    """The term of an expression on whole operands."""
    return term(template, *map(s.full, operands), type_=y.type, hint=hint)


def broadcasting(
    s: Speller, y: Value, operands: Sequence[Value], typed: int = 0
) -> tuple[list[Value], TensorType]:
    """The terms of an elementwise op's operands, and the type of its own. One from `typed` on is an array."""
    terms = list(map(s.loose, operands))
    if all(map(is_number, terms[typed:])):
        terms[typed] = s.array(operands[typed])
    return terms, TensorType(y.dtype, core.broadcast_shapes(*(x.shape for x in terms)))


def axes_text(axes: Sequence[int], rank: int) -> str:
    own = tuple(-1 if axis == rank - 1 and len(axes) == 1 else axis for axis in axes)
    return str(own[0] if len(own) == 1 else own)


@spell.register
def _constant(op: core.Constant, s: Speller, y: Value) -> Terms:
    assert y.data is not None
    if core.holds_dims(y):
        sizes = list(map(s.size_term, y.data.flat))
        if len(sizes) == 1:
            return sizes[0]
        listed = ", ".join(f"{{{i}}}" for i in range(len(sizes)))
        shaped = f".reshape{y.shape}" if y.rank > 1 else ""
        return term(f"jnp.array([{listed}], {s.dtype(y.dtype)}){shaped}", *sizes, type_=y.type)
    data = y.data
    if dtypes.is_integer(y.dtype) and s.held(y.dtype).itemsize < y.dtype.itemsize:
        data = np.clip(data, *dtypes.finite_range(s.held(y.dtype)))  # it is a limit that nothing reaches
    if data.size == 1:
        return core.constant(data.reshape(()), y.dtype)
    if not data.size:
        return term(f"jnp.zeros({y.shape}, {s.dtype(y.dtype)})", type_=y.type)
    return term(f"jnp.array({literal(data, y.dtype)}, {s.dtype(y.dtype)})", type_=y.type)


@spell.register
def _iota(op: core.Iota, s: Speller, y: Value) -> Terms:
    operands: list[Value] = []
    kind = "" if s.held(op.dtype) == s.held(dtypes.INT64) else f", dtype={s.dtype(op.dtype)}"
    return term(f"jnp.arange({s.size(op.size, operands)}{kind})", *operands, type_=y.type)


@spell.register
def _fold_in(op: core.FoldIn, s: Speller, y: Value, key: Value, data: Value) -> Terms:
    return term("jax.random.fold_in({0}, {1})", s.loose(key), s.loose(data), type_=y.type, hint="key")


@spell.register
def _random(op: core.Random, s: Speller, y: Value, key: Value) -> Terms:
    operands = [s.loose(key)]
    template = f"jax.random.{op.distribution}({{0}}, {s.shape(op.shape, operands)}, {s.dtype(op.dtype)})"
    return term(template, *operands, type_=y.type, hint="noise")


@spell.register(core.Unary)
@spell.register(core.Binary)
@spell.register(core.Compare)
def _named(op: core.Unary | core.Binary | core.Compare, s: Speller, y: Value, *operands: Value) -> Terms:
    terms, type_ = broadcasting(s, y, operands)
    match op.name:
        case "rounded":
            return terms[0]
        case "neg" | "not":
            return term(f"{'-' if op.name == 'neg' else '~'}{{0:8}}", *terms, type_=type_, level=Level.UNARY)
        case "div" if dtypes.is_integer(y.dtype):
            return call(s, y, "lax.div({0}, {1})", *operands)
        case "div" if y.dtype.kind != "c" and y in s.before_steps:
            return term("divide({0}, {1})", *terms, type_=type_)
        case "lt" | "le" if is_number(terms[0]):
            return infix(_SIGNS[op.name].replace("<", ">"), terms[1], terms[0], type_)
        case "ne" if terms[0] is terms[1]:
            return term("jnp.isnan({0})", terms[0], type_=type_)
        case "complex":
            return call(s, y, "lax.complex({0}, {1})", *operands)
    if op.name in _SIGNS:
        return infix(_SIGNS[op.name], terms[0], terms[1], type_)
    arguments = ", ".join(f"{{{i}}}" for i in range(len(terms)))
    return term(
        f"{_FUNCTIONS.get(op.name, f'jnp.{op.name}')}({arguments})",
        *terms,
        type_=type_,
        hint=op.name * (op.name in ("cos", "sin")),
    )


@spell.register
def _integer_pow(op: core.IntegerPow, s: Speller, y: Value, x: Value) -> Terms:
    terms, type_ = broadcasting(s, y, [x])
    return term(f"{{0:9}} ** {op.exponent}", *terms, type_=type_, level=Level.POWER)


@spell.register
def _select(op: core.Select, s: Speller, y: Value, *operands: Value) -> Terms:
    terms, type_ = broadcasting(s, y, operands, typed=1)
    return term("jnp.where({0}, {1}, {2})", *terms, type_=type_)


@spell.register
def _convert(op: core.Convert, s: Speller, y: Value, x: Value) -> Terms:
    own, bits = s.array(x), dtypes.bit_width(op.dtype)
    if op.dtype in CARRIERS and dtypes.is_float(op.dtype):
        info = ml_dtypes.finfo(op.dtype)
        template = f"narrow_floats({{0}}, {info.nmant}, {float(info.smallest_normal)}, {float(info.max)})"
    elif op.dtype in CARRIERS:
        template = f"narrow_integers({{0}}, {bits}, {s.dtype(op.dtype)})"
    elif s.held(op.dtype) == s.held(x.dtype):
        return s.loose(x)
    else:
        template = f"{{0:9}}.astype({s.dtype(op.dtype)})"
    return term(template, own, type_=TensorType(op.dtype, own.shape))


@spell.register
def _bitcast(op: core.Bitcast, s: Speller, y: Value, x: Value) -> Terms:
    if op.dtype in CARRIERS and dtypes.is_integer(op.dtype) and dtypes.is_integer(x.dtype):
        return _convert(core.Convert(op.dtype), s, y, x)
    if op.dtype in CARRIERS:
        raise UnsupportedError(f'node "{y.node.origin}": the bits of a 4-bit float have no plain JAX form')
    return call(s, y, f"{{0:9}}.view({s.dtype(op.dtype)})", x)


@spell.register
def _with_gradient(op: core.WithGradient, s: Speller, y: Value, x: Value, surrogate: Value) -> Terms:
    return call(s, y, "with_gradient({0}, {1})", x, surrogate) if x.dtype == surrogate.dtype else s.loose(x)


@spell.register(core.Check)
@spell.register(core.Barrier)
@spell.register(core.Float32Output)
def _identity(op: core.Op, s: Speller, y: Value, x: Value, *others: Value) -> Terms:
    return s.loose(x)


def _indexed(x: Value, items: Sequence[str], type_: TensorType, operands: Sequence[Value] = ()) -> Value:
    """The term of x[items], with the colons at its end left out, or those at its start as dots."""
    items = list(items)
    if items[:2] == [":", ":"] and items[-1] != ":":
        items = ["...", *items[next(i for i, item in enumerate(items) if item != ":") :]]
    while items and items[-1] == ":":
        items.pop()
    return term(f"{{0:9}}[{', '.join(items)}]", *(operands or [x]), type_=type_) if items else x


def _with_ones(x: Value, shape: core.Shape) -> Value:
    """Adds and drops axes of size 1, by indexing."""
    items, old = list[str](), list(x.shape)
    for size in shape:
        while old and old[0] == 1 != size:
            items.append("0")
            old.pop(0)
        is_kept = bool(old) and old[0] == size
        items.append(":" if is_kept else "None")
        del old[:is_kept]
    return _indexed(x, items + ["0"] * len(old), TensorType(x.dtype, shape))


def _without_leading_ones(shape: core.Shape) -> core.Shape:
    return next((shape[i:] for i, size in enumerate(shape) if size != 1), ())


@spell.register
def _broadcast(op: core.Broadcast, s: Speller, y: Value, x: Value) -> Terms:
    """Only lines the axes up. Whoever needs the whole shape broadcasts to it."""
    own = s.loose(x)
    if is_number(own):
        return own
    is_raised = isinstance(x.op, core.Reshape) and s.is_made(x) and only_ones(x, x.inputs[0])
    source = s.full(x.inputs[0]) if is_raised and not x.node.varies and own.shape == x.shape else own
    sizes = dict(zip(op.axes[len(op.axes) - own.rank :], own.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(y.rank))
    is_lined_up = _without_leading_ones(shape) == _without_leading_ones(source.shape)
    return (
        source if is_lined_up and source.rank <= y.rank else _with_ones(source, _without_leading_ones(shape))
    )


@spell.register
def _reshape(op: core.Reshape, s: Speller, y: Value, x: Value) -> Terms:
    """Takes what sizes it can from the operand, so that the source runs with weights of other sizes too."""
    if is_number(s.loose(x)):
        return s.loose(x)
    if only_ones(x, y):
        return _with_ones(s.full(x), y.shape)
    old, new, operands = list(x.shape), list(y.shape), [s.full(x)]
    start = next(
        i for i in range(x.rank + 1) if old[i : i + 1] != new[i : i + 1] or i + 1 >= min(x.rank, y.rank)
    )
    while min(len(old), len(new)) > start + 1 and old[-1] == new[-1]:
        del old[-1], new[-1]
    if len(new) == start + 1 < len(old):
        template = f"lax.collapse({{0}}, {start}{f', {len(old)}' * (len(old) < x.rank)})"
    elif len(old) == start + 1 < len(new) and 0 not in new and new[start] != 1:
        sizes = ", ".join(s.size(n, operands) for n in new[start + 1 :])
        template = f"split_axis({{0}}, {-1 if start == x.rank - 1 else start}, {sizes})"
    else:
        template = f"{{0:9}}.reshape({_relative(s, x, y, start, len(new), operands)})"
    return term(template, *operands, type_=y.type)


def _relative(s: Speller, x: Value, y: Value, start: int, end: int, operands: list[Value]) -> str:
    """The sizes of a reshape that changes only the axes from `start` up to `end`."""
    sizes = [s.size(n, operands) for n in y.shape[start:end]]
    kept = y.rank - end
    parts = [
        *[f"*{{0:9}}.shape[:{start}]"] * bool(start),
        *sizes,
        *[f"*{{0:9}}.shape[-{kept}:]"] * bool(kept),
    ]
    return ", ".join(parts) or "()"


@spell.register
def _transpose(op: core.Transpose, s: Speller, y: Value, x: Value) -> Terms:
    moved = [axis for axis, source in enumerate(op.perm) if axis != source]
    if moved == [x.rank - 2, x.rank - 1]:
        return call(s, y, "{0:9}.T" if x.rank == 2 else "{0:9}.mT", x)
    return call(
        s, y, f"{{0:9}}.swapaxes{tuple(moved)}" if len(moved) == 2 else f"{{0:9}}.transpose{op.perm}", x
    )


@spell.register
def _slice(op: core.Slice, s: Speller, y: Value, x: Value) -> Terms:
    operands = [s.full(x)]

    def item(whole: Size, start: Size, size: Size, step: int) -> str:
        stop = start + size if step == 1 else start + (size - 1) * step + 1
        spare = whole - stop
        if size == 0:
            return ":0"
        if isinstance(spare, int) and spare < step:
            end = ""
        else:
            end = (
                str(-spare)
                if isinstance(spare, int) and not isinstance(stop, int)
                else s.size(stop, operands)
            )
        is_from_end = isinstance(rest := whole - start, int) and rest > 0 and not isinstance(start, int)
        first = "" if start == 0 else str(-rest) if is_from_end else s.size(start, operands)
        return f"{first}:{end}{f':{step}' * (step > 1)}"

    items = list(map(item, x.shape, op.starts, op.sizes, op.steps))
    return _indexed(operands[0], items, y.type, operands)


@spell.register
def _reverse(op: core.Reverse, s: Speller, y: Value, x: Value) -> Terms:
    return call(s, y, f"jnp.flip({{0}}, {axes_text(op.axes, x.rank)})", x)


def _listed(start: int, count: int) -> str:
    return f"[{', '.join(f'{{{i}}}' for i in range(start, start + count))}]"


@spell.register
def _concat(op: core.Concat, s: Speller, y: Value, *xs: Value) -> Terms:
    return call(s, y, f"jnp.concatenate({_listed(0, len(xs))}, {axes_text([op.axis], y.rank)})", *xs)


def pads_text(s: Speller, pads: Sequence[tuple[Size, Size]], operands: list[Value]) -> str:
    return f"[{', '.join(s.shape(pair, operands) for pair in pads)}]"


@spell.register
def _pad(op: core.Pad, s: Speller, y: Value, x: Value, value: Value) -> Terms:
    operands = [s.full(x), s.loose(value)]
    return term(f"pad({{0}}, {pads_text(s, op.pads, operands)}, {{1}})", *operands, type_=y.type)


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
    padding = s.size(*amounts, operands) if len(amounts) == 1 else pads_text(s, pads, operands)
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
    elif name in ("max", "min") and not all(core.at_most(1, x.shape[axis]) for axis in op.axes):
        options += f", initial={literal(core.identity_of(op.name, s.held(x.dtype)), x.dtype)}"
    return call(s, y, f"{{0:9}}.{name}({axes_text(op.axes, x.rank)}{options})", x)


@spell.register
def _reduce(op: core.Reduce, s: Speller, y: Value, x: Value) -> Terms:
    return reduction(s, y, y)


@spell.register
def _arg_reduce(op: core.ArgReduce, s: Speller, y: Value, x: Value) -> Terms:
    return call(s, y, f"lax.arg{op.name}({{0}}, {op.axis}, {s.dtype(op.dtype)})", x)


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
    listed = _listed(0, len(xs)) if xs[1:] else "{0}"
    return several(y, f"lax.sort({listed}, {op.axis}, num_keys={op.keys})", list(map(s.full, xs)))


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
    return _listed(start, count) + options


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
