"""Each style of file gives, for every row of a ragged batch, what ONNX Runtime gives for that row alone."""

import numpy as np
import pytest

import onnx2jax
from onnx2jax import Decoder, DynamicShapeError, InputError, ShapeError
from tests.generation import decoders
from tests.generation.decoders import PROMPTS, WIDTH, assert_follows, plain_loop
from tests.models import assert_close, normal

PLAIN = {"past_0_key": "keys", "past_0_value": "values"}
GROUPED = {f"past_key_values_0_{x}": f"present_0_{x}" for x in ("key", "value")}
MERGED = {f"past_{x}": f"present_{x}" for x in ("decoder_key", "decoder_value", "encoder_key")}
FIXED = {"k_cache": "k_cache_out", "v_cache": "v_cache_out"}
SLIDING = ", local_window_size=3, sliding_window_cache=1"


@pytest.mark.parametrize(
    ("build", "states", "first"),
    [
        (decoders.plain, PLAIN, None),
        (decoders.without_cache, {}, None),
        (decoders.grouped, GROUPED, (1, 1, 0, 8)),
        (lambda: decoders.grouped(SLIDING), GROUPED, (1, 1, 8, 8)),
        (decoders.recurrent, {"state": "new_state"}, (1, 1, WIDTH)),
        (lambda: decoders.fixed_cache(12), FIXED, (1, 12, WIDTH)),
    ],
    ids=["plain", "without a cache", "grouped", "sliding buffer", "recurrent", "fixed cache"],
)
def test_a_style_of_file(build, states, first):
    model = build()
    want = [plain_loop(model, prompt, 7, states, first) for prompt in PROMPTS]
    assert_follows(Decoder(onnx2jax.load(model), 12), want)


def test_embeddings_and_a_cache_that_stops_at_a_window():
    model = decoders.embedded()
    table = next(x for x in model.graph.initializer if x.name == "table")
    table = np.frombuffer(table.raw_data, np.float32).reshape(-1, WIDTH)
    want = [
        plain_loop(model, x, 6, {"past_key": "present_key", "past_value": "present_value"}) for x in PROMPTS
    ]
    decoder = Decoder(onnx2jax.load(model), 12)
    assert_follows(decoder, want, embed=table.__getitem__)
    with pytest.raises(InputError, match="Pass embed="):
        decoder.generate(table[None, :2], 3)


def test_a_merged_decoder_keeps_the_first_encoder_cache_and_pads_later_encoder_lengths():
    model = decoders.merged()
    model.graph.name = "its own"  # loads of one graph share the sizes that they have seen
    decoder, stored = Decoder(onnx2jax.load(model), 12), []
    for frames in (6, 7, 9):
        heard = normal(3, frames, WIDTH)
        rows = zip(PROMPTS, heard[:, None], strict=True)
        want = [plain_loop(model, prompt, 4, MERGED, encoder_hidden_states=x) for prompt, x in rows]
        assert_follows(decoder, want, encoder_hidden_states=heard)
        _, cache = decoder.prefill(*decoders.batched(PROMPTS), encoder_hidden_states=heard[:1])
        stored.append(cache.states["past_encoder_key"].shape)
    assert stored == [(3, 6, WIDTH), (3, 16, WIDTH), (3, 16, WIDTH)]
    with pytest.raises(InputError, match="has 2 rows on axis 0, but there are 1 prompts"):
        decoder.prefill([[1]], encoder_hidden_states=heard[:2])


def test_writing_past_a_cache_that_the_file_fixes_is_not_valid():
    decoder = Decoder(onnx2jax.load(decoders.fixed_cache(4)), 8)
    assert decoder.generate([[1, 2]], 3).shape == (1, 3)
    with pytest.raises(DynamicShapeError, match="row 0 has no valid logits after 5 tokens"):
        decoder.generate([[1, 2]], 4)


def test_an_input_that_it_does_not_understand_can_be_named():
    original = decoders.recurrent("h", "g")
    model = onnx2jax.load(original)
    with pytest.raises(InputError, match=r'does not understand input "h".*states=\{"h": output\}'):
        Decoder(model, 8).prefill([[1]])
    logits, _ = Decoder(model, 8, states={"h": "g"}).prefill([[3]])
    assert_close(logits, plain_loop(original, [3], 1, {"h": "g"}, (1, 1, WIDTH)), 1e-4)


def test_what_is_found_is_shown():
    model = onnx2jax.load(decoders.plain(key="a", value="c", positions="where"))
    assert repr(Decoder(model, 8, roles={"where": "positions"})).splitlines()[1:] == [
        "  in  input_ids: tokens",
        "  in  where: positions",
        "  in  attention_mask: mask",
        "  in  a: state, from keys",
        "  in  c: state, from values",
        "  out logits: logits",
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 0}, "max_length is 0"),
        ({"roles": {"positions_ids": "positions"}}, "unknown input.*position_ids"),
        ({"roles": {"position_ids": "place"}}, "not one of.*positions"),
        ({"roles": {"input_ids": "other"}}, "cannot tell which input takes the tokens"),
        ({"states": {"past_0_key": "key"}}, "unknown output"),
        ({"logits": "scores"}, "unknown output"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(InputError, match=message):
        Decoder(onnx2jax.load(decoders.plain()), **{"max_length": 8, **options})


def test_a_state_paired_with_the_wrong_output():
    decoder = Decoder(onnx2jax.load(decoders.recurrent()), 8, states={"state": "y"})
    with pytest.raises((ShapeError, InputError), match=r"state|contract"):
        decoder.generate([[1]], 2)
