"""Applies a publisher's chat template. It is code from a stranger, so it runs in Jinja's sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from onnx2jax.cli.text.files import INSTALL, read_object
from onnx2jax.core import InputError

_FILES = ("chat_template.jinja", "chat_template.json", "tokenizer_config.json")
_RAW = "With --raw the prompt goes to the model as it is"


class ChatTemplate:
    """Turns messages into the text that a model was trained on. It has what transformers gives a template."""

    def __init__(self, source: str, path: Path, special_tokens: dict[str, Any]) -> None:
        try:
            from jinja2.sandbox import ImmutableSandboxedEnvironment
        except ImportError:
            raise InputError(f"the chat template in {path} needs Jinja: {INSTALL}. {_RAW}") from None
        self._jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        self._jinja.filters["tojson"] = lambda x, **options: json.dumps(
            x, **{"ensure_ascii": False, **options}
        )
        self._jinja.globals |= {
            "raise_exception": _refuse,
            "strftime_now": datetime.now().astimezone().strftime,
        }
        # A "generation" block only marks the assistant's part, for training.
        self._source = re.sub(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})", r"\1with\2", source)
        self._path, self.special_tokens = path, special_tokens

    def render(self, messages: Sequence[Mapping[str, str]]) -> str:
        """The conversation so far, up to where the assistant's answer begins."""
        given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._jinja.from_string(self._source).render(self.special_tokens | given)
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template in {self._path} fails: {error}. {_RAW}") from None


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _special_tokens(folder: Path) -> dict[str, Any]:
    settings = read_object(folder / "special_tokens_map.json") | read_object(folder / "tokenizer_config.json")
    texts = {key: x.get("content") if isinstance(x, dict) else x for key, x in settings.items()}
    return {key: x for key, x in texts.items() if key.endswith("_token") and isinstance(x, str)}


def read_template(model: Path, tokenizer: Path) -> ChatTemplate | None:
    """The template beside the model, or else beside its tokenizer."""
    for path in (folder / name for folder in (model.parent, tokenizer.parent) for name in _FILES):
        if source := path.is_file() and _source(path):
            return ChatTemplate(
                source, path, _special_tokens(tokenizer.parent) | _special_tokens(path.parent)
            )
    return None


def _source(path: Path) -> str | None:
    if path.suffix == ".jinja":
        try:
            return path.read_text("utf-8-sig")
        except UnicodeError as error:
            raise InputError(f"cannot read {path} as UTF-8: {error}") from None
    found = read_object(path).get("chat_template")
    if isinstance(found, list):  # of named templates
        found = {x.get("name"): x.get("template") for x in found if isinstance(x, dict)}
    source = found.get("default", found) if isinstance(found, dict) else found
    if not isinstance(source, str | None):
        raise InputError(f"{path} has no default chat template. {_RAW}")
    return source
