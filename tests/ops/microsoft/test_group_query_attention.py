import jax
import numpy as np
import pytest

import onnx2jax
from tests.models import assert_close, build, check, integers, normal, onnxruntime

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
    [([6, 3], 1, 6), ([4, 2], 4, 9), ([4, 2], 4, 0), ([6], 4, 2)],
    ids=["buffer", "prompt_in_buffer", "empty_past", "past_shorter_than_the_step"],
)
def test_a_traced_total(lengths, queries, past):
    inputs = step(lengths, queries, past)
    assert_jits(node(inputs), inputs)


@pytest.mark.parametrize(("lengths", "queries", "past"), [([6, 3], 1, 5), ([6, 3], 1, 9), ([5], 4, 1)])
def test_concrete_lengths_tell_whether_the_cache_grows(lengths, queries, past):
    inputs = step(lengths, queries, past)
    assert_jits(node(inputs), inputs, seqlens=inputs.pop("seqlens"))


def test_a_bias_tells_that_the_cache_grows():
    inputs = step([6], 2, 4) | {"bias": normal(1, 4, 2, 6)}
    assert_jits(node(inputs), inputs)


@pytest.mark.parametrize("width", [5, 6], ids=["buffer", "growing"])
def test_a_mask_that_is_counted_tells_whether_the_cache_grows(width):
    inputs = step([width], 1, 5)
    body = "total = ReduceSum<keepdims=0>(mask) " + node(inputs)
    inputs["mask"] = np.ones((1, inputs.pop("total")), np.int32)
    assert_jits(body, inputs)


@pytest.mark.parametrize("attributes", ["do_rotary=1", "local_window_size=2 smooth_softmax=1"])
@pytest.mark.parametrize(("lengths", "queries", "past"), [([7, 3], 1, 6), ([7], 3, 4)])
def test_unforeseen_growth_attends_rightly_and_marks_the_present(lengths, queries, past, attributes):
    inputs = step(lengths, queries, past) | TABLES
    proto = build(node(inputs, attributes), inputs, outputs=OUTPUTS)
    model, (want, *presents) = onnx2jax.load(proto), onnxruntime(proto, inputs)
    y, *caches = jax.jit(model)(**inputs)
    assert_close(y, want)
    for cache, present in zip(caches, presents, strict=True):
        assert np.isnan(cache[0]).all()
        assert_close(cache[1:], present[1:, :, :past])


@pytest.mark.parametrize("past", [5, 9])
def test_gradients_with_a_traced_total(past):
    inputs = step([6, 3], 1, past)
    model = onnx2jax.load(build(node(inputs), inputs, outputs=OUTPUTS))
    counts = {name: inputs.pop(name) for name in ("seqlens", "total")}
    gradient = jax.grad(lambda floats, counts: (model(**floats, **counts)[0] ** 2).sum())
    jax.tree.map(assert_close, jax.jit(gradient)(inputs, counts), gradient(inputs, counts))


def test_lengths_beyond_the_past_and_the_step_give_nan():
    inputs = step([8, 3], 1, 6)
    y, _, _ = jax.jit(onnx2jax.load(build(node(inputs), inputs, outputs=OUTPUTS)))(**inputs)
    assert np.isnan(y).all((1, 2)).tolist() == [True, False]


def test_unused_rows_of_a_buffer_reach_neither_results_nor_gradients():
    inputs = step([3], 1, 6)
    inputs["pk"][:, :, 2:] = inputs["pv"][:, :, 2:] = np.nan
    model = run(inputs)
    assert np.isfinite(jax.grad(lambda q: model(**inputs | {"q": q})[0].sum())(inputs["q"])).all()


def test_a_quantized_cache_is_refused():
    inputs = step([3], 3)
    with pytest.raises(onnx2jax.UnsupportedError, match="k_quant_type"):
        onnx2jax.load(build(node(inputs, 'k_quant_type="PER_TENSOR"'), inputs))
