"""Finds out whether the models in a folder need a data file, before `save` removes or replaces it."""

import mmap
import os
from collections.abc import Iterator
from pathlib import Path

from onnx2jax.core import Error
from onnx2jax.reader.files import SNIFFED_BYTES, may_be_model, parse
from onnx2jax.reader.skeleton import external_tensors, text_of


def holds(file: Path, text: str) -> bool:
    """Whether `file` may be a model, and has `text` among its bytes. Any other file is barely read."""
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        if not may_be_model(opened.read(SNIFFED_BYTES), os.fstat(opened.fileno()).st_size):
            return False
        with mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(text.encode()) >= 0


def may_be_needed(data: Path, mark: str) -> bool:
    """Whether a link or a model in its folder may lead to `data`. `mark` is a unique ASCII part of its name.

    It errs towards True, as for a model that is damaged. It raises OSError if a file cannot be read.
    """
    return any(_is_same_path(file, data) or holds(file, mark) for file in _others(data))


def model_that_needs(data: Path) -> Path | None:
    """A readable model in the same folder that keeps tensors in the file `data`, if there is one."""
    for file in _others(data):
        try:
            tensors = external_tensors(parse(file)[0]) if holds(file, "location") else []
        except (Error, OSError):
            continue
        locations = {text_of(x.value) for y in tensors for x in y.external_data if x.key == "location"}
        if any(_is_same_path(file.parent / location, data) for location in locations):
            return file
    return None


def _others(file: Path) -> Iterator[Path]:
    return (other for other in file.parent.iterdir() if other != file)


def _is_same_path(a: Path, b: Path) -> bool:
    return "\0" not in str(a) and os.path.realpath(a) == os.path.realpath(b)
