import io
import json
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnx2jax
from onnx2jax import Decoder
from onnx2jax.cli.text.rules import Rules
from onnx2jax.cli.text.settings import Settings
from tests.generation import decoders
from tests.models import build, normal, onnxruntime

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "\x1b[ten"]
STATES = {"past_0_key": "keys", "past_0_value": "values"}


@pytest.fixture
def words(cli):
    """A tokenizer whose padding and truncation would each change the prompt."""
    padding = {
        "strategy": {"Fixed": 8},
        "direction": "Right",
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "zero",
    }
    settings = {
        "version": "1.0",
        "model": {
            "type": "WordLevel",
            "vocab": {word: i for i, word in enumerate(WORDS)},
            "unk_token": "zero",
        },
        "pre_tokenizer": {"type": "Whitespace"},
        "padding": padding,
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0, "direction": "Right"},
    }
    Path("tokenizer.json").write_text(json.dumps(settings))


def test_it_streams_the_greedy_text_and_stops_where_the_configuration_says(cli, words):
    model = decoders.plain()
    outcome = cli("generate m.onnx --prompt four,two --max-tokens 6", model)
    tokens = decoders.plain_loop(model, [4, 0, 2], 6, STATES).argmax(-1).tolist()
    assert outcome.out == "".join(f" {WORDS[i]}" for i in tokens).replace("\x1b", "\\x1b") + "\n"
    assert "6 tokens" in outcome.err and "tokens a second" in outcome.err
    Path("generation_config.json").write_text(json.dumps({"eos_token_id": [tokens[2]]}))
    data = cli("generate m.onnx --prompt four,two --max-tokens 6 --json").json
    assert data["tokens"] == tokens[: tokens.index(tokens[2]) + 1]


def test_the_prompt_goes_to_an_encoder_beside_the_model(cli, words):
    decoder, ids = decoders.merged(), {"input_ids": [[4, 0, 2]]}
    encoder = build("y = Gather(table, input_ids)", ids, {"table": normal(11, decoders.WIDTH)})
    onnx.save(decoder, "decoder_model_merged.onnx")
    line = "generate decoder_model_merged.onnx --prompt four,two --max-tokens 3 --json"
    assert "-i encoder_hidden_states=FILE" in cli(line).error
    onnx.save(encoder, "encoder_model.onnx")
    Path("config.json").write_text('{"decoder_start_token_id": 7}')
    states = {f"past_{x}": f"present_{x}" for x in ("decoder_key", "decoder_value", "encoder_key")}
    want = decoders.plain_loop(decoder, [7], 3, states, encoder_hidden_states=onnxruntime(encoder, ids)[0])
    assert cli(line).json["tokens"] == want.argmax(-1).tolist()


def test_mistakes(cli):
    assert "no tokenizer.json" in cli("generate m.onnx --prompt one", decoders.plain()).error
    assert "cannot read the tokenizer" in cli("generate m.onnx --prompt one --tokenizer m.onnx").error
    assert "top_p is 2.0" in cli("generate m.onnx --prompt one --top-p 2").error


def write(name, **settings):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps(settings))


def greedy(model, prompt, steps):
    return decoders.plain_loop(model, prompt, steps, STATES).argmax(-1).tolist()


TEMPLATE = """{% for m in messages %}{% if m.role == 'system' %}one {% endif %}
{% generation %}{{ m.content }} {% endgeneration %}{% endfor %}{{ eos_token if add_generation_prompt }}"""


def test_a_folder_with_a_chat_template(cli, words):
    model = decoders.plain()
    Path("onnx").mkdir()
    onnx.save(model, "onnx/model.onnx")
    write("tokenizer_config.json", chat_template=TEMPLATE, eos_token={"content": "nine"})
    line = "generate . --max-tokens 2 --stop 99 --json"
    assert cli(f"{line} --prompt four --system two").json["tokens"] == greedy(model, [1, 2, 4, 9], 2)
    assert cli(f"{line} --prompt four --raw").json["tokens"] == greedy(model, [4], 2)
    assert "--raw turns it off" in cli(f"{line} --prompt four --raw --system two").error
    for hostile in (
        "{{ messages.__class__.__mro__[1].__subclasses__() }}",
        "{{ raise_exception('no') }}",
        "{% if",
    ):
        Path("chat_template.jinja").write_text(hostile)
        assert "chat_template.jinja fails" in cli(f"{line} --prompt four").error


