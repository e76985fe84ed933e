"""What must hold for any list of cases."""

import jax
import numpy as np

import onnx2jax
from tests.differential.case import feeds, needs_x64, packed
from tests.differential.packs import assert_same
from tests.models import assert_spec_fits


def _results(cases, **options):
    return list(onnx2jax.load(packed(cases), **options).run(feeds(cases)).values())


def matches_the_oracle(cases):
    """And the symbolic shapes evaluate to the real ones."""
    model = onnx2jax.load(packed(cases))
    results = list(model.run(feeds(cases)).values())
    assert_same(results, [y for case in cases for y in case.expected])
    assert_spec_fits(model, feeds(cases), results)


def rewrites_change_nothing(cases):
    assert_same(_results(cases), _results(cases, optimize=False))


def folding_equals_running(cases):
    """With every operand a constant NumPy does the work, and with every operand an input XLA does."""
    model = packed(cases, constants_as_inputs=True)
    operands = feeds(cases) | {k: x for case in cases for k, x in case.constants.items() if not needs_x64(x)}
    folded = onnx2jax.load(model, constants=operands).run({})
    assert_same(folded.values(), onnx2jax.load(model).run(operands).values())


def x64_changes_nothing(cases):
    with jax.enable_x64(True):
        wide = [np.asarray(y) for y in _results(cases)]
        assert_same(wide, [y for case in cases for y in case.expected])
    with jax.enable_x64(False):
        assert_same(_results(cases), wide)


def vmap_equals_a_loop(cases):
    """The second example has each input's elements in reverse, so that indices stay in range."""
    deciding = {name for case in cases for name in case.deciding}
    model = onnx2jax.load(packed(cases), constants={k: x for k, x in feeds(cases).items() if k in deciding})
    first = {name: x for name, x in feeds(cases).items() if name not in deciding}
    second = {name: np.flip(x) if x.dtype.kind == "f" else x for name, x in first.items()}
    stacked = {name: np.stack([first[name], second[name]]) for name in first}
    mapped = jax.jit(jax.vmap(lambda inputs: list(model.run(inputs).values()), axis_size=2))(stacked)
    for i, example in enumerate((first, second)):
        assert_same([np.asarray(y)[i] for y in mapped], model.run(example).values())


EQUIVALENCES = (rewrites_change_nothing, folding_equals_running, x64_changes_nothing, vmap_equals_a_loop)
