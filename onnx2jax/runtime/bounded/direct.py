"""Decides which direct calls run in buckets, and for which of their axes.

The first sizes get exact programs, as does a size that keeps coming back. All others share buckets, if the
model can be padded. A call whose result in a bucket is not valid is repeated exactly, so no error is lost.
"""

import threading
from collections import deque
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

import jax

from onnx2jax import core
from onnx2jax.core import TensorType
from onnx2jax.runtime.inputs import Forms, Signature, is_sharded
from onnx2jax.runtime.keys import Slots
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.store import Lru
from onnx2jax.runtime.weights import Weights

if TYPE_CHECKING:
    from onnx2jax.runtime.bounded.staged import StagedModel

EXACT_FIRST = 2
# A size earns an exact program when so many of the latest calls in buckets had it.
RETURNS, _LATEST = 8, 64
_MAX_PATTERNS, _MAX_EXACT = 16, 1024
_MAX_VARIANTS = 4  # of one pattern, where an operator chooses by a size
# Once so many more results were not valid than were, only one call in so many still tries a bucket.
_MAX_FAILURES = 8

_Axis: TypeAlias = tuple[str, int]


@dataclass
class _Pattern:
    """The expansions for one choice of the axes that vary."""

    forms: Forms
    variants: list["StagedModel"] = field(default_factory=list)
    is_exact: bool = False  # it cannot be padded, or has nothing to pad
    failures: float = 0

    def variant(self, program: Program, sizes: Mapping[str, int]) -> "StagedModel | None":
        from onnx2jax.runtime.bounded.program import expand_bounded
        from onnx2jax.runtime.bounded.staged import StagedModel

        if self.is_exact or self.failures > _MAX_FAILURES:
            self.failures -= 1 / _MAX_FAILURES
            return None
        found = next((model for model in self.variants if model.serves(sizes)), None)
        if found is None and len(self.variants) < _MAX_VARIANTS:
            expanded = expand_bounded(program, self.forms, dict(sizes))
            self.is_exact = not sizes and not expanded.guarded.definitions and not expanded.guarded.claims
            # If it does not serve the sizes that it was made for, they are wrong. The exact call says so.
            if not self.is_exact and (model := StagedModel(expanded, dict(sizes))).serves(sizes):
                self.variants.append(found := model)
        return found


class _Axes:
    """Tells which axes of the inputs vary, and which of those vary together."""

    def __init__(self) -> None:
        # Axes have one label while they have always had one size. It is negative once that size has changed.
        self._labels: dict[_Axis, int] = {}
        self._sizes: dict[_Axis, int] = {}

    def symbolic(self, signature: Signature) -> tuple[Forms, dict[str, int]]:
        """The forms with a symbol for each group of axes that vary together, and the values of those.

        A size of 0 or 1 stays a number, since operators treat those differently.
        """
        types = {name: form for name, form in signature[0] if isinstance(form, TensorType)}
        now = {(name, i): int(size) for name, x in types.items() for i, size in enumerate(x.shape)}
        groups: dict[tuple[int, int], int] = {}
        for axis, size in now.items():
            label = self._labels.get(axis, 0)
            varies = label < 0 or self._sizes.get(axis, size) != size
            number = groups.setdefault((label, size), len(groups) + 1)
            self._labels[axis], self._sizes[axis] = -number if varies else number, size
        names: dict[int, str] = {}
        sizes: dict[str, int] = {}

        def size_of(axis: _Axis) -> core.Size:
            if self._labels[axis] > 0 or now[axis] < 2:
                return now[axis]
            name = names.setdefault(self._labels[axis], f"{axis[0][-100:]}_dim{axis[1]}_{len(names)}")
            sizes[name] = now[axis]
            return core.symbol(name, low=2)

        shapes = {name: tuple(size_of((name, i)) for i in range(len(x.shape))) for name, x in types.items()}
        forms = (
            (name, TensorType(types[name].dtype, shapes[name]) if name in types else form)
            for name, form in signature[0]
        )
        return tuple(forms), sizes


class DirectCalls:
    """Chooses between an exact plan and buckets, by what the calls of a model have shown so far."""

    def __init__(self) -> None:
        self.obstacle: str | None = None  # why the model could not be padded, the last time that it was tried
        self._lock = threading.RLock()
        self._axes, self._plans = _Axes(), 0
        self._exact: Lru[Signature, list[None]] = Lru(_MAX_EXACT)  # with an item for each time it was planned
        self._latest = deque[tuple[Signature, Hashable]](maxlen=_LATEST)  # in buckets, with the sizes found
        self._patterns: Lru[tuple[Forms, bool], _Pattern] = Lru(_MAX_PATTERNS)

    def note_planning(self, signature: Signature) -> None:
        """Counts an exact plan. A signature that needs a second has sizes that depend on data."""
        with self._lock:
            self._plans += 1
            self._exact.add(signature, []).append(None)

    def run_in_buckets(
        self, program: Program, weights: Weights, signature: Signature, slots: Slots
    ) -> Sequence[object] | None:
        """The outputs of a call, or None if it should run exactly."""
        if (plans := self._exact.get(signature)) is not None and len(plans) < 2:
            return None
        if jax.debug_nans.value or jax.debug_infs.value:  # JAX would stop at what the padding holds
            return None
        if weights.is_sharded or any(map(is_sharded, slots.values())):
            return None
        with self._lock:
            forms, sizes = self._axes.symbolic(signature)
            if self._plans < EXACT_FIRST:
                return None
            pattern = self._patterns.add((forms, signature[1]), _Pattern(forms))
        try:
            model = pattern.variant(program, sizes)
            with jax.core.eval_context():
                outputs = None if model is None else model.run(program, weights, slots, sizes)
        except core.InputError:  # the call lacks a key
            raise
        except core.Error as error:
            self.obstacle, pattern.is_exact = str(error), True
            return None
        if model is not None:
            pattern.failures = max(pattern.failures + (1 if outputs is None else -1), 0)
        if outputs is not None:
            self._note(signature, tuple(sizes.values()))
        return outputs

    def _note(self, signature: Signature, found: Hashable) -> None:
        """Counts a call in buckets, and gives a signature that keeps coming back an exact plan."""
        with self._lock:
            self._latest.append((signature, found))
            own = [sizes for other, sizes in self._latest if other == signature]
            if own[-RETURNS:].count(found) == RETURNS:
                self._exact.add(signature, []).clear()
                self._latest = deque((x for x in self._latest if x[0] != signature), maxlen=_LATEST)
