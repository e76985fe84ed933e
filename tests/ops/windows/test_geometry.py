import itertools

import pytest

from onnx2jax import core
from onnx2jax.ops.windows.geometry import windows, with_overhang

N = core.symbol("n")


def at(size, n):
    return size.evaluate({"n": n}) if isinstance(size, core.Dim) else size


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_divides_the_size_by_the_stride(auto_pad):
    for taps, stride, dilation in itertools.product([1, 2, 3, 4], [1, 2, 3], [1, 2]):
        (symbolic,) = windows([N], [taps], [stride], [dilation], auto_pad=auto_pad)
        for n in range(1, 12):
            (window,) = windows([n], [taps], [stride], [dilation], auto_pad=auto_pad)
            assert window.count(n) == at(symbolic.count(N), n) == -(-n // stride)
            assert window.pads == (at(symbolic.before, n), at(symbolic.after, n))
            assert window.after - window.before in (0, 1 if auto_pad == "SAME_UPPER" else -1)


def test_ceil_mode_keeps_the_windows_that_start_before_the_end():
    for taps, stride, before, after in itertools.product([1, 2, 3], [1, 2, 3], [0, 1], [0, 1, 2]):
        (window,) = windows([N], [taps], [stride], pads=[before, after])
        for n in range(3, 12):
            count = -(-(n + before + after - taps) // stride) + 1
            want = sum(i * stride < before + n for i in range(count))
            assert with_overhang(window, n).count(n) == at(with_overhang(window, N).count(N), n) == want


def test_ceil_mode_adds_no_padding_where_the_windows_fit():
    (window,) = windows([8], [2], [2])
    assert with_overhang(window, 8) == window


@pytest.mark.parametrize(
    "attributes", [{"strides": [0]}, {"dilations": [1, 1]}, {"pads": [-1, 0]}, {"auto_pad": "SAME"}]
)
def test_bad_attributes_are_named(attributes):
    with pytest.raises(core.InvalidModelError, match=next(iter(attributes))):
        windows([5], [3], **attributes)
