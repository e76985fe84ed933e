"""Idioms: patterns of several core ops that a person would write as one call."""

from collections.abc import Mapping

from onnx2jax import core
from onnx2jax.core import (
    Binary,
    Broadcast,
    Compare,
    Composite,
    Reshape,
    Select,
    Transpose,
    Unary,
    Value,
    dtypes,
)
from onnx2jax.source.contractions import convolution, reduction
from onnx2jax.source.speller import Idiom, Speller, only_ones
from onnx2jax.source.spellings import axes_text, broadcasting, call
from onnx2jax.source.terms import infix, is_literal, term

_HEADS_FIRST = (0, 2, 1, 3)


def _number(s: Speller, x: Value) -> object:
    """The value of `x`, if it is one known number."""
    own = s.loose(x)
    return own.data.item() if is_literal(own) and own.data is not None else None


def _unspread(s: Speller, x: Value) -> Value:
    """What `x` is a broadcast of, with no axes added."""
    while s.is_made(x) and (
        isinstance(x.op, Broadcast) or (isinstance(x.op, Reshape) and only_ones(x, x.inputs[0]))
    ):
        x = x.inputs[0]
    return x


def _vector(s: Speller, x: Value) -> Value | None:
    """The weight that `x` repeats along all axes but its last, if nothing else uses that."""
    source, own = _unspread(s, x), s.loose(x)
    steps = core.ancestors([x], [source]) if s.is_stored(source) else None
    if steps is None or not all(s.is_inner(y) for node in steps for y in (*node.inputs, *node.outputs)):
        return None
    is_vector = x.rank and all(y.shape == (*[1] * (y.rank - 1), x.shape[-1]) for y in (source, own))
    return core.flatten(source) if is_vector and source.dtype == dtypes.FLOAT32 else None


def _with_vector(s: Speller, y: Value, name: str) -> tuple[Value, Value] | None:
    """The operands of a sum or a product: one that has no other use, and a vector of weights."""
    if s.is_made(y) and isinstance(y.op, Binary) and y.op.name == name:
        for x, other in (y.inputs, y.inputs[::-1]):
            if s.is_inner(x) and (vector := _vector(s, other)) is not None:
                return x, vector
    return None


def _is_own_weight(s: Speller, x: Value) -> bool:
    return s.is_stored(x) and s.is_inner(x) and x.dtype == dtypes.FLOAT32


def _layer(s: Speller, y: Value) -> Value | None:
    """A product or a convolution by its own weight, with its bias."""
    product, bias = _with_vector(s, y, "add") or (y, None)
    parts: Mapping[str, Value] = {} if bias is None else {"bias": bias}
    match product:
        case Value(core.Dot(((i,), (j,)), ((), ()), None), (x, w)) if _is_own_weight(s, w) and w.rank == 2:
            matrix = core.moveaxis(w, j, 0)
            if i == x.rank - 1 and parts:
                weights = s.leaf({"weight": matrix, **parts}, "linear")
                return term("linear({0}, {1})", weights, s.full(x), type_=y.type)
            if i == x.rank - 1:
                return infix("@", s.full(x), s.weight(matrix), y.type)
        case Value(core.Conv(dtype=None) | core.ConvTranspose(dtype=None), (x, w)) if _is_own_weight(s, w):
            return convolution(s, product, "{0}", [s.leaf({"weight": w, **parts}, "conv"), s.full(x)])
    return None


def _plain_norm(s: Speller, y: Value, meaning: type) -> tuple[Value, Value, str] | None:
    """The operand, the epsilon and the option for the axes, if `y` is such a normalisation in one type."""
    match y:
        case Value(Composite(core.LayerNorm(axes) | core.RmsNorm(axes) as found, body), (x, eps)):
            is_plain = core.Convert not in body.kinds and isinstance(found, meaning) and x.shape == y.shape
            if is_plain and _number(s, eps) is not None:
                return (
                    s.full(x),
                    s.loose(eps),
                    "" if axes == (x.rank - 1,) else f", axis={axes_text(axes, x.rank)}",
                )
    return None


def _norm(s: Speller, y: Value) -> Value | None:
    if found := _plain_norm(s, y, core.LayerNorm):
        return term(f"standardize({{0}}, eps={{1}}{found[2]})", *found[:2], type_=y.type)
    shifted = _with_vector(s, y, "add")
    if not (scaled := _with_vector(s, shifted[0] if shifted else y, "mul")):
        return None
    if shifted and (found := _plain_norm(s, scaled[0], core.LayerNorm)):
        name, weights = "layer_norm", s.leaf({"weight": scaled[1], "bias": shifted[1]}, "norm")
    elif not shifted and (found := _plain_norm(s, scaled[0], core.RmsNorm)):
        name, weights = "rms_norm", s.weight(scaled[1], "norm")
    else:
        return None
    return term(f"{name}({{0}}, {{1}}, eps={{2}}{found[2]})", weights, *found[:2], type_=y.type)


