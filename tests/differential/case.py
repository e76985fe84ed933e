"""A case: a few ONNX nodes with their operands, and the random choices that make them."""

from functools import cache

import numpy as np
import onnx
from onnx import helper, numpy_helper

FLOATS = ("float16", "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
INTEGERS = (*SIGNED, "uint8", "uint16", "uint32", "uint64")
DTYPES = (*FLOATS, *INTEGERS, "bool")
_ONNX_NAMES = {"float32": "float", "float64": "double"}


class Excluded(Exception):
    """These choices make no case, for the reason given. Another is drawn."""


def exclude(condition, reason):
    if condition:
        raise Excluded(reason)


@cache
def schema(operator, opset):
    """None if the operator is not in this opset."""
    found = onnx.defs.get_schema(operator, opset) if onnx.defs.has(operator, opset) else None
    return None if found is None or found.deprecated else found


def int64(values):
    return np.array(values, np.int64)


def needs_x64(array):
    """Such a tensor can be a constant, but is refused as an input."""
    return array.dtype == np.int64 and (array != array.astype(np.int32)).any()


def onnx_type(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Case:
    """All its names begin with `prefix`, so that many cases fit into one model."""

    def __init__(self, rng, opset, prefix):
        self.rng, self.opset, self.prefix = rng, opset, prefix
        self.nodes, self.outputs = [], []
        self.inputs, self.declared, self.constants = {}, {}, {}
        self.deciding = set()  # the inputs whose values decide a shape
        self.expected = self.allowed = None  # the oracle's outputs, and the error allowed in each element
        self.factors = []  # the operands that the first output is linear in, if it is a sum of their products
        self.term_error = 0  # the relative error of each term of that sum
        self.dtypes = DTYPES  # those that operands are drawn from
        self.is_half_graph = False
        self.nan_acts_as = None  # the infinity that the oracle gets for NaN, which it may pass over
        self.may_skip_nan = (
            False  # whether a NaN whose weight is 0 may be left unread, as the oracle's is not
        )
        self.unrounded = set()  # the products whose results a float16 graph must not round

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def between(self, low, high):
        """Both ends are included."""
        return int(self.rng.integers(low, high + 1))

    def several(self, count, low, high):
        return [self.between(low, high) for _ in range(count)]

    def pick(self, *options):
        return options[self.between(0, len(options) - 1)]

    def maybe(self, value, probability=0.5):
        return value if self.chance(probability) else None

    def flag(self):
        return self.pick(None, 0, 1, 1)

    def shape(self, least_rank=0, most_rank=4, empty=0.08):
        shape = self.several(self.between(least_rank, most_rank), 1, 4)
        if shape and self.chance(empty):
            shape[self.between(0, len(shape) - 1)] = 0
        return shape

    def stretchable(self, shape):
        """A shape that broadcasts to `shape`."""
        return [1 if self.chance(0.3) else n for n in shape[self.pick(0, self.between(0, len(shape))) :]]

    def axis(self, rank):
        """Negative ones came with opset 11."""
        return self.between(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank, least=1):
        chosen = self.rng.permutation(rank)[: self.between(min(least, rank), rank)].tolist()
        return [axis - rank if self.opset >= 11 and self.chance() else axis for axis in chosen]

    def schema(self, operator):
        found = schema(operator, self.opset)
        exclude(found is None, "the operator is not in this opset")
        return found

    def dtype(self, operator, among=DTYPES, operand=0):
        """One that the operator takes, and often float32."""
        allowed = self.schema(operator).inputs[operand].types
        names = [x for x in among if x in self.dtypes and f"tensor({_ONNX_NAMES.get(x, x)})" in allowed]
        exclude(not names, "the operator takes none of these types")
        return np.dtype("float32" if "float32" in names and self.chance(0.4) else self.pick(*names))

    def values(self, shape, dtype="float32", largest=9):
        """Exact in float32, and of order 1 unless float16. Some are on a coarse grid, for ties and zeros."""
        dtype = np.dtype(dtype)
        if dtype.kind == "f":
            x = self.rng.standard_normal(shape, np.float32)
            x = np.round(x * 2) / 2 if self.chance(0.3) else x
            return np.asarray(self._activations(x) if dtype == np.float16 else x, dtype)
        low, high = {"b": (0, 1), "u": (0, largest), "i": (-largest, largest)}[dtype.kind]
        return np.asarray(self.rng.integers(low, high + 1, shape), dtype)

    def _activations(self, x):
        """Up to 1,000 as in real networks, where either a whole tensor is large or a few outliers are."""
        is_large = self.rng.random(np.shape(x)) < self.pick(0.2, 1, 1)
        return np.clip(x * np.where(is_large, self.pick(1, 10, 100, 500, 500), 1), -1000, 1000)

    def sprinkled(self, x, specials):
        """With about a third of its elements replaced."""
        replacements = self.rng.choice(np.array(specials, x.dtype), x.shape)
        return np.where(self.rng.random(x.shape) < 0.3, replacements, x)

    def spoiled(self, x, specials=(np.nan, np.nan, np.inf, 1e20, -9999), probability=0.3):
        """At times with one element replaced by a NaN or a fill value, which must stay in its windows."""
        if x.dtype != np.float32 or not x.size or not self.chance(probability):
            return x
        x = np.array(x)
        x.flat[self.between(0, x.size - 1)] = self.pick(*specials)
        return x

    def with_nan_as_extreme(self, x, is_maximum):
        """At times with a NaN, which must win every maximum and minimum that reads it."""
        x = self.spoiled(x, [np.nan])
        if x.dtype == np.float32 and np.isnan(x).any():
            self.nan_acts_as = np.inf if is_maximum else -np.inf
        return x

    def operand(self, array, constant=None, dims=None):
        """An initializer, or an input of which some axes are declared symbolic."""
        name = f"{self.prefix}x{len(self.inputs) + len(self.constants)}"
        if self.chance(0.35) if constant is None else constant:
            self.constants[name] = np.asarray(array)
        else:
            self.inputs[name] = np.asarray(array)
            drawn = [f"{name}_{i}" if self.chance() else n for i, n in enumerate(np.shape(array))]
            self.declared[name] = drawn if dims is None else dims
        return name

    def sizes(self, values, dtype="int64"):
        """An operand whose values decide a shape."""
        if values is None:
            return None
        array = np.array(values, dtype)
        name = self.operand(array, self.chance(0.75) or needs_x64(array), array.shape)
        self.deciding.add(name)
        return name

    def node(self, operator, *operands, outputs=1, **attributes):
        """Operands are names, arrays or None. Attributes that are None or not in this opset are dropped."""
        known = self.schema(operator).attributes
        inputs = [x if isinstance(x, str) else "" if x is None else self.operand(x) for x in operands]
        while inputs and not inputs[-1]:
            inputs.pop()
        names = [f"{self.prefix}y{len(self.nodes)}_{i}" for i in range(outputs)]
        node = helper.make_node(operator, inputs, names)
        node.attribute.extend(
            helper.make_attribute(name, value, attr_type=int(known[name].type))
            for name, value in attributes.items()
            if value is not None and name in known
        )
        self.nodes.append(node)
        self.outputs = names
        return names[0] if outputs == 1 else names

    def sums_products(self, operands=slice(None), error=2**-22):
        """Says that the last node's result is linear in these operands. By default terms are float32."""
        self.factors, self.term_error = [name for name in self.nodes[-1].input[operands] if name], error

    def __str__(self):
        with np.printoptions(threshold=200, linewidth=110):
            operands = [f"{name} = {x!r}" for name, x in {**self.inputs, **self.constants}.items()]
        model = packed([self])
        for tensor in model.graph.initializer:
            if len(tensor.raw_data) > 256:  # NumPy abridges it below
                tensor.ClearField("raw_data")
        return "\n".join([onnx.printer.to_text(model), *operands])


def packed(cases, constants_as_inputs=False):
    """One model that computes all these cases, which share an opset."""
    graph = helper.make_graph([node for case in cases for node in case.nodes], "cases", [], [])
    for case in cases:
        for name, x in {**case.inputs, **case.constants}.items():
            if name in case.inputs or (constants_as_inputs and not needs_x64(x)):
                dims = case.declared.get(name, x.shape)
                graph.input.append(helper.make_tensor_value_info(name, onnx_type(x.dtype), dims))
            else:
                graph.initializer.append(numpy_helper.from_array(x, name))
        graph.output.extend(map(helper.make_empty_tensor_value_info, case.outputs))
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", cases[0].opset)])


def feeds(cases):
    return {name: x for case in cases for name, x in case.inputs.items()}
