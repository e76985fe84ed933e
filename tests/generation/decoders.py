"""Tiny decoders in the styles of several exporters, and the loop over ONNX Runtime that they match."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.models import assert_close, normal, session

VOCABULARY, WIDTH, POSITIONS = 11, 4, 24
PROMPTS = [[9, 4, 7, 3, 5], [1, 4, 6], [8]]


def model_of(inputs, outputs, body, **constants):
    header = '<ir_version: 10, opset_import: ["" : 24, "com.microsoft" : 1]>'
    model = onnx.parser.parse_model(f"{header} g ({inputs}) => ({outputs}) {{ {body} }}")
    constants |= {"table": normal(VOCABULARY, WIDTH), "places": normal(POSITIONS, WIDTH)}
    constants |= {"head": normal(WIDTH, VOCABULARY), **{f"w{x}": normal(WIDTH, WIDTH) for x in "qkv"}}
    constants |= {"zero": np.int64(0), "one": np.int64(1), "first": np.array([1]), "low": np.float32(-1e9)}
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()
    )
    return model


IDS, LOGITS = "int64[b,n] input_ids", f"float[b,n,{VOCABULARY}] logits"
PAST = f"float[b,past,{WIDTH}]"
_PROJECT = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"
# From the queries at the positions `at`, and all the keys and values so far, to `h`.
_ATTEND = """
    total_ = Shape<start=1, end=2>(keys) total = Squeeze(total_) columns = Range(zero, total, one)
    rows = Unsqueeze(at, first) seen = LessOrEqual(columns, rows)
    flipped = Transpose<perm=[0,2,1]>(keys) scores = MatMul(q, flipped) masked = Where(seen, scores, low)
    weights = Softmax(masked) mixed = MatMul(weights, values) h = Add(x, mixed)
"""
_COUNT_ON = """
    before_ = Shape<start=1, end=2>({past}) before = Squeeze(before_) new_ = Shape<start=1, end=2>({ids})
    new = Squeeze(new_) after = Add(before, new) at = Range(before, after, one)
"""


def plain(key="past_0_key", value="past_0_value", positions="position_ids"):
    """As PyTorch exports one: a mask, positions, and outputs whose names tell nothing, in another order."""
    return model_of(
        f"{IDS}, int64[b,t] attention_mask, int64[b,n] {positions}, {PAST} {key}, {PAST} {value}",
        f"{LOGITS}, float[b,t,{WIDTH}] values, float[b,t,{WIDTH}] keys",
        f"""
        e = Gather(table, input_ids) p = Gather(places, {positions}) x = Add(e, p) {_PROJECT}
        keys = Concat<axis=1>({key}, k) values = Concat<axis=1>({value}, v)
        {_COUNT_ON.format(past=key, ids="input_ids")} {_ATTEND}
        ones = Cast<to=1>(attention_mask) count = ReduceSum<keepdims=0>(ones) g = Div(h, count)
        logits = MatMul(g, head)
        """,
    )


def embedded():
    """It takes embeddings, and keeps only the last three keys and values."""
    return model_of(
        f"float[b,n,{WIDTH}] inputs_embeds, {PAST} past_key, {PAST} past_value",
        f"{LOGITS}, {PAST} present_key, {PAST} present_value",
        f"""
        x = Identity(inputs_embeds) {_PROJECT}
        keys = Concat<axis=1>(past_key, k) values = Concat<axis=1>(past_value, v)
        {_COUNT_ON.format(past="past_key", ids="x")} {_ATTEND} logits = MatMul(h, head)
        present_key = Slice(keys, start, end, first) present_value = Slice(values, start, end, first)
        """,
        start=[-3],
        end=[2**62],
    )


def without_cache():
    body = f"""
        x = Gather(table, input_ids) q = MatMul(x, wq) keys = MatMul(x, wk) values = MatMul(x, wv)
        new_ = Shape<start=1, end=2>(x) new = Squeeze(new_) at = Range(zero, new, one) {_ATTEND}
        logits = MatMul(h, head)
    """
    return model_of(IDS, LOGITS, body)


def grouped(window=""):
    """As ONNX Runtime GenAI exports one. The head size has only a name."""
    past = "float[b,1,past,kv_cache_dim]"
    return model_of(
        f"{IDS}, int64[b,t] attention_mask, {past} past_key_values_0_key, {past} past_key_values_0_value",
        f"{LOGITS}, float[b,1,t,kv_cache_dim] present_0_key, float[b,1,t,kv_cache_dim] present_0_value",
        f"""
        x = Gather(table, input_ids) q = MatMul(x, wide) k = MatMul(x, gk) v = MatMul(x, gv)
        ones = ReduceSum<keepdims=0>(attention_mask, first) last = Sub(ones, one) seqlens = Cast<to=6>(last)
        shape = Shape(attention_mask) width = Gather(shape, one) total = Cast<to=6>(width)
        h, present_0_key, present_0_value =
          com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1{window}>(
            q, k, v, past_key_values_0_key, past_key_values_0_value, seqlens, total)
        logits = MatMul(h, out)
        """,
        wide=normal(WIDTH, 16),
        gk=normal(WIDTH, 8),
        gv=normal(WIDTH, 8),
        out=normal(16, VOCABULARY),
    )


def merged():
    """As Optimum merges one: positions come from the cache's length, and later encoder keys are a dummy."""

    def branch(suffix, cached):
        cross = "past_encoder_key" if cached else "cross_key"
        body = f"""
            {_COUNT_ON.format(past="past_decoder_key" if cached else "nothing", ids="input_ids")}
            e = Gather(table, input_ids) p = Gather(places, at) x = Add(e, p) {_PROJECT}
            keys = Concat<axis=1>({"past_decoder_key, " * cached}k)
            values = Concat<axis=1>({"past_decoder_value, " * cached}v) {_ATTEND}
            cross_key = {"Identity(nothing)" if cached else "MatMul(encoder_hidden_states, wk)"}
            turned = Transpose<perm=[0,2,1]>({cross}) match = MatMul(h, turned) share = Softmax(match)
            heard = MatMul(share, {cross}) both = Add(h, heard) scored = MatMul(both, head)
        """
        return f"{suffix} () => (scored, keys, values, cross_key) {{ {body} }}"

    return model_of(
        f"{IDS}, float[b,frames,{WIDTH}] encoder_hidden_states, {PAST} past_decoder_key, "
        f"{PAST} past_decoder_value, float[b,frames,{WIDTH}] past_encoder_key, bool[1] use_cache_branch",
        f"{LOGITS}, {PAST} present_decoder_key, {PAST} present_decoder_value, {PAST} present_encoder_key",
        "logits, present_decoder_key, present_decoder_value, present_encoder_key = If(use_cache_branch)"
        f"<then_branch={branch('cached', True)}, else_branch={branch('fresh', False)}>",
        nothing=np.zeros((1, 0, WIDTH), np.float32),
    )


