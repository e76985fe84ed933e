"""Every operator's derivative, in both modes, against central differences in float64."""

import re
from functools import partial

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.ops.registry import all_operators
from tests.models import build, f32, normal
from tests.transformations.derivative_cases import GRAPHS, GROUPS, ROWS, WINDOWS, WITHOUT_DERIVATIVE

STEP = 1e-6
quick_jit = partial(jax.jit, compiler_options={"xla_backend_optimization_level": 0})


def problem(body, variables, constants=None, outputs="y", opset=29, **options):
    proto = build(body, jax.tree.map(f32, variables), constants, outputs=outputs, opset=opset, symbolic=False)
    for domain in ("ai.onnx.preview", "ai.onnx.preview.training"):
        proto.opset_import.add(domain=domain, version=1)
    return body, onnx2jax.load(proto, dtype=np.float64, **options), variables


def problem_of(case, **options):
    values = {f"x{i}": np.asarray(x) for i, x in enumerate(case.inputs) if x is not None}
    variables = {name: x for name, x in values.items() if x.dtype == np.float64}
    constants = {name: x for name, x in values.items() if name not in variables}
    inputs = ", ".join('""' if x is None else f"x{i}" for i, x in enumerate(case.inputs))
    outputs = [f"y{i}" for i in range(case.outputs)]
    body = f"{', '.join(outputs)} = {case.node}({inputs})"
    return problem(body, variables, constants, " ".join(outputs), case.opset, **options)


def check_derivatives(problems):
    """All problems are one program, since compiling is what takes the time."""
    bodies, models, points = zip(*problems, strict=True)
    rng = np.random.default_rng(0)

    def function(points):
        results = (m.run(x, rng_key=jax.random.key(0)) for m, x in zip(models, points, strict=True))
        return [[y for y in ys.values() if y.dtype.kind == "f"] for ys in results]

    def random_like(tree):
        return jax.tree.map(lambda x: rng.standard_normal(x.shape), tree)

    def inner(a, b):
        return sum(map(np.vdot, jax.tree.leaves(a), jax.tree.leaves(b)))

    @quick_jit
    def derivatives(points, directions, weights):
        results, pull_back = jax.vjp(function, points)
        return results, jax.jvp(function, (points,), (directions,))[1], pull_back(weights)[0]

    directions, weights = random_like(points), random_like(jax.eval_shape(function, points))

    def at(step):
        moved = jax.tree.map(lambda x, d: np.asarray(x + step * d), points, directions)
        return jax.tree.map(np.asarray, derivatives(moved, directions, weights))

    _, forward, reverse = at(0)
    slopes = jax.tree.map(lambda up, down: (up - down) / (2 * STEP), at(STEP)[0], at(-STEP)[0])
    for i, body in enumerate(bodies):
        assert any(slope.any() for slope in slopes[i]), body
        for got, want in zip(forward[i], slopes[i], strict=True):
            np.testing.assert_allclose(got, want, 1e-6, 1e-7, equal_nan=False, err_msg=body)
        got, want = inner(reverse[i], directions[i]), inner(weights[i], slopes[i])
        np.testing.assert_allclose(got, want, 1e-6, 1e-7, equal_nan=False, err_msg=body)


@pytest.mark.parametrize("group", GROUPS)
def test_operators(group):
    with jax.enable_x64(True):
        check_derivatives(map(problem_of, GROUPS[group]))


def test_windows_without_rewrites():
    with jax.enable_x64(True):
        check_derivatives(problem_of(case, optimize=False) for case in WINDOWS)


def test_containers_and_branches():
    with jax.enable_x64(True):
        check_derivatives(problem(body, {"x": normal(*ROWS, dtype=np.float64)}) for body in GRAPHS)


def test_every_operator_is_checked_or_has_no_derivative():
    checked = {case.operator for cases in GROUPS.values() for case in cases}
    checked |= {name for body in GRAPHS for name in re.findall(r"= ([\w.]+)[<(]", body)} - WITHOUT_DERIVATIVE
    registered = {f"{domain}.{name}" if domain else name for domain, name in all_operators()}
    assert checked.isdisjoint(WITHOUT_DERIVATIVE)
    assert checked | WITHOUT_DERIVATIVE == registered


def test_no_nan_leaks_from_a_branch_not_taken():
    """Nor from a point where the naive formula is 0/0."""
    saturating = "Elu Celu Selu Softplus Mish Sigmoid Tanh Gelu Softsign Softmax LogSoftmax ReduceLogSumExp"
    norms = "LpNormalization MeanVarianceNormalization ReduceL2 GlobalLpPool LpPool<kernel_shape=[1,2]>"
    nodes = [
        *(f"{name}(far)" for name in saturating.split()),
        *(f"{name}({x})" for name in norms.split() for x in ("flat", "zeros")),
        *(f"Pow(far, {exponent})" for exponent in ("two", "twos")),
        "Pow(zeros, two)",
        "Attention(flat, flat, flat, mask)",
        "Attention(flat, flat, flat, bias)",
        "Where(blind, zeros, weights)",
        "LayerNormalization(flat, twos)",
        "RMSNormalization(zeros, twos)",
        "InstanceNormalization(flat, twos, twos)",
        "GroupNormalization<num_groups=1>(flat, twos, twos)",
    ]
    flat = np.ones((1, 2, 2, 2), np.float32)
    inputs = {"far": f32([-1000, 1000]), "flat": flat, "zeros": 0 * flat}
    mask = np.array([[True, False], [False, False]])
    constants = {"two": f32(2), "twos": f32([2, 2]), "mask": mask, "bias": f32(np.where(mask, 0, -np.inf))}
    names = [f"y{i}" for i in range(len(nodes))]
    body = "scores = Add(flat, bias) weights = Softmax(scores) blind = IsNaN(weights) "
    body += " ".join(f"{name} = {node}" for name, node in zip(names, nodes, strict=True))
    proto = build(body, inputs, constants, outputs=" ".join(names), opset=24)
    model = onnx2jax.load(proto)

    def function(params, inputs):
        return model.apply(params, **inputs)

    @quick_jit
    def derivatives(*point):
        results, pull_back = jax.vjp(function, *point)
        ones = jax.tree.map(jax.numpy.ones_like, (point, results))
        return results, jax.jvp(function, point, ones[0])[1], pull_back(ones[1])

    results, forward, reverse = derivatives(model.params, inputs)
    for node, result, slope in zip(nodes, results, forward, strict=True):
        assert np.isfinite(result).all() and np.isfinite(slope).all(), node
    assert all(np.isfinite(gradient).all() for gradient in jax.tree.leaves(reverse)), reverse
