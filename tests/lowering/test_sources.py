import jax
import numpy as np
import pytest

from onnx2jax import core
from onnx2jax.core.dtypes import FLOAT32
from onnx2jax.lowering import Context, evaluate


@pytest.mark.parametrize("shape", [(), (0, 3), (1, 2, 60), (3, 300, 300)], ids=str)
@pytest.mark.parametrize("distribution", ["normal", "uniform"])
def test_random_numbers_are_those_of_jax_for_that_shape(distribution, shape):
    key, data = jax.random.key(3), core.parameter(core.KEY)
    graph = core.Graph((data,), (core.apply(core.Random(distribution, shape, FLOAT32), data),))
    (got,) = evaluate(graph, Context(), [jax.random.key_data(key)])
    np.testing.assert_array_equal(got, getattr(jax.random, distribution)(key, shape, FLOAT32), strict=True)
