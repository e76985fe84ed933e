"""Keeps a command from writing over a file that it reads, or writing two results to one file."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

from onnx2jax.core import InputError
from onnx2jax.reader.external import ExternalData
from onnx2jax.reader.files import parse
from onnx2jax.reader.skeleton import external_tensors


def check_destinations(destinations: Iterable[Path | None], model: Path, inputs: Sequence[Path] = ()) -> None:
    """Refuses a destination that is named twice, or that is the model, its data or an input.

    A device, such as /dev/null, is allowed, since it holds nothing that could be lost.
    """
    files = [path for path in destinations if path and (path.is_file() or not path.exists())]
    if len({os.path.realpath(path) for path in files}) < len(files):
        raise InputError(f'"{files[0]}" is named for two results. Give each a file of its own')
    if not (existing := [path for path in files if path.exists()]):
        return
    sources = {model: "the model", **dict.fromkeys(_data_files(model), "the model's external data")}
    for source in inputs:
        sources |= dict.fromkeys(source.glob("input_*.pb") if source.is_dir() else [source], "an input")
    for path in existing:
        for source, role in sources.items():
            if source.exists() and path.samefile(source):
                raise InputError(f'"{path}" is {role}, and would be overwritten. Choose another file')


def _data_files(model: Path) -> set[Path]:
    if not model.is_file():  # a pipe can be read only once
        return set()
    proto, folders = parse(model)
    return set(map(ExternalData(folders).file_of, external_tensors(proto)))
