"""Makes a plan: it expands the model on a call's shapes, and runs steps when an operator reads a value."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from operator import itemgetter

import numpy as np

from onnx2jax import core, numerics
from onnx2jax.core import DynamicShapeError, Graph, InputError, Item, Node, Undecided, Value, dtypes
from onnx2jax.core.dtypes import Array
from onnx2jax.expand import Expansion
from onnx2jax.lowering import Context, sub_byte
from onnx2jax.reader import OnnxNode, pruned
from onnx2jax.runtime.faults import shows_marks
from onnx2jax.runtime.inputs import Arguments, Slot, Tensor, converted, is_traced
from onnx2jax.runtime.keys import KEY, SEEDED_KEY, Slots
from onnx2jax.runtime.plan import Assembler, Edit, Ending, Position, Step, add_to_plan, concrete
from onnx2jax.runtime.program import Program


class Planner:
    """Expands a model for one call, as a `core.Resolver` that runs a step whenever a value is read.

    Expansion is deterministic, so it first meets again the steps that are on the `trail`. `run` runs a new
    step, and extends the trail.
    """

    can_read = True

    def __init__(
        self,
        program: Program,
        arguments: Arguments,
        arrays: Slots,
        trail: list[Position],
        run: Callable[[Step | Edit], None],
    ) -> None:
        self._program, self._arguments, self._trail, self._run = program, arguments, trail, run
        self._arrays = arrays
        edits = {name: partial(self._edit, name) for name in program.options.edited}
        self._expansion = Expansion(program.operators, edits)
        self._edited: dict[Value, str] = {}  # the result of each edit, with its tensor's name
        self._keys = core.parameter(core.KEY), core.parameter(core.KEY)
        # Where the call has each value that is computed.
        self._slots: dict[Value, Slot] = dict(zip(self._keys, (KEY, SEEDED_KEY), strict=True))
        self._fed: dict[Slot, Array] = {}
        self._claims: list[tuple[OnnxNode, Value]] = []  # traced, each with its node in the main graph
        self._numbers = count()
        self.steps = 0

    def plan(self) -> Ending:
        items, slots = self._program.items_for(self._arguments.forms.items())
        self._slots.update(slots)
        with core.within(core.Scope(self, *self._keys)):
            graph = self._program.graph
            results = self._expansion.results(graph, self._expansion.run(graph, items))
            outputs = list(map(self._program.options.output, (y.name for y in graph.outputs), results))
        self._refuse_hidden_failures(outputs)
        values = [value for item in outputs for value in core.tensors_in(item)]
        self._compute([*values, *(claim for _, claim in self._claims)], final=True)
        ending = tuple(map(self._assembler, outputs))
        add_to_plan(self._program.store, self._trail[-1], ending)
        return ending

    def read(self, value: Value, optional: bool) -> Array | None:
        needed = core.ancestors([value], self._slots)
        if any(isinstance(node.op, core.Parameter) for node in needed):
            raise Undecided("a value is needed that changes inside a loop")
        self._compute([value, *self._frontier(needed)], reads=True)
        data = concrete(self._arrays[self._slots[value]])
        if data is None and not optional:
            raise self._traced_error(value)
        return None if data is None else data.astype(value.dtype)

    def keep(self, values: Sequence[Value]) -> None:
        for group in (values[:1], values[1:]):
            needed = core.ancestors(group, self._slots)
            if not any(isinstance(node.op, core.Parameter) for node in needed):
                self._compute([*(x for x in group if x.node.varies), *self._frontier(needed, values)])

    def rely_on(self, claim: Value) -> None:
        main = self._expansion.frames[0]
        checked = core.check(claim, claim, "a length that had to be assumed under a trace is wrong")
        self._claims.append((main.graph.nodes[main.position], checked))

    def _refuse_hidden_failures(self, outputs: Sequence[Item]) -> None:
        """Raises if an output rests on a traced claim, and its type cannot show that the claim failed."""
        graph = self._program.graph
        for declared, item in zip(graph.outputs, outputs, strict=True) if self._claims else ():
            needed = {node.number for node in pruned(replace(graph, outputs=(declared,))).nodes}
            nodes = [node for node, _ in self._claims if node.number in needed]
            if nodes and (plain := [y.dtype for y in core.tensors_in(item) if not shows_marks(y.dtype)]):
                raise DynamicShapeError(
                    f"{nodes[0]}: the length of its result depends on traced values, and output "
                    f'"{declared.name}" is {dtypes.dtype_name(plain[0])}, which has no value to show '
                    "that the length was wrong. Call the model outside jax.jit and jax.vmap, use "
                    "model.padded(...), or leave that output out with load(..., outputs=[...])"
                )

    def feed(self, array: Array) -> Value:
        held = np.asarray(converted("", array, array.dtype, Context()))
        value = core.parameter(core.TensorType(held.dtype, held.shape))
        self._slots[value] = slot = next(self._numbers)
        self._fed[slot] = held
        return core.convert(value, array.dtype)

    def invent(self) -> core.Dim:
        raise Undecided("a size depends on a value that cannot be read here")

    def _edit(self, name: str, item: Item) -> Value:
        """Hands a tensor to the call's function between two steps, so neither depends on what it does."""
        if not isinstance(item, Value):
            raise InputError(f'cannot edit "{name}": it is a sequence, an optional or a map, not a tensor')
        given = self._program.options.at_edge(name, item)
        self._compute([given, *self._frontier(core.ancestors([item], self._slots))])
        edit = Edit(name, item.dtype, self._slots[given], next(self._numbers))
        self.steps += 1
        if self.steps == len(self._trail):
            known = add_to_plan(self._program.store, self._trail[-1], edit)
            self._run(known if isinstance(known, Edit) else edit)
        value = core.parameter(self._arguments.type_of(self._arrays[edit.output], item.dtype))
        self._slots[value], self._edited[value] = edit.output, name
        return core.convert(value, item.dtype)

    def _frontier(self, computed: list[Node], own: Sequence[Value] = ()) -> list[Value]:
        """The results of these nodes that later steps will want. What it misses is computed again."""
        inside = {y for node in computed for y in node.outputs if node.varies}
        inside -= numerics.quantized_values(computed)
        live = [*self._expansion.live_values(), *own]
        later = core.ancestors(live, inside | self._slots.keys())
        wanted = {*live, *(x for node in later for x in node.inputs)}
        # The reading operator's own values are not live yet, and a loop is costly to repeat.
        wanted.update(y for node in computed if isinstance(node.op, core.Scan) for y in node.outputs)
        return [y for node in computed for y in node.outputs if y in inside and y in wanted]

    def _compute(self, values: Sequence[Value], *, reads: bool = False, final: bool = False) -> None:
        """Makes `values` arrays of the call. With `reads`, the plan branches on the first."""
        # An input that is an output goes through a step too, to come out as a JAX array.
        wanted = [x for x in dict.fromkeys(values) if x not in self._slots or (final and not _is_text(x))]
        if final and all(x in self._slots and x.node.inputs for x in wanted):
            return
        for on_host, outputs in _alternate(wanted, self._slots):
            leads = reads and values[0] in outputs
            self._step(sorted(outputs, key=lambda y: leads and y is not values[0]), on_host, leads)
        if reads and values[0] not in wanted:
            self._step(values[:1], _is_text(values[0]), True)

    def _step(self, outputs: Sequence[Value], on_host: bool, reads: bool) -> None:
        slots = tuple(next(self._numbers) for _ in outputs)
        self.steps += 1
        if self.steps == len(self._trail):
            operands = [x for node in core.ancestors(outputs, self._slots) for x in node.inputs]
            inputs = {x: self._slots[x] for x in (*operands, *outputs) if x in self._slots}
            graph = core.detached(Graph(tuple(inputs), tuple(outputs)))
            fed = {slot: self._fed[slot] for slot in inputs.values() if slot in self._fed}
            step = Step(graph, on_host, tuple(inputs.values()), slots, fed, reads)
            known = add_to_plan(self._program.store, self._trail[-1], step)
            self._run(known if isinstance(known, Step) else step)
        self._slots.update(zip(outputs, slots, strict=True))

    def _assembler(self, item: Item | None) -> Assembler:
        match item:
            case None:
                return _nothing
            case core.Maybe():
                return self._assembler(item.item)
            case core.TensorList():
                return partial(_listed, [self._assembler(x) for x in item.items])
            case core.Boxed():
                return partial(_unboxed, self._slots[item.value])
        slot = self._slots[item]
        return partial(_exposed, slot, item.dtype) if item.dtype in sub_byte.CARRIERS else itemgetter(slot)

    def _traced_error(self, value: Value) -> DynamicShapeError | Undecided:
        sources = {
            node.op.name: node.outputs[0]
            for node in core.ancestors([value])
            if isinstance(node.op, core.Parameter) and node.op.name
        }
        if self._arguments.sizes and not sources:
            return Undecided("a value is needed that depends on symbolic sizes")
        inputs = [name for name, x in sources.items() if is_traced(self._arrays[self._slots[x]])]
        ways = (
            "Use model.padded(...), which runs at a bound; call the model outside jax.jit and jax.vmap; "
            "or end it earlier with load(..., outputs=[...])"
        )
        used = core.Graph((), (value,)).users
        for x, name in self._edited.items():
            if x in used and is_traced(self._arrays[self._slots[x]]):
                return DynamicShapeError(
                    f'a size here depends on the values of "{name}", whose edit gave a traced result. '
                    "Call the model outside jax.jit and jax.vmap, or end it earlier with outputs=[...]"
                )
        if not inputs:
            cause = "rng_key or the weights" if used.keys() & self._keys else "the weights"
            return DynamicShapeError(f"a size here depends on {cause}, which are traced. {ways}")
        listed, verb = ", ".join(f'"{name}"' for name in inputs), "are" if inputs[1:] else "is"
        return DynamicShapeError(
            f"a size here depends on the values of input {listed}, which {verb} "
            f'traced. {ways}. Or fix the input with load(..., constants={{"{inputs[0]}": ...}})'
        )


def _nothing(arrays: Mapping[Slot, Tensor]) -> None:
    return None


def _listed(parts: Sequence[Assembler], arrays: Mapping[Slot, Tensor]) -> list[object]:
    return [part(arrays) for part in parts]


def _unboxed(slot: Slot, arrays: Mapping[Slot, Tensor]) -> object:
    return arrays[slot][()]


def _exposed(slot: Slot, dtype: dtypes.DType, arrays: Mapping[Slot, Tensor]) -> object:
    return sub_byte.exposed(arrays[slot], dtype)


def _is_text(value: Value) -> bool:
    return value.dtype == dtypes.STRING


def _alternate(outputs: Sequence[Value], done: Container[Value]) -> list[tuple[bool, list[Value]]]:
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
