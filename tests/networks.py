"""Small networks of many layers, with no module names."""

import numpy as np

from tests.models import build, f32, normal

WIDTH = 8


def stack(layer, count, shapes, *, first="h0 = MatMul(x, start)", x=(3, WIDTH), **constants):
    """`count` layers between two products. In `layer`, @ is its number, $h its input and $y its output."""
    weights, body = {"start": normal(WIDTH, WIDTH), "head": normal(WIDTH, 5), **constants}, [first]
    for i in range(count):
        text = layer(i) if callable(layer) else layer
        body.append(text.replace("$h", f"h{i}").replace("$y", f"h{i + 1}").replace("@", str(i)))
        weights |= {f"{name}{i}": f32(0.3 * normal(*shape)) for name, shape in shapes.items()}
    proto = build(f"{' '.join(body)} y = MatMul(h{count}, head)", {"x": np.zeros(x, np.float32)}, weights)
    proto.graph.input[0].type.tensor_type.shape.dim[-1].dim_value = WIDTH
    return proto


RESIDUAL = """n@ = LayerNormalization($h, g@) u@ = MatMul(n@, up@) t@ = Tanh(u@) d@ = MatMul(t@, down@)
    $y = Add($h, d@)"""
SHAPES = {"g": (WIDTH,), "up": (WIDTH, 4 * WIDTH), "down": (4 * WIDTH, WIDTH)}


def residual(count, **options):
    return stack(RESIDUAL, count, SHAPES, **options)
