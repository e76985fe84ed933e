import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax import InputError
from tests.models import f32
from tests.reader.samples import parsed

X, IDS = f32([[1, 2, 3]]), np.array([2, 0])


@pytest.fixture(scope="module")
def model():
    return onnx2jax.load(parsed("g (float[1, 3] x, int64[n] ids) => (y) { y = Gather<axis = 1>(x, ids) }"))


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((X,), {}, r"missing input ids: int64\[n\]"),
        ((X, IDS, IDS), {}, r"takes 2 inputs \(x, ids\), but got 3"),
        ((X,), {"idz": IDS}, 'no input "idz".*"ids"'),
        ((X, IDS), {"x": X}, "both by position and by name"),
        (({"x": X, "ids": IDS}, IDS), {}, "model.run"),
        ((X[0], IDS), {}, r'"x" must have shape \[1, 3\], not \[3\].*x\[None\]'),
        ((X[None], IDS), {}, r"x\[0\]"),
        ((np.ones((8, 3)), IDS), {}, "fixed at batch 1.*vmap"),
        ((np.ones((8, 1, 3)), IDS), {}, "vmap"),
        ((np.ones((1, 4)), IDS), {}, "input_shapes="),
        ((X, 0), {}, r'"ids" must have shape \[n\], not \[\]'),
        ((X, IDS + 0.5), {}, '"ids" must be int64, not float64.*astype'),
        ((X + 1j, IDS), {}, '"x" must be float32, not complex64'),
        ((X, IDS + 2**40), {}, "index 109951162777. is out of range"),
        ((X, ["a"]), {}, '"ids" must be int64'),
        ((X, None), {}, '"ids" must be an array of numbers, not NoneType'),
        ((X, [[1], [1, 2]]), {}, '"ids" cannot be made an array'),
    ],
)
def test_a_mistake_is_named_with_its_fix(model, args, kwargs, message):
    model(X, IDS)  # so that the shortcut of a repeated call is there to be wrongly taken
    with pytest.raises(InputError, match=message):
        model(*args, **kwargs)


def test_the_advice_for_a_batch_works(model):
    batch = np.arange(6.0).reshape(2, 3)
    assert jax.vmap(lambda x: model(x, IDS))(batch[:, None]).tolist() == [[[2, 0]], [[5, 3]]]


def test_a_scalar_is_not_taken_for_a_batch():
    with pytest.raises(InputError, match=r"not \[\]\. Add the batch axis"):
        onnx2jax.load(parsed("g (float[1] x) => (y) { y = Neg(x) }"))(1.0)


@pytest.mark.parametrize("x", [[[1, 2, 3]], X.astype(np.float64), X.astype(np.float16), X.astype(">f4")])
@pytest.mark.parametrize("ids", [(2, 0), IDS.astype(np.uint8)])
def test_lists_and_other_widths_are_converted(model, x, ids):
    np.testing.assert_array_equal(model(x, ids), f32([[3, 1]]), strict=True)


def test_an_empty_list(model):
    assert model(X, []).shape == (1, 0)


def test_an_initializer_that_is_also_an_input_can_be_given_by_name():
    model = onnx2jax.load(parsed("g (float[2] w, float[2] x) => (y) <float[2] w = {2, 3}> { y = Mul(x, w) }"))
    x = f32([1, 1])
    assert [spec.name for spec in model.inputs] == ["x"]
    for call in (model, model, jax.jit(model)):
        assert call(x).tolist() == [2, 3]
        assert call(x, w=f32([5, 7])).tolist() == [5, 7]
    with pytest.raises(InputError, match=r'"w" must have shape \[2\]'):
        model(x, w=f32([5]))


def test_an_initializer_that_decides_a_shape_can_be_given_too():
    text = "g (float[6] x, int64[2] shape) => (y) <int64[2] shape = {2, 3}> { y = Reshape(x, shape) }"
    model, x = onnx2jax.load(parsed(text)), np.ones(6)
    assert [model(x).shape, model(x, shape=[6, 1]).shape, model(x).shape] == [(2, 3), (6, 1), (2, 3)]
