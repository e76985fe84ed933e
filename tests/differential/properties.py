"""The ways to run a list of cases. Each must give the oracle's answers, so each costs one compilation."""

import re
from collections import defaultdict
from copy import copy

import jax
import numpy as np

import onnx2jax
from tests.differential.case import Excluded, feeds, needs_x64, packed
from tests.differential.oracle import assert_same, consult
from tests.models import assert_spec_fits
from tests.padded import cropped, free_axes, in_buckets, poisoned
from tests.source.modules import written
from tests.targets import pretending

_NARROW = {"int64": np.int32, "uint64": np.uint32}
# Why a case may have no padded form.
_UNPADDABLE = (
    "it needs a value that changes from call to call",  # such as an axis or a step that is an input
    "is needed as a number",  # the size of a kernel, or of an operand that decides a rank
    "a grouped convolution's channels cannot change",
    "depends on data. End it earlier",  # a size, which source cannot have
    "it was written for other sizes",  # an operator chose by a size, and the source asserts that choice
)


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


def _with_fixed_shapes(cases):
    """The model with constants for the inputs that decide shapes, and their names."""
    deciding = {name: x for case in cases for name, x in case.inputs.items() if name in case.deciding}
    return onnx2jax.load(packed(cases), constants=deciding), deciding


def padded(cases):
    """Each free axis has junk after it, up to a bound of its own."""
    (model, _), inputs, rng = (
        _with_fixed_shapes(cases),
        feeds(cases),
        np.random.default_rng(len(cases[0].nodes)),
    )
    room = defaultdict(lambda: int(rng.integers(0, 4)))
    given = {
        x.name: poisoned(
            inputs[x.name], {i: inputs[x.name].shape[i] + room[x.shape[i]] for i in free_axes(x)}
        )
        for x in model.inputs
    }
    try:
        results = jax.tree.leaves(model.padded(**given), is_leaf=lambda y: isinstance(y, onnx2jax.Padded))
    except onnx2jax.DynamicShapeError as error:
        return _without_unpaddable(padded, cases, str(error))
    if not results[0].valid:
        return _without_unpaddable(padded, cases, "it is not valid")
    assert_same(map(cropped, results), cases)


def bucketed(cases):
    """As a direct call runs once its sizes have changed. The inputs that decide shapes stay inputs."""
    results, obstacle = in_buckets(onnx2jax.load(packed(cases)), feeds(cases))
    if results is None:
        return _without_unpaddable(bucketed, cases, obstacle or "it is not valid")
    assert_same(results, cases)


def as_source(cases):
    """The written module runs, with free sizes. What it refuses must have no plain form."""
    model, deciding = _with_fixed_shapes(cases)
    inputs = [x for name, x in feeds(cases).items() if name not in deciding]
    try:
        net = written(model)
    except (onnx2jax.UnsupportedError, onnx2jax.DynamicShapeError) as error:
        return _without_unpaddable(as_source, cases, str(error))
    with jax.enable_x64(True):  # or else the call would narrow a double
        inputs = [jax.numpy.asarray(x, _NARROW.get(x.dtype.name)) for x in inputs]
    try:
        results = jax.tree.leaves(jax.jit(net.apply)(net.load_params(), *inputs))
    except AssertionError:
        return _without_unpaddable(as_source, cases, "it was written for other sizes")
    assert_same([y.astype(jax.dtypes.canonicalize_dtype(y.dtype)) for y in results], cases)


def _chooses_by_size(case):
    """Whether it takes another way than at its bounds, so that a padded result is rightly not valid.

    That is a Squeeze without axes that drops a free axis, or an empty Reshape whose shape is an input.
    """
    node = case.nodes[-1]
    if node.op_type == "Reshape":
        return node.input[1] in case.inputs and not case.expected[0].size
    if node.op_type != "Squeeze" or node.input[1:] or node.attribute or node.input[0] not in case.inputs:
        return False
    sizes = zip(case.declared[node.input[0]], case.inputs[node.input[0]].shape, strict=True)
    return any(isinstance(declared, str) and size == 1 for declared, size in sizes)


def _without_unpaddable(check, cases, reason):
    """Halves the pack, down to the cases that cannot be padded. Those must have a known reason."""
    if len(cases) == 1:
        is_rightly_invalid = reason == "it is not valid" and _chooses_by_size(cases[0])
        assert is_rightly_invalid or re.search("|".join(_UNPADDABLE), reason), reason
    else:
        check(cases[: len(cases) // 2])
        check(cases[len(cases) // 2 :])


def under_vmap(cases):
    model, deciding = _with_fixed_shapes(cases)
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


OTHER_WAYS = (
    without_rewrites,
    as_on_a_gpu,
    as_on_a_tpu,
    with_x64,
    all_constant,
    none_constant,
    under_vmap,
    padded,
    bucketed,
    as_source,
)
