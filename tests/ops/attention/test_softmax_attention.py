import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import build, check, integers, normal, reference

ALL = "y key value qk"


def heads(q_heads=4, kv_heads=2, queries=3, keys=5):
    return {
        "q": normal(2, q_heads, queries, 8),
        "k": normal(2, kv_heads, keys, 8),
        "v": normal(2, kv_heads, keys, 6),
    }


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("shape", [(3, 5), (4, 3, 5), (2, 1, 1, 5), (2, 4, 3, 5)])
def test_masks_follow_grouped_heads(shape, symbolic):
    inputs = heads() | {"m": normal(*shape)}
    check("y = Attention(q, k, v, m)", inputs, want=reference, opset=24, symbolic=symbolic)


@pytest.mark.parametrize("mode", [1, 2, 3])
def test_cache_softcap_and_window_together(mode):
    inputs = heads(keys=3) | {"m": normal(3, 7) > -1, "pk": normal(2, 2, 4, 8), "pv": normal(2, 2, 4, 6)}
    attributes = f"is_causal=1, softcap=0.7, left_window_size=2, qk_matmul_output_mode={mode}"
    body = f"y, key, value, qk = Attention<{attributes}>(q, k, v, m, pk, pv)"
    check(body, inputs, want=reference, outputs=ALL, opset=25)


def test_mode_0_is_the_product_before_the_softcap():
    inputs = heads(2, 2)
    body = 'y, "", "", qk = Attention<softcap=0.1, scale=-2.0>(q, k, v)'
    check(body, inputs, want=-2 * inputs["q"] @ inputs["k"].swapaxes(2, 3), outputs="qk", opset=23)


def test_packed_heads_have_exact_symbolic_shapes():
    inputs = {"q": normal(2, 3, 32), "k": normal(2, 5, 16), "v": normal(2, 5, 12)}
    model = check("y = Attention<q_num_heads=4, kv_num_heads=2>(q, k, v)", inputs, opset=23)
    assert [str(size) for size in model.outputs[0].shape[:2]] == ["q0", "q1"]


def test_a_mask_of_one_key_broadcasts_in_opset_23_and_is_padded_later():
    inputs = heads(2, 2) | {"m": np.ones((3, 1), bool)}
    unmasked = reference(build("y = Attention(q, k, v)", inputs, opset=23), inputs)[0]
    check("y = Attention(q, k, v, m)", inputs, want=unmasked, opset=23)
    check("y = Attention(q, k, v, m)", inputs, want=inputs["v"][:, :, :1].repeat(3, 2), opset=24)


def test_an_integer_mask_is_added():
    check(
        "y = Attention(q, k, v, m)",
        heads() | {"m": integers(-2, 2, 3, 5)},
        want=lambda *a: [reference(*a)[0].astype(np.float32)],
        opset=24,
    )


def test_a_window_beyond_int32_is_no_bound():
    body = f"y = Attention<left_window_size={2**40}, right_window_size={2**40}>(q, k, v)"
    check(body, heads(), want=reference, opset=25)


def test_external_cache_with_fewer_keys_than_queries():
    inputs = heads() | {"n": np.array([2, 5])}
    check('y = Attention<is_causal=1>(q, k, v, "", "", "", n)', inputs, want=reference, opset=24)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (3, 0)])
def test_empty_sequences(queries, keys):
    want = np.zeros((2, 4, queries, 6), np.float32)
    check("y = Attention<is_causal=1>(q, k, v)", heads(queries=queries, keys=keys), want=want, opset=23)


@pytest.mark.parametrize("additive", [False, True])
def test_a_fully_masked_row_is_zero_with_zero_gradients(additive):
    inputs, mask = heads(), np.arange(3)[:, None].repeat(5, 1) != 1
    mask = np.where(mask, 0, -np.inf).astype(np.float32) if additive else mask
    model = onnx2jax.load(build("y = Attention<softcap=3.0>(q, k, v, m)", inputs | {"m": mask}, opset=23))
    assert not np.asarray(model(**inputs, m=mask))[:, :, 1].any()
    gradients = jax.grad(lambda xs: model(**xs, m=mask).sum())(inputs)
    assert all(np.isfinite(g).all() for g in gradients.values())
    assert not gradients["q"][:, :, 1].any()
    assert gradients["q"][:, :, 0].all()


@pytest.mark.parametrize(
    ("body", "inputs", "error", "message"),
    [
        ("y = Attention(q, k, v)", heads(3, 2), onnx2jax.ShapeError, "3 query heads evenly among 2"),
        ("y = Attention(q, k, v, m)", heads() | {"m": normal(3, 6)}, onnx2jax.ShapeError, "only 5 keys"),
        (
            "y = Attention(q, k, v, m)",
            heads() | {"m": normal(2, 3, 5)},
            onnx2jax.ShapeError,
            "must broadcast",
        ),
        ('y = Attention(q, k, v, "", k)', heads(), onnx2jax.InvalidModelError, "together"),
        ("y = Attention(q, q, q)", {"q": normal(1, 2, 4)}, onnx2jax.InvalidModelError, "q_num_heads"),
        (
            "y = Attention<softmax_precision=7>(q, k, v)",
            heads(),
            onnx2jax.InvalidModelError,
            "softmax_precision",
        ),
    ],
)
def test_errors(body, inputs, error, message):
    with pytest.raises(error, match=message):
        onnx2jax.load(build(body, inputs, opset=24, symbolic=False))(**inputs)


def test_flex_modifiers_see_whole_heads_and_outer_values():
    inputs = heads() | {"slope": normal(4, 1, 5)}
    body = """y = ai.onnx.preview.FlexAttention<
        score_mod = a (float[] s) => (float[] t) { t = Add(s, slope) },
        prob_mod = b (float[] p) => (float[] r) { r = Mul(p, p) }>(q, k, v)"""
    model = build(body, inputs, opset=25)
    model.opset_import.add(domain="ai.onnx.preview", version=1)
    k, v = (inputs[name].repeat(2, 1) for name in "kv")
    probabilities = jax.nn.softmax(inputs["q"] @ k.swapaxes(2, 3) / 8**0.5 + inputs["slope"])
    np.testing.assert_allclose(onnx2jax.load(model)(**inputs), probabilities**2 @ v, atol=1e-5)
