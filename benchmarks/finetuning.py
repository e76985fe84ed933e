"""Fine-tuning under default settings, beside the PyTorch networks that the files came from.

python -m benchmarks.finetuning                 all networks, through both exporters
python -m benchmarks.finetuning llama clip --exporters=dynamo

Each network is exported in three ways, and takes three steps of AdamW on both sides:

    unfolded   trained, with the exporter's folding off, so that the file holds PyTorch's own parameters
    trained    trained, with the exporter's defaults
    untrained  as initialised, so that the exporter merges equal tensors

The params must be those that PyTorch's parameters decide. To find them, the trained network is exported
again with other noise on its parameters, and the tensors that differ between the two files are the ones.
"""

import contextlib
import logging
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import jax
import numpy as np
import optax
import torch
from absl import flags

import onnx2jax
from benchmarks import harness
from benchmarks.harness import Setting
from benchmarks.tiny_networks import NETWORKS, Tiny
from benchmarks.zoo.feeds import Feeds
from benchmarks.zoo.torch_export import Network
from onnx2jax.cli.console import Report, progress
from onnx2jax.core.dtypes import Array
from onnx2jax.core.text import table

STEPS = 3
RATE, DECAY = 1e-3, 1e-2
# Of the fall in PyTorch's loss. Folding unties an embedding, or puts exp(x) in the place of x, which
# changes an optimizer's steps.
TOLERANCES = {"unfolded": 0.01, "trained": 0.25, "untrained": 0.25}

_EXPORTERS = flags.DEFINE_list("exporters", ["dynamo", "torchscript"], "Which of PyTorch's to use.")


@dataclass(frozen=True)
class Comparison:
    network: str
    exporter: str
    export: str
    params: int
    parameters: int
    misjudged: list[str]
    ours: list[float]
    theirs: list[float]

    @property
    def error(self) -> float:
        """The largest difference between the two sides' losses, divided by the range of PyTorch's."""
        return float(np.abs(np.subtract(self.ours, self.theirs)).max() / np.ptp(self.theirs))

    @property
    def holds(self) -> bool:
        is_complete = self.export != "unfolded" or self.params == self.parameters
        return is_complete and not self.misjudged and self.error <= TOLERANCES[self.export]


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)


def _exported(network: Network, feeds: Feeds, exporter: str, *, folds: bool = True) -> bytes:
    with tempfile.TemporaryDirectory() as folder, _quiet():
        torch.onnx.export(
            network,
            tuple(map(torch.from_numpy, feeds.values())),
            path := Path(folder, "model.onnx"),
            dynamo=exporter == "dynamo",
            optimize=folds,
            do_constant_folding=folds,
            external_data=False,
            verbose=False,
        )
        return path.read_bytes()


def _misjudged(file: bytes, other: bytes) -> list[str]:
    """The float tensors that `load` misjudges, given two files of one network with different weights.

    Those are the params that are equal in the two files, and the other float tensors that are not.
    """
    first, second = (onnx2jax.load(x, trainable=lambda name: True).params for x in (file, other))
    differing = {name for name in first if not np.array_equal(first[name], second[name])}
    return sorted(differing ^ onnx2jax.load(file).params.keys())


def _labels(shape: Sequence[int]) -> Array:
    """A random class for each row of logits of this shape."""
    return np.random.default_rng(0).integers(0, shape[-1], shape[:-1])


def _our_losses(model: onnx2jax.Model, feeds: Feeds) -> list[float]:
    @jax.jit
    @jax.value_and_grad
    def loss(params: dict[str, jax.Array], model: onnx2jax.Model) -> jax.Array:
        logits = model.apply(params, *feeds.values())
        return optax.softmax_cross_entropy_with_integer_labels(logits, _labels(logits.shape)).mean()

    optimizer, params, losses = optax.adamw(RATE, weight_decay=DECAY), model.params, []
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for _ in range(STEPS + 1):
        value, gradients = loss(params, model)
        updates, state = update(gradients, state, params)
        params, losses = jax.jit(optax.apply_updates)(params, updates), [*losses, float(value)]
    return losses


def _their_losses(network: Network, feeds: Feeds) -> list[float]:
    optimizer, losses = torch.optim.AdamW(network.parameters(), RATE, weight_decay=DECAY), []
    for _ in range(STEPS + 1):
        optimizer.zero_grad()
        logits = network(*map(torch.from_numpy, feeds.values()))
        labels = torch.from_numpy(_labels(logits.shape))
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def _compared(name: str, tiny: Tiny, exporter: str, export: str) -> Comparison:
    network, folds = tiny.network(None if export == "untrained" else 1), export != "unfolded"
    file, misjudged = _exported(network, tiny.feeds, exporter, folds=folds), []
    if export != "untrained":
        misjudged = _misjudged(file, _exported(tiny.network(2), tiny.feeds, exporter, folds=folds))
    model, count = onnx2jax.load(file), len(list(network.parameters()))
    losses = _our_losses(model, tiny.feeds), _their_losses(network, tiny.feeds)
    return Comparison(name, exporter, export, len(model.params), count, misjudged, *losses)


def compare(names: Sequence[str], setting: Setting) -> Report:
    found = []
    for name in harness.chosen(names, NETWORKS):
        for exporter in harness.chosen(_EXPORTERS.value, dict.fromkeys(_EXPORTERS.default)):
            with progress(f"{name} through {exporter}"):
                found += [_compared(name, NETWORKS[name], exporter, export) for export in TOLERANCES]
    rows = [["network", "exporter", "export", "params", "theirs", "last loss", "theirs", "error", "holds"]]
    for x in found:
        counts, losses = (f"{x.params}", f"{x.parameters}"), (f"{x.ours[-1]:.5f}", f"{x.theirs[-1]:.5f}")
        verdict = "yes" if x.holds else " ".join(["NO", *x.misjudged[:3]])
        rows.append([x.network, x.exporter, x.export, *counts, *losses, f"{x.error:.1e}", verdict])
    return Report(
        {"finetuning": list(map(asdict, found))}, table(rows), succeeded=all(x.holds for x in found)
    )


if __name__ == "__main__":
    harness.start(compare)
