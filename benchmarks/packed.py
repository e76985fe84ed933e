"""Products by 4-bit weights, timed beside the same products in float32 and beside ONNX Runtime.

python -m benchmarks.packed          the whole table
python -m benchmarks.packed 1 128    some numbers of rows
"""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnx2jax
from benchmarks import harness
from benchmarks.harness import Setting
from onnx2jax.cli.console import Report, progress
from onnx2jax.core.text import duration, table
from onnx2jax.measuring.timing import awaited, race

ROWS = {str(count): count for count in (1, 2, 4, 8, 32, 128)}
# The shapes of a small decoder's layers, often enough that their floats do not fit in cache.
SHAPES = [(576, 576), (576, 1536), (1536, 576)] * 12
BLOCK = 32


def packed(names: Sequence[str], setting: Setting) -> Report:
    rows, data = [["rows", "4 bits", "over float32", "over ONNX Runtime"]], []
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(_as_onnx(is_packed=True), path := Path(folder, "packed.onnx"))
        peer, load = (
            setting.onnxruntime(path),
            partial(onnx2jax.load, precision=setting.precision, buckets=False),
        )
        model, floats = load(path), load(_as_onnx(is_packed=False))
        for name in harness.chosen(names, ROWS):
            with progress(f"{name} rows"):
                feeds = {
                    "x0": np.random.default_rng(0).standard_normal((ROWS[name], SHAPES[0][0]), np.float32)
                }
                for each in (model, floats):
                    harness.verified([each.run(feeds)["y"]], [peer.run(feeds)["y"]])
                contenders = {
                    "packed": awaited(model.run, feeds),
                    "float32": awaited(floats.run, feeds),
                    "onnxruntime": partial(peer.call, feeds),
                }
                ours, wide, theirs = race(contenders, setting.schedule).values()
            ratios = {"over_float32": ours.over(wide), "over_onnxruntime": ours.over(theirs)}
            rows.append([name, duration(ours.seconds), *(f"{ratio:.2f}" for ratio in ratios.values())])
            data.append({"rows": ROWS[name], "onnx2jax": ours.seconds, **ratios})
    return Report({"products": data}, table(rows))


def _as_onnx(*, is_packed: bool) -> onnx.ModelProto:
    """A model that is a chain of products, whose weights have the same values whether packed or not."""
    rng, nodes, weights = np.random.default_rng(0), [], {}
    for i, (inputs, outputs) in enumerate(SHAPES):
        codes = rng.integers(1, 16, (outputs, inputs // BLOCK, BLOCK), np.uint8)
        scales = rng.random(codes.shape[:2], np.float32) * 0.4 / inputs**0.5
        if is_packed:
            weights |= {f"w{i}": codes[..., ::2] | codes[..., 1::2] << 4, f"s{i}": scales}
            sizes = {"K": inputs, "N": outputs, "block_size": BLOCK}
            product = partial(helper.make_node, "MatMulNBits", domain="com.microsoft", **sizes)
            nodes.append(product([f"x{i}", f"w{i}", f"s{i}"], [f"p{i}"]))
        else:
            weights[f"w{i}"] = ((codes - np.float32(8)) * scales[..., None]).reshape(outputs, inputs).T
            nodes.append(helper.make_node("MatMul", [f"x{i}", f"w{i}"], [f"p{i}"]))
        nodes.append(helper.make_node("Tanh", [f"p{i}"], [f"x{i + 1}" if SHAPES[i + 1 :] else "y"]))
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", 576]) for name in ("x0", "y")
    )
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(
        helper.make_graph(nodes, "layers", [x], [y], tensors), ir_version=10, opset_imports=opsets
    )


if __name__ == "__main__":
    harness.start(packed)
