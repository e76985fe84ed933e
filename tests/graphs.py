"""Models with subgraphs, written out in ONNX's text form, and ways to look at how they run."""

import jax
import numpy as np
import onnx.parser

import onnx2jax
from tests.models import assert_close, assert_spec_fits, session


def parse(text, opset=21):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "local" : 1]> {text}')


def load(text, opset=21, **options):
    return onnx2jax.load(parse(text, opset), **options)


def assert_same(got, want):
    """Through lists, tuples and None."""
    if isinstance(want, list | tuple):
        for a, b in zip(got, want, strict=True):
            assert_same(a, b)
    elif want is None:
        assert got is None
    else:
        assert_close(got, want)


def agree(text, *calls, jit=True, opset=21):
    """Compare one loaded model with ONNX Runtime on each tuple of inputs, directly and under jit."""
    model, expected = load(text, opset), session(parse(text, opset))
    run = jax.jit(model.run)
    for call in calls:
        arrays = [x if x is None or isinstance(x, list) else np.asarray(x) for x in call]
        inputs = dict(zip((spec.name for spec in model.inputs), arrays, strict=True))
        want = expected.run(None, inputs)
        got = list(model.run(inputs).values())
        assert_same(got, want)
        assert_spec_fits(model, inputs, got)
        if jit:
            results = run(inputs)
            assert_same([results[spec.name] for spec in model.outputs], want)
    return model


def program(function, *args):
    """The text of the traced program."""
    return str(jax.make_jaxpr(function)(*args))


def stages(model):
    """How many different programs the model has been given so far."""
    return len(model._program.store.graphs)
