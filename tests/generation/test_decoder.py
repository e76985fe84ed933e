"""`generate`, the limits of the cache, and a decoder under transformations."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnx2jax
from onnx2jax import Decoder, InputError
from tests.generation import decoders
from tests.generation.decoders import POSITIONS, PROMPTS, VOCABULARY, WIDTH, batched, plain_loop
from tests.models import assert_close, reseed

reseed()
FILE = decoders.plain()
IDS, LENGTHS = batched(PROMPTS)


@pytest.fixture(scope="module")
def decoder():
    return Decoder(onnx2jax.load(FILE), 12)


@pytest.fixture(scope="module")
def want():
    return np.stack(
        [plain_loop(FILE, x, 8, {"past_0_key": "keys", "past_0_value": "values"}) for x in PROMPTS]
    )


def test_greedy_tokens_up_to_a_full_cache(decoder, want):
    np.testing.assert_array_equal(decoder.generate(IDS, 8, LENGTHS), want.argmax(-1))
    np.testing.assert_array_equal(decoder.generate(IDS, 1, LENGTHS), want.argmax(-1)[:, :1])
    assert decoder.generate(IDS, 0, LENGTHS).shape == (3, 0)


def test_a_row_repeats_its_stop_token(decoder, want):
    tokens = want.argmax(-1)
    stop = {int(tokens[0, 2]), int(tokens[1, 1])}
    for row in tokens:
        ends = [i for i, token in enumerate(row) if token in stop]
        row[ends[0] if ends else 7 :] = row[ends[0] if ends else 7]
    np.testing.assert_array_equal(decoder.generate(IDS, 8, LENGTHS, stop=stop), tokens)


def test_other_lengths_steps_and_sampling_numbers_compile_nothing(caplog):
    decoder, key = Decoder(onnx2jax.load(FILE), POSITIONS), jax.random.key(0)
    first = decoder.generate([[1] * 7], 5, temperature=1.0, top_p=0.9, rng_key=key)
    with jax.log_compiles():
        for length, steps in ((5, 4), (9, 6), (13, 2)):
            decoder.generate([[2] * length], steps, temperature=0.5, top_p=0.5, rng_key=key)
        again = Decoder(decoder.model, POSITIONS).generate(
            [[1] * 7], 5, temperature=1, top_p=0.9, rng_key=key
        )
    assert "Compiling" not in caplog.text
    np.testing.assert_array_equal(first, again)


def test_what_does_not_fit(decoder):
    with pytest.raises(InputError, match="a prompt has 13 tokens, but max_length is 12"):
        decoder.prefill([[1] * 13])
    with pytest.raises(InputError, match="need a max_length of 13"):
        decoder.generate(IDS, 9, LENGTHS)

    @jax.jit
    def traced(ids, lengths):
        first, cache = decoder.prefill(ids, lengths)
        return first, cache, *decoder.step(ids[:, 0], cache), decoder.generate(ids, 3, lengths)

    first, cache, second, after, tokens = traced(np.ones((4, 14), np.int32), np.array([11, 12, 13, 0]))
    assert (cache.valid_rows.tolist(), after.valid_rows.tolist()) == ([1, 1, 0, 0], [1, 0, 0, 0])
    assert not cache.valid
    np.testing.assert_array_equal(np.isnan(first).all(-1), ~cache.valid_rows)
    np.testing.assert_array_equal(np.isnan(second).all(-1), ~after.valid_rows)
    assert (tokens >= 0).sum(-1).tolist() == [2, 1, 0, 0]


def test_a_token_outside_the_vocabulary_is_an_error(decoder):
    with pytest.raises(InputError, match=f'node "e": index {VOCABULARY} is out of range'):
        decoder.generate(np.where(IDS == 6, VOCABULARY, IDS), 8, LENGTHS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": [1, 2]}, r"shape \[batch, length\]"),
        ({"ids": [[1.5]]}, "must be int32"),
        ({"lengths": [3]}, "from 1 to 2 tokens"),
        ({"lengths": [1, 1]}, "one for each row"),
        ({"steps": 1.0}, "steps is 1.0"),
        ({"stop": "</s>"}, "ids of single tokens"),
        ({"temperature": 1}, "needs rng_key"),
        ({"temperature": -1}, "0 or more"),
        ({"top_k": 0}, "top_k is 0"),
        ({"top_p": 1.5}, "top_p is 1.5"),
        ({"attention_mask": [[1, 1]]}, "For padded prompts pass lengths="),
        ({"image": 1}, 'no other input "image"'),
    ],
)
def test_wrong_arguments(decoder, arguments, message):
    with pytest.raises(InputError, match=message):
        decoder.generate(**{"ids": [[1, 2]], "steps": 2, **arguments})


def test_a_cache_from_another_decoder(decoder):
    _, cache = decoder.prefill(IDS, LENGTHS)
    with pytest.raises(InputError, match="another max_length"):
        Decoder(decoder.model, 13).step([1, 2, 3], cache)
    with pytest.raises(InputError, match="there are 2 rows"):
        decoder.step([1, 2], cache)


def _last_logits(decoder, prompt, length, tokens):
    _, cache = decoder.prefill(prompt[None], length[None])
    return jax.lax.scan(lambda cache, token: decoder.step(token[None], cache)[::-1], cache, tokens)[1][-1, 0]


def test_gradients_through_vmap_and_scan_are_those_of_one_exact_call(decoder):
    tokens = np.array([2, 5, 7])

    def stepwise(decoder):
        rows = jax.vmap(_last_logits, (None, 0, 0, None))(decoder, IDS, np.array(LENGTHS), tokens)
        return jnp.sin(rows).sum()

    def at_once(model):
        def logits(ids):
            empty = np.zeros((1, 0, WIDTH), np.float32)
            return model([ids], [[1] * len(ids)], [list(range(len(ids)))], empty, empty)[0][0, -1]

        return sum(jnp.sin(logits([*prompt, *tokens])).sum() for prompt in PROMPTS)

    got, want = jax.jit(jax.grad(stepwise))(decoder).model, jax.jit(jax.grad(at_once))(decoder.model)
    for name, gradient in want.params.items():
        assert_close(got.params[name], gradient, 1e-3)


def test_sampled_tokens_can_be_used_inside_a_gradient(decoder):
    def loss(decoder):
        tokens = decoder.generate(IDS[:1], 2, temperature=1.0, rng_key=jax.random.key(0))
        return decoder.model.params["table"][tokens].sum()

    assert jax.jit(jax.grad(loss))(decoder).model.params["table"].sum() == 2 * WIDTH


@pytest.mark.parametrize(
    ("build", "batch"), [(decoders.plain, 1), (decoders.plain, 2), (decoders.grouped, 1)]
)
def test_a_loop_holds_no_copy_of_the_cache(build, batch):
    decoder = Decoder(onnx2jax.load(build()), 4001)
    _, cache = jax.eval_shape(decoder.prefill, np.ones((batch, 2), np.int32))

    def loop(tokens, cache):
        return jax.lax.scan(lambda cache, token: decoder.step(token, cache)[::-1], cache, tokens)

    compiled = jax.jit(loop, donate_argnums=1).lower(np.ones((3, batch), np.int32), cache).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < sum(4 * x.size for x in cache.states.values())


def test_it_pickles_and_exports(decoder, want):
    _, cache = decoder.prefill(IDS, LENGTHS)
    tokens = want[:, 0].argmax(-1).astype(np.int32)
    copy, cache = pickle.loads(pickle.dumps((decoder, cache)))
    exported = jax.export.export(jax.jit(lambda tokens, cache: copy.step(tokens, cache)))(tokens, cache)
    assert_close(exported.call(tokens, cache)[0], want[:, 1], 1e-4)
