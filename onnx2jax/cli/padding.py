"""A model on bounded sizes, for `inspect` and `export`."""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp

from onnx2jax import core
from onnx2jax.cli import samples
from onnx2jax.core import Dim, InputError, TensorType, UnsupportedError
from onnx2jax.model import Model
from onnx2jax.padding import Bounds
from onnx2jax.runtime.bounded.padded import Padded
from onnx2jax.runtime.bounded.program import expand_bounded
from onnx2jax.runtime.bounded.staged import StagedModel
from onnx2jax.runtime.inputs import Form
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.specs import TensorSpec


def unbounded_sizes(program: Program, sizes: Mapping[str, int]) -> list[str]:
    """The sizes that depend on data and need an entry in `bounds=`, with every free axis padded.

    It raises if the model cannot be padded.
    """
    typical = {name: max(size, 2) for name, size in sizes.items()}
    model = expand_bounded(program, tuple((x.name, _form(x)) for x in program.signature[0]), typical)
    StagedModel(model, typical).check(typical)
    given, definitions = dict(typical), model.guarded.definitions
    for name in (name for name, definition in definitions.items() if definition.fits is not None):
        try:
            Bounds(given, definitions).of(name)
        except core.DynamicShapeError:
            given[name] = samples.DEFAULT_SIZE
    return [name for name in given if name not in typical]


def _form(spec: TensorSpec) -> Form:
    if spec.kind == "optional":
        return None
    if spec.kind != "tensor" or spec.shape is None or spec.dtype is None:
        raise UnsupportedError(f"input {spec} is not a tensor of a known rank")
    return TensorType(
        spec.dtype, tuple(core.symbol(str(n), low=2) if isinstance(n, Dim) else n for n in spec.shape)
    )


def bounded_axes(
    specs: Sequence[TensorSpec], sizes: Mapping[str, int], bounds: Mapping[str, int]
) -> list[str]:
    """The inputs' symbols that have bounds, in the order in which they appear. All others must be fixed."""
    free = list(dict.fromkeys(symbol for _, _, symbol in samples.free_axes(specs)))
    for name in free:
        if name not in bounds and jax.export.is_symbolic_dim(sizes[name]):
            raise InputError(f'with --bound no axis can stay symbolic: give "{name}" a --dim or a --bound')
        if name in bounds and not jax.export.is_symbolic_dim(sizes[name]):
            raise InputError(f'"{name}" has both a --dim and a --bound')
    return [name for name in free if name in bounds]


def with_plain_arrays(specs: Sequence[TensorSpec], axes: Sequence[str]) -> Callable[..., object]:
    """`Model.padded` with no Padded in its signature, so that an artifact needs only JAX.

    It takes the model, the inputs and the real size of each of `axes`. It gives the outputs, the real shape
    of each, and whether they are valid.
    """

    def call(model: Model, *arrays: jax.Array, rng_key: jax.Array | None) -> object:
        real = dict(zip(axes, arrays[len(specs) :], strict=True))

        def padded(spec: TensorSpec, x: jax.Array | None) -> Padded | None:
            names = {i: str(n) for i, n in enumerate(spec.shape or ()) if isinstance(n, Dim)}
            return None if x is None else Padded(x, {i: real[n] for i, n in names.items() if n in real})

        results = model.padded(*map(padded, specs, arrays), rng_key=rng_key)
        outputs = jax.tree.leaves(results, is_leaf=lambda y: isinstance(y, Padded))
        shapes = [
            jnp.array([y.sizes.get(i, n) for i, n in enumerate(y.data.shape)], jnp.int32) for y in outputs
        ]
        return (*(y.data for y in outputs), *shapes, outputs[0].valid)

    return call
