"""`Decoder`: a model that generates, with its cache, as pure functions of fixed shapes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import prod
from typing import Any, NoReturn, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from onnx2jax.core import DynamicShapeError, InputError, TensorType
from onnx2jax.generation import arguments, loops, programs
from onnx2jax.generation.beams import EarlyStopping, checked_beams, search
from onnx2jax.generation.cache import HISTORY, DecoderCache, updated
from onnx2jax.generation.calls import DecoderSetup
from onnx2jax.generation.conventions import Conventions, detect
from onnx2jax.generation.graphs import DecoderGraphs, Reading, RowProgram
from onnx2jax.generation.others import row_types, stacked_others
from onnx2jax.generation.sampling import check_tokens, checked_sampler
from onnx2jax.lowering.sharding import by_rows
from onnx2jax.model import Model
from onnx2jax.runtime.bounded.buckets import Buckets
from onnx2jax.runtime.bounded.resizing import cropped, refitted, resized
from onnx2jax.runtime.executable import Bound, jitted, run_checked
from onnx2jax.runtime.inputs import Tensor, in_trace, is_traced, moving_freely
from onnx2jax.runtime.keys import FIXED_KEY, KEY, SEEDED_KEY, Slots
from onnx2jax.runtime.store import Store, store_for

# The least bound of a prompt or a cache, and how many of its tokens cost as much as the rest of a call.
_PROMPT_SIZES, _CACHE_SIZES = (16, 64), (128, 1024)
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Structure:
    """A decoder without its model. It holds the store, which so lasts through JAX's transformations."""

    max_length: int
    conventions: Conventions
    store: Store = field(repr=False)


