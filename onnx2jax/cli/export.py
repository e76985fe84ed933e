"""Write a model as a jax.export artifact or as StableHLO.

examples:
  onnx2jax export model.onnx -o model.jax --platform cpu --platform cuda
  onnx2jax export model.onnx -o model.mlir --dim batch=1 --weights weights.npz

An axis that --dim does not fix stays symbolic. The hardware need not be present. To run it:
  jax.export.deserialize(bytearray(Path("model.jax").read_bytes())).call(*inputs)
"""

import argparse
import importlib.util
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np

from onnx2jax.cli import arguments, console, samples, tracing
from onnx2jax.cli.console import Report
from onnx2jax.cli.tensor_files import key_of, portable, write_arrays
from onnx2jax.core import Error
from onnx2jax.core.dtypes import Array
from onnx2jax.model import Model, Params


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
    sizes = _with_symbols(model, samples.known_sizes(model.inputs, arguments.parse_dims(args.dim), {}))
    with console.progress("exporting"):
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


def _with_symbols(model: Model, known: Mapping[str, int]) -> dict[str, int]:
    """JAX's symbols for the sizes that are not `known`. A name that JAX cannot parse is replaced."""
    free = list(dict.fromkeys(x for _, _, x in samples.free_axes(model.inputs) if x not in known))
    reserved = ("_", "min", "max", "mod", "floordiv")
    are_usable = all(x.isascii() and x.isidentifier() and x not in reserved for x in free)
    names = free if are_usable else [f"size{i}" for i in range(len(free))]
    return {**known, **dict(zip(free, jax.export.symbolic_shape(", ".join(names)), strict=True))}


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
