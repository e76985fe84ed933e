import pickle

import jax
import numpy as np
import pytest

from onnx2jax import DynamicShapeError, InputError, Padded
from tests.models import normal


def test_the_mask_and_the_crop_show_the_real_part():
    x = Padded(data := normal(3, 2, 4), {-1: 3, 0: 2})
    assert (
        x.sizes == {0: 2, 2: 3}
        and x.mask.shape == (3, 1, 4)
        and x.mask.sum() == 6
        and x.mask[:2, :, :3].all()
    )
    np.testing.assert_array_equal(x.crop(), data[:2, :, :3])
    assert Padded(data, {}).mask.all()


def test_a_stack_has_a_mask_for_each_entry():
    stack = Padded(normal(2, 3), {0: np.array([1, 3])})
    assert stack.mask.tolist() == jax.vmap(lambda x: x.mask)(stack).tolist() == [[1, 0, 0], [1, 1, 1]]
    with pytest.raises(InputError, match="cannot crop a stack"):
        stack.crop()


def test_it_is_a_pytree_of_the_data_the_sizes_and_valid():
    x = Padded(normal(4), {0: 2})
    assert [np.shape(leaf) for leaf in jax.tree.leaves(x)] == [(4,), (), ()]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(jax.jit(lambda x: x)(x))).crop(), x.crop())


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([2], "a dict from axes to sizes"),
        ({2: 1}, "size for axis 2"),
        ({0: 1, -2: 1}, "one axis twice"),
        ({0: 1.0}, "must be one integer"),
        ({0: [1, 1]}, "must be one integer"),
        ({1: 5}, "does not fit on axis 1"),
        ({1: -1}, "does not fit on axis 1"),
    ],
)
def test_wrong_sizes_are_refused(sizes, message):
    with pytest.raises(InputError, match=message):
        Padded(normal(3, 4), sizes)


def test_crop_needs_a_valid_and_concrete_result():
    with pytest.raises(DynamicShapeError, match="not valid"):
        Padded(normal(3), {0: 2}, valid=False).crop()
    with pytest.raises(DynamicShapeError, match="needs concrete sizes"):
        jax.jit(Padded.crop)(Padded(normal(3), {0: 2}))
