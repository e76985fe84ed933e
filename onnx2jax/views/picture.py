"""Draws a model's blocks as SVG. Graphviz does the layout."""

import html
from collections import Counter
from collections.abc import Sequence

from onnx2jax.core import Error, Shape
from onnx2jax.core.text import plain
from onnx2jax.runtime.program import Program
from onnx2jax.surgery.outline import Block, outline_of
from onnx2jax.surgery.tree import places_of

_COLORS = ("#cfe2f7", "#fde3bd", "#d3edd0", "#ebd5f0", "#f9d4d4", "#f5f0b8", "#cdeeec")
_PLAIN, _GREY = "#f1f1f1", "#555555"
_MAX_TEXT, _MAX_SIZE, _MAX_APART = 44, 20, 3
_STYLE = {
    "fontname": "Helvetica",
    "fontsize": "11",
    "color": "#777777",
    "margin": "0.16,0.06",
    "height": "0.3",
}


class NoGraphvizError(Error):
    """The library that lays out pictures is not installed."""


def picture(program: Program) -> str:
    try:
        import pygraphviz
    except ImportError:
        raise NoGraphvizError("a picture needs Graphviz: pip install 'onnx2jax[pictures]'") from None
    blocks, edges = outline_of(program, places_of(program)[1])
    graph = pygraphviz.AGraph(directed=True, ranksep="0.25", nodesep="0.3", bgcolor="white")
    graph.node_attr.update(_STYLE)
    graph.edge_attr.update(color="#777777", arrowsize="0.6")
    # Blocks that differ only in their sizes share a colour.
    counts = Counter(x.form for x in blocks for _ in x.layers if x.size)
    colors = {form: _COLORS[i % len(_COLORS)] for i, form in enumerate(x for x in counts if counts[x] > 1)}
    ids: dict[Block | str, str] = {}
    for block in blocks:
        ids[block] = f"block{len(ids)}"
        look = {"shape": "box3d" if block.layers[1:] else "box", "fillcolor": colors.get(block.form, _PLAIN)}
        graph.add_node(ids[block], label=_block_label(block), style="filled", **look)
    shapes = {x.name: x.shape for specs in program.signature for x in specs}
    for names in _ends(edges):
        ids |= dict.fromkeys(names, f"end{len(ids)}")
        title = _text(names[0]) + (f" and {len(names) - 1} more" if names[1:] else "")
        graph.add_node(
            ids[names[0]], label=_label(title, _shape(shapes.get(names[0]))), shape="box", style="rounded"
        )
    graph.add_edges_from((ids[a], ids[b]) for a, b in edges)
    svg: str = graph.draw(format="svg", prog="dot").decode()
    return svg[svg.index("<svg") :]


def _ends(edges: Sequence[tuple[Block | str, Block | str]]) -> list[list[str]]:
    """The inputs and outputs. Many with the same neighbours, as a cache has, make one group."""
    neighbours: dict[str, list[tuple[int, Block | str]]] = {}
    for edge in edges:
        for side, end in enumerate(edge):
            if isinstance(end, str):
                neighbours.setdefault(end, []).append((side, edge[1 - side]))
    groups: dict[object, list[str]] = {}
    for name, own in neighbours.items():
        groups.setdefault(frozenset(own), []).append(name)
    return [x for names in groups.values() for x in ([names] if names[_MAX_APART:] else [[n] for n in names])]


def _text(text: str) -> str:
    """Text for a label, in which Graphviz would read markup and backslashes."""
    text = plain(text)
    return (
        html.escape(text if len(text) <= _MAX_TEXT else f"…{text[1 - _MAX_TEXT :]}").replace("\\", "\\\\")
        or " "
    )


def _shape(shape: Shape | None) -> str:
    sizes = (text if len(text := str(n)) <= _MAX_SIZE or text.isidentifier() else "…" for n in shape or ())
    return "?" if shape is None else f"[{', '.join(map(_text, sizes))}]"


def _label(title: str, *details: str) -> str:
    lines = "".join(f'<br/><font color="{_GREY}" point-size="10">{x}</font>' for x in details)
    return f"<<b>{title}</b>{lines}>"


def _block_label(block: Block) -> str:
    count = len(block.layers)
    weights = f"{block.size:,} weights{' each' * (count > 1)}"
    return _label(
        _text(block.name) + f" × {count}" * (count > 1),
        _shape(block.output.shape),
        *[weights] * bool(block.size),
    )
