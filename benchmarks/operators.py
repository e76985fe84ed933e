"""Every form of a convolution or a product, timed beside the one that the cost model picks, which has a *.

python -m benchmarks.operators                  the whole table
python -m benchmarks.operators grouped 5x5      some families of it

It exits with 1 if a pick takes over 1.3 times as long as the best form. Run it with each version of JAX.
"""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import jax

from benchmarks import harness
from benchmarks.harness import Setting
from onnx2jax import core
from onnx2jax.cli.console import Report, progress
from onnx2jax.core.dtypes import FLOAT32
from onnx2jax.core.text import duration, table
from onnx2jax.measuring.timing import Schedule, race
from onnx2jax.measuring.tuner import contenders
from onnx2jax.rewrite.choice import Choice
from onnx2jax.rewrite.cpu.conv_choice import convolution_choice
from onnx2jax.rewrite.cpu.few_rows import product_choice
from onnx2jax.rewrite.target import CPU

_LIMIT = 1.3
_SHARE = 0.05  # of --seconds, since these calls are far shorter than a model's


def _operands(x: Sequence[int], weight: Sequence[int]) -> tuple[core.Value, core.Value]:
    first, second = (core.TensorType(FLOAT32, tuple(shape)) for shape in (x, weight))
    return core.parameter(first), core.apply(core.Weight("weight", second))


