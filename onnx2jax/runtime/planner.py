"""The expansion for a call, on concrete shapes. It runs stages as it goes, whenever an operator reads."""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter

from onnx2jax import core
from onnx2jax.core import DynamicShapeError, Graph, Item, Node, Undecided, Value, dtypes
from onnx2jax.core.dtypes import Array
from onnx2jax.expand import Expansion
from onnx2jax.lowering import sub_byte
from onnx2jax.rewrite.transform import detached
from onnx2jax.runtime.cache import Cache
from onnx2jax.runtime.inputs import Arguments, Tensor, is_traced, item_of, types_in
from onnx2jax.runtime.plan import Assembler, Ending, Plans, Step, concrete
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.stage import DeviceStage, HostStage
from onnx2jax.runtime.unchecked import Unchecked, mark_failures

# Adds a step's results to the call's arrays, and returns its outcome.
Runner = Callable[[Step], Hashable]


class Planner:
    """A Resolver. Expansion is deterministic, so it first meets again the steps already `taken`."""

    can_read = True

    def __init__(
        self,
        program: Program,
        plans: Plans,
        arguments: Arguments,
        taken: list[tuple[Step, Hashable]],
        run: Runner,
    ) -> None:
        self._program, self._plans, self._arguments, self._run = program, plans, arguments, run
        self._taken = iter(taken)
        self._expansion = Expansion(program.operators)
        self._key = core.parameter(core.KEY)
        self._places: dict[Value, int | Array] = {}  # where the call has each value that is computed
        self._unchecked: list[Unchecked] = []
        self._count = 0
        self.steps = 0

    def plan(self, branches: "Cache[Hashable, Step | Ending]", signature: Hashable) -> Ending:
        self._branches, self._outcome = branches, signature
        items = self._program.known_items()
        for name, form in self._arguments.forms.items():
            values = [core.parameter(type_, name) for type_ in types_in(form)]
            self._place(values)
            items[name] = item_of(self._program.accepted[name], form, iter(values))
        self._place([self._key])
        with core.within(core.Scope(self, self._key)):
            graph = self._program.graph
            results = self._expansion.results(graph, self._expansion.run(graph, items))
            outputs = [self._rounded(y) for y in mark_failures(graph, results, self._unchecked)]
        self._compute([value for item in outputs for value in core.tensors_in(item)], final=True)
        ending = Ending(tuple(map(self._assembler, outputs)))
        self._branches.add(self._outcome, ending)
        return ending

    def read(self, value: Value, optional: bool) -> Array | None:
        needed = core.ancestors([value], self._places)
        if any(isinstance(node.op, core.Parameter) for node in needed):
            raise Undecided("a value is needed that changes inside a loop")
        self._compute([value, *self._frontier(needed)], reads=True)
        data = concrete(self._array(value))
        if data is None and not optional:
            raise self._traced_error(value)
        return None if data is None else data.astype(value.dtype)

    def keep(self, values: Sequence[Value]) -> None:
        for group in (values[:1], values[1:]):
            needed = core.ancestors(group, self._places)
            if not any(isinstance(node.op, core.Parameter) for node in needed):
                self._compute([*(x for x in group if x.node.varies), *self._frontier(needed, values)])

    def rely_on(self, claim: Value) -> None:
        main = self._expansion.frames[0]
        self._unchecked.append(Unchecked(main.graph.nodes[main.position], claim))

    def feed(self, array: Array) -> Value:
        value = core.parameter(core.TensorType(array.dtype, array.shape))
        self._places[value] = array
        return value

    def invent(self) -> core.Dim:
        raise Undecided("a size depends on a value that cannot be read here")

    def _place(self, values: Sequence[Value]) -> None:
        for value in values:
            self._places[value] = self._count
            self._count += 1

    def _array(self, value: Value) -> Tensor:
        place = self._places[value]
        return self._arguments.arrays[place] if isinstance(place, int) else place

    def _frontier(self, computed: list[Node], own: Sequence[Value] = ()) -> list[Value]:
        """What later stages will want of these nodes. Only for speed: what it misses is computed again."""
        inside = {y for node in computed for y in node.outputs if node.varies}
        live = [*self._expansion.live_values(), *own]
        later = core.ancestors(live, inside | self._places.keys())
        wanted = {*live, *(x for node in later for x in node.inputs)}
        # The reading operator's own values are not live yet, and a loop is costly to repeat.
        wanted.update(y for node in computed if isinstance(node.op, core.Scan) for y in node.outputs)
        return [y for node in computed for y in node.outputs if y in inside and y in wanted]

    def _compute(self, values: Sequence[Value], *, reads: bool = False, final: bool = False) -> None:
        """Make `values` arrays of the call. With `reads`, the plan branches on the first."""
        # An input that is an output goes through a stage too, to come out as a JAX array.
        wanted = [x for x in dict.fromkeys(values) if x not in self._places or (final and not _is_text(x))]
        if final and all(x in self._places and x.node.inputs for x in wanted):
            return
        for on_host, outputs in _alternate(wanted, self._places):
            leads = reads and values[0] in outputs
            self._step(
                sorted(outputs, key=lambda y: y is not values[0]) if leads else outputs, on_host, leads
            )
        if reads and values[0] not in wanted:
            self._step(values[:1], _is_text(values[0]), True)

    def _step(self, outputs: Sequence[Value], on_host: bool, reads: bool) -> None:
        step, outcome = next(self._taken, (None, None))
        if step is None:
            nodes = core.ancestors(outputs, self._places)
            inputs = tuple(
                {x: None for x in (*(x for n in nodes for x in n.inputs), *outputs) if x in self._places}
            )
            stage = self._stage(detached(Graph(inputs, tuple(outputs))), on_host)
            step = Step(stage, tuple(self._places[x] for x in inputs), self._key in inputs, reads)
            known = self._branches.add(self._outcome, step)
            step = known if isinstance(known, Step) else step
            outcome = self._run(step)
        self.steps += 1
        self._place(outputs)
        self._branches, self._outcome = step.following, outcome

    def _stage(self, graph: Graph, on_host: bool) -> DeviceStage | HostStage:
        if on_host:
            return HostStage(graph)
        return self._plans.stages.add(graph.digest, DeviceStage(graph, self._program.options))

    def _rounded(self, item: Item) -> Item:
        dtype = self._program.options.product_type
        match item:
            case Value() if dtype is not None and item.dtype in dtypes.STANDARD_FLOATS:
                return core.convert(item, dtype)
        return item

    def _assembler(self, item: Item | None) -> Assembler:
        match item:
            case None:
                return lambda arrays: None
            case core.Maybe():
                return self._assembler(item.item)
            case core.TensorList():
                parts = [self._assembler(x) for x in item.items]
                return lambda arrays: [part(arrays) for part in parts]
        place = self._places[item.value if isinstance(item, core.Boxed) else item]
        assert isinstance(place, int)
        if isinstance(item, Value) and (dtype := item.dtype) in sub_byte.CARRIERS:
            return lambda arrays: sub_byte.exposed(arrays[place], dtype)
        return (lambda arrays: arrays[place][()]) if isinstance(item, core.Boxed) else itemgetter(place)

    def _traced_error(self, value: Value) -> DynamicShapeError | Undecided:
        sources = {
            node.op.name: node.outputs[0]
            for node in core.ancestors([value])
            if isinstance(node.op, core.Parameter) and node.op.name
        }
        if self._arguments.sizes and not sources:
            return Undecided("a value is needed that depends on symbolic sizes")
        inputs = [name for name, x in sources.items() if is_traced(self._array(x))]
        ways = "Call the model outside jax.jit and jax.vmap, or end it earlier with load(..., outputs=[...])"
        if not inputs:
            cause = "rng_key or the weights" if self._key in core.Graph((), (value,)).users else "the weights"
            return DynamicShapeError(f"a size here depends on {cause}, which are traced. {ways}")
        listed, verb = ", ".join(f'"{name}"' for name in inputs), "are" if inputs[1:] else "is"
        return DynamicShapeError(
            f"a size here depends on the values of input {listed}, which {verb} "
            f'traced. {ways}, or fix the input with load(..., constants={{"{inputs[0]}": ...}})'
        )


def _is_text(value: Value) -> bool:
    return value.dtype == dtypes.STRING


def _alternate(outputs: Sequence[Value], done: "dict[Value, int | Array]") -> list[tuple[bool, list[Value]]]:
    """Splits the work into runs on the device and on the host, and gives the outputs of each."""
    nodes = core.ancestors(outputs, done)
    runs: dict[Node, int] = {}  # even on the device, odd on the host
    for node in nodes:
        after = max((runs.get(x.node, 0) for x in node.inputs), default=0)
        runs[node] = after + (after + core.runs_on_host(node)) % 2
    crossing = [x for node in nodes for x in node.inputs if runs.get(x.node, runs[node]) != runs[node]]
    grouped: dict[int, list[Value]] = {}
    for value in dict.fromkeys((*outputs, *crossing)):
        grouped.setdefault(runs.get(value.node, 0), []).append(value)
    return [(bool(run % 2), grouped[run]) for run in sorted(grouped)]