def _batch_norm(s: Speller, y: Value) -> Value | None:
    match y:
        case Value(Binary("add"), (Value(Binary("mul"), (x, factors)) as scaled, offsets)) if s.is_inner(
            scaled
        ):
            factor, offset = _unspread(s, factors), _unspread(s, offsets)
            is_last_axis = s.loose(factors).shape == s.loose(offsets).shape == y.shape[-1:] == factor.shape
        case _:
            return None
    match factor, offset:
        case (
            Value(Binary("mul"), (weight, Value(Unary("rsqrt"), (Value(Binary("add"), (variance, eps)),)))),
            Value(Binary("sub"), (bias, Value(Binary("mul"), (mean, same)))),
        ) if is_last_axis and same is factor and s.is_made(factor) and s.is_made(offset):
            parts = {"weight": weight, "bias": bias, "mean": mean, "variance": variance}
            if all(_is_own_weight(s, w) for w in parts.values()) and _number(s, eps) is not None:
                operands = s.leaf(parts, "norm"), s.full(x), s.loose(eps)
                return term("batch_norm({0}, {1}, eps={2})", *operands, type_=y.type)
    return None


def _activation(s: Speller, y: Value) -> Value | None:
    def applied(template: str, *operands: Value) -> Value:
        terms, type_ = broadcasting(s, y, operands)
        return term(template, *terms, type_=type_)

    if not all(map(s.is_made, y.inputs[:1])) and not isinstance(y.op, Binary | Composite):
        return None
    match y:
        case Value(Composite(core.Gelu(is_tanh), body), (x,)) if core.Convert not in body.kinds:
            return applied(f"jax.nn.gelu({{0}}, approximate={is_tanh})", x)
        case Value(Select(), (Value(Compare("le"), (x, limit)), low, high)) if (
            high is x and _number(s, limit) == 0
        ):
            return (
                applied("jax.nn.relu({0})", x) if _number(s, low) == 0 and dtypes.is_float(x.dtype) else None
            )
        case Value(
            Select(), (test, x, Value(Binary("mul"), (alpha, Value(Unary("expm1"), (low,)) as curve)) as tail)
        ):
            if (
                all(map(s.is_inner, (tail, curve, low)))
                and low.op == Select()
                and low.inputs[::2] == (test, x)
            ):
                is_elu = test.op == Compare("lt") and test.inputs[1] is x
                is_elu = is_elu and _number(s, test.inputs[0]) == _number(s, low.inputs[1]) == 0
                return applied("jax.nn.elu({0}, {1})", x, alpha) if is_elu else None
        case Value(Binary("mul"), (x, Value(Unary("logistic"), (gated,)) as gate)) if (
            gated is x and s.is_made(gate)
        ):
            return applied("jax.nn.silu({0})", x)
        case Value(Binary("min"), (Value(Binary("max"), (x, low)) as inner, high)) if s.is_inner(inner):
            return applied("jnp.clip({0}, {1}, {2})", x, low, high)
    return None


def _reduced(s: Speller, x: Value) -> Value | None:
    """The Reduce that `x` is, with its axes dropped or kept."""
    inner = x.inputs[0] if isinstance(x.op, Reshape) and s.is_inner(x.inputs[0]) else x
    if not isinstance(op := inner.op, core.Reduce):
        return None
    kept = tuple(1 if axis in op.axes else size for axis, size in enumerate(inner.inputs[0].shape))
    return inner if inner is x or x.shape == kept else None


def _reduction(s: Speller, y: Value) -> Value | None:
    """A reduction that keeps its axes, or a mean."""
    match y:
        case Value(Reshape()) if (reduced := _reduced(s, y)) is not None:
            return reduction(s, y, reduced)
        case Value(Binary("div"), (total, divisor)) if s.is_inner(total) and y not in s.before_steps:
            if (reduced := _reduced(s, total)) is None or y.dtype not in (dtypes.FLOAT32, dtypes.FLOAT64):
                return None
            op, count = reduced.op, _unspread(s, divisor)
            count = count.inputs[0] if isinstance(count.op, core.Convert) and s.is_made(count) else count
            if (
                isinstance(op, core.Reduce)
                and op.name == "sum"
                and count.size == 1
                and count.data is not None
            ):
                is_mean = count.data.item() == core.product(reduced.inputs[0].shape[axis] for axis in op.axes)
                return reduction(s, y, reduced, "mean") if is_mean else None
    return None