@dataclass(frozen=True)
class Convolution:
    size: int
    inputs: int
    outputs: int
    width: int
    stride: int = 1
    dilation: int = 1
    groups: int = 1
    batch: int = 1

    def choice(self) -> Choice:
        """The forms of this convolution, which is padded to keep its size at stride 1."""
        pad = self.dilation * (self.width // 2)
        op = core.Conv((self.stride,) * 2, (self.dilation,) * 2, ((pad, pad),) * 2, self.groups)
        kernel = self.width, self.width, self.inputs // self.groups, self.outputs
        return convolution_choice(
            CPU, op, *_operands((self.batch, self.size, self.size, self.inputs), kernel)
        )

    def __str__(self) -> str:
        options = {name: getattr(self, name) for name in ("stride", "dilation", "groups", "batch")}
        unusual = "".join(f" {name}={value}" for name, value in options.items() if value != 1)
        return f"{self.size}x{self.size} {self.inputs}->{self.outputs} width={self.width}{unusual}"


@dataclass(frozen=True)
class Product:
    rows: int
    inputs: int
    outputs: int

    def choice(self) -> Choice:
        operands = _operands((self.rows, self.inputs), (self.inputs, self.outputs))
        return product_choice(CPU, core.Dot(((1,), (0,))), *operands)

    def __str__(self) -> str:
        return f"{self.rows} rows {self.inputs}->{self.outputs}"


def _each(width: int, *rows: tuple[int, int, int], **options: int) -> list[Convolution]:
    return [Convolution(*row, width, **options) for row in rows]


def _grouped(*rows: tuple[int, int, int], **options: int) -> list[Convolution]:
    return [Convolution(size, n, n, 3, groups=n // each, **options) for size, n, each in rows]


FAMILIES: dict[str, Sequence[Convolution | Product]] = {
    "stem": [
        *_each(3, (224, 3, 16), (224, 3, 32), (299, 3, 64), (512, 3, 24), stride=2),
        *_each(3, (128, 3, 32), (28, 1, 32), (224, 3, 64)),
        *_each(7, (224, 3, 64), stride=2),
    ],
    "3x3": [
        *_each(3, (56, 64, 64), (28, 128, 128), (14, 256, 256), (7, 512, 512)),  # ResNet
        *_each(3, (112, 64, 128), (28, 256, 512), (14, 512, 512)),  # VGG
        *_each(3, (56, 128, 32), (28, 128, 32), (14, 128, 32), (7, 128, 32)),  # DenseNet
        *_each(3, (55, 16, 64), (27, 32, 128), (13, 48, 192), (13, 64, 256)),  # SqueezeNet
        *_each(3, (56, 64, 192), (28, 16, 32), (14, 112, 224), (14, 24, 64), (7, 192, 384)),  # GoogLeNet
        *_each(3, (128, 32, 32), (128, 16, 16), (64, 128, 64), (160, 96, 24), (256, 64, 64)),  # U-Nets
        *_each(3, (20, 256, 12), (5, 256, 256), (3, 128, 24)),  # the heads of detectors
        *_each(3, (28, 128, 128), (7, 512, 512), (32, 32, 32), batch=8),
        *_each(3, (28, 128, 128), dilation=2),
        *_each(3, (20, 960, 256), (33, 320, 256), dilation=12),  # DeepLab
        *_each(3, (33, 320, 256), dilation=36),
        *_each(3, (2, 256, 256), (1, 256, 256)),
    ],
    "strided": _each(
        3, (56, 64, 128), (28, 128, 256), (14, 256, 512), (112, 24, 96), (10, 128, 256), stride=2
    ),
    "5x5": _each(5, (28, 32, 64), (27, 96, 256), (35, 48, 64), (14, 6, 16)),
    "grouped": [
        *_grouped((56, 128, 4), (28, 256, 8), (14, 512, 16), (7, 1024, 32)),  # ResNeXt
        *_grouped((28, 104, 8), (14, 208, 8), (7, 440, 8), (56, 72, 24), (28, 168, 24)),  # RegNet
        *_grouped((14, 408, 24), (7, 912, 24), (14, 320, 64), (28, 224, 112)),
        *_grouped((112, 48, 8), (56, 256, 8), (28, 512, 16), (112, 72, 24), (14, 912, 24), stride=2),
        *_grouped((14, 512, 16), batch=8),
        Convolution(28, 240, 240, 1, groups=3),  # ShuffleNet
    ],
    "products": [
        Product(rows, *weight)
        for rows, weights in [
            (1, [(48, 512), (256, 128), (960, 240), (576, 1536), (2048, 1000), (768, 3072)]),
            (4, [(256, 256), (576, 1536), (3072, 768)]),
            (16, [(128, 512), (576, 1536), (3072, 768)]),
            (32, [(384, 384), (768, 3072)]),
            (49, [(160, 960), (2048, 512)]),
            (64, [(768, 768)]),
            (196, [(96, 576), (1024, 256)]),
        ]
        for weight in weights
    ],
}


def operators(names: Sequence[str], setting: Setting) -> Report:
    shapes = [shape for name in harness.chosen(names, FAMILIES) for shape in FAMILIES[name]]
    rows, data, ratios = [["shape", "pick/best", "forms, the fastest first"]], [], []
    for i, shape in enumerate(shapes, start=1):
        with progress(f"[{i}/{len(shapes)}] {shape}"):
            picked, seconds = time_forms(shape.choice(), setting.schedule)
        ratios.append(seconds[picked] / min(seconds.values()))
        times = (
            f"{'*' * (x == picked)}{x} {duration(seconds[x])}"
            for x in sorted(seconds, key=seconds.__getitem__)
        )
        rows.append([str(shape), f"{ratios[-1]:.2f}", ", ".join(times)])
        data.append({"shape": str(shape), "chosen": picked, "seconds": seconds})
    misses = sum(ratio > _LIMIT for ratio in ratios)
    summary = f"the picks take {statistics.geometric_mean(ratios):.2f} of the best forms' time"
    lines = [*table(rows, left=3), "", f"{summary}, and {misses} of {len(ratios)} over {_LIMIT}"]
    return Report({"shapes": data}, lines, succeeded=not misses)


def time_forms(choice: Choice, schedule: Schedule) -> tuple[str, dict[str, float]]:
    """The form that the cost model picks, and each form's seconds. A miss is timed again, for longer."""
    calls = contenders(choice, choice.forms)
    want, *others = (jax.device_get(call()) for call in calls.values())
    for got in others:
        harness.verified(got, want)
    for rounds in (schedule.rounds, 4 * schedule.rounds):
        times = race(calls, Schedule(rounds, schedule.seconds * _SHARE))
        picked = times[choice.cheapest]
        if max(picked.over(other) for other in times.values()) <= _LIMIT:
            break
    return choice.cheapest, {name: picked.seconds * x.over(picked) for name, x in times.items()}


if __name__ == "__main__":
    harness.start(operators)
