"""Writes a model as standard ONNX, without ever leaving the old files damaged."""

import filecmp
import hashlib
import os
import re
import secrets
import stat
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

import jax
import numpy as np
import onnx

from onnx2jax.core import InputError, TensorType, dtypes
from onnx2jax.reader import OnnxModel, neighbours
from onnx2jax.reader.files import SNIFFED_BYTES, may_be_model
from onnx2jax.reader.skeleton import marked_tensors
from onnx2jax.reader.writer import written
from onnx2jax.runtime.inputs import Tensor, is_traced

MAX_INLINE_BYTES = 2**31 - 2**24  # protobuf's limit, less room for its own framing
_MIN_EXTERNAL_BYTES = 1024
_DIGEST_BYTES = 6
_ALIGNMENT = 4096  # so that a reader can map each tensor


def save_model(
    source: OnnxModel,
    types: Mapping[str, TensorType],
    weights: Mapping[str, Tensor],
    destination: str | os.PathLike[str],
) -> None:
    """Writes `source` with these weights to `destination`.

    A large model's data goes to a new file, so the old model keeps its own. The model file is replaced last,
    in one step. Only then is the old model's data removed, unless another model in the folder needs it.
    """
    path = checked_path(destination)
    model = written(source, types)
    tensors = list(marked_tensors(model))
    for name, tensor in tensors:
        if is_traced(weights[name]) or np.shape(weights[name]) != tuple(tensor.dims):
            raise InputError(
                f'cannot save "{name}": it must be a concrete array of shape {list(tensor.dims)}'
            )
        if isinstance(array := weights[name], jax.Array) and not _is_local(array):
            raise InputError(
                f'cannot save "{name}": other processes hold parts of it. Gather the params first, with '
                "jax.experimental.multihost_utils.process_allgather(params, tiled=True)"
            )
    size = model.ByteSize() + sum(_byte_size(tensor) for _, tensor in tensors)
    data, unneeded = None, set[Path]()
    try:
        _check_replaceable(path)
        superseded = _own_data_files(path)
        if size > MAX_INLINE_BYTES:
            large = [
                (tensor, weights[name])
                for name, tensor in tensors
                if _byte_size(tensor) >= _MIN_EXTERNAL_BYTES
            ]
            data, is_new = _write_external(large, path)
            unneeded = {data} if is_new else set()  # if the save fails from here on
        for name, tensor in list(marked_tensors(model)):
            tensor.MergeFrom(_encoded(weights[name], tensor))
            del tensor.external_data[:]
        with _temporary(path) as file:
            file.write(onnx.serialization.registry.get(_format_of(path) or "protobuf").serialize_proto(model))
            _commit(file, path)
        unneeded = superseded - {data}
    except OSError as error:
        raise SaveError(f'cannot save to "{path}": {error.strerror or error}') from None
    finally:
        for stale in unneeded:
            with suppress(OSError):  # when in doubt, the file stays
                if not _is_read_only(stale) and not neighbours.may_be_needed(stale, _mark_of(stale)):
                    stale.unlink()


@contextmanager
def replacing_together(paths: Sequence[Path]) -> Iterator[list[IO[bytes]]]:
    """Gives new files to write, which take the place of these paths only once all of them are whole."""
    try:
        with ExitStack() as stack:
            for path in paths:
                _check_replaceable(checked_path(path))
            yield (files := [stack.enter_context(_temporary(path)) for path in paths])
            for file in files:
                file.flush()
            for file, path in zip(files, paths, strict=True):
                _commit(file, path)
    except SaveError:
        raise
    except OSError as error:
        raise SaveError(f'cannot save to "{paths[-1]}": {error.strerror or error}') from None


class SaveError(InputError, OSError):
    """A failure to save. It is also an OSError, which is what callers of a writer expect to catch."""


def checked_path(destination: object) -> Path:
    text = os.fspath(destination) if isinstance(destination, os.PathLike) else destination
    if not isinstance(text, str):
        raise InputError(f"save takes the path of a file, not {type(destination).__name__}")
    path = Path(os.path.expanduser(text))
    if os.path.basename(text) in ("", ".", "..") or "\0" in text:
        raise SaveError(f'cannot save to "{text}": give the name of a file, such as "model.onnx"')
    if os.path.exists(path) and not os.path.isfile(path):  # which the new file would replace
        raise SaveError(f'cannot save to "{path}": it is a directory, a device or a pipe, not a file')
    return path


