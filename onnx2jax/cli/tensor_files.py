"""Inputs from `.npy`, `.npz` and ONNX test data, and outputs to `.npz`. Nothing is ever pickled."""

import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnx2jax.core import InputError, dtypes
from onnx2jax.core.dtypes import Array
from onnx2jax.runtime.specs import TensorSpec

_UNREADABLE = (ValueError, TypeError, EOFError, zipfile.BadZipFile, DecodeError, onnx.checker.ValidationError)


def read_inputs(sources: Sequence[str], specs: Sequence[TensorSpec]) -> dict[str, object]:
    """Each source is NAME=FILE, an `.npz` or a test data folder, or a file for the first input not given."""
    inputs: dict[str, object] = {}
    for source in sources:
        named = [spec for spec in specs if source.startswith(f"{spec.name}=")]
        spec = max(named, key=lambda spec: len(spec.name), default=None)
        path = Path(source if spec is None else source.removeprefix(f"{spec.name}=")).expanduser()
        if not path.exists():
            names = f". The inputs are: {', '.join(x.name for x in specs)}" if "=" in str(path) else ""
            raise InputError(f'"{path}" does not exist{names}')
        try:
            found = _read(path, specs, [spec] if spec else [x for x in specs if x.name not in inputs])
        except _UNREADABLE as error:
            is_known = path.is_dir() or path.suffix in (".npy", ".npz", ".pb")
            reason = error if is_known else "it is not an .npy, .npz or .pb file. Write one with np.save"
            raise InputError(f'cannot read "{path}": {reason}') from None
        if twice := found.keys() & inputs.keys():
            raise InputError(f'input "{min(twice)}" is given twice')
        inputs |= found
    return inputs


def _read(path: Path, specs: Sequence[TensorSpec], waiting: Sequence[TensorSpec]) -> dict[str, object]:
    if path.is_dir():
        return _read_test_data(path, specs)
    if path.suffix == ".npz":
        names = {key_of(spec.name): spec.name for spec in specs}
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as archive:
            return {names.get(key, key): archive[key] for key in archive.files}
    if not waiting:
        raise InputError(f'"{path}" is one file too many: every input has a value')
    if path.suffix == ".pb":
        return {waiting[0].name: _read_proto(path, waiting[0])}
    with path.open("rb") as file:
        return {waiting[0].name: np.lib.format.read_array(file, allow_pickle=False)}


def _read_test_data(folder: Path, specs: Sequence[TensorSpec]) -> dict[str, object]:
    """Files go to the inputs in order, unless every one of them names an input."""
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
    """A key is a path in a zip file, so a name that is not a harmless path is percent-encoded."""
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
    """Strings as Unicode, and the types that NumPy lacks widened without loss."""
    if array.dtype == dtypes.STRING:
        return array.astype(str)
    if array.dtype.type.__module__ == "ml_dtypes":
        return array.astype(np.float32 if dtypes.is_float(array.dtype) else np.int8)
    return array


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    """As `np.savez` does, which would take the names "file" and "allow_pickle" for its own arguments."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{key_of(name)}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
