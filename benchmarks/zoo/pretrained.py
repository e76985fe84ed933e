"""Pretrained networks from the transformers library, exported here."""

from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageClassification, DynamicCache

from benchmarks.zoo.feeds import Feeds, normal, tokens
from benchmarks.zoo.torch_export import IMAGE_AXES, Network, export


def minilm_network() -> Network:
    """The PyTorch network that the published minilm was exported from."""
    net = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    net.pooler = None
    return Network(net, lambda m, ids, mask, types: m(ids, attention_mask=mask, token_type_ids=types)[0])


def _classifier(repository: str) -> Network:
    return Network(AutoModelForImageClassification.from_pretrained(repository), lambda m, x: m(x).logits)


def resnet50_network() -> Network:
    return _classifier("microsoft/resnet-50")


def resnet50(path: Path, rng: Generator) -> list[Feeds]:
    sets = [{"image": normal(rng, 1, 3, 224, 224)}, {"image": normal(rng, 2, 3, 160, 192)}]
    export(resnet50_network(), sets[1], IMAGE_AXES, path, opset=18, dynamo=True)
    return sets


def vit_base_network() -> Network:
    return _classifier("google/vit-base-patch16-224")


def vit_base(path: Path, rng: Generator) -> list[Feeds]:
    sets = [{"image": normal(rng, batch, 3, 224, 224)} for batch in (1, 2)]
    export(vit_base_network(), sets[1], {"image": {0: "batch"}}, path, opset=17, dynamo=False)
    return sets


def whisper_encoder_network() -> Network:
    return Network(AutoModel.from_pretrained("openai/whisper-tiny").encoder, lambda m, x: m(x)[0])


def whisper_encoder(path: Path, rng: Generator) -> list[Feeds]:
    sets = [{"mel": normal(rng, batch, 80, 3000)} for batch in (1, 2)]
    export(whisper_encoder_network(), sets[1], {"mel": {0: "batch"}}, path, opset=20, dynamo=True)
    return sets


def smollm2(path: Path, rng: Generator) -> list[Feeds]:
    """A Llama-style decoder with a key/value cache: one decode step, then a prefill."""
    net = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32)
    config = net.config
    names = [f"past_{i}_{kind}" for i in range(config.num_hidden_layers) for kind in ("key", "value")]

    def feeds(batch: int, length: int, past: int) -> Feeds:
        head = config.hidden_size // config.num_attention_heads
        return {
            "input_ids": tokens(rng, batch, length)["input_ids"],
            "attention_mask": np.ones((batch, past + length), np.int64),
            "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
        } | {name: normal(rng, batch, config.num_key_value_heads, past, head) for name in names}

    axes = {name: {0: "batch", 1: "seq"} for name in ("input_ids", "position_ids")}
    axes |= {"attention_mask": {0: "batch", 1: "total"}} | {name: {0: "batch", 2: "past"} for name in names}
    export(Network(net, _decode), feeds(2, 5, 7), axes, path, opset=23, dynamo=True)
    return [feeds(1, 1, 127), feeds(1, 32, 4)]


def _decode(
    net: torch.nn.Module, ids: torch.Tensor, mask: torch.Tensor, positions: torch.Tensor, *past: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    cache = DynamicCache()
    for i in range(len(past) // 2):
        cache.update(past[2 * i], past[2 * i + 1], i)
    out = net(ids, attention_mask=mask, position_ids=positions, past_key_values=cache)
    return out.logits, *(x for layer in out.past_key_values.layers for x in (layer.keys, layer.values))
