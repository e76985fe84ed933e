"""The Scan operator. It becomes a compiled scan, unless its body must read values."""

from collections.abc import Sequence

from onnx2jax import core
from onnx2jax.core import InvalidModelError, ShapeError, Undecided, Value, dtypes
from onnx2jax.ops.control.subgraph import all_hold, iteration, tensors
from onnx2jax.ops.operands import check_lengths
from onnx2jax.ops.registry import Subgraph, operator


def compiled_scan(
    body: core.Body, state: Sequence[Value], numbers: Value, xs: Sequence[Value]
) -> Sequence[Value] | None:
    """Compiles a scan along axis 0, or returns None if it must be unrolled.

    `body` takes the iteration's entry of `numbers` first, then the state, then a slice of each of `xs`.
    """
    count, length, claims = len(state), numbers.shape[0], list[Value]()

    def step(*values: Value) -> Sequence[Value]:
        with core.noting(claims), iteration(values[count]):
            results = body(values[count], *values[:count], *values[count + 1 :])
            return [*results, *([~all_hold(claims)] if claims else [])]

    try:
        results = core.scan(step, state, [numbers, *xs], length)
        if not claims:
            return results
        if core.assume(core.equal(core.reduce_sum(core.convert(results[-1], dtypes.INT64)), 0)):
            return results[:-1]
    except Undecided:
        if length == 0 or not core.current_scope().resolver.can_read:
            raise
    return None


def _scan(body: core.Body, state: Sequence[Value], xs: Sequence[Value]) -> Sequence[Value]:
    """Scans `body` along axis 0: compiled if possible, and unrolled if the body must read values."""
    count, length = (
        len(state),
        core.common_shape("the scanned inputs' lengths", *(x.shape[:1] for x in xs))[0],
    )
    if (results := compiled_scan(body, state, core.iota(length), xs)) is not None:
        return results
    rows = []
    for i in range(length):
        with iteration(index := core.constant(i, dtypes.INT64)):
            row = body(index, *state, *(x[i] for x in xs))
        state = row[:count]
        rows.append(row[count:])
    return [*state, *(core.stack(column) for column in zip(*rows, strict=True))]


def _split(inputs: Sequence[Value], scanned: int) -> tuple[Sequence[Value], Sequence[Value]]:
    if not 1 <= scanned <= len(inputs):
        raise InvalidModelError(f"num_scan_inputs is {scanned}, but there are {len(inputs)} inputs")
    return inputs[:-scanned], inputs[-scanned:]


def _one_each(name: str, given: Sequence[int] | None, values: Sequence[Value]) -> Sequence[int]:
    if given is not None and len(given) != len(values):
        raise InvalidModelError(f"{name} has {len(given)} entries, not {len(values)}")
    return given or [0] * len(values)


@operator("Scan", since=9)
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> Sequence[Value]:
    state, xs = _split(inputs, num_scan_inputs)
    xs = [
        core.moveaxis(x, axis, 0)
        for x, axis in zip(xs, _one_each("scan_input_axes", scan_input_axes, xs), strict=True)
    ]
    xs = _directed(xs, _one_each("scan_input_directions", scan_input_directions, xs))
    results = _scan(lambda index, *values: tensors(body(*values)), state, xs)
    ys = results[len(state) :]
    ys = _directed(ys, _one_each("scan_output_directions", scan_output_directions, ys))
    axes = _one_each("scan_output_axes", scan_output_axes, ys)
    return [*results[: len(state)], *(core.moveaxis(y, 0, axis) for y, axis in zip(ys, axes, strict=True))]


def _directed(xs: Sequence[Value], directions: Sequence[int]) -> list[Value]:
    for direction in directions:
        core.check_choice("a direction", direction, (0, 1))
    return [core.reverse(x, 0) if backward else x for x, backward in zip(xs, directions, strict=True)]


@operator("Scan", since=8)
def scan_8(
    sequence_lens: Value | None,
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] | None = None,
) -> Sequence[Value]:
    """In opset 8 each tensor has a batch axis first. Past a sequence's end, state stays and outputs are 0."""
    state, xs = _split(inputs, num_scan_inputs)
    if xs[0].rank < 2:
        raise ShapeError(f"a scanned input is {xs[0]}, but needs a batch axis and a time axis")
    count, (batch, steps) = len(state), xs[0].shape[:2]
    backward = _one_each("directions", directions, xs)

    def one_sequence(_: Value, length: Value, *values: Value) -> Sequence[Value]:
        def step(index: Value, *values: Value) -> Sequence[Value]:
            results = tensors(body(*values))
            return [
                core.where(index < length, y, values[i] if i < count else 0) for i, y in enumerate(results)
            ]

        flipped = core.maximum(length - 1 - core.iota(steps), 0)
        rows = [
            core.gather(x, [flipped]) if back else x for x, back in zip(values[count:], backward, strict=True)
        ]
        return _scan(step, values[:count], rows)

    lengths = core.full([batch], steps, dtypes.INT64) if sequence_lens is None else sequence_lens
    lengths = check_lengths("sequence_lens", core.convert(lengths, dtypes.INT64), steps)
    return _scan(one_sequence, [], [lengths, *inputs])
