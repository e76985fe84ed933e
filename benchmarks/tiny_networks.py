"""Tiny PyTorch networks of many families, whose sources hold the numbers and tables that real ones do."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from benchmarks.zoo.feeds import Feeds, normal
from benchmarks.zoo.torch_export import Network


@dataclass(frozen=True)
class Tiny:
    """A tiny network with its inputs. `forward(net, *inputs)` returns logits, with the classes last."""

    create: Callable[[], nn.Module]
    feeds: Feeds
    forward: Callable[..., Tensor] = lambda net, *inputs: net(*inputs)

    def network(self, seed: int | None) -> Network:
        """Builds the network, with noise from `seed` in place of training.

        Without that noise, many parameters are all 0 or all 1.
        """
        torch.manual_seed(0)
        net = self.create()
        if seed is not None:
            torch.manual_seed(seed)
            with torch.no_grad():
                for x in net.parameters():
                    x += 0.02 * torch.randn_like(x)
        return Network(net, self.forward)


class GraphNetwork(nn.Module):
    """A graph convolution, a GIN layer with its learned epsilon, and attention over radial features."""

    def __init__(self) -> None:
        super().__init__()
        self.convolve, self.mix, self.head = nn.Linear(8, 16, bias=False), nn.Linear(16, 16), nn.Linear(16, 4)
        self.eps, self.attend = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.randn(1, 16))
        self.radial = nn.Linear(10, 16)
        self.register_buffer("centres", torch.linspace(0, 5, 10))

    def forward(self, x: Tensor, edges: Tensor) -> Tensor:
        source, target = edges[0], edges[1]

        def summed(messages: Tensor) -> Tensor:
            zeros = torch.zeros(x.shape[0], messages.shape[1])
            return zeros.scatter_add(0, target[:, None].expand_as(messages), messages)

        norm = summed(torch.ones(edges.shape[1], 1)).clamp(min=1).pow(-0.5)
        h = summed(self.convolve(x)[source] * norm[source] * norm[target]).relu()
        h = self.mix((1 + self.eps) * h + summed(h[source]))
        length = ((h[source] - h[target]).pow(2).sum(-1, keepdim=True) + 1e-8).sqrt()
        filters = self.radial(torch.exp(-1.62 * (length - self.centres) ** 2))
        cutoff = 0.5 * (torch.cos(length * math.pi / 7.3) + 1)
        scores = (h[source] * self.attend).sum(-1, keepdim=True).exp()
        h = summed(h[source] * filters * cutoff * scores) / (summed(scores) + 1e-16)
        return self.head(nn.functional.softplus(h) - math.log(2))


class ConvNetwork(nn.Module):
    """A CNN that normalises its image, with PReLU, GroupNorm, a blur, a one-channel gate and GeM pooling."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(1, 3, 1, 1))
        taps = torch.tensor([1.0, 2.0, 1.0])
        self.register_buffer("blur", (taps[:, None] * taps / 16).repeat(8, 1, 1, 1))
        self.body = nn.Sequential(
            nn.Conv2d(3, 8, 3), nn.PReLU(), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3), nn.GroupNorm(2, 8),
            nn.PReLU(8), nn.Conv2d(8, 8, 1), nn.InstanceNorm2d(8), nn.Hardswish(),
        )  # fmt: skip
        self.gate, self.head = nn.Conv2d(8, 1, 1), nn.Linear(8, 5)
        self.gamma, self.p = nn.Parameter(torch.full((8, 1, 1), 0.1)), nn.Parameter(torch.full((1,), 3.0))

    def forward(self, image: Tensor) -> Tensor:
        h = self.body((image - self.mean) / torch.tensor([0.229, 0.224, 0.225]).view(1, 3, 1, 1))
        h = nn.functional.conv2d(h + self.gamma * h * self.gate(h).sigmoid(), self.blur, stride=2, groups=8)
        return self.head(h.clamp(min=1e-6).pow(self.p).mean((2, 3)).pow(1 / self.p))


class Detector(nn.Module):
    """A head in the style of YOLO, which decodes boxes with a grid, anchors and strides."""

    def __init__(self) -> None:
        super().__init__()
        self.fine, self.coarse = nn.Conv2d(3, 12, 4, 4), nn.Conv2d(3, 12, 8, 8)
        self.register_buffer("anchors", torch.tensor([[[10.0, 13], [16, 30]], [[30, 61], [62, 45]]]))

    def forward(self, image: Tensor) -> Tensor:
        boxes, strides = [], []
        for i, (layer, n) in enumerate([(self.fine, 4), (self.coarse, 2)]):
            y = layer(image / 255).view(-1, 2, 6, n, n).permute(0, 1, 3, 4, 2).sigmoid()
            grid = torch.stack(torch.meshgrid(torch.arange(n), torch.arange(n), indexing="xy"), -1) - 0.5
            sizes = (y[..., 2:4] * 2) ** 2 * self.anchors[i].view(1, 2, 1, 1, 2)
            boxes.append(torch.cat([y[..., :2] * 2 + grid, sizes, y[..., 4:]], -1).flatten(1, 3))
            strides.append(torch.full((2 * n * n, 1), 16 / n))
        return torch.cat(boxes, 1) * torch.cat(strides) / 100


