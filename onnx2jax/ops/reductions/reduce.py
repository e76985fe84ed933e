"""Reductions, running totals and rankings along axes."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from onnx2jax import core
from onnx2jax.core import Value, dtypes
from onnx2jax.ops.registry import Count, Int, Ints, operator

Reducer: TypeAlias = Callable[[Value, Sequence[int]], Value]


def guarded_sqrt(x: Value) -> Value:
    """A square root whose derivative at 0 is 0, so that a norm of zeros has a finite gradient."""
    is_zero = core.equal(x, 0)
    return core.where(is_zero, 0, core.sqrt(core.where(is_zero, 1, x)))


def distinct_axes(axes: Sequence[int], rank: int) -> tuple[int, ...]:
    """A reduction's axes, normalised and without repeats. An empty list means all axes."""
    return tuple(dict.fromkeys(core.normalize_axis(axis, rank) for axis in axes or range(rank)))


def _as_float(x: Value) -> Value:
    return core.widen(x) if dtypes.is_float(x.dtype) else core.convert(x, dtypes.FLOAT64)


def _accumulator(x: Value) -> Value:
    return core.widen(x) if dtypes.is_float(x.dtype) else x


def _sum_of_squares(x: Value, axes: Sequence[int]) -> Value:
    x = _accumulator(x)
    return core.reduce_sum(x * x, axes)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    x = _as_float(x)
    peak = core.reduce_max(core.stop_gradient(x), axes)
    is_finite = abs(peak) < math.inf
    shift = core.unsqueeze(core.where(is_finite, peak, 0), axes)
    total = core.reduce_sum(core.exp(core.binary("sub_peak", x, shift)), axes)
    return core.log(core.where(is_finite, total, 1)) + peak


def _register_reduction(name: str, reducer: Reducer, axes_input_since: int = 18) -> None:
    """Registers both versions of a Reduce operator. `reducer` drops the axes, and may give a wider type."""

    @operator(name, since=axes_input_since)
    def reduction(
        x: Value, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Value:
        axes = () if noop_with_empty_axes and not axes else distinct_axes(axes or (), x.rank)
        y = core.convert(reducer(x, axes), x.dtype)
        return core.unsqueeze(y, axes) if keepdims else y

    @operator(name, since=1)
    def reduction_1(x: Value, *, axes: Sequence[int] = (), keepdims: int = 1) -> Value:
        return reduction(x, axes, keepdims=keepdims)


_register_reduction("ReduceSum", core.reduce_sum, axes_input_since=13)
_register_reduction("ReduceProd", core.reduce_prod)
_register_reduction("ReduceMax", core.reduce_max)
_register_reduction("ReduceMin", core.reduce_min)
_register_reduction("ReduceMean", core.reduce_mean)
_register_reduction("ReduceSumSquare", _sum_of_squares)
_register_reduction("ReduceL1", lambda x, axes: core.reduce_sum(abs(x), axes))
_register_reduction("ReduceL2", lambda x, axes: guarded_sqrt(_sum_of_squares(_as_float(x), axes)))
_register_reduction("ReduceLogSum", lambda x, axes: core.log(core.reduce_sum(_as_float(x), axes)))
_register_reduction("ReduceLogSumExp", _log_sum_exp)


def _register_search(name: str, find_first: Callable[[Value, int], Value]) -> None:
    @operator(name)
    def search(x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
        index = find_first(core.reverse(x, axis) if select_last_index else x, axis)
        if select_last_index:
            index = -index + (x.shape[axis] - 1)
        return core.unsqueeze(index, axis) if keepdims else index


_register_search("ArgMax", core.argmax)
_register_search("ArgMin", core.argmin)


def _register_running(name: str, combine: Literal["sum", "prod"], since: int) -> None:
    @operator(name, since=since)
    def running(x: Value, axis: Int, *, exclusive: int = 0, reverse: int = 0) -> Value:
        if exclusive:
            before, after = (0, 1) if reverse else (1, 0)
            padded = core.pad_axis(x, axis, before, after, core.identity_of(combine, x.dtype))
            x = core.narrow(padded, axis, after, x.shape[axis])
        return core.convert(core.cumulative(combine, _accumulator(x), axis, bool(reverse)), x.dtype)


_register_running("CumSum", "sum", since=11)
_register_running("CumProd", "prod", since=26)


@operator("LogCumSumExp", since=29)
def log_cum_sum_exp(x: Value, *, axis: int = 0) -> Value:
    return core.convert(core.cumulative("logsumexp", core.widen(x), axis), x.dtype)


@operator("TopK", since=10)
def top_k(x: Value, k: Count, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    """The results are always sorted, which `sorted=0` also allows."""
    rows = core.moveaxis(x, axis, -1)
    values, indices = core.top_k(rows if largest else _in_reverse_order(rows), k)
    if not largest:
        values = core.gather(rows, [indices], -1, batch=x.rank - 1, in_range=True)
    return [core.moveaxis(y, -1, axis) for y in (values, indices)]


def _in_reverse_order(x: Value) -> Value:
    """Maps `x` to values that sort the other way round, counting a NaN in `x` as its largest value.

    Integers are complemented, since negating them can overflow.
    """
    return core.where(core.is_nan(x), -math.inf, -x) if dtypes.is_float(x.dtype) else ~x


@operator("TopK", since=1)
def top_k_1(x: Value, *, k: int, axis: int = -1) -> list[Value]:
    return top_k(x, k, axis=axis)
