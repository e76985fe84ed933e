"""What exporters save beside a language model: its tokenizer, its special tokens and its encoder."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from onnx2jax.core import InputError

_CONFIGS = ("generation_config.json", "genai_config.json", "config.json")


def _beside(model: Path, name: str) -> Path | None:
    """The file called `name` in the model's folder, or in the one above it, as Hugging Face has them."""
    folder = model.absolute().parent
    return next((path for path in (folder / name, folder.parent / name) if path.is_file()), None)


class Tokenizer:
    """A tokenizer.json, without the padding and truncation that it may ask for.

    It hides the differences between versions 0.x and 1.x of the tokenizers package.
    """

    def __init__(self, path: Path) -> None:
        try:
            import tokenizers
        except ImportError:
            raise InputError("generate needs a tokenizer: pip install 'onnx2jax[tokenizers]'") from None
        self._is_before_1 = tokenizers.__version__.startswith("0.")
        try:
            settings = json.loads(path.read_bytes()) | {"padding": None, "truncation": None}
            loaded = tokenizers.Tokenizer.from_str(json.dumps(settings))
            self._tokenizer = loaded if self._is_before_1 else loaded.compile()
        except Exception as error:  # the library raises nothing more specific
            raise InputError(f"cannot read the tokenizer {path}: {error}") from None

    def encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text).ids)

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


def read_tokenizer(model: Path, given: Path | None) -> Tokenizer:
    if (path := given or _beside(model, "tokenizer.json")) is None:
        raise InputError(f"there is no tokenizer.json beside {model}. Name one with --tokenizer")
    return Tokenizer(path)


def special_tokens(model: Path, key: str) -> list[int]:
    """The token ids under `key`, such as "eos_token_id", in the first configuration file that has it."""
    for path in filter(None, (_beside(model, name) for name in _CONFIGS)):
        try:
            config = json.loads(path.read_bytes())
            found = config.get(key, config.get("model", {}).get(key))
            if found is not None:
                return [int(token) for token in (found if isinstance(found, list) else [found])]
        except (ValueError, TypeError, AttributeError) as error:
            raise InputError(f"cannot read {key} from {path}: {error}") from None
    return []


def encoder_path(decoder: Path) -> Path | None:
    """The encoder that Optimum saved with a decoder: encoder_model.onnx for decoder_model_merged.onnx."""
    path = decoder.with_name(
        decoder.name.replace("decoder_model_merged", "encoder_model").replace("decoder", "encoder")
    )
    return path if path != decoder and path.is_file() else None
