"""What a rewrite is, and how one is applied to a graph.

A rewrite is a function of a node, whose operands are rewritten already, and of the node's Site. It
matches a pattern, and returns the node's new result. It returns None if the pattern does not match, and
`Declined` if it does but the plain form is better.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias, TypeVar

from onnx2jax import core
from onnx2jax.core import Graph, Node, Op, Value
from onnx2jax.core.rebuilding import WITH_BODIES
from onnx2jax.rewrite.target import Target


@dataclass(frozen=True)
class Declined:
    reason: str


@dataclass
class Site:
    """What a rewrite knows besides its node: the target, and how values are used in the graph or body."""

    target: Target
    memo: dict[Hashable, Sequence[Value]] = field(default_factory=dict)  # one pass's notes on this graph
    users: dict[Value, list[Node | None]] = field(default_factory=dict)  # None is a use outside this graph

    def used_once(self, x: Value) -> bool:
        """True if `x` has at most one use. A value that this rewrite has just made counts as used once."""
        return len(self.users.get(x, ())) <= 1

    @cached_property
    def functions(self) -> set[str]:
        """The names of the unary functions in the graph. A pattern that has another need not be tried."""
        return {x.op.name for x in self.users if isinstance(x.op, core.Unary)}


Rewrite: TypeAlias = Callable[[Node, Site], Value | Sequence[Value] | Declined | None]
_Rewrite = TypeVar("_Rewrite", bound=Rewrite)
_KINDS: dict[Rewrite, tuple[type[Op], ...]] = {}


def only_on(*kinds: type[Op]) -> Callable[[_Rewrite], _Rewrite]:
    """Says which kinds of op a rewrite can match, so that a pass asks it about no others."""

    def noted(rewrite: _Rewrite) -> _Rewrite:
        _KINDS[rewrite] = kinds
        return rewrite

    return noted


@dataclass(frozen=True)
class Note:
    """A record that a rewrite fired on a node, or of why it declined."""

    rewrite: str
    subject: str  # the kind of op, or a composite's meaning
    origin: str
    declined: str | None


def apply_rewrite(graph: Graph, rewrite: Rewrite, target: Target, notes: list[Note] | None = None) -> Graph:
    """Applies a rewrite in one pass over the graph and the bodies in it, operands first."""
    kinds = _KINDS.get(rewrite, (Op,))
    if not any(issubclass(kind, kinds) for kind in graph.kinds):
        return graph

    def make_rule(body: Graph) -> core.Rule:
        users = (site := _site(body, target)).users

        def rule(old: Node, operands: Sequence[Value]) -> Sequence[Value]:
            results = core.rebuild(old, operands, make_rule)
            if results is not old.outputs:
                for i, y in enumerate(results):
                    users[y] = users.get(old.outputs[i], [])
            if not results or not isinstance((node := results[0].node).op, kinds):
                return results
            if (answer := rewrite(node, site)) is None:
                return results
            if notes is not None:
                subject = type(node.op.meaning if isinstance(node.op, core.Composite) else node.op).__name__
                reason = answer.reason if isinstance(answer, Declined) else None
                notes.append(Note(rewrite.__name__, subject, old.origin, reason))
            if isinstance(answer, Declined):
                return results
            results = [answer] if isinstance(answer, Value) else answer
            users.update((y, users.get(before, [])) for before, y in zip(old.outputs, results, strict=True))
            return results

        return rule

    def matches(body: Graph) -> bool:
        """A search for one match, which is much quicker than a pass that changes nothing."""
        site, own = _site(body, target), body.nodes_of(*kinds)
        inner = (x for node in body.nodes_of(*WITH_BODIES) for x in node.op.bodies.values())
        return any(rewrite(node, site) is not None for node in own) or any(map(matches, inner))

    return core.apply_rule(graph, make_rule) if matches(graph) else graph


def _site(body: Graph, target: Target) -> Site:
    return Site(target, users=body.users | {x: [*body.users.get(x, ()), None] for x in body.inputs})
