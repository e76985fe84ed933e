"""Runs a direct call at bounds: it pads the inputs, runs each stage in a bucket, and crops the outputs."""

from collections.abc import Mapping

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import Graph, Undecided, Value
from onnx2jax.core.dtypes import Array
from onnx2jax.padding import TYPICAL, Bounds, Definitions, KnownSizes, Stage, split_into_stages
from onnx2jax.runtime.bounded.buckets import Bucket, Buckets
from onnx2jax.runtime.bounded.program import BoundedModel, BoundedProgram, exposed
from onnx2jax.runtime.bounded.resizing import cropped, refitted
from onnx2jax.runtime.executable import run_directly
from onnx2jax.runtime.inputs import Tensor, is_on_accelerator
from onnx2jax.runtime.keys import Slots
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.weights import Weights


class _BucketedStage:
    """A stage, with a bounded program for each of its buckets."""

    def __init__(self, stage: Stage, definitions: Definitions, other_work: float) -> None:
        def bounds(bucket: Bucket) -> Bounds:
            return Bounds(dict(zip(stage.bucketed, bucket, strict=True)), definitions)

        self.stage, self._bounds = stage, bounds
        self._buckets = Buckets(lambda bucket: stage.work.at(bounds(bucket)) + other_work)
        self._programs: dict[Bucket, BoundedProgram] = {}

    def program(self, sizes: Mapping[str, int]) -> BoundedProgram:
        stage = self.stage
        bucket = self._buckets.choose(tuple(sizes[name] for name in stage.bucketed))
        if (found := self._programs.get(bucket)) is None:
            bounds = self._bounds(bucket)
            found = BoundedProgram(stage.graph, stage.symbols, stage.claims, bounds, zero_outputs=False)
            kept = {x: y for x, y in self._programs.items() if x in self._buckets.used}
            self._programs = kept | {bucket: found}
        return found


class StagedModel:
    """A bounded model, cut into stages. The host checks those guards that the inputs' sizes decide."""

    def __init__(self, model: BoundedModel, typical: Mapping[str, int]) -> None:
        guarded, self.model = model.guarded, model
        known = KnownSizes(typical, guarded.definitions)
        self._guards = [margin for margin in guarded.guards if margin.symbols <= typical.keys()]
        self._choices = [claim for claim in guarded.choices if _can_compute(known, claim)]
        checked = {*(guarded.guards[margin] for margin in self._guards), *self._choices}
        claims = [claim for claim in guarded.conditions if claim not in checked]
        stages = split_into_stages(guarded.graph, claims, guarded.definitions, typical)
        # Waste is judged against the whole call, so a small last stage needs few buckets.
        works = [
            stage.work.at(Bounds(typical, guarded.definitions)) if typical.keys() >= {*stage.bucketed} else 0
            for stage in stages
        ]
        self._stages = [
            _BucketedStage(x, guarded.definitions, sum(works) - own)
            for x, own in zip(stages, works, strict=True)
        ]

    def check(self, sizes: Mapping[str, int]) -> None:
        """Pads every stage, and so raises what a call would."""
        for each in self._stages:
            _ = each.program({name: sizes.get(name, TYPICAL) for name in each.stage.bucketed}).graph

    def serves(self, sizes: Mapping[str, int]) -> bool:
        known = KnownSizes(sizes, self.model.guarded.definitions)
        try:
            holds = all(known.size(margin) >= 0 for margin in self._guards)
            return holds and all(map(known.compute, self._choices))
        except Undecided:
            return False

    def run(
        self, program: Program, weights: Weights, slots: Slots, sizes: dict[str, int]
    ) -> list[object] | None:
        """The model's outputs, or None if the result is not valid. It adds the sizes that it finds.

        With inputs on an accelerator, it waits only for what depends on their data.
        """
        arrays = {x: slots[slot] for x, slot in self.model.slots.items()}
        stays = any(map(is_on_accelerator, arrays.values()))
        for each in self._stages:
            stage, bounded = each.stage, each.program(sizes)
            pairs = zip(stage.graph.inputs, bounded.graph.inputs, strict=False)
            given = [refitted(arrays[x], core.static(stored.shape)) for x, stored in pairs]
            real = np.array([min(sizes[name], 2**31 - 1) for name in stage.symbols], np.int32)
            executable = bounded.executable(program.store, program.options)
            (*results, valid), fault = run_directly(executable, weights, [*given, real])
            verdicts = [valid] if fault is None else [valid, fault]
            foreseen = _foresee(executable.graph, len(verdicts), real, weights.arrays) if stays else None
            is_valid, *code = map(np.asarray, foreseen or verdicts)
            if not is_valid or any(code):
                return None
            arrays.update(zip(stage.graph.outputs, results, strict=True))
            found = [int(np.asarray(x)) for x in results[len(results) - len(stage.finds) :]]
            if min(found, default=0) < 0:
                return None
            sizes.update(zip(stage.finds, found, strict=True))
        known = KnownSizes(sizes, {})
        outputs = [
            exposed(cropped(arrays[y], tuple(map(known.size, y.shape)), through_host=not stays), y)
            for y in self.model.outputs
        ]
        return list(self.model.structure.unflatten(outputs))


def _foresee(padded: Graph, count: int, sizes: Array, weights: Mapping[str, Tensor]) -> list[Array] | None:
    """The last `count` outputs, if only sizes and integer weights, such as positions, decide them."""
    given, wanted = {padded.inputs[-1]: sizes}, padded.outputs[-count:]
    for node in core.ancestors(wanted, given):
        if isinstance(node.op, core.Weight) and core.dtypes.is_integer(node.op.type.dtype):
            given[node.outputs[0]] = np.asarray(jax.device_get(weights[node.op.name]), node.op.type.dtype)
        elif isinstance(node.op, core.Weight | core.Parameter):
            return None
    found = core.evaluate_in_numpy(wanted, given, lambda _: True)
    return [found[y] for y in wanted] if all(y in found for y in wanted) else None


def _can_compute(known: KnownSizes, claim: Value) -> bool:
    try:
        known.compute(claim)
    except Undecided:
        return False
    return True
