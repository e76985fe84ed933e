"""`extend`: several tokens onto a cache or onto none, for each style of file."""

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest

import onnx2jax
from onnx2jax import Decoder, InputError
from tests.generation import decoders
from tests.generation.decoders import VOCABULARY, WIDTH, plain_loop
from tests.models import assert_close, normal, session

TEXT = np.array([9, 4, 7, 3, 5, 1, 8])
PLAIN = {"past_0_key": "keys", "past_0_value": "values"}
GROUPED = {f"past_key_values_0_{x}": f"present_0_{x}" for x in ("key", "value")}
MERGED = {f"past_{x}": f"present_{x}" for x in ("decoder_key", "decoder_value", "encoder_key")}


def causal():
    """The plain decoder without its division by the count of tokens, which is not causal."""
    file = decoders.plain()
    next(x for x in file.graph.node if x.op_type == "Div").CopyFrom(
        onnx.helper.make_node("Identity", ["h"], ["g"])
    )
    return file


def last_only():
    file = causal()
    file.graph.node[-1].output[0] = "every"
    file.graph.node.extend(onnx.parser.parse_node(x) for x in (
        "end = Constant<value_int=-1>()", "logits = Gather<axis=1>(every, end)"))  # fmt: skip
    del file.graph.output[0].type.tensor_type.shape.dim[1]
    return file


STYLES = {
    "plain": (causal, PLAIN, None),
    "grouped": (decoders.grouped, GROUPED, [1, 1, 0, 8]),
    "merged": (decoders.merged, MERGED, None),
    "recurrent": (decoders.recurrent, {"state": "new_state"}, [1, 1, WIDTH]),
    "fixed": (
        lambda: decoders.fixed_cache(12),
        {f"{x}_cache": f"{x}_cache_out" for x in "kv"},
        [1, 12, WIDTH],
    ),
    "no cache": (decoders.without_cache, {}, None),
}


@pytest.mark.parametrize("style", STYLES)
def test_every_position_has_the_logits_of_its_prefix(style):
    make, states, first = STYLES[style]
    file, others = make(), {"encoder_hidden_states": normal(1, 3, WIDTH)} if style == "merged" else {}
    want = np.stack([plain_loop(file, list(TEXT[: n + 1]), 1, states, first, **others)[0] for n in range(7)])
    decoder = Decoder(onnx2jax.load(file), 12)
    logits, cache = decoder.extend([TEXT[:4], [*TEXT[:2], -7, 99]], lengths=[4, 2], **others)
    assert_close(logits, [want[:4], [*want[:2], *np.zeros((2, VOCABULARY))]], 1e-4)
    logits, cache = decoder.extend([TEXT[4:], [TEXT[2], 99, 99]], cache, [3, 1])
    assert_close(logits, [want[4:], [want[2], *np.zeros((2, VOCABULARY))]], 1e-4)
    assert cache.lengths.tolist() == [7, 3] and cache.valid


def test_a_file_with_only_the_last_logits_is_read_in_steps():
    file = last_only()
    decoder = Decoder(onnx2jax.load(file), 12)
    want = [decoder.prefill([TEXT[: n + 1]])[0][0] for n in range(4)]
    assert_close(decoder.extend([TEXT[:4]])[0], [want], 1e-4)


@pytest.fixture(scope="module")
def decoder():
    return Decoder(onnx2jax.load(causal()), 12)


def test_generate_goes_on_from_a_cache_and_its_rule_sees_all_tokens(decoder):
    def never_again(logits, tokens, lengths):
        seen = (
            jax.nn.one_hot(tokens, VOCABULARY) * (jnp.arange(tokens.shape[1]) < lengths[:, None])[..., None]
        )
        return jnp.where(seen.any(1), -jnp.inf, logits)

    whole = decoder.generate([TEXT[:5]], 6, process=never_again)
    assert sorted([*TEXT[:5], *whole[0]]) == list(range(VOCABULARY))
    cache = decoder.step(TEXT[2:3], decoder.prefill([TEXT[:2]])[1])[1]
    assert_close(decoder.generate([TEXT[3:5]], 6, cache=cache, process=never_again), whole)
    with pytest.raises(onnx2jax.Error, match="banned every token"):
        decoder.generate([TEXT[:5]], 7, process=never_again)


