"""Image networks of the transformers library with seeded random weights, which need no download."""

from pathlib import Path

import torch
import transformers
from numpy.random import Generator

from benchmarks.zoo.feeds import Feeds, normal
from benchmarks.zoo.torch_export import Network, export


def _exported(config: transformers.PretrainedConfig, path: Path, rng: Generator) -> list[Feeds]:
    """Exports the network of `config` with seeded weights, and returns two sets of inputs.

    BatchNormalization gets the statistics of one batch, or the activations would fade to nothing.
    """
    torch.manual_seed(0)
    net = transformers.AutoModel.from_config(config)
    for norm in (module for module in net.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        norm.momentum = 1.0
        torch.nn.init.uniform_(norm.weight, 0.3, 0.6)
        torch.nn.init.constant_(norm.bias, 0.5)
    with torch.no_grad():
        net.train()(torch.from_numpy(normal(rng, 4, 3, 224, 224)))
    sets = [{"image": normal(rng, batch, 3, 224, 224)} for batch in (1, 2)]
    network = Network(net, lambda m, x: m(x).last_hidden_state)
    export(network, sets[1], {"image": {0: "batch"}}, path, opset=17, dynamo=False)
    return sets


def mobilenet(path: Path, rng: Generator) -> list[Feeds]:
    return _exported(transformers.MobileNetV2Config(), path, rng)


def convnext(path: Path, rng: Generator) -> list[Feeds]:
    return _exported(transformers.ConvNextConfig(layer_scale_init_value=0.5), path, rng)


def regnet(path: Path, rng: Generator) -> list[Feeds]:
    """RegNet, whose convolutions are grouped, with 24 channels to a group."""
    widths, depths = [72, 168, 408, 912], [2, 4, 10, 2]
    config = transformers.RegNetConfig(layer_type="x", groups_width=24, hidden_sizes=widths, depths=depths)
    return _exported(config, path, rng)
