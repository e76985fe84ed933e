"""Inference beside `torch.compile` of the networks that the models came from, at equal precision.

python -m benchmarks.torch_compile --device=gpu            all models, at batch 1 and 64
python -m benchmarks.torch_compile minilm --batches=1      on CPU, where PyTorch needs a C++ compiler

Both sides have their inputs on the device.
"""

from collections.abc import Sequence

import jax
import numpy as np
import torch
from absl import flags

from benchmarks import harness, zoo
from benchmarks.harness import Setting
from benchmarks.torch_peer import NETWORKS, as_numpy, finish, use_setting
from onnx2jax.cli.console import Report, duration, progress, table
from onnx2jax.cli.timing import awaited, race

_BATCHES = flags.DEFINE_multi_integer("batches", [1, 64], "Batch sizes; repeat the flag for several.", 1)


def _times(name: str, batch: int, setting: Setting) -> dict[str, float]:
    case, device = zoo.fetch(name, setting.zoo), use_setting(setting)
    inputs = {key: np.resize(x, (batch, *x.shape[1:])) for key, x in case.inputs.items()}
    tensors = [torch.from_numpy(x).to(device) for x in inputs.values()]
    torch.compiler.reset()  # all networks share one `forward`, which would reach the limit on recompiling
    compiled = torch.compile(NETWORKS[name]().to(device), dynamic=False)

    def theirs() -> torch.Tensor:
        with torch.inference_mode():
            output: torch.Tensor = compiled(*tensors)
        finish(device)
        return output

    ours = awaited(setting.load(case).run, jax.device_put(inputs))
    harness.verified(jax.tree.leaves(ours()), [as_numpy(theirs())], case.tolerance)
    mine, peer = race({"onnx2jax": ours, "pytorch": theirs}, setting.schedule).values()
    return {"onnx2jax": mine.seconds, "pytorch": peer.seconds, "over_pytorch": mine.over(peer)}


def compare(names: Sequence[str], setting: Setting) -> Report:
    rows, data = [["model", "batch", "onnx2jax", "torch.compile", "time ratio"]], []
    for name in harness.chosen(names, NETWORKS):
        for batch in _BATCHES.value:
            with progress(f"{name} at batch {batch}"):
                x = _times(name, batch, setting)
            times = duration(x["onnx2jax"]), duration(x["pytorch"])
            rows.append([name, str(batch), *times, f"{x['over_pytorch']:.2f}"])
            data.append({"name": name, "batch": batch, **x})
    return Report({"models": data}, table(rows))


if __name__ == "__main__":
    harness.start(compare)
