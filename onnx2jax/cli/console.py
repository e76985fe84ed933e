"""Prints plain text: results to standard output, and all else to standard error."""

import json
import math
import re
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from onnx2jax.core.text import plain

_CLEAR_LINE = "\r\x1b[K"


@dataclass(frozen=True)
class Report:
    """A command's result, as data for `--json` and as lines of text."""

    data: Mapping[str, object]
    lines: Sequence[str]
    succeeded: bool = True
    afterword: str = ""  # for standard error


def show(lines: Iterable[str]) -> None:
    _write("\n".join(map(plain, lines)) + "\n")


def stream(text: str) -> None:
    """Prints a piece of running text. Control characters are escaped, except line ends and tabs."""
    _write(re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda run: plain(run[0]), text))


def _write(text: str) -> None:
    """Prints to standard output, and escapes any character that its encoding lacks."""
    if sys.stdout is not None:  # or else the process was started with it closed
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def note(text: str) -> None:
    if sys.stderr is not None:
        print(f"{_CLEAR_LINE if sys.stderr.isatty() else ''}{plain(text)}", file=sys.stderr, flush=True)


@contextmanager
def progress(text: str) -> Iterator[None]:
    """Says what is under way: on a terminal until it is done, and in a log as a line."""
    if sys.stderr is None or not sys.stderr.isatty():
        note(f"{text} ...")
        yield
        return
    line = f"{plain(text)} ..."[: shutil.get_terminal_size().columns - 1]
    print(f"{_CLEAR_LINE}{line}", end="", file=sys.stderr, flush=True)
    try:
        yield
    finally:
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


def one_line(error: BaseException | str) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def pairs(items: Mapping[str, object]) -> str:
    return ", ".join(f"{name}={value}" for name, value in items.items())


def to_json(data: object) -> str:
    """Strict JSON, in which a number that is not finite is null."""
    return json.dumps(_finite(data), indent=2, allow_nan=False)


def _finite(data: object) -> object:
    if isinstance(data, Mapping):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