def _is_local(array: jax.Array) -> bool:
    return array.is_fully_addressable or array.is_fully_replicated


def _format_of(path: Path) -> str | None:
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower())


def _is_read_only(file: Path) -> bool:
    """Whether this user may not write to it. A file with no write permission at all counts for root too."""
    writable = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
    return not (file.stat().st_mode & writable and os.access(file, os.W_OK))


def _check_replaceable(path: Path) -> None:
    """Refuses a file that is read-only, which a rename would ignore, or that is another model's data."""
    if not path.exists():
        return
    if _is_read_only(path):
        raise OSError("the file is read-only")
    with path.open("rb") as file:
        is_model = _format_of(path) is not None and may_be_model(
            file.read(SNIFFED_BYTES), path.stat().st_size
        )
    if not is_model and (owner := neighbours.model_that_needs(path)):
        raise OSError(f'it holds the weights of "{owner.name}". Choose another name')


def _data_file(path: Path, digest: str) -> Path:
    return path.with_name(f"{path.name}.{digest}.data")


def _mark_of(data: Path) -> str:
    """The end of a data file's name, which is ASCII and so reads the same in every format of model."""
    return "".join(data.suffixes[-2:])


def _own_data_files(path: Path) -> set[Path]:
    """The data files that an earlier save wrote for the model that is now at `path`."""
    pattern = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{{2 * _DIGEST_BYTES}}}\.data")
    files = (file for file in path.parent.glob("*.data") if pattern.fullmatch(file.name))
    return {file for file in files if neighbours.holds(path, _mark_of(file))}


def _byte_size(tensor: onnx.TensorProto) -> int:
    dtype = dtypes.from_onnx(tensor.data_type)
    return 0 if dtype == dtypes.STRING else int(np.prod(tensor.dims)) * dtypes.bit_width(dtype) // 8


def _encoded(array: Tensor, like: onnx.TensorProto) -> onnx.TensorProto:
    """A TensorProto with only the array's data, converted to the type of `like`."""
    tensor = onnx.numpy_helper.from_array(
        np.asarray(array).astype(dtypes.from_onnx(like.data_type), copy=False)
    )
    del tensor.dims[:]
    tensor.ClearField("name")
    return tensor


def _write_external(tensors: list[tuple[onnx.TensorProto, Tensor]], path: Path) -> tuple[Path, bool]:
    """Stores the tensors in a data file beside `path`, and returns that file and whether it is new.

    It is named after its content, so equal weights share a file. No existing file is ever written to.
    """
    digest, spans = hashlib.blake2b(digest_size=_DIGEST_BYTES), []
    with _temporary(path) as file:
        for tensor, array in tensors:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            plain = np.asarray(array).astype(dtypes.from_onnx(tensor.data_type), order="C", copy=False)
            is_packed = dtypes.bit_width(plain.dtype) < 8
            data = _encoded(plain, tensor).raw_data if is_packed else plain.reshape(-1).view(np.uint8).data
            spans.append((file.tell(), len(data)))
            file.write(data)
            digest.update(data)
        file.flush()
        target = _data_file(path, digest.hexdigest())
        is_new = not (target.is_file() and filecmp.cmp(file.name, target, shallow=False))
        if is_new:
            while os.path.lexists(target):
                target = _data_file(path, secrets.token_hex(_DIGEST_BYTES))
            _commit(file, target)
    for (tensor, _), (offset, length) in zip(tensors, spans, strict=True):
        del tensor.external_data[:]
        tensor.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", target.name), ("offset", offset), ("length", length)):
            tensor.external_data.add(key=key, value=str(value))
    return target, is_new


@contextmanager
def _temporary(beside: Path) -> Iterator[IO[bytes]]:
    path = beside.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with path.open("xb") as file:
            yield file
    finally:
        path.unlink(missing_ok=True)


def _commit(file: IO[bytes], path: Path) -> None:
    file.flush()
    os.fsync(file.fileno())
    file.close()
    if path.exists():
        os.chmod(file.name, path.stat().st_mode)
    os.replace(file.name, path)
