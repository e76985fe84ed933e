"""Shows the tree of modules, as a table for a terminal and as HTML for a notebook."""

from __future__ import annotations

import html
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from onnx2jax.core import dtypes
from onnx2jax.core.dtypes import dtype_name
from onnx2jax.core.text import plain, table
from onnx2jax.reader.exporters import path_of
from onnx2jax.runtime.program import Program, check_names
from onnx2jax.runtime.specs import TensorSpec
from onnx2jax.surgery.outline import Block, outline_of
from onnx2jax.surgery.tree import Module, Tensor, Weight, module_tree, places_of

_HEADINGS = ("module", "shape", "weights", "name of the weight or the tensor")
_MAX_MEMBERS = 40  # of one module, in a terminal
_MAX_NAMES = 8  # after one reason, in a terminal
_MAX_OPEN_ROWS = 60  # in a notebook
_MAX_SHAPE = 48  # characters
_STYLE = """<style>
.onnx2jax-tree {font: 12px/1.6 monospace; overflow-x: auto; white-space: pre}
.onnx2jax-tree summary {cursor: pointer; display: block}
.onnx2jax-tree summary::-webkit-details-marker {display: none}
.onnx2jax-tree summary::before {content: "+ "}
.onnx2jax-tree details[open] > summary::before {content: "- "}
.onnx2jax-tree div::before {content: "  "}
.onnx2jax-tree summary:hover, .onnx2jax-tree div:hover {background: #8882}
</style>"""


class Layers(NamedTuple):
    """A run of layers that are equal but for their weights."""

    name: str
    repeats: int
    output: TensorSpec
    weights: int  # the elements of each one's
    like: str | None  # an earlier run from which it differs only in its sizes


def summarize(program: Program) -> Summary:
    paths, modules = places_of(program)
    return Summary(module_tree(program, paths, modules), outline_of(program, modules).blocks)


