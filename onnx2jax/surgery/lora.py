"""Low-rank adapters. Each is two small products beside a large one, whose weight is never touched."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from numbers import Integral, Real

import jax
import numpy as np
import onnx

from onnx2jax.core import InputError, TensorType, UnsupportedError, dtypes
from onnx2jax.core.dim import static
from onnx2jax.core.dtypes import Array
from onnx2jax.expand import WeightRoles
from onnx2jax.reader import OnnxModel, OnnxNode
from onnx2jax.reader.building import Names, node_beside, with_attributes, with_nodes_replaced
from onnx2jax.runtime.inputs import Tensor, is_traced
from onnx2jax.runtime.keys import checked_key
from onnx2jax.runtime.options import Options
from onnx2jax.runtime.program import Program
from onnx2jax.surgery.patterns import checked_patterns, matches, nearest
from onnx2jax.surgery.products import Product, weight_products

FROZEN = "frozen by with_lora"  # why a former param is a buffer
_DEFAULT_OPSET = 17  # for a file that has no standard operators


@dataclass(frozen=True)
class Adapter:
    """Two new weights, shared by all the products of one weight, and shaped to suit the first product."""

    down: str
    up: str
    rank: int
    products: tuple[Product, ...]

    @property
    def types(self) -> dict[str, TensorType]:
        """The types of the two weights. A convolution has the adapter's rank in each of its groups."""
        first, rank = self.products[0], self.rank
        dtype, (rows, columns, *taps) = first.type.dtype, first.type.shape
        if first.groups:
            down, up = (rank * first.groups, columns, *taps), (rows, rank, *[1] * len(taps))
        else:
            down, up = (rows, rank), (rank, columns)
        return {self.down: TensorType(dtype, down), self.up: TensorType(dtype, up)}


@dataclass(frozen=True)
class AddAdapters:
    """The change to a graph that adds each adapter's branch to its products."""

    adapters: tuple[Adapter, ...]
    scale: float

    @property
    def weights(self) -> tuple[str, ...]:
        return tuple(name for adapter in self.adapters for name in (adapter.down, adapter.up))

    def __call__(self, model: OnnxModel) -> OnnxModel:
        model = replace(
            model,
            weights={**model.weights, **{name: name for name in self.weights}},
            main_weights=model.main_weights + self.weights,
        )
        names, opset = Names.of(model), model.opsets.get("", _DEFAULT_OPSET)
        sites = {x.result: (adapter, x) for adapter in self.adapters for x in adapter.products}

        def rule(node: OnnxNode) -> Sequence[OnnxNode]:
            if not node.outputs or node.outputs[0] not in sites:
                return [node]
            return _Branch(node, names, opset).nodes(*sites[node.outputs[0]], self.scale)

        return replace(model, graph=with_nodes_replaced(model.graph, rule))


class _Branch:
    """Builds the nodes beside one product. Their sum takes over the name of its result."""

    def __init__(self, node: OnnxNode, names: Names, opset: int) -> None:
        self._node, self._names, self._opset = node, names, opset
        self._added: list[OnnxNode] = []

    def nodes(self, adapter: Adapter, product: Product, scale: float) -> list[OnnxNode]:
        node, first, dtype = self._node, adapter.products[0], product.type.dtype
        x, down, up = product.data, adapter.down, adapter.up
        if dtype != first.type.dtype:
            code = onnx.helper.np_dtype_to_tensor_dtype(dtype)
            down, up = (self._add("cast", "Cast", [w], to=code) for w in (down, up))
        is_reversed = product.transposes_weight != first.transposes_weight
        if is_reversed:
            down, up = up, down
        if is_reversed != product.on_left:
            down, up = (self._add("transposed", "Transpose", [w]) for w in (down, up))
        if product.transposes_data:
            x = self._add("transposed", "Transpose", [x])
        if (factor := scale * product.factor) != 1:  # on the weight, which is the smaller operand
            constant = self._add("scale", "Constant", [], value=np.array(factor, dtype))
            up = self._add("scaled", "Mul", [up, constant], **({"broadcast": 1} if self._opset < 7 else {}))
        if product.groups:
            low = self._names.new(f"{product.result}.lora_down")
            self._added.append(replace(node, name=low, inputs=(x, down), outputs=(low,), notes=()))
            change = self._add("up", "Conv", [low, up], group=product.groups)
        else:
            order = -1 if product.on_left else 1
            change = self._add("up", "MatMul", [self._add("down", "MatMul", [x, down][::order]), up][::order])
        base = self._names.new(f"{product.result}.lora_base")
        total = node_beside(node, "Add", self._opset, [base, change], product.result)
        return [replace(node, outputs=(base,)), *self._added, total]

    def _add(self, part: str, op_type: str, inputs: Sequence[str], **attributes: int | Array) -> str:
        output = self._names.new(f"{self._node.outputs[0]}.lora_{part}")
        node = node_beside(self._node, op_type, self._opset, inputs, output)
        self._added.append(with_attributes(node, **attributes))
        return output


