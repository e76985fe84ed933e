"""Run a model, and summarise or save its outputs.

examples:
  onnx2jax run model.onnx --dim batch=4
  onnx2jax run model.onnx -i image.npy -o outputs.npz
  onnx2jax run model.onnx -i ids=ids.npy -i mask=mask.npy
  onnx2jax run model.onnx -i test_data_set_0 --tensor /encoder/output
"""

import argparse
from pathlib import Path

import numpy as np

from onnx2jax.cli import arguments, console
from onnx2jax.cli.console import Report
from onnx2jax.cli.overwriting import check_destinations
from onnx2jax.cli.tensor_files import flattened, key_of, split_source, write_arrays
from onnx2jax.core.dtypes import Array
from onnx2jax.core.text import table

_SHOWN = 8  # elements of a tensor that is shown in full


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", type=Path, help="an .npz file for the outputs")
    arguments.add_inputs(parser)


def execute(args: argparse.Namespace) -> Report:
    model = arguments.load_model(args)
    check_destinations([args.output], args.model, [split_source(x, model.inputs)[1] for x in args.input])
    inputs = arguments.inputs_of(model, args)
    with console.progress("compiling and running"), arguments.doubting_inputs(args):
        arrays = dict(pair for name, value in model.run(inputs).items() for pair in flattened(name, value))
    if args.output:
        write_arrays(args.output, arrays)
    rows, outputs = [], []
    for name, array in arrays.items():
        dtype, digest = "string" if array.dtype.kind == "U" else array.dtype.name, _digest(array)
        rows.append([name, f"{dtype}{list(array.shape)}", ", ".join(f"{x} {y}" for x, y in digest.items())])
        outputs.append({"name": name, "key": key_of(name), "dtype": dtype, "shape": array.shape, **digest})
    return Report({"outputs": outputs}, table(rows, left=3))


def _digest(array: Array) -> dict[str, object]:
    if array.size <= _SHOWN or array.dtype.kind in "Uc":  # strings and complex numbers have no range
        return {"values" if array.size <= _SHOWN else "first": [_short(x) for x in array.flat[:_SHOWN]]}
    with np.errstate(all="ignore"):
        mean = np.float32(array.mean(dtype=np.float64))
    return {"min": _short(array.min()), "mean": _short(mean), "max": _short(array.max())}


def _short(x: np.generic) -> object:
    """A number for JSON, with no more digits than its type holds. A complex number becomes text."""
    if isinstance(x, np.complexfloating):
        return str(x)
    return float(str(x)) if isinstance(x, np.floating) else x.item()
