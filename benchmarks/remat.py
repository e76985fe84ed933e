"""The scratch memory of a gradient, with and without `with_remat`. XLA reports it, and nothing runs.

python -m benchmarks.remat
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from benchmarks import harness, zoo
from benchmarks.harness import Setting
from onnx2jax import Model, load
from onnx2jax.cli.console import Report, progress
from onnx2jax.core.text import table

# For each model, the shape of every input, and the weights that get adapters.
CASES = {
    "minilm": ((32, 256), ()),
    "resnet50": ((16, 3, 224, 224), ()),
    "vit_base": ((16, 3, 224, 224), ("*attention*",)),
}


def _scratch(model: Model, shape: Sequence[int]) -> str:
    def loss(params: Mapping[str, jax.Array], model: Model, *inputs: jax.Array) -> jax.Array:
        return jnp.square(jax.tree.leaves(model.apply(params, *inputs))[0].astype(jnp.float32)).mean()

    inputs = (jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in model.inputs)
    compiled = jax.jit(jax.grad(loss)).lower(model.params, model, *inputs).compile()
    return f"{compiled.memory_analysis().temp_size_in_bytes / 1e6:,.0f}"


def remat(names: Sequence[str], setting: Setting) -> Report:
    rows = [["model", "inputs", "trained", "scratch, MB", "with_remat, MB"]]
    for name in harness.chosen(names, CASES):
        model, (shape, adapted) = load(zoo.fetch(name, setting.zoo).path, names="module"), CASES[name]
        model = model.with_lora(adapted, rank=8, rng_key=jax.random.key(0)) if adapted else model
        with progress(name):
            sizes = [_scratch(x, shape) for x in (model, model.with_remat())]
        rows.append([name, "×".join(map(str, shape)), "adapters" if adapted else "all params", *sizes])
    return Report({"table": rows}, table(rows))


if __name__ == "__main__":
    harness.start(remat)