@jax.tree_util.register_pytree_with_keys_class
class Decoder:
    """Runs a language or speech decoder token by token. It is a pytree, whose leaves are the model's.

    Args:
        model: From `onnx2jax.load`.
        max_length: How many tokens the cache holds: the prompt, and all that follow.
        roles: `{input name: role}`, for inputs whose names do not tell. A role is "tokens", "mask",
            "positions", "past_length", "total_length", "last_position", "use_cache", "last_only" or "other".
        states: `{input name: output name}`, for parts of the cache that it does not pair by itself.
        logits: The name of that output.
    """

    model: Model
    max_length: int
    _static: _Structure

    def __init__(
        self,
        model: Model,
        max_length: int,
        *,
        roles: Mapping[str, str] | None = None,
        states: Mapping[str, str] | None = None,
        logits: str | None = None,
    ) -> None:
        if not isinstance(model, Model):
            raise InputError(f"Decoder takes a model from onnx2jax.load, not {type(model).__name__}")
        if not isinstance(max_length, int | np.integer) or max_length < 2:
            raise InputError(f"max_length is {max_length!r}, but must be an int of at least 2")
        conventions = detect(model._program, roles, states, logits)
        arguments.token_type(model._program, conventions)
        store = store_for((model._program.digest, int(max_length), conventions))
        vars(self).update(
            model=model, max_length=int(max_length), _static=_Structure(int(max_length), conventions, store)
        )

    @moving_freely
    def prefill(
        self,
        ids: ArrayLike,
        lengths: ArrayLike | None = None,
        *,
        rng_key: jax.Array | None = None,
        **others: object,
    ) -> tuple[jax.Array, DecoderCache]:
        """The logits after each prompt's last token, as [batch, vocabulary], and the cache.

        `ids` is [batch, n], padded on the right to the given `lengths`. `others` are the model's remaining
        inputs, such as `encoder_hidden_states`, which the cache carries on. `rng_key` is for a model that
        draws random numbers itself.
        """
        return self._read(*self._prompts(ids, lengths, None), None, others, self.max_length, rng_key)

    @moving_freely
    def extend(
        self,
        ids: ArrayLike,
        cache: DecoderCache | None = None,
        lengths: ArrayLike | None = None,
        *,
        rng_key: jax.Array | None = None,
        **others: object,
    ) -> tuple[jax.Array, DecoderCache]:
        """The logits after each of the tokens, as [batch, n, vocabulary], and the cache that has read them.

        Each row goes on from its own length in `cache`, or starts anew without one. The logits of padding
        are 0. The other arguments are as in `prefill`.
        """
        tokens, counts = self._prompts(ids, lengths, cache)
        logits, cache = self._read(tokens, counts, cache, others, self.max_length, rng_key, all_logits=True)
        shape = (*tokens.shape[:2], logits.shape[-1])
        return resized(shape, logits) if is_traced(logits) else cropped(logits, shape), cache

    @moving_freely
    def step(
        self, tokens: ArrayLike, cache: DecoderCache, *, rng_key: jax.Array | None = None
    ) -> tuple[jax.Array, DecoderCache]:
        """The logits after one more token for each row, and the next cache.

        Inside a compiled loop, or if `jax.jit` donates it, the cache is updated in place.
        """
        given = arguments.checked_tokens(self.model._program, "tokens", tokens, self._token, ("batch",))
        self._check_cache(cache, len(given))
        graphs = self._graphs(cache, self.max_length)
        logits, changes = self._run(programs.step_batch, [graphs], None, graphs.step, rng_key, given, cache)
        return logits, updated(cache, changes)

    @moving_freely
    def generate(
        self,
        ids: ArrayLike,
        steps: int,
        lengths: ArrayLike | None = None,
        stop: ArrayLike | Iterable[int] = (),
        temperature: ArrayLike = 0.0,
        top_k: int | None = None,
        top_p: ArrayLike | None = None,
        rng_key: jax.Array | None = None,
        *,
        cache: DecoderCache | None = None,
        process: loops.Process | None = None,
        embed: loops.Embed | None = None,
        beams: int = 1,
        length_penalty: float = 1.0,
        early_stopping: EarlyStopping = False,
        **others: object,
    ) -> jax.Array:
        """The next `steps` tokens of each prompt, as [batch, steps], from one compiled loop.

        A row that reaches a token in `stop` repeats it, and the loop ends once all have. A `temperature`
        above 0 samples, and needs `rng_key`. Under a trace, a row that is not valid gives -1 from there on.

        Args:
            cache: What came before `ids`.
            process: A rule `(logits, tokens, lengths) -> logits`. `tokens` has each row's ids so far.
            embed: A function from [batch] ids to their embeddings, for a file that takes those.
            beams: Above 1, it searches with so many sequences for each row, and returns the best.
            length_penalty: The power of its length by which a beam's log-probability is divided.
            early_stopping: Whether a search ends once it has `beams` finished sequences. With "never" it goes
                on until no better one is possible, and by default until none is likely.
        """
        request = arguments.checked_request(self._token, steps, stop, process, embed)
        sampler = checked_sampler(temperature, top_k, top_p, rng_key)
        settings = checked_beams(beams, length_penalty, early_stopping)
        if beams > 1 and sampler.key is not None:
            raise InputError("a beam search does not sample: leave out either beams or temperature")
        tokens, counts = self._prompts(ids, lengths, cache)
        longest = _longest(counts, cache)
        needed = (longest or tokens.shape[1]) + steps - 1  # the last token is never fed
        if needed > self.max_length and longest:
            raise InputError(
                f"a prompt of {longest} tokens and {steps} steps need a max_length of {needed}, "
                f"but it is {self.max_length}"
            )
        if steps == 0:
            return jnp.zeros((len(tokens), 0), np.int32)
        room = self.max_length
        if cache is None:  # a step's attention costs as much as the cache is long
            room = min(self._bound("cache", min(max(needed, 2), room), _CACHE_SIZES), room)
        logits, cache = self._read(tokens, counts, cache, others, room, rng_key)
        width = steps if steps == 1 or is_traced(logits) else room  # so that other counts share the program
        graphs, rest = self._graphs(cache, room), (cache, request, settings if beams > 1 else sampler)
        step, loop = graphs.step if width > 1 else None, search if beams > 1 else loops.sample
        # Tokens have no derivative, and JAX could not take one through the loop.
        new = self._run(loop, [graphs, width], None, step, rng_key, logits, *rest, has_derivative=False)
        if is_traced(new):
            return new[:, :steps]
        new = cropped(new, (len(tokens), steps))
        if new.is_fully_addressable:
            check_tokens(np.asarray(new), np.asarray(cache.lengths))
        return new

    @property
    def _token(self) -> TensorType:
        return arguments.token_type(self.model._program, self._static.conventions)

    def _prompts(
        self, ids: ArrayLike, lengths: ArrayLike | None, cache: DecoderCache | None
    ) -> tuple[Tensor, Tensor]:
        tokens = arguments.checked_tokens(self.model._program, "ids", ids, self._token, ("batch", "length"))
        counts = arguments.checked_lengths(lengths, *tokens.shape[:2])
        if cache is not None:
            self._check_cache(cache, len(tokens))
        if not is_traced(tokens) and (longest := _longest(counts, cache) or 0) > self.max_length:
            what = "a prompt" if cache is None else "with those in the cache, a row"
            raise InputError(f"{what} has {longest} tokens, but max_length is {self.max_length}")
        return tokens, counts

    def _check_cache(self, cache: object, batch: int) -> None:
        if not isinstance(cache, DecoderCache):
            raise InputError(f"expected a cache from prefill, step or extend, not {type(cache).__name__}")
        if cache.lengths.shape != (batch,):
            raise InputError(
                f"there are {batch} rows of tokens, but the cache has {list(cache.lengths.shape)}"
            )
        sizes = {name: x.size // batch for name, x in cache.states.items()}
        wanted = {name: prod(shape) for name, shape in self._graphs(cache, self.max_length).buffers.items()}
        if sizes != wanted or np.shape(cache.others.get(HISTORY, ())) != (batch, self.max_length):
            raise InputError("the cache is from another model, or from a decoder with another max_length")

    def _bound(self, what: str, length: int, sizes: tuple[int, int] = _PROMPT_SIZES) -> int:
        """The bucket for the length of a prompt, a cache or another input."""
        if length == 1 or not self.model._program.options.buckets:
            return length
        buckets = self._static.store.planned((Buckets, what), partial(Buckets.linear, sizes[1]))
        return buckets.choose((max(length, sizes[0]),))[0]

    def _other_bound(self, axis: str, length: int) -> int | None:
        """The bucket for another input's axis, or None for its first size: some never change."""
        is_first = self._static.store.planned(axis, lambda: length) == length
        return None if is_first or not self.model._program.options.buckets else self._bound(axis, length)

    def _read(
        self,
        tokens: Tensor,
        counts: Tensor,
        cache: DecoderCache | None,
        others: Mapping[str, object],
        room: int,
        key: object,
        *,
        all_logits: bool = False,
    ) -> tuple[jax.Array, DecoderCache]:
        """Reads several tokens for each row, onto a cache or into a new one of length `room`."""
        if cache is not None and others:
            raise InputError(f'the cache already carries the other inputs, so leave out "{min(others)}"')
        start, reading = cache or self._empty_cache(len(tokens), others), Reading(cache is None, all_logits)
        if is_traced(tokens) or is_traced(counts) or (all_logits and in_trace()):
            tokens = tokens[:, :room]
        else:
            bound = min(self._bound("prompt", int(counts.max())), room)
            tokens = refitted(tokens, (len(tokens), bound, *tokens.shape[2:]))
        graphs = self._graphs(start, room)
        reader, taken = graphs.reader(reading, tokens.shape[1])
        step = graphs.step if taken < tokens.shape[1] else None
        logits, after = self._run(
            programs.read_batch, [graphs, reading], reader, step, key, tokens, counts, start
        )
        if not is_traced(after.valid_rows) and after.valid_rows.is_fully_addressable:
            for row in np.flatnonzero(np.asarray(start.valid_rows) & ~np.asarray(after.valid_rows))[:1]:
                own = (tokens, counts, start._replace(states={}))
                self._refuse(graphs, *jax.tree.map(lambda x, row=row: np.asarray(x)[row], own))
        return logits, after if cache is None else updated(cache, after)

    def _empty_cache(self, batch: int, others: Mapping[str, object]) -> DecoderCache:
        program, conventions = self.model._program, self._static.conventions
        stacks, sizes = stacked_others(program, conventions, others, batch, self._other_bound)
        return DecoderCache({}, stacks, sizes, np.zeros(batch, np.int32), np.ones(batch, bool))  # type: ignore[arg-type]

    def _refuse(self, graphs: DecoderGraphs, tokens: Tensor, count: Tensor, row: DecoderCache) -> NoReturn:
        """Raises the error of a row whose result is not valid, which it looks for in the tokens alone."""
        store, options = self._static.store, self.model._program.options
        keys = dict.fromkeys((KEY, SEEDED_KEY), FIXED_KEY)
        for piece in [tokens] if graphs.takes_prompts else tokens[: int(count), None]:
            prompt, _ = graphs.reader(Reading(is_first=True, all_logits=False), len(piece))
            assert prompt is not None
            tensors, sizes = prompt.inputs(keys, piece, row._replace(lengths=jnp.minimum(count, len(piece))))
            inputs = [*tensors, np.array(sizes, np.int32)]
            run_checked(
                store, options, prompt.bounded.executable(store, options), self.model._weights, inputs
            )
        raise DynamicShapeError(
            f"the model cannot run on a prompt of {row.lengths + count} tokens. Call it directly to see why"
        )

    def _graphs(self, cache: DecoderCache, room: int) -> DecoderGraphs:
        program, conventions = self.model._program, self._static.conventions
        others, bounds = row_types(program, cache.others, cache.sizes)
        setup = DecoderSetup(program, conventions, room, self._token, others, bounds, jax.enable_x64.value)
        return self._static.store.planned(setup, partial(DecoderGraphs, setup), 8 * len(program.graph.nodes))

    def _run(
        self,
        function: Callable[..., _Result],
        static: Sequence[object],
        reader: RowProgram | None,
        step: RowProgram | None,
        key: object,
        rows: Tensor,
        *rest: object,
        has_derivative: bool = True,
    ) -> _Result:
        """Compiles and runs a function of a batch. Weights are prepared outside it, and so only once."""
        store, model, slots = self._static.store, self.model, Slots({}, key)

        def bind(program: RowProgram) -> Bound:
            executable = program.bounded.executable(store, model._program.options)
            return executable.bound(model._weights, [rows], is_direct=not in_trace())

        keys = {slot: slots[slot] for x in (reader, step) if x for slot in x.call.model.keys}
        bound = [bind(x) if x else None for x in (reader, step)]
        fixed, runners = (function, has_derivative, *static), programs.Runners(bound[0], bound[1], keys)
        own = [f for x in rest if isinstance(x, loops.Request) for f in (x.process, x.embed) if f]
        run: Callable[..., object] = partial(_by_rows, fixed)
        if not (own and in_trace()):  # where the caller's functions may hold tracers, which must not be kept
            uses = list(filter(None, bound))
            run = jitted(store, _by_rows, [fixed], uses, rows.shape, jax.tree.structure(own))
        return cast(_Result, run(runners, rows, *rest))

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Model]], _Structure]:
        return [(jax.tree_util.GetAttrKey("model"), self.model)], self._static

    @classmethod
    def tree_unflatten(cls, static: _Structure, children: Sequence[Model]) -> "Decoder":
        decoder = object.__new__(cls)
        vars(decoder).update(model=children[0], max_length=static.max_length, _static=static)
        return decoder

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Decoder never changes: make another with Decoder(model, max_length)")

    def __repr__(self) -> str:
        found = self._static.conventions
        inputs = [f"{found.tokens}: tokens", *(f"{name}: {role}" for name, role in found.made)]
        inputs += [f"{name}: other" for name in found.others]
        inputs += [f"{name}: state, from {output}" for name, output in found.states[:4]]
        inputs += [f"... and {len(found.states) - 4} more states"] if found.states[4:] else []
        lines = [f"Decoder(max_length={self.max_length})", *(f"  in  {x}" for x in inputs)]
        return "\n".join([*lines, f"  out {found.logits}: logits"])


def _by_rows(fixed: tuple[Any, ...], *operands: object) -> object:
    function, has_derivative, *static = fixed
    return by_rows(
        partial(function, *static), *(operands if has_derivative else jax.lax.stop_gradient(operands))
    )


def _longest(counts: Tensor, cache: DecoderCache | None) -> int | None:
    """The most tokens that a row has once it has read `counts` more, or None if that is not known here."""
    if is_traced(counts) or (cache and (is_traced(cache.lengths) or not _is_at_hand(cache.lengths))):
        return None
    return int(np.max(counts + (np.asarray(cache.lengths) if cache else 0)))


def _is_at_hand(x: Tensor) -> bool:
    return not isinstance(x, jax.Array) or x.is_fully_addressable
