"""From PyTorch to ONNX, through either of its exporters."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias

import torch

from benchmarks.zoo.feeds import Feeds

Axes: TypeAlias = Mapping[str, Mapping[int, str]]  # for each input, the symbols of its free axes

IMAGE_AXES: Axes = {"image": {0: "batch", 2: "height", 3: "width"}}


class Network(torch.nn.Module):
    """`forward(net, *inputs)` as a module in evaluation mode, with tensors in and tensors out."""

    def __init__(self, net: torch.nn.Module, forward: Callable[..., object]) -> None:
        super().__init__()
        self.net = net
        self._forward = forward
        self.eval()

    def forward(self, *inputs: torch.Tensor) -> object:
        return self._forward(self.net, *inputs)


def export(network: Network, feeds: Feeds, axes: Axes, path: Path, *, opset: int, dynamo: bool) -> None:
    torch.onnx.export(
        network,
        tuple(map(torch.from_numpy, feeds.values())),
        path,
        input_names=list(feeds),
        opset_version=opset,
        dynamo=dynamo,
        dynamic_shapes=(tuple(axes.get(name, {}) for name in feeds),) if dynamo else None,
        dynamic_axes=None if dynamo else axes,
        verbose=False,
    )
