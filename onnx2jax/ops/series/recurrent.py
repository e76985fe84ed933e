"""RNN, GRU and LSTM: a scan per direction, whose steps do only the work that needs the previous state.

They compute in at least float32, since a state accumulates the rounding errors of every step. One scan
for both directions would be no faster on a CPU, where XLA keeps such small products on one core.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias, TypedDict, Unpack

from onnx2jax import core
from onnx2jax.core import InvalidModelError, Size, Value, dtypes
from onnx2jax.ops.elementwise.named_activation import find_activation
from onnx2jax.ops.operands import check_lengths
from onnx2jax.ops.registry import operator

# Takes a tensor and a direction's index, and multiplies the tensor by that direction's matrix, for all gates.
Product: TypeAlias = Callable[[Value, int], Value]
_Activation: TypeAlias = Callable[[Value], Value]
# Takes a direction's index, one step's projected input and the states. Gives the next states, hidden first.
_Cell: TypeAlias = Callable[..., Sequence[Value]]


class RecurrentAttributes(TypedDict, total=False):
    """The attributes that all recurrent operators have."""

    hidden_size: int
    direction: str
    clip: float
    activations: Sequence[str]
    activation_alpha: Sequence[float]
    activation_beta: Sequence[float]


class _StandardAttributes(RecurrentAttributes, total=False):
    """The attributes of RNN, GRU and LSTM, which add two to those of all recurrent operators."""

    layout: int
    output_sequence: int  # from before opset 7; only says whether Y may be left out


@dataclass(frozen=True)
class Layer:
    attributes: RecurrentAttributes
    hidden_size: Size  # the attribute, or else what R's shape implies
    layout: int = 0

    def __post_init__(self) -> None:
        core.check_choice("direction", self.direction, ("forward", "reverse", "bidirectional"))
        core.check_choice("layout", self.layout, (0, 1))
        if self.clip is not None and not self.clip > 0:
            raise InvalidModelError(f"clip is {self.clip}, but must be positive")

    @property
    def clip(self) -> float | None:
        return self.attributes.get("clip")

    @property
    def direction(self) -> str:
        return self.attributes.get("direction", "forward")

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def functions(self, *defaults: str) -> list[list[_Activation]]:
        """Each direction's activations. A one-way layer may list those of a second direction too."""
        count = len(defaults)
        names = self.attributes.get("activations") or defaults * self.directions
        if len(names) not in (count * self.directions, count * 2):
            raise InvalidModelError(f"activations is {list(names)}, but must name {count} for each direction")
        unused = {
            "alpha": list(self.attributes.get("activation_alpha", ())),
            "beta": list(self.attributes.get("activation_beta", ())),
        }
        functions: list[_Activation] = []
        for name in names:
            named = find_activation(name)
            scaling = {key: unused[key].pop(0) for key in named.parameters if unused.get(key)}
            functions.append(partial(self._activate, partial(named.function, **scaling)))
        return [functions[:count], functions[count:]]

    def _activate(self, function: _Activation, x: Value) -> Value:
        return function(x if self.clip is None else core.clip(x, -self.clip, self.clip))

    def split(self, x: Value, gates: int) -> list[Value]:
        return core.split(x, [self.hidden_size] * gates, -1)

    def weights(self, name: str, x: Value, gates: int, *rest: Size) -> Value:
        return core.widen(_fitted(name, x, (self.directions, gates * self.hidden_size, *rest)))

    def matrices(self, x: Value, w: Value, r: Value, gates: int) -> tuple[Value, Value]:
        """W and R, transposed to multiply from the right."""
        core.check_rank("X", x, 3)
        core.common_dtype("a recurrent layer", x.type, w.type, r.type)
        w, r = self.weights("W", w, gates, x.shape[2]), self.weights("R", r, gates, self.hidden_size)
        return core.moveaxis(w, 1, 2), core.moveaxis(r, 1, 2)

    def bias(self, b: Value | None, gates: int) -> Value | None:
        """The sum of the input's and the recurrence's biases."""
        if b is None:
            return None
        first, second = core.split(self.weights("B", b, 2 * gates), [gates * self.hidden_size] * 2, 1)
        return first + second


