"""How constants, elementwise ops and changes of shape are spelled."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from onnx2jax import core
from onnx2jax.core import Size, TensorType, UnsupportedError, Value, dtypes
from onnx2jax.lowering.sub_byte import CARRIERS
from onnx2jax.source.speller import Speller, Terms, only_ones, spell
from onnx2jax.source.terms import Level, infix, is_number, literal, term

_SIGNS = {
    "add": "+", "sub": "-", "sub_peak": "-", "mul": "*", "div": "/", "approximate_div": "/", "and": "&",
    "or": "|", "xor": "^", "shift_left": "<<", "shift_right": ">>", "eq": "==", "ne": "!=", "lt": "<",
    "le": "<=",
}  # fmt: skip
# An op that is not placeholders has the function of its name in `jnp`.
_FUNCTIONS = {
    "abs": "abs", "rsqrt": "lax.rsqrt", "logistic": "jax.nn.sigmoid", "erf": "lax.erf", "erfc": "lax.erfc",
    "stop_gradient": "lax.stop_gradient", "max": "jnp.maximum", "min": "jnp.minimum", "rem": "jnp.fmod",
    "complex": "lax.complex",
}  # fmt: skip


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
        placeholders = ", ".join(f"{{{i}}}" for i in range(len(sizes)))
        shaped = f".reshape{y.shape}" if y.rank > 1 else ""
        return term(f"jnp.array([{placeholders}], {s.dtype(y.dtype)}){shaped}", *sizes, type_=y.type)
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
    has_elements = 0 not in y.shape  # or else the axes in between need not have the same product
    if len(new) == start + 1 < len(old) and has_elements:
        template = f"lax.collapse({{0}}, {start}{f', {len(old)}' * (len(old) < x.rank)})"
    elif len(old) == start + 1 < len(new) and has_elements and new[start] != 1:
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


def placeholders(start: int, count: int) -> str:
    return f"[{', '.join(f'{{{i}}}' for i in range(start, start + count))}]"


@spell.register
def _concat(op: core.Concat, s: Speller, y: Value, *xs: Value) -> Terms:
    return call(s, y, f"jnp.concatenate({placeholders(0, len(xs))}, {axes_text([op.axis], y.rank)})", *xs)


def pads_text(s: Speller, pads: Sequence[tuple[Size, Size]], operands: list[Value]) -> str:
    return f"[{', '.join(s.shape(pair, operands) for pair in pads)}]"


@spell.register
def _pad(op: core.Pad, s: Speller, y: Value, x: Value, value: Value) -> Terms:
    operands = [s.full(x), s.loose(value)]
    return term(f"pad({{0}}, {pads_text(s, op.pads, operands)}, {{1}})", *operands, type_=y.type)
