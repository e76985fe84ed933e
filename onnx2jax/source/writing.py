"""Saves a model as a Python module and the .npz file beside it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from zipfile import ZipFile

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import InputError, Value, dtypes
from onnx2jax.core.dtypes import Array
from onnx2jax.lowering.sub_byte import CARRIERS
from onnx2jax.runtime.inputs import Tensor, is_traced
from onnx2jax.runtime.program import Program
from onnx2jax.saving import replacing_together
from onnx2jax.source.layout import Tree
from onnx2jax.source.module import module_of
from onnx2jax.source.speller import stored_type


def save_source(
    program: Program, weights: Mapping[str, Tensor], path: Path, sizes: Mapping[str, int] | None = None
) -> None:
    """Writes the two files. A failure leaves the old ones as they were."""
    module = module_of(program, sizes or {})
    arrays = {name: _array(x, weights, module.is_wide) for name, x in _entries(module.params)}
    with replacing_together([path.with_suffix(".npz"), path]) as (data, code):
        with ZipFile(data, "w") as archive:  # np.savez would take some names for its own keywords
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
        code.write(module.text.encode())


def _entries(tree: Tree, *path: object) -> Iterator[tuple[str, Value]]:
    if isinstance(tree, Value):
        yield "/".join(map(str, path)) if path[1:] else f"{path[0]}", tree
    else:
        for key, part in enumerate(tree) if isinstance(tree, Sequence) else tree.items():
            yield from _entries(part, *path, key)


def _array(x: Value, weights: Mapping[str, Tensor], is_wide: bool) -> Array:
    given = {}
    for node in core.ancestors([x]):
        if isinstance(node.op, core.Weight):
            weight = weights[node.op.name]
            if is_traced(weight) or (isinstance(weight, jax.Array) and not weight.is_fully_addressable):
                raise InputError(f'cannot save "{node.op.name}": it must be a concrete array in this process')
            given[node.outputs[0]] = np.asarray(weight).astype(x.dtype, copy=False)
    array = core.evaluate_in_numpy([x], given, lambda _: True)[x]
    if x.dtype in (dtypes.INT64, dtypes.UINT64) and not is_wide:
        narrow = dtypes.INT32 if x.dtype == dtypes.INT64 else dtypes.UINT32
        return np.asarray(np.clip(array, *dtypes.finite_range(narrow)), narrow)
    return np.asarray(array, stored_type(CARRIERS.get(x.dtype, x.dtype)))
