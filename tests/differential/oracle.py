"""What a case must give, by ONNX Runtime, and how closely."""

import re
from copy import copy

import jax
import numpy as np

from tests.closeness import allowed_errors, assert_within
from tests.differential import halves
from tests.differential.case import Excluded, exclude, feeds, packed
from tests.models import onnxruntime

_TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "float64": 2e-5}
# Valid cases that ONNX Runtime cannot run. Any other error of its means that a generator is at fault.
_LIMITS = (
    "NOT_IMPLEMENTED",
    "data type is not supported with Scatter",
    "Dilation not supported for AutoPadType::SAME",
    "Pad reflect: p.*-pad .* exceeds maximum allowed",  # it crops first, and then has too little to reflect
    "The only subscript labels allowed",  # an upper-case letter in an Einsum's implicit output
    "padding values must be non-negative",  # its own SAME padding, for a stride wider than the window
    "is not defined for empty set with bool type",
    "running MatMul node.*Tensor type mismatch",  # an empty sum of unsigned integers
)


class Unanswered(Exception):
    """ONNX Runtime cannot run this valid case."""


def consult(case):
    """Sets the case's expected outputs, and the error that each of their elements may have."""
    if case.is_half_graph:
        case.expected, spreads = halves.answers(case)
        case.allowed = list(map(_allowed_in_half_graph, case.expected, spreads))
        return
    try:
        if case.factors and (case.inputs | case.constants)[case.factors[0]].dtype == np.float16:
            case.expected, cancelled = halves.answers_of_sum(case)
            case.allowed = list(map(allowed, case.expected))
            case.allowed[0] = case.allowed[0] + cancelled
        else:
            case.expected = _answers(case)
            case.allowed = [allowed(y) if y.dtype.kind == "f" else None for y in case.expected]
    except Excluded:
        raise
    except Exception as error:  # its errors share no base class
        if re.search("|".join(_LIMITS), str(error)):
            raise Unanswered from error
        raise AssertionError(f"ONNX Runtime finds fault with this case: {error}\n{case}") from error


def _answers(case):
    if case.nan_acts_as is None:
        return onnxruntime(packed([case]), feeds([case]))
    answers = _answers_with(case, case.nan_acts_as)
    return [np.where(y == case.nan_acts_as, np.nan, y) if y.dtype.kind == "f" else y for y in answers]


def _answers_with(case, number):
    """ONNX Runtime's outputs with `number` in place of each NaN of the operands."""
    other = copy(case)
    other.inputs, other.constants = (
        {
            name: np.where(x != x, number, x).astype(x.dtype) if (x != x).any() else x
            for name, x in group.items()
        }
        for group in (case.inputs, case.constants)
    )
    return onnxruntime(packed([other]), feeds([other]))


def _with_skipped_nans(got, case):
    """`got`, with NaN where it rightly left one unread: the oracle's NaN there comes from a weight of 0."""
    (low,), (high,) = (_answers_with(case, number) for number in (0, 1e6))
    is_right = (abs(high - low) < 1) & (abs(got - low) <= allowed(low))
    return np.where(np.isnan(case.expected[0]) & is_right, np.float32(np.nan), got)


def allowed(want):
    """Operands are of order 1 or more, so a result that is small throughout has cancelled."""
    return allowed_errors(want.astype(float), _TOLERANCES[want.dtype.name], least_largest=1)


def _allowed_in_half_graph(want, spread):
    """The floor is measured here, and is mostly far below that of `allowed`."""
    sizes = np.abs(want.astype(float))
    most = _TOLERANCES["float16"] * sizes.max(initial=1)
    exclude((4 * spread + sizes * 2**-10 > most).any(), "the graph magnifies its rounding errors")
    return np.minimum(_TOLERANCES["float16"] / 2 * sizes + 8 * spread + _TOLERANCES["float32"], most)


def assert_same(got, cases):
    """`got` has the outputs of all the cases. Types may differ only as they do with x64 off."""
    expected = [(case, *pair) for case in cases for pair in zip(case.expected, case.allowed, strict=True)]
    for a, (case, b, errors) in zip(map(np.asarray, got), expected, strict=True):
        try:
            _assert_output(a, b, errors, case)
        except AssertionError as error:
            error.add_note(str(case) if cases[1:] else "")  # it may fail only beside the others
            raise


def _assert_output(a, b, errors, case):
    assert a.shape == b.shape, f"the shape is {a.shape}, not {b.shape}"
    assert a.dtype in (b.dtype, jax.dtypes.canonicalize_dtype(b.dtype)), f"{a.dtype} is not {b.dtype}"
    if a.dtype.kind == "f":
        a = _with_skipped_nans(a, case) if case.may_skip_nan else a
        assert_within(a.astype(float), b.astype(float), errors)
    elif not np.array_equal(a, b):
        np.testing.assert_array_equal(a, b)