def _heads(s: Speller, y: Value) -> Value | None:
    match y:
        case Value(
            Transpose((0, 2, 1 | 3, _) as perm), (Value(Reshape((*rows, _, int(size))), (x,)) as inner,)
        ):
            if s.is_made(inner) and x.shape[:-1] == tuple(rows) and size:
                return call(s, y, f"split_heads({{0}}, {size}){'.mT' * (perm != _HEADS_FIRST)}", x)
        case Value(Reshape((*rows, _)), (Value(Transpose((0, 2, 1, 3)), (x,)) as inner,)):
            return (
                call(s, y, "merge_heads({0})", x)
                if s.is_made(inner) and inner.shape[:2] == tuple(rows)
                else None
            )
    return None


def _repeat(s: Speller, y: Value) -> Value | None:
    """Each element of an axis several times in a row, as keys are for grouped heads."""
    match y:
        case Value(Reshape(shape), (Value(Broadcast(), (Value(Reshape(), (x,)) as raised,)) as spread,)):
            axes = [i for i, (a, b) in enumerate(zip(x.shape, shape, strict=False)) if a != b]
            if (
                len(axes) == 1
                and x.rank == y.rank == spread.rank - 1
                and s.is_made(spread)
                and s.is_made(raised)
            ):
                head, count, tail = x.shape[: axes[0] + 1], spread.shape[axes[0] + 1], x.shape[axes[0] + 1 :]
                is_repeat = (raised.shape, spread.shape) == ((*head, 1, *tail), (*head, count, *tail))
                if is_repeat and isinstance(count, int):
                    return call(s, y, f"jnp.repeat({{0}}, {count}, axis={axes[0]})", x)
    return None


def _item(s: Speller, y: Value) -> Value | None:
    """One position of an axis, with that axis dropped."""
    match y:
        case Value(Reshape(shape), (Value(core.Slice(starts, sizes), (x,)) as part,)) if s.is_made(part):
            axes = [i for i, size in enumerate(x.shape) if size != sizes[i]]
            if (
                len(axes) == 1
                and shape == core.without(sizes, axes)
                and isinstance(start := starts[axes[0]], int)
            ):
                before = "..., " if 1 < axes[0] == y.rank else ":, " * axes[0]
                return call(s, y, f"{{0:9}}[{before}{start}]", x) if sizes[axes[0]] == 1 else None
    return None


def _take(s: Speller, y: Value) -> Value | None:
    """A gather in which a negative index counts from the end, as it does in JAX."""
    if not isinstance(op := y.op, core.Gather) or op.batch:
        return None
    x, *given = y.inputs
    indices = [
        z for i, size in zip(given, x.shape[op.axis :], strict=False) if (z := _raw(s, i, size)) is not None
    ]
    if len(indices) < len(given):
        return None
    if indices[1:]:
        places = ", ".join(f"{{{i + 1}}}" for i in range(len(indices)))
        return call(s, y, f'{{0:9}}.at[{":, " * op.axis}{places}].get(mode="fill")', x, *indices)
    place, size = _number(s, indices[0]), x.shape[op.axis]
    if isinstance(place, int) and not indices[0].rank and core.at_most(max(place + 1, -place), size):
        return call(s, y, f"{{0:9}}[{':, ' * op.axis}{place}]", x)
    return call(s, y, f"jnp.take({{0}}, {{1}}, axis={op.axis})", x, *indices)


def _raw(s: Speller, index: Value, size: core.Size) -> Value | None:
    """An index as it was before `size` was added to its negative values. None if it may still have some."""
    match index:
        case Value(
            Select(),
            (Value(Compare("lt"), (raw, zero)) as test, Value(Binary("add"), (_, more)) as total, same),
        ):
            is_wrapped = all(map(s.is_made, (index, test, total))) and same is raw and _number(s, zero) == 0
            if (
                is_wrapped
                and (added := _unspread(s, more).data) is not None
                and added.ravel().tolist() == [size]
            ):
                return raw
    return index if core.value_range(index)[0] >= 0 else None


IDIOMS: tuple[Idiom, ...] = (
    _layer,
    _norm,
    _batch_norm,
    _activation,
    _reduction,
    _heads,
    _repeat,
    _item,
    _take,
)
