"""Write a model as JAX source, as a jax.export artifact, or as StableHLO.

examples:
  onnx2jax export model.onnx -o net.py
  onnx2jax export model.onnx -o model.jax --platform cpu --platform cuda
  onnx2jax export model.onnx -o model.mlir --dim batch=1 --weights weights.npz
  onnx2jax export model.onnx -o model.jax --dim 'height=32*h' --dim 'width=32*w'
  onnx2jax export model.onnx -o model.jax --constraint 'seq <= 512'
  onnx2jax export model.onnx -o model.jax --dim batch=1 --bound seq=512

An axis that --dim does not fix stays symbolic. The hardware need not be present. To run an artifact:
  jax.export.deserialize(bytearray(Path("model.jax").read_bytes())).call(*inputs)
A model that draws random numbers takes a key last, such as jax.random.PRNGKey(0).
"""

import argparse
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import jax
import numpy as np

from onnx2jax.cli import arguments, console, padding, tracing
from onnx2jax.cli.console import Report
from onnx2jax.cli.overwriting import check_destinations
from onnx2jax.cli.symbolic_sizes import symbolic_sizes
from onnx2jax.cli.tensor_files import key_of, portable, write_arrays
from onnx2jax.core import Error, ShapeError
from onnx2jax.core.dtypes import Array
from onnx2jax.model import Model, Params
from onnx2jax.runtime.implied_sizes import implied_sizes
from onnx2jax.source.writing import save_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", metavar="FILE", type=Path, required=True, help="the file to write (required)")
    add(
        "--format",
        choices=("jax", "stablehlo", "source"),
        help="default: by the suffix .mlir or .py, or else jax",
    )
    platforms = ("cpu", "cuda", "rocm", "tpu")
    add("--platform", action="append", choices=platforms, help="repeatable (default: that of the device)")
    add("--weights", metavar="FILE", type=Path, help="put the params in this .npz file, and take them first")
    add(
        "--constraint",
        metavar="TEXT",
        action="append",
        default=[],
        help="what holds of symbolic sizes, such as 'seq <= 512'; repeatable",
    )
    add(
        "--bound",
        metavar="NAME=SIZE",
        type=_bound,
        action="append",
        default=[],
        help="export a padded program, in which this size has a bound; repeatable",
    )
    add("--padded", action="store_true", help="export a padded program even if no size needs a --bound")


def _bound(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f'it takes NAME=SIZE, such as seq=512, not "{text}"')
    return name, int(size)


def execute(args: argparse.Namespace) -> Report:
    form = args.format or {".mlir": "stablehlo", ".py": "source"}.get(args.output.suffix, "jax")
    if form == "source":
        return _source(args)
    if form == "jax" and importlib.util.find_spec("flatbuffers") is None:
        raise Error("JAX serializes with flatbuffers: pip install flatbuffers, or pass --format stablehlo")
    model = arguments.load_model(args, bounds=dict(args.bound))
    check_destinations([args.output, args.weights], args.model)
    implied = {
        name: str(n) for name, n in implied_sizes(model._program).items() if name not in dict(args.bound)
    }
    sizes = symbolic_sizes(model.inputs, implied | arguments.assignments(args.dim), args.constraint)
    advice = "Set sizes with --dim NAME=SIZE, and constraints with --constraint"
    with console.progress("exporting"), arguments.advising(advice), _explaining_jax(sizes):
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


def _source(args: argparse.Namespace) -> Report:
    if args.platform or args.weights or args.constraint or args.bound or args.padded:
        raise Error("source takes no --platform, --weights, --constraint, --bound or --padded")
    model, weights = arguments.load_model(args), args.output.with_suffix(".npz")
    check_destinations([args.output, weights], args.model)
    sizes = arguments.sizes_for(model._program, args.dim, {})
    with console.progress("writing"):
        fixed = {name: sizes[name] for name in arguments.assignments(args.dim)}
        save_source(model._program, model._weights.arrays, args.output, fixed)
    lines = len(args.output.read_bytes().splitlines())
    data = {"file": str(args.output), "format": "source", "lines": lines, "weights": str(weights)}
    return Report(data, [f"wrote {args.output}, of {lines:,} lines, and {weights}"])


@contextmanager
def _explaining_jax(sizes: Mapping[str, int]) -> Iterator[None]:
    """Turns JAX's refusal of a symbolic size into a ShapeError. It may come as late as lowering."""
    try:
        yield
    except (
        jax.errors.InconclusiveDimensionOperation,
        NotImplementedError,
        RecursionError,
        ValueError,
    ) as error:
        if not any(map(jax.export.is_symbolic_dim, sizes.values())):
            raise
        reason = str(error).partition("\n")[0].rstrip(".")
        raise ShapeError(f"JAX cannot export this with symbolic sizes ({reason})") from None


def _stored(model: Model) -> dict[str, Array]:
    return {name: portable(np.asarray(weight)) for name, weight in model.params.items()}


def _export(model: Model, sizes: Mapping[str, int], args: argparse.Namespace) -> jax.export.Exported:
    """Exports the model with traced weights, so the file holds each once, whatever its platforms."""

    call: Callable[..., object] = Model.__call__
    axes: list[str] = []
    if args.bound or args.padded:
        axes = padding.bounded_axes(model.inputs, sizes, dict(args.bound))
        call, sizes = padding.with_plain_arrays(model.inputs, axes), {**sizes, **dict(args.bound)}

    inputs = [
        *tracing.abstract_inputs(model.inputs, sizes).values(),
        *[jax.ShapeDtypeStruct((), np.int32)] * len(axes),
    ]

    def run(model: Model, arrays: Sequence[jax.Array]) -> object:
        *given, key = arrays if len(arrays) > len(inputs) else (*arrays, None)
        return jax.jit(call)(model, *given, rng_key=key)

    def onnx_model(*arrays: jax.Array) -> object:
        return run(model, arrays)

    def with_params(stored: Params, *arrays: jax.Array) -> object:
        params = {name: stored[key_of(name)].astype(x.dtype) for name, x in model.params.items()}
        return run(model.with_params(params), arrays)

    export = jax.export.export(jax.jit(with_params if args.weights else onnx_model), platforms=args.platform)
    first = [{key_of(name): weight for name, weight in _stored(model).items()}] if args.weights else []
    return tracing.with_key_if_needed(partial(export, *first, *inputs))