@dataclass(frozen=True, repr=False)
class Summary:
    """The modules of a model, with the names, shapes and sizes of their weights and outputs.

    Printed, it shows one of each kind of repeated layer. `summary["encoder.layer.3"]` is the summary of
    one module, and also lists every tensor inside it.
    """

    _module: Module
    _blocks: Sequence[Block] = ()

    @property
    def layers(self) -> list[Layers]:
        """The layers that occur more than once, as found from the graph's structure, in their order."""
        forms, found = Counter(x.form for x in self._blocks for _ in x.layers), list[Layers]()
        firsts: dict[object, Block] = {}
        for x in (x for x in self._blocks if x.size and forms[x.form] > 1):
            like = None if (first := firsts.setdefault(x.form, x)) is x else first.name
            found.append(Layers(x.name, len(x.layers), x.output, x.size, like))
        return found

    @property
    def output(self) -> TensorSpec | None:
        """The last tensor that the module hands on. It is None for the whole model, and inside a subgraph."""
        return self._module.output

    @property
    def weights(self) -> dict[str, TensorSpec]:
        """The weights of the module and its children, by their keys in `params` and `buffers`."""
        return {x.spec.name: x.spec for x in self._module.weights}

    @property
    def not_params(self) -> dict[str, str]:
        """For each float tensor here that is stored in the file and is not a param, the reason why."""
        return dict(self._module.reasons)

    @property
    def modules(self) -> dict[str, Summary]:
        """All modules inside this one, by their names relative to it."""
        return {".".join(x.path[len(self._module.path) :]): Summary(x) for x in _descendants(self._module)}

    def __getitem__(self, name: str) -> Summary:
        inside, name = self.modules, ".".join(path_of(str(name)))
        check_names("the model has no module", [name], inside)
        return inside[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.modules)

    def __repr__(self) -> str:
        return "\n".join([*self.lines(), self._totals()])

    def lines(self) -> list[str]:
        """The table, and the reasons why float tensors are not params."""
        rows = [row for top in self._rows() for row in _shown(top)]
        columns = _Columns.of(rows)
        return [
            columns.line(_HEADINGS),
            *(columns.line(row.cells) for row in rows),
            *self._layer_lines(),
            *self._reasons(_MAX_NAMES),
        ]

    def _repr_html_(self) -> str:
        rows = self._rows(is_whole=True)
        columns = _Columns.of([row for top in rows for row in _shown(top)])
        head = f"<div><b>{html.escape(columns.line(_HEADINGS))}</b></div>"
        levels = _open_levels(rows)
        body = "".join(_as_html(row, columns, levels) for row in rows)
        # A viewer may drop the style, and `pre` then keeps the columns.
        foot = "".join(
            f"<div>{html.escape(line)}</div>"
            for line in (*self._layer_lines(), *self._reasons(None), self._totals())
        )
        return f'{_STYLE}<pre class="onnx2jax-tree">{head}{body}{foot}</pre>'

    def _rows(self, *, is_whole: bool = False) -> list[_Row]:
        view = _View(all_tensors=bool(self._module.path), is_whole=is_whole)
        if self._module.path:
            return [view.module(self._module, ".".join(self._module.path), 0)]
        return view.members(self._module, 0)

    def _layer_lines(self) -> list[str]:
        rows = [
            [f"  {x.name} × {x.repeats}", _shape(x.output), f"like {x.like}" * bool(x.like), f"{x.weights:,}"]
            for x in self.layers
        ]
        return ["", *table([["layers", "shape", "", "weights of each"], *rows], left=3)] if rows else []

    def _totals(self) -> str:
        weights = self._module.weights
        params, buffers = (sum(x.size for x in weights if x.is_param == kind) for kind in (True, False))
        return f"{params:,} in params" + (f", {buffers:,} in buffers" if buffers else "")

    def _reasons(self, limit: int | None) -> list[str]:
        """A line for each reason why tensors are not params, with up to `limit` of their names."""
        groups: defaultdict[str, list[str]] = defaultdict(list)
        for name, reason in self._module.reasons.items():
            groups[reason].append(plain(name))
        lines = ["", "not params"] if groups else []
        for reason, names in groups.items():
            more = f" and {len(names) - limit:,} more" if limit and len(names) > limit else ""
            lines.append(f"  {reason}: {', '.join(names[:limit])}{more}")
        return lines


def _descendants(module: Module) -> Iterator[Module]:
    for child in module.children:
        yield child
        yield from _descendants(child)


@dataclass(frozen=True)
class _Row:
    cells: tuple[str, str, str, str]
    inner: Sequence[_Row] = ()
    is_open: bool = True


def _row(depth: int, label: str, spec: TensorSpec | None = None, size: int = 0) -> _Row:
    shape, name = (_shape(spec), spec.name) if spec else ("", "")
    return _Row(("  " * depth + plain(label), plain(shape), f"{size:,}" if size else "", plain(name)))


def _shape(spec: TensorSpec) -> str:
    sizes = "..." if spec.shape is None else ", ".join(map(str, spec.shape))
    if len(sizes) > _MAX_SHAPE and spec.shape:
        sizes = ", ".join(text if len(text := str(n)) <= 12 else f"{text[:9]}..." for n in spec.shape)
    dtype = "" if spec.dtype is None or spec.dtype == dtypes.FLOAT32 else dtype_name(spec.dtype)
    return f"{dtype}[{sizes}]" if spec.kind == "tensor" else spec.kind


