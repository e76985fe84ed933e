"""The layers in a summary, a picture and a profile."""

from xml.etree import ElementTree

import pytest

import onnx2jax
from tests.models import normal
from tests.networks import RESIDUAL, SHAPES, WIDTH, residual, stack

HOSTILE = '<script>&"\\N{x}\n</b>'


def texts(model):
    """The text of a picture, which must be well-formed and have no script."""
    root = ElementTree.fromstring(model._repr_svg_())
    assert not [x for x in root.iter() if "script" in x.tag]
    return [x.text for x in root.iter() if x.tag.endswith("text")]


def test_a_repeated_layer_is_shown_once():
    model = onnx2jax.load(residual(12))
    assert str(model.summary()).count("× 12") == 1
    assert sum("× 12" in x for x in texts(model)) == 1
    assert f"{WIDTH + 8 * WIDTH**2} weights each" in texts(model)


def test_layers_that_alternate_are_one_pattern():
    proto = stack(lambda i: RESIDUAL.replace("Tanh", ["Tanh", "Erf"][i % 2]), 8, SHAPES)
    assert "× 4" in str(onnx2jax.load(proto).summary())


def test_names_stay_text_in_a_picture():
    proto = residual(1)
    proto.graph.input[0].name = proto.graph.node[0].input[0] = HOSTILE
    assert HOSTILE.replace("\n", "\\n") in texts(onnx2jax.load(proto))


@pytest.mark.parametrize("grad", [False, True])
def test_a_profiles_rows_add_up_and_name_the_nodes(grad):
    profile = onnx2jax.load(residual(2)).profile(normal(512, WIDTH), grad=grad)
    for rows in (profile.layers, profile.nodes):
        assert sum(x.seconds for x in rows) == pytest.approx(profile.seconds)
    products = 2 * 512 * WIDTH * (WIDTH + 16 * WIDTH + 5)
    backward = 2 * products - 2 * 512 * WIDTH**2  # the input needs no gradient
    assert sum(x.flops for x in profile.nodes) == products + grad * backward
    assert "MatMul" in {x.operator for x in profile.nodes if x.seconds} and "GFLOP/s" in repr(profile)
