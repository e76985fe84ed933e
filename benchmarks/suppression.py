"""NonMaxSuppression alone, timed beside ONNX Runtime.

python -m benchmarks.suppression                  the whole table
python -m benchmarks.suppression uniform crowd    some rows of it
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnx2jax
from benchmarks import harness
from benchmarks.harness import Setting
from benchmarks.zoo.feeds import Feeds
from onnx2jax.cli.console import Report, progress
from onnx2jax.core.text import duration, table
from onnx2jax.measuring.timing import awaited, race


@dataclass(frozen=True)
class Scene:
    """A set of boxes to suppress, of 50 to 100 pixels a side, with uniform scores."""

    threshold: float
    limit: int
    boxes: int = 8400
    classes: int = 80
    present: int = 80  # the other classes have no candidate
    spread: int = 640  # the range of the boxes' corners


SCENES = {
    "uniform": Scene(0.5, 100),
    "crowd": Scene(0.5, 100, spread=100),
    "few_classes": Scene(0.995, 300, present=5),
    "few_candidates": Scene(0.9995, 100),
    "one_class": Scene(0, 2**63 - 1, boxes=5000, classes=1),
}


def suppression(names: Sequence[str], setting: Setting) -> Report:
    rows, data = [["scene", "onnx2jax", "ONNX Runtime", "time ratio"]], []
    for name in harness.chosen(names, SCENES):
        with progress(name), tempfile.TemporaryDirectory() as folder:
            feeds = _feeds(SCENES[name])
            onnx.save(_as_onnx(SCENES[name], feeds), path := Path(folder, "suppression.onnx"))
            model, peer = onnx2jax.load(path), setting.onnxruntime(path)
            harness.verified([model.run(feeds)["y"]], [peer.run(feeds)["y"]], tolerance=0)
            contenders = {"ours": awaited(model.run, feeds), "peer": partial(peer.call, feeds)}
            ours, theirs = race(contenders, setting.schedule).values()
        rows.append([name, duration(ours.seconds), duration(theirs.seconds), f"{ours.over(theirs):.2f}"])
        seconds = {"onnx2jax": ours.seconds, "onnxruntime": theirs.seconds}
        data.append({"scene": name, **seconds, "over_onnxruntime": ours.over(theirs)})
    return Report({"scenes": data}, table(rows))


def _feeds(scene: Scene) -> Feeds:
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, scene.spread, (1, scene.boxes, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(50, 100, corners.shape)], 2)
    scores = rng.random((1, scene.classes, scene.boxes), np.float32)
    scores[:, scene.present :] = 0
    return {"boxes": boxes.astype(np.float32), "scores": scores}


def _as_onnx(scene: Scene, feeds: Feeds) -> onnx.ModelProto:
    rules = [
        numpy_helper.from_array(np.array([scene.limit], np.int64), "limit"),
        numpy_helper.from_array(np.array([0.5], np.float32), "overlap"),
        numpy_helper.from_array(np.array([scene.threshold], np.float32), "threshold"),
    ]
    node = helper.make_node("NonMaxSuppression", [*feeds, *(x.name for x in rules)], ["y"])
    inputs = [helper.make_tensor_value_info(k, onnx.TensorProto.FLOAT, x.shape) for k, x in feeds.items()]
    y = helper.make_tensor_value_info("y", onnx.TensorProto.INT64, None)
    graph = helper.make_graph([node], "suppression", inputs, [y], rules)
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


if __name__ == "__main__":
    harness.start(suppression)
