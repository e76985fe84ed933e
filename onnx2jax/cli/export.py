"""Write a model as a jax.export artifact or as StableHLO.

examples:
  onnx2jax export model.onnx -o model.jax --platform cpu --platform cuda
  onnx2jax export model.onnx -o model.mlir --dim batch=1 --weights weights.npz
  onnx2jax export model.onnx -o model.jax --dim 'height=32*h' --dim 'width=32*w'

An axis that --dim does not fix stays symbolic. The hardware need not be present. To run it:
  jax.export.deserialize(bytearray(Path("model.jax").read_bytes())).call(*inputs)
"""

import argparse
import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import cast

import jax
import numpy as np

from onnx2jax.cli import arguments, console, samples, tracing
from onnx2jax.cli.console import Report
from onnx2jax.cli.overwriting import check_destinations
from onnx2jax.cli.tensor_files import key_of, portable, write_arrays
from onnx2jax.core import Error, InputError
from onnx2jax.core.dtypes import Array
from onnx2jax.model import Model, Params
from onnx2jax.runtime.program import check_names

_RESERVED = ("_", "min", "max", "mod", "floordiv")  # in JAX's symbolic shapes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", type=Path, required=True, help="the file to write (required)")
    add("--format", choices=("jax", "stablehlo"), help="default: stablehlo for a .mlir file, or else jax")
    platforms = ("cpu", "cuda", "rocm", "tpu")
    add("--platform", action="append", choices=platforms, help="repeatable (default: that of the device)")
    add("--weights", metavar="FILE", type=Path, help="put the params in this .npz file, and take them first")


def execute(args: argparse.Namespace) -> Report:
    form = args.format or ("stablehlo" if args.output.suffix == ".mlir" else "jax")
    if form == "jax" and importlib.util.find_spec("flatbuffers") is None:
        raise Error("JAX serializes with flatbuffers: pip install flatbuffers, or pass --format stablehlo")
    model = arguments.load_model(args)
    check_destinations([args.output, args.weights], args.model)
    sizes = _symbolic_sizes(model, arguments.assignments(args.dim))
    with console.progress("exporting"), arguments.advising("Set sizes with --dim NAME=SIZE"):
        exported = _export(model, sizes, args)
        content = exported.serialize() if form == "jax" else exported.mlir_module().encode()
    if args.weights:
        write_arrays(args.weights, _stored(model))
    args.output.write_bytes(content)
    inputs = exported.in_avals[len(model.params) if args.weights else 0 :]
    types = {"inputs": [str(x) for x in inputs], "outputs": [str(y) for y in exported.out_avals]}
    data = {"file": str(args.output), "format": form, "bytes": len(content), "platforms": exported.platforms}
    lines = [f"wrote {args.output}: {form} for {', '.join(exported.platforms)}, {len(content):,} bytes"]
    lines += [f"wrote {args.weights}: the first argument, as a dict"] if args.weights else []
    return Report(
        data | types, [*lines, f"({', '.join(types['inputs'])}) -> ({', '.join(types['outputs'])})"]
    )


def _symbolic_sizes(model: Model, stated: Mapping[str, str]) -> dict[str, int]:
    """JAX's size for each free axis. Names that JAX cannot parse are replaced."""
    free = list(dict.fromkeys(symbol for _, _, symbol in samples.free_axes(model.inputs)))
    check_names("the inputs have no free axis", stated, free)
    are_usable = all(x.isascii() and x.isidentifier() and x not in _RESERVED for x in free if x not in stated)
    texts = [stated.get(x, x if are_usable else f"size{i}") for i, x in enumerate(free)]
    try:
        sizes = cast(Sequence[int], jax.export.symbolic_shape(", ".join(texts)))  # they stand in for ints
        return dict(zip(free, sizes, strict=True))
    except ValueError as error:
        raise InputError(f"--dim takes a size or an expression such as 32*h: {error}") from None


def _stored(model: Model) -> dict[str, Array]:
    return {name: portable(np.asarray(weight)) for name, weight in model.params.items()}


def _export(model: Model, sizes: Mapping[str, int], args: argparse.Namespace) -> jax.export.Exported:
    """The weights are traced, so the file holds each once, whichever forms the platforms want them in."""

    def onnx_model(*inputs: jax.Array) -> object:
        return jax.jit(Model.__call__)(model, *inputs)

    def with_params(stored: Params, *inputs: jax.Array) -> object:
        params = {name: stored[key_of(name)].astype(x.dtype) for name, x in model.params.items()}
        return jax.jit(Model.__call__)(model.with_params(params), *inputs)

    inputs = tracing.abstract_inputs(model.inputs, sizes).values()
    if not args.weights:
        return jax.export.export(jax.jit(onnx_model), platforms=args.platform)(*inputs)
    stored = {key_of(name): weight for name, weight in _stored(model).items()}
    return jax.export.export(jax.jit(with_params), platforms=args.platform)(stored, *inputs)
