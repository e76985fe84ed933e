"""The expansion on bounded sizes: one symbolic graph for many calls, with the guards under which it is right.

Nothing is read. A size that depends on data becomes a symbol, defined by the value that holds it.
"""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import TypeVar

from onnx2jax import core
from onnx2jax.core import Dim, Item, ShapeError, Size, Undecided, Value
from onnx2jax.core.dim import limits_from
from onnx2jax.core.dtypes import INT64, Array
from onnx2jax.core.graph import origin
from onnx2jax.expand.nodes import Operators, naming
from onnx2jax.expand.symbolic import SymbolicExpansion
from onnx2jax.expand.walk import Expansion
from onnx2jax.padding import TYPICAL, Bounds, Definition, KnownSizes, symbols_of
from onnx2jax.reader import OnnxGraph, OnnxNode

_LONG = 400  # a size whose text has more characters gets a symbol of its own
_SPECIAL_SIZES = (1, 0)  # those that a model is likely to treat apart from the rest
_K = TypeVar("_K")
_V = TypeVar("_V")


class BoundedExpansion(SymbolicExpansion):
    """Expands a graph for all sizes up to their bounds, and records the guards that it relies on.

    It also serves as the `Resolver` of its scope, and as the `Guide` that settles comparisons of sizes. For
    those, `hints` has a typical value for each symbol of the inputs. New symbols are named as at load, so
    that `bounds=` can name them.
    """

    def __init__(self, custom: Operators, hints: Mapping[str, int]) -> None:
        super().__init__(custom)
        self.definitions: dict[str, Definition] = {}
        # Each size that must not be negative, and the claim that it is not.
        self.guards: dict[Dim, Value] = {}
        self.choices: list[Value] = []  # the other claims that sizes alone decide
        self.claims: list[Value] = []  # and those that data decides
        self._hints = hints
        self.symbols |= dict.fromkeys(hints, 1)
        self._defined: dict[Size, str] = {}  # by what they stand for
        self._scopes: dict[str, object] = {}  # the claims of the loop or branch in which each was defined
        self._guessed: list[str] = []  # the sizes that data decides, each time that a choice rests on one
        self._guesses: dict[str, int] = {}  # the typical value of such a size, where it is not its bound
        self._failed_at = 0  # the position in its graph of the node that last raised a ShapeError

    @contextmanager
    def guiding(self, key: Value, seeded_key: Value) -> Iterator[None]:
        token = core.guide.set(self)
        try:
            with core.within(core.Scope(self, key, seeded_key)):
                yield
        finally:
            core.guide.reset(token)

    def run(self, graph: OnnxGraph, given: Mapping[str, Item]) -> ChainMap[str, Item]:
        """Expands `graph`, and guesses again where a guess at a size that data decides makes it fail.

        The first guess is the size's bound. That may choose a path on which the model cannot run at all,
        such as a faulty branch for a rare case. A new guess is kept if the expansion gets further with it.
        """
        restorers, first_guess, outer = self._checkpoint(), len(self._guessed), self._guesses
        untried: list[dict[str, int]] = []
        furthest = -1
        try:
            while True:
                try:
                    return super().run(graph, given)
                except ShapeError as error:
                    if self._failed_at > furthest:
                        furthest, message = self._failed_at, str(error)
                        names = dict.fromkeys(self._guessed[first_guess:])
                        untried = [self._guesses | {x: n} for x in names for n in reversed(_SPECIAL_SIZES)]
                    if not untried:
                        raise ShapeError(message) from error.__cause__
                self._guesses = untried.pop()
                for restore in restorers:
                    restore()
        finally:
            self._guesses = outer

    def _checkpoint(self) -> list[Callable[[], None]]:
        """Functions that forget every symbol, guard and claim that is recorded from now on."""
        claims = core.current_scope().claims
        return [
            *map(_list_restorer, (self.choices, self.claims, [] if claims is None else claims)),
            *(_list_restorer(x.names) for x in self.definitions.values()),
            *(_list_restorer(x.limits) for x in self.definitions.values()),
            _list_restorer(self._guessed),
            _dict_restorer(self.definitions),
            _dict_restorer(self.guards),
            _dict_restorer(self.symbols),
            _dict_restorer(self._defined),
            _dict_restorer(self._scopes),
        ]

    def expand_node(self, node: OnnxNode, items: ChainMap[str, Item]) -> None:
        try:
            self._expand_abbreviated(node, items)
        except ShapeError:
            self._failed_at = self.frames[-1].position
            raise

    def _expand_abbreviated(self, node: OnnxNode, items: ChainMap[str, Item]) -> None:
        Expansion.expand_node(self, node, items)
        for name in node.outputs:
            if isinstance(y := items.get(name), Value) and any(len(str(n)) > _LONG for n in y.shape):
                with naming(node):
                    items[name] = core.reshape(y, list(map(self._abbreviated, y.shape)))

    def _abbreviated(self, size: Size) -> Size:
        """The size, or a new symbol for it if it is long, since later layers would make it too large."""
        if len(str(size)) <= _LONG:
            return size
        if size in self._defined:
            return core.symbol(self._defined[size])
        return self._new_size(core.constant(size), size, str(self.new_symbol("size")))

    def used(self, node: OnnxNode) -> Collection[str]:
        return Expansion.used(self, node)

    def read(self, value: Value, optional: bool) -> Array | None:
        raise Undecided("it needs a value that changes from call to call, and that is not just a size")

    def invent(self) -> Dim:
        raise Undecided("the shape of its result cannot be told from its operands' sizes")

    def rely_on(self, claim: Value) -> None:
        self.claims.append(claim)

    def require(self, margin: Dim) -> None:
        """Records the guard that `margin` is not negative.

        In a branch, or on a size from inside a loop, the guard is a claim of that body.
        """
        if margin in self.guards:
            return
        scope, order = core.current_scope(), list(self.definitions)
        for name, limit in limits_from(margin).items():
            later = order[order.index(name) :] if name in self._scopes else None
            if later and self._scopes[name] is scope.claims and symbols_of(limit).isdisjoint(later):
                self.definitions[name].limits.append(limit)
        claim = core.constant(margin) >= 0
        if scope.branch_start is None and all(self._scopes.get(name) is None for name in margin.symbols):
            self.guards[margin] = claim
        else:
            core.assume(claim)

    def hint(self, size: Dim) -> int:
        return self._typical().size(size)

    def _typical(self) -> KnownSizes:
        bounds = Bounds(self._hints, self.definitions, TYPICAL)

        def guess(name: str) -> int:
            if name in self._scopes:
                self._guessed.append(name)
            return self._guesses.get(name, bounds.of(name))

        return KnownSizes(self._hints, self.definitions, guess)

    def choose(self, condition: Value) -> bool | None:
        try:
            answer = bool(self._typical().compute(condition))
        except Undecided:
            return None
        claim = condition if answer else ~condition
        if core.current_scope().branch_start is None:
            self.choices.append(claim)
        else:
            core.assume(claim)
        return answer

    def define(self, value: Value) -> Size:
        meaning = core.element(value)
        if core.is_size(meaning):
            return meaning
        name = str(super().invent())
        if meaning in self._defined:
            self.definitions[self._defined[meaning]].names.append(name)
            return core.symbol(self._defined[meaning])
        return self._new_size(value, meaning, name)

    def _new_size(self, value: Value, meaning: Size, name: str) -> Dim:
        claims = core.current_scope().claims
        self.definitions[name] = definition = Definition(value, origin.get(), [name])
        self._scopes[name], whole = claims, core.convert(value, INT64)
        fits = (whole >= 0) & (whole <= self.bound_of(core.symbol(name)))
        if claims is None:
            definition.fits, self._defined[meaning] = fits, name
        else:
            claims.append(fits)
        return core.symbol(name)

    def is_defined(self, value: Value) -> bool:
        return core.is_size(meaning := core.element(value)) or meaning in self._defined

    def bound_of(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        name = f"bound({size})"
        self.definitions.setdefault(name, Definition(None, origin.get(), [], [size]))
        return core.symbol(name)


def _list_restorer(items: list[_V]) -> Callable[[], None]:
    length = len(items)

    def restore() -> None:
        del items[length:]

    return restore


def _dict_restorer(table: dict[_K, _V]) -> Callable[[], None]:
    saved = dict(table)

    def restore() -> None:
        table.clear()
        table.update(saved)

    return restore
