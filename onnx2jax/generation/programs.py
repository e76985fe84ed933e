"""A decoder's functions, for `jit`. Each maps one row's bounded program over the batch."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from onnx2jax.generation.cache import HISTORY, DecoderCache, recorded, updated
from onnx2jax.generation.graphs import NEW, DecoderGraphs, Reading, RowProgram
from onnx2jax.runtime.bounded.program import trace_bounded
from onnx2jax.runtime.executable import Bound
from onnx2jax.runtime.faults import marked
from onnx2jax.runtime.inputs import Slot, Tensor
from onnx2jax.runtime.keys import folded

_Result = TypeVar("_Result")


class Runners(NamedTuple):
    """The programs that a function needs, with their weights and random keys."""

    reader: Bound | None
    step: Bound | None
    keys: Mapping[Slot, Tensor]


def _over_rows(
    function: Callable[..., _Result], graphs: DecoderGraphs, runners: Runners, *batched: object
) -> _Result:
    """Maps a function over rows. A batch of one is not mapped, since its updates would become scatters."""

    def one(number: jax.Array, *row: object) -> _Result:
        return function(graphs, runners._replace(keys=folded(runners.keys, number)), *row)

    numbers = jnp.arange(len(jax.tree.leaves(batched)[0]), dtype=jnp.int32)
    if len(numbers) != 1:
        return jax.vmap(one)(numbers, *batched)
    result: _Result = jax.tree.map(lambda x: x[None], one(*jax.tree.map(lambda x: x[0], (numbers, *batched))))
    return result


def _run(
    program: RowProgram,
    bound: Bound | None,
    keys: Mapping[Slot, Tensor],
    tokens: jax.Array,
    row: DecoderCache,
) -> tuple[jax.Array, dict[str, jax.Array], jax.Array]:
    """Runs a row, and gives its logits, states and validity. A state is kept without a first axis of 1."""
    assert bound is not None
    (logits, *states), valid = trace_bounded(bound, *program.inputs(folded(keys, row.lengths), tokens, row))
    rows = (x[0] if x.shape[:1] == (1,) else x for x in states)
    return logits, dict(zip(program.call.written, rows, strict=True)), valid & row.valid_rows


def _read_row(
    reading: Reading,
    graphs: DecoderGraphs,
    runners: Runners,
    tokens: jax.Array,
    count: jax.Array,
    row: DecoderCache,
) -> tuple[jax.Array, DecoderCache]:
    """Reads the first `count` tokens: at once if the file can, and else in steps."""
    (program, taken), end = graphs.reader(reading, len(tokens)), row.lengths + count
    fits = (count >= 1) & (count <= len(tokens)) & (end <= graphs.setup.max_length)
    row = row._replace(valid_rows=row.valid_rows & fits)
    if program is None:
        shape, states = jax.eval_shape(partial(_step_row, graphs), runners, tokens[0], row)
        logits = jnp.zeros(shape.shape, shape.dtype)
        changes = DecoderCache({x: row.states[x] for x in states.states}, {}, {}, row.lengths, row.valid_rows)
    else:
        read = jnp.minimum(count, taken)
        sized = (
            row._replace(lengths=read) if reading.is_first else row._replace(sizes=row.sizes | {NEW: read})
        )
        logits, written, valid = _run(program, runners.reader, runners.keys, tokens[:taken], sized)
        changes = DecoderCache(written, {}, {}, row.lengths + read, valid)
    each = logits.reshape(-1, logits.shape[-1])[:taken]

    def follow(
        now: tuple[jax.Array, DecoderCache], token: jax.Array
    ) -> tuple[tuple[jax.Array, DecoderCache], jax.Array | None]:
        is_real = now[1].lengths < end
        scores, changes = _step_row(graphs, runners, jnp.where(is_real, token, 0), updated(row, now[1]))
        changes = changes._replace(states=now[1].states | changes.states)
        after = jax.tree.map(partial(jnp.where, is_real), (scores, changes), now)
        return after, jnp.where(is_real, scores, 0) if reading.all_logits else None

    if len(tokens) > taken:
        (logits, changes), later = lax.scan(follow, (logits, changes), tokens[taken:])
        each = each if later is None else jnp.concatenate([each, later])
    return marked(each if reading.all_logits else logits, changes.valid_rows), changes


def _step_row(
    graphs: DecoderGraphs, runners: Runners, token: jax.Array, row: DecoderCache
) -> tuple[jax.Array, DecoderCache]:
    logits, states, valid = _run(graphs.step, runners.step, runners.keys, token, row)
    return marked(logits, valid), DecoderCache(states, {}, {}, row.lengths + 1, valid)


def read_batch(
    graphs: DecoderGraphs,
    reading: Reading,
    runners: Runners,
    tokens: jax.Array,
    counts: jax.Array,
    cache: DecoderCache,
) -> tuple[jax.Array, DecoderCache]:
    """Reads `counts` tokens of each row. It gives the logits and what changes, which at first is all."""
    if reading.is_first:
        history = jnp.zeros((len(tokens), graphs.setup.max_length), jnp.int32)
        cache = cache._replace(others=cache.others | {HISTORY: history})
    logits, changes = _over_rows(partial(_read_row, reading), graphs, runners, tokens, counts, cache)
    changes = recorded(changes, cache, tokens)
    return logits, updated(cache, changes) if reading.is_first else changes


def step_batch(
    graphs: DecoderGraphs, runners: Runners, tokens: jax.Array, cache: DecoderCache
) -> tuple[jax.Array, DecoderCache]:
    """Reads one token for each row. It gives the logits and what changes."""
    logits, changes = _over_rows(_step_row, graphs, runners, tokens, cache)
    return logits, recorded(changes, cache, tokens[:, None])
