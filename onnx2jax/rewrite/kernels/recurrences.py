"""Turns a loop into one kernel, if it only multiplies by weights and does elementwise work, row by row."""

from collections.abc import Callable, Sequence

from onnx2jax import core
from onnx2jax.core import Dot, Node, Scan, TensorType, Value
from onnx2jax.core.dtypes import FLOAT32
from onnx2jax.core.kernels.formulas import TYPES, Step
from onnx2jax.core.kernels.ops import LOCAL, Kernel, Processor, Recurrence, Stage
from onnx2jax.core.kernels.views import RESULT, Run, View, merged
from onnx2jax.rewrite.kernels.operands import MAX_OPERANDS, Operands
from onnx2jax.rewrite.kernels.regions import (
    FormulaWriter,
    Region,
    is_elementwise,
    is_sized,
    without_leading_moves,
)
from onnx2jax.rewrite.kernels.strides import readings
from onnx2jax.rewrite.rules import Declined, Site, only_on

_MAX_NODES = 200


class _Unsuitable(Exception):
    pass


class _Loop(Operands):
    """The operands of a recurrence. A value of its body is a slice of an operand, or else a local row."""

    def __init__(self, processor: Processor, node: Node, op: Scan, rows: int) -> None:
        super().__init__(processor)
        end, self.rows, self.body = op.carries + op.scanned, rows, op.body
        self._sliced = dict(zip(op.body.inputs[op.carries : end], node.inputs[op.carries : end], strict=True))
        self._inside = {
            *op.body.inputs[: op.carries],
            *(y for x in op.body.nodes if x.varies for y in x.outputs),
        }
        self.local, self.timed, self.stages = dict[Value, int](), dict[int, int](), list[Stage]()
        for state in op.body.inputs[: op.carries]:
            self.keep(state)

    def add(self, x: Value) -> int:
        if x in self._sliced:
            self.timed[super().add(x)] = int(x.size)
        if x in self._inside and x not in self.local:
            self.compute(x)
        return self.local[x] if x in self.local else super().add(x)

    def view(
        self,
        x: Value,
        inner: Sequence[int],
        suits: Callable[[tuple[int, ...]], bool] = lambda steps: steps[-1] == 1,
    ) -> View:
        view = super().view(x, inner, suits)
        if view.operand >= LOCAL:
            width = self.width(list(self.local)[view.operand - LOCAL])
            if (
                view.rows != merged([Run(self.rows, width)])
                or view.start + (inner[0] - 1) * view.steps[0] >= width
            ):
                raise _Unsuitable("a step mixes its rows")
        return view

    def apply(self, kernel: Kernel) -> tuple[Value, ...]:
        return core.apply_many(kernel, *(self._sliced.get(x, x) for x in self._places))

    def width(self, x: Value) -> int:
        if x.dtype not in TYPES or x.size % self.rows:
            raise _Unsuitable(f"a step computes {x}")
        return int(x.size) // self.rows

    def keep(self, x: Value) -> View:
        """Gives a value a local row."""
        return self.whole(self.local.setdefault(x, LOCAL + len(self.local)), x)

    def whole(self, operand: int, x: Value) -> View:
        return View(operand, x.dtype, 0, merged([Run(self.rows, self.width(x))]), (1,))

    def compute(self, y: Value) -> None:
        """Adds the stage that computes a value of the body, after those that it needs."""
        products: list[Node] = []

        def takes(node: Node) -> bool:
            if any(user in products for user in self.body.users.get(node.outputs[0], ())):
                return False
            products.extend([node] * (not products and self._is_product(node)))
            return node in products or is_elementwise(node)

        region = without_leading_moves(Region.grown(self.body, y.node, takes), products)
        if y.node not in region.nodes:
            raise _Unsuitable(f"a step has a {type(y.op).__name__}")
        columns, given = self.width(y), products[0].outputs[0] if products else None
        formula = FormulaWriter(self, self.rows, columns, {}).write(region, y, given)
        if given is None:
            return self.stages.append(Stage(self.keep(y), columns, formula))
        assert isinstance(given.op, Dot)
        (x, weight), depth = given.inputs, int(given.inputs[0].shape[-1])
        matrix = core.reshape(core.moveaxis(weight, given.op.contract[1][0], 0), (1, depth, -1))
        rows = self.view(x, [depth])
        self.stages.append(Stage(self.keep(y), columns, formula, rows, depth, self.panels(matrix)))

    def _is_product(self, node: Node) -> bool:
        match node:
            case Node(Dot(((summed,), (_,)), ((), ())), (x, weight)) if not weight.node.varies:
                is_by_rows = summed == x.rank - 1 and x.size == self.rows * x.shape[-1]
                return is_by_rows and x.dtype == node.outputs[0].dtype == FLOAT32
        return False

    def copy(self, source: View, target: View, x: Value) -> Stage:
        return Stage(target, self.width(x), (Step(source, (), x.dtype),))


@only_on(Scan)
def whole_recurrences(node: Node, site: Site) -> Sequence[Value] | Declined | None:
    """Runs all the steps of a recurrent layer in one call, where XLA would start several kernels for each."""
    if not (isinstance(op := node.op, Scan) and op.carries and site.target.kernels and is_sized(node)):
        return None
    products = [x for x in op.body.nodes if isinstance(x.op, Dot) and x.varies]
    if not products or len(op.body.nodes) > _MAX_NODES or not all(map(is_sized, op.body.nodes)):
        return None
    try:
        rows = int(core.product(products[0].inputs[0].shape[:-1]))
        return _recurrence(_Loop(site.target.kernels, node, op, rows), node, op)
    except _Unsuitable as reason:
        return Declined(str(reason))


def _recurrence(loop: _Loop, node: Node, op: Scan) -> Sequence[Value]:
    states, outputs = op.body.inputs[: op.carries], op.body.outputs
    if any(next(readings(y)).source in states for y in outputs[: op.carries]):
        raise _Unsuitable("a state is passed on as it is")
    results = [loop.view(y, [loop.width(y)], lambda steps: steps[0] in (0, 1)) for y in outputs]
    start, end = [], []
    for i, y in enumerate(outputs[op.carries :], start=op.carries):
        loop.timed[RESULT - i] = int(y.size)
        loop.stages.append(loop.copy(results[i], loop.whole(RESULT - i, y), y))
    for i, (x, first) in enumerate(zip(states, node.inputs, strict=False)):
        start.append(
            loop.copy(loop.view(first, [loop.width(x)], lambda steps: steps[0] in (0, 1)), loop.keep(x), x)
        )
        loop.stages.append(loop.copy(results[i], loop.keep(x), x))
        end.append(loop.copy(loop.keep(x), loop.whole(RESULT - i, x), x))
    if len(loop) + len(outputs) > MAX_OPERANDS:
        raise _Unsuitable("it has too many operands")
    local = tuple(TensorType(x.dtype, (loop.width(x),)) for x in loop.local)
    head = loop.processor, tuple(y.type for y in node.outputs), loop.rows, int(op.length), op.reverse
    return loop.apply(
        Recurrence(*head, local, tuple(loop.timed.items()), tuple(start), tuple(loop.stages), tuple(end))
    )
