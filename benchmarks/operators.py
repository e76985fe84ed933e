"""Every strategy that applies to a convolution, timed beside ONNX Runtime. A * marks the one chosen.

python -m benchmarks.operators                  the whole table
python -m benchmarks.operators depthwise 1d     some families of it

We run channels-last with prepared weights, as inside a network. ONNX Runtime's time includes the
changes of layout around its one node, which flatters us on the small shapes.
"""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import harness
from benchmarks.harness import Setting
from benchmarks.zoo.feeds import normal
from onnx2jax import core
from onnx2jax.cli.console import Report, duration, progress, table
from onnx2jax.cli.timing import Call, awaited, race
from onnx2jax.core.dtypes import Array
from onnx2jax.lowering import Context
from onnx2jax.rewrite.cpu.conv_choice import applicable, choose
from onnx2jax.rewrite.cpu.few_rows import few_rows
from onnx2jax.rewrite.rules import apply_rewrite
from onnx2jax.rewrite.target import CPU
from onnx2jax.runtime.executable import Executable
from onnx2jax.runtime.weights import Weights

_PEER = "onnxruntime"


@dataclass(frozen=True)
class Convolution:
    space: tuple[int, ...]
    inputs: int
    outputs: int
    width: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    batch: int = 1

    @property
    def op(self) -> core.Conv:
        """Padded to keep its size at stride 1. Windows that do not overlap need no padding."""
        rank, pad = len(self.space), 0 if self.width == self.stride else self.dilation * (self.width // 2)
        return core.Conv((self.stride,) * rank, (self.dilation,) * rank, ((pad, pad),) * rank, self.groups)

    def __str__(self) -> str:
        options = {name: getattr(self, name) for name in ("stride", "dilation", "groups", "batch")}
        unusual = "".join(f" {name}={value}" for name, value in options.items() if value != 1)
        return f"{'x'.join(map(str, self.space))} {self.inputs}->{self.outputs} width={self.width}{unusual}"


_STAGES = ((56, 64), (28, 128), (14, 256), (7, 512))  # a ResNet's sizes and channels

FAMILIES = {
    "stem": [
        Convolution((224, 224), 3, 64, 7, stride=2),
        Convolution((480, 640), 3, 16, 3, stride=2),
        Convolution((224, 224), 3, 768, 16, stride=16),
    ],
    "pointwise": [Convolution((size, size), channels, 4 * channels, 1) for size, channels in _STAGES],
    "3x3": [
        Convolution((128, 128), 32, 32, 3),
        *(Convolution((size, size), channels, channels, 3) for size, channels in _STAGES),
        Convolution((28, 28), 128, 128, 3, batch=8),
        Convolution((56, 56), 128, 128, 3, stride=2),
        Convolution((14, 14), 512, 512, 3, stride=2),
        Convolution((28, 28), 128, 128, 3, dilation=2),
        Convolution((120, 160), 96, 24, 3),
        Convolution((128, 128), 16, 16, 3),
        Convolution((7, 7), 512, 512, 3, batch=8),
        Convolution((256, 256), 64, 64, 3),
    ],
    "5x5": [Convolution((28, 28), 32, 64, 5), Convolution((27, 27), 96, 256, 5)],
    "grouped": [
        Convolution((56, 56), 128, 128, 3, groups=32),
        Convolution((28, 28), 256, 256, 3, groups=32),
        Convolution((14, 14), 512, 512, 3, groups=32),
        Convolution((14, 14), 320, 320, 3, groups=5),
        Convolution((28, 28), 240, 240, 1, groups=3),
        Convolution((200,), 768, 768, 127, groups=16),
    ],
    "3d": [
        Convolution((32, 32, 32), 32, 32, 3),
        Convolution((32, 32, 32), 32, 64, 3, stride=2),
        Convolution((48, 48, 48), 4, 16, 3),
    ],
    "depthwise": [
        Convolution((112, 112), 32, 32, 3, groups=32),
        Convolution((56, 56), 144, 144, 3, stride=2, groups=144),
        Convolution((30, 40), 192, 192, 5, groups=192),
        Convolution((14, 14), 384, 384, 7, groups=384),
    ],
    "1d": [
        Convolution((3000,), 80, 384, 3),
        Convolution((3000,), 384, 384, 3, stride=2),
        Convolution((60,), 192, 768, 3),
        Convolution((192,), 192, 384, 5),
        Convolution((1536,), 128, 128, 3),
        Convolution((1536,), 128, 128, 7, dilation=3),
        Convolution((8192,), 64, 64, 3),
        Convolution((8192,), 64, 64, 7, dilation=3),
    ],
}


def operators(names: Sequence[str], setting: Setting) -> Report:
    shapes = [shape for name in harness.chosen(names, FAMILIES) for shape in FAMILIES[name]]
    found = {}
    for i, shape in enumerate(shapes, start=1):
        with progress(f"[{i}/{len(shapes)}] {shape}"):
            found[str(shape)] = time_strategies(shape, setting)
    strategies = list(dict.fromkeys(name for _, times in found.values() for name in times if name != _PEER))
    rows = [["convolution", *strategies, "ONNX Runtime", "chosen/best", "chosen/ONNX Runtime"]]
    for name, (picked, times) in found.items():
        cells = [f"{'*' * (x == picked)}{duration(times[x])}" if x in times else "-" for x in strategies]
        best = min(times[x] for x in strategies if x in times)
        ratios = [f"{times[picked] / other:.2f}" for other in (best, times[_PEER])]
        rows.append([name, *cells, duration(times[_PEER]), *ratios])
    data = [{"shape": name, "chosen": picked, "seconds": times} for name, (picked, times) in found.items()]
    return Report({"convolutions": data}, table(rows))


def time_strategies(shape: Convolution, setting: Setting) -> tuple[str, dict[str, float]]:
    """The strategy that the compiler chooses on CPU, and each contender's seconds."""
    rng, op = np.random.default_rng(0), shape.op
    image = normal(rng, shape.batch, *shape.space, shape.inputs)
    weight = normal(rng, *(shape.width for _ in shape.space), shape.inputs // shape.groups, shape.outputs)
    x = core.parameter(core.TensorType(image.dtype, image.shape))
    kernel = core.apply(core.Weight("kernel", core.TensorType(weight.dtype, weight.shape)))
    result = op.infer(x.type, kernel.type).shape
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(_as_onnx(op, weight), path := Path(folder, "conv.onnx"))
        peer = setting.onnxruntime(path)
    feeds = {"x": np.ascontiguousarray(np.moveaxis(image, -1, 1))}
    want = np.moveaxis(np.asarray(peer.run(feeds)["y"]), 1, -1)
    contenders: dict[str, Call] = {}
    for strategy in applicable(op, x, kernel):
        graph = apply_rewrite(core.Graph((x,), (strategy(op, x, kernel, result),)), few_rows, CPU)
        executable = Executable({CPU: graph}, Context(setting.precision))
        ready = Weights({"kernel": jax.device_put(weight)}, {}).prepared(executable.preparation)
        operands = [*ready.values(), jax.device_put(image)]
        contenders[strategy.__name__] = awaited(executable.direct, *operands)
        harness.verified(contenders[strategy.__name__](), [want])
    times = race(contenders | {_PEER: partial(peer.call, feeds)}, setting.schedule)
    return choose(op, x, kernel, result).__name__, {name: time.seconds for name, time in times.items()}


def _as_onnx(op: core.Conv, weight: Array) -> onnx.ModelProto:
    pads = [int(side[end]) for end in (0, 1) for side in op.pads]
    node = helper.make_node(
        "Conv", ["x", "w"], ["y"], strides=op.strides, dilations=op.dilations, pads=pads, group=op.groups
    )
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    kernel = numpy_helper.from_array(np.moveaxis(weight, (-1, -2), (0, 1)), "w")
    graph = helper.make_graph([node], "conv", [x], [y], [kernel])
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 21)])


if __name__ == "__main__":
    harness.start(operators)