def _fitted(name: str, x: Value, shape: Sequence[Size]) -> Value:
    """`x` with its sizes spelled as in `shape`, so that symbols do not leak into the outputs' shapes."""
    core.check_shape(name, x, shape)
    return core.reshape(x, shape)


def _layer(attributes: _StandardAttributes, r: Value) -> Layer:
    core.check_rank("R", r, 3)
    return Layer(attributes, attributes.get("hidden_size", r.shape[2]), attributes.get("layout", 0))


def _times(matrices: Value) -> Product:
    return lambda x, direction: x @ matrices[direction]


def _initial_state(layer: Layer, name: str, state: Value | None, x: Value) -> Value:
    """An initial state as [direction, batch, hidden], zeros by default. `x` is [time, batch, input]."""
    shape = (layer.directions, x.shape[1], layer.hidden_size)
    if state is None:
        return core.full(shape, 0, x.dtype)
    if layer.layout:
        return core.widen(core.moveaxis(_fitted(name, state, (shape[1], shape[0], shape[2])), 0, 1))
    return core.widen(_fitted(name, state, shape))


def _scan(
    cell: _Cell, states: Sequence[Value], inputs: Value, active: Value | None, reverse: bool
) -> tuple[Value, ...]:
    """Runs a cell over time, and returns the last states and then every step's output.

    Where `active` is false, the states stay as they are and the output is 0.
    """

    def step(*operands: Value) -> list[Value]:
        old, (projected, *mask) = operands[: len(states)], operands[len(states) :]
        new = cell(projected, *old)
        if not mask:
            return [*new, new[0]]
        kept = (core.where(mask[0], a, b) for a, b in zip(new, old, strict=True))
        return [*kept, core.where(mask[0], new[0], 0)]

    return core.scan(step, states, [inputs] if active is None else [inputs, active], inputs.shape[0], reverse)


def _run(
    layer: Layer,
    cell: _Cell,
    x: Value,
    project: Product,
    bias: Value | None,
    sequence_lens: Value | None,
    **initial: Value | None,
) -> list[Value]:
    """Runs a cell in each of the layer's directions, and returns Y and then the last value of each state."""
    core.check_rank("X", x, 3)
    core.check_kind("a recurrent layer", x.type, "f")
    dtype, x = x.dtype, core.widen(core.moveaxis(x, layer.layout, 0))
    steps, batch, _ = x.shape
    states = [_initial_state(layer, name, state, x) for name, state in initial.items()]
    active = None
    if sequence_lens is not None:
        lengths = check_lengths("sequence_lens", _fitted("sequence_lens", sequence_lens, (batch,)), steps)
        lengths = core.convert(lengths, dtypes.INT32)[:, None]
        # An empty sequence has zeros as its last output.
        states = [core.where(core.equal(lengths, 0), 0, state) for state in states]
        active = core.iota(steps, dtypes.INT32)[:, None, None] < lengths
        x = core.where(active, x, 0)  # padding may hold NaN, which would reach the gradients

    def biased(d: int, projected: Value, *old: Value) -> Sequence[Value]:
        """Adds the bias inside the step, where it fuses. Before the loop it would copy all projections."""
        return cell(d, projected if bias is None else projected + bias[d], *old)

    runs = []
    for d in range(layer.directions):
        reverse = d == 1 or layer.direction == "reverse"
        runs.append(_scan(partial(biased, d), [state[d] for state in states], project(x, d), active, reverse))
    *lasts, outputs = zip(*runs, strict=True)
    y = core.moveaxis(core.stack(outputs, 1), 2, 0) if layer.layout else core.stack(outputs, 1)
    return [core.convert(z, dtype) for z in (y, *(core.stack(last, layer.layout) for last in lasts))]