@dataclass(frozen=True)
class _View:
    """Turns modules into rows of the table."""

    all_tensors: bool
    is_whole: bool  # repeated layers are kept, though closed

    def module(self, module: Module, label: str, depth: int) -> _Row:
        # A module that only wraps another shares its row.
        while len(only := self._listed(module)) == 1 and isinstance(child := only[0], Module):
            if module.output not in (None, child.output):
                break
            module, label = child, f"{label}.{child.path[-1]}"
        row = _row(depth, label, module.output, sum(x.size for x in module.weights))
        return replace(row, inner=self.members(module, depth + 1))

    def members(self, module: Module, depth: int) -> list[_Row]:
        rows, alike = [], _repeats(module.children)
        for x in self._listed(module):
            if isinstance(x, Weight):
                rows.append(_row(depth, x.label if x.is_param else f"{x.label} (buffer)", x.spec, x.size))
            elif isinstance(x, Tensor):
                rows.append(_row(depth, f"({x.label})", x.spec))
            elif (group := alike[x.path[-1]])[0] is x:
                rows.append(self.module(x, x.path[-1], depth))
                if len(group) > 1 and not self.is_whole:
                    label = f"{_ranges([other.path[-1] for other in group[1:]])}: like {x.path[-1]}"
                    rows.append(_row(depth, label, None, sum(w.size for y in group[1:] for w in y.weights)))
            elif self.is_whole:
                rows.append(replace(self.module(x, x.path[-1], depth), is_open=False))
        if len(rows) > _MAX_MEMBERS and not (self.is_whole or self.all_tensors):
            half = _MAX_MEMBERS // 2
            rows[half : 1 - half] = [_row(depth, f"... {len(rows) - _MAX_MEMBERS + 1:,} more")]
        return rows

    def _listed(self, module: Module) -> list[Module | Weight | Tensor]:
        """The members that get a row. A softmax always does, since it holds the attention's weights."""
        return [
            x
            for x in module.members
            if not isinstance(x, Tensor)
            or (x.spec != module.output and (self.all_tensors or x.label == "Softmax"))
        ]


def _repeats(siblings: Sequence[Module]) -> dict[str, list[Module]]:
    """For each module, the siblings that have its form and differ from it only by a number in their names.

    A pair such as fc1 and fc2 stays apart.
    """
    groups: defaultdict[object, list[Module]] = defaultdict(list)
    for x in siblings:
        groups[re.sub(r"\d+$", "#", x.path[-1]), x.form].append(x)
    return {
        x.path[-1]: group if len(group) > 3 or (x.path[-1].isdecimal() and x.children) else [x]
        for group in groups.values()
        for x in group
    }


def _ranges(labels: Sequence[str]) -> str:
    """Lists labels briefly, as in "1-3, 7", or just counts them if that is still long."""
    if all(re.fullmatch(r"[0-9]{1,9}", label) for label in labels):
        numbered = enumerate(sorted(map(int, labels)))
        runs = [[n for _, n in run] for _, run in itertools.groupby(numbered, lambda x: x[1] - x[0])]
        texts = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    else:
        texts = list(labels)
    return text if len(text := ", ".join(texts)) <= 20 else f"{len(labels)} more"


def _shown(row: _Row) -> Iterator[_Row]:
    yield row
    for inner in row.inner:
        yield from _shown(inner)


@dataclass(frozen=True)
class _Columns:
    """The widths of the table's columns."""

    widths: Sequence[int]

    @staticmethod
    def of(rows: Sequence[_Row]) -> _Columns:
        return _Columns([max(map(len, x)) for x in zip(_HEADINGS, *(row.cells for row in rows), strict=True)])

    def line(self, cells: Sequence[str]) -> str:
        (label, shape, size, name), (a, b, c, _) = cells, self.widths
        return f"{label:{a}}  {shape:{b}}  {size:>{c}}  {name}".rstrip()


def _open_levels(rows: Sequence[_Row]) -> int:
    """How many levels of the tree can be unfolded and still fit on a screen."""
    levels, count = 0, len(rows)
    while rows := [inner for row in rows if row.is_open for inner in row.inner]:
        if (count := count + len(rows)) > _MAX_OPEN_ROWS:
            break
        levels += 1
    return levels


def _as_html(row: _Row, columns: _Columns, levels: int) -> str:
    line = html.escape(columns.line(row.cells))
    if not row.inner:
        return f"<div>{line}</div>"
    inner = "".join(_as_html(x, columns, levels - 1) for x in row.inner)
    return (
        f"<details{' open' if row.is_open and levels > 0 else ''}><summary>{line}</summary>{inner}</details>"
    )
