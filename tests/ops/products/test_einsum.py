import re

import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, normal


def einsum(equation, shapes):
    inputs = {name: normal(*shape) for name, shape in zip("abcd", shapes, strict=False)}
    return f'y = Einsum<equation="{equation}">({", ".join(inputs)})', inputs


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd, bhkd -> bhqk", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("ba", [(2, 3)]),
        ("aB,Bc,Z", [(2, 3), (3, 4), (5,)]),
        ("ii", [(3, 3)]),
        ("ijii,kk->jki", [(2, 3, 2, 2), (4, 4)]),
        ("...ij,...jk", [(5, 1, 2, 3), (4, 3, 2)]),
        ("i...,...j->j...i", [(2, 3, 4), (1, 5)]),
        ("ij,jk->ik", [(2, 1), (3, 4)]),
        (",i->i", [(), (3,)]),
        ("i,i,i,ij->j", [(3,), (3,), (3,), (3, 2)]),
        ("ij,jk->ik", [(2, 0), (0, 3)]),
    ],
)
def test_against_numpy(equation, shapes):
    body, inputs = einsum(equation, shapes)
    loaded = check(body, inputs, want=np.einsum(equation, *inputs.values()))
    assert loaded.outputs[0].shape is not None


@pytest.mark.parametrize(
    ("equation", "operands"),
    [("i,i,j->j", [[1000, 500], [1000, -3], [2**-10, -(2**-12)]]), ("i,j->j", [[1000] * 70, [0.25, -0.5]])],
)
def test_a_partial_result_may_be_too_large_for_float16(equation, operands):
    inputs = {name: np.float16(x) for name, x in zip("abc", operands, strict=False)}
    want = np.einsum(equation, *map(np.float64, operands)).astype(np.float16)
    check(f'y = Einsum<equation="{equation}">({", ".join(inputs)})', inputs, want=want)


def test_a_chain_starts_from_its_vector():
    body, inputs = einsum("ij,jk,k->i", [(5, 6), (6, 7), (7,)])
    text = onnx2jax.load(build(body, inputs)).lower(*inputs.values()).as_text()
    assert not re.search("tensor<(5x7|7x5)x", text)


@pytest.mark.parametrize(
    ("equation", "error"),
    [
        ("ij", onnx2jax.InvalidModelError),
        ("i.j,k", onnx2jax.InvalidModelError),
        ("ij,k->ii", onnx2jax.InvalidModelError),
        ("ij,k->z", onnx2jax.InvalidModelError),
        ("i,k", onnx2jax.ShapeError),
        ("ijl...,k", onnx2jax.ShapeError),
        ("ij,j", onnx2jax.ShapeError),
        ("ii,k", onnx2jax.ShapeError),
    ],
)
def test_equations_that_do_not_fit(equation, error):
    with pytest.raises(error):
        onnx2jax.load(build(*einsum(equation, [(2, 3), (4,)]), symbolic=False))