@operator("RNN")
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    **attributes: Unpack[_StandardAttributes],
) -> list[Value]:
    layer = _layer(attributes, r)
    functions, (w, r) = layer.functions("Tanh"), layer.matrices(x, w, r, 1)

    def cell(d: int, projected: Value, h: Value) -> list[Value]:
        return [functions[d][0](projected + h @ r[d])]

    return _run(layer, cell, x, _times(w), layer.bias(b, 1), sequence_lens, initial_h=initial_h)


@operator("GRU")
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Unpack[_StandardAttributes],
) -> list[Value]:
    layer = _layer(attributes, r)
    functions, (w, r) = layer.functions("Sigmoid", "Tanh"), layer.matrices(x, w, r, 3)
    size, inner_bias = layer.hidden_size, None
    if linear_before_reset and b is not None:  # the reset gate scales this one bias, so it stays in the loop
        outer, inner_bias = core.split(layer.weights("B", b, 6), [5 * size, size], 1)
        b = core.pad_axis(outer, 1, 0, size)

    def cell(d: int, projected: Value, h: Value) -> list[Value]:
        (f, g), (x_update, x_reset, x_new) = functions[d], layer.split(projected, 3)
        if linear_before_reset:
            h_update, h_reset, h_new = layer.split(h @ r[d], 3)
            h_new = f(x_reset + h_reset) * (h_new if inner_bias is None else h_new + inner_bias[d])
        else:
            r_gates, r_new = core.split(r[d], [2 * size, size], 1)
            h_update, h_reset = layer.split(h @ r_gates, 2)
            h_new = (f(x_reset + h_reset) * h) @ r_new
        update = f(x_update + h_update)
        return [(1 - update) * g(x_new + h_new) + update * h]

    return _run(layer, cell, x, _times(w), layer.bias(b, 3), sequence_lens, initial_h=initial_h)


def run_lstm(
    layer: Layer,
    x: Value,
    project: Product,
    recur: Product,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *,
    input_forget: int = 0,
) -> list[Value]:
    """LSTM with any form of its two products, which give [..., 4 * hidden] in the order i, o, f, c.

    `project` gets all of X as [time, batch, input], with zeros beyond `sequence_lens`.
    `recur` gets one step's hidden state, as [batch, hidden].
    """
    functions = layer.functions("Sigmoid", "Tanh", "Tanh")
    peepholes = None if p is None else layer.split(layer.weights("P", p, 3), 3)

    def cell(d: int, projected: Value, hidden: Value, memory: Value) -> list[Value]:
        (f, g, h), total = functions[d], projected + recur(hidden, d)
        gates = layer.split(total, 4)
        together = layer.split(f(total[:, : 3 * layer.hidden_size]), 3)  # one kernel in each step, not three

        def gate(index: int, seen: Value) -> Value:
            return together[index] if peepholes is None else f(gates[index] + peepholes[index][d] * seen)

        admit = gate(0, memory)
        memory = (1 - admit if input_forget else gate(2, memory)) * memory + admit * g(gates[3])
        return [gate(1, memory) * h(memory), memory]

    bias = layer.bias(b, 4)
    return _run(layer, cell, x, project, bias, sequence_lens, initial_h=initial_h, initial_c=initial_c)


@operator("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    sequence_lens: Value | None = None,
    initial_h: Value | None = None,
    initial_c: Value | None = None,
    p: Value | None = None,
    *,
    input_forget: int = 0,
    **attributes: Unpack[_StandardAttributes],
) -> list[Value]:
    layer = _layer(attributes, r)
    project, recur = map(_times, layer.matrices(x, w, r, 4))
    return run_lstm(
        layer, x, project, recur, b, sequence_lens, initial_h, initial_c, p, input_forget=input_forget
    )