def test_gradients_are_the_models_own_with_and_without_remat(decoder):
    ids, model = TEXT[None], decoder.model
    empty = dict.fromkeys(PLAIN, np.zeros((1, 0, WIDTH), np.float32))

    def by_hand(params):
        return jnp.sin(model.apply(params, ids, np.ones_like(ids), np.arange(7)[None], **empty)[0]).sum()

    def in_two_parts(params):
        decoder = Decoder(model.with_params(params).with_remat(), 12)
        first, cache = decoder.extend(ids[:, :3])
        return jnp.sin(first).sum() + jnp.sin(decoder.extend(ids[:, 3:], cache)[0]).sum()

    got, want = (jax.jit(jax.grad(f))(model.params) for f in (in_two_parts, by_hand))
    for name in want:
        assert_close(got[name], want[name], 1e-3)


def test_work_without_a_cache_does_not_follow_max_length(decoder):
    def cost(max_length):
        def loss(params):
            return Decoder(decoder.model.with_params(params), max_length).extend(TEXT[None])[0].sum()

        compiled = jax.jit(jax.grad(loss)).lower(decoder.model.params).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert cost(100_000) == cost(12)


def test_what_does_not_fit(decoder):
    _, cache = decoder.extend([TEXT])
    with pytest.raises(InputError, match="14 tokens, but max_length is 12"):
        decoder.extend([TEXT], cache)
    with pytest.raises(InputError, match="index 99 is out of range"):
        decoder.extend([[1, 99]], cache)
    with pytest.raises(InputError, match="need a max_length of 13"):
        decoder.generate([[1]], 6, cache=cache)
    with pytest.raises(InputError, match="another max_length"):
        Decoder(decoder.model, 16).extend([[1, 2]], cache)
    with pytest.raises(InputError, match="already carries"):
        decoder.extend([[1]], cache, encoder_hidden_states=0)
    both = jax.tree.map(lambda x: jnp.repeat(x, 2, 0), cache)
    logits, after = jax.jit(Decoder.extend)(decoder, np.stack([TEXT, TEXT]), both, np.array([5, 6]))
    assert after.valid_rows.tolist() == [True, False]
    assert np.isfinite(logits[0]).all() and np.isnan(logits[1]).all()


def test_embeddings_generate_too():
    file = decoders.embedded()
    model, states = onnx2jax.load(file), {"past_key": "present_key", "past_value": "present_value"}
    table = next(onnx.numpy_helper.to_array(x) for x in file.graph.initializer if x.name == "table")
    want, decoder = plain_loop(file, [9, 4], 5, states).argmax(-1), Decoder(model, 12)

    @jax.jit
    def run(table):
        return decoder.generate(table[None, TEXT[:2]], 5, embed=lambda ids: table[ids])

    with jax.checking_leaks():
        assert_close(run(table), [want])
    with pytest.raises(InputError, match="Pass embed="):
        decoder.generate(table[None, :2], 5)
    with pytest.raises(InputError, match=r"embed must return an array of shape \[1, 4\]"):
        decoder.generate(table[None, :2], 5, embed=lambda ids: ids)


@pytest.mark.parametrize(
    ("name", "shape", "output"),
    [
        ("past_key_cross", "b,e,d", "float[b,n,m] output_cross_qk"),
        ("cached_state", "b,e,4", "float[b,n,e] output_cross_qk"),
        ("past_key", "b,e,4", "float[b,e,4] present_key"),
    ],
)
def test_an_encoders_keys_are_asked_for(name, shape, output):
    body = f"""x = Gather(table, input_ids) turned = Transpose<perm=[0,2,1]>({name})
        present_key = Identity({name})
        output_cross_qk = MatMul(x, turned) heard = MatMul(output_cross_qk, {name})
        logits = MatMul(heard, head)"""
    file = decoders.model_of(f"{decoders.IDS}, float[{shape}] {name}", f"{decoders.LOGITS}, {output}", body)
    decoder, keys = Decoder(onnx2jax.load(file), 8), normal(1, 3, WIDTH)
    with pytest.raises(InputError, match=name):
        decoder.prefill([[1, 2]])
    want = session(file).run(None, {"input_ids": [[1, 2]], name: keys})[0]
    assert_close(decoder.prefill([[1, 2]], **{name: keys})[0], want[:, -1], 1e-4)
