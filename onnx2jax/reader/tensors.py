"""Tensors of a file as NumPy arrays, whether inline, sparse or external."""

import math
from pathlib import Path

import numpy as np
import onnx
from onnx import SparseTensorProto, TensorProto

from onnx2jax.core import InvalidModelError, dtypes
from onnx2jax.core.dtypes import Array
from onnx2jax.reader.limits import MAX_RANK, MAX_SPARSE_BYTES, check_limit


class TensorReader:
    """Reads the tensors of the model at `path`, which is None for a source with no folder."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._sparse_bytes = 0

    def dense(self, tensor: TensorProto) -> Array:
        dtype = dtypes.from_onnx(tensor.data_type)
        _check_dims(tensor.name, list(tensor.dims))
        try:
            if tensor.data_location == TensorProto.EXTERNAL:
                return self._external(tensor)
            return np.asarray(onnx.numpy_helper.to_array(tensor), dtype)
        except (ValueError, TypeError, OverflowError, OSError, onnx.checker.ValidationError) as error:
            raise InvalidModelError(f'the data of tensor "{tensor.name}" is damaged: {error}') from None

    def sparse(self, tensor: SparseTensorProto) -> Array:
        name, shape = tensor.values.name, list(tensor.dims)
        _check_dims(name, shape)
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        self._sparse_bytes += math.prod(shape) * values.itemsize
        check_limit("bytes of sparse tensors, once dense", self._sparse_bytes, MAX_SPARSE_BYTES)
        try:
            result = np.full(shape, "" if values.dtype == dtypes.STRING else 0, values.dtype)
            places = (indices,) if indices.ndim == 1 else tuple(indices.T)
            flat = np.ravel_multi_index(places, (result.size,) if indices.ndim == 1 else shape)
            result.reshape(-1)[flat] = values
        except (ValueError, TypeError) as error:
            raise InvalidModelError(f'the sparse tensor "{name}" is damaged: {error}') from None
        return result

    def _external(self, tensor: TensorProto) -> Array:
        """Memory-mapped, so that a tensor is read only as it is copied to its device."""
        import onnx_ir  # slow to import, and most models do not need it

        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, offset = entries.get("location", ""), int(entries.get("offset") or 0)
        file = self._locate(location, tensor.name)
        dtype, shape = onnx_ir.DataType(tensor.data_type), onnx_ir.Shape(tensor.dims)
        external = onnx_ir.ExternalTensor(file, offset, None, dtype, shape=shape, name=tensor.name)
        needed, size = external.nbytes, file.stat().st_size
        if offset < 0 or int(entries.get("length") or needed) < needed:
            raise InvalidModelError(f'tensor "{tensor.name}" has a wrong offset or length in "{location}"')
        if offset + needed > size:
            raise InvalidModelError(
                f'"{location}" is cut short: tensor "{tensor.name}" ends at byte {offset + needed:,}, '
                f"but the file has {size:,}. Download it again"
            )
        return external.numpy()

    def _locate(self, location: str, name: str) -> Path:
        """A file must resolve inside the model's folder, or that of the model's link target.

        The second is for the Hugging Face cache, where both are links into a folder of blobs.
        """
        subject = f'tensor "{name}" is stored in "{location}"'
        if self._path is None:
            raise InvalidModelError(f"{subject}, but this source has no folder. Load the model by its path")
        folders = (self._path.parent.resolve(), self._path.resolve().parent)
        escapes = InvalidModelError(f"{subject}, outside the model's folder. Put it beside the model")
        if Path(location).is_absolute() or ".." in Path(location).parts:
            raise escapes
        for folder in folders:
            if (folder / location).is_file():
                file = (folder / location).resolve()
                if not any(file.is_relative_to(allowed) for allowed in folders):
                    raise escapes
                return file
        raise InvalidModelError(f'{subject}, which is missing from "{folders[0]}". Copy or download it too')


def _check_dims(name: str, dims: list[int]) -> None:
    check_limit("axes in a tensor", len(dims), MAX_RANK)
    if min(dims, default=0) < 0:
        raise InvalidModelError(f'tensor "{name}" has the impossible shape {dims}')