class Sequences(nn.Module):
    """An encoder of `torch.nn`, with a table of sinusoids, a causal mask and a learned temperature."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 16), nn.Linear(16, 50)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 24, 0.0, "gelu", batch_first=True)
        self.temperature = nn.Parameter(torch.tensor(1.0))
        angles = torch.arange(32.0)[:, None] * 10000 ** -(torch.arange(8) / 8)
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], -1).flatten(1))

    def forward(self, ids: Tensor) -> Tensor:
        length = ids.shape[1]
        mask = torch.full((length, length), -math.inf).triu(1)
        return self.head(self.encoder(self.embed(ids) * 4 + self.pe[:length], mask)) / self.temperature


def _transformer(model: str, **config: object) -> Callable[[], nn.Module]:
    def create() -> nn.Module:
        kind = getattr(transformers, model)
        return kind(kind.config_class(**config, attn_implementation="eager"))

    return create


def _logits(net: nn.Module, *inputs: Tensor) -> Tensor:
    return net(*inputs).logits


def _masked(net: nn.Module, ids: Tensor, mask: Tensor) -> Tensor:
    return net(ids, attention_mask=mask).logits


_rng = np.random.default_rng(0)
_IDS = {"ids": _rng.integers(3, 50, (2, 7))}
_TEXT = _IDS | {"mask": np.array([[1] * 7, [1] * 5 + [0] * 2])}
_IMAGE = {"image": normal(_rng, 2, 3, 16, 16)}
_BLOCKS = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_WORDS = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None, "use_cache": False}
_DECODER = _BLOCKS | _WORDS | {"num_key_value_heads": 1, "max_position_embeddings": 32}
_PATCHES = _BLOCKS | {"image_size": 16, "patch_size": 4}

NETWORKS = {
    "llama": Tiny(_transformer("LlamaForCausalLM", **_DECODER), _TEXT, _masked),
    "gemma2": Tiny(_transformer("Gemma2ForCausalLM", **_DECODER, head_dim=12), _TEXT, _masked),
    "gpt2": Tiny(
        _transformer("GPT2LMHeadModel", **_WORDS, n_embd=24, n_layer=2, n_head=2, n_positions=32),
        _TEXT,
        _masked,
    ),
    "bloom": Tiny(
        _transformer("BloomForCausalLM", **_WORDS, hidden_size=24, n_layer=2, n_head=4), _TEXT, _masked
    ),
    "bert": Tiny(_transformer("BertForMaskedLM", **_BLOCKS, **_WORDS), _TEXT, _masked),
    "t5": Tiny(
        _transformer("T5ForConditionalGeneration", **_WORDS, d_model=24, d_kv=6, d_ff=40, num_layers=2),
        _TEXT,
        lambda net, ids, mask: net(ids, attention_mask=mask, decoder_input_ids=ids).logits,
    ),
    "clip": Tiny(
        _transformer("CLIPModel", text_config=_BLOCKS | _WORDS, vision_config=_PATCHES, projection_dim=8),
        _IDS | _IMAGE,
        lambda net, ids, image: net(ids, image).logits_per_image,
    ),
    "vit": Tiny(_transformer("ViTForImageClassification", **_PATCHES), _IMAGE, _logits),
    "swin": Tiny(
        _transformer(
            "SwinForImageClassification", image_size=16, patch_size=2, embed_dim=12, depths=[2],
            num_heads=[2], window_size=4,
        ),
        _IMAGE,
        _logits,
    ),
    "convnext": Tiny(
        _transformer("ConvNextForImageClassification", num_stages=2, hidden_sizes=[8, 12], depths=[2, 1]),
        _IMAGE,
        _logits,
    ),
    "graph": Tiny(GraphNetwork, {"x": normal(_rng, 9, 8), "edges": _rng.integers(0, 9, (2, 30))}),
    "conv": Tiny(ConvNetwork, _IMAGE),
    "detector": Tiny(Detector, {"image": 255 * _IMAGE["image"]}),
    "sequences": Tiny(Sequences, _IDS),
}  # fmt: skip
