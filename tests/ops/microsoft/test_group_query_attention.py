import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, integers, normal, onnxruntime
from tests.padded import check_padded, cropped

ORDER = "q k v pk pv seqlens total cos sin at bias sink k_scale v_scale q_norm k_norm valid"
TABLES = {"cos": normal(16, 8), "sin": normal(16, 8)}
OUTPUTS = "y key value"


def step(lengths, queries, past=None, total=None):
    """Operands for a step after which the entries of the batch have these lengths."""
    batch = len(lengths)
    inputs = {
        "q": normal(batch, queries, 64),
        "k": normal(batch, queries, 32),
        "v": normal(batch, queries, 32),
    }
    if past is not None:
        inputs |= {name: normal(batch, 2, past, 16) for name in ("pk", "pv")}
    return inputs | {"seqlens": np.int32(lengths) - 1, "total": np.int32(total or max(lengths))}


def node(inputs, attributes="", outputs=OUTPUTS):
    names = ", ".join(name if name in inputs else '""' for name in ORDER.split())
    attributes = ", ".join(["num_heads=4, kv_num_heads=2", *attributes.split()])
    return f"{', '.join(outputs.split())} = com.microsoft.GroupQueryAttention<{attributes}>({names})"


def run(inputs, attributes="", outputs=OUTPUTS, **options):
    return check(node(inputs, attributes, outputs), inputs, outputs=outputs, **options)


@pytest.mark.parametrize("attributes", ["do_rotary=1", "local_window_size=2 softcap=0.5 smooth_softmax=1"])
@pytest.mark.parametrize(
    ("lengths", "queries", "past"),
    [([4, 2], 4, None), ([4, 2], 4, 0), ([4, 2], 4, 9), ([6, 3], 1, 5), ([6, 3], 1, 9), ([7], 3, 4)],
    ids=["prompt", "empty_past", "prompt_in_buffer", "growing", "buffer", "second_prompt"],
)
def test_steps(lengths, queries, past, attributes):
    run(step(lengths, queries, past) | TABLES, attributes)


def test_packed_with_partial_interleaved_rotation():
    inputs = (
        step([6], 2, 4)
        | TABLES
        | {"q": normal(1, 2, 256), "pk": normal(1, 2, 4, 32), "pv": normal(1, 2, 4, 32)}
    )
    del inputs["k"], inputs["v"]
    run(inputs, "do_rotary=1 rotary_interleaved=1 scale=0.1")


@pytest.mark.parametrize(("lengths", "queries"), [([3, 3], 3), ([6, 3], 1)])
def test_position_ids(lengths, queries):
    run(step(lengths, queries, 8) | TABLES | {"at": integers(0, 9, 2, queries)}, "do_rotary=1")


@pytest.mark.parametrize("stage", [1, 2])
def test_bias_sink_and_scores(stage):
    inputs = step([6], 2, 9) | {"bias": normal(1, 4, 2, 6), "sink": normal(4)}
    run(inputs, f"qk_output={stage} softcap=2.0", f"{OUTPUTS} qk")


def test_bidirectional():
    run(step([4, 2], 4), "causal=0")


def test_a_layer_that_only_reads_the_cache():
    run(step([6], 2, 6) | TABLES | {"k": normal(1, 0, 32), "v": normal(1, 0, 32)}, "do_rotary=1")


def test_padded_chunks():
    inputs = step([7, 3, 2], 3, 9, total=9) | TABLES | {"valid": np.int32([3, 1, 0])}
    model = build(node(inputs, "do_rotary=1"), inputs, outputs=OUTPUTS)
    (y, key, _), (want_y, want_key, _) = onnx2jax.load(model)(**inputs), onnxruntime(model, inputs)
    for b, (valid, length) in enumerate(zip(inputs["valid"], inputs["seqlens"] + 1, strict=True)):
        assert_close(y[b, :valid], want_y[b, :valid])
        assert_close(key[b, :, :length], want_key[b, :, :length])


@pytest.mark.parametrize(("length", "queries", "resident"), [(4, 1, 4), (6, 1, 3), (11, 2, 5), (9, 9, 3)])
def test_sliding_cache(length, queries, resident):
    inputs = step([length], queries, 5) | TABLES | {"bias": normal(1, 1, queries, length)}
    body = node(inputs, "sliding_window_cache=1 local_window_size=3 do_rotary=1")
    model = build(body, inputs, outputs=OUTPUTS)
    (y, key, _), (want_y, want_key, _) = onnx2jax.load(model)(**inputs), onnxruntime(model, inputs)
    assert_close(y, want_y)
    assert_close(key[:, :, :resident], want_key[:, :, :resident])


