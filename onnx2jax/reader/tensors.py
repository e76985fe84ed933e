"""Tensors of a file as NumPy arrays, whether inline, sparse or external."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import SparseTensorProto, TensorProto

from onnx2jax.core import InvalidModelError, UnsupportedError, dtypes
from onnx2jax.core.dtypes import Array, DType
from onnx2jax.reader.external import ExternalData
from onnx2jax.reader.limits import MAX_SPARSE_BYTES, check_limit, check_rank

_READABLE = frozenset(TensorProto.DataType.values())


class TensorReader:
    """Reads the tensors of a model whose external data, if it may have any, is in one of `folders`."""

    def __init__(self, folders: Sequence[Path] = ()) -> None:
        self._external = ExternalData(folders)
        self._sparse_bytes = 0

    def dense(self, tensor: TensorProto, raw: Array | None = None) -> Array:
        """A tensor's array. `raw` is its `raw_data`, if that has been read apart."""
        _check_dims(tensor.name, shape := list(tensor.dims))
        try:
            dtype = dtypes.from_onnx(tensor.data_type)
        except InvalidModelError as error:
            raise InvalidModelError(f'tensor "{tensor.name}": {error}') from None
        if tensor.data_type not in _READABLE:
            raise UnsupportedError(
                f'tensor "{tensor.name}" is {dtype}, which onnx {onnx.__version__} cannot read. Upgrade onnx'
            )
        try:
            if tensor.data_location != TensorProto.EXTERNAL:
                if raw is not None and not (_is_packed(dtype) or dtype == dtypes.STRING):
                    return raw.view(dtype).reshape(shape)
                if raw is not None:
                    tensor.raw_data = raw.tobytes()
                return _inline(tensor, dtype)
            data = self._external.bytes_of(tensor, _byte_count(shape, dtype))
            if not _is_packed(dtype):
                return np.frombuffer(data, dtype).reshape(shape)
            return _inline(
                TensorProto(data_type=tensor.data_type, dims=shape, raw_data=data.tobytes()), dtype
            )
        except OSError as error:
            raise InvalidModelError(f'cannot read the data of tensor "{tensor.name}": {error}') from None
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidModelError(f'the data of tensor "{tensor.name}" is damaged: {error}') from None

    def sparse(self, tensor: SparseTensorProto) -> Array:
        name, shape = tensor.values.name, list(tensor.dims)
        _check_dims(name, shape)
        values, indices = self.dense(tensor.values), self.dense(tensor.indices)
        self._sparse_bytes += math.prod(shape) * values.itemsize
        check_limit("bytes of sparse tensors, once dense", self._sparse_bytes, MAX_SPARSE_BYTES)
        try:
            result = (
                np.full(shape, "", object) if values.dtype == dtypes.STRING else np.zeros(shape, values.dtype)
            )
            if values.shape != indices.shape[:1]:
                raise ValueError("it needs one index for each value")
            places = (indices,) if indices.ndim == 1 else tuple(indices.T)
            flat = np.ravel_multi_index(places, (result.size,) if indices.ndim == 1 else shape)
            result.reshape(-1)[flat] = values
        except (ValueError, TypeError) as error:
            raise InvalidModelError(f'the sparse tensor "{name}" is damaged: {error}') from None
        return result


def _is_packed(dtype: DType) -> bool:
    return dtype.itemsize == 1 and dtypes.bit_width(dtype) < 8


def _byte_count(shape: list[int], dtype: DType) -> int:
    return (math.prod(shape) * dtypes.bit_width(dtype) + 7) // 8


def _inline(tensor: TensorProto, dtype: DType) -> Array:
    if _is_packed(dtype):  # some releases of onnx fill what is missing with zeros
        stored = len(tensor.raw_data) if tensor.HasField("raw_data") else len(tensor.int32_data)
        if stored < _byte_count(list(tensor.dims), dtype):
            raise ValueError(f"{stored} bytes are too few for the shape {list(tensor.dims)}")
    return np.asarray(onnx.numpy_helper.to_array(tensor), dtype)


def _check_dims(name: str, dims: list[int]) -> None:
    check_rank(len(dims))
    if min(dims, default=0) < 0:
        raise InvalidModelError(f'tensor "{name}" has the impossible shape {dims}')
