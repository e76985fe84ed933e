"""Reads how a publisher wants a model to generate, under the names that the transformers library uses."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeAlias, get_args

from onnx2jax.cli.text.files import home_of, read_object, section
from onnx2jax.core import InputError
from onnx2jax.generation.beams import EarlyStopping

Ids: TypeAlias = tuple[int, ...]
_FILES = ("config.json", "genai_config.json", "generation_config.json")  # a later one wins
_SPECIAL_TOKENS = ("bos_token_id", "eos_token_id", "decoder_start_token_id")
# Settings that we lack, with the value at which each does nothing. For any other, that is a false value.
_NEUTRAL = {
    "num_beam_groups": 1, "num_return_sequences": 1, "typical_p": 1, "encoder_repetition_penalty": 1,
    "guidance_scale": 1, "batch_size": 1, "random_seed": -1, "diversity_penalty": 0, "penalty_alpha": 0,
    "encoder_no_repeat_ngram_size": 0, "exponential_decay_length_penalty": 0,
}  # fmt: skip
# The beginnings of the names of those that change no token.
_HARMLESS = (
    "_", "transformers_version", "pad_token_id", "use_cache", "cache_", "past_present_share_buffer",
    "return_dict", "alignment_heads", "max_initial_timestamp_index", "prev_sot_token_id", "trust_remote_code",
    "attn_implementation", "compile_", "disable_compile", "chunk_size", "assistant_", "num_assistant_",
    "target_lookbehind", "low_memory", "output_",
)  # fmt: skip
_UNSET_MAX_LENGTH = 20  # what transformers writes where the publisher chose none


def _whole(x: object) -> int:
    if isinstance(x, bool) or not isinstance(x, int | float) or not 0 <= x < 2**31 or x != int(x):
        raise ValueError("expected a whole number")
    return int(x)


def _number(x: object) -> float:
    if isinstance(x, bool) or not isinstance(x, int | float) or not math.isfinite(x):
        raise ValueError("expected a number")
    return float(x)


def _positive(x: object) -> float:
    if _number(x) <= 0:
        raise ValueError("expected a number above 0")
    return _number(x)


def _one_of(*allowed: object) -> Callable[[object], object]:
    def checked(x: object) -> object:
        if x not in allowed:
            raise ValueError("expected " + " or ".join(map(str, allowed)).lower())
        return x

    return checked


def _ids(x: object) -> Ids:
    return tuple(map(_whole, x if isinstance(x, list) else [x]))


def _words(x: list[object]) -> tuple[Ids, ...]:
    return tuple(filter(None, map(_ids, x)))


def _forced(x: list[tuple[object, object]]) -> tuple[tuple[int, int], ...]:
    return tuple((_whole(place), _whole(token)) for place, token in x if token is not None)


def _name(x: str) -> str:
    return x.strip("<|>").lower()


def _names(x: dict[str, object]) -> dict[str, int]:
    return {_name(name): _whole(token) for name, token in x.items()}


_flag = _one_of(True, False)


@dataclass(frozen=True)
class Settings:
    """The settings that we follow, each with the function that reads it from JSON."""

    bos_token_id: Annotated[Ids, _ids] = ()
    eos_token_id: Annotated[Ids, _ids] = ()
    decoder_start_token_id: Annotated[Ids, _ids] = ()
    max_length: Annotated[int, _whole] = 0
    max_new_tokens: Annotated[int | None, _whole] = None
    min_length: Annotated[int, _whole] = 0
    min_new_tokens: Annotated[int | None, _whole] = None

    do_sample: Annotated[bool, _flag] = False
    temperature: Annotated[float, _number] = 1.0
    top_k: Annotated[int | None, _whole] = None
    top_p: Annotated[float | None, _number] = None
    num_beams: Annotated[int, _whole] = 1
    length_penalty: Annotated[float, _number] = 1.0
    early_stopping: Annotated[EarlyStopping, _one_of(True, False, "never")] = False

    repetition_penalty: Annotated[float, _positive] = 1.0
    no_repeat_ngram_size: Annotated[int, _whole] = 0
    bad_words_ids: Annotated[tuple[Ids, ...], _words] = ()
    suppress_tokens: Annotated[Ids, _ids] = ()
    begin_suppress_tokens: Annotated[Ids, _ids] = ()
    forced_bos_token_id: Annotated[Ids, _ids] = ()
    forced_eos_token_id: Annotated[Ids, _ids] = ()
    forced_decoder_ids: Annotated[tuple[tuple[int, int], ...], _forced] = ()

    # A speech decoder's first tokens.
    lang_to_id: Annotated[dict[str, int] | None, _names] = None
    task_to_id: Annotated[dict[str, int] | None, _names] = None
    language: Annotated[str, _name] = ""
    task: Annotated[str, _name] = ""
    is_multilingual: Annotated[bool, _flag] = True
    no_timestamps_token_id: Annotated[Ids, _ids] = ()


_READERS = {name: get_args(hint)[1] for name, hint in Settings.__annotations__.items()}


def read_settings(model: Path) -> Settings:
    """The settings in the nearest folder that has any. It warns of those that are not followed."""
    folder, values = home_of(model, *_FILES), dict[str, Any]()
    paths = [folder / name for name in _FILES if folder and (folder / name).is_file()]
    for path in paths:
        stated = {key: x for key, x in _stated(path, is_alone=len(paths) == 1).items() if x is not None}
        values |= {key: _checked(path, key, x) for key, x in stated.items() if key in _READERS}
        others = {
            key: x for key, x in stated.items() if key not in _READERS and not key.startswith(_HARMLESS)
        }
        if lacking := [f"{key}={x}"[:80] for key, x in others.items() if x and x != _NEUTRAL.get(key)]:
            warnings.warn(f"{path} sets {', '.join(lacking)}, which generate does not support", stacklevel=1)
    if values.get("max_length") == _UNSET_MAX_LENGTH:
        del values["max_length"]
    return Settings(**values)


def _stated(path: Path, *, is_alone: bool) -> dict[str, object]:
    found = read_object(path)
    if path.name == "config.json":  # which describes the network, and has settings only in older folders
        known = {*_READERS, *_NEUTRAL} if is_alone else _SPECIAL_TOKENS
        return {key: x for key, x in (section(found, "text_config") | found).items() if key in known}
    if path.name == "genai_config.json":  # whose max_length is only the room in the cache
        special = {key: section(found, "model").get(key) for key in _SPECIAL_TOKENS}
        return special | section(found, "search") | {"max_length": None}
    return found


def _checked(path: Path, key: str, given: object) -> object:
    try:
        return _READERS[key](given)
    except (ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} has {key}={given!r:.80}, which is not valid: {error}") from None