def test_queries_and_keys_are_normalized_before_the_rotation():
    inputs, weights = step([3], 3) | TABLES, {"q_norm": normal(16), "k_norm": normal(16)}
    normalized = dict(inputs)
    for name, epsilon in (("q", 0.5), ("k", 0.1)):
        x = inputs[name].reshape(1, 3, -1, 16)
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * weights[f"{name}_norm"]
        normalized[name] = x.reshape(1, 3, -1)
    want = onnxruntime(build(node(inputs, "do_rotary=1"), inputs, outputs=OUTPUTS), normalized)
    run(inputs | weights, "do_rotary=1 qk_norm_epsilon=0.5 k_norm_epsilon=0.1", want=tuple(want))


def test_a_cache_grows_under_jit_when_the_total_is_a_masks_width():
    inputs = step([6, 3], 1, 5)
    body = "width = Shape<start=1>(mask) total = Cast<to=6>(width) " + node(inputs)
    inputs["mask"] = normal(2, inputs.pop("total"))
    model = check(body, inputs, outputs=OUTPUTS)
    assert str(model.outputs[1].shape[2]) == "max(mask1, pk2)"
    for got, want in zip(jax.jit(model.run)(inputs).values(), sorted(model.run(inputs).items()), strict=True):
        assert_close(got, want[1])


