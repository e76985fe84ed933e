from onnx2jax import core
from onnx2jax.core import TensorType, dtypes


def test_what_two_run_time_integers_share_cancels():
    i, j = (core.parameter(TensorType(dtypes.INT64, ())) for _ in range(2))
    bounds = core.stack([i * 4, (i + 1) * 4, j * 4])
    assert core.difference(bounds[1], bounds[0]) == 4
    assert core.difference(bounds[2], bounds[0]) is None


def test_a_range_that_may_wrap_is_the_whole_type():
    byte = core.parameter(TensorType(dtypes.UINT8, (3,)))
    assert core.value_range(core.convert(byte, dtypes.INT32) - 128) == (-128, 127)
    assert core.value_range(byte - 128) == (0, 255)