def recurrent(state="state", following="new_state"):
    """One token at a time, with a state that does not grow."""
    return model_of(
        f"int64[1,1] x, float[1,1,{WIDTH}] {state}",
        f"float[1,1,{VOCABULARY}] y, float[1,1,{WIDTH}] {following}",
        f"e = Gather(table, x) r = MatMul({state}, wk) s = Add(e, r) "
        f"{following} = Tanh(s) y = MatMul({following}, head)",
    )


def fixed_cache(length):
    """Each step writes into a cache that the file fixes at this length."""
    cache = f"float[1,{length},{WIDTH}]"
    return model_of(
        f"int64[1,n] input_ids, int64[n] cache_position, {cache} k_cache, {cache} v_cache",
        f"{LOGITS}, {cache} k_cache_out, {cache} v_cache_out",
        f"""
        x = Gather(table, input_ids) {_PROJECT} at = Identity(cache_position) start = Gather(at, origin)
        keys = TensorScatter<axis=1>(k_cache, k, start) values = TensorScatter<axis=1>(v_cache, v, start)
        {_ATTEND} logits = MatMul(h, head) k_cache_out = Identity(keys) v_cache_out = Identity(values)
        """,
        origin=[0],
    )


def plain_loop(model, prompt, steps, states, first=None, **others):
    """The logits of each greedy step. `states` pairs inputs with outputs, and `first` is their shape."""
    peer, rows, new, seen = session(model), [], prompt, 0
    inputs, outputs = {x.name: x.shape for x in peer.get_inputs()}, [y.name for y in peer.get_outputs()]
    cache = {name: np.zeros(first or [1, 0, WIDTH], np.float32) for name in states}
    table = numpy_helper.to_array(next(x for x in model.graph.initializer if x.name == "table"))
    pieces = [[token] for token in prompt] if inputs.get("x") == [1, 1] else [prompt]
    while len(rows) < steps:
        new = pieces.pop(0)
        at = np.arange(seen, seen + len(new))
        usual = {
            "input_ids": np.array([new]), "x": np.array([new]), "inputs_embeds": table[None, new],
            "attention_mask": np.ones((1, at[-1] + 1), np.int64), "position_ids": at[None],
            "cache_position": at, "use_cache_branch": np.array([seen > 0]),
        }  # fmt: skip
        results = peer.run(None, {k: v for k, v in usual.items() if k in inputs} | cache | others)
        named = dict(zip(outputs, results, strict=True))
        cache = {k: named[y] if named[y].size else cache[k] for k, y in states.items()}
        if not pieces:
            rows.append(results[0][0, -1])
            pieces = [[*([] if states else new), int(rows[-1].argmax())]]
        seen += len(new) * bool(states)
    return np.array(rows)


def batched(prompts, junk=-7):
    """The ids, padded on the right, and their lengths."""
    width = max(map(len, prompts))
    return np.array([prompt + [junk] * (width - len(prompt)) for prompt in prompts]), list(map(len, prompts))


def assert_follows(decoder, want, embed=np.asarray, **others):
    """`want` has the logits of each prompt and step."""
    ids, lengths = batched(PROMPTS)
    logits, cache = decoder.prefill(embed(ids), lengths, **others)
    for step in np.swapaxes(want, 0, 1):
        assert cache.valid
        assert_close(logits, step, 1e-4)
        logits, cache = decoder.step(embed(step.argmax(-1)), cache)