def assert_jits(body, inputs, **concrete):
    """All outputs are ONNX Runtime's when `inputs` are traced."""
    proto = build(body, inputs | concrete, outputs=OUTPUTS)
    model = onnx2jax.load(proto)
    results = jax.jit(lambda traced: model(**traced, **concrete))(inputs)
    for got, want in zip(results, onnxruntime(proto, inputs | concrete), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(
    ("lengths", "queries", "past"),
    [([4, 2], 4, 0), ([6], 4, 2)],
    ids=["empty_past", "past_shorter_than_the_step"],
)
def test_a_traced_total(lengths, queries, past):
    inputs = step(lengths, queries, past)
    assert_jits(node(inputs), inputs)


@pytest.mark.parametrize(("lengths", "queries", "past"), [([6, 3], 1, 5), ([6, 3], 1, 9), ([5], 4, 1)])
def test_concrete_lengths_tell_whether_the_cache_grows(lengths, queries, past):
    inputs = step(lengths, queries, past)
    assert_jits(node(inputs), inputs, seqlens=inputs.pop("seqlens"))


@pytest.mark.parametrize("past", [4, 9], ids=["growing", "buffer"])
def test_a_bias_tells_whether_the_cache_grows(past):
    inputs = step([6], 2, past) | {"bias": normal(1, 4, 2, 6)}
    assert_jits(node(inputs), inputs)


def test_a_counted_mask_that_fits_the_past_shows_a_buffer():
    inputs = step([4], 1, 5)
    body = "total = ReduceSum<keepdims=0>(mask) " + node(inputs)
    del inputs["total"]
    assert_jits(body, inputs | {"mask": np.int32([[1, 1, 1, 1, 0]])})
    with pytest.raises(onnx2jax.DynamicShapeError, match="padded"):
        assert_jits(body, inputs | {"mask": np.int32([[1, 1, 1, 1, 0, 0]])})


@pytest.mark.parametrize(("lengths", "queries", "past"), [([7, 3], 1, 6), ([6, 3], 1, 6), ([7], 3, 4)])
def test_a_cache_whose_length_a_trace_hides_needs_padded(lengths, queries, past):
    inputs = step(lengths, queries, past)
    proto = build(node(inputs), inputs, outputs=OUTPUTS)
    model, wanted = onnx2jax.load(proto), onnxruntime(proto, inputs)
    with pytest.raises(onnx2jax.DynamicShapeError, match=r'cache grows.*"total".*model\.padded'):
        jax.jit(model)(**inputs)
    for got, want in zip(jax.jit(model.padded)(**inputs), wanted, strict=True):
        assert_close(cropped(got), want)
    assert_close(jax.jit(onnx2jax.load(proto, outputs=["y"]))(**inputs), wanted[0])


def test_a_buffer_is_traced_with_its_size_as_the_total():
    inputs = step([6, 3], 1, 9) | TABLES
    proto = build(node(inputs, "do_rotary=1"), inputs, outputs=OUTPUTS)
    wanted, _ = onnxruntime(proto, inputs), inputs.pop("total")
    results = jax.jit(onnx2jax.load(proto, constants={"total": np.int32(9)}))(**inputs)
    jax.tree.map(assert_close, list(results), wanted)


def test_lengths_do_not_tell_the_total_of_padded_chunks():
    inputs = step([6], 3, 6, total=9) | {"valid": np.int32([2])}
    with pytest.raises(onnx2jax.DynamicShapeError, match="padded"):
        assert_jits(node(inputs), inputs, seqlens=inputs.pop("seqlens"))


def test_a_traced_total_that_contradicts_the_lengths_gives_nan():
    inputs = step([3], 1, 5, total=6)
    model, seqlens = onnx2jax.load(build(node(inputs), inputs, outputs=OUTPUTS)), inputs.pop("seqlens")
    assert all(np.isnan(y).all() for y in jax.jit(lambda x: model(**x, seqlens=seqlens))(inputs))


@pytest.mark.parametrize("past", [5, 9])
def test_gradients_with_a_traced_total(past):
    inputs = step([6, 3], 1, past)
    model = onnx2jax.load(build(node(inputs), inputs))
    counts = {name: inputs.pop(name) for name in ("seqlens", "total")}
    gradient = jax.grad(lambda floats, counts: (model(**floats, **counts) ** 2).sum())
    jax.tree.map(assert_close, jax.jit(gradient)(inputs, counts), gradient(inputs, counts))


def test_lengths_beyond_the_past_and_the_step_are_an_error():
    inputs = step([8, 3], 1, 6)
    with pytest.raises(onnx2jax.InputError, match="seqlens_k"):
        onnx2jax.load(build(node(inputs), inputs))(**inputs)


def test_unused_rows_of_a_buffer_reach_neither_results_nor_gradients():
    inputs = step([3], 1, 6)
    inputs["pk"][:, :, 2:] = inputs["pv"][:, :, 2:] = np.nan
    model = run(inputs)
    assert np.isfinite(jax.grad(lambda q: model(**inputs | {"q": q})[0].sum())(inputs["q"])).all()


def quantized(inputs, kind="PER_TENSOR", bits=8):
    """`inputs` with a cache of codes, and the attributes that go with it. Some new keys saturate."""
    batch, heads, past, _ = inputs["pk"].shape
    dtype, shape = np.int8 if bits == 8 else np.uint8, (1,) if kind == "PER_TENSOR" else (1, 2, 1, 16)
    codes = {x: integers(0, 256, batch, heads, past, 2 * bits, dtype=dtype) for x in ("pk", "pv")}
    scales = {x: (2 + np.tanh(normal(*shape))) / 2 ** (bits - 1) for x in ("k_scale", "v_scale")}
    return inputs | codes | scales, f'k_quant_type="{kind}" v_quant_type="{kind}" kv_cache_bit_width={bits}'


@pytest.mark.parametrize(("kind", "bits"), [("PER_TENSOR", 8), ("PER_CHANNEL", 8), ("PER_CHANNEL", 4)])
@pytest.mark.parametrize(
    ("lengths", "queries", "past", "attributes"),
    [
        ([4, 4], 4, 0, "do_rotary=1"),
        ([6, 3], 1, 9, "local_window_size=2 softcap=0.5 smooth_softmax=1"),
        ([7], 3, 4, "scale=0.5"),
    ],
    ids=["prompt", "buffer", "growing"],
)
def test_a_quantized_cache(lengths, queries, past, attributes, kind, bits):
    inputs, more = quantized(step(lengths, queries, past) | TABLES, kind, bits)
    run(inputs, f"{attributes} {more}")


def test_a_quantized_sliding_cache():
    inputs, attributes = quantized(step([11], 2, 5))
    run(inputs, f"{attributes} sliding_window_cache=1 local_window_size=3")


def test_a_quantized_cache_of_half_floats():
    inputs, attributes = quantized(step([6], 1, 5))
    run(inputs | {x: inputs[x].astype(np.float16) for x in "qkv"}, attributes, tolerance=2e-3)


@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
def test_ties_are_quantized_as_in_onnx_runtime(kind):
    inputs, attributes = quantized(step([9], 9, 0), kind)
    inputs["k"] = np.float32(integers(-99, 99, 1, 9, 32) + 0.5) * inputs["k_scale"].ravel()
    run(inputs, attributes)


def test_a_quantized_cache_is_padded():
    inputs, attributes = quantized(step([6], 1, 5))
    check_padded(
        build(node(inputs, attributes), inputs, outputs=OUTPUTS), inputs, {x: {2: 8} for x in ("pk", "pv")}
    )


def test_gradients_pass_the_rounding_of_a_quantized_cache():
    plain = step([3], 3, 0)
    plain |= {x: np.round(np.tanh(plain[x]) * 64) / 64 for x in "kv"}
    inputs, attributes = quantized(plain)
    inputs["k_scale"] = inputs["v_scale"] = np.float32([1 / 64])

    def gradient(inputs, attributes):
        model = onnx2jax.load(build(node(inputs, attributes), inputs))
        return jax.grad(lambda new: (model(**inputs | new) ** 2).sum())({x: inputs[x] for x in "qkv"})

    jax.tree.map(assert_close, gradient(inputs, attributes), gradient(plain, ""))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("width=8", "width=0", "kv_cache_bit_width is 0"),
        ("width=8", "width=4", "stored as uint8"),
        ("PER_TENSOR", "PER_TOKEN", "k_quant_type"),
        ("PER_TENSOR", "PER_CHANNEL", "each of 2 × 16 channels"),
        ("PER_TENSOR", "NONE", "with no quantization"),
        ("k_scale", '""', "needs k_scale"),
    ],
)
def test_a_malformed_quantized_cache(old, new, message):
    inputs, attributes = quantized(step([3], 1, 2))
    with pytest.raises(onnx2jax.Error, match=message):
        onnx2jax.load(build(node(inputs, attributes).replace(old, new), inputs, symbolic=False))
