"""Finds and reads what publishers save beside a language model: its tokenizer, its encoder and JSON files."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from onnx2jax.core import InputError

INSTALL = "pip install 'onnx2jax[tokenizers]'"
_USUAL_NAMES = ("model.onnx", "decoder_model_merged.onnx", "decoder_model.onnx")


def home_of(model: Path, *names: str) -> Path | None:
    """The model's folder if it has one of these files, or else the one above it, as on Hugging Face's hub."""
    folder = model.absolute().parent
    return next((x for x in (folder, folder.parent) if any((x / name).is_file() for name in names)), None)


def read_object(path: Path) -> dict[str, Any]:
    """The object in a JSON file, or an empty one if there is no such file."""
    try:
        found = json.loads(path.read_bytes()) if path.is_file() else {}
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(found).__name__}")
    return found


def section(settings: dict[str, Any], *keys: str) -> dict[str, Any]:
    """The nested object under these keys, or an empty one."""
    for key in keys:
        settings = found if isinstance(found := settings.get(key), dict) else {}
    return settings


def decoder_path(given: Path) -> Path:
    """The file itself, or the decoder in a folder."""
    if not given.is_dir():
        return given
    named = section(read_object(given / "genai_config.json"), "model", "decoder").get("filename")
    names, folders = (
        [*([Path(named).name] if isinstance(named, str) else []), *_USUAL_NAMES],
        (given, given / "onnx"),
    )
    found = [x / name for x in folders for name in names if (x / name).is_file()][:1]
    found = found or sorted(path for x in folders for path in x.glob("*.onnx"))
    if len(found) != 1:
        listed = ", ".join(str(x.relative_to(given)) for x in found[:8])
        raise InputError(
            f"{given} has several ONNX files, so name one: {listed}" if found else f"{given} has no ONNX file"
        )
    return found[0]


class Tokenizer:
    """A tokenizer.json, without the padding and truncation that it may ask for.

    It hides the differences between versions 0.x and 1.x of the tokenizers package.
    """

    def __init__(self, path: Path) -> None:
        try:
            import tokenizers
        except ImportError:
            raise InputError(f"generate needs a tokenizer: {INSTALL}") from None
        self._is_before_1 = tokenizers.__version__.startswith("0.")
        try:
            settings = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
            loaded = tokenizers.Tokenizer.from_str(json.dumps(settings))
            self._tokenizer = loaded if self._is_before_1 else loaded.compile()
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"cannot read the tokenizer {path}: {error}") from None

    def encode(self, text: str, *, is_whole: bool) -> list[int]:
        """The ids of a text. A whole text also gets the tokenizer's opening and closing tokens."""
        try:
            return list(self._tokenizer.encode(text, add_special_tokens=is_whole).ids)
        except Exception as error:  # such as for a byte that the terminal's encoding lacks
            raise InputError(f"cannot split the prompt into tokens: {error}") from None

    def decoder_after(self, prompt: Sequence[int]) -> Callable[[int], str | None]:
        """A function from each next token to the text that it adds, or to None inside a character."""
        from tokenizers.decoders import DecodeStream

        decode: Callable[[int], str | None]
        if self._is_before_1:
            decode = partial(DecodeStream(skip_special_tokens=True).step, self._tokenizer)
        else:
            decode = DecodeStream(self._tokenizer, skip_special_tokens=True).step
        for token in prompt:  # whether a token begins with a space depends on those before it
            decode(token)
        return decode


def tokenizer_path(model: Path) -> Path:
    if (folder := home_of(model, "tokenizer.json")) is None:
        raise InputError(f"there is no tokenizer.json beside {model}. Name one with --tokenizer")
    return folder / "tokenizer.json"


def encoder_path(decoder: Path) -> Path | None:
    """The encoder that Optimum saved with a decoder: encoder_model.onnx for decoder_model_merged.onnx."""
    path = decoder.with_name(
        decoder.name.replace("decoder_model_merged", "encoder_model").replace("decoder", "encoder")
    )
    return path if path != decoder and path.is_file() else None
