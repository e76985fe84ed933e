"""The suite's results as a picture: a row per model and a panel per measure."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from benchmarks.measures import Figures
from benchmarks.results import Result, figures_of
from onnx2jax.core.text import plain

_COLORS = ("#1f6fb4", "#9a9a9a")


@dataclass(frozen=True)
class Panel:
    measure: str
    title: str
    series: Mapping[str, Callable[[Figures], float]]  # the first has its values written out
    parity: bool = False  # whether 1 means level with ONNX Runtime


_PANELS = (
    Panel(
        "latency",
        "Latency\nover ONNX Runtime's",
        {
            "onnx2jax": lambda x: x["over_onnxruntime"],
            "optimize=False": lambda x: x["unoptimized"] / x["onnxruntime"],
        },
        parity=True,
    ),
    Panel(
        "throughput",
        "Time for a larger batch\nover ONNX Runtime's",
        {"onnx2jax": lambda x: x["over_onnxruntime"]},
        parity=True,
    ),
    Panel("training", "Forward + backward\nin ms", {"onnx2jax": lambda x: x["seconds"] * 1e3}),
    Panel("startup", "Load + first result\nin s", {"onnx2jax": lambda x: x["seconds"]}),
    Panel(
        "startup",
        "Peak memory above idle\nin MB",
        {"onnx2jax": lambda x: x["peak_bytes"] / 1e6, "float32 weights": lambda x: x["weight_bytes"] / 1e6},
    ),
)


def draw(results: Sequence[Result], caption: str, path: Path) -> None:
    panels = [panel for panel in _PANELS if figures_of(results, panel.measure)]
    if not panels:
        return
    size = (2 + max(5, 2.6 * len(panels)), 2.2 + 0.36 * len(results))
    figure = Figure(figsize=size, layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, panel in zip(row, panels, strict=True):
        _plot(axes, panel, results)
    row[0].set_yticks(range(len(results)), [plain(result.name) for result in results], parse_math=False)
    row[0].set_ylim(len(results) - 0.5, -0.8)
    figure.supxlabel(f"Further left is better. {caption}", fontsize=8, wrap=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)


def _plot(axes: Axes, panel: Panel, results: Sequence[Result]) -> None:
    """Draws one panel. It has dots rather than bars, since a logarithmic axis has no zero."""
    rows = {i: x.figures[panel.measure] for i, x in enumerate(results) if panel.measure in x.figures}
    shown = [0.7, 1.4] if panel.parity else []
    for order, (label, value_of) in enumerate(panel.series.items()):
        points = {i: value for i, figures in rows.items() if (value := value_of(figures)) > 0}
        axes.scatter(list(points.values()), list(points), color=_COLORS[order], label=label, zorder=4 - order)
        shown += points.values()
        for i, value in points.items() if order == 0 else ():
            text = f"{value:,.{max(0, min(2, 2 - math.floor(math.log10(value))))}f}"
            axes.annotate(text, (value, i), (0, 5), textcoords="offset points", ha="center", fontsize=8)
    if panel.parity:
        axes.axvline(1, color="black", linewidth=0.8)
    if len(panel.series) > 1:
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, 0), borderaxespad=2.4, ncols=2, fontsize=8)
    least, most = min(shown, default=1), max(shown, default=1)
    margin = max(1.6, (most / least) ** 0.12)
    low, high = least / margin, most * margin
    axes.set(xscale="log", xlim=(low, high))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 100 else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.set_title(panel.title, fontsize=10)
    axes.grid(color="#e6e6e6")
    axes.spines[["top", "right"]].set_visible(False)
