"""The regions in which a plausible answer is easily wrong: 64-bit values with x64 off, and bad indices."""

import jax
import numpy as np
import pytest

import onnx2jax
from onnx2jax.runtime.faults import shows_marks
from tests.differential import indexing, properties
from tests.differential.case import exclude, feeds, int64, packed
from tests.differential.oracle import assert_same
from tests.differential.packs import OPSETS, draw_pack, verify
from tests.models import onnxruntime

RECENT = [n for n in OPSETS if n >= 13]
_EDGES = (1, 1000003, 2**31 - 1, 2**31, 2**32, 2**40)

pytestmark = pytest.mark.filterwarnings("ignore:the model is float64")


def _integers(c, shape):
    """An operand near a 32-bit limit. Only a constant may be beyond it, as a trace would narrow an input."""
    constant = c.chance(0.4)
    x = c.values(shape, "int64") + c.pick(1, -1) * c.pick(*_EDGES) * c.values(shape, bool)
    return c.operand(int64(x if constant else np.clip(x, -(2**31), 2**31 - 1)), constant)


def _divisor(c):
    return c.operand(int64(c.pick(7, -7, 1000, 2**31 + 11)), True)


def wide_integers(c):
    """Arithmetic that leaves 32 bits and stays within 53, since ONNX Runtime may reduce in doubles."""
    shape = c.shape(1, 2, empty=0)
    y = c.node("Mul", _integers(c, shape), c.operand(int64(c.pick(1, -1, 3)), True))
    for _ in range(c.between(1, 3)):
        name = c.pick("Add", "Sub", "Max", "Min", "Div", "Mod", "Neg", "Abs", "CumSum", "Where", "ReduceSum")
        if name in ("Div", "Mod"):
            y = c.node(name, y, _divisor(c))
        elif name == "Where":
            y = c.node(name, c.node("Less", y, _integers(c, shape)), y, _integers(c, shape))
        elif name in ("CumSum", "ReduceSum"):
            y = c.node(name, y, c.operand(int64(0 if name == "CumSum" else [0]), True))
        else:
            y = c.node(name, y, None if name in ("Neg", "Abs") else _integers(c, shape))
    ending = c.pick("Mod", "Gather", "Less", "ArgMax", "Cast")
    if ending in ("Mod", "Gather"):
        y = c.node("Mod", y, c.operand(int64(11), True))
    if ending == "Gather":
        c.node(ending, c.values([11]), y)
    elif ending == "Less":
        c.node(ending, y, _integers(c, shape))
    elif ending != "Mod":
        c.node(ending, y, to=c.pick(1, 6, 9), axis=0)


def cancelling_doubles(c):
    """A float32 model that computes in float64, where float32 would lose every digit."""
    x = c.node("Cast", c.values(c.shape(1, 2, empty=0)), to=11)
    large = c.operand(np.float64(c.pick(1e4, 3e4) + 0.1), True)
    y = c.node("Add", x, large)
    name = c.pick("variance", "square", "exp", "product")
    if name == "variance":
        mean = c.node("ReduceMean", y)
        y = c.node("Sub", c.node("ReduceMean", c.node("Mul", y, y)), c.node("Mul", mean, mean))
    elif name == "square":
        y = c.node("Sub", c.node("Sqrt", c.node("Mul", y, y)), large)
    elif name == "exp":
        y = c.node("Sub", c.node("Exp", c.node("Log", y)), large)
    else:
        y = c.node("Sub", c.node("Div", c.node("Mul", y, large), large), large)
    c.node("Cast", y, to=1)


WAYS = (
    properties.directly,
    properties.without_rewrites,
    properties.as_on_a_gpu,
    properties.all_constant,
    properties.under_vmap,
    properties.padded,
    properties.bucketed,
)


@pytest.mark.parametrize("check", WAYS)
def test_64_bit_values_match_the_oracle_with_x64_off(check, tally, seed):
    verify(check, [wide_integers, wide_integers, cancelling_doubles], seed, tally, 12, RECENT)


def _integer_division(c):
    shape, name = c.shape(1, 2, empty=0), c.pick("Div", "Mod")
    dtype = c.dtype(name, ("int8", "uint8", "int32", "int64", "uint64"))
    c.node(name, c.values(shape, dtype), np.abs(c.values(c.stretchable(shape), dtype)) + dtype.type(1))


def indexed(c):
    """A valid node whose second operand is an input of integers."""
    lookups = (indexing.gather, indexing.gather_elements, indexing.gather_nd, indexing.reverse_sequence)
    c.pick(*lookups, indexing.scatter_elements, indexing.scatter_nd, _integer_division)(c)
    name = c.nodes[-1].input[1]
    exclude(name not in c.inputs or not c.inputs[name].size, "it has no index at run time")
    exclude(any(not x.size for x in (c.inputs | c.constants).values()), "it is empty")


def _spoiled(case):
    """The case's inputs, with one index or divisor moved to the edge of its range or beyond."""
    node = case.nodes[-1]
    wrong = np.array(case.inputs[node.input[1]])
    sizes = (case.inputs | case.constants)[node.input[0]].shape
    edge = case.pick(*sizes, 2**31 - 2) + case.between(0, 1)
    wrong.flat[case.between(0, wrong.size - 1)] = (
        0 if node.op_type in ("Div", "Mod") else case.pick(edge, -edge)
    )
    return case.inputs | {node.input[1]: wrong}


def _is_marked(y):
    if y.dtype.kind == "f":
        return np.isnan(y).all()
    return (y == (np.iinfo(y.dtype).min or np.iinfo(y.dtype).max)).all()


def test_a_bad_index_raises_exactly_where_the_oracle_does(tally, seed):
    for case in draw_pack([indexed], np.random.default_rng([seed, 1]), tally, 12, RECENT):
        proto, inputs = packed([case]), _spoiled(case)
        model = onnx2jax.load(proto)
        tally["model cases compared"] += 1
        try:
            onnxruntime(proto, inputs)
        except Exception:  # its errors share no base class
            with pytest.raises(onnx2jax.InputError):
                model.run(inputs)
        else:
            model.run(inputs)  # a repeated index may have made a scatter's result undefined
            continue
        stacked = {name: np.stack([x, inputs[name]]) for name, x in feeds([case]).items()}
        mapped = jax.jit(jax.vmap(model.run))
        if not shows_marks(model.outputs[0].dtype):
            with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="InputError"):
                jax.block_until_ready(mapped(stacked))
            continue
        ((good, bad),) = map(np.asarray, mapped(stacked).values())
        assert_same([good], [case])
        assert _is_marked(bad), case
