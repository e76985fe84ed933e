"""`load` and `infer_shapes`."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import jax
import numpy as np
from jax.typing import DTypeLike

from onnx2jax import load_arguments
from onnx2jax.core import InputError
from onnx2jax.core.collector import uncollected
from onnx2jax.load_arguments import Placement
from onnx2jax.lowering import disk
from onnx2jax.model import Model
from onnx2jax.reader import Declared, Source, read_model
from onnx2jax.runtime.inputs import is_traced
from onnx2jax.runtime.loaded import LoadedTensors
from onnx2jax.runtime.options import CustomOps, Options, checked_dict
from onnx2jax.runtime.program import Program
from onnx2jax.runtime.specs import TensorSpec
from onnx2jax.runtime.weights import owned, to_leaf
from onnx2jax.surgery.choices import Trainable, named, program_with_params
from onnx2jax.surgery.untying import untied


@uncollected()
def load(
    source: Source,
    *,
    outputs: Iterable[str] | None = None,
    constants: Mapping[str, object] | None = None,
    input_shapes: Mapping[str, Sequence[object]] | None = None,
    precision: str | jax.lax.Precision | None = "highest",
    dtype: DTypeLike | None = None,
    trainable: Trainable = "learned",
    optimize: bool = True,
    custom_ops: CustomOps | None = None,
    buckets: bool = True,
    bounds: Mapping[str, int] | None = None,
    names: Literal["file", "module"] = "file",
    training: bool | None = None,
    tune: bool = False,
    kernels: bool = True,
    sharding: Placement = None,
) -> Model:
    """An ONNX model as a jitted JAX function.

    Args:
        source: A path, bytes, an open binary file, a `ModelProto` or an `onnx_ir.Model`.
        outputs: Any tensors by name, in place of the graph's outputs. The rest is pruned.
        constants: Values that inputs are fixed to. Those inputs leave the signature.
        input_shapes: Shapes in place of the declared ones, of ints, names, and None for any size.
        precision: Of float32 products on GPU and TPU: "highest", "high" or "default". None follows
            JAX's own setting.
        dtype: The float type to compute in, in place of the declared one.
        trainable: Which float weights are `params`: by default those that were "learned", or else those
            that a list of names and patterns picks, or those for whose names a function is true.
        optimize: False turns off all rewrites.
        custom_ops: `{(domain, name): function}`, called as `function(*inputs, **attributes)`.
        buckets: False compiles an exact program for every size, in place of a few padded ones.
        bounds: For `Model.padded`, the greatest value of each symbolic size that is named here.
        names: "module" calls each weight what its module did, such as "layer.3.query.weight".
        training: False runs Dropout and BatchNormalization as for inference, and True normalises by the
            batch. By default the graph runs as it was exported.
        tune: True times the forms of convolutions and products on this CPU, and keeps the times on disk.
        kernels: False leaves all the work to XLA, in place of the kernels that are generated for a CPU.
        sharding: Where the weights go, with no stop on the default device: a `jax.sharding.Sharding`, or a
            function that gives one for a weight's name and shape.
    """
    chosen = Options(
        load_arguments.checked_outputs(outputs),
        {name: _copied(name, value) for name, value in checked_dict("constants", constants).items()},
        load_arguments.checked_shapes(checked_dict("input_shapes", input_shapes)),
        load_arguments.checked_precision(precision),
        load_arguments.checked_dtype(dtype),
        bool(optimize),
        load_arguments.checked_custom_ops(checked_dict("custom_ops", custom_ops)),
        bool(buckets),
        load_arguments.checked_bounds(checked_dict("bounds", bounds)),
        load_arguments.checked_mode(training),
        tuner=load_arguments.tuner() if tune else None,
        kernels=bool(kernels),
    )
    model, arrays = named(*read_model(source, chosen.custom_ops), names)
    model, arrays = untied(model, arrays, every_batch_norm=training is not None)
    program = program_with_params(model, arrays, chosen, trainable)
    _validate(program)
    program.check_bounds()
    roles, leaves = program.roles, {}
    for name, array in owned(arrays, (*roles.params, *roles.buffers)):
        place = load_arguments.checked_sharding(sharding, name, array.shape)
        leaves[name] = to_leaf(array, chosen.dtype, place)
    if sharding is not None:
        return Model(program, {x: leaves[x] for x in roles.params}, {x: leaves[x] for x in roles.buffers}, {})
    tensors = LoadedTensors(leaves)
    return Model(program, tensors.view(roles.params), tensors.view(roles.buffers), {})


def _validate(program: Program) -> None:
    """Refuses an invalid model now, and not at its first call. An earlier process may have found it valid."""
    if program.options.is_storable:
        disk.remembered(lambda: (program.digest, program.types), lambda: bool(program.signature))
    else:
        _ = program.signature


def infer_shapes(source: Source) -> dict[str, TensorSpec]:
    """The type and symbolic shape of every tensor of the main graph."""
    model, arrays = read_model(source)
    graph = model.graph
    made = [name for node in graph.nodes for name in node.outputs if name]
    names = dict.fromkeys([*(x.name for x in graph.inputs), *model.main_weights, *made])
    program = Program.create(model, arrays, Options(outputs=tuple(names)), None)
    symbolic = program.expand_symbolic()
    declared = {y.name: y for y in graph.outputs}
    specs = {name: symbolic.spec(declared.get(name, Declared(name))) for name in names}
    return specs | {spec.name: spec for spec in symbolic.inputs}


def _copied(name: str, value: object) -> object:
    """A copy on the host, which the caller cannot change."""
    if any(map(is_traced, jax.tree.leaves(value))):
        raise InputError(f'constants["{name}"] is traced, but must be a concrete value')
    return copy.deepcopy(jax.tree.map(lambda x: np.asarray(x) if isinstance(x, jax.Array) else x, value))