def test_a_conversation_reads_each_token_once(cli, words, monkeypatch):
    model, reads = decoders.without_cache(), []
    head = next(x for x in model.graph.initializer if x.name == "head")  # without the word that splits in two
    head.CopyFrom(numpy_helper.from_array(normal(decoders.WIDTH, 10), "head"))
    model.graph.output[0].type.tensor_type.shape.dim[2].dim_value = 10
    Path("chat_template.jinja").write_text("{% for m in messages %}{{ m.content }} {% endfor %}")
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufefffour two\r\n\nsix\n"))
    monkeypatch.setattr(
        Decoder, "prefill", lambda *x, real=Decoder.prefill, **k: reads.append(1) or real(*x, **k)
    )
    first, second = (x["tokens"] for x in cli("generate m.onnx --max-tokens 3 --json", model).json["turns"])
    assert second == decoders.plain_loop(model, [4, 2, *first, 6], 3, {}).argmax(-1).tolist()
    assert len(reads) == 1


def test_settings_come_from_the_nearest_folder_and_flags_win(cli, words):
    model = decoders.plain()
    write("generation_config.json", eos_token_id=list(range(11)))
    write(
        "own/genai_config.json", search={"no_repeat_ngram_size": 1, "max_length": 2, "diversity_penalty": 0.5}
    )
    onnx.save(model, "own/model.onnx")
    outcome = cli(line := "generate own --prompt four --max-tokens 10 --json")
    assert sorted([4, *outcome.json["tokens"]]) == list(range(11))
    assert "diversity_penalty=0.5, which generate does not support" in outcome.err
    assert cli(f"{line} --no-repeat-ngram 0").json["tokens"] == greedy(model, [4], 10)
    write("own/generation_config.json", num_beams=2, max_new_tokens=3, no_repeat_ngram_size=0)
    want = Decoder(onnx2jax.load(model), 4).generate([[4]], 3, beams=2)
    assert cli("generate own --prompt four --json").json["tokens"] == want[0].tolist()
    write("own/generation_config.json", top_k="many")
    assert "top_k='many', which is not valid" in cli(line).error


@pytest.mark.parametrize(
    ("settings", "allowed"),
    [
        ({"no_repeat_ngram_size": 2}, [0, 1, 4]),
        ({"no_repeat_ngram_size": 3}, [0, 1, 2, 4]),
        ({"bad_words_ids": ((4,), (2, 1, 0), (0, 1, 2), (3,)), "eos_token_id": (3,)}, [1, 2, 3]),
        ({"eos_token_id": (3, 4), "min_length": 8}, [0, 1, 2]),
        ({"eos_token_id": (3, 4), "min_length": 8, "min_new_tokens": 0}, [0, 1, 2, 3, 4]),
        ({"suppress_tokens": (0, 77), "begin_suppress_tokens": (1,)}, [2, 3, 4]),
        ({"forced_eos_token_id": (2,)}, [2]),
        ({"forced_decoder_ids": ((7, 3), (8, 1)), "forced_bos_token_id": (0,)}, [3]),
    ],
)
def test_bans(settings, allowed):
    tokens = np.array([[1, 2, 1, 3, 4, 2, 1, 0, 1, 4]])  # of which 7 are real
    logits = jax.jit(Rules(Settings(**settings)))(7, 8, np.zeros((1, 5)), tokens, np.array([7]))
    assert np.flatnonzero(np.isfinite(logits)).tolist() == allowed


def test_a_repetition_penalty_lowers_logits_of_either_sign():
    rules = jax.jit(Rules(Settings(repetition_penalty=2.0)))
    assert rules(2, 9, np.array([[4.0, -4, 4]]), np.array([[0, 1, 2]]), np.array([2])).tolist() == [
        [2, -8, 4]
    ]


def test_a_speech_decoder_starts_with_its_language_and_task(cli, words):
    decoder, heard = decoders.merged(), normal(1, 3, decoders.WIDTH)
    onnx.save(decoder, "decoder_model_merged.onnx")
    onnx.save(build("y = Neg(features)", {"features": heard}), "encoder_model.onnx")
    np.save("speech.npy", -heard)
    write(
        "generation_config.json", decoder_start_token_id=9, forced_decoder_ids=[[1, None], [2, 5]],
        lang_to_id={"<|en|>": 1, "<|de|>": 2}, task_to_id={"translate": 4, "transcribe": 5},
        no_timestamps_token_id=6,
    )  # fmt: skip
    states = {f"past_{x}": f"present_{x}" for x in ("decoder_key", "decoder_value", "encoder_key")}

    def logits(prompt, steps):
        return decoders.plain_loop(decoder, prompt, steps, states, encoder_hidden_states=heard)

    line, likelier = (
        "generate . -i features=speech.npy --max-tokens 4 --json",
        1 + logits([9], 1)[0, 1:3].argmax(),
    )
    assert cli(line).json["tokens"] == logits([9, likelier, 5, 6], 4).argmax(-1).tolist()
    assert cli(f"{line} --prompt four").json["tokens"] == logits([9, likelier, 4, 6], 4).argmax(-1).tolist()