def with_adapters(
    program: Program, patterns: Iterable[str], rank: int, alpha: float | None, key: jax.Array
) -> tuple[Program, dict[str, Tensor]]:
    """The adapted program and its new params. Earlier adapters stay params, and the rest become buffers."""
    if not isinstance(rank, Integral) or isinstance(rank, bool) or rank < 1:
        raise InputError(f"rank={rank!r} is not a positive int")
    if alpha is not None and not (isinstance(alpha, Real) and math.isfinite(alpha)):
        raise InputError(f"alpha={alpha!r} is not a finite number")
    earlier = {name for x in program.model.changes if isinstance(x, AddAdapters) for name in x.weights}
    names = Names.of(program.model)
    adapters = tuple(
        Adapter(
            names.new(f"{weight}_lora_A"), names.new(f"{weight}_lora_B"), int(rank), _checked_ties(products)
        )
        for weight, products in _matching_products(program, patterns, earlier).items()
    )
    change = AddAdapters(adapters, 1.0 if alpha is None else float(alpha / rank))
    params, buffers = program.roles.params, program.roles.buffers
    roles = WeightRoles(
        (*(x for x in params if x in earlier), *change.weights),
        (*(x for x in params if x not in earlier), *buffers),
        {**program.roles.reasons, **{x: FROZEN for x in params if x not in earlier}},
    )
    types = {name: x for adapter in adapters for name, x in adapter.types.items()}
    return program.changed(change, program.options, roles, types), dict(
        _drawn(adapters, key, program.options)
    )


def _matching_products(
    program: Program, patterns: Iterable[str], earlier: set[str]
) -> dict[str, list[Product]]:
    known: dict[str, list[Product]] = {}
    for product in weight_products(program):
        if product.weight not in earlier:
            known.setdefault(product.weight, []).append(product)
    chosen: set[str] = set()
    for pattern in checked_patterns("with_lora", patterns):
        if not (found := matches(pattern, known)):
            others = matches(pattern, program.types)
            what = f'"{others[0]}", but no' if others else "no"
            raise InputError(
                f'with_lora has "{pattern}", which matches {what} weight of a matrix product or a '
                f"convolution that takes an adapter; {nearest(pattern, known)}"
            )
        chosen.update(found)
    return {weight: products for weight, products in known.items() if weight in chosen}


def _checked_ties(products: Sequence[Product]) -> tuple[Product, ...]:
    stored = {(x.groups, x.type.shape[:: -1 if x.transposes_weight else 1]) for x in products}
    if len(stored) > 1:
        raise UnsupportedError(
            f'"{products[0].weight}" is multiplied in several shapes or groupings, so no one adapter fits '
            "it. Leave it out of with_lora"
        )
    return tuple(products)


def _drawn(adapters: Sequence[Adapter], key: jax.Array, options: Options) -> Iterator[tuple[str, Tensor]]:
    """Draws the adapters' first values, with their names.

    The first factor is uniform, as a linear layer of PyTorch starts, and the second is zero. They are held
    in at least float32, since an optimizer's small updates would vanish in 16 bits.
    """
    if key is None:
        raise InputError("with_lora needs a key, such as rng_key=jax.random.key(0)")
    sizes = [math.prod(static(adapter.types[adapter.down].shape)) for adapter in adapters]
    # One draw, shared out in NumPy where it can be, since JAX would compile a program for every shape.
    drawn = jax.random.uniform(checked_key(key), (sum(sizes),), np.float32, -1, 1)
    numbers = drawn if is_traced(drawn) else np.asarray(drawn)
    for adapter, size, end in zip(adapters, sizes, accumulate(sizes), strict=True):
        down, up = (static(x.shape) for x in adapter.types.values())
        dtype = dtypes.at_least_float32(options.context.dtype(adapter.products[0].type.dtype))
        bound = max(math.prod(down[1:]) if adapter.products[0].groups else down[0], 1) ** -0.5
        yield adapter.down, jax.device_put((bound * numbers[end - size : end].reshape(down)).astype(dtype))
        yield adapter.up, jax.device_put(np.zeros(up, dtype))
