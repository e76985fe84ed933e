import json
from pathlib import Path

import onnx
import pytest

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
