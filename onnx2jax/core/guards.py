"""Guards: the conditions on sizes that an expansion on bounded sizes assumes, and that each call checks.

Such an expansion serves many sizes with one graph, so it cannot prove all that it needs. Where a shape rule
would raise for some sizes, or an operator must choose by a size, it goes on and records a guard: a size
that must not be negative. At load, and on concrete sizes, there is no Guide and nothing is recorded.
"""

from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from onnx2jax.core.dim import Dim, Size
    from onnx2jax.core.graph import Value


class Guide(Protocol):
    def require(self, margin: "Dim") -> None:
        """Records that the graph is right only where `margin` ≥ 0."""

    def hint(self, size: "Dim") -> int:
        """The value of `size` in a typical call, which decides comparisons that cannot be proved."""

    def choose(self, condition: "Value") -> bool | None:
        """The value of a boolean in a typical call, recorded as a guard. None if data decides it."""

    def define(self, value: "Value") -> "Size":
        """The size that an integer scalar holds, as a new symbol if need be. If negative, a guard fails."""

    def is_defined(self, value: "Value") -> bool:
        """True if `define` would need no new symbol for `value`."""

    def bound_of(self, size: "Size") -> "Size":
        """A size that stands for the upper bound of `size`, whichever bounds the graph is padded to."""


guide: ContextVar[Guide | None] = ContextVar("guide", default=None)

# While this is set, `differ` adds a - b to it whenever it takes two sizes to be equal without a proof.
equalities: "ContextVar[set[Dim] | None]" = ContextVar("equalities", default=None)
