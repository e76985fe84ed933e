"""What the suite measures on one model. Each measure gives named figures, in seconds and bytes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

import onnx2jax
from benchmarks.cold_start import cold_start
from benchmarks.harness import Setting, verified
from benchmarks.zoo import Case
from benchmarks.zoo.feeds import Feeds
from onnx2jax import Model
from onnx2jax.cli.reference import Engine, reference_engine
from onnx2jax.cli.samples import free_axes
from onnx2jax.measuring.timing import awaited, race
from onnx2jax.reader import read_model

Figures: TypeAlias = Mapping[str, float]


class NotApplicable(Exception):
    """The model is of a kind that the measure has no meaning for."""


@dataclass(frozen=True)
class Subject:
    """A model with its inputs, and the engines that its measures share."""

    case: Case
    setting: Setting
    batch_factor: int

    @cached_property
    def model(self) -> Model:
        return self.setting.load(self.case)

    @cached_property
    def peer(self) -> Engine:
        return self.setting.onnxruntime(self.case.path)

    @cached_property
    def reference(self) -> Engine:
        return reference_engine(self.case.path)

    def verify(self, model: Model, inputs: Feeds) -> float:
        return verified(model.run(inputs), self.reference.run(inputs), self.case.tolerance)

    def compare(self, inputs: Feeds, **others: Model) -> Figures:
        contenders = {name: awaited(x.run, inputs) for name, x in {"onnx2jax": self.model, **others}.items()}
        times = race(contenders | {"onnxruntime": partial(self.peer.call, inputs)}, self.setting.schedule)
        ratios = {f"over_{name}": times["onnx2jax"].over(times[name]) for name in ("onnxruntime", *others)}
        return {name: time.seconds for name, time in times.items()} | ratios


def accuracy(subject: Subject) -> Figures:
    error = max(subject.verify(subject.model, inputs) for inputs in subject.case.input_sets)
    return {"error": error, "tolerance": subject.case.tolerance}


def latency(subject: Subject) -> Figures:
    unoptimized = subject.setting.load(subject.case, optimize=False)
    subject.verify(unoptimized, subject.case.inputs)
    return subject.compare(subject.case.inputs, unoptimized=unoptimized)


def throughput(subject: Subject) -> Figures:
    inputs, axes = dict(subject.case.inputs), _batch_axes(subject.model, subject.case.inputs)
    for name, axis in axes.items():
        inputs[name] = np.repeat(inputs[name], subject.batch_factor, axis)
    subject.verify(subject.model, inputs)
    batch = next(inputs[name].shape[axis] for name, axis in axes.items())
    return {"batch": batch, **subject.compare(inputs)}


def _batch_axes(model: Model, inputs: Feeds) -> dict[str, int]:
    """The axes named like a batch, or else each input's first free axis as long as the leading one."""
    free = [
        (spec.name, axis, symbol) for spec, axis, symbol in free_axes(model.inputs) if spec.name in inputs
    ]
    if named := {name: axis for name, axis, symbol in free if "batch" in symbol.lower()}:
        return named
    if not free or free[0][1] != 0:
        raise NotApplicable("it has no batch axis")
    batch = len(inputs[free[0][0]])
    return {name: axis for name, axis, _ in reversed(free) if inputs[name].shape[axis] == batch}


def training(subject: Subject) -> Figures:
    """Times forward plus backward: a loss over all float outputs, and its gradient for all params."""
    model = subject.model
    if not model.params:
        raise NotApplicable("it has no params")

    def loss(params: Mapping[str, jax.Array], model: Model, inputs: Feeds) -> jax.Array:
        outputs = jax.tree.leaves(model.run(inputs, params=params))
        return sum((jnp.mean(y * y) for y in outputs if jnp.issubdtype(y.dtype, jnp.floating)), jnp.zeros(()))

    step = awaited(jax.jit(jax.value_and_grad(loss)), model.params, model, subject.case.inputs)
    try:
        return {"seconds": race({"step": step}, subject.setting.schedule)["step"].seconds}
    except (onnx2jax.DynamicShapeError, onnx2jax.UnsupportedError) as error:
        raise NotApplicable(f"it cannot be differentiated under jit: {error}") from None


def startup(subject: Subject) -> Figures:
    figures = cold_start(subject.case, subject.setting.device, subject.setting.precision)
    weights = _float32_bytes(subject.case)
    over = figures["peak_bytes"] / weights if weights else math.nan
    return figures | {"weight_bytes": weights, "peak_over_weights": over}


def _float32_bytes(case: Case) -> int:
    """What the weights would take as float32, where a packed byte holds several."""
    model, arrays = read_model(case.path)
    counts = {name: array.size for name, array in arrays.items()}
    for node in model.graph.all_nodes():
        match node.op_type, node.attributes:
            case "MatMulNBits", {"K": int(rows), "N": int(columns)} if node.inputs[1] in model.weights:
                counts[model.weights[node.inputs[1]]] = rows * columns
    return 4 * sum(counts.values())


MEASURES: dict[str, Callable[[Subject], Figures]] = {
    measure.__name__: measure for measure in (latency, throughput, training, startup)
}
