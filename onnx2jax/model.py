"""The callable that `load` returns.

A method imports what only it needs, since importing it all would delay every first result.
"""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import jax
import numpy as np

from onnx2jax import core
from onnx2jax.core import InputError, dtypes
from onnx2jax.lowering import Context
from onnx2jax.lowering.types import edge_dtype, is_wide, whole
from onnx2jax.runtime.call import call
from onnx2jax.runtime.freeze import FrozenStructure, current, frozen_weights
from onnx2jax.runtime.inputs import Tensor, at_edge, converted
from onnx2jax.runtime.loaded import Leaves
from onnx2jax.runtime.program import Program, check_names
from onnx2jax.runtime.specs import TensorSpec
from onnx2jax.runtime.weights import Weights, read_only
from onnx2jax.surgery.probes import Edits, probed

if TYPE_CHECKING:
    from onnx2jax.surgery.summary import Summary
    from onnx2jax.views.profile import Profile

# An array, a tuple of them, a list, a dict or None. Only the file says which.
Outputs: TypeAlias = Any
Params: TypeAlias = Mapping[str, Tensor]


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """An ONNX model as a JAX function and a pytree of its weights. Get one from `onnx2jax.load`.

    It never changes, so threads can share it, and it can be pickled. Its leaves are `params` and
    `buffers`: pass it to a jitted function as an argument, to keep them out of the compiled program.

    It hashes and compares by identity, so that `jax.jit` tells two models apart. Two loads of one
    file with the same options have equal tree structures, and share their compilations.
    """

    _program: Program
    _params: Params
    _buffers: Params
    _frozen: Params

    def __init__(self, program: Program, params: Params, buffers: Params, frozen: Params) -> None:
        """Use `onnx2jax.load`."""
        vars(self).update(_program=program, _params=params, _buffers=buffers, _frozen=frozen)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The inputs in the order of a call's arguments, without those that have a default or are fixed."""
        return self._program.signature[0]

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The outputs in the order of a call's results, with shapes in terms of the inputs' symbols."""
        return self._program.signature[1]

    @property
    def metadata(self) -> dict[str, str]:
        """The file's `metadata_props`."""
        return dict(self._program.model.metadata)

    @property
    def params(self) -> dict[str, Tensor]:
        """The trainable weights, by name and in ONNX's layout."""
        return dict(self._params)

    @property
    def buffers(self) -> dict[str, Tensor]:
        """The other large tensors: statistics, scales, and integer or quantized weights."""
        return dict(self._buffers)

    def __call__(self, /, *args: object, rng_key: jax.Array | None = None, **kwargs: object) -> Outputs:
        """Runs the model on inputs by position or name. It returns the one output, or a tuple of several.

        The first two sets of sizes are compiled exactly, and later ones share a few padded programs. Random
        operators draw from `rng_key`. Without it a direct call draws fresh noise, and a traced one raises.
        """
        outputs = call(self._program, self._weights, args, kwargs, rng_key)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def padded(self, /, *args: object, rng_key: jax.Array | None = None, **kwargs: object) -> Outputs:
        """Runs the model at fixed bounds, which works under `jit` and `vmap` whatever decides the sizes.

        Each input is an array or a `Padded`, and each output is a `Padded`, whose real part is exactly the
        unpadded result. A size that depends on data needs a bound, from its operator or from `load(bounds=)`.
        """
        from onnx2jax.runtime.bounded.traced import call_padded

        outputs = call_padded(self._program, self._weights, self._program.named(args, kwargs), rng_key)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(
        self,
        inputs: Mapping[str, object],
        *,
        outputs: Iterable[str] | None = None,
        edits: Edits | None = None,
        params: Params | None = None,
        rng_key: jax.Array | None = None,
    ) -> dict[str, Outputs]:
        """Runs the model from a dict of inputs to a dict of outputs. `params` is as in `apply`.

        `outputs` picks any tensors to return instead, by names or patterns. `edits` maps a name or a pattern
        to a function, which gets each such tensor once, and returns what the model goes on with.
        """
        if not isinstance(inputs, Mapping):
            raise InputError(f"run takes a dict from input names to arrays, not {type(inputs).__name__}")
        model = self if params is None else self.with_params(params)
        program, names, functions = probed(self._program, outputs, edits)
        return dict(zip(names, call(program, model._weights, (), inputs, rng_key, functions), strict=True))

    def apply(
        self, params: Params, /, *args: object, rng_key: jax.Array | None = None, **kwargs: object
    ) -> Outputs:
        """The model as a pure function of its params, for `jax.grad`. Inputs are as in a call."""
        return self.with_params(params)(*args, rng_key=rng_key, **kwargs)

    def apply_training(
        self, params: Params, /, *args: object, rng_key: jax.Array | None = None, **kwargs: object
    ) -> tuple[Outputs, dict[str, jax.Array]]:
        """As `apply`, but BatchNormalization uses the batch's statistics.

        It returns the outputs, and the new running statistics for `with_buffers`.
        """
        from onnx2jax.surgery.training import in_training

        program, names = in_training(self._program)
        results = call(program, self.with_params(params)._weights, args, kwargs, rng_key)
        count = len(results) - len(names)
        statistics = {
            name: jax.lax.stop_gradient(jax.numpy.asarray(x, jax.numpy.result_type(self._buffers[name])))
            for name, x in zip(names, results[count:], strict=True)
        }
        return results[0] if count == 1 else tuple(results[:count]), statistics

    def with_params(self, params: Params) -> "Model":
        """A new model with these params, which must have all the names and shapes of this one's."""
        if not isinstance(params, Mapping):
            raise InputError(f"params must be a dict like model.params, not {type(params).__name__}")
        check_names("the model has no param", params, self._params)
        if missing := [name for name in self._params if name not in params]:
            raise InputError(
                f'params lacks "{missing[0]}"{f" and {len(missing) - 1} more" if missing[1:] else ""}. '
                "To change only some, pass {**model.params, **changed}"
            )
        types = self._program.types
        checked = {name: _checked_weight("param", name, params[name], types[name]) for name in self._params}
        return Model(self._program, checked, self._buffers, {})

    def with_buffers(self, buffers: Params) -> "Model":
        """A new model, in which these buffers take the place of those of the same names."""
        if not isinstance(buffers, Mapping):
            raise InputError(f"buffers must be a dict like model.buffers, not {type(buffers).__name__}")
        check_names("the model has no buffer", buffers, self._buffers)
        types = self._program.types
        checked = {name: _checked_weight("buffer", name, x, types[name]) for name, x in buffers.items()}
        return Model(self._program, self._params, {**self._buffers, **checked}, {})

    def with_lora(
        self, patterns: Iterable[str], *, rank: int, rng_key: jax.Array, alpha: float | None = None
    ) -> "Model":
        """A new model, with a low-rank adapter beside each product of a weight that `patterns` match.

        It starts as this model, and its `params` are the adapters alone. They are scaled by `alpha / rank`,
        which is 1 by default.
        """
        from onnx2jax.surgery.lora import with_adapters

        program, adapters = with_adapters(self._program, patterns, rank, alpha, rng_key)
        return self._derived(program, adapters)

    def merged(self) -> "Model":
        """A new model with the adapters of `with_lora` folded into their weights, and so the base graph.

        It refuses a weight that is quantized, or that something other than its products reads.
        """
        from onnx2jax.surgery.merging import merged

        return self._derived(*merged(self._program, self._weights.arrays))

    def with_remat(self, policy: Callable[..., bool] | None = None) -> "Model":
        """A new model whose gradient needs little memory. Its params, results and gradients are this one's.

        Each layer is computed again in the backward pass, and a run of equal layers is compiled once, as a
        loop. `policy` is one of `jax.checkpoint_policies`, and says what a layer keeps all the same.
        """
        if policy is not None and not callable(policy):
            raise InputError(f"policy must be None or one of jax.checkpoint_policies, not {policy!r}")
        return Model(self._program.viewed(remat=core.Remat(policy)), self._params, self._buffers, {})

    def cut(self, *, inputs: Iterable[str] | None = None, outputs: Iterable[str] | None = None) -> "Model":
        """The part between these tensors, as a model that shares this one's weights.

        Its inputs are those named, and then those of this model that it still needs.
        """
        from onnx2jax.surgery.cut import cut

        return self._derived(cut(self._program, inputs, outputs), {})

    def summary(self) -> "Summary":
        """The tree of modules with their weights and outputs, and the layers that repeat, to print."""
        from onnx2jax.surgery.summary import summarize

        return summarize(self._program)

    def profile(self, /, *args: object, grad: bool = False, **kwargs: object) -> "Profile":
        """Times a call on these inputs, by layer and by node. With `grad` it times forward plus backward."""
        from onnx2jax.views.profile import profile

        return profile(self, self._program.named(args, kwargs), grad=grad)

    def _repr_svg_(self) -> str | None:
        """A picture of its layers, for a notebook that has Graphviz."""
        from onnx2jax.views.picture import NoGraphvizError, picture

        try:
            return picture(self._program)
        except NoGraphvizError:
            return None

    def _derived(self, program: Program, added: Params) -> "Model":
        arrays, roles = {**self._params, **self._buffers, **added}, program.roles
        return Model(program, {x: arrays[x] for x in roles.params}, {x: arrays[x] for x in roles.buffers}, {})

    def frozen(self, /, *args: object, **kwargs: object) -> "Model":
        """A model for inference as an argument of `jit`, whose leaves include its prepared weights.

        Some layouts depend on the input sizes. Give example inputs to prepare for exactly those.
        Under `grad`, or once a leaf has been changed, it prepares them again as any other model does.
        """
        inputs = self._program.named(args, kwargs) if args or kwargs else None
        return Model(
            self._program, self._params, self._buffers, frozen_weights(self._program, self._weights, inputs)
        )

    def lower(self, /, *args: object, **kwargs: object) -> jax.stages.Lowered:
        """Lowers a call on arrays or `jax.ShapeDtypeStruct`s. The program takes this model first.

        It holds no generated kernel, so its text can be compiled anywhere.
        """

        def onnx_model(model: Model, /, *args: object, **kwargs: Outputs) -> Outputs:
            return Model(portable, *model.tree_flatten()[0])(*args, **kwargs)

        portable = self._program.viewed(kernels=False)
        return jax.jit(onnx_model).lower(self, *args, **kwargs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the graph with this model's weights. Of the options of `load`, only `training` shows in it.

        Above 2 GB the weights go to a `.data` file beside it. A save that fails leaves the old files whole.
        A path that ends in `.py` gets the model as plain JAX source, with its weights in an `.npz` beside it.
        """
        from onnx2jax.saving import checked_path, save_model
        from onnx2jax.surgery.training import as_saved

        program = self._program
        if (destination := checked_path(path)).suffix == ".py":
            from onnx2jax.source.writing import save_source

            return save_source(program, self._weights.arrays, destination)
        types = {name: core.TensorType(x.dtype, x.shape) for name, x in program.arrays.items()}
        save_model(
            as_saved(program), {**types, **program.types}, {**program.arrays, **self._weights.arrays}, path
        )

    @cached_property
    def _weights(self) -> Weights:
        return Weights(self._params, self._buffers, current(self._frozen))

    @cached_property
    def _groups(self) -> tuple[Params, ...]:
        return tuple(
            dict(x) if isinstance(x, Leaves) else x for x in (self._params, self._buffers, self._frozen)
        )

    @cached_property
    def _structure(self) -> Program | FrozenStructure:
        return FrozenStructure(self._program, weakref.ref(self)) if self._frozen else self._program

    def tree_flatten_with_keys(self) -> tuple[list[tuple[object, Params]], Program | FrozenStructure]:
        keys = map(jax.tree_util.GetAttrKey, ("params", "buffers", "_frozen"))
        return list(zip(keys, self.tree_flatten()[0], strict=True)), self._structure

    def tree_flatten(self) -> tuple[tuple[Params, ...], Program | FrozenStructure]:
        return self._groups, self._structure

    @classmethod
    def tree_unflatten(cls, structure: Program | FrozenStructure, children: Sequence[Params]) -> "Model":
        if isinstance(structure, Program):
            return cls(structure, *children)
        return cls(structure.program, children[0], children[1], structure.sealed(children))

    def __reduce__(self) -> tuple[object, ...]:
        leaves = [{name: _portable(x) for name, x in group.items()} for group in self.tree_flatten()[0]]
        return _unpickled, (self._program, *leaves)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a Model never changes: use with_params to get one with other weights")

    def __repr__(self) -> str:
        program = self._program
        count = sum(int(core.product(program.types[name].shape)) for name in program.roles.params)
        lines = [f"Model({len(program.graph.all_nodes()):,} nodes, {count:,} parameters)"]
        for label, specs in (("in ", self.inputs), ("out", self.outputs)):
            lines += [f"  {label} {spec}" for spec in specs[:6]]
            lines += [f"  {label} ... and {len(specs) - 6} more"] if specs[6:] else []
        return "\n".join(lines)


def _portable(leaf: Tensor) -> Tensor | tuple[Tensor]:
    """Wraps a 64-bit leaf for a pickle, from which JAX would narrow it."""
    return (np.asarray(leaf),) if isinstance(leaf, jax.Array) and is_wide(leaf.dtype) else leaf


def _unpickled(program: Program, *groups: Mapping[str, Tensor | tuple[Tensor]]) -> Model:
    leaves = ({name: whole(x[0]) if isinstance(x, tuple) else x for name, x in own.items()} for own in groups)
    return Model(program, *leaves)


def _checked_weight(role: str, name: str, given: object, type_: core.TensorType) -> Tensor:
    """Checks a new value of a weight. A NumPy array is copied, since its owner could change it."""
    array = given if isinstance(given, jax.Array) else read_only(np.array(given))
    if type_.dtype in dtypes.STANDARD_FLOATS:
        kind, fits = "floats", dtypes.is_float(array.dtype)
    else:  # such as the codes of a quantized weight, which no conversion would keep
        kind, fits = str(held := edge_dtype(type_.dtype)), array.dtype in (held, type_.dtype)
    if array.shape != type_.shape or not fits:
        raise InputError(
            f'{role} "{name}" must be {kind} of shape {list(type_.shape)}, '
            f"not {array.dtype}{list(array.shape)}"
        )
    if kind == "floats":
        return whole(array) if array.dtype == type_.dtype else array
    return at_edge(name, converted(name, array, type_.dtype, Context()))
