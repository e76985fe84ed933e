"""Makes shapes.onnx: builds an ONNX graph with random weights, trains it through onnx2jax, and saves it.

It needs optax: run `make test` once, then `.venv/bin/python examples/train.py`.
"""

from pathlib import Path

import jax
import numpy as np
import onnx
import onnx.parser
import optax
from shapes import noisy_shapes

import onnx2jax

STEPS = 600
GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
shapes (float[batch, 1, height, width] image) => (float[batch, 3, height, width] probabilities)
<int64[2] origin = {0, 0}, int64[2] plane = {2, 3}>
{
    half = Conv<strides = [2, 2], pads = [2, 2, 2, 2]>(image, half_kernel)
    half_normed = GroupNormalization<num_groups = 4>(half, half_scale, half_bias)
    half_active = Relu(half_normed)
    quarter = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(half_active, quarter_kernel)
    quarter_normed = GroupNormalization<num_groups = 4>(quarter, quarter_scale, quarter_bias)
    quarter_active = Relu(quarter_normed)
    context = Conv<pads = [1, 1, 1, 1]>(quarter_active, context_kernel)
    context_normed = GroupNormalization<num_groups = 4>(context, context_scale, context_bias)
    context_active = Relu(context_normed)
    enlarged = ConvTranspose<strides = [4, 4], pads = [2, 2, 2, 2]>(context_active, enlarged_kernel)
    size = Shape<start = 2>(image)
    cropped = Slice(enlarged, origin, size, plane)
    detail = Conv<pads = [1, 1, 1, 1]>(image, detail_kernel, detail_bias)
    merged = Add(cropped, detail)
    merged_active = Relu(merged)
    logits = Conv(merged_active, logits_kernel, logits_bias)
    probabilities = Softmax<axis = 1>(logits)
}
"""
KERNELS = {
    "half": (16, 1, 5, 5),
    "quarter": (24, 16, 3, 3),
    "context": (24, 24, 3, 3),
    "enlarged": (24, 8, 8, 8),
    "detail": (8, 1, 3, 3),
    "logits": (3, 8, 1, 1),
}


def untrained(rng: np.random.Generator) -> onnx.ModelProto:
    model = onnx.parser.parse_model(GRAPH)
    used = {name for node in model.graph.node for name in node.input}
    for layer, shape in KERNELS.items():
        weights = {
            f"{layer}_kernel": rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:])),
            f"{layer}_scale": np.ones(shape[0]),
            f"{layer}_bias": np.zeros(shape[0]),
        }
        model.graph.initializer.extend(
            onnx.numpy_helper.from_array(weight.astype(np.float32), name)
            for name, weight in weights.items()
            if name in used
        )
    for node in model.graph.node:
        node.name = node.output[0]
    return model


def main() -> None:
    rng = np.random.default_rng(0)
    model = onnx2jax.load(untrained(rng), outputs=["logits"])  # the loss has a softmax of its own
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, STEPS))

    def loss(params, images, labels):
        logits = model.apply(params, images)
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels, axis=1).mean()

    @jax.jit
    def step(params, state, images, labels):
        value, gradients = jax.value_and_grad(loss)(params, images, labels)
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    params, state = model.params, optimizer.init(model.params)
    for done in range(1, STEPS + 1):
        params, state, value = step(params, state, *noisy_shapes(rng, 8, 32, 32, aligned=False))
        if done % 100 == 0:
            print(f"step {done}: loss {value:.3f}")
    model.with_params(params).save(Path(__file__).with_name("shapes.onnx"))


if __name__ == "__main__":
    main()
