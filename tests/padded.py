"""Ways to run a model on bounded sizes."""

import numpy as np

import onnx2jax
from onnx2jax import core
from onnx2jax.runtime.bounded.program import expand_bounded
from onnx2jax.runtime.bounded.staged import StagedModel
from onnx2jax.runtime.keys import Slots
from tests.models import assert_close, onnxruntime


def junk(shape, dtype):
    """What would show if it leaked from the padding."""
    dtype = np.dtype(dtype)
    return np.full(shape, 1 if dtype.kind == "b" else 77 if dtype.kind in "iu" else np.nan).astype(dtype)


def poisoned(x, bounds):
    """`x` as a Padded, with junk up to `{axis: bound}`."""
    x = np.asarray(x)
    data = junk([bounds.get(axis, n) for axis, n in enumerate(x.shape)], x.dtype)
    data[tuple(map(slice, x.shape))] = x
    return onnx2jax.Padded(data, {axis: x.shape[axis] for axis in bounds})


def free_axes(spec):
    return [axis for axis, size in enumerate(spec.shape or ()) if not isinstance(size, int)]


def cropped(y):
    """The real part of a result, whose padding must be zero."""
    assert y.valid
    assert not np.asarray(y.data).astype(np.complex64)[~np.broadcast_to(y.mask, y.data.shape)].any()
    return y.crop()


def in_buckets(model, inputs, rng_key=None):
    """A direct call in buckets, with a symbol for each free axis. If that gives None, also why."""
    program, sizes = model._program, {}
    arguments, free = program.checked(inputs), {spec.name: free_axes(spec) for spec in model.inputs}

    def size(name, axis, n):
        if axis not in free.get(name, ()) or n < 2:
            return n
        sizes[symbol := f"{name}_dim{axis}"] = n
        return core.symbol(symbol, low=2)

    forms = tuple(
        (name, core.TensorType(x.dtype, tuple(size(name, i, n) for i, n in enumerate(x.shape))))
        if isinstance(x, core.TensorType)
        else (name, x)
        for name, x in arguments.forms.items()
    )
    try:
        staged = StagedModel(expand_bounded(program, forms, dict(sizes)), dict(sizes))
        slots = Slots(arguments.arrays, rng_key)
        return staged.run(program, model._weights, slots, sizes) if staged.serves(sizes) else None, None
    except onnx2jax.Error as error:
        return None, str(error)


def check_padded(model, inputs, bounds, tolerance=1e-5):
    """`Model.padded`, with junk up to `{input: {axis: bound}}`, gives ONNX Runtime's results."""
    padded = {name: poisoned(x, bounds[name]) if name in bounds else x for name, x in inputs.items()}
    results = onnx2jax.load(model).padded(**padded)
    results = [results] if isinstance(results, onnx2jax.Padded) else results
    for got, want in zip(results, onnxruntime(model, inputs), strict=True):
        assert_close(cropped(got), want, tolerance)
