"""Where a call's time goes, by layer and by node."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx2jax.core import Graph
from onnx2jax.core.text import duration, table
from onnx2jax.measuring import timing
from onnx2jax.model import Model
from onnx2jax.runtime.exact import exact_run
from onnx2jax.surgery.outline import Block, outline_of
from onnx2jax.surgery.tree import places_of
from onnx2jax.views.flops import flops_by_node
from onnx2jax.views.stages import forward_stages, gradient_stage
from onnx2jax.views.traces import node_seconds

_OUTSIDE, _UNNAMED = "(outside XLA's operations)", "(of no node)"
_SHOWN = 15  # rows of nodes


class Row(NamedTuple):
    name: str
    seconds: float
    flops: int  # in products and convolutions
    operator: str = ""  # of a node

    @property
    def gflops_per_second(self) -> float | None:
        return self.flops / self.seconds / 1e9 if self.flops and self.seconds else None


@dataclass(frozen=True, repr=False)
class Profile:
    """The time of one call. The rows of `layers`, and those of `nodes`, each add up to `seconds`."""

    seconds: float
    layers: Sequence[Row]  # in the model's order
    nodes: Sequence[Row]  # the slowest first

    def as_dict(self) -> dict[str, object]:
        """The same as plain data, for JSON."""
        layers, nodes = (
            [{**x._asdict(), "gflops_per_second": x.gflops_per_second} for x in rows]
            for rows in (self.layers, self.nodes)
        )
        return {"seconds": self.seconds, "layers": layers, "nodes": nodes}

    def __repr__(self) -> str:
        rest = self.nodes[_SHOWN:]
        nodes = [*self.nodes[:_SHOWN], *[_total(f"{len(rest):,} more", rest)] * bool(rest)]
        layers = [*self.layers, _total("total", self.layers)]
        return "\n".join([*self._table("layer", layers), "", *self._table("node", nodes)])

    def _table(self, label: str, rows: Iterable[Row]) -> list[str]:
        def cells(x: Row) -> list[str]:
            name, rate = f"{x.name} ({x.operator})" if x.operator else x.name, x.gflops_per_second
            return [
                name,
                duration(x.seconds),
                f"{x.seconds / self.seconds:.1%}",
                f"{rate:,.1f}" if rate else "",
            ]

        return table([[label, "time", "share", "GFLOP/s"], *map(cells, rows)])


def _total(name: str, rows: Sequence[Row]) -> Row:
    return Row(name, sum(x.seconds for x in rows), sum(x.flops for x in rows))


def profile(model: Model, inputs: Mapping[str, object], *, grad: bool) -> Profile:
    """Times a call, and shares that time out as JAX's profiler finds it spent."""
    program = model._program
    if grad:
        stages = [gradient_stage(model, inputs)]
        graphs: list[Graph] = [x.graph for x in exact_run(program, model._weights, inputs).steps]
    else:
        stages, graphs = forward_stages(model, inputs)
    nodes = {x.name: x for x in program.graph.all_nodes()}
    whole = stages[0].call if grad else timing.awaited(model.run, inputs)
    seconds = timing.race({"call": whole}, timing.Schedule(3, 0.15))["call"].seconds
    times, profiled = Counter[str](), 0.0
    for stage in stages:
        stage.call()
        own, total = node_seconds(stage.call, stage.compiled.as_text() or "", nodes)
        times.update({name: x * stage.runs for name, x in own.items()})
        profiled += total * stage.runs
    # The profiler slows a call down. Only a call of several stages has work beyond them.
    scale = seconds / profiled if stages and (profiled > seconds or not stages[1:]) else 1
    flops = sum((flops_by_node(x, times, grad=grad) for x in graphs), Counter[str]())
    rows = {
        name: Row(name or _UNNAMED, time * scale, flops[name], nodes[name].op_type if name else "")
        for name, time in times.items()
    }
    outside = Row(_OUTSIDE, max(seconds - sum(x.seconds for x in rows.values()), 0), 0)
    by_node = sorted([*rows.values(), outside], key=lambda x: -x.seconds)
    layers = [x for block in outline_of(program, places_of(program)[1]).blocks for x in _layers(block, rows)]
    return Profile(
        seconds, [*layers, *[_total(_UNNAMED, list(rows.values()))] * bool(rows), outside], by_node
    )


def _layers(block: Block, rows: dict[str, Row]) -> list[Row]:
    """A row for each layer of a block, from the `rows` of its nodes, which it takes out."""
    found = []
    for layer in block.layers:
        inner = (x for node in layer.nodes for body in node.subgraphs for x in body.all_nodes())
        found.append(_total(layer.name, [rows.pop(x.name) for x in (*layer.nodes, *inner) if x.name in rows]))
    is_loop = found[1:] and not any(x.seconds for x in found[1:])  # its operations have the first one's names
    return [_total(f"{block.name} × {len(found)}", found)] if is_loop else found
