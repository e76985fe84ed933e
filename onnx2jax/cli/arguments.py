"""The arguments that commands share, and the model and inputs that they describe."""

import argparse
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import jax
import numpy as np

from onnx2jax.cli import console, samples
from onnx2jax.cli.tensor_files import read_inputs
from onnx2jax.core import InputError, ShapeError, dtypes
from onnx2jax.loading import load
from onnx2jax.model import Model
from onnx2jax.runtime.implied_sizes import implied_sizes
from onnx2jax.runtime.inputs import converted
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.specs import TensorSpec


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", type=lambda x: Path(os.path.expanduser(x)), help="an ONNX file"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add = parser.add_argument_group("the model").add_argument
    add(
        "--dim",
        metavar="NAME=SIZE",
        type=_assignment,
        action="append",
        default=[],
        help="a free axis's size; repeatable",
    )
    add("--tensor", metavar="NAME", action="append", help="a tensor in place of the outputs; repeatable")
    add("--no-optimize", dest="optimize", action="store_false", help="turn off all rewrites")
    add("--no-kernels", dest="kernels", action="store_false", help="leave all the work to XLA")
    add(
        "--no-buckets",
        dest="buckets",
        action="store_false",
        help="compile each size exactly, with no padding",
    )
    add(
        "--tune",
        action="store_true",
        help="choose forms by timing them on this CPU, as the tune command does",
    )
    add("--precision", choices=("highest", "high", "default"), default="highest", help="of float32 products")
    add("--dtype", choices=("float16", "bfloat16", "float32", "float64"), help="the float type to compute in")
    add("--x64", action="store_true", help="keep 64-bit outputs, which are otherwise narrowed")
    add("--device", help="cpu, gpu or tpu, with :N for one of several (default: JAX's)")


def add_inputs(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("its inputs, which are generated unless given").add_argument
    add(
        "-i",
        "--input",
        metavar="[NAME=]PATH",
        action="append",
        default=[],
        help="a .npy, .pb or .npz file, or an ONNX test_data_set folder; repeatable",
    )
    add("--seed", type=count, default=0, help="for generated inputs (default: 0)")


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def amount(text: str) -> float:
    if not 0 <= float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number of 0 or more")
    return float(text)


def _assignment(text: str) -> str:
    try:
        assignments([text])
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error).removeprefix("--dim ")) from None
    return text


def find_device(name: str | None) -> jax.Device:
    platform, _, index = (name or "").partition(":")
    try:
        devices = jax.devices(platform or None)
    except RuntimeError:
        devices = []
    if not (index or "0").isdecimal() or int(index or 0) >= len(devices):
        raise InputError(f'there is no device "{name}". JAX has: {", ".join(map(str, jax.devices()))}')
    return devices[int(index or 0)]


def load_model(
    args: argparse.Namespace, outputs: Sequence[str] | None = None, bounds: Mapping[str, int] | None = None
) -> Model:
    with console.progress(f"loading {args.model}"):
        return load(
            args.model,
            outputs=outputs or args.tensor,
            precision=args.precision,
            dtype=args.dtype,
            optimize=args.optimize,
            kernels=args.kernels,
            buckets=args.buckets,
            bounds=bounds,
            tune=args.tune,
        )


def assignments(dims: Sequence[str]) -> dict[str, str]:
    """The text of each size by its name, from the NAME=SIZE values of `--dim`."""
    parts = [text.rpartition("=") for text in dims]
    for text, (name, _, size) in zip(dims, parts, strict=True):
        if not name or not size:
            raise InputError(f'--dim takes NAME=SIZE, such as batch=4, not "{text}"')
    return {name: size for name, _, size in parts}


def ranges(dims: Sequence[str]) -> dict[str, range]:
    """The sizes to sweep by their names, from the NAME=LOW:HIGH[:STEP] values of `--dim`, HIGH included."""
    return {name: _range(name, text) for name, text in assignments(dims).items() if ":" in text}


def _range(name: str, text: str) -> range:
    if match := re.fullmatch(r"(\d{1,15}):(\d{1,15})(?::(\d{1,15}))?", text):
        low, high, step = map(int, match.groups("1"))
        if low <= high and step > 0:
            return range(low, high + 1, step)
    raise InputError(
        f'--dim sweeps NAME=LOW:HIGH[:STEP], with LOW at most HIGH and STEP at least 1, not "{name}={text}"'
    )


def sizes_for(program: Program, dims: Sequence[str], given: Mapping[str, object]) -> dict[str, int]:
    """A size for every free axis: from `--dim`, or the `given` inputs, or the graph, or else a default."""
    specs, stated = program.signature[0], assignments(dims)
    for name, size in stated.items():
        if not size.isdecimal():
            raise InputError(f'--dim takes NAME=SIZE with a whole number, not "{name}={size}"')
    whole = {name: int(size) for name, size in stated.items()}
    known = samples.known_sizes(specs, whole, given)
    if any(symbol not in known for _, _, symbol in samples.free_axes(specs)):
        known = implied_sizes(program) | known
    return samples.all_sizes(specs, known)


def given_inputs(specs: Sequence[TensorSpec], sources: Sequence[str]) -> dict[str, object]:
    """The inputs that the files in `sources` hold, converted to the types that the model declares."""
    inputs = read_inputs(sources, specs)
    for spec in specs:
        if isinstance(array := inputs.get(spec.name), np.ndarray) and spec.dtype is not None:
            array = array.astype(object) if array.dtype.kind in "SU" else array
            if array.dtype == dtypes.STRING and spec.dtype != dtypes.STRING:
                raise InputError(f"input {spec} cannot be strings")
            inputs[spec.name] = converted(spec.name, array, spec.dtype, None)
    return inputs


def gather_inputs(
    model: Model, sources: Sequence[str], dims: Sequence[str], seed: int = 0
) -> dict[str, object]:
    """A value for each input: read from the files in `sources`, or else generated."""
    inputs = given_inputs(model.inputs, sources)
    sizes = sizes_for(model._program, dims, inputs)
    missing = [spec for spec in model.inputs if spec.name not in inputs]
    generated = samples.generate(missing, sizes, seed)
    note_generated(missing, sizes)
    return inputs | generated


def note_generated(specs: Sequence[TensorSpec], sizes: Mapping[str, int]) -> None:
    if names := [spec.name for spec in specs if spec.kind != "optional"]:
        listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
        used = {symbol: sizes[symbol] for _, _, symbol in samples.free_axes(specs) if symbol in sizes}
        console.note(f"generated {listed}{f' with {console.pairs(used)}' if used else ''}")


def inputs_of(model: Model, args: argparse.Namespace) -> dict[str, object]:
    return gather_inputs(model, args.input, args.dim, args.seed)


@contextmanager
def advising(advice: str) -> Iterator[None]:
    """Appends `advice`, such as which option to change, to a ShapeError that is raised inside."""
    try:
        yield
    except ShapeError as error:
        raise ShapeError(f"{error}. {advice}") from None


def doubting_inputs(args: argparse.Namespace) -> AbstractContextManager[None]:
    """Adds to a ShapeError that the generated inputs may be to blame, unless the user gave inputs.

    A signature does not tell all that a model needs of its inputs, so its first call may fail.
    """
    advice = "The generated inputs may not suit this model: choose sizes with --dim, or give inputs with -i"
    return nullcontext() if args.input else advising(advice)
