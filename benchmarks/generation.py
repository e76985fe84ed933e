"""The tokens of `onnx2jax generate`, beside those of the transformers library's own `generate`.

python -m benchmarks.generation             all models
python -m benchmarks.generation t5 whisper

Optimum exports each model, and needs an older transformers than the other benchmarks. So install the
`bench-generation` extra into an environment of its own. Each case writes its settings into the exported
folder's generation_config.json, which both sides then follow.
"""

import contextlib
import io
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import torch
import transformers
from huggingface_hub import hf_hub_download
from optimum.exporters.onnx import main_export

from benchmarks import harness
from benchmarks.harness import Setting
from onnx2jax.cli.console import Report, progress
from onnx2jax.cli.main import main
from onnx2jax.core.dtypes import Array
from onnx2jax.core.text import table

STEPS = 24
_VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_SPOKEN = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."


class Published(NamedTuple):
    repository: str
    task: str
    network: str  # its class in transformers
    prompt: str


MODELS = {
    "distilgpt2": Published(
        "distilbert/distilgpt2", "text-generation", "AutoModelForCausalLM", "One two, one two, and then"
    ),
    "smollm2": Published(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation", "AutoModelForCausalLM", "What is a cat?"
    ),
    "t5": Published(
        "google-t5/t5-small",
        "text2text-generation",
        "AutoModelForSeq2SeqLM",
        "translate English to German: The house is small, and the garden is small too.",
    ),
    "whisper": Published(
        "openai/whisper-tiny", "automatic-speech-recognition", "AutoModelForSpeechSeq2Seq", ""
    ),
}


def _cases(plain: Sequence[int]) -> dict[str, dict[str, object]]:
    """Settings that each change the `plain` tokens, which the publisher's own give."""
    return {
        "penalties": {"repetition_penalty": 1.4, "no_repeat_ngram_size": 2, "min_new_tokens": STEPS - 4},
        "bans": {"bad_words_ids": [plain[1:3], plain[4:5]], "begin_suppress_tokens": plain[:1]},
        "forced end": {"forced_eos_token_id": plain[2], "min_new_tokens": STEPS},
        "beams": {"num_beams": 4},
        "beams with rules": {
            "num_beams": 3, "length_penalty": 2.0, "early_stopping": True, "no_repeat_ngram_size": 3,
            "repetition_penalty": 1.2,
        },
    }  # fmt: skip


def _speech() -> Array:
    """A sentence from a speech synthesiser, at 16 kHz."""
    voice = json.loads(Path(hf_hub_download(_VOICE[0], f"{_VOICE[1]}.json")).read_bytes())
    ids = [i for sound in "_".join(f"^{_SPOKEN}$") for i in voice["phoneme_id_map"][sound]]
    feeds = {"input": [ids], "input_lengths": [len(ids)], "scales": np.array([0, 1, 0], np.float32)}
    wave = onnxruntime.InferenceSession(hf_hub_download(*_VOICE)).run(None, feeds)[0].ravel()
    return np.interp(
        np.arange(0, len(wave), voice["audio"]["sample_rate"] / 16000), np.arange(len(wave)), wave
    )


def _inputs(model: Published, folder: Path) -> tuple[dict[str, Any], list[str]]:
    """What transformers is given, and the same as words for the command line."""
    if not model.prompt:
        extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
        features = extractor(_speech(), sampling_rate=16000, return_tensors="pt").input_features
        np.save(folder / "speech.npy", features.numpy())
        return {"input_features": features}, ["-i", f"input_features={folder / 'speech.npy'}"]
    tokenizer, words = transformers.AutoTokenizer.from_pretrained(folder), ["--prompt", model.prompt]
    if not tokenizer.chat_template:
        return dict(tokenizer(model.prompt, return_tensors="pt")), words
    asked = [{"role": "user", "content": model.prompt}]
    given = tokenizer.apply_chat_template(
        asked, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    return dict(given), words


def _compared(model: Published, folder: Path) -> Iterator[tuple[str, list[int], list[int], str]]:
    """For each case its name, our tokens, theirs, and our text."""
    network = getattr(transformers, model.network).from_pretrained(model.repository, dtype=torch.float32)
    published = json.loads(Path(hf_hub_download(model.repository, "generation_config.json")).read_bytes())
    published.pop("_from_model_config", None)
    inputs, words = _inputs(model, folder)

    def both(settings: dict[str, object]) -> tuple[list[int], list[int], str]:
        (folder / "generation_config.json").write_text(
            json.dumps(published | settings | {"max_new_tokens": STEPS})
        )
        with (
            contextlib.redirect_stdout(io.StringIO()) as out,
            contextlib.redirect_stderr(io.StringIO()) as err,
        ):
            status = main(["generate", str(folder), "--json", *words])
        ours = (
            {"tokens": [], "text": err.getvalue().splitlines()[-1]} if status else json.loads(out.getvalue())
        )
        network.generation_config = transformers.GenerationConfig.from_pretrained(folder)
        theirs = network.generate(**inputs)[0].tolist()
        if "input_features" in inputs:  # for speech it leaves out the first tokens, and the end token
            return [x for x in ours["tokens"] if x != published["eos_token_id"]], theirs, ours["text"]
        start = 1 if network.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        return ours["tokens"], theirs[start:], ours["text"]

    yield "as published", *(plain := both({}))
    for name, settings in _cases(plain[1]).items():
        yield name, *both(settings)


def compare(names: Sequence[str], setting: Setting) -> Report:
    transformers.logging.set_verbosity_error()
    found = []
    for name in harness.chosen(names, MODELS):
        model, folder = MODELS[name], setting.zoo / f"{name}_by_optimum"
        with progress(name):
            if not (folder / "ready").exists():
                main_export(model.repository, folder, f"{model.task}-with-past", do_validation=False)
                (folder / "ready").touch()
            found += [(name, *case) for case in _compared(model, folder)]
    rows = [
        [name, case, f"{len(theirs)}", "yes" if ours == theirs else "NO", f"{text!r:.60}"]
        for name, case, ours, theirs, text in found
    ]
    data = [dict(zip(("model", "case", "ours", "theirs", "text"), x, strict=True)) for x in found]
    lines = table([["model", "settings", "tokens", "equal", "text"], *rows])
    return Report({"generation": data}, lines, succeeded=all(x["ours"] == x["theirs"] for x in data))


if __name__ == "__main__":
    harness.start(compare)
