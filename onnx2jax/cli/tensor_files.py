"""Inputs from `.npy`, `.npz` and ONNX test data, and outputs to `.npz`. Nothing is ever pickled."""

import io
import json
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO
from urllib.parse import quote

import numpy as np
import onnx
from onnx import numpy_helper

from onnx2jax.core import Error, InputError, dtypes
from onnx2jax.core.dtypes import Array
from onnx2jax.runtime.specs import TensorSpec


def read_inputs(sources: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, object]:
    """Reads the values of `-i`, and returns them by the names of the inputs.

    Each source is NAME=FILE, an `.npz` or a test data folder, or a file for the first input not given.
    """
    inputs: dict[str, object] = {}
    for source in sources:
        spec, path = split_source(source, specs)
        if not path.exists():
            names = f". The inputs are: {', '.join(x.name for x in specs)}" if "=" in str(path) else ""
            raise InputError(f'"{path}" does not exist{names}')
        try:
            found = _read(path, specs, spec, [x for x in specs if x.name not in inputs])
        except Error:
            raise
        except Exception as error:  # each decompressor and parser under NumPy's reader has errors of its own
            is_known = path.is_dir() or path.suffix in (".npy", ".npz", ".pb")
            reason = (
                error
                if is_known or isinstance(error, OSError)
                else "it is not an .npy, .npz or .pb file. Write one with np.save"
            )
            raise InputError(f'cannot read "{path}": {reason}') from None
        if twice := found.keys() & inputs.keys():
            raise InputError(f'input "{min(twice)}" is given twice')
        inputs |= found
    return inputs


def split_source(source: str, specs: Sequence[TensorSpec]) -> tuple[TensorSpec | None, Path]:
    """The input that NAME=FILE names, if it names one, and the file."""
    named = [spec for spec in specs if source.startswith(f"{spec.name}=")]
    spec = max(named, key=lambda spec: len(spec.name), default=None)
    return spec, Path(os.path.expanduser(source if spec is None else source.removeprefix(f"{spec.name}=")))


def _read(
    path: Path, specs: Sequence[TensorSpec], named: TensorSpec | None, waiting: Sequence[TensorSpec]
) -> dict[str, object]:
    if path.is_dir():
        return _read_test_data(path, specs)
    waiting = [named] if named else waiting
    if path.suffix == ".npz":
        arrays, names = _read_archive(path), {key_of(spec.name): spec.name for spec in specs}
        are_unnamed = all(key == f"arr_{i}" and key not in names for i, key in enumerate(arrays))
        if not (are_unnamed or (named and len(arrays) == 1)):
            return {names.get(key, key): array for key, array in arrays.items()}
        if not 0 < len(arrays) <= len(waiting):
            raise InputError(f'"{path}" holds {len(arrays)} unnamed arrays, for {len(waiting)} inputs')
        return {spec.name: array for spec, array in zip(waiting, arrays.values(), strict=False)}
    if not waiting:
        raise InputError(f'"{path}" is one file too many: every input has a value')
    if path.suffix == ".pb":
        return {waiting[0].name: _read_proto(path, waiting[0])}
    with path.open("rb") as file:
        return {waiting[0].name: _read_array(file)}


def _read_archive(path: Path) -> dict[str, Array]:
    arrays = {}
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = _read_array(member)
    return arrays


def _read_array(file: IO[bytes]) -> Array:
    """Reads one `.npy` array, in this machine's byte order. Data after it means a damaged header."""
    array = np.lib.format.read_array(file, allow_pickle=False)
    if file.read(1):  # this also has a zip file check its checksum
        raise ValueError(f"there is more data than one array of shape {list(array.shape)}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _read_test_data(folder: Path, specs: Sequence[TensorSpec]) -> dict[str, object]:
    """Reads a folder of input_N.pb files. They go to the inputs in order, unless each names an input."""
    paths = [folder / f"input_{i}.pb" for i in range(len(list(folder.glob("input_*.pb"))))]
    if not 0 < len(paths) <= len(specs):
        raise InputError(f'"{folder}" holds {len(paths)} input_N.pb files, for {len(specs)} inputs')
    by_name = {spec.name: spec for spec in specs}
    if all(spec.kind == "tensor" for spec in specs):
        names = [onnx.TensorProto.FromString(path.read_bytes()).name for path in paths]
        if len(by_name.keys() & names) == len(paths):
            specs = [by_name[name] for name in names]
    return {spec.name: _read_proto(path, spec) for path, spec in zip(paths, specs, strict=False)}


def _read_proto(path: Path, spec: TensorSpec) -> object:
    content = path.read_bytes()
    match spec.kind:
        case "sequence":
            return numpy_helper.to_list(onnx.SequenceProto.FromString(content))
        case "optional":
            return numpy_helper.to_optional(onnx.OptionalProto.FromString(content))
        case "map":
            return numpy_helper.to_dict(onnx.MapProto.FromString(content))
    return numpy_helper.to_array(onnx.TensorProto.FromString(content), str(path.parent))


def key_of(name: str) -> str:
    """A tensor's key in an `.npz` file: its name, percent-encoded unless that is a harmless path."""
    is_harmless = name.isprintable() and not {"", ".."} & set(name.split("/")) and not set(name) & set("\\%")
    return name if is_harmless else quote(name, safe="")


def flattened(name: str, value: object) -> Iterator[tuple[str, Array]]:
    """The arrays in an output, in types that `.npy` has. A map becomes its JSON text."""
    if isinstance(value, list):
        for index, element in enumerate(value):
            yield from flattened(f"{name}[{index}]", element)
    elif isinstance(value, Mapping):
        yield name, np.array(json.dumps({str(key): np.asarray(x).item() for key, x in value.items()}))
    elif value is not None:
        yield name, portable(np.asarray(value))


def portable(array: Array) -> Array:
    """The array in a type that `.npy` has: strings become Unicode, and narrow types widen without loss."""
    if array.dtype == dtypes.STRING:
        return array.astype(str)
    if array.dtype.type.__module__ == "ml_dtypes":
        return array.astype(np.float32 if dtypes.is_float(array.dtype) else np.int8)
    return array


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an `.npz` file. `np.savez` would take the names "file" and "allow_pickle" for its arguments."""
    if path.exists() and not path.is_file():  # zipfile trusts the position, which a device does not keep
        _write_archive(buffer := io.BytesIO(), arrays)
        path.write_bytes(buffer.getbuffer())
    else:
        _write_archive(path, arrays)


def _write_archive(file: Path | IO[bytes], arrays: Mapping[str, Array]) -> None:
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{key_of(name)}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
