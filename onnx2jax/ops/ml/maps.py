"""The operators ZipMap, DictVectorizer and CastMap, which convert between tensors and maps.

A map is a Python dict, so they run on the host.
"""

from collections.abc import Callable, Sequence

import numpy as np

from onnx2jax import core
from onnx2jax.core import Boxed, InputError, ShapeError, Value
from onnx2jax.core.dtypes import FLOAT32, INT64, STRING, Array, DType
from onnx2jax.ops.attributes import as_indices, one_of
from onnx2jax.ops.registry import ML, operator
from onnx2jax.ops.text.host_arrays import box, host_array, host_resized

# For each `cast_to`: the type, the conversion, and what ONNX Runtime puts in the gaps of a sparse map.
_CASTS: dict[str, tuple[DType, Callable[[float | str], object], object]] = {
    "TO_FLOAT": (FLOAT32, float, 0.0),
    "TO_INT64": (INT64, int, 0),
    "TO_STRING": (STRING, lambda value: value if isinstance(value, str) else f"{value:f}", "0.f"),
}


def _one_map(x: Boxed) -> Value:
    if x.kind != "map":
        raise ShapeError(f"the input must be a map, not a {x.kind}")
    return x.value


@operator("ZipMap", domain=ML)
def zip_map(
    x: Value, *, classlabels_int64s: Sequence[int] = (), classlabels_strings: Sequence[str] = ()
) -> Boxed:
    keys = one_of(classlabels_int64s=classlabels_int64s, classlabels_strings=classlabels_strings).tolist()
    core.check_rank("the input", x, 1, 2)
    core.check_shape("the input", x, (*x.shape[:-1], len(keys)))

    def to_maps(rows: Array) -> Array:
        return box([dict(zip(keys, row, strict=True)) for row in np.atleast_2d(rows).tolist()])

    return Boxed(host_array(to_maps, x, STRING, ()), "sequence", x.dtype)


@operator("DictVectorizer", domain=ML)
def dict_vectorizer(
    x: Boxed, *, int64_vocabulary: Sequence[int] = (), string_vocabulary: Sequence[str] = ()
) -> Value:
    """Turns a map into one row, with a column for each key of the vocabulary. Other keys are ignored."""
    keys = one_of(int64_vocabulary=int64_vocabulary, string_vocabulary=string_vocabulary).tolist()
    absent = "" if x.dtype == STRING else 0

    def to_row(boxed: Array) -> Array:
        mapping = boxed.item()
        return np.array([[mapping.get(key, absent) for key in keys]], x.dtype)

    return host_array(to_row, _one_map(x), x.dtype, (1, len(keys)))


@operator("CastMap", domain=ML)
def cast_map(x: Boxed, *, cast_to: str = "TO_FLOAT", map_form: str = "DENSE", max_map: int = 1) -> Value:
    core.check_choice("cast_to", cast_to, _CASTS)
    core.check_choice("map_form", map_form, ("DENSE", "SPARSE"))
    dtype, cast, absent = _CASTS[cast_to]

    def to_row(boxed: Array) -> Array:
        mapping = boxed.item()
        keys = sorted(mapping) if map_form == "DENSE" else range(max_map)
        try:
            return np.array([[cast(mapping[key]) if key in mapping else absent for key in keys]], dtype)
        except (ValueError, OverflowError) as error:
            raise InputError(f"cannot cast the map's values to {dtype}: {error}") from None

    if map_form == "DENSE":
        return host_resized(to_row, _one_map(x), dtype, (1, None))
    as_indices("max_map", [max_map])
    return host_array(to_row, _one_map(x), dtype, (1, max_map))
