"""The ways to run a list of cases. Each must give the oracle's answers, so each costs one compilation."""

from copy import copy

import jax
import numpy as np

import onnx2jax
from tests.differential.case import Excluded, feeds, needs_x64, packed
from tests.differential.oracle import assert_same, consult
from tests.models import assert_spec_fits
from tests.targets import pretending


def directly(cases, **options):
    """The symbolic shapes must also evaluate to the real ones."""
    model = onnx2jax.load(packed(cases), **options)
    results = list(model.run(feeds(cases)).values())
    assert_same(results, cases)
    assert_spec_fits(model, feeds(cases), results)


def without_rewrites(cases):
    directly(cases, optimize=False)


def as_on_a_gpu(cases):
    with pretending("gpu"):
        directly(cases)


def as_on_a_tpu(cases):
    with pretending("tpu"):
        directly(cases)


def with_x64(cases):
    with jax.enable_x64(True):
        directly(cases)


def _operands(cases):
    return feeds(cases) | {k: x for case in cases for k, x in case.constants.items() if not needs_x64(x)}


def all_constant(cases):
    """NumPy does the work, as the graph is built."""
    model = onnx2jax.load(packed(cases, constants_as_inputs=True), constants=_operands(cases))
    assert_same(model.run({}).values(), cases)


def none_constant(cases):
    """XLA does all the work."""
    model = onnx2jax.load(packed(cases, constants_as_inputs=True))
    assert_same(model.run(_operands(cases)).values(), cases)


def under_vmap(cases):
    deciding = {name for case in cases for name in case.deciding}
    model = onnx2jax.load(packed(cases), constants={k: x for k, x in feeds(cases).items() if k in deciding})
    examples = cases, list(map(_reversed, cases))
    first, second = map(feeds, examples)
    stacked = {name: np.stack([first[name], second[name]]) for name in first if name not in deciding}
    mapped = jax.jit(jax.vmap(lambda inputs: list(model.run(inputs).values()), axis_size=2))(stacked)
    for i, example in enumerate(examples):
        assert_same([np.asarray(y)[i] for y in mapped], example)


def _reversed(case):
    """With the elements of its float inputs in reverse. The others stay, so that indices are in range."""
    other = copy(case)
    other.inputs = {
        name: np.array(np.flip(x)) if x.dtype.kind == "f" and name not in case.deciding else x
        for name, x in case.inputs.items()
    }
    try:
        consult(other)
    except Excluded:
        return case
    return other


OTHER_WAYS = (without_rewrites, as_on_a_gpu, as_on_a_tpu, with_x64, all_constant, none_constant, under_vmap)
