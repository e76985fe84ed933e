"""Small PyTorch networks with seeded random weights, which need no download."""

from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from benchmarks.zoo.feeds import Feeds, normal
from benchmarks.zoo.torch_export import IMAGE_AXES, Network, export


def _block(inputs: int, outputs: int) -> nn.Module:
    layers = [
        (nn.Conv2d(n, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()) for n in (inputs, outputs)
    ]
    return nn.Sequential(*layers[0], *layers[1])


def _segment(net: nn.ModuleDict, x: Tensor) -> Tensor:
    a = net["down1"](x)
    b = net["down2"](nn.functional.max_pool2d(a, 2))
    c = net["middle"](nn.functional.max_pool2d(b, 2))
    b = net["up2"](torch.cat([net["grow2"](c), b], 1))
    a = net["up1"](torch.cat([net["grow1"](b), a], 1))
    return torch.log_softmax(net["head"](a), 1)


def unet_network() -> Network:
    torch.manual_seed(0)
    net = nn.ModuleDict(
        {
            "down1": _block(3, 32),
            "down2": _block(32, 64),
            "middle": _block(64, 128),
            "grow2": nn.ConvTranspose2d(128, 64, 4, 2, 1),
            "up2": _block(128, 64),
            "grow1": nn.ConvTranspose2d(64, 32, 2, 2),
            "up1": _block(64, 32),
            "head": nn.Conv2d(32, 5, 1),
        }
    )
    for norm in (module for module in net.modules() if isinstance(module, nn.GroupNorm)):
        nn.init.uniform_(norm.weight, 0.5, 1.5)
        nn.init.normal_(norm.bias, std=0.3)
    return Network(net, _segment)


def unet(path: Path, rng: Generator) -> list[Feeds]:
    """A U-Net with GroupNorm and ConvTranspose, as in diffusion and segmentation."""
    sets = [{"image": normal(rng, 1, 3, 128, 128)}, {"image": normal(rng, 2, 3, 48, 64)}]
    export(unet_network(), sets[1], IMAGE_AXES, path, opset=21, dynamo=True)
    return sets


def policy_mlp(path: Path, rng: Generator) -> list[Feeds]:
    """A control policy or likelihood surrogate, with its batch fixed at 1."""
    torch.manual_seed(0)
    net = nn.Sequential(
        nn.Linear(48, 256), nn.ELU(), nn.Linear(256, 128), nn.ELU(), nn.Linear(128, 12), nn.Tanh()
    )
    sets = [{"obs": normal(rng, 1, 48)} for _ in range(2)]
    export(Network(net, lambda m, x: m(x)), sets[0], {}, path, opset=11, dynamo=False)
    return sets


def _smooth(x: Tensor, mix: Tensor) -> Tensor:
    state = torch.zeros_like(x[0])
    for t in range(x.size(0)):
        state = torch.tanh(state @ mix + x[t])
    return state


def recurrent(path: Path, rng: Generator) -> list[Feeds]:
    """A bidirectional LSTM over padded sequences, then a scripted Loop."""
    smooth = torch.jit.script(_smooth)

    def forward(net: nn.ModuleDict, x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        y, _ = nn.utils.rnn.pad_packed_sequence(net["lstm"](nn.utils.rnn.pack_padded_sequence(x, lengths))[0])
        return y, smooth(y, net["mix"].weight)

    torch.manual_seed(0)
    net = nn.ModuleDict({"lstm": nn.LSTM(80, 128, 2, bidirectional=True), "mix": nn.Linear(256, 256)})
    sets = [
        {"x": normal(rng, time, batch, 80), "lengths": np.linspace(time, time // 2, batch).astype(np.int64)}
        for time, batch in [(200, 16), (9, 3)]
    ]
    axes = {"x": {0: "time", 1: "batch"}, "lengths": {0: "batch"}}
    export(Network(net, forward), sets[1], axes, path, opset=17, dynamo=False)
    return sets
