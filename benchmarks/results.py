"""The suite's results as tables."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.measures import Figures
from onnx2jax.core.text import duration, table

# A shorter call measures Python's dispatch rather than the compiled program, so it is not averaged.
DISPATCH_SECONDS = 1e-3


@dataclass(frozen=True)
class Result:
    """One model's results. Each measure has its figures, or why it does not apply, or how it failed."""

    name: str
    figures: dict[str, Figures] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)


def _ratio(value: float) -> str:
    return f"{value:.2f}" if math.isfinite(value) else "-"


def _megabytes(value: float) -> str:
    return f"{value / 1e6:,.1f} MB"


_COLUMNS: dict[str, dict[str, Callable[[Figures], str]]] = {
    "accuracy": {"error": lambda x: f"{x['error']:.1e}", "tolerance": lambda x: f"{x['tolerance']:.1e}"},
    "latency": {
        "onnx2jax": lambda x: duration(x["onnx2jax"]),
        "ONNX Runtime": lambda x: duration(x["onnxruntime"]),
        "time ratio": lambda x: _ratio(x["over_onnxruntime"]),
        "optimize=False": lambda x: duration(x["unoptimized"]),
        "gain of rewrites": lambda x: _ratio(1 / x["over_unoptimized"]),
    },
    "throughput": {
        "batch": lambda x: f"{x['batch']:,}",
        "onnx2jax": lambda x: f"{x['batch'] / x['onnx2jax']:,.1f}/s",
        "ONNX Runtime": lambda x: f"{x['batch'] / x['onnxruntime']:,.1f}/s",
        "time ratio": lambda x: _ratio(x["over_onnxruntime"]),
    },
    "training": {"forward + backward": lambda x: duration(x["seconds"])},
    "startup": {
        "load + first result": lambda x: duration(x["seconds"]),
        "peak above idle": lambda x: _megabytes(x["peak_bytes"]),
        "float32 weights": lambda x: _megabytes(x["weight_bytes"]),
        "memory ratio": lambda x: _ratio(x["peak_over_weights"]),
    },
}


def figures_of(results: Sequence[Result], measure: str) -> dict[str, Figures]:
    return {result.name: result.figures[measure] for result in results if measure in result.figures}


def summary(results: Sequence[Result]) -> Mapping[str, float]:
    """The geometric mean and the worst ratio of latency to ONNX Runtime's, or {} if no model counts."""
    timed = figures_of(results, "latency").values()
    ratios = [x["over_onnxruntime"] for x in timed if x["onnxruntime"] >= DISPATCH_SECONDS]
    if not ratios:
        return {}
    return {"models": len(ratios), "geometric_mean": statistics.geometric_mean(ratios), "worst": max(ratios)}


def overview(results: Sequence[Result]) -> list[list[str]]:
    """The chief figures as one table, with a row for each model."""
    columns = {
        "onnx2jax": ("latency", "onnx2jax"),
        "ONNX Runtime": ("latency", "ONNX Runtime"),
        "ratio": ("latency", "time ratio"),
        "ratio on a larger batch": ("throughput", "time ratio"),
        "forward plus backward": ("training", "forward + backward"),
        "first result": ("startup", "load + first result"),
        "peak memory": ("startup", "peak above idle"),
        "weights as float32": ("startup", "float32 weights"),
    }
    columns = {title: x for title, x in columns.items() if figures_of(results, x[0])}
    rows = [["model", *columns]]
    for x in results:
        cells = (_COLUMNS[a][b](x.figures[a]) if a in x.figures else "-" for a, b in columns.values())
        rows.append([x.name, *cells])
    if total := summary(results):
        rows.append(
            ["**geometric mean**", "", "", f"**{total['geometric_mean']:.2f}**", *[""] * (len(columns) - 3)]
        )
    return rows


def lines(results: Sequence[Result]) -> list[str]:
    text: list[str] = []
    for measure, columns in _COLUMNS.items():
        found = figures_of(results, measure)
        rows = [[name, *(cell(figures) for cell in columns.values())] for name, figures in found.items()]
        text += [*table([[measure, *columns], *rows]), ""] if rows else []
    for result in results:
        text += [f"{result.name}: no {measure}, as {why}" for measure, why in result.skipped.items()]
        text += [f"{result.name}: {measure} FAILED: {why}" for measure, why in result.failed.items()]
    if total := summary(results):
        text.append(
            f"Latency over ONNX Runtime's, where that is {duration(DISPATCH_SECONDS)} or more "
            f"({total['models']} of {len(results)} models): "
            f"geometric mean {total['geometric_mean']:.2f}, worst {total['worst']:.2f}"
        )
    return text
